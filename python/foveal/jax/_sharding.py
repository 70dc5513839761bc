"""A pass over sharded arrays: each device takes q's share of the batch and of the heads."""

import hashlib
import math
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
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

from foveal import _core
from foveal.jax import _counters
from foveal.jax._call import PRIMAL_OF, Arrays, Call
from foveal.jax._collectives import largest, vary
from foveal.jax._mapping import launch_mapped

# For axes of the arrays, the mesh axes that split them.
_Split: TypeAlias = dict[str, tuple[str, ...]]


def launch_sharded(call: Call, operands: Arrays) -> Arrays:
    types = {name: jax.typeof(x) for name, x in operands.items()}
    current = get_abstract_mesh()
    if current.are_all_axes_manual:
        return launch_mapped(call, operands)
    meshes = [t.sharding.mesh for t in types.values() if t.sharding.mesh.explicit_axes]
    if current.manual_axes:  # There JAX tells a partitioner no mesh.
        return _split_by_types(call, current, operands, types)
    # A vmap keeps the explicit axis that it maps from any shard_map.
    if meshes and not meshes[0].auto_axes and not call.mapped:
        with use_abstract_mesh(meshes[0]):
            return _split_by_types(call, meshes[0], operands, types)
    function = partial(_split_by_xla, call)
    if meshes:
        specs = {name: _explicit_spec(call, name, types) for name in call.results}
        shardings = {name: NamedSharding(meshes[0], spec) for name, spec in specs.items()}
        function = auto_axes(function, axes=meshes[0].explicit_axes, out_sharding=shardings)
    results: Arrays = function(operands)
    return results


def _split_by_types(
    call: Call, mesh: AbstractMesh, operands: Arrays, types: dict[str, Any]
) -> Arrays:
    """Unlike a partitioner's callback, this can be cached, serialised and exported."""
    split = _split(call, mesh, types)
    specs = {name: _spec(call, split, name) for name in (*operands, *call.results)}
    results = jax.shard_map(
        partial(_on_device, call, mesh, split),
        in_specs=({name: specs[name] for name in operands},),
        out_specs={name: specs[name] for name in call.results},
        # An empty set stands for all, less any that a vmap has taken.
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes) if mesh.manual_axes else set(),
        check_vma=False,
    )({name: reshard(x, specs[name]) for name, x in operands.items()})
    varying = types["q"].manual_axis_type.varying
    return {
        name: vary(reshard(x, _explicit_spec(call, name, types)), varying)
        for name, x in results.items()
    }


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


def _split_by_xla(call: Call, operands: Arrays) -> Arrays:
    def factors(names: Any) -> str:
        # JAX flattens a dictionary in the order of its keys.
        return ", ".join(" ".join(call.axes(name)) for name in sorted(names))

    function: Any = custom_partitioning(lambda operands, _: launch_mapped(call, operands))
    rule = f"{factors(operands)}, digest -> {factors(call.results)}"
    callback = partial(_partition, call, get_abstract_mesh(), jax.config.jax_enable_x64)
    function.def_partition(callback, sharding_rule=rule)
    # JAX's persistent cache sees only this call's operands, and would confuse calls with other
    # options. So one operand, which nothing reads, stands for all that the callback adds.
    digest = hashlib.sha256(f"{_library_digest()} {call}".encode()).digest()
    results: Arrays = function(operands, np.frombuffer(digest, np.uint8))
    return results


def _partition(
    call: Call, traced_on: AbstractMesh, x64: bool, mesh: Mesh | AbstractMesh, given: Any, _: Any
) -> Any:
    """XLA calls this on a thread of its own, which lacks the caller's settings."""
    operands = given[0]
    if mesh.empty:  # None of the program's arguments names one.
        q = operands["q"]
        devices = AbstractMesh((len(q.sharding.device_set),), ("devices",))
        mesh = devices if traced_on.empty else traced_on
        operands = operands | {"q": q.update(sharding=NamedSharding(mesh, _spec_on(mesh, q)))}
    split = _split(call, mesh, operands)

    def shardings(names: Any) -> dict[str, NamedSharding]:
        return {name: NamedSharding(mesh, _spec(call, split, name)) for name in names}

    def on_device(operands: Arrays, _: jax.Array) -> Arrays:
        # Under the caller's explicit mesh, JAX would add constraints that XLA has no pass left for.
        automatic = AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, (AxisType.Auto,) * len(mesh.shape)
        )
        with use_abstract_mesh(automatic), jax.enable_x64(x64):
            return _on_device(call, mesh, split, operands)

    whole = NamedSharding(mesh, PartitionSpec())
    return mesh, on_device, shardings(call.results), (shardings(operands), whole)


def _spec_on(mesh: AbstractMesh, x: Any) -> PartitionSpec:
    """A mesh axis splits the axis of x along which the next device's shard starts later."""
    shards = x.sharding.devices_indices_map(x.shape).values()
    starts = np.reshape([[s.start or 0 for s in shard] for shard in shards], (*mesh.axis_sizes, -1))
    steps = {
        name: starts.take(1, place).reshape(-1, x.ndim)[0]
        for place, name in enumerate(mesh.axis_names)
        if mesh.shape[name] > 1
    }
    major_first = sorted(steps, key=lambda name: -steps[name].max())
    return PartitionSpec(*(tuple(m for m in major_first if steps[m][i]) for i in range(x.ndim)))


@cache
def _library_digest() -> str:
    return hashlib.sha256(Path(_core.__file__).read_bytes()).hexdigest()
