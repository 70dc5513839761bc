"""The token orders that balance causal attention over the ranks of context parallelism."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from foveal.compat.transformer_engine_jax._kinds import ReorderStrategy, read_kind


def reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Orders the tokens so that an even split gives each of `cp_size` ranks its own."""
    order = _order(tensor.shape[seq_dim], strategy, cp_size, stripe_size)
    return jnp.take(tensor, order, seq_dim, unique_indices=True)


def inverse_reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Undoes `reorder_causal_load_balancing`."""
    order = _order(tensor.shape[seq_dim], strategy, cp_size, stripe_size)
    return jnp.take(tensor, order.argsort(), seq_dim, unique_indices=True)


def _order(
    tokens: int, strategy: ReorderStrategy, ranks: int, stripe_size: int | None
) -> np.ndarray[Any, Any]:
    is_striped = read_kind("strategy", strategy, ReorderStrategy) is ReorderStrategy.Striped
    if stripe_size is not None and not (is_striped and stripe_size > 0):
        expected = "1 or more" if is_striped else "None with DualChunkSwap"
        raise ValueError(f"stripe_size is {stripe_size}; expected {expected}")
    if ranks < 1:
        raise ValueError(f"cp_size is {ranks}; expected 1 or more")
    rows = np.arange(tokens)
    if ranks == 1:
        return rows
    multiple = ranks * ((stripe_size or 1) if is_striped else 2)
    if tokens % multiple:
        raise ValueError(f"tensor has {tokens} tokens; expected a multiple of {multiple}")
    if is_striped:
        owners = rows // (stripe_size or 1) % ranks
    else:
        owners = np.minimum(rows, rows[::-1]) * multiple // tokens
    return owners.argsort(kind="stable")
