"""`top_keys` and `selected_weights`: the indexer of sparse attention, and its training target."""

import contextlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from foveal import _core
from foveal import _indexer as rules
from foveal._arguments import DOCUMENT_ARRAYS, Options, Reader, Selection, not_floating
from foveal._context_parallel import check_rows
from foveal._indexer import Step
from foveal.jax import masks
from foveal.jax._attention import _saturated, _widened, _xla_is_deterministic
from foveal.jax._collectives import vary, vary_alike
from foveal.jax._context_parallel.attend import check_context, global_documents
from foveal.jax._context_parallel.context import ContextParallel
from foveal.jax._operator import launch
from foveal.jax._operator.call import Arrays

_read = Reader(Array, np.ndarray)


def top_keys(
    q: Array,
    k: Array,
    weights: Array,
    count: int,
    *,
    key_block: int = 1,
    cu_seqlens: Array | tuple[Array, Array] | None = None,
    seqlens: Array | tuple[Array | None, Array | None] | None = None,
    segment_ids: Array | None = None,
    causal: bool = False,
    deterministic: bool = False,
    cp: ContextParallel | None = None,
) -> tuple[Selection[Array], Array]:
    """`foveal.torch.top_keys`, for JAX. With `cp`, call it inside a `shard_map`."""
    _read.check_tensor("weights", weights)
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        raise not_floating("weights", weights.dtype)
    step = Step(
        rules.TOP_KEYS,
        _read.integer("count", count),
        _read.integer("key_block", key_block),
        deterministic=_read.flag("deterministic", deterministic) or _xla_is_deterministic(),
    )
    arrays = _candidates(q, k, cu_seqlens, seqlens, segment_ids, causal, cp)
    arrays["per_head"] = jnp.asarray(weights, jnp.promote_types(arrays["q"].dtype, jnp.float32))
    indices, scores = _top_keys(step, _checked(step, arrays))
    return Selection(indices, step.key_block), scores


def selected_weights(
    q: Array,
    k: Array,
    lse: Array,
    select: Selection[Array],
    *,
    cu_seqlens: Array | tuple[Array, Array] | None = None,
    seqlens: Array | tuple[Array | None, Array | None] | None = None,
    segment_ids: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    cp: ContextParallel | None = None,
) -> Array:
    """`foveal.torch.selected_weights`, for JAX. With `cp`, call it inside a `shard_map`."""
    _read.check_tensor("lse", lse)
    indices, options = _read.selection(select, Options())
    arrays = _candidates(q, k, cu_seqlens, seqlens, segment_ids, causal, cp)
    arrays |= {"per_head": jnp.asarray(lse), "indices": jnp.asarray(_saturated(indices))}
    scale = q.shape[-1] ** -0.5 if scale is None else _read.number("scale", scale)
    count = indices.shape[-1] if indices.ndim else 0
    step = Step(rules.SELECTED_WEIGHTS, count, options.key_block, options.query_block, scale)
    arrays = _checked(step, jax.lax.stop_gradient(arrays))
    sums = ShapeDtypeStruct((*q.shape[:-2], *indices.shape[-2:]), arrays["per_head"].dtype)
    return _launch(step, arrays, per_entry=sums)[0]


def _candidates(
    q: Array, k: Array, cu_seqlens: Any, seqlens: Any, segment_ids: Any, causal: bool, cp: Any
) -> Arrays:
    """q, all devices' k, and each query's range of its rows."""
    _read.check_operands(q, k, None)
    rules.check_dtype(q.dtype)
    rules.check_sides(segment_ids)
    given = _read.documents(cu_seqlens, seqlens, segment_ids, _widened)
    q, k = jnp.asarray(q), jnp.asarray(k)
    documents = {
        n: jnp.asarray(x) for n, x in zip(DOCUMENT_ARRAYS, given, strict=True) if x is not None
    }
    launch.problem({"q": q, "k": k} | documents, Options(value_dim=1), "cpu")
    queries = q.shape[-3]
    if cp is not None:
        check_context(cp)
        rules.check_cp(cp._spans, cu_seqlens=cu_seqlens, seqlens=seqlens)
        check_rows(cp.rows, q=q.shape, k=k.shape)
        documents = global_documents(cp, q, documents.get("segment_ids_q"))
        queries = cp.total_length
        k = jax.lax.all_gather(vary(k, frozenset(cp._axes)), cp._axes, axis=k.ndim - 3, tiled=True)
        k = k.take(cp._global_rows().argsort()[:queries], k.ndim - 3)
    ranges = rules.key_ranges(
        masks._builders,
        jnp.zeros((*q.shape[:-3], 1), jnp.int32),
        (queries, k.shape[-3]),
        map(documents.get, DOCUMENT_ARRAYS),
        _read.flag("causal", causal),
    )
    if cp is not None:
        ranges = ranges.take(cp._own_rows(), ranges.ndim - 2, mode="fill", fill_value=0)
    return {"q": q, "k": k, "ranges": ranges}


def _workspace_bytes(step: Step, arrays: Arrays, platform: str) -> int:
    described = {name: launch.described(name, x, platform) for name, x in arrays.items()}
    return _core.indexer_workspace_bytes(described, step)


def _checked(step: Step, arrays: Arrays) -> Arrays:
    """With heads padded as a GPU needs them."""
    _workspace_bytes(step, arrays, "cpu")
    widths = [(0, 0)] * (arrays["q"].ndim - 1) + [(0, -arrays["q"].shape[-1] % 8)]
    checked: Arrays = vary_alike(arrays | {name: jnp.pad(arrays[name], widths) for name in "qk"})
    return checked


@partial(jax.jit, static_argnums=(0, 2))
def _custom_call(step: Step, arrays: Arrays, results: tuple[tuple[str, Any], ...]) -> Any:
    # src/bindings/xla.cpp finds options and buffers by these names.
    attributes = step._asdict() | {name: n for n, name in enumerate(arrays)}
    attributes |= {f"{name}_result": n for n, (name, _) in enumerate(results)}
    attributes["workspace"] = len(results)

    def call(size: int) -> Any:
        types = [*(kind for _, kind in results), ShapeDtypeStruct([size], jnp.uint8)]
        return jax.ffi.ffi_call("foveal_indexer", types, vmap_method="sequential")(
            *arrays.values(),
            **{name: launch.attribute(x) for name, x in attributes.items() if x is not None},
        )[:-1]

    size = 0
    with contextlib.suppress(ValueError):  # A GPU raises it again, if the call runs on one.
        size = _workspace_bytes(step, arrays, "cuda")
    return jax.lax.platform_dependent(cpu=partial(call, 0), default=partial(call, size))


def _launch(step: Step, arrays: Arrays, **results: ShapeDtypeStruct) -> list[Array]:
    axes = jax.typeof(arrays["q"]).manual_axis_type.varying
    return [vary(x, axes) for x in _custom_call(step, arrays, tuple(results.items()))]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _top_keys(step: Step, arrays: Arrays) -> list[Array]:
    shape = *arrays["q"].shape[:-2], arrays["k"].shape[-2], step.entries
    scores = ShapeDtypeStruct(shape, arrays["per_head"].dtype)
    return _launch(step, arrays, indices=ShapeDtypeStruct(shape, jnp.int32), per_entry=scores)


def _forward(step: Step, arrays: Arrays) -> Any:
    results = _top_keys(step, arrays)
    return results, arrays | {"indices": results[0]}


def _backward(step: Step, saved: Arrays, cotangents: Any) -> Any:
    q, k, weights = saved["q"], saved["k"], saved["per_head"]
    dq, dk, dweights = _launch(
        step._replace(step=rules.BACKWARD),
        saved | {"per_entry": cotangents[1]},
        dq=ShapeDtypeStruct(q.shape, q.dtype),
        dk=ShapeDtypeStruct(k.shape, weights.dtype),
        dweights=ShapeDtypeStruct(weights.shape, weights.dtype),
    )
    return ({"q": dq, "k": dk.astype(k.dtype), "ranges": None, "per_head": dweights},)


_top_keys.defvjp(_forward, _backward)
