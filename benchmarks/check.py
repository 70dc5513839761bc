"""Checks timed results against float64 attention on a sample of the heads.

This catches a kernel that is fast because it is wrong. The accuracy rule itself is the tests' job.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from .workloads import Workload
from .workloads.problem import DROPOUT_SEED, Problem, key_intervals

# Relative RMS error of a whole result. Rounding to bf16 alone uses a seventh of it.
_TOLERANCE = {torch.bfloat16: 3 * 2.0**-8, torch.float32: 2e-5}
# One wrong row vanishes in that average, so each run of rows of each head has its own bound.
_RUN_ROWS = 32
_RUN_SLACK = 8
# A peer draws a dropout mask of its own, which leaves only the norms to compare.
_NORM_TOLERANCE = 0.1

_MAX_SCORES = 2**30  # For one key head. Past it, only the last rows of a causal problem count.
_CHUNK_SCORES = 2**26
_WORD = 32


def _dropout_bits(workload: Workload, kv_head: int) -> Tensor:
    """Which keys of its batch row each query keeps, as [heads, rows, words of bits].

    They come from the CPU back end: with equal scores and powers of two for values, `out` spells
    them.
    """
    from foveal.torch import attention

    shape, group = workload.token_shape, workload.heads // workload.kv_heads
    keys = torch.arange(shape[-1])
    v = (one_hot(keys // _WORD) << (keys % _WORD)[:, None]).double()[:, None].expand(*shape, 1, -1)
    q = v.new_zeros(*shape, group, 1)
    rate = workload.dropout
    out = attention(
        q, q[..., :1, :], v, dropout=rate, seed=DROPOUT_SEED, head_offset=kv_head * group
    )
    return (out * (len(keys) * (1 - rate))).round().long().flatten(0, -3).transpose(0, 1)


def _reference(problem: Problem, kv_head: int, start: int, sink: bool) -> dict[str, Tensor]:
    """One key head's results for the rows from `start`, as [heads, rows, size] or [heads]."""
    workload = problem.workload
    group = workload.heads // workload.kv_heads
    all_q, all_dout = (_heads(x, kv_head, group) for x in (problem.q, problem.dout))
    k, v = (_heads(x, kv_head, 1)[0].double() for x in (problem.k, problem.v))
    sinks = _heads(problem.sink, kv_head, group).double()[:, None, None]
    if not sink:
        sinks = torch.full_like(sinks, -torch.inf)
    first, end = key_intervals(workload)
    first_on_device, end_on_device = first.to(k.device), end.to(k.device)
    scale = workload.dim**-0.5
    bits = _dropout_bits(workload, kv_head).to(k.device) if workload.dropout else None
    bias = (
        None if problem.bias is None else problem.bias.detach()[kv_head * group :][:group].double()
    )
    dbias = None if bias is None else torch.zeros_like(bias)
    length = workload.token_shape[-1]

    # With many heads to a key head, all their rows in float64 would fill a GPU.
    out, dq = (torch.zeros_like(x, dtype=torch.float32) for x in (all_dout, all_q))
    dk, dv = torch.zeros_like(k), torch.zeros_like(v)
    dsink, max_logit = k.new_zeros(group), k.new_full((group,), -torch.inf)
    step = max(1, min(1024, _CHUNK_SCORES // (group * max(workload.key_lengths))))
    for top in range(start, workload.tokens, step):
        rows = slice(top, top + step)
        q, dout = all_q[:, rows].double(), all_dout[:, rows].double()
        keys = torch.arange(int(first[top]), int(end[rows][-1]), device=k.device)
        hidden = (keys < first_on_device[rows, None]) | (keys >= end_on_device[rows, None])
        # Within the batch row.
        query = torch.arange(top, top + len(hidden), device=k.device) % length
        if problem.select:
            hidden |= ~problem.select.named(kv_head, query, keys)
            needed = ~hidden.all(0)
            keys, hidden = keys[needed], hidden[:, needed]
        key = keys % length
        scores = scale * q @ k[keys].T
        slope: Tensor | float = 1.0  # Of the capped score, with respect to the raw one.
        if workload.softcap:
            tanh = (scores / workload.softcap).tanh_()
            scores, slope = workload.softcap * tanh, 1 - tanh.square()
        if problem.mask:
            heads = torch.arange(group, device=k.device) + kv_head * group
            hidden = hidden | ~problem.mask.visible(heads, query, key)
        if bias is not None:
            scores += bias[:, query[:, None], key]
        scores.masked_fill_(hidden, -torch.inf)
        max_logit = torch.maximum(max_logit, scores.amax((1, 2)))
        lse = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)
        p = scores.sub_(lse).exp_()
        kept, dp = p, dout @ v[keys].T
        if bits is not None:
            keep = (bits[:, rows, key // _WORD] >> key % _WORD & 1).double() / (
                1 - workload.dropout
            )
            kept, dp = p * keep, dp * keep
        out[:, rows] = exact = kept @ v[keys]
        delta = (dout * exact).sum(-1, keepdim=True)
        ds = dp.sub_(delta).mul_(p)
        if dbias is not None:
            dbias.index_add_(
                1, query, ds.new_zeros(group, len(query), length).index_add_(2, key, ds)
            )
        ds *= slope
        dq[:, rows] = scale * (ds @ k[keys])
        dk[keys] += scale * (ds.flatten(0, 1).T @ q.flatten(0, 1))
        dv[keys] += kept.flatten(0, 1).T @ dout.flatten(0, 1)
        dsink -= ((sinks - lse).exp() * delta).sum((1, 2))

    by_row = {"out": out, "dq": dq, "dk": dk[None], "dv": dv[None]}
    if workload.values_in_keys:
        by_row["dk"][..., : workload.dim_v] += by_row.pop("dv")
    if dbias is not None and start == 0:
        by_row["dbias"] = dbias
    by_head = {"dsink": dsink, "max_logit": max_logit} if start == 0 else {}
    return {name: x[:, start:] for name, x in by_row.items()} | by_head


def _heads(x: Tensor, kv_head: int, count: int) -> Tensor:
    """The `count` heads of `x` that belong to a key head, with the heads first."""
    x = x.detach()
    if x.dim() > 1:
        x = x.flatten(0, -3).transpose(0, 1)
    return x[kv_head * count : (kv_head + 1) * count]


def _run_norms(x: Tensor) -> Tensor:
    squares = pad(x.square().sum(-1), (0, -x.shape[1] % _RUN_ROWS))
    return squares.reshape(len(x), -1, _RUN_ROWS).sum(-1).sqrt()


class Checker:
    """Computes a problem's reference once, for all its contenders."""

    def __init__(self, problem: Problem, tolerance: float | None = None) -> None:
        workload = problem.workload
        self._tolerance = tolerance or _TOLERANCE[problem.q.dtype]
        self._kv_heads = sorted({0, workload.kv_heads - 1})
        self._start = 0
        # The last rows of a tree or a selection miss most of its keys.
        if workload.causal and not (workload.mask or workload.select):
            first, end = key_intervals(workload)
            scores_from_row = (end - first).flip(0).cumsum(0) * workload.heads // workload.kv_heads
            self._start = int((scores_from_row > _MAX_SCORES).sum())
        self._reference = functools.cache(functools.partial(_reference, problem))

    def fault(
        self, results: dict[str, Tensor], norms_only: bool = False, sink: bool = False
    ) -> str | None:
        """What is wrong with the results, if anything. Holding "dsink" implies `sink`."""
        references = [
            self._reference(kv_head, self._start, sink or "dsink" in results)
            for kv_head in self._kv_heads
        ]
        for name, result in results.items():
            if not result.isfinite().all():
                return f"{name} is not finite"
            if name not in references[0]:
                continue
            expected = torch.cat([reference[name] for reference in references])
            count = len(references[0][name])
            rows_first = result.transpose(0, 1) if name == "dbias" else result
            actual = torch.cat([_heads(rows_first, kv_head, count) for kv_head in self._kv_heads])
            by_row = actual.dim() > 1
            actual = actual[:, self._start :] if by_row else actual
            if norms_only:
                ratio = float(actual.double().norm() / expected.norm())
                if abs(ratio - 1) > _NORM_TOLERANCE:
                    return f"{name} has {ratio:.2g} times the norm that it should"
                continue
            error = actual - expected
            overall = float(error.norm() / expected.norm())
            if overall > self._tolerance:
                return f"{name} is off by {overall:.2g} of its norm"
            # Keys that nothing selects give 0 / 0, which would hide every other run.
            runs = (_run_norms(error) / _run_norms(expected)).nan_to_num() if by_row else None
            worst = 0.0 if runs is None else float(runs.max())
            if worst > _RUN_SLACK * self._tolerance:
                return f"{name} is off by {worst:.2g} of its norm in a run of {_RUN_ROWS} rows"
        return None
