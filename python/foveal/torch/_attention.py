"""`attention`: turns Python arguments into the operator's. The rules on values live in C++."""

import numbers
from typing import Literal, NamedTuple, TypeAlias, TypedDict, Unpack, overload

from torch import Tensor

from foveal.torch import _operator
from foveal.torch._launch import statistics_dtype

_Sides: TypeAlias = Tensor | tuple[Tensor, Tensor] | None
_Lengths: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None
_Window: TypeAlias = tuple[int | None, int | None] | None

_INT64_MAX = 2**63 - 1


class Stats(NamedTuple):
    """Softmax statistics, in float32 (float64 for float64 input)."""

    lse: Tensor
    """Each query's log-sum-exp, sink included: q's shape without the last axis. Differentiable."""
    max_logit: Tensor
    """`[H]`: each head's largest visible score, without the sink. It has no gradient."""


class _Options(TypedDict, total=False):
    cu_seqlens: _Sides
    seqlens: _Lengths
    segment_ids: _Sides
    causal: bool
    window: _Window
    chunk: int | None
    keep_first: int
    align: Literal["end", "start"]
    scale: float | None
    sink: Tensor | None
    deterministic: bool
    backend: Literal["cpu", "hopper"] | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_stats: Literal[False] = False, **_: Unpack[_Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_stats: Literal[True], **_: Unpack[_Options]
) -> tuple[Tensor, Stats]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_stats: bool, **_: Unpack[_Options]
) -> Tensor | tuple[Tensor, Stats]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: _Sides = None,
    seqlens: _Lengths = None,
    segment_ids: _Sides = None,
    causal: bool = False,
    window: _Window = None,
    chunk: int | None = None,
    keep_first: int = 0,
    align: Literal["end", "start"] = "end",
    scale: float | None = None,
    sink: Tensor | None = None,
    deterministic: bool = False,
    backend: Literal["cpu", "hopper"] | None = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, Stats]:
    """Exact softmax attention within documents, in memory linear in the tokens.

    For a query in head `h`, over the keys `j` that it sees::

        s_j = scale * dot(q, k_j)
        lse = log(exp(sink[h]) + sum_j exp(s_j))
        out = sum_j exp(s_j - lse) * v_j

    A query that sees no key, padding included, has `out = 0` and `lse = -inf`. What padding rows
    hold changes no result. `cu_seqlens`, `seqlens` and `segment_ids` are int32 or int64 tensors on
    q's device: one for both sides, or a `(queries, keys)` tuple for cross-attention.

    Args:
        q: `[B, Sq, H, D]`, or packed `[Tq, H, D]`, with any strides.
        k: `[B, Sk, Hkv, D]`, or packed. Query head `h` uses key head `h // (H / Hkv)`.
        v: `[B, Sk, Hkv, Dv]`, or packed.
        cu_seqlens: Packed only: the `[N + 1]` ascending storage offsets of N documents.
        seqlens: Real lengths: `[N]` beside `cu_seqlens`, or `[B]`. The rest of a slot is padding.
        segment_ids: In place of those two: `[B, S]` or `[T]`. A document is a run of one non-zero
            id, and 0 is padding.
        causal: Hide the keys after a query's position.
        window: `(left, right)`, both inclusive; `None` or -1 is unbounded.
        chunk: Show only the keys in a query's own block of this many tokens.
        keep_first: This many first keys of each document escape `window` and `chunk`.
        align: Whether a document's last or first query and key line up.
        scale: Positive and finite; `D ** -0.5` by default.
        sink: `[H]` logits that join each softmax without a value. They get a gradient.
        deterministic: Make gradients bitwise repeatable, as the forward pass always is.
            `torch.use_deterministic_algorithms(True)` does the same.
        backend: Forces a back end; `None` picks it from q's device.
        return_stats: Return `(out, Stats(lse, max_logit))`.

    Returns:
        `out`, with q's dtype, and q's shape with `Dv` last.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has the wrong shape, dtype, device or value. On a GPU, bad document
            boundaries cannot raise: the call prints the cause and returns NaN.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise _wrong_type(name, tensor, "a tensor")
    flags = ("causal", causal), ("deterministic", deterministic), ("return_stats", return_stats)
    for name, flag in flags:
        if not isinstance(flag, bool):
            raise _wrong_type(name, flag, "True or False")
    if not isinstance(align, str):
        raise _wrong_type("align", align, '"end" or "start"')
    if not (backend is None or isinstance(backend, str)):
        raise _wrong_type("backend", backend, 'None, "cpu" or "hopper"')

    out: Tensor
    out, lse, max_logit = _operator.attention(
        return_stats,
        q,
        k,
        v,
        None if sink is None else _sink(sink, q),
        *_sides("cu_seqlens", cu_seqlens),
        *_sides("seqlens", seqlens),
        *_sides("segment_ids", segment_ids),
        causal,
        *_window(window),
        None if chunk is None else _integer("chunk", chunk),
        _integer("keep_first", keep_first),
        align,
        None if scale is None else _number("scale", scale),
        backend,
        deterministic,
    )
    return (out, Stats(lse, max_logit)) if return_stats else out


def _wrong_type(name: str, value: object, accepted: str) -> TypeError:
    shown = "a tensor" if isinstance(value, Tensor) else f"{value!r:.80} ({type(value).__name__})"
    return TypeError(f"{name} is {shown}; expected {accepted}")


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise _wrong_type(name, value, "an integer")
    return max(-_INT64_MAX, min(int(value), _INT64_MAX))


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise _wrong_type(name, value, "a number")
    return float(value)


def _window(window: object) -> tuple[int, int]:
    if window is None:
        return -1, -1
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise _wrong_type("window", window, "(left, right), such as (127, 0) for 128 causal keys")
    left, right = window
    return (
        -1 if left is None else _integer("window[0]", left),
        -1 if right is None else _integer("window[1]", right),
    )


def _sides(name: str, value: object) -> tuple[Tensor | None, Tensor | None]:
    if value is None or isinstance(value, Tensor):
        return value, value
    if isinstance(value, (tuple, list)) and len(value) == 2:
        queries, keys = value
        if all(side is None or isinstance(side, Tensor) for side in value):
            return queries, keys
    raise _wrong_type(name, value, "a tensor, or a (queries, keys) tuple of tensors")


def _sink(sink: object, q: Tensor) -> Tensor:
    if not isinstance(sink, Tensor):
        raise _wrong_type("sink", sink, "a tensor with one logit per query head")
    dtype = statistics_dtype(q)
    if sink.dtype is not dtype:
        if not sink.is_floating_point():
            raise ValueError(f"sink has dtype {sink.dtype}; expected a floating-point dtype")
        sink = sink.to(dtype)
    return sink.contiguous()
