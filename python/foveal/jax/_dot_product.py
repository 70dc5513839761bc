"""A stand-in for `jax.nn.dot_product_attention`."""

import numbers
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from foveal.jax._additive_mask import lift_hidden_rows
from foveal.jax._attention import attention, read
from foveal.jax._operator.call import statistics_dtype


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` on Foveal's kernels.

    `implementation` must be None or JAX's default, `"xla"`, and `scale` a static number. A query
    that sees no key gives 0 and a residual of `-inf`, where JAX's own function averages the hidden
    values.
    """
    if implementation not in (None, "xla"):
        raise ValueError(
            f"implementation is {implementation!r}; expected None or 'xla', which both run "
            "Foveal's kernels. In Keras, call keras.config.disable_flash_attention()"
        )

    q, k, v = map(jnp.asarray, (query, key, value))
    shape = q.shape
    lengths = [
        None if given is None else jnp.asarray(given)
        for given in (query_seq_lengths, key_value_seq_lengths)
    ]
    q, k, v = (jnp.expand_dims(x, tuple(range(4 - x.ndim))) for x in (q, k, v))
    # JAX compares positions with the lengths, so it takes any.
    queries, keys = (
        None if length is None else jnp.clip(length, 0, x.shape[1])
        for length, x in zip(lengths, (q, k), strict=True)
    )
    out, lse = attend_like_jax(
        q,
        k,
        v,
        bias,
        mask,
        causal=read.flag("is_causal", is_causal),
        window=_window(local_window_size),
        seqlens=(queries, keys),
        scale=scale,
        return_stats=read.flag("return_residual", return_residual),
    )
    out = out.reshape(*shape[:-1], v.shape[-1])
    return out if lse is None else (out, lse.astype(q.dtype).reshape(shape[:-1]))


def attend_like_jax(
    q: Array, k: Array, v: Array, bias: ArrayLike | None, mask: ArrayLike | None, **options: Any
) -> tuple[Array, Array | None]:
    """Batched `attention` with JAX's masks. Gives `out`, and `lse` without a gradient if asked."""
    shown = None if mask is None else jnp.asarray(mask)
    if shown is not None and shown.dtype != bool:
        raise ValueError(f"mask has dtype {shown.dtype}; expected bool")
    added, shift = None if bias is None else jnp.asarray(bias), jnp.zeros((), statistics_dtype(q))
    attend = partial(attention, align="start", mask=shown, **options)
    if added is not None:
        if added.dtype != q.dtype:
            added = added.astype(statistics_dtype(q))
        jax.eval_shape(attend, q, k, v, bias=added)  # Its errors are clearer than a broadcast's.
        if shown is not None:  # Whether the bias hides a row whole depends on the mask too.
            added = jnp.where(shown, added, -jnp.inf)
        left, right = options.get("window") or (q.shape[1], k.shape[1])
        window = left, 0 if options["causal"] else right
        _, key_lengths = options.get("seqlens", (None, None))
        q, added, shift = lift_hidden_rows(q, added, window, key_lengths)
    results = attend(q, k, v, bias=added)
    if isinstance(results, tuple):
        return results[0], jax.lax.stop_gradient(results[1].lse + shift)
    return results, None


def _window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = (size, size) if isinstance(size, numbers.Integral) else size
    window = read.window("local_window_size", sides)
    # To JAX, -1 hides the query's own position. To `attention` it would mean no bound.
    if min(window) < 0:
        raise ValueError(f"local_window_size is {size}; expected each side to be 0 or more")
    return window
