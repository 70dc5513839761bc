"""Foveal and its peers. Each function prepares one for a problem; none of that is timed."""

import importlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .flex import flex
from .workloads.masks import Masked, listed
from .workloads.problem import DROPOUT_SEED, Attention, Problem, RefusedError, key_intervals

Contender = Callable[[Problem], Attention]

_FA3_MODULE = "flash_attn_interface"
_NOT_REPEATABLE = "PyTorch's call has no deterministic option"
_NO_MASK = "is not run with a general mask"


def foveal_with(problem: Problem, *, sink: bool, stats: bool, **more: Any) -> Attention:
    from foveal.torch import attention

    workload = problem.workload
    problem, documents = problem.in_foveals_form()
    options: dict[str, Any] = {
        **documents,
        "causal": workload.causal,
        "window": None if workload.window is None else (workload.window, 0),
        "softcap": workload.softcap,
        "bias": problem.bias,
        "sink": problem.sink if sink else None,
        "deterministic": workload.deterministic,
        **more,
    }
    if problem.mask:
        options["mask"] = problem.mask.argument
    if problem.select:
        options["select"] = problem.select.argument
    if workload.dropout:
        options |= {"dropout": workload.dropout, "seed": DROPOUT_SEED}
    v: Tensor | None = problem.v
    if workload.values_in_keys:
        v, options["value_dim"] = None, workload.dim_v

    def forward() -> dict[str, Tensor]:
        if not stats:
            return {"out": attention(problem.q, problem.k, v, **options)}
        out, statistics = attention(problem.q, problem.k, v, return_stats=True, **options)
        return {"out": out, "max_logit": statistics.max_logit}

    return Attention(problem, forward, sink)


def foveal(problem: Problem, **more: Any) -> Attention:
    return foveal_with(
        problem, sink=problem.workload.sink, stats=problem.workload.max_logit, **more
    )


def _sdpa_with(
    problem: Problem, backend: SDPBackend | None, mask: Tensor | None = None
) -> Attention:
    workload = problem.workload
    if workload.mask:
        raise RefusedError(_NO_MASK)
    if workload.bias:
        raise RefusedError("is not run with a bias")
    if workload.softcap:
        raise RefusedError("has no softcap")

    def forward() -> dict[str, Tensor]:
        q, k, v = (
            (x.unsqueeze(0) if workload.packed else x).transpose(1, 2)
            for x in (problem.q, problem.k, problem.v)
        )
        with nullcontext() if backend is None else sdpa_kernel(backend):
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
    """PyTorch's fused kernel on a CPU, and the kernel of its own choice on a GPU."""
    workload, mask = problem.workload, None
    if workload.packed or workload.window is not None:
        keys = torch.arange(workload.token_shape[-1])
        first, end = (x[: len(keys), None] for x in key_intervals(workload))
        # An additive mask saves a conversion in each call.
        mask = torch.where((keys >= first) & (keys < end), 0.0, -torch.inf).to(problem.q)
    backend = SDPBackend.FLASH_ATTENTION if problem.device == "cpu" else None
    return _sdpa_with(problem, backend, mask)


def fa2(problem: Problem) -> Attention:
    workload = problem.workload
    if workload.mask:
        raise RefusedError(_NO_MASK)
    if workload.bias:
        raise RefusedError("has no bias")
    if workload.softcap:
        raise RefusedError("PyTorch's call has no softcap")
    if workload.dim != workload.dim_v:
        raise RefusedError("needs one head size for keys and values")
    if workload.deterministic:
        raise RefusedError(_NOT_REPEATABLE)
    offsets = problem.cu_seqlens if workload.packed else None
    longest, longest_keys = max(workload.lengths), max(workload.key_lengths)

    def forward() -> dict[str, Tensor]:
        out, *_ = torch.ops.aten._flash_attention_forward.default(
            problem.q,
            problem.k,
            problem.v,
            cum_seq_q=offsets,
            cum_seq_k=offsets,
            max_q=longest,
            max_k=longest_keys,
            dropout_p=workload.dropout,
            is_causal=workload.causal,
            return_debug_mask=False,
            window_size_left=workload.window,
            window_size_right=None if workload.window is None else 0,
        )
        return {"out": out}

    return Attention(problem, forward)


def _flash_attention(problem: Problem, module_name: str, **options: Any) -> Callable[[], Any]:
    """The call that FlashAttention-3 and 4 share."""
    workload = problem.workload
    if workload.dropout:
        raise RefusedError("has no dropout")
    if workload.bias:
        raise RefusedError("has no bias with a gradient")
    module = importlib.import_module(module_name)
    function = module.flash_attn_func
    # A mask's rule holds `causal` too. Given both, FA4's backward is wrong.
    causal = workload.causal and not workload.mask
    options |= {"causal": causal, "deterministic": workload.deterministic}
    if workload.window is not None:
        options["window_size"] = (workload.window, 0)
    if workload.softcap:
        options["softcap"] = workload.softcap
    if workload.packed and workload.mask:  # The mask holds the documents.
        return lambda: function(problem.q[None], problem.k[None], problem.v[None], **options)
    if workload.packed:
        function = module.flash_attn_varlen_func
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = problem.cu_seqlens
        options["max_seqlen_q"] = options["max_seqlen_k"] = max(workload.lengths)
    return lambda: function(problem.q, problem.k, problem.v, **options)


def fa3(problem: Problem) -> Attention:
    if problem.mask:
        raise RefusedError(_NO_MASK)
    call = _flash_attention(problem, _FA3_MODULE)
    return Attention(problem, lambda: {"out": call()})


def _fa4_mask(mask: Masked, dim: int) -> dict[str, Any]:
    """FA4's `mask_mod`, with lists of the tiles that its Hopper kernels use."""
    cutlass, cute, utils, sparsity = map(
        importlib.import_module,
        ("cutlass", "cutlass.cute", "flash_attn.cute.utils", "flash_attn.cute.block_sparsity"),
    )
    rule = mask.rule

    def mask_mod(batch: Any, head: Any, query: Any, key: Any, lengths: Any, tables: Any) -> Any:
        return utils.scalar_to_ssa(rule(tables, head[0], query[0], key[0]), cutlass.Boolean)

    def lists(width: int, by_key: bool) -> Any:
        partly, whole = (x.mT if by_key else x for x in mask.tiles(128, width))
        return sparsity.BlockSparseTensorsTorch(
            *listed(partly), *listed(whole), block_size=(128, width)
        )

    return {
        "mask_mod": cute.jit(mask_mod),
        "aux_tensors": mask.tables,
        "block_sparse_tensors": lists(128 if dim <= 128 else 80, by_key=False),
        "block_sparse_tensors_bwd": lists(128 if dim <= 128 else 64, by_key=True),
    }


def fa4(problem: Problem) -> Attention:
    workload = problem.workload
    if workload.dim != workload.dim_v and workload.heads != workload.kv_heads:
        raise RefusedError("its Hopper backward needs one head size for keys and values under GQA")
    if workload.deterministic and workload.window is not None:
        # That backward waits on semaphores, so an error in it would be a hang.
        raise RefusedError("is not run with a deterministic window, which its Hopper tests skip")
    # FA4 reads this on import. Its disk cache is how the workers' kernels reach the timed run.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    sink = problem.sink if workload.sink else None
    mask = _fa4_mask(problem.mask, workload.dim) if problem.mask else {}
    call = _flash_attention(problem, "flash_attn.cute", learnable_sink=sink, **mask)
    if mask and workload.packed:
        return Attention(problem, lambda: {"out": call()[0].squeeze(0)}, workload.sink)
    return Attention(problem, lambda: {"out": call()[0]}, workload.sink)


GPU_CONTENDERS: dict[str, Contender] = {
    "foveal": foveal,
    "fa4": fa4,
    "fa3": fa3,
    "cudnn": cudnn,
    "flex": flex,
    "fa2": fa2,
}
# Of the suites `cpu` and `small`.
CPU_CONTENDERS: dict[str, Contender] = {"foveal": foveal, "sdpa": sdpa}


def installed() -> list[str]:
    found = {
        "fa3": importlib.util.find_spec(_FA3_MODULE),
        # By distribution, because FlashAttention-2's package has the same name.
        "fa4": list(importlib.metadata.distributions(name="flash-attn-4")),
    }
    return [name for name in GPU_CONTENDERS | CPU_CONTENDERS if found.get(name, True)]
