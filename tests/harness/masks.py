"""Which keys a query sees. It repeats the library's rules on purpose, in another form."""

import torch


def score_shape(case):
    """[batch, heads, queries, keys], with a pack as a batch of one."""
    batch, q_rows = (1, *case.queries.shape)[-2:]
    return batch, case.heads[0], q_rows, case.key_side.shape[-1]


def with_four_axes(x):
    return x[(None,) * (4 - x.ndim)]


def positions(case, q_length, k_length, device):
    """Those of a document's queries, as a column, and of its keys."""
    p = torch.arange(q_length, device=device)[:, None]
    if case.align == "end":
        p = p + (k_length - q_length)
    return p, torch.arange(k_length, device=device)


def visible(case, q_length, k_length, device="cpu"):
    """[q_length, k_length]: which keys each query of a document sees."""
    p, j = positions(case, q_length, k_length, device)

    def bounded(size):  # Any larger size acts the same, and this one cannot overflow.
        return min(size, q_length + k_length)

    near = torch.ones(q_length, k_length, dtype=torch.bool, device=device)
    left, right = case.window or (None, None)
    if left not in (None, -1):
        near &= j >= p - bounded(left)
    if right not in (None, -1):
        near &= j <= p + bounded(right)
    if case.chunk is not None:
        near &= j // bounded(case.chunk) == p // bounded(case.chunk)
    seen = near | (j < bounded(case.keep_first))
    return seen & (j <= p) if case.causal else seen
