"""Turns Transformer Engine's tensors, mask types and bias types into `attention`'s arguments."""

import enum
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from foveal._context_parallel import Layout
from foveal.compat._shared import (
    check_axes,
    read,
    read_flag,
    read_slopes,
    read_window,
    to_python,
)
from foveal.torch._additive_mask import unexpanded

Mask: TypeAlias = Tensor | tuple[Tensor, Tensor] | None

FORMATS = {"sbhd": "S, B", "bshd": "B, S", "thd": "T"}  # The axes before the heads.
_MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
LAYOUTS: dict[str, Layout] = {"dual_chunk_swap": "document_zigzag", "no_load_balance": "contiguous"}
# A bias below this is a mask, such as -1e9 or `finfo.min`. Above it, fp32 still resolves `lse`.
_HIDING_BIAS = -(2.0**19)


class Offsets(NamedTuple):
    """Cumulative real lengths, and the storage offsets of the padded documents."""

    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    cu_seqlens_q_padded: Tensor
    cu_seqlens_kv_padded: Tensor


def choose(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return value


def refuse_given(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} is given; expected it left out, since {reason}")


def read_operands(
    qkv_format: str, q: object, k: object, v: object, qkv: object, kv: object, fused_axis: object
) -> tuple[Tensor, ...]:
    """Views of q, k and v, with any batch axis first."""
    outer = FORMATS[qkv_format]
    if fused_axis not in (-3, -2):
        raise ValueError(f"qkv_interleave_dim is {fused_axis!r}; expected -3 or -2")

    def split(name: str, x: object, parts: int) -> tuple[Tensor, ...]:
        if fused_axis == -3:
            return check_axes(name, x, f"{outer}, {parts}, H, D").unbind(-3)
        return check_axes(name, x, f"{outer}, H, {parts}, D").unbind(-2)

    if qkv is not None:
        refuse_given("qkv_layer holds it", query_layer=q, key_layer=k, value_layer=v, kv_layer=kv)
        q, k, v = split("qkv_layer", qkv, 3)
    elif kv is not None:
        refuse_given("kv_layer holds it", key_layer=k, value_layer=v)
        k, v = split("kv_layer", kv, 2)
    named = {"query_layer": q, "key_layer": k, "value_layer": v}
    operands = [check_axes(name, x, f"{outer}, H, D") for name, x in named.items()]
    return tuple(x.transpose(0, 1) if qkv_format == "sbhd" else x for x in operands)


def read_mask_type(value: object) -> str:
    if value in ("padding,causal", "causal,padding", "causal_padding"):
        return "padding_causal"
    return choose("attn_mask_type", value, _MASK_TYPES)


def read_balancing(value: object) -> str:
    """A member of Transformer Engine's `CPLoadBalancingStrategy`, or its value."""
    if value is None:
        return "dual_chunk_swap"
    value = value.value if isinstance(value, enum.Enum) else value
    return choose("load_balancing_strategy", value, tuple(LAYOUTS))


def read_softcap(value: object) -> float:
    softcap = read.number("softcap", to_python(value))
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; expected a positive, finite number, or 0 for none")
    return softcap


def window_under(mask_type: str, window_size: object) -> tuple[int, int]:
    """`(-1, 0)` is what a causal type has for no window, so it means none under the others too."""
    left, right = read_window(window_size)
    if "causal" in mask_type:
        return left, 0
    return (-1, -1) if (left, right) == (-1, 0) else (left, right)


def alignment(mask_type: str, bottom_right_diagonal: bool | None) -> Literal["end", "start"]:
    """A causal mask type fixes the alignment itself, whatever `bottom_right_diagonal` says."""
    if "causal" in mask_type:
        return "end" if mask_type.endswith("bottom_right") else "start"
    if bottom_right_diagonal is None or read_flag("bottom_right_diagonal", bottom_right_diagonal):
        return "end"
    return "start"


def read_offsets(packed: bool, mask_type: str, arrays: Sequence[Tensor | None]) -> Offsets | None:
    """`arrays` are in the order of `Offsets`. None: they do not describe this call's padding."""
    q, kv, q_padded, kv_padded = arrays
    if packed and "padding" not in mask_type:
        raise ValueError(
            f'attn_mask_type is {mask_type!r}; qkv_format="thd" expects one of the padding types'
        )
    if "padding" not in mask_type or (not packed and q is None and kv is None):
        return None
    filled = q, kv, q if q_padded is None else q_padded, kv if kv_padded is None else kv_padded
    offsets = Offsets(
        *(check_axes(name, x, "N + 1") for name, x in zip(Offsets._fields, filled, strict=True))
    )
    for name, x in zip(Offsets._fields, offsets, strict=True):
        if len(x) != len(offsets.cu_seqlens_q):
            raise ValueError(
                f"{name} has {len(x)} entries; expected the {len(offsets[0])} of cu_seqlens_q"
            )
    return offsets


def documents_from_offsets(offsets: Offsets, packed: bool) -> dict[str, Any]:
    q, kv, q_padded, kv_padded = offsets
    documents: dict[str, Any] = {"cu_seqlens": (q_padded, kv_padded)} if packed else {}
    if not packed or q is not q_padded or kv is not kv_padded:
        documents["seqlens"] = q.diff() if q is kv else (q.diff(), kv.diff())
    return documents


def documents_from_mask(mask: Mask, cross: bool, q: Tensor, k: Tensor) -> dict[str, Any]:
    """As segment ids, unlike lengths, padding may also come first."""
    if isinstance(mask, Tensor) and not cross and q.shape[1] == k.shape[1]:
        return {"segment_ids": _real_tokens(mask, q)}
    if isinstance(mask, (tuple, list)) and len(mask) == 2:
        return {"segment_ids": (_real_tokens(mask[0], q), _real_tokens(mask[1], k))}
    raise read.wrong_type(
        "attention_mask",
        mask,
        "under a padding type one mask for self-attention, a (queries, keys) tuple for "
        "cross-attention, or else cu_seqlens_q and cu_seqlens_kv",
    )


def _real_tokens(mask: object, x: Tensor) -> Tensor:
    mask = _check_boolean(mask)
    if mask.shape != (len(x), 1, 1, x.shape[1]):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; a padding type expects "
            f'{[len(x), 1, 1, x.shape[1]]}, and "arbitrary" takes any that broadcasts'
        )
    real = (~mask[:, 0, 0]).int()
    # Elsewhere `attention` finds the holes, but cannot say which argument had them.
    if real.is_cpu and not torch.compiler.is_compiling():
        runs = (real.diff(prepend=real.new_zeros(len(real), 1)) > 0).sum(1)
        if (runs > 1).any():
            raise ValueError(
                f"attention_mask hides tokens between real ones in row {int(runs.argmax())}; a "
                'padding type expects padding only at the ends, and "arbitrary" takes any mask'
            )
    return real


def _check_boolean(mask: object) -> Tensor:
    if not isinstance(mask, Tensor):
        raise read.wrong_type("attention_mask", mask, "a boolean tensor, in which True hides")
    if mask.dtype != torch.bool:
        raise ValueError(f"attention_mask has dtype {mask.dtype}; expected bool, where True hides")
    return mask


def read_bias(
    q: Tensor, scale: float, bias_type: object, bias: object, slopes: object
) -> tuple[Tensor | None, Tensor | None]:
    """`attention`'s `bias` and `alibi`."""
    bias_type = choose("core_attention_bias_type", bias_type, _BIAS_TYPES)
    reason = f"core_attention_bias_type is {bias_type!r}"
    if bias_type == "alibi":
        refuse_given(reason, core_attention_bias=bias)
        return None, _usual_slopes(q) if slopes is None else read_slopes(slopes, q.shape[-2])
    refuse_given(reason, alibi_slopes=slopes)
    if bias_type == "no_bias":
        refuse_given(reason, core_attention_bias=bias)
        return None, None
    if q.ndim == 3:
        raise ValueError(f'{reason}; qkv_format="thd" expects "no_bias" or "alibi"')
    if not isinstance(bias, Tensor):
        raise read.wrong_type("core_attention_bias", bias, f"a tensor, since {reason}")
    bias = _with_infinite_mask(bias)
    if bias_type == "pre_scale_bias":
        bias = bias.to(torch.promote_types(bias.dtype, torch.float32)) * scale
    return bias, None


def _with_infinite_mask(bias: Tensor) -> Tensor:
    """A query whose keys all have a huge finite bias would get meaningless gradients. With `-inf`
    it sees no key, like padding."""
    if not bias.is_floating_point():
        return bias
    stored, limit = unexpanded(bias), max(_HIDING_BIAS, torch.finfo(bias.dtype).min)
    hiding = torch.zeros_like(stored).masked_fill_(stored <= limit, -math.inf)
    return stored + hiding  # As a sum, so that autograd saves no mask.


def _usual_slopes(q: Tensor) -> Tensor:
    """The ALiBi paper's: `2 ** (-8 * i / n)` for the largest power of two `n` among the heads,
    counted from 1. The remaining heads take the half steps before those."""
    heads = q.shape[-2]
    n = 2 ** int(math.log2(heads))
    i = torch.arange(1, heads + 1, device=q.device, dtype=torch.float64)
    return torch.exp2(torch.where(i <= n, i, i - n - 0.5) * (-8 / n))


def visible_pairs(mask: object) -> Tensor:
    """`attention`'s `mask` for an `"arbitrary"` one, in which True hides."""
    return ~unexpanded(_check_boolean(mask))
