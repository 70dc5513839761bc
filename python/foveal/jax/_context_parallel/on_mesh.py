"""`attention` with `cp` on whole arrays: the call gets a `shard_map` of its own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh

from foveal.jax._collectives import axes_in, largest, mappable_axes
from foveal.jax._context_parallel.attend import attend_across_devices, with_a_list_for_each_row
from foveal.jax._context_parallel.context import ContextParallel
from foveal.jax._operator import counters as _counters
from foveal.jax._operator.call import Arrays, Call
from foveal.jax._operator.shards import Split, spec_of

_SHARED = ("batch", "heads")  # What the mesh's other axes may split.


@partial(jax.jit, static_argnums=(0, 1, 2))
def attend_on_mesh(
    cp: ContextParallel, run: Callable[[Call, Arrays], Arrays], call: Call, operands: Arrays
) -> Arrays:
    """The tokens are in the order of `cp.shard`."""
    mesh = cp._mesh() if get_abstract_mesh().empty else get_abstract_mesh()
    if cp.rows % call.options.query_block:  # A list would serve two devices.
        call, operands = with_a_list_for_each_row(call, operands)
    if "select_indices" in operands:
        call = call._replace(one_group=operands["select_indices"].shape[-2] == 1)
    sizes = call.sizes({name: operands[name] for name in "qk"})
    split = _find_split(cp, call, mesh, operands["q"], sizes)
    specs = {name: spec_of(call, split, name) for name in (*operands, *call.results)}
    for name in sorted(operands.keys() & {"bias", "mask"}):
        x = jax.lax.broadcast_to_rank(operands[name], len(call.axes(name)))
        operands = operands | {name: x}
        lengths = zip(specs[name][:-1], x.shape, strict=False)
        specs[name] = PartitionSpec(*[names if n > 1 else None for names, n in lengths], None)
    specs["mask_key"] = spec_of(call, split | {"keys": ()}, "mask_key")

    def on_device(shards: Arrays) -> Arrays:
        if "counters" in shards:
            own = call.sizes({"q": shards["q"]})
            firsts = (jax.lax.axis_index(split[x]) * own[x] if split[x] else 0 for x in _SHARED)
            shards = shards | {"counters": _counters.advance(shards["counters"], *firsts)}
        results: Arrays = attend_across_devices(cp, run, call, shards)
        if "max_logit" in results and split["batch"]:
            results["max_logit"] = largest(results["max_logit"], split["batch"])
        return results

    if mesh.explicit_axes:
        explicit = {name: _only(mesh.explicit_axes, specs[name]) for name in operands}
        shardings = {name: NamedSharding(mesh, spec) for name, spec in explicit.items()}
        operands = jax.sharding.reshard(operands, shardings)
    results: Arrays = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=({name: specs[name] for name in operands},),
        out_specs={name: specs[name] for name in call.results},
        axis_names=mappable_axes(set(mesh.axis_names)),
    )(operands)
    return results


def _find_split(
    cp: ContextParallel, call: Call, mesh: Any, q: jax.Array, sizes: dict[str, int]
) -> Split:
    """Explicit axes split what they split in q. Tracing cannot see what automatic axes split, so
    each takes the batch if it divides that, or else the heads."""
    a2a_axes = {"a2a": cp._axes, "a2a+p2p": cp._axes[1:]}.get(cp.strategy, ())
    per_rank = sizes["heads"] // math.prod(mesh.shape[name] for name in a2a_axes)
    left = {"batch": sizes.get("batch", 1), "heads": math.gcd(per_rank, sizes["kv_heads"])}
    typed = dict(zip(call.axes("q"), jax.typeof(q).sharding.spec, strict=True))
    wishes = [(name, [axis]) for axis in _SHARED for name in axes_in(typed.get(axis))]
    wishes += [(name, [*_SHARED]) for name in mesh.auto_axes]
    free = mappable_axes(set(mesh.axis_names)) - mappable_axes(set()) - set(cp._axes)
    split: Split = {"batch": (), "heads": (), "queries": cp._axes, "keys": cp._axes}
    for name, axes in wishes:
        devices = mesh.shape[name]
        fitting = [axis for axis in axes if left[axis] % devices == 0]
        if name in free and devices > 1 and fitting:
            split[fitting[0]] += (name,)
            left[fitting[0]] //= devices
    return split | {"kv_heads": split["heads"], "lists": cp._axes}


def _only(kept: tuple[str, ...], spec: PartitionSpec) -> PartitionSpec:
    return PartitionSpec(*[tuple(x for x in axes_in(entry) if x in kept) or None for entry in spec])
