"""The options of docs/numerics.md in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from context_parallel.test_jax import across, jit, make_context
from foveal.jax import attention

pytestmark = pytest.mark.jax


def test_invariant_decoding_and_ulysses_give_the_bits_of_training():
    q, k, v = jax.random.normal(jax.random.key(0), (3, 400, 2, 8))
    options = {"causal": True, "window": (200, 0), "invariant": True}
    whole = attention(q, k, v, **options)
    np.testing.assert_array_equal(
        attention(q[349:350], k[:350], v[:350], **options), whole[349:350]
    )
    spread = across(make_context(400, 2, strategy="a2a"))
    np.testing.assert_array_equal(jit(lambda: spread(q, k, v, **options))(), whole)


def test_invariant_refuses_ring_attention():
    x = jnp.ones((8, 2, 8))
    with pytest.raises(ValueError, match='invariant is given with the strategy "p2p"'):
        across(make_context(8, 2, strategy="p2p"))(x, x, x, invariant=True)
