"""JAX's collectives for use in `shard_map`, with the meanings that Foveal needs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def vary(array: jax.Array, mesh_axes: frozenset[str]) -> jax.Array:
    """Marks an array as varying over these axes."""
    missing = mesh_axes - jax.typeof(array).manual_axis_type.varying
    cast: jax.Array = jax.lax.pcast(array, tuple(sorted(missing)), to="varying")
    return cast


def largest(values: jax.Array, mesh_axes: tuple[str, ...]) -> jax.Array:
    """`pmax`, but a NaN always wins, as it does on one device."""
    both = jnp.stack([values, jnp.isnan(values).astype(values.dtype)])
    most, invalid = jax.lax.pmax(both, mesh_axes)
    return jnp.where(invalid, jnp.nan, most)


def permute(arrays: Any, axis_name: Any, pairs: list[tuple[int, int]]) -> Any:
    """`ppermute`, with devices numbered as by `axis_index`. Given several axes, `ppermute` itself
    counts in the mesh's order of them."""
    mesh = jax.sharding.get_abstract_mesh()
    if not isinstance(axis_name, tuple) or not set(axis_name) <= set(mesh.axis_names):
        return jax.lax.ppermute(arrays, axis_name, pairs)
    axes = tuple(axis for axis in mesh.axis_names if axis in axis_name)
    numbers = np.arange(jax.lax.axis_size(axes)).reshape([mesh.shape[axis] for axis in axes])
    number = numbers.transpose([*map(axes.index, axis_name)]).ravel().tolist()
    return jax.lax.ppermute(arrays, axes, [(number[a], number[b]) for a, b in pairs])
