"""MX input. Its scales have a row for each token, so they are applied before any sharding."""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from foveal._arguments import BLOCK_COLUMNS, check_block_scale
from foveal.jax._operator.gradient import differentiated_e4m3


def decoded(name: str, codes: Array, scales: Any) -> Array:
    """Value times scale, which is exact in bfloat16."""
    scales = jax.lax.stop_gradient(jnp.asarray(scales))
    check_block_scale(name, scales, codes)
    factors = jnp.repeat(scales.astype(jnp.bfloat16), BLOCK_COLUMNS, -1)
    return _widened(name[0], codes) * factors[..., : codes.shape[-1]]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _widened(_: str, codes: Array) -> Array:
    return codes.astype(jnp.bfloat16)


@_widened.defjvp
def _refuse(name: str, *_: object) -> NoReturn:
    raise differentiated_e4m3(name)
