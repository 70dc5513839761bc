"""The stand-ins for `transformer_engine.jax`, against the formulas in its documentation.

Transformer Engine itself needs a GPU even to be imported.
"""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

linen = pytest.importorskip("flax.linen")
from foveal.compat import transformer_engine_jax as te  # noqa: E402
from foveal.compat.transformer_engine_jax import (  # noqa: E402
    DotProductAttention,
    SequenceDescriptor,
)

pytestmark = pytest.mark.jax

HEADS, DIM, TOKENS = 2, 8, 8
IDS = np.array([[1, 1, 1, 0, 2, 2, 2, 0], [1, 1, 2, 2, 2, 2, 2, 2]])
SAME = (IDS[:, :, None] == IDS[:, None]) & (IDS[:, None] > 0)
PACKS = SequenceDescriptor.from_segment_ids_and_pos(IDS, IDS)
OFFSETS = SequenceDescriptor.from_seqlens_and_offsets(
    np.array([[3, 3, -1], [2, 6, -1]]), np.array([[0, 4, -1, -1], [0, 2, -1, -1]])
)
ROW, COLUMN = np.indices((TOKENS, TOKENS))
QUERIES, KEYS = np.array([3, 8]), np.array([6, 8])
LENGTHS = SequenceDescriptor.from_seqlens((QUERIES, KEYS))
REAL = (QUERIES[:, None, None] > ROW) & (KEYS[:, None, None] > COLUMN)
CAUSAL, AT_THE_END = COLUMN <= ROW, ROW + (KEYS - QUERIES)[:, None, None] >= COLUMN
PACKED = {"attn_mask_type": "padding_causal", "qkv_layout": "thd_thd_thd"}
ZIGZAG, STRIPED = te.ReorderStrategy.DualChunkSwap, te.ReorderStrategy.Striped
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def inputs():
    random = np.random.default_rng(0)
    shapes = [(2, TOKENS, HEADS, DIM)] * 3 + [(1, HEADS, TOKENS, TOKENS), (1, HEADS, 1, 1)]
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def dense(visible, settings, q, k, v, bias, offset):
    scale, bias_type = settings.get("scale_factor", DIM**-0.5), settings.get("attn_bias_type")
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale
    scores += bias * {None: 0, "pre_scale_bias": scale, "post_scale_bias": 1}[bias_type]
    weights = jnp.exp(scores) * np.broadcast_to(visible, (2, TOKENS, TOKENS))[:, None]
    extra = {None: 0, "off_by_one": 1, "learnable": jnp.exp(offset)}[settings.get("softmax_type")]
    total = weights.sum(-1, keepdims=True) + extra
    return jnp.einsum("bhqk,bkhd->bqhd", weights / jnp.where(total == 0, 1, total), v)


def module(settings, sequences, q, k, v, bias, offset):
    layout = settings.get("qkv_layout", "")
    qkv = q, k, v
    if "3" in layout:
        qkv = jnp.stack(qkv, 2), None, None
    elif "2" in layout:
        qkv = q, jnp.stack([k, v], 2), None
    turn = (lambda x: x.swapaxes(0, 1)) if settings.get("transpose_batch_sequence") else jnp.asarray
    variables = {"params": {"_FusedDotProductAttention_0": {"softmax_offset": offset}}}
    bias = bias if "attn_bias_type" in settings else None
    layer = DotProductAttention(DIM, HEADS, **settings)
    return turn(layer.apply(variables, *jax.tree.map(turn, qkv), sequences, bias))


def assert_same(actual, expected):
    def results(function):
        def loss(*arrays):
            return jnp.sin(out := function(*arrays)).sum(), out

        return jit(jax.grad(loss, range(5), has_aux=True))(*inputs())

    compare = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    jax.tree.map(compare, results(actual), results(expected))


@pytest.mark.parametrize(
    ("settings", "sequences", "visible"),
    [
        (
            {"softmax_type": "learnable", "window_size": (2, 0), "transpose_batch_sequence": True},
            None,
            CAUSAL & (COLUMN >= ROW - 2),
        ),
        (
            {
                "attn_mask_type": "no_mask",
                "attn_bias_type": "pre_scale_bias",
                "qkv_layout": "bs3hd",
            },
            None,
            True,
        ),
        (
            {"attn_mask_type": "causal_padding", "attn_bias_type": "post_scale_bias"},
            LENGTHS,
            REAL & CAUSAL,
        ),
        ({"attn_mask_type": "padding_causal_bottom_right"}, LENGTHS, REAL & AT_THE_END),
        ({"attn_mask_type": "padding", "qkv_layout": "bshd_bs2hd"}, ~REAL[:, None], REAL),
        (PACKED | {"softmax_type": "off_by_one", "scale_factor": 0.2}, PACKS, SAME & CAUSAL),
        ({"attn_mask_type": "padding", "qkv_layout": "t3hd"}, OFFSETS, SAME),
    ],
)
def test_results_and_gradients(settings, sequences, visible):
    assert_same(partial(module, settings, sequences), partial(dense, visible, settings))


def test_max_logits():
    q, k, v = (x.swapaxes(0, 1) for x in inputs()[:3])
    layer = DotProductAttention(DIM, HEADS, transpose_batch_sequence=True)
    out, largest = layer.clone(return_max_logit=True).apply({}, q, k, v)
    np.testing.assert_array_equal(out, layer.apply({}, q, k, v))
    scores = np.where(CAUSAL, np.einsum("qbhd,kbhd->bhqk", q, k) * DIM**-0.5, -np.inf)
    np.testing.assert_allclose(largest, scores.max((0, 2, 3)), rtol=1e-5)


@pytest.mark.parametrize(
    ("strategy", "ranks", "stripe_size", "order"),
    [
        (ZIGZAG, 1, None, [0, 1, 2]),
        (ZIGZAG, 3, None, [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]),
        (STRIPED, 3, None, [0, 3, 1, 4, 2, 5]),
        (STRIPED, 2, 3, [0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11]),
    ],
)
def test_reordering(strategy, ranks, stripe_size, order):
    x, arguments = np.arange(len(order))[None], (strategy, ranks, 1, stripe_size)
    reordered = te.reorder_causal_load_balancing(x, *arguments)
    assert reordered.tolist() == [order]
    assert (te.inverse_reorder_causal_load_balancing(reordered, *arguments) == x).all()


@pytest.mark.parametrize(
    ("strategy", "ranks", "stripe_size", "message"),
    [
        (ZIGZAG, 4, None, "12 tokens; expected a multiple of 8"),
        (STRIPED, 2, 4, "12 tokens; expected a multiple of 8"),
        (ZIGZAG, 2, 1, "stripe_size is 1"),
        (STRIPED, 2, 0, "stripe_size is 0"),
        (STRIPED, 0, None, "cp_size is 0"),
        ("tree", 2, None, "strategy is 'tree'"),
    ],
)
def test_an_impossible_order_is_refused(strategy, ranks, stripe_size, message):
    with pytest.raises(ValueError, match=message):
        te.reorder_causal_load_balancing(np.arange(12), strategy, ranks, 0, stripe_size)


@pytest.mark.parametrize(
    ("settings", "strategy"),
    [
        ({"softmax_type": "learnable"}, ZIGZAG),
        (PACKED | {"context_parallel_strategy": "RING"}, STRIPED),
    ],
)
def test_context_parallelism_takes_load_balanced_tokens(settings, strategy):
    is_thd = "qkv_layout" in settings
    reorder = partial(te.reorder_causal_load_balancing, strategy=strategy, cp_size=2, seq_dim=1)
    sequences = SequenceDescriptor.from_segment_ids_and_pos(reorder(IDS)) if is_thd else None
    across = {"context_parallel_axis": "cp", "context_parallel_causal_load_balanced": True}

    def reordered(q, k, v, *others):
        out = module(settings | across, sequences, *map(reorder, (q, k, v)), *others)
        return te.inverse_reorder_causal_load_balancing(out, strategy, 2, 1)

    mesh = jax.make_mesh((2, 2), ("dp", "cp"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        assert_same(reordered, partial(dense, CAUSAL & (SAME | (not is_thd)), settings))


def test_the_softmax_offset_is_stored_as_transformer_engine_stores_it():
    layer = DotProductAttention(DIM, HEADS, softmax_type="learnable")
    variables = jax.eval_shape(layer.init, jax.random.key(0), *inputs()[:3])
    offset = variables["params"]["_FusedDotProductAttention_0"]["softmax_offset"]
    assert (offset.value.shape, offset.names) == ((1, HEADS, 1, 1), (None, "nvte_head", None, None))


def fused(qkv, seed=None, **changes):
    arguments = {
        "attn_bias_type": te.AttnBiasType.NO_BIAS,
        "attn_mask_type": te.AttnMaskType.CAUSAL_MASK,
        "qkv_layout": te.QKVLayout.BSHD_BSHD_BSHD,
        "softmax_type": te.AttnSoftmaxType.VANILLA_SOFTMAX,
        "scaling_factor": 1.0,
        "dropout_probability": 0.0,
        "is_training": True,
    }
    return te.fused_attn(qkv, None, None, seed, **arguments | changes)


def test_dropout_follows_the_seed_and_only_in_training():
    qkv = inputs()[:3]
    drop = partial(fused, qkv, dropout_probability=0.5)
    typed, raw = jax.random.split(jax.random.key(0), 4), jax.random.split(jax.random.PRNGKey(0), 4)
    np.testing.assert_array_equal(drop(typed), drop(raw))
    assert not np.allclose(drop(typed), drop(typed[1:]))
    np.testing.assert_array_equal(drop(typed, is_training=False), fused(qkv))


@pytest.mark.parametrize(("saved", "launches"), [("context", 1), ("foveal_out", 2), ("other", 2)])
def test_a_policy_that_saves_the_context_runs_one_forward_pass(saved, launches):
    policy = jax.checkpoint_policies.save_only_these_names(saved)
    step = jax.value_and_grad(jax.checkpoint(lambda qkv: fused(qkv).sum(), policy=policy))
    assert jit(step).lower(inputs()[:3]).as_text().count("custom_call @foveal_forward") == launches


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"score_mod": print}, "score_mod"),
        ({"qkv_layout": te.QKVLayout.BS3HD}, r"expects \[B, S, 3, H, D\]"),
        ({"qkv_layout": te.QKVLayout.THD_THD_THD}, "expected a padding type"),
        ({"attn_mask_type": te.AttnMaskType.PADDING_MASK}, "sequence_descriptor is None"),
        ({"attn_mask_type": "arbitrary"}, "attn_mask_type is 'arbitrary'"),
        ({"attn_bias_type": te.AttnBiasType.PRE_SCALE_BIAS}, "expected bias to be an array"),
        ({"softmax_offset": np.zeros((1, HEADS, 1, 1))}, "softmax_type 'vanilla' expects None"),
    ],
)
def test_what_cannot_be_honoured_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        fused(inputs()[:3], **changes)


def test_a_pair_of_the_same_ids_stays_one_array_under_jit():
    layer = DotProductAttention(
        DIM, HEADS, qkv_layout="thd_thd_thd", attn_mask_type="padding_causal"
    )
    arguments = {}, *inputs()[:3], SequenceDescriptor.from_segment_ids_and_pos((IDS, IDS))
    expected = jit(layer.apply)(*arguments)
    with jax.set_mesh(jax.make_mesh((2,), ("cp",), (AxisType.Auto,), devices=jax.devices("cpu"))):
        actual = jax.jit(layer.clone(context_parallel_axis="cp").apply)(*arguments)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_dtype_other_than_the_inputs_is_refused():
    with pytest.raises(ValueError, match="dtype is bfloat16; expected None, or the query's"):
        DotProductAttention(DIM, HEADS, dtype=jnp.bfloat16).apply({}, *inputs()[:3])


def test_it_imports_no_pytorch():
    code = f"import sys, {te.__name__}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_packs_with_learnable_sinks_on_a_gpu():
    settings = PACKED | {"softmax_type": "learnable"}
    *qkv, bias, offset = inputs()
    qkv = [x.astype(jnp.bfloat16) for x in qkv]

    def results(function, qkv):
        def loss(qkv, offset):
            out = function(*qkv, bias, offset).astype(jnp.float32)
            return out.sum(), out

        found = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(qkv, offset)
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(found)]

    wide = [x.astype(np.float32) for x in qkv]
    expected = results(partial(dense, SAME & CAUSAL, settings), wide)
    with jax.default_device(jax.devices()[0]):
        actual = results(partial(module, settings, PACKS), qkv)
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=0.03 * abs(wanted).max())
