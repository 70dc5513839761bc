"""Foveal and its peers. Each function prepares one for a problem; none of that is timed."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .flex import flex
from .problem import DROPOUT_SEED, Attention, Problem, RefusedError, key_intervals

Contender = Callable[[Problem], Attention]

_FA3_MODULE = "flash_attn_interface"
_NOT_REPEATABLE = "PyTorch's call has no deterministic option"


def foveal_with(problem: Problem, *, sink: bool, stats: bool, **more: Any) -> Attention:
    from foveal.torch import attention

    workload = problem.workload
    options: dict[str, Any] = {
        "cu_seqlens": problem.cu_seqlens if workload.packed else None,
        "causal": workload.causal,
        "window": None if workload.window is None else (workload.window, 0),
        "bias": problem.bias,
        "sink": problem.sink if sink else None,
        "deterministic": workload.deterministic,
        **more,
    }
    if workload.dropout:
        options |= {"dropout": workload.dropout, "seed": DROPOUT_SEED}

    def forward() -> dict[str, Tensor]:
        if not stats:
            return {"out": attention(problem.q, problem.k, problem.v, **options)}
        out, statistics = attention(problem.q, problem.k, problem.v, return_stats=True, **options)
        return {"out": out, "max_logit": statistics.max_logit}

    return Attention(problem, forward, sink)


def foveal(problem: Problem, **more: Any) -> Attention:
    return foveal_with(
        problem, sink=problem.workload.sink, stats=problem.workload.max_logit, **more
    )


def _sdpa_with(problem: Problem, backend: SDPBackend, mask: Tensor | None = None) -> Attention:
    workload = problem.workload
    if workload.bias:
        raise RefusedError("is not run with a bias")

    def forward() -> dict[str, Tensor]:
        q, k, v = (
            (x.unsqueeze(0) if workload.packed else x).transpose(1, 2)
            for x in (problem.q, problem.k, problem.v)
        )
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(
                q,
                k,
                v,
                attn_mask=mask,
                dropout_p=workload.dropout,
                is_causal=workload.causal and mask is None,
                enable_gqa=workload.heads != workload.kv_heads,
            ).transpose(1, 2)
        return {"out": out.squeeze(0) if workload.packed else out}

    return Attention(problem, forward)


def cudnn(problem: Problem) -> Attention:
    if problem.workload.packed or problem.workload.window is not None:
        raise RefusedError("PyTorch's SDPA reaches cuDNN only without packing and windows")
    if problem.workload.deterministic:
        raise RefusedError(_NOT_REPEATABLE)
    return _sdpa_with(problem, SDPBackend.CUDNN_ATTENTION)


def sdpa(problem: Problem) -> Attention:
    """PyTorch's fused CPU kernel. The mask is additive, which saves a conversion in each call."""
    mask = None
    if problem.workload.packed:
        first, end = key_intervals(problem.workload)
        keys = torch.arange(problem.workload.tokens)
        mask = torch.where((keys >= first[:, None]) & (keys < end[:, None]), 0.0, -torch.inf)
    return _sdpa_with(problem, SDPBackend.FLASH_ATTENTION, mask)


def fa2(problem: Problem) -> Attention:
    workload = problem.workload
    if workload.bias:
        raise RefusedError("has no bias")
    if workload.dim != workload.dim_v:
        raise RefusedError("needs one head size for keys and values")
    if workload.deterministic:
        raise RefusedError(_NOT_REPEATABLE)
    offsets = problem.cu_seqlens if workload.packed else None
    longest = max(workload.lengths)

    def forward() -> dict[str, Tensor]:
        out, *_ = torch.ops.aten._flash_attention_forward.default(
            problem.q,
            problem.k,
            problem.v,
            cum_seq_q=offsets,
            cum_seq_k=offsets,
            max_q=longest,
            max_k=longest,
            dropout_p=workload.dropout,
            is_causal=workload.causal,
            return_debug_mask=False,
            window_size_left=workload.window,
            window_size_right=None if workload.window is None else 0,
        )
        return {"out": out}

    return Attention(problem, forward)


def fa3(problem: Problem) -> Attention:
    if problem.workload.dropout:
        raise RefusedError("has no dropout")
    if problem.workload.bias:
        raise RefusedError("has no bias")
    module = importlib.import_module(_FA3_MODULE)
    workload = problem.workload
    function = module.flash_attn_func
    options: dict[str, Any] = {
        "causal": workload.causal,
        "window_size": (-1, -1) if workload.window is None else (workload.window, 0),
        "deterministic": workload.deterministic,
    }
    if workload.packed:
        function = module.flash_attn_varlen_func
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = problem.cu_seqlens
        options["max_seqlen_q"] = options["max_seqlen_k"] = max(workload.lengths)
    return Attention(problem, lambda: {"out": function(problem.q, problem.k, problem.v, **options)})


GPU_CONTENDERS: dict[str, Contender] = {
    "foveal": foveal,
    "fa3": fa3,
    "cudnn": cudnn,
    "flex": flex,
    "fa2": fa2,
}
CPU_CONTENDERS: dict[str, Contender] = {"foveal": foveal, "sdpa": sdpa}


def installed() -> list[str]:
    names = GPU_CONTENDERS | CPU_CONTENDERS
    return [name for name in names if name != "fa3" or importlib.util.find_spec(_FA3_MODULE)]
