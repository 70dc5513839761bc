"""`mask` under JAX's transformations, sharding and export, and in the layer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P

from attention.test_mask import BAD_MASKS
from foveal.jax import Spans, attention, masks
from harness.accuracy import assert_accurate
from harness.bias import Bias
from harness.case import Case, dense, make_inputs
from harness.jax_front import arrays_of, differentiate, to_jax, to_torch
from harness.user_mask import Mask, make_mask
from jax_attention.test_compilation import export
from jax_attention.test_sharding import SPLITS, make_mesh, moves, place, specs_of

pytestmark = [pytest.mark.jax, pytest.mark.mask]

CASE = Case("masked", dense(2, 24), dims=(8, 8), dtype=torch.float32, mask=Mask("both"))
assert_close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


@jax.grad
def gradient(q, mask):
    return jnp.sin(attention(q, q, q, mask=mask)).sum()


@pytest.mark.parametrize(
    ("mode", "split", "axes"),
    [
        ("explicit", "batch-and-heads", None),
        ("auto", "pack", None),
        ("auto", "batch-and-heads", "bh1k"),
        ("explicit", "one-key-head", "hqk"),
    ],
)
def test_a_mask_is_sharded_like_the_queries(mode, split, axes):
    """The bias is broadcast along other axes than the mask."""
    case, batch, heads, kv_heads = SPLITS[split]
    case = case.but(mask=Mask("random" if axes else "both", axes), bias=Bias("hq1"))
    mesh, specs = make_mesh(mode), specs_of(case, batch, heads, kv_heads)
    specs["mask"] = P(*map({"b": batch, "h": heads}.get, axes)) if axes else P(batch)
    inputs = make_inputs(case, "cpu")
    with jax.set_mesh(mesh):
        arrays = place(arrays_of(inputs), mesh, specs)
        compiled = jax.jit(partial(differentiate, case)).lower(arrays).compile()
        assert_accurate(case, inputs, to_torch(compiled(arrays)))
    assert moves(compiled) == []


@pytest.mark.parametrize(
    ("rows", "axes", "mask_axis"),
    [
        ((2, 24), None, 0),
        ((24,), None, None),
        ((2, 24), "b1qk", 0),
        ((2, 24), "qk", 0),
    ],
)
def test_vmap_over_masks(rows, axes, mask_axis):
    case = CASE.but(queries=dense(*rows), mask=Mask("random" if axes else "both", axes))
    cases = [case.but(name=str(n)) for n in range(3)]
    qs = to_jax([make_inputs(each, "cpu").q for each in cases])
    own = to_jax([make_mask(each if mask_axis == 0 else case, "cpu") for each in cases])
    mask = jax.tree.map(lambda *x: jnp.stack(x), *own) if mask_axis == 0 else own[0]
    found = jax.jit(jax.vmap(gradient, (0, mask_axis)))(jnp.stack(qs), mask)
    assert_close(found, list(map(jax.jit(gradient), qs, own)))


def test_spans_can_be_the_input_of_an_exported_program():
    inputs = make_inputs(CASE, "cpu")
    q, mask = to_jax((inputs.q, inputs.mask))
    other = Spans(*(x[:, ::-1] for x in mask))
    assert_close(export(gradient, q, mask).call(q, other), jax.jit(gradient)(q, other))


@pytest.mark.parametrize("axes", [None, "b1qk"])
def test_a_mask_lowers_for_a_gpu(axes):
    inputs = make_inputs(CASE.but(mask=Mask("both", axes), dtype=torch.bfloat16), "cpu")
    traced = jax.jit(gradient).trace(*to_jax((inputs.q, inputs.mask)))
    assert "foveal_backward" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_numpy_spans_past_32_bits_do_not_wrap_around():
    q = to_jax(make_inputs(CASE, "cpu").q)
    everything = np.broadcast_to(np.array([5 - 2**32, 2**32 + 5]), (2, 24, 2))
    assert_close(attention(q, q, q, mask=Spans(key=everything)), attention(q, q, q))


def test_a_bad_mask_is_named():
    q, k = jnp.zeros((2, 6, 4, 8)), jnp.zeros((2, 5, 2, 8))
    for mask, message in BAD_MASKS:
        with pytest.raises((TypeError, ValueError)) as error:
            attention(q, k, k, mask=to_jax(mask))
        assert message in str(error.value)


def test_the_layer_takes_a_mask():
    """Two replies to one prompt get what each would get alone."""
    nnx = pytest.importorskip("flax.nnx")
    from foveal.jax.nnx import SelfAttention

    with jax.default_device(jax.devices("cpu")[0]):
        layer = SelfAttention(16, 4, kv_heads=2, use_sink=True, rngs=nnx.Rngs(0))
        call = jax.jit(partial(layer, causal=True))
        x = np.random.default_rng(0).normal(size=(11, 16)).astype(np.float32)
        mask, positions = jax.jit(lambda: masks.tree([5, 3, 3], [-1, 0, 0], 11))()
        out = np.array(call(x, positions, mask=mask))
        for rows in ([*range(8)], [*range(5), *range(8, 11)]):
            assert_close(out[rows], call(x[rows]))
