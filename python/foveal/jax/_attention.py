"""`attention`: turns Python arguments into a call. The rules on values live in C++."""

import json
import os
import re
import warnings
from typing import (
    Any,
    Literal,
    NamedTuple,
    Protocol,
    TypeAlias,
    Unpack,
    overload,
    runtime_checkable,
)

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from foveal._arguments import (
    DOCUMENT_ARRAYS,
    FP8_SCALES,
    MASK_ARRAYS,
    NO_ALIBI_GRADIENT,
    Align,
    Backend,
    Keywords,
    Reader,
    Selection,
    Spans,
    Window,
    is_block_scale,
    not_floating,
)
from foveal.jax._block_scales import decoded
from foveal.jax._context_parallel.attend import (
    attend_across_devices,
    check_across_devices,
    sees_whole_arrays,
)
from foveal.jax._context_parallel.context import ContextParallel
from foveal.jax._context_parallel.on_mesh import attend_on_mesh
from foveal.jax._operator import counters as _counters
from foveal.jax._operator.call import Arrays, Call, statistics_dtype
from foveal.jax._operator.gradient import checkpoint_alias, foveal_attention
from foveal.jax._operator.launch import problem


@runtime_checkable
class _Wrapper(Protocol):
    """Stands for an array, as `nnx.Param` does."""

    def __jax_array__(self) -> Array: ...


_Array: TypeAlias = Array | np.ndarray[Any, Any] | _Wrapper
_Sides: TypeAlias = _Array | tuple[_Array, _Array] | None
_Lengths: TypeAlias = _Array | tuple[_Array | None, _Array | None] | None
_Fp8: TypeAlias = bool | tuple[_Array | float, ...]

_DETERMINISM_FLAG = re.compile(
    r"--(xla_gpu_deterministic_ops|xla_gpu_exclude_nondeterministic_ops)(?:=(\S*))?(?!\S)"
)

read = Reader(Array, np.ndarray, _Wrapper)
jax.export.register_namedtuple_serialization(Spans, serialized_name="foveal.Spans")
jax.tree_util.register_dataclass(Selection, ["indices"], ["key_block", "query_block"])
jax.export.register_pytree_node_serialization(
    Selection,
    serialized_name="foveal.Selection",
    serialize_auxdata=lambda sizes: json.dumps([*map(int, sizes)]).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


class Stats(NamedTuple):
    """Softmax statistics, in float32 (float64 for float64 input)."""

    lse: Array
    """Each query's log-sum-exp, sink included: q's shape without the last axis. Differentiable."""
    max_logit: Array
    """`[H]`: each head's largest visible score, without the sink; with `raw_max_logit`, before
    softcap, bias and ALiBi. It has no gradient."""


class _Options(Keywords, total=False):
    cu_seqlens: _Sides
    seqlens: _Lengths
    segment_ids: _Sides
    mask: Spans[_Array] | _Array | None
    select: Selection[_Array] | None
    bias: _Array | None
    alibi: _Array | None
    sink: _Array | None
    seed: int | _Array | None
    batch_offset: int | _Array
    head_offset: int | _Array
    fp8: _Fp8
    cp: ContextParallel | None


@overload
def attention(
    q: _Array,
    k: _Array,
    v: _Array | None,
    *,
    return_stats: Literal[False] = False,
    **_: Unpack[_Options],
) -> Array: ...
@overload
def attention(
    q: _Array, k: _Array, v: _Array | None, *, return_stats: Literal[True], **_: Unpack[_Options]
) -> tuple[Array, Stats]: ...
@overload
def attention(
    q: _Array, k: _Array, v: _Array | None, *, return_stats: bool, **_: Unpack[_Options]
) -> Array | tuple[Array, Stats]: ...
def attention(
    q: _Array,
    k: _Array,
    v: _Array | None,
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
    mask: Spans[_Array] | _Array | None = None,
    select: Selection[_Array] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: _Array | None = None,
    alibi: _Array | None = None,
    sink: _Array | None = None,
    dropout: float = 0,
    seed: int | _Array | None = None,
    batch_offset: int | _Array = 0,
    head_offset: int | _Array = 0,
    deterministic: bool = False,
    fp8: _Fp8 = False,
    backend: Backend = None,
    cp: ContextParallel | None = None,
    return_stats: bool = False,
    raw_max_logit: bool = False,
    precise: bool = False,
    invariant: bool = False,
) -> Array | tuple[Array, Stats]:
    """Exact softmax attention within documents, in memory linear in the tokens.

    The arguments and results are those of `foveal.torch.attention`, as docs/attention.md defines
    them. Arrays, document boundaries, masks and selected indices among them, may be traced, and so
    may `seed` and the two offsets; the other arguments are static. Dropout needs a `seed`: an
    integer or a PRNG key. An `nnx.Param` or other variable serves wherever an array does.

    Start `cu_seqlens` at 0, and count `segment_ids` from 1. Rows before the first offset are
    padding, and so are rows of id 0, so either slip silently loses the first document.

    It works under `jit`, `grad`, `vmap`, `scan`, `checkpoint` and `shard_map`. Input sharded over
    the batch or the heads stays where it is. XLA's `--xla_gpu_deterministic_ops` and
    `--xla_gpu_exclude_nondeterministic_ops` in `XLA_FLAGS` act as `deterministic=True`.

    With `cp` it attends across devices. q, k, v, `segment_ids` and the query axis of `bias` then
    hold what `cp.shard` gives: all of it under `jit`, or the device's rows inside `shard_map`.

    Returns:
        `out`, or with `return_stats`, `(out, Stats(lse, max_logit))`.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has the wrong shape, dtype or value. Bad document boundaries show
            only when the program runs: a CPU raises, and a GPU prints the cause and returns NaN.
    """
    read.check_operands(q, k, v)
    if bias is not None:
        read.check_tensor("bias", bias, "a tensor or None")
    counters, traced = _read_counters(seed, batch_offset, head_offset)
    options = read.options(
        causal=causal,
        window=window,
        chunk=chunk,
        keep_first=keep_first,
        align=align,
        fp8=fp8,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        **counters,
        backend=backend,
        deterministic=deterministic,
        raw_max_logit=raw_max_logit,
        value_dim=value_dim,
        invariant=invariant,
        precise=precise,
    )
    if _xla_is_deterministic():
        options = options._replace(deterministic=True)
    arrays = read.documents(cu_seqlens, seqlens, segment_ids, _widened)
    documents = zip(DOCUMENT_ARRAYS, arrays, strict=True)
    given = {"q": q, "k": k, "v": v, "bias": bias, **dict(documents)}
    if mask is not None:
        booleans, *spans = read.mask(mask)
        given |= zip(MASK_ARRAYS, (booleans, *map(_saturated, spans)), strict=True)
    if select is not None:
        indices, options = read.selection(select, options)
        given["select_indices"] = _saturated(indices)
    operands = {name: jnp.asarray(x) for name, x in given.items() if x is not None}
    if sink is not None:
        operands["sink"] = _per_head("sink", sink, operands["q"])
    if alibi is not None:
        operands["alibi"] = _fixed_slopes(_per_head("alibi", alibi, operands["q"]))
    scales = dict(zip(FP8_SCALES, read.fp8_scales(fp8, v is not None), strict=False))
    if any(map(is_block_scale, scales.values())):
        operands |= {n[0]: decoded(n, operands[n[0]], x) for n, x in scales.items()}
        options = options._replace(fp8=False)
    else:
        operands |= {n: _fp8_scale(n, x, operands[n[0]]) for n, x in scales.items()}
    # A CPU takes all that a GPU does. Lowering, which knows the platform, checks the rest.
    on_any_platform = (
        options._replace(backend=None) if backend in ("hopper", "portable") else options
    )
    if cp is None:
        problem(operands, on_any_platform, "cpu")
    else:
        check_across_devices(cp, operands, on_any_platform, segment_ids)

    if options.dropout:
        if seed is None:
            raise ValueError(
                f"seed is None with dropout {dropout}; expected an integer or a PRNG key"
            )
        numbers = [traced.get(name, getattr(options, name)) for name in _counters.NAMES]
        operands["counters"] = _counters.pack(numbers)
    # They travel in an array, so that a new value compiles nothing.
    options = options._replace(seed=0, batch_offset=0, head_offset=0)

    wanted = ("out", "lse", *(["max_logit"] if read.flag("return_stats", return_stats) else []))
    call = Call("forward", wanted, options, operands["q"].ndim == 3, alias=checkpoint_alias.get())
    if cp is None:
        results = _run(call, operands)
    else:
        attend = attend_on_mesh if sees_whole_arrays(cp) else attend_across_devices
        results = attend(cp, _run, call, operands)
    out: Array = results["out"]
    return (out, Stats(results["lse"], results["max_logit"])) if return_stats else out


def _run(call: Call, operands: Arrays) -> Arrays:
    if "bias" in operands:
        bias, broadcast = _with_every_axis("bias", call, operands)
        call, operands = call._replace(broadcast=broadcast), operands | {"bias": bias}
    if "mask" in operands:
        mask, broadcast = _with_every_axis("mask", call, operands)
        call, operands = call._replace(mask_broadcast=broadcast), operands | {"mask": mask}
    if "select_indices" in operands:
        call = call._replace(one_group=operands["select_indices"].shape[-2] == 1)
    results: Arrays = foveal_attention(call, operands)
    return results


def _read_counters(*given: object) -> tuple[dict[str, Any], Arrays]:
    """The seed and the offsets as static values, and apart from them those that are arrays."""
    static, traced = {}, {}
    for name, value in zip(_counters.NAMES, given, strict=True):
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()  # JAX might narrow it.
        if isinstance(value, read.tensor_types):
            traced[name], value = jnp.asarray(value), 0
            _counters.check(name, traced[name])
        static[name] = value
    return static, traced


def _with_every_axis(name: str, call: Call, operands: Arrays) -> tuple[Array, tuple[str, ...]]:
    """The bias or the mask with all the scores' axes, and those along which it is broadcast."""
    axes, sizes = call.axes(name), call.sizes({x: operands[x] for x in "qk"})
    full = jnp.expand_dims(operands[name], tuple(range(len(axes) - operands[name].ndim)))
    return full, tuple(x for x, size in zip(axes, full.shape, strict=True) if size != sizes[x])


def _saturated(rows: Any) -> Any:
    """Without `jax_enable_x64`, NumPy's int64 would wrap around."""
    wide = isinstance(rows, np.ndarray) and rows.dtype == np.int64
    return rows.clip(-1, np.iinfo(np.int32).max) if wide else rows


def _per_head(name: str, values: _Array, q: Array) -> Array:
    read.check_per_head(name, values)
    return _floating(name, values, statistics_dtype(q))


def _floating(name: str, values: Any, dtype: Any) -> Array:
    if not isinstance(values, float) and not jnp.issubdtype(values.dtype, jnp.floating):
        raise not_floating(name, values.dtype)
    return jnp.asarray(values, dtype)


@jax.custom_jvp
def _fixed_slopes(slopes: Array) -> Array:
    return slopes


@_fixed_slopes.defjvp
def _warn_of_no_gradient(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    warnings.warn(NO_ALIBI_GRADIENT.format("jax.lax.stop_gradient(alibi)"), stacklevel=1)
    return primals[0], tangents[0]


def _widened(ids: Any) -> Array:
    """Unsigned ids may wrap around, which keeps them apart."""
    array = jnp.asarray(ids)
    wide = jnp.int64 if array.dtype.itemsize == 8 else jnp.int32
    return array.astype(wide) if array.dtype.kind in "biu" else array


def _fp8_scale(name: str, scale: _Array | float, operand: Array) -> Array:
    """One per head, so that it is sharded like its operand."""
    scale = _floating(name, scale, jnp.float32)
    return scale if scale.ndim else jnp.broadcast_to(scale, operand.shape[-2:-1])


def _xla_is_deterministic() -> bool:
    # JAX has no way to ask, so this reads what XLA reads. A flag's last setting counts.
    settings = dict(_DETERMINISM_FLAG.findall(os.environ.get("XLA_FLAGS", "")))
    return any(value.strip("'\"").lower() in ("", "true", "1") for value in settings.values())
