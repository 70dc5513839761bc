"""`DotProductAttention`, a Flax Linen module."""

from typing import Any

import jax.numpy as jnp
from flax import linen
from jax import Array

from foveal.compat.transformer_engine_jax._fused import fused_attn
from foveal.compat.transformer_engine_jax._kinds import AttnSoftmaxType, QKVLayout, read_kind
from foveal.compat.transformer_engine_jax._sequences import SequenceDescriptor


class _SoftmaxOffset(linen.Module):
    heads: int

    @linen.compact
    def __call__(self) -> Any:
        zeros = linen.with_logical_partitioning(
            linen.initializers.zeros, (None, "nvte_head", None, None)
        )
        return self.param("softmax_offset", zeros, (1, self.heads, 1, 1), jnp.float32)


class DotProductAttention(linen.Module):
    """Transformer Engine's module of this name, with the parameters of its fused back end.

    The softmax is always in fp32, which satisfies `float32_logits`.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: Any = "causal"
    attn_bias_type: Any = None
    dtype: Any = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: Any = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = None
    window_size: tuple[int, int] | None = None
    max_segments_per_seq: int | None = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: Any = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: Any = "vanilla"
    score_mod: object = None
    score_mod_bprop: object = None
    return_max_logit: bool = False

    @linen.compact
    def __call__(
        self,
        query: Array,
        key: Array | None,
        value: Array | None,
        sequence_descriptor: SequenceDescriptor | Array | None = None,
        bias: Array | None = None,
        *,
        deterministic: bool = False,
        mask: SequenceDescriptor | Array | None = None,
        score_mod_tensors: object = None,
        score_mod_bprop_tensors: object = None,
    ) -> Any:
        if mask is not None and sequence_descriptor is not None:
            raise ValueError("mask is given beside sequence_descriptor; expected only one of them")
        if self.dtype is not None and query.dtype != self.dtype:
            raise ValueError(f"dtype is {jnp.dtype(self.dtype)}; expected None, or the query's")
        layout = read_kind("qkv_layout", self.qkv_layout, QKVLayout)
        qkv = [x for x in (query, key, value)[: len(layout.value.split("_"))] if x is not None]
        if self.transpose_batch_sequence:
            qkv = [x.swapaxes(0, 1) for x in qkv]
        softmax = read_kind("softmax_type", self.softmax_type, AttnSoftmaxType)
        offset = None
        if softmax is AttnSoftmaxType.LEARNABLE_SOFTMAX:
            # Transformer Engine's checkpoints have it under this name.
            offset = _SoftmaxOffset(query.shape[-2], name="_FusedDotProductAttention_0")()
        drops = self.attention_dropout > 0 and not deterministic
        bias_type: Any = self.attn_bias_type or ("no_bias" if bias is None else "post_scale_bias")
        result = fused_attn(
            qkv,
            None if bias is None else bias.astype(query.dtype),
            sequence_descriptor if mask is None else mask,
            self.make_rng(self.dropout_rng_name) if drops else None,
            bias_type,
            self.attn_mask_type,
            layout,
            softmax,
            query.shape[-1] ** -0.5 if self.scale_factor is None else self.scale_factor,
            self.attention_dropout,
            is_training=not deterministic,
            window_size=self.window_size,
            context_parallel_strategy=self.context_parallel_strategy,
            context_parallel_causal_load_balanced=self.context_parallel_causal_load_balanced,
            context_parallel_axis=self.context_parallel_axis,
            context_checkpoint_name=self.context_checkpoint_name,
            softmax_offset=offset,
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
            return_max_logit=self.return_max_logit,
        )
        if not self.transpose_batch_sequence:
            return result
        if self.return_max_logit:
            return result[0].swapaxes(0, 1), result[1]
        return result.swapaxes(0, 1)
