"""`fused_attn`."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from foveal._context_parallel import Layout
from foveal.compat.transformer_engine_jax._kinds import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    read_kind,
)
from foveal.compat.transformer_engine_jax._sequences import (
    SequenceDescriptor,
    lengths_of,
    segment_ids_of,
)
from foveal.jax import ContextParallel, attention
from foveal.jax._operator.gradient import also_named


def fused_attn(
    qkv: Sequence[Array],
    bias: Array | None,
    sequence_descriptor: SequenceDescriptor | Array | None,
    seed: Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int | None = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Array | None = None,
    stripe_size: int | None = None,
    score_mod: object = None,
    score_mod_bprop: object = None,
    score_mod_tensors: object = None,
    score_mod_bprop_tensors: object = None,
    return_max_logit: bool = False,
) -> Any:
    """Transformer Engine's function of this name, on Foveal's kernels. Returns `[B, Sq, H, Dv]`,
    or with `return_max_logit` a pair of that and each head's largest score.

    A pack may hold any number of segments, whatever `max_segments_per_seq` says.
    """
    modifiers = score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors
    if any(x is not None for x in modifiers):
        raise ValueError(
            "score_mod, score_mod_bprop or their tensors are given; expected None, since those "
            "build cuDNN graphs. foveal.jax.attention has softcap, alibi and bias"
        )
    layout = read_kind("qkv_layout", qkv_layout, QKVLayout)
    mask = read_kind("attn_mask_type", attn_mask_type, AttnMaskType).value
    q, k, v = _unpacked(qkv, layout.value)
    is_thd = layout.is_thd()
    documents: dict[str, Any] = {}
    if is_thd and "padding" not in mask:
        raise ValueError(f"attn_mask_type is {mask!r}; with a THD layout, expected a padding type")
    if is_thd:
        documents["segment_ids"] = segment_ids_of(sequence_descriptor, (q.shape[1], k.shape[1]))
    elif "padding" in mask:
        documents["seqlens"] = lengths_of(sequence_descriptor)
    elif sequence_descriptor is not None:
        warnings.warn(
            f"attn_mask_type is {mask!r}, so sequence_descriptor has no effect, as in Transformer "
            "Engine. Use a padding type, or pass None",
            stacklevel=2,
        )

    cp = None
    if context_parallel_axis:
        order: Layout = "striped" if is_thd else "zigzag"
        strategy = read_kind("context_parallel_strategy", context_parallel_strategy, CPStrategy)
        cp = ContextParallel(
            q.shape[1],
            axis_name=context_parallel_axis,
            strategy="p2p" if strategy is CPStrategy.RING else "all_gather",
            layout=order if context_parallel_causal_load_balanced else "contiguous",
        )
        if cp._placement().ranks == 1:
            cp = None
        else:
            documents = _across_devices(cp, documents, bias, stripe_size)

    dropout = dropout_probability if is_training else 0.0
    with also_named(context_checkpoint_name):
        result: Any = attention(
            q,
            k,
            v,
            **documents,
            causal="causal" in mask,
            align="end" if "bottom_right" in mask else "start",
            window=window_size,
            scale=scaling_factor,
            bias=_bias(bias, attn_bias_type, scaling_factor),
            sink=_sink(softmax_offset, softmax_type, q.shape[2]),
            dropout=dropout,
            seed=_first_key(seed) if dropout and seed is not None else None,
            cp=cp,
            return_stats=return_max_logit,
        )
    return (result[0], result[1].max_logit) if return_max_logit else result


def _unpacked(qkv: Sequence[Array], layout: str) -> list[Array]:
    counts = [3 if "3" in part else 2 if "2" in part else 1 for part in layout.split("_")]
    shapes = [x.shape for x in qkv]
    if [x[2] if len(x) == 5 and x[2] > 1 else len(x) == 4 for x in shapes] != counts:
        expected = ", ".join("[B, S, H, D]" if n == 1 else f"[B, S, {n}, H, D]" for n in counts)
        raise ValueError(f"qkv has shapes {shapes}; qkv_layout {layout!r} expects {expected}")
    return [part for x in qkv for part in (jnp.unstack(x, axis=2) if x.ndim == 5 else [x])]


def _across_devices(
    cp: ContextParallel, documents: dict[str, Any], bias: Array | None, stripe_size: int | None
) -> dict[str, Any]:
    """The documents as `cp` takes them."""
    ids = documents.get("segment_ids")
    multiple = cp._placement().ranks * (1 + (cp.layout == "zigzag"))
    unsupported = {
        "a bias": bias is not None,
        "a padding mask type with a BSHD layout": "seqlens" in documents,
        "a sequence_descriptor other than one array of segment ids": isinstance(ids, tuple),
        f"stripe_size {stripe_size}": stripe_size not in (None, 1),
        f"{cp.total_length} tokens, which is no multiple of {multiple}": cp.total_length % multiple,
    }
    for what, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"context_parallel_axis does not support {what}")
    return {"segment_ids": ids}


def _bias(bias: Array | None, bias_type: AttnBiasType, scale: float) -> Array | None:
    kind = read_kind("attn_bias_type", bias_type, AttnBiasType)
    if (bias is None) != (kind is AttnBiasType.NO_BIAS):
        expected = "an array" if bias is None else "None"
        raise ValueError(f"attn_bias_type is {kind.value!r}; expected bias to be {expected}")
    if bias is not None and kind is AttnBiasType.PRE_SCALE_BIAS:
        return bias.astype(jnp.promote_types(bias.dtype, jnp.float32)) * scale
    return bias


def _sink(offset: Array | None, softmax_type: AttnSoftmaxType, heads: int) -> Array | None:
    kind = read_kind("softmax_type", softmax_type, AttnSoftmaxType)
    expected = (1, heads, 1, 1) if kind is AttnSoftmaxType.LEARNABLE_SOFTMAX else None
    if (shape := None if offset is None else offset.shape) != expected:
        raise ValueError(
            f"softmax_offset has shape {shape}; softmax_type {kind.value!r} expects {expected}"
        )
    if kind is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX:
        return jnp.zeros(heads)
    return None if offset is None else offset.ravel()


def _first_key(seed: Array) -> Array:
    """Transformer Engine takes a key for each device. Foveal's mask does not depend on devices."""
    is_typed = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    return seed.reshape(-1, *([] if is_typed else seed.shape[-1:]))[0]
