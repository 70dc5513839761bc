"""`attention` with `cp`: Ulysses, ring attention, or Ulysses around ring attention."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import get_abstract_mesh

from foveal import _context_parallel as rules
from foveal._arguments import DOCUMENT_ARRAYS, FP8_SCALES, MASK_ARRAYS, Options, Reader
from foveal.jax._collectives import largest, vary
from foveal.jax._context_parallel.context import ContextParallel
from foveal.jax._context_parallel.ring import Ring
from foveal.jax._context_parallel.ulysses import Ulysses
from foveal.jax._operator.call import Arrays, Call
from foveal.jax._operator.launch import problem

_Run = Callable[[Call, Arrays], Arrays]


def sees_whole_arrays(cp: ContextParallel) -> bool:
    return set(cp._axes).isdisjoint(get_abstract_mesh().manual_axes)


def check_context(cp: ContextParallel, whole_arrays_too: bool = False) -> None:
    if not isinstance(cp, ContextParallel):
        raise Reader(jax.Array).wrong_type("cp", cp, "a foveal.jax.ContextParallel or None")
    mesh = get_abstract_mesh()
    is_whole = whole_arrays_too and sees_whole_arrays(cp)
    if not is_whole and not set(cp._axes) <= set(mesh.manual_axes):
        raise ValueError(
            f"cp's axis_name is {cp.axis_name!r}; expected a call inside a shard_map over that"
        )
    own = cp._mesh().shape
    if not mesh.empty and any(mesh.shape.get(axis) != own[axis] for axis in cp._axes):
        whose = "jax.set_mesh's" if is_whole else "the shard_map's"
        raise ValueError(f"cp's mesh is {dict(own)}; expected {whose}, {dict(mesh.shape)}")


def check_across_devices(
    cp: ContextParallel, operands: Arrays, options: Options, segment_ids: object
) -> None:
    check_context(cp, whole_arrays_too=True)
    is_whole = sees_whole_arrays(cp)
    for name in ("cu_seqlens", "seqlens"):
        if operands.keys() & {f"{name}_q", f"{name}_k"}:
            raise ValueError(f"{name} is given beside cp; expected the device's segment_ids")
    if isinstance(segment_ids, (tuple, list)):
        raise ValueError("segment_ids is a pair; with cp, expected one array for queries and keys")
    for name, x in operands.items():
        if not is_whole and any(spec := jax.typeof(x).sharding.spec):
            raise ValueError(
                f"{name} is split as {spec} over an axis that the shard_map leaves out; with cp, "
                "expected a shard_map over every axis that splits an argument"
            )
    rules.check_one_mask(cp._spans, operands.get)
    own = {name: x for name, x in operands.items() if name not in ("bias", *MASK_ARRAYS)}
    problem(own, options, "cpu")
    shapes = {name: operands[name].shape for name in "qk"}
    if not is_whole:
        rules.check_rows(cp.rows, **shapes)
    elif {shape[-3] for shape in shapes.values()} != {rows := cp.rows * cp._placement().ranks}:
        raise ValueError(
            f"q and k have shapes {shapes['q']} and {shapes['k']}; with cp outside a shard_map, "
            f"expected all devices' {rows} tokens, as cp.shard gives them"
        )
    without_documents = {name: x for name, x in operands.items() if name not in DOCUMENT_ARRAYS}
    problem(without_documents, options, "cpu", (1, cp.total_length))


@partial(jax.jit, static_argnums=(0, 1, 2))
def attend_across_devices(cp: ContextParallel, run: _Run, call: Call, operands: Arrays) -> Arrays:
    """`run` is the differentiable call of one device."""
    operands = operands | _own_spans(cp, operands["q"])
    operands = {name: vary(x, frozenset(cp._axes)) for name, x in operands.items()}
    # XLA refuses collectives on empty arrays.
    results = _spread(cp, run, call, operands) if cp.total_length else run(call, operands)
    if "max_logit" in results:
        results["max_logit"] = largest(results["max_logit"], cp._axes)
    return results


def _spread(cp: ContextParallel, run: _Run, call: Call, operands: Arrays) -> Arrays:
    ranks = cp._placement().ranks
    # On one device every strategy is a local call.
    by_strategy = {"a2a": cp._axes, "a2a+p2p": cp._axes[1:]}
    a2a_axes = by_strategy.get(cp.strategy, ()) if ranks > 1 else cp._axes
    pooled = math.prod(map(jax.lax.axis_size, a2a_axes))
    ring_axes = cp._axes[: len(cp._axes) - len(a2a_axes)]
    if call.options.invariant:
        rules.check_invariant(cp.strategy, operands["k"].shape[-2], pooled, ranks)
    if pooled < ranks:
        known = "segment_ids_q" not in operands
        call = call._replace(ring=Ring(cp, ring_axes, pooled, known))
        if call.options.fp8 and "q_scale" not in operands:
            operands = operands | _largest_magnitudes(cp, operands)

    operands = operands | global_documents(cp, operands["q"], operands.get("segment_ids_q"))
    if not a2a_axes:
        return run(call, operands)
    orders = cp._global_rows().reshape(ranks // pooled, pooled * cp.rows).argsort()
    if call.ring is None:
        order = jnp.asarray(orders[0, : cp.total_length])
    else:
        order = jnp.asarray(orders)[jax.lax.axis_index(ring_axes)]
    call, operands = with_a_list_for_each_row(call, operands)  # Ulysses reorders the rows.
    return Ulysses(a2a_axes, order, operands, overlap=call.ring is None).around(partial(run, call))


def with_a_list_for_each_row(call: Call, operands: Arrays) -> tuple[Call, Arrays]:
    """The same selection, if there is one, with a `query_block` of 1."""
    if call.options.query_block == 1:
        return call, operands
    indices = operands["select_indices"]
    *batch, lists, groups, entries = indices.shape
    size, rows = call.options.query_block, operands["q"].shape[-3]
    repeated = jnp.broadcast_to(indices[..., None, :, :], (*batch, lists, size, groups, entries))
    by_row = jax.lax.collapse(repeated, len(batch), len(batch) + 2)[..., :rows, :, :]
    options = call.options._replace(query_block=1)
    return call._replace(options=options), operands | {"select_indices": by_row}


def _own_spans(cp: ContextParallel, q: jax.Array) -> Arrays:
    """cp's mask, if it has one, as this device would pass it."""
    spans, total, arrays = cp._spans, cp.total_length, {}
    if spans is not None and spans.query:
        whole = jnp.asarray(np.frombuffer(spans.query, np.int32).reshape(total, -1, 2))
        arrays["mask_query"] = whole.take(cp._own_rows(), 0, mode="clip")
    if spans is not None and spans.key:
        arrays["mask_key"] = jnp.asarray(np.frombuffer(spans.key, np.int32).reshape(total, 2))
    return {name: jnp.broadcast_to(x, (*q.shape[:-3], *x.shape)) for name, x in arrays.items()}


def _largest_magnitudes(cp: ContextParallel, operands: Arrays) -> Arrays:
    """Each head's amax over all devices, which FP8 ring steps take in place of scales."""
    real = cp._own_rows() < cp.total_length
    if "segment_ids_q" in operands:
        ids = operands["segment_ids_q"]
        real = jnp.broadcast_to(real, ids.shape) & (ids != 0)
    own = {}
    for name in (name for name in FP8_SCALES if name[0] in operands):
        sizes = jnp.abs(jax.lax.stop_gradient(operands[name[0]])).astype(jnp.float32)
        counts = jnp.broadcast_to(real[..., None, None], sizes.shape) & jnp.isfinite(sizes)
        own[name] = jnp.where(counts, sizes, 0).max((-3, -1))
    overall: Arrays = jax.lax.pmax(own, cp._axes)
    return overall


def global_documents(cp: ContextParallel, q: jax.Array, ids: jax.Array | None) -> Arrays:
    """The document arrays of the unsharded batch, given this device's segment ids."""
    if ids is not None:
        ids = jax.lax.all_gather(
            vary(ids, frozenset(cp._axes)), cp._axes, axis=q.ndim - 3, tiled=True
        )
        name, array = "segment_ids", ids.take(cp._global_rows().argsort()[: cp.total_length], -1)
    elif cp.lengths is None:
        return {}
    elif q.ndim == 3:
        name, array = "cu_seqlens", jnp.asarray(np.cumsum([0, *cp.lengths]), jnp.int32)
    else:
        row = np.repeat(np.arange(1, len(cp.lengths) + 1, dtype=np.int32), cp.lengths)
        name, array = "segment_ids", jnp.broadcast_to(row, (len(q), cp.total_length))
    return {f"{name}_q": array, f"{name}_k": array}
