"""A pass under `vmap`.

Mapped axes stay apart from the batch until the arrays are on their devices, so that they can be
sharded like it.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from foveal.jax._operator.call import AXES, Arrays, Call
from foveal.jax._operator.launch import launch


def mappable(run: Callable[[Call, Arrays], Arrays], call: Call) -> Callable[[Arrays], Arrays]:
    """`run`, which `vmap` calls with one more axis in front of every operand."""
    function = custom_vmap(lambda operands: run(call, operands))

    def rule(
        size: int, is_mapped: list[dict[str, bool]], operands: Arrays
    ) -> tuple[Arrays, dict[str, bool]]:
        stacked = {
            name: x if is_mapped[0][name] else jnp.broadcast_to(x, (size, *x.shape))
            for name, x in operands.items()
        }
        results = mappable(run, call._replace(mapped=call.mapped + 1))(stacked)
        return results, dict.fromkeys(results, True)

    function.def_vmap(rule)
    return function


def launch_mapped(call: Call, operands: Arrays) -> Arrays:
    """Mapped axes join the batch if every array has one, and are looped over otherwise."""
    if not call.mapped:
        return launch(call, operands)
    shared = (AXES[name][:1] != ("batch",) for name in (*operands, *call.results))
    if any(shared) or "batch" in (*call.broadcast, *call.mask_broadcast):
        inner = call._replace(mapped=call.mapped - 1)
        looped: Arrays = jax.lax.map(lambda element: launch_mapped(inner, element), operands)
        return looped

    count = call.mapped + (0 if call.packed else 1)
    outer = operands["q"].shape[:count]
    merged = {name: x.reshape(math.prod(outer), *x.shape[count:]) for name, x in operands.items()}
    results = launch(call._replace(mapped=0, packed=False), merged)
    return {name: x.reshape(*outer, *x.shape[1:]) for name, x in results.items()}
