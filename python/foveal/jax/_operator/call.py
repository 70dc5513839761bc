"""What a forward or backward pass takes and gives: arrays by name, whose axes have names too.

Result shapes, `vmap` and sharding all follow from `AXES`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from foveal._arguments import Options

Arrays: TypeAlias = dict[str, jax.Array]

AXES = {
    "q": ("batch", "queries", "heads", "dim"),
    "k": ("batch", "keys", "kv_heads", "dim"),
    "v": ("batch", "keys", "kv_heads", "dim_v"),
    "sink": ("heads",),
    "bias": ("batch", "heads", "queries", "keys"),
    "mask": ("batch", "heads", "queries", "keys"),
    "mask_query": ("batch", "queries", "spans", "ends"),
    "mask_key": ("batch", "keys", "ends"),
    "select_indices": ("batch", "lists", "kv_heads", "entries"),
    "alibi": ("heads",),
    "q_scale": ("heads",),
    "k_scale": ("kv_heads",),
    "v_scale": ("kv_heads",),
    "counters": ("counters", "halves"),
    "cu_seqlens_q": ("offsets",),
    "cu_seqlens_k": ("offsets",),
    "seqlens_q": ("batch",),
    "seqlens_k": ("batch",),
    "segment_ids_q": ("batch", "queries"),
    "segment_ids_k": ("batch", "keys"),
    "query_pieces": ("query_pieces", "fields"),
    "key_pieces": ("key_pieces", "fields"),
    "out": ("batch", "queries", "heads", "dim_v"),
    "lse": ("batch", "queries", "heads"),
    "max_logit": ("heads",),
}
DIFFERENTIABLE = ("q", "k", "v", "sink", "bias")
PRIMAL_OF = {f"d{name}": name for name in (*DIFFERENTIABLE, "out", "lse")}
AXES |= {gradient: AXES[name] for gradient, name in PRIMAL_OF.items()}


def keys_and_values(operands: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of the operands with a row for each key: k, and v unless it lies inside k."""
    return ("k", "v") if "v" in operands else ("k",)


def so_far(result: str) -> str:
    """The operand that a ring step updates in place to give this result."""
    return f"{result}_so_far"


# What ring steps pass on beside out or dq (src/core/ring_step.h).
RING_STATE = {
    "out_sums": AXES["out"],
    "dq_sums": AXES["dq"],
    "corrections": ("batch", "queries", "heads", "dim_and_excess"),
    "keys_met": ("batch", "queries"),
    "segments": ("runs", "run"),
}
AXES |= RING_STATE
AXES |= {so_far(name): AXES[name] for name in ("out", "lse", "max_logit", *PRIMAL_OF, *RING_STATE)}


def output_dtype(q: jax.Array) -> np.dtype[Any]:
    return np.dtype(jnp.bfloat16 if q.dtype == jnp.float8_e4m3fn else q.dtype)


def statistics_dtype(q: jax.Array) -> np.dtype[Any]:
    return np.dtype("float64" if q.dtype == np.float64 else "float32")


class Call(NamedTuple):
    """The static part of a pass."""

    direction: Literal["forward", "backward"]
    results: tuple[str, ...]
    options: Options
    packed: bool
    broadcast: tuple[str, ...] = ()  # The axes along which the bias has length 1, and q or k more.
    mapped: int = 0  # How many axes `vmap` has put in front of every array.
    ring: Callable[["Call", Arrays], Arrays] | None = None  # Runs the pass in ring steps.
    ring_step: tuple[int, int] | None = None  # Of one of those: its stride, and the global rows.
    alias: str | None = None  # A second checkpoint name for out and lse.
    mask_broadcast: tuple[str, ...] = ()  # As `broadcast`, for a mask of booleans.
    one_group: bool = False  # Whether all key heads share a selection's lists.

    def mapped_axes(self) -> tuple[str, ...]:
        return tuple(f"mapped{level}" for level in range(self.mapped))

    def axes(self, name: str) -> tuple[str, ...]:
        own = AXES[name]
        if self.packed and own[:1] == ("batch",):
            own = own[1:] or ("documents",)
        if name in ("bias", "dbias"):
            own = tuple(f"all_{axis}" if axis in self.broadcast else axis for axis in own)
        if name == "mask":
            own = tuple(f"any_{axis}" if axis in self.mask_broadcast else axis for axis in own)
        if name == "select_indices" and self.one_group:
            own = (*own[:-2], "group", own[-1])
        return *self.mapped_axes(), *own

    def sizes(self, operands: Mapping[str, Any]) -> dict[str, int]:
        return {
            axis: size
            for name, array in operands.items()
            for axis, size in zip(self.axes(name), array.shape, strict=True)
        }

    def result_types(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        if self.ring_step:
            totals = {name: operands[so_far(name)] for name in self.results}
            return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in totals.items()}
        q = operands["q"]
        sizes = {"dim_v": self.options.value_dim or q.shape[-1]} | self.sizes(operands)

        def describe(name: str) -> Any:
            axes = self.axes(name)
            dtype = output_dtype(q) if axes[-1] in ("dim", "dim_v") else statistics_dtype(q)
            if name == "dbias":
                dtype = operands["bias"].dtype
            return jax.ShapeDtypeStruct([sizes[axis] for axis in axes], dtype)

        return {name: describe(name) for name in self.results}
