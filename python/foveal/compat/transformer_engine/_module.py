"""`DotProductAttention`: Transformer Engine's signatures and state around `attention`."""

import contextlib
import enum
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from foveal._arguments import LARGEST_SIZES
from foveal._context_parallel import Strategy, check_strategy
from foveal.compat._shared import read, to_python
from foveal.compat.transformer_engine import _arguments, _context, _ignored_mask
from foveal.compat.transformer_engine._arguments import FORMATS, Mask, choose, refuse_given
from foveal.torch import attention


class DotProductAttention(nn.Module):
    """Takes the arguments and the state dict of `transformer_engine.pytorch.DotProductAttention`.

    Head counts are those of all tensor-parallel ranks together. docs/switching.md says what is
    refused, and which arguments are only hints.
    """

    softmax_offset: nn.Parameter | None
    invariant = False
    precise = False

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: ProcessGroup | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: ProcessGroup | Sequence[ProcessGroup] | None = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: torch.cuda.Stream | None = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.name, self.layer_number = name, 1 if layer_number is None else layer_number
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        self.tp_size = tp_size if tp_group is None else tp_group.size()
        _check_multiple("num_gqa_groups", self.num_gqa_groups, "tp_size", self.tp_size)
        _check_multiple(
            "num_attention_heads", num_attention_heads, "num_gqa_groups", self.num_gqa_groups
        )
        dim, dim_v = _read_channels(kv_channels)
        # Megatron-Core's latent attention changes the second around a call with padded values.
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = dim, dim_v
        self.softmax_scale = dim**-0.5 if softmax_scale is None else to_python(softmax_scale)
        self.softcap = _arguments.read_softcap(softcap)

        self.qkv_format = choose("qkv_format", qkv_format, tuple(FORMATS))
        self.attn_mask_type = _arguments.read_mask_type(attn_mask_type)
        self.window_size = _arguments.window_under(self.attn_mask_type, window_size)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.attention_type = choose("attention_type", attention_type, ("self", "cross"))
        self.return_max_logit = bool(return_max_logit)
        self.deterministic = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"

        self.attention_dropout = read.number("attention_dropout", to_python(attention_dropout))
        if not 0 <= attention_dropout < 1:
            raise ValueError(
                f"attention_dropout is {attention_dropout}; expected at least 0, and less than 1"
            )
        # Under sequence parallelism the caller has forked the generator already.
        self._get_tracker = None if sequence_parallel else get_rng_state_tracker

        kinds = "vanilla", "off-by-one", "learnable"
        self.softmax_type = choose("softmax_type", softmax_type, kinds)
        self.register_parameter("softmax_offset", None)
        if softmax_type == "learnable":
            # Models written for Transformer Engine count on parameters that start on the GPU.
            on_gpu = torch.cuda.is_available() and torch.get_default_device().type == "cpu"
            heads = num_attention_heads // self.tp_size
            self.softmax_offset = nn.Parameter(
                torch.zeros(heads, device="cuda" if on_gpu else None)
            )

        self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def reset_parameters(self) -> None:
        """Zeros a learnable offset, as a module built on `"meta"` needs after `to_empty`."""
        if self.softmax_offset is not None:
            nn.init.zeros_(self.softmax_offset)

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        """The rank in this group gives the local heads dropout masks of their own."""
        if tp_group is not None and tp_group.size() != self.tp_size:
            raise ValueError(
                f"tp_group has {tp_group.size()} ranks; expected tp_size, which is {self.tp_size}"
            )
        self.tp_group = tp_group
        self._tp_rank = 0 if tp_group is None else tp_group.rank()

    def set_context_parallel_group(
        self,
        cp_group: ProcessGroup | Sequence[ProcessGroup] | None,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: torch.cuda.Stream | None,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: enum.Enum | str | None = None,
    ) -> None:
        """From now on, rank `r` of `P` passes pieces `r` and `2P - 1 - r` of each padded document,
        or under `"no_load_balance"` piece `r` of all the tokens.

        `cp_group` is `[a2a group, p2p group]` for `"a2a+p2p"`, and `None` for no context
        parallelism. The call communicates nothing, so it may precede every forward pass.
        """
        choose("cp_comm_type", cp_comm_type, ("p2p", "all_gather", "a2a", "a2a+p2p"))
        balancing = _arguments.read_balancing(load_balancing_strategy)
        groups: tuple[Any, ...] = ()
        if cp_group is not None:
            check_strategy(cp_comm_type, "cp_group", cp_group)
            groups = tuple(cp_group) if isinstance(cp_group, (tuple, list)) else (cp_group,)
        if not all(isinstance(group, ProcessGroup) for group in groups):
            raise read.wrong_type("cp_group", cp_group, "a process group that this rank is in")
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type
        self.cp_global_ranks, self.cp_stream = cp_global_ranks, cp_stream
        self._balancing = balancing
        self._cp_groups = groups if _context.rank_count(groups) > 1 else ()

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        score_mod: None = None,
        score_mod_bprop: None = None,
        score_mod_tensors: None = None,
        score_mod_bprop_tensors: None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: None = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Any:
        """The output with its heads merged, or with `return_max_logit` `(out, max_logit)`."""
        refuse_given("Foveal keeps no cache of keys", inference_params=inference_params)
        refuse_given(
            "FP8 is an option of foveal.torch.attention alone",
            fp8_output=fp8_output,
            bf16_backward=bf16_backward,
        )
        refuse_given(
            "Foveal runs no cuDNN graph",
            score_mod=score_mod,
            score_mod_bprop=score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        refuse_given(
            "all documents of a call have one mask type and window",
            thd_attention_policies=thd_attention_policies,
        )
        choose("thd_attention_policy_dispatch", thd_attention_policy_dispatch, ("auto", "grouped"))
        if num_splits not in (1, None):
            raise ValueError(f"num_splits is {num_splits!r}; expected 1 or None")

        qkv_format = choose("qkv_format", qkv_format or self.qkv_format, tuple(FORMATS))
        q, k, v = _arguments.read_operands(
            qkv_format, query_layer, key_layer, value_layer, qkv_layer, kv_layer, qkv_interleave_dim
        )
        self._check_heads(q, k, v)
        mask_type = _arguments.read_mask_type(attn_mask_type or self.attn_mask_type)
        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        softcap = self.softcap if softcap is None else _arguments.read_softcap(softcap)
        if softcap and core_attention_bias_type == "pre_scale_bias":
            raise ValueError(
                f"softcap is {softcap} with a pre_scale_bias; expected 0, or another "
                "core_attention_bias_type, since Foveal adds a bias only after the cap"
            )
        arrays = cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded
        documents = self._documents(q, k, mask_type, attention_mask, arrays)
        bias, alibi = _arguments.read_bias(
            q, self.softmax_scale, core_attention_bias_type, core_attention_bias, alibi_slopes
        )
        visible = None
        if mask_type == "arbitrary":
            visible = _arguments.visible_pairs(attention_mask)
        elif "padding" not in mask_type and isinstance(attention_mask, Tensor):
            _ignored_mask.warn_if_it_matters(attention_mask, mask_type)

        heads, dropout = q.shape[-2], self.attention_dropout if self.training else 0
        attend: Callable[..., Any] = partial(
            attention,
            causal="causal" in mask_type,
            window=_arguments.window_under(mask_type, to_python(window_size) or self.window_size),
            align=_arguments.alignment(mask_type, bottom_right_diagonal),
            mask=visible,
            scale=self.softmax_scale,
            softcap=softcap or None,
            bias=bias,
            alibi=alibi,
            sink=q.new_zeros(heads) if self.softmax_type == "off-by-one" else self.softmax_offset,
            dropout=dropout,
            head_offset=self._tp_rank * heads,
            deterministic=self.deterministic,
            invariant=self.invariant,
            precise=self.precise,
            return_stats=self.return_max_logit,
            raw_max_logit=self._feeds_a_clip(),
            **documents,
        )
        if checkpoint_core_attention:
            attend = partial(checkpoint, attend, use_reentrant=False)
        # Outside the checkpoint, which then keeps the forked state for its second run.
        tracker = self._get_tracker() if dropout and self._get_tracker else None
        with contextlib.nullcontext() if tracker is None else tracker.fork():
            results = attend(q, k, v)

        out = (results[0] if self.return_max_logit else results).flatten(-2)
        if qkv_format == "sbhd":
            out = out.transpose(0, 1).contiguous()
        return (out, results[1].max_logit) if self.return_max_logit else out

    def _feeds_a_clip(self) -> bool:
        """If not, the max logit includes softcap and bias, as Transformer Engine's does."""
        return False

    def _check_heads(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        dims = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        for name, x, argument, heads, dim in (
            ("query_layer", q, "num_attention_heads", self.num_attention_heads, dims[0]),
            ("key_layer", k, "num_gqa_groups", self.num_gqa_groups, dims[0]),
            ("value_layer", v, "num_gqa_groups", self.num_gqa_groups, dims[1]),
        ):
            if x.shape[-2:] != (heads // self.tp_size, dim):
                raise ValueError(
                    f"{name} has {x.shape[-2]} heads of {x.shape[-1]}; expected "
                    f"{heads // self.tp_size} ({argument} / tp_size) of {dim} (kv_channels)"
                )

    def _documents(
        self, q: Tensor, k: Tensor, mask_type: str, mask: Mask, arrays: Sequence[Tensor | None]
    ) -> dict[str, Any]:
        """The arguments that tell `attention` where the documents are."""
        offsets = _arguments.read_offsets(q.ndim == 3, mask_type, arrays)
        by_mask = offsets is None and "padding" in mask_type
        if self._cp_groups:
            if by_mask:
                raise ValueError(
                    f"cu_seqlens_q is None; with cp_group, {mask_type!r} expects the unsharded "
                    "cu_seqlens_q and cu_seqlens_kv, and cannot use attention_mask"
                )
            strategy = cast(Strategy, self.cp_comm_type)
            layout = _arguments.LAYOUTS[self._balancing]
            return {"cp": _context.context_for(self._cp_groups, strategy, layout, q, k, offsets)}
        if by_mask:
            return _arguments.documents_from_mask(mask, self.attention_type == "cross", q, k)
        return {} if offsets is None else _arguments.documents_from_offsets(offsets, q.ndim == 3)

    def get_extra_state(self) -> Tensor:
        """What Transformer Engine stores without FP8, so that it can load this state too."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: object) -> None:
        """Drops the state, which holds nothing but FP8's scales."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any
    ) -> None:
        # Older releases of Transformer Engine kept the scales in a submodule, or not at all.
        state_dict.pop(prefix + "fused_attention._extra_state", None)
        state_dict.setdefault(prefix + "_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)


def _check_multiple(name: str, value: int, factor_name: str, factor: int) -> None:
    if read.integer(factor_name, factor) < 1 or read.integer(name, value) < 1 or value % factor:
        raise ValueError(
            f"{name} is {value}; expected a positive multiple of {factor_name}, which is {factor}"
        )


def _read_channels(kv_channels: object) -> tuple[int, int]:
    pair = kv_channels if isinstance(kv_channels, (tuple, list)) else (kv_channels, kv_channels)
    limits = zip(pair, LARGEST_SIZES, strict=False)
    if len(pair) != 2 or not all(1 <= read.integer("kv_channels", n) <= most for n, most in limits):
        dim, dim_v = LARGEST_SIZES
        raise ValueError(
            f"kv_channels is {kv_channels}; expected 1 to {dim_v}, or a pair up to ({dim}, {dim_v})"
        )
    return pair[0], pair[1]
