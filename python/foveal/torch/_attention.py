"""`attention`: turns Python arguments into the operator's. The rules on values live in C++."""

from functools import partial
from typing import Literal, NamedTuple, TypeAlias, Unpack, overload

import torch
from torch import Tensor

from foveal._arguments import (
    INT64_MAX,
    Align,
    Backend,
    Keywords,
    Options,
    Reader,
    Selection,
    Spans,
    Window,
    not_floating,
)
from foveal.torch._context_parallel.attend import attend_across_ranks
from foveal.torch._context_parallel.context import ContextParallel
from foveal.torch._context_parallel.traced import attend_traced
from foveal.torch._fp8 import wants_wider_gradient, with_scales
from foveal.torch._groups import is_distributed
from foveal.torch._operator import dispatch, distributed
from foveal.torch._operator.inputs import Inputs, Results
from foveal.torch._operator.launch import statistics_dtype
from foveal.torch._private import disable_dynamo, transforms

_Sides: TypeAlias = Tensor | tuple[Tensor, Tensor] | None
_Lengths: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None
_Fp8: TypeAlias = bool | tuple[Tensor | float, ...]

_NO_MASK = _NO_SCALES = (None, None, None)
_OTHER_IDS = dict.fromkeys(
    (torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32), torch.int32
) | {torch.uint64: torch.int64}
_read = Reader(Tensor)
# A compiled graph ignores a leaf's grad_dtype, and would round its gradient to e4m3.
_uncompiled = disable_dynamo(dispatch.attention)


class Stats(NamedTuple):
    """Softmax statistics, in float32 (float64 for float64 input)."""

    lse: Tensor
    """Each query's log-sum-exp, sink included: q's shape without the last axis. Differentiable."""
    max_logit: Tensor
    """`[H]`: each head's largest visible score, without the sink; with `raw_max_logit`, before
    softcap, bias and ALiBi. It has no gradient."""


class _Options(Keywords, total=False):
    cu_seqlens: _Sides
    seqlens: _Lengths
    segment_ids: _Sides
    mask: Spans[Tensor] | Tensor | None
    select: Selection[Tensor] | None
    bias: Tensor | None
    alibi: Tensor | None
    sink: Tensor | None
    seed: int | None
    batch_offset: int
    head_offset: int
    fp8: _Fp8
    cp: ContextParallel | None


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    return_stats: Literal[False] = False,
    **_: Unpack[_Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | None, *, return_stats: Literal[True], **_: Unpack[_Options]
) -> tuple[Tensor, Stats]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | None, *, return_stats: bool, **_: Unpack[_Options]
) -> Tensor | tuple[Tensor, Stats]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    value_dim: int | None = None,
    cu_seqlens: _Sides = None,
    seqlens: _Lengths = None,
    segment_ids: _Sides = None,
    causal: bool = False,
    window: Window = None,
    chunk: int | None = None,
    keep_first: int = 0,
    align: Align = "end",
    mask: Spans[Tensor] | Tensor | None = None,
    select: Selection[Tensor] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi: Tensor | None = None,
    sink: Tensor | None = None,
    dropout: float = 0,
    seed: int | None = None,
    batch_offset: int = 0,
    head_offset: int = 0,
    deterministic: bool = False,
    fp8: _Fp8 = False,
    backend: Backend = None,
    cp: ContextParallel | None = None,
    return_stats: bool = False,
    raw_max_logit: bool = False,
    precise: bool = False,
    invariant: bool = False,
) -> Tensor | tuple[Tensor, Stats]:
    """Exact softmax attention within documents, in memory linear in the tokens.

    For a query at position `p` in head `h`, over the keys `j` that it sees::

        s_j = scale * dot(q, k_j)
        s_j = softcap * tanh(s_j / softcap)
        s_j = s_j + bias_j - alibi[h] * abs(p - j)
        lse = log(exp(sink[h]) + sum_j exp(s_j))
        out = sum_j keep_j * exp(s_j - lse) * v_j    keep_j is 0 or 1 / (1 - dropout)

    A query that sees no key, padding included, has `out = 0` and `lse = -inf`. What padding rows
    hold changes no result. `cu_seqlens` and `seqlens` are int32 or int64, and `segment_ids` has any
    integer dtype or bool. Each is on q's device: one tensor for both sides, or a `(queries, keys)`
    tuple for cross-attention.

    q, k and v may be DTensors sharded over the batch or the heads, or jagged nested tensors
    `[B, j, H, D]`. `out` and `lse` are then of q's kind.

    Args:
        q: `[B, Sq, H, D]`, or packed `[Tq, H, D]`, with any strides.
        k: `[B, Sk, Hkv, D]`, or packed. Query head `h` uses key head `h // (H / Hkv)`.
        v: `[B, Sk, Hkv, Dv]`, or packed. With `None` the values are the first columns of k, as in
            absorbed latent attention, and k's gradient includes theirs.
        value_dim: With `v=None`, how many columns those are; all by default.
        cu_seqlens: Packed only: the `[N + 1]` ascending storage offsets of N documents. Start
            them at 0: rows before the first offset are padding, so a bare `cumsum` of the lengths
            loses the first document.
        seqlens: Real lengths: `[N]` beside `cu_seqlens`, or `[B]`. The rest of a slot is padding.
        segment_ids: In place of those two: `[B, S]` or `[T]`. A document is a run of one non-zero
            id. Count them from 1: id 0 is padding, so ids that count from 0 lose the first
            document. A boolean mask is True on one run of real tokens in each row.
        causal: Hide the keys after a query's position.
        window: `(left, right)`, both inclusive; `None` or -1 is unbounded.
        chunk: Show only the keys in a query's own block of this many tokens.
        keep_first: This many first keys of each document escape `window` and `chunk`.
        align: Whether a document's last or first query and key line up.
        mask: Hides more keys, and skips their work. Either `Spans` of storage rows, or booleans
            that broadcast as `bias` does, with True visible.
        select: Each query sees only the blocks of keys that its list names, counted from its
            document's first key. The other keys' work is skipped.
        scale: Positive and finite; `D ** -0.5` by default.
        softcap: Bounds the scores smoothly to this size, from 1e-6 to 1e6.
        bias: Broadcasts to `[B, H, Sq, Sk]`, or packed `[H, Tq, Tk]`; q's dtype or float32, with
            any strides. `-inf` hides a key. It gets a gradient of its own shape and dtype.
        alibi: `[H]` slopes of a penalty on distance. They get no gradient, and a warning
            says so if they require one.
        sink: `[H]` logits that join each softmax without a value. They get a gradient.
        dropout: The probability of dropping a weight, below 1. Pass 0 in evaluation.
        seed: Fixes the dropout mask, on every back end. `None` draws a new one from the generator
            of q's device.
        batch_offset: Where the first batch row sits in the unsharded problem. For dropout alone.
        head_offset: The same for the first query head.
        deterministic: Make gradients bitwise repeatable, as the forward pass always is.
            `torch.use_deterministic_algorithms(True)` does the same.
        fp8: `True` quantises q, k and v to e4m3, which Hopper's forward pass multiplies faster.
            For q, k and v that are `float8_e4m3fn` already, `(q_scale, k_scale, v_scale)`: what
            their values are multiplied by, each a number or one per head. `out` is then bfloat16.
            MX scales are `float8_e8m0fnu`, one for each 32 columns of their operand.
        backend: Forces a back end; `None` picks the fastest for q's device.
        cp: Attend across ranks, in place of the three document arguments. q, k, v and the query
            axes of `bias`, `mask` and `select` hold this rank's rows.
        return_stats: Return `(out, Stats(lse, max_logit))`.
        raw_max_logit: Make `max_logit` the largest visible `scale * dot(q, k)`, before softcap,
            bias and ALiBi. That is the part which QK-Clip can shrink.
        precise: Keep dq and dk accurate where keys and values have a large common part, at the
            cost of a slower backward pass.
        invariant: Implies `deterministic`. A document's results keep their bits whatever shares
            the call, and a query's `out` and `lse` in training, chunked prefill and decoding.

    Returns:
        `out`, with q's dtype, and q's shape with `Dv` last.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has the wrong shape, dtype, device or value. On a GPU, bad document
            boundaries cannot raise: the call prints the cause and returns NaN.
    """
    _read.check_operands(q, k, v)
    if bias is not None:
        _read.check_tensor("bias", bias, "a tensor or None")
    options = _read.options(
        causal=causal,
        window=window,
        chunk=chunk,
        keep_first=keep_first,
        align=align,
        fp8=fp8,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        seed=seed,
        batch_offset=batch_offset,
        head_offset=head_offset,
        backend=backend,
        deterministic=deterministic,
        raw_max_logit=raw_max_logit,
        value_dim=value_dim,
        invariant=invariant,
        precise=precise,
    )
    indices = None
    if select is not None:
        indices, options = _read.selection(select, options)
    # On the device, so that each replay of a CUDA graph draws anew.
    draws = seed is None and options.dropout > 0
    drawn = torch.randint(INT64_MAX, (), device=q.device) if draws else None

    run = dispatch.attention if cp is None else partial(_with_cp, cp)
    if options.fp8 and cp is None and any(wants_wider_gradient(x) for x in (q, k, v)):
        run = _uncompiled
    masks: tuple[Tensor | None, Tensor | None, Tensor | None]
    masks = _NO_MASK if mask is None else _read.mask(mask)
    inputs = Inputs(
        q,
        k,
        v,
        None if sink is None else _per_head("sink", sink, q),
        bias,
        *_read.documents(cu_seqlens, seqlens, segment_ids, _widened),
        None if alibi is None else _per_head("alibi", alibi, q),
        drawn,
        *_NO_SCALES,
        *masks,
        indices,
    )
    if options.fp8:
        scales = _read.fp8_scales(fp8, with_v=v is not None)
        inputs, options = with_scales(inputs, options, scales, across_ranks=cp is not None)
    out: Tensor
    out, lse, max_logit = run(_read.flag("return_stats", return_stats), inputs, options)
    return (out, Stats(lse, max_logit)) if return_stats else out


def _with_cp(cp: ContextParallel, with_stats: bool, inputs: Inputs, options: Options) -> Results:
    if not isinstance(cp, ContextParallel):
        raise _read.wrong_type("cp", cp, "a foveal.torch.ContextParallel or None")
    if inputs.q.device.type not in ("cpu", "cuda"):  # The ranks could not even tell each other.
        raise ValueError(f"q is on {inputs.q.device}; with cp, expected a CPU or CUDA device")
    if any(x.is_nested for x in inputs.operands.values()):
        raise ValueError("q, k or v is nested; with cp, expected this rank's rows of a pack")
    if transforms():
        raise NotImplementedError(
            "cp is given under a torch.func transform, such as grad or vmap; with cp, expected "
            "backward or torch.autograd.grad, and a batch axis in place of vmap"
        )
    run = partial(attend_traced if torch.compiler.is_compiling() else attend_across_ranks, cp)
    inputs = dispatch.autocast(inputs)
    if any(is_distributed(x) for x in inputs):
        return distributed.attention(partial(run, with_stats), inputs, options)
    return run(with_stats, inputs, options)


def _widened(ids: Tensor) -> Tensor:
    """Unsigned ids may wrap around, which keeps them apart."""
    return ids.to(_OTHER_IDS[ids.dtype]) if ids.dtype in _OTHER_IDS else ids


def _per_head(name: str, values: Tensor, q: Tensor) -> Tensor:
    _read.check_per_head(name, values)
    dtype = statistics_dtype(q)
    if values.dtype is not dtype:
        if not values.is_floating_point():
            raise not_floating(name, values.dtype)
        values = values.to(dtype)
    return values.contiguous()
