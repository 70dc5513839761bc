"""A pass over sharded arrays: each device takes q's share of the batch and of the heads."""

import math
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    auto_axes,
    get_abstract_mesh,
    reshard,
    use_abstract_mesh,
)

from foveal.jax import _counters
from foveal.jax._call import PRIMAL_OF, Arrays, Call
from foveal.jax._mapping import launch_mapped

# For axes of the arrays, the mesh axes that split them.
_Split: TypeAlias = dict[str, tuple[str, ...]]


def launch_sharded(call: Call, operands: Arrays) -> Arrays:
    types = {name: jax.typeof(x) for name, x in operands.items()}
    current = get_abstract_mesh()
    if current.manual_axes and not current.are_all_axes_manual:
        return _in_partial_shard_map(call, current, operands, types)
    meshes = [t.sharding.mesh for t in types.values() if t.sharding.mesh.explicit_axes]
    function = partial(_partitioned, call)
    if meshes:
        # Explicit axes are left to the partitioner too, so there is one set of rules.
        specs = {name: _explicit_spec(call, name, types) for name in call.results}
        shardings = {name: NamedSharding(meshes[0], spec) for name, spec in specs.items()}
        function = auto_axes(function, axes=meshes[0].explicit_axes, out_sharding=shardings)
    results: Arrays = function(operands)
    return results


def _in_partial_shard_map(
    call: Call, mesh: AbstractMesh, operands: Arrays, types: dict[str, Any]
) -> Arrays:
    """There JAX tells a partitioner no mesh, so the types have to say how the rest is split."""
    split = _split(call, mesh, types)
    specs = {name: _spec(call, split, name) for name in (*operands, *call.results)}
    results = jax.shard_map(
        partial(_on_device, call, mesh, split),
        in_specs=({name: specs[name] for name in operands},),
        out_specs={name: specs[name] for name in call.results},
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )({name: reshard(x, specs[name]) for name, x in operands.items()})
    varying = types["q"].manual_axis_type.varying
    return {
        name: vary(reshard(x, _explicit_spec(call, name, types)), varying)
        for name, x in results.items()
    }


def vary(array: jax.Array, mesh_axes: frozenset[str]) -> jax.Array:
    """Marks an array in a `shard_map` as varying over these axes."""
    missing = mesh_axes - jax.typeof(array).manual_axis_type.varying
    cast: jax.Array = jax.lax.pcast(array, tuple(sorted(missing)), to="varying")
    return cast


def _spec(call: Call, split: _Split, name: str) -> PartitionSpec:
    return PartitionSpec(*[split.get(axis) or None for axis in call.axes(name)])


def _explicit_spec(call: Call, result: str, types: dict[str, Any]) -> PartitionSpec:
    """A gradient is sharded like its input, and any other result like q."""
    source = PRIMAL_OF.get(result, "q")
    entries = dict(zip(call.axes(source), types[source].sharding.spec, strict=True))
    for level, axis in enumerate(call.mapped_axes()):
        entries[axis] = next(filter(None, (t.sharding.spec[level] for t in types.values())), None)
    return PartitionSpec(*map(entries.get, call.axes(result)))


def _devices(mesh: Mesh | AbstractMesh, mesh_axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in mesh_axes)


def _split(call: Call, mesh: Mesh | AbstractMesh, operands: dict[str, Any]) -> _Split:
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
    # With fewer key heads than devices, a device's query heads must lie within one group.
    nested = _devices(mesh, heads) % sizes["kv_heads"] == 0
    split["heads"] = heads if nested else split["kv_heads"]
    return split


def _on_device(call: Call, mesh: Mesh | AbstractMesh, split: _Split, operands: Arrays) -> Arrays:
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
        one_head = {name: jax.lax.dynamic_index_in_dim(operands[name], own, -2) for name in "kv"}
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


def largest(values: jax.Array, mesh_axes: tuple[str, ...]) -> jax.Array:
    """`pmax`, but a NaN always wins, as it does on one device."""
    most, invalid = jax.lax.pmax(jnp.stack([values, jnp.isnan(values)]), mesh_axes)
    return jnp.where(invalid, jnp.nan, most)


def _partition(call: Call, mesh: Mesh, arguments: tuple[dict[str, Any]], _: Any) -> Any:
    (operands,) = arguments
    split = _split(call, mesh, operands)

    def sharding(name: str) -> NamedSharding:
        return NamedSharding(mesh, _spec(call, split, name))

    def on_device(operands: Arrays) -> Arrays:
        # Under the caller's explicit mesh, JAX would add constraints that XLA has no pass left for.
        automatic = AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, (AxisType.Auto,) * len(mesh.shape)
        )
        with use_abstract_mesh(automatic):
            return _on_device(call, mesh, split, operands)

    return (
        mesh,
        on_device,
        {name: sharding(name) for name in call.results},
        ({name: sharding(name) for name in operands},),
    )


def _partitioned(call: Call, operands: Arrays) -> Arrays:
    def factors(names: Any) -> str:
        # JAX flattens a dictionary in the order of its keys.
        return ", ".join(" ".join(call.axes(name)) for name in sorted(names))

    function: Any = custom_partitioning(lambda operands: launch_mapped(call, operands))
    rule = f"{factors(operands)} -> {factors(call.results)}"
    function.def_partition(partial(_partition, call), sharding_rule=rule)
    results: Arrays = function(operands)
    return results
