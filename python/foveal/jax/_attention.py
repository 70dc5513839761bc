"""`attention`: turns Python arguments into a call. The rules on values live in C++."""

import os
import re
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, Unpack, overload

import jax.numpy as jnp
import numpy as np
from jax import Array

from foveal._arguments import DOCUMENT_ARRAYS, Reader, not_floating
from foveal.jax._call import Call, statistics_dtype
from foveal.jax._gradient import foveal_attention
from foveal.jax._launch import problem

_Array: TypeAlias = Array | np.ndarray[Any, Any]
_Sides: TypeAlias = _Array | tuple[_Array, _Array] | None
_Lengths: TypeAlias = _Array | tuple[_Array | None, _Array | None] | None
_Window: TypeAlias = tuple[int | None, int | None] | None

_DETERMINISM_FLAG = re.compile(
    r"--(xla_gpu_deterministic_ops|xla_gpu_exclude_nondeterministic_ops)(?:=(\S*))?(?!\S)"
)

read = Reader(Array, np.ndarray)


class Stats(NamedTuple):
    """Softmax statistics, in float32 (float64 for float64 input)."""

    lse: Array
    """Each query's log-sum-exp, sink included: q's shape without the last axis. Differentiable."""
    max_logit: Array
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
    sink: _Array | None
    deterministic: bool
    backend: Literal["cpu", "hopper"] | None


@overload
def attention(
    q: _Array, k: _Array, v: _Array, *, return_stats: Literal[False] = False, **_: Unpack[_Options]
) -> Array: ...
@overload
def attention(
    q: _Array, k: _Array, v: _Array, *, return_stats: Literal[True], **_: Unpack[_Options]
) -> tuple[Array, Stats]: ...
@overload
def attention(
    q: _Array, k: _Array, v: _Array, *, return_stats: bool, **_: Unpack[_Options]
) -> Array | tuple[Array, Stats]: ...
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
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
    sink: _Array | None = None,
    deterministic: bool = False,
    backend: Literal["cpu", "hopper"] | None = None,
    return_stats: bool = False,
) -> Array | tuple[Array, Stats]:
    """Exact softmax attention within documents, in memory linear in the tokens.

    The arguments and results are those of `foveal.torch.attention`, as docs/attention.md defines
    them. Arrays, document boundaries among them, may be traced; the other arguments are static.

    It works under `jit`, `grad`, `vmap`, `scan`, `checkpoint` and `shard_map`. Input sharded over
    the batch or the heads stays where it is. XLA's `--xla_gpu_deterministic_ops` and
    `--xla_gpu_exclude_nondeterministic_ops` in `XLA_FLAGS` act as `deterministic=True`.

    Returns:
        `out`, or with `return_stats`, `(out, Stats(lse, max_logit))`.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has the wrong shape, dtype or value. Bad document boundaries show
            only when the program runs: a CPU raises, and a GPU prints the cause and returns NaN.
    """
    read.check_operands(q, k, v)
    options = read.options(
        causal=causal,
        window=window,
        chunk=chunk,
        keep_first=keep_first,
        align=align,
        scale=scale,
        softcap=None,
        dropout=0,
        seed=None,
        batch_offset=0,
        head_offset=0,
        backend=backend,
        deterministic=deterministic,
    )
    if _xla_is_deterministic():
        options = options._replace(deterministic=True)
    documents = zip(DOCUMENT_ARRAYS, read.documents(cu_seqlens, seqlens, segment_ids), strict=True)
    given = {"q": q, "k": k, "v": v, **dict(documents)}
    operands = {name: jnp.asarray(x) for name, x in given.items() if x is not None}
    if sink is not None:
        operands["sink"] = _per_head("sink", sink, operands["q"])
    # A CPU takes all that a GPU does. Lowering, which knows the platform, checks the rest.
    problem(operands, options._replace(backend=None) if backend == "hopper" else options, "cpu")

    wanted = ("out", "lse", *(["max_logit"] if read.flag("return_stats", return_stats) else []))
    results = foveal_attention(Call("forward", wanted, options, packed=q.ndim == 3), operands)
    out: Array = results["out"]
    return (out, Stats(results["lse"], results["max_logit"])) if return_stats else out


def _per_head(name: str, values: _Array, q: Array) -> Array:
    read.check_per_head(name, values)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise not_floating(name, values.dtype)
    return jnp.asarray(values, statistics_dtype(q))


def _xla_is_deterministic() -> bool:
    # JAX has no way to ask, so this reads what XLA reads. A flag's last setting counts.
    settings = dict(_DETERMINISM_FLAG.findall(os.environ.get("XLA_FLAGS", "")))
    return any(value.strip("'\"").lower() in ("", "true", "1") for value in settings.values())
