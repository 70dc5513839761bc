"""The dropout mask from its definition. It repeats the library's hash on purpose."""

import numpy as np
import torch

_STEP = np.uint64(0x9E3779B97F4A7C15)


def _mix(x):
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _steps(count, first=0):
    return (np.arange(count, dtype=np.uint64) + np.uint64(first)) * _STEP


def words(case, device):
    """The odd 32-bit words of the queries, [rows, heads], and of the keys, [rows], as int64."""
    batch, q_rows = (1, *case.queries.shape)[-2:]
    of_keys = _mix(np.array([case.seed % 2**64], dtype=np.uint64) + _STEP)
    of_batch = _mix(~of_keys + _steps(batch, case.batch_offset))
    of_heads = _mix(of_batch[:, None] + _steps(case.heads[0], case.head_offset))
    queries = _mix(of_heads[:, None] + _steps(q_rows)[:, None]).reshape(-1, case.heads[0])
    keys = np.tile(_mix(of_keys + _steps(case.key_side.shape[-1])), batch)
    return [
        torch.from_numpy((x >> np.uint64(32)).astype(np.int64) | 1).to(device)
        for x in (queries, keys)
    ]


def kept(rate, query_words, key_words):
    """Whether each pair is kept. The words broadcast against each other."""
    return (query_words * key_words) & 0xFFFFFFFF >= int(rate * 2**32)
