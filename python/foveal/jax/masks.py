"""Builds `attention`'s `mask` from what a data loader has."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from foveal._mask_builders import Builders

__all__ = ["bidirectional_blocks", "block_causal", "block_diffusion", "prefix_lm", "tree"]


class _Builders(Builders[Array]):
    def _integers(self, name: str, values: Any, like: Array | None = None) -> Array:
        x = jnp.asarray(values)
        if jnp.issubdtype(x.dtype, jnp.floating) and x.size:
            raise ValueError(f"{name} has dtype {x.dtype}; expected integers")
        return x.astype(jnp.int32)

    def _on_host(self, x: Array) -> bool:
        if isinstance(x, jax.core.Tracer):
            return False
        return x.is_fully_addressable and all(one.platform == "cpu" for one in x.devices())

    def _count(self, like: Array, size: int) -> Array:
        # The sum takes on the sharding of `like`'s batch axis.
        return 0 * like[..., :1] + jnp.arange(size, dtype=jnp.int32)

    def _take(self, x: Array, index: Array) -> Array:
        return jnp.take_along_axis(x, index, axis=-1, mode="clip")

    def _scatter_max(self, x: Array, index: Array, values: Array) -> Array:
        if x.ndim > 1:
            return jax.vmap(self._scatter_max)(x, index, values)
        return x.at[index].max(values)

    def _running_max(self, x: Array, reverse: bool = False) -> Array:
        return jax.lax.cummax(x, axis=x.ndim - 1, reverse=reverse)

    def _where(self, condition: Array, x: Array, y: Array) -> Array:
        return jnp.where(condition, x, y)

    def _stack(self, x: Array, y: Array, axis: int) -> Array:
        return jnp.stack([x, y], axis)


_builders = _Builders()
bidirectional_blocks = _builders.bidirectional_blocks
block_causal = _builders.block_causal
block_diffusion = _builders.block_diffusion
prefix_lm = _builders.prefix_lm
tree = _builders.tree
