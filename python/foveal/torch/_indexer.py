"""`top_keys` and `selected_weights`: the indexer of sparse attention, and its training target."""

from typing import Any

import torch
from torch import Tensor

from foveal import _indexer as rules
from foveal._arguments import Options, Selection, not_floating
from foveal._context_parallel import check_rows
from foveal.torch._attention import _Lengths, _read, _Sides, _widened
from foveal.torch._context_parallel.context import ContextParallel
from foveal.torch._groups import is_distributed
from foveal.torch._operator import dispatch, indexer
from foveal.torch._operator.inputs import Inputs
from foveal.torch._operator.launch import statistics_dtype


def top_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    *,
    key_block: int = 1,
    cu_seqlens: _Sides = None,
    seqlens: _Lengths = None,
    segment_ids: Tensor | None = None,
    causal: bool = False,
    deterministic: bool = False,
    cp: ContextParallel | None = None,
) -> tuple[Selection[Tensor], Tensor]:
    """Each query's best keys by `sum_h weights[h] * relu(dot(q[h], k))`, in bounded memory.

    Args:
        q: The indexer's queries: `[B, Sq, H, D]`, or packed `[Tq, H, D]`.
        k: Its keys: `[B, Sk, G, D]`, or packed. Each of the G heads makes a list of its own, with
            `H / G` heads of q.
        weights: q's shape without the last axis. Fold any scale into them.
        count: How many entries a list has.
        key_block: Choose blocks of this many keys. A block is scored by the row of k that holds
            its last token, and only by queries that see all of it.
        cu_seqlens, seqlens, segment_ids, causal, deterministic, cp: As for `attention`.

    Returns:
        `attention`'s `select`, and the differentiable scores of its entries in float32 (float64 for
        float64 input). Both are `[..., Sq, G, count]`. A list ascends. If the query sees fewer
        blocks, it ends in -1, with scores of `-inf`.
    """
    _read.check_tensor("weights", weights)
    if not weights.is_floating_point():
        raise not_floating("weights", weights.dtype)
    key_block = _read.integer("key_block", key_block)
    q, k, ranges = _candidates(q, k, cu_seqlens, seqlens, segment_ids, causal, cp)
    indices, scores = indexer.top_keys(
        q,
        k,
        ranges,
        weights.to(statistics_dtype(q)),
        _read.integer("count", count),
        key_block,
        _read.flag("deterministic", deterministic),
    )
    return Selection(indices, key_block), scores


def selected_weights(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    select: Selection[Tensor],
    *,
    cu_seqlens: _Sides = None,
    seqlens: _Lengths = None,
    segment_ids: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    cp: ContextParallel | None = None,
) -> Tensor:
    """The attention weight that each entry of `select` gets: `sum_h exp(scale * dot(q, k) - lse)`.

    The sum runs over the heads that share a list, and over the visible keys of a block. It is what
    an indexer learns to predict, and has no gradient.

    Args:
        q, k: Those of an `attention` call, which may have been dense.
        lse: That call's `Stats.lse`.
        select, cu_seqlens, seqlens, segment_ids, causal, scale, cp: As for `attention`.

    Returns:
        `[..., Sq, G, K]` in lse's dtype. An entry that names no visible key has 0.
    """
    _read.check_tensor("lse", lse)
    indices, options = _read.selection(select, Options())
    scale = None if scale is None else _read.number("scale", scale)
    with torch.no_grad():
        q, k, ranges = _candidates(q, k, cu_seqlens, seqlens, segment_ids, causal, cp)
        sums: Tensor = indexer.selected_weights(
            q, k, ranges, lse, indices, options.key_block, options.query_block, scale
        )
    return sums


def _candidates(
    q: Tensor, k: Tensor, cu_seqlens: Any, seqlens: Any, segment_ids: Any, causal: bool, cp: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """q, all ranks' k, and each query's range of its rows."""
    _read.check_operands(q, k, None)
    for name, x in (("q", q), ("k", k)):
        if is_distributed(x) or x.is_nested:
            raise ValueError(
                f"{name} is a DTensor or a nested tensor; expected its local part or its values"
            )
    rules.check_dtype(q.dtype)
    rules.check_sides(segment_ids)
    causal = _read.flag("causal", causal)
    q, k, *_ = dispatch.autocast(Inputs(q, k, None))
    if cp is None:
        documents = _read.documents(cu_seqlens, seqlens, segment_ids, _widened)
        return q, k, indexer.key_ranges(q.detach(), k.detach(), list(documents), causal)
    if not isinstance(cp, ContextParallel):
        raise _read.wrong_type("cp", cp, "a foveal.torch.ContextParallel or None")
    rules.check_cp(cp._spans, cu_seqlens=cu_seqlens, seqlens=seqlens, segment_ids=segment_ids)
    k = cp.unshard(k, -3)
    first = cp.shard(torch.arange(cp._total, device=q.device)) - cp.positions.to(q.device)
    ids = cp.unshard((first + 1) * cp.valid.to(q.device), -1).expand(k.shape[:-2])
    check_rows(cp.rows, q=q.shape)  # After the collectives, so that no rank waits for this one.
    ranges = indexer.key_ranges(k.detach(), k.detach(), [*[None] * 4, ids, ids], causal)
    return q, k, cp.shard(ranges, k.ndim - 3)
