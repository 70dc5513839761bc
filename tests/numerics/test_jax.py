"""The options of docs/numerics.md in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from context_parallel.test_jax import across, jit, make_context
from foveal.jax import attention
from harness.case import dense, make_inputs
from harness.jax_front import arrays_of, check, differentiate, to_torch
from numerics import test_mx
from numerics.test_precise import SINKS, assert_precise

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


@pytest.mark.parametrize(
    ("strategy", "device"),
    [(None, "cpu"), ("a2a+p2p", "cpu"), pytest.param(None, "cuda", marks=pytest.mark.gpu)],
)
def test_precise_gradients(strategy, device):
    case = SINKS.but(queries=dense(2, 152), dims=(20, 20))
    inputs = make_inputs(case, device)
    function = across(make_context(152, (2, 2), strategy=strategy)) if strategy else attention
    arrays = arrays_of(inputs, device)
    if strategy:
        arrays = jax.device_get(arrays)
    results = jit(lambda arrays: differentiate(case, arrays, function))(arrays)
    assert_precise(case, inputs, to_torch(results, device))


def test_mx_against_the_reference(device):
    check(test_mx.CASES[1], device)


def test_mx_input_cannot_be_differentiated():
    codes, scales = jnp.ones((5, 3, 40), jnp.float8_e4m3fn), jnp.ones((5, 3, 2), jnp.float8_e8m0fnu)
    with pytest.raises(ValueError, match="k has dtype float8_e4m3fn and is differentiated"):
        jax.vjp(lambda k: attention(codes, k, codes, fp8=(scales,) * 3), codes)
