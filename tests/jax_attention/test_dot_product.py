"""The stand-in for `jax.nn.dot_product_attention`, beside the original."""

import inspect
import re
from functools import partial

import jax
import numpy as np
import pytest
import torch

from foveal.jax import dot_product_attention
from harness.case import Case, dense, make_inputs
from harness.jax_front import arrays_of

pytestmark = pytest.mark.jax


def arrays(*batch):
    case = Case("stand-in", dense(*batch, 9), dense(*batch, 14), dims=(8, 8), dtype=torch.float32)
    found = arrays_of(make_inputs(case, "cpu"))
    return [found[name] for name in ("q", "k", "v", "dout")]


BIAS = np.random.default_rng(0).standard_normal((2, 4, 9, 14), np.float32)
MASK = (BIAS[::-1] > 0) | (np.arange(14) == 0)  # No query is blind.


def test_the_signature_is_that_of_jax():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((2,), {}),
        ((2,), {"is_causal": True, "scale": 0.7}),
        ((2,), {"local_window_size": 2}),
        ((2,), {"local_window_size": (3, 1), "query_seq_lengths": np.int32([4, 0])}),
        ((2,), {"is_causal": True, "key_value_seq_lengths": np.int32([99, 3])}),
        ((), {"query_seq_lengths": np.int32([5]), "key_value_seq_lengths": np.int32([6])}),
        ((2,), {"bias": BIAS, "is_causal": True}),
        ((2,), {"bias": BIAS[0, 0]}),
        ((2,), {"bias": BIAS.astype(np.float16)}),
        ((2,), {"mask": MASK[:, :1, :1]}),
        ((2,), {"bias": BIAS[:1], "mask": MASK[:, :1]}),
        ((), {"bias": BIAS[0], "mask": MASK[0, 0]}),
    ],
    ids=lambda value: "-".join(map(str, value)),
)
def test_results_and_gradients_are_those_of_jax(batch, options):
    def results(function, q, k, v, dout):
        fixed = {name: x for name, x in options.items() if name != "bias"}
        out, backward = jax.vjp(partial(function, **fixed), q, k, v, options.get("bias"))
        return jax.tree.leaves((out, backward(dout)))

    ours, theirs = (
        jax.jit(partial(results, function))(*arrays(*batch))
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    for found, expected in zip(ours, theirs, strict=True):
        rounding = np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, rtol=rounding, atol=1e-5, strict=True)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_residual_is_that_of_jax_and_has_no_gradient(batch):
    q, k, v, _ = arrays(*batch)

    def residual(function, q):
        return function(q, k, v, is_causal=True, return_residual=True)[1]

    expected = jax.jit(partial(residual, jax.nn.dot_product_attention))(q)
    found, backward = jax.vjp(partial(residual, dot_product_attention), q)
    np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
    assert not backward(found)[0].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": np.zeros((14, 9))}, "bias has shape [14, 9]; expected one that broadcasts"),
        ({"mask": np.ones((9, 14), np.int32)}, "mask has dtype int32; expected bool"),
        ({"implementation": "cudnn"}, "implementation is 'cudnn'; expected None"),
        ({"local_window_size": (3, -1)}, "local_window_size is (3, -1); expected each side"),
        ({"local_window_size": 1.5}, "local_window_size is 1.5 (float); expected (left, right)"),
        ({"is_causal": 1}, "is_causal is 1 (int); expected True or False"),
        ({"return_residual": 1}, "return_residual is 1 (int); expected True or False"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        dot_product_attention(*arrays(2)[:3], **options)


LOWEST = np.finfo(np.float32).min
PADS = np.arange(14) < np.reshape([5, 0], (2, 1, 1, 1))
FUTURE = np.arange(14) > np.arange(9)[:, None]


@pytest.mark.parametrize(
    ("bias", "options"),
    [
        ((PADS | FUTURE) * LOWEST, {}),
        (BIAS - 1e9 * (PADS | FUTURE), {}),
        (-1e9 * PADS + FUTURE * LOWEST, {}),
        # JAX's own masks add -2.4e38, so it would prefer a hidden key to one at LOWEST.
        (PADS * -1e38, {"mask": ~FUTURE}),
        (PADS * -1e38, {"is_causal": True}),
        (BIAS - 1e12 * PADS, {"is_causal": True}),
        (PADS * -1e9 * (1 + np.arange(14) % 2), {"local_window_size": (2, 1)}),
        (PADS[0] * -1e30, {"key_value_seq_lengths": np.int32([4, 14])}),
        (PADS[:, :, :, :1] * -1e9, {}),
    ],
)
def test_rows_that_a_huge_finite_bias_hides_whole(bias, options):
    q, k, v, dout = arrays(2)

    def results(function):
        def run(q, k, v, bias):
            return function(q, k, v, bias, **options, return_residual=True)

        out, backward, lse = jax.vjp(run, q, k, v, np.float32(bias), has_aux=True)
        return out, lse, *backward(dout)

    ours, theirs = (
        jax.jit(partial(results, function))()
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    names = "out", "lse", "dq", "dk", "dv", "dbias"
    for name, found, expected in zip(names, ours, theirs, strict=True):
        if name == "dk":  # JAX adds terms for the hidden rows, whose output ignores the keys.
            live = dout * (abs(theirs[1]) < 1e6)[..., None]
            original = partial(jax.nn.dot_product_attention, q, value=v, bias=np.float32(bias))
            (expected,) = jax.vjp(partial(original, **options), k)[1](live)
        # Where queries share a row of the bias, lse is near -2^14, and fp32 resolves it to 2^-9.
        shared = options.keys() - {"mask"} and bias.shape[-2] == 1 and name.startswith("d")
        tolerance = {"rtol": 1e-6, "atol": 1e-2 if shared else 1e-5}
        np.testing.assert_allclose(found, expected, **tolerance, err_msg=name)


def test_a_bias_for_each_key_takes_no_quadratic_memory():
    q, bias = np.zeros((1, 4096, 1, 8), np.float32), np.zeros((1, 1, 1, 4096), np.float32)
    step = jax.grad(lambda q, bias: dot_product_attention(q, q, q, bias, is_causal=True).sum())
    compiled = jax.jit(step).lower(*jax.device_put((q, bias), jax.devices("cpu")[0])).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096**2 / 2


def test_a_mask_stays_boolean_and_a_query_that_sees_nothing_gives_zeros():
    q, k, v, _ = arrays(2)
    mask = MASK & (np.arange(9) > 0)[:, None]
    attend = jax.jit(partial(dot_product_attention, return_residual=True))
    assert "9x14xf32" not in attend.lower(q, k, v, mask=mask).as_text()
    out, lse = attend(q, k, v, mask=mask)
    assert not out[:, 0].any()
    assert (lse[:, 0] == -np.inf).all()
