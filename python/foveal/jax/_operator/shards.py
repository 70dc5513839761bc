"""One device's part of a pass: q's shard of the batch and of the heads."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from foveal.jax._collectives import largest
from foveal.jax._operator import counters as _counters
from foveal.jax._operator.call import Arrays, Call, keys_and_values
from foveal.jax._operator.mapping import launch_mapped

# For axes of the arrays, the mesh axes that split them.
Split: TypeAlias = dict[str, tuple[str, ...]]


def spec_of(call: Call, split: Split, name: str) -> PartitionSpec:
    return PartitionSpec(*[split.get(axis) or None for axis in call.axes(name)])


def _devices(mesh: Mesh | AbstractMesh, mesh_axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in mesh_axes)


def find_split(call: Call, mesh: Mesh | AbstractMesh, operands: dict[str, Any]) -> Split:
    """Follows q as far as it divides evenly. Tokens and head sizes are never split."""
    sizes = call.sizes(operands)

    def dividing(axis: str, mesh_axes: tuple[str, ...]) -> tuple[str, ...]:
        while sizes[axis] % _devices(mesh, mesh_axes):
            mesh_axes = mesh_axes[:-1]
        return mesh_axes

    split = {
        axis: dividing(axis, (entry,) if isinstance(entry, str) else tuple(entry))
        for axis, entry in zip(call.axes("q"), operands["q"].sharding.spec, strict=False)
        if entry and axis in ("batch", "heads", *call.mapped_axes())
    }
    heads = split.get("heads", ())
    split["kv_heads"] = dividing("kv_heads", heads)
    # With fewer key heads than devices, a device's query heads must lie within one GQA group.
    nested = _devices(mesh, heads) % sizes["kv_heads"] == 0
    split["heads"] = heads if nested else split["kv_heads"]
    return split


def launch_shard(call: Call, mesh: Mesh | AbstractMesh, split: Split, operands: Arrays) -> Arrays:
    if "counters" in operands:
        sizes = call.sizes({"q": operands["q"]})
        firsts = (
            jax.lax.axis_index(split[axis]) * sizes[axis] if split.get(axis) else 0
            for axis in ("batch", "heads")
        )
        operands = operands | {"counters": _counters.advance(operands["counters"], *firsts)}
    held = operands["k"].shape[-2]
    sharing = split["heads"][len(split["kv_heads"]) :]
    if sharing and held > 1:
        own = jax.lax.axis_index(sharing) // (_devices(mesh, sharing) // held)
        lists = operands.keys() & (set() if call.one_group else {"select_indices"})
        one_head = {
            name: jax.lax.dynamic_index_in_dim(operands[name], own, -2)
            for name in (*keys_and_values(operands), *lists)
        }
        for name in operands.keys() & {"k_scale", "v_scale"}:
            one_head[name] = jax.lax.dynamic_index_in_dim(operands[name], own, -1)
        results = launch_mapped(call, operands | one_head)
        for name in {"dk", "dv"}.intersection(results):
            results[name] = jnp.where(jnp.arange(held)[:, None] == own, results[name], 0)
    else:
        results = launch_mapped(call, operands)

    # A result is partial over the mesh axes that split q and not the result itself.
    for name in call.results:
        kept = {mesh_axis for axis in call.axes(name) for mesh_axis in split.get(axis, ())}
        across = [m for axis in call.axes("q") for m in split.get(axis, ()) if m not in kept]
        if across:
            reduce = largest if name == "max_logit" else jax.lax.psum
            results[name] = reduce(results[name], tuple(across))
    return results
