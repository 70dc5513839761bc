"""A module for Megatron-Core's `core_attention` slot, and `with_foveal`, which puts it in.

Megatron-Core is imported only for what it alone knows: its classes, generators, groups and
checkpoints. Tested with Megatron-Core 0.21.
"""

import dataclasses
import enum
import importlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from foveal.compat import transformer_engine
from foveal.compat.transformer_engine._arguments import choose

__all__ = ["DotProductAttention", "with_foveal"]

_UNSUPPORTED = ("fp8_dot_product_attention", "fp8_multi_head_attention")
_ARRAYS = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
_PACKED_MASK_TYPES = {
    "no_mask": "padding",
    "causal": "padding_causal",
    "causal_bottom_right": "padding_causal_bottom_right",
}
_Spec = TypeVar("_Spec")


class DotProductAttention(transformer_engine.DotProductAttention):
    """Stands in for `megatron.core.extensions.transformer_engine.TEDotProductAttention`.

    Attributes:
        current_max_attn_logits: With `config.qk_clip` or `config.log_max_attention_logit`, each
            local head's largest logit since this was last set to `None`, as Megatron's clip does.
            With `qk_clip` it is the logit before softcap and bias.
    """

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: enum.Enum,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        num_splits: int | None = None,
        cp_comm_type: str | None = "p2p",
        pg_collection: Any = None,
    ) -> None:
        for name in _UNSUPPORTED:
            if getattr(config, name, False):
                raise ValueError(f"config.{name} is True; expected False, since Foveal lacks it")
        if num_splits not in (1, None):
            raise ValueError(f"num_splits is {num_splits!r}; expected 1 or None")
        # Older releases lack the settings that are read with a default.
        layout = getattr(config, "attention_cp_layout", "zigzag")
        choose("config.attention_cp_layout", layout, ("zigzag", "contiguous"))
        self._contiguous = layout == "contiguous"
        cp_comm_type = cp_comm_type or "p2p"
        cp_group = None
        if config.context_parallel_size > 1:
            cp_group = _group(pg_collection, "hcp" if cp_comm_type == "a2a+p2p" else "cp")
        dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        super().__init__(
            config.num_attention_heads,
            (k_channels or config.kv_channels, v_channels or config.kv_channels),
            num_gqa_groups=config.num_query_groups,
            attention_dropout=dropout,
            attn_mask_type=attn_mask_type.name,
            window_size=_window_of_layer(config, layer_number),
            softcap=getattr(config, "attn_logit_softcapping", None) or 0.0,
            sequence_parallel=config.sequence_parallel,
            tp_size=config.tensor_model_parallel_size,
            get_rng_state_tracker=_tracker,
            tp_group=_group(pg_collection, "tp"),
            layer_number=layer_number,
            attention_type=attention_type,
            cp_group=cp_group,
            cp_comm_type=cp_comm_type,
            softmax_scale=softmax_scale,
            softmax_type=config.softmax_type,
            return_max_logit=config.qk_clip or config.log_max_attention_logit,
        )
        self.config = config
        self.deterministic |= config.deterministic_mode
        self.invariant = getattr(config, "batch_invariant_mode", False)
        self.current_max_attn_logits: Tensor | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Also marks the offset as split by heads, since leaving `"meta"` drops the marks."""
        super().reset_parameters()
        if self.softmax_offset is not None:
            # Or Megatron's gradient norm would take the ranks' heads for copies of one another.
            vars(self.softmax_offset).update(
                tensor_model_parallel=True, partition_dim=0, partition_stride=1
            )

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: torch.cuda.Stream | None,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: enum.Enum | str | None = None,
    ) -> None:
        """A contiguous `config.attention_cp_layout` holds for every group."""
        if self._contiguous:
            load_balancing_strategy = "no_load_balance"
        super().set_context_parallel_group(
            cp_group, cp_global_ranks, cp_stream, cp_comm_type, load_balancing_strategy
        )

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None,
        attn_mask_type: enum.Enum | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        num_splits: int | None = None,
        bf16_backward: bool | None = None,
    ) -> Tensor:
        """From `[S, B, H, D]`, or packed `[T, H, D]`, to the same with the heads merged."""
        mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type.name
        options: dict[str, Any] = {"num_splits": num_splits, "bf16_backward": bf16_backward}
        if packed_seq_params is not None:
            options |= {name: getattr(packed_seq_params, name) for name in ("qkv_format", *_ARRAYS)}
            if options["qkv_format"] == "thd":
                mask_type = _PACKED_MASK_TYPES.get(mask_type, mask_type)
        if attention_bias is not None:
            options["core_attention_bias_type"] = "post_scale_bias"
            options["core_attention_bias"] = attention_bias

        usual, own = self.cp_group, _group_of_batch(packed_seq_params, self.cp_group)
        if self._contiguous and own is not None and mask_type == "arbitrary":
            raise ValueError(
                "attn_mask_type is 'arbitrary'; expected another with a contiguous "
                "config.attention_cp_layout, since Megatron still shards a mask's rows in zigzag"
            )
        rest = self.cp_global_ranks, self.cp_stream, self.cp_comm_type, self._balancing
        if own is not usual:
            self.set_context_parallel_group(own, *rest)
        try:
            out: Tensor = super().forward(
                query, key, value, attention_mask, attn_mask_type=mask_type, **options
            )
        finally:
            if own is not usual:
                self.set_context_parallel_group(usual, *rest)

        if self.return_max_logit:
            out, largest = out
            so_far = self.current_max_attn_logits
            self.current_max_attn_logits = (
                largest if so_far is None else torch.maximum(so_far, largest)
            )
        return out

    def _feeds_a_clip(self) -> bool:
        """Megatron's clip scales the weights by `threshold / max`, which shrinks only `q . k`."""
        return bool(self.return_max_logit and self.config.qk_clip)

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: Sequence[tuple[int, int, int]] = (),
        metadata: dict[str, Any] | None = None,
    ) -> Any:
        """The entries of Megatron's own module in a distributed checkpoint."""
        if self.softmax_offset is None:
            return {}
        return _megatron("transformer.utils").make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=(metadata or {}).get("dp_cp_group"),
        )


def with_foveal(spec: _Spec) -> _Spec:
    """A copy of a layer's, block's or stack's specification, with Foveal in the place of Megatron's
    and Transformer Engine's dot-product attention. Other kinds of attention stay."""
    replaceable = (
        _megatron("transformer.dot_product_attention").DotProductAttention,
        _megatron("extensions.transformer_engine").TEDotProductAttention,
        DotProductAttention,
    )
    slots = []

    def convert(part: Any, name: str = "") -> Any:
        if name in ("core_attention", "module") and any(part is kind for kind in replaceable):
            slots.append(name)
            return DotProductAttention
        if isinstance(part, list):
            return [*map(convert, part)]
        if not dataclasses.is_dataclass(part) or isinstance(part, type):
            return part
        names = (field.name for field in dataclasses.fields(part) if field.init)
        return dataclasses.replace(part, **{n: convert(getattr(part, n), n) for n in names})

    converted: _Spec = convert(spec)
    if not slots:
        raise ValueError(
            f"spec is {spec!r:.80}; expected a specification in which some core_attention is "
            "Megatron's DotProductAttention or TEDotProductAttention"
        )
    return converted


def _megatron(module: str) -> Any:
    return importlib.import_module(f"megatron.core.{module}")


def _tracker() -> Any:
    tracker = _megatron("tensor_parallel.random").get_cuda_rng_tracker()
    return tracker if tracker.is_initialized() else None


def _group(pg_collection: Any, name: str) -> Any:
    if pg_collection is None:
        groups = _megatron("process_groups_config").ProcessGroupCollection
        pg_collection = groups.use_mpu_process_groups(required_pgs=[name])
    group = getattr(pg_collection, name, None)
    if group is None and name != "tp":
        raise ValueError(
            f"pg_collection.{name} is None; expected a group, since config.context_parallel_size "
            "is more than 1"
        )
    return group


def _group_of_batch(packed_seq_params: Any, usual: Any) -> Any:
    """A micro-batch may bring its own context-parallel group, or ask for none."""
    group = getattr(packed_seq_params, "cp_group", None)
    size = getattr(packed_seq_params, "local_cp_size", None)
    if group is None and size is None:
        return usual
    ranks = 1 if group is None else group.size()
    if size not in (None, ranks):
        raise ValueError(
            f"packed_seq_params.local_cp_size is {size}; expected {ranks}, or a cp_group that large"
        )
    return group if ranks > 1 else None


def _window_of_layer(config: Any, layer_number: int) -> Any:
    """Layers count from 1. With a number `n`, every nth has no window; a list has a flag each."""
    pattern = config.window_attn_skip_freq
    if pattern is None:
        return config.window_size
    windowed = layer_number % pattern if isinstance(pattern, int) else pattern[layer_number - 1]
    return config.window_size if windowed else None
