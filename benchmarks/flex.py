"""Compiled FlexAttention as a contender."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .workloads import Workload
from .workloads.masks import Masked, listed
from .workloads.problem import Attention, Problem, RefusedError, key_intervals

_BLOCK = 128


def _mask_function(workload: Workload, first: Tensor, end: Tensor) -> Callable[..., Tensor]:
    """The cheapest predicate that fits.

    Windows and documents enter as tensors, so that other values reuse the compiled kernels.
    """
    if not workload.causal:
        return lambda b, h, query, key: (key >= first[query]) & (key < end[query])
    if workload.packed:
        return lambda b, h, query, key: (key <= query) & (key >= first[query])
    if workload.window is not None:
        window = torch.tensor(workload.window, dtype=torch.int32, device=first.device)
        return lambda b, h, query, key: (key <= query) & (query - key <= window)
    return lambda b, h, query, key: key <= query


def block_mask(workload: Workload, device: str) -> Any:
    """What `create_block_mask` gives, without its quadratic memory or a compilation of its own."""
    length = workload.token_shape[-1]
    first, end = (x[:length].to(device, torch.int32) for x in key_intervals(workload))
    # Interval ends never decrease, so a block's first and last rows speak for all of it.
    top = torch.arange(0, length, _BLOCK, device=device)
    bottom = (top + _BLOCK).clamp(max=length) - 1
    touched = (bottom >= first[top, None]) & (top < end[bottom, None])
    full = (top >= first[bottom, None]) & (top + _BLOCK <= end[top, None])
    full &= (top + _BLOCK <= length)[:, None]
    function = _mask_function(workload, first, end)
    return _from_tiles((touched & ~full)[None, None], full[None, None], function, length)


def general_block_mask(mask: Masked, length: int) -> Any:
    rule, tables = mask.rule, mask.tables
    return _from_tiles(
        *mask.tiles(_BLOCK, _BLOCK), lambda b, h, query, key: rule(tables, h, query, key), length
    )


def _from_tiles(partly: Tensor, whole: Tensor, function: Callable[..., Tensor], length: int) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    return BlockMask.from_kv_blocks(
        *listed(partly),
        *listed(whole),
        BLOCK_SIZE=_BLOCK,
        mask_mod=function,
        seq_lengths=(length, length),
    )


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch._dynamo

    # Static shapes give the fastest kernels, at one compilation for each.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, fullgraph=True, dynamic=False)


@functools.cache
def _compiled() -> Callable[..., dict[str, Tensor]]:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    # The transposes are compiled too: otherwise the backward would copy dout.
    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        bias: Tensor | None,
        sink: Tensor | None,
        max_logit: bool,
        softcap: float | None,
    ) -> dict[str, Tensor]:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if softcap:
                score = softcap * torch.tanh(score / softcap)
            return score if bias is None else score + bias[h, query, key]

        packed = q.dim() == 3
        if packed:
            q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
        result: Any = flex_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            score_mod=score_mod if softcap or bias is not None else None,
            block_mask=mask,
            enable_gqa=q.shape[2] != k.shape[2],
            return_aux=AuxRequest(lse=sink is not None, max_scores=max_logit),
        )
        out, aux = result
        out = out.transpose(1, 2)
        if sink is not None:
            out = (out * torch.sigmoid(aux.lse.transpose(1, 2) - sink).unsqueeze(-1)).to(q.dtype)
        results = {"out": out.squeeze(0) if packed else out}
        if max_logit:
            results["max_logit"] = aux.max_scores.detach().amax(dim=(0, 2))
        return results

    return _compile(attend)


def flex(problem: Problem) -> Attention:
    workload = problem.workload
    if workload.dropout:
        raise RefusedError("has no dropout")
    mask = None
    if problem.mask:
        mask = general_block_mask(problem.mask, workload.token_shape[-1])
    elif workload.causal or workload.packed:
        mask = block_mask(workload, problem.device)
    sink = problem.sink if workload.sink else None
    tensors = (problem.q, problem.k, problem.v, mask, problem.bias, sink)
    call = functools.partial(_compiled(), *tensors, workload.max_logit, workload.softcap)
    return Attention(problem, call, workload.sink)


def variant(workload: Workload) -> Workload:
    """Equal for workloads that share their compiled kernels."""
    window = None if workload.packed or workload.window is None else 0
    same = replace(workload, name="", deterministic=False, segment_ids=False, row_length=None)
    return replace(same, lengths=workload.token_shape, window=window)
