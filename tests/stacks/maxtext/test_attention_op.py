"""MaxText's `AttentionOp` alone, for the masks that the trained models lack, and the refusals."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen import logical_axis_rules
from maxtext.common.common_types import AttentionType, ReorderStrategy
from maxtext.configs.maxtext_engine_types import CompileConfig
from maxtext.configs.types import RLConfig
from maxtext.layers.attention_op import AttentionOp
from maxtext.utils import max_utils, maxtext_utils
from tiny_maxtext import configure

CONTEXT = {"ici_context_parallelism": 2}
IDS = np.tile(np.repeat([1, 2, 0], [11, 16, 5]), (4, 1))
POSITIONS = np.tile(np.concatenate([np.arange(11), np.arange(16), np.arange(5)]), (4, 1))
IMAGES = np.tile(np.repeat([False, True, False, True, False], [2, 7, 5, 4, 14]), (4, 1))
ROWS = np.tile(np.arange(32), (4, 1))
# Padding on the left, in a text and on the right; none; all; and MaxText's fill with a pad id of 7.
HOLES = np.stack(
    [
        np.repeat([0, 1, 0, 1, 0, 1, 0], [2, 8, 1, 8, 3, 6, 4]),
        np.ones(32, int),
        np.zeros(32, int),
        np.repeat([1, 0, 1, 7], [12, 1, 12, 7]),
    ]
)
UNPACKED = {"packing": False}


def attend(kernel, keys, layer, mode="train", kv_heads=2, ids=IDS, **call):
    """The output and all gradients, padding included."""
    config = configure("llama", attention=kernel, **keys)
    mesh = maxtext_utils.get_mesh_from_config(config)
    layer = layer | {"attention_type": AttentionType(layer.get("attention_type", "global"))}
    op = AttentionOp(config, mesh, kernel, 32, 4, kv_heads, **layer)
    random = np.random.default_rng(0)
    shapes = [(4, 32, 4, 8), (4, 32, kv_heads, 8), (4, 32, kv_heads, 8), (4,)]
    arrays = [random.standard_normal(shape, np.float32) / 2 for shape in shapes]
    rows = {"inputs_segmentation": ids, "inputs_position": POSITIONS if ids is IDS else ROWS}
    if (devices := max_utils.reordered_cp_size(config, mesh)) > 1:
        rows = max_utils.reorder_causal_load_balanced(
            rows, devices, ReorderStrategy.DUAL_CHUNK_SWAP
        )
    ids, positions = rows["inputs_segmentation"], rows["inputs_position"]

    def loss(q, k, v, sinks):
        out, _, total = op.apply_attention(q, k, v, ids, positions, None, mode, sinks=sinks, **call)
        out = out if total is None else out / total
        return jnp.sin(out).sum(), out

    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        return jax.device_get(jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))(*arrays))


CHUNK = {"attention_type": "chunk", "chunk_attn_window_size": 6}
WINDOW = {"attention_type": "local_sliding", "sliding_window_size": 3}


@pytest.mark.parametrize(
    ("keys", "layer", "call"),
    [
        ({}, CHUNK, {}),
        (CONTEXT, CHUNK, {}),
        ({}, {"attention_type": "full", "attn_logits_soft_cap": 0.5}, {}),
        ({"ici_tensor_parallelism": 2}, WINDOW, {"kv_heads": 1}),
        (
            CONTEXT | {"context_parallel_load_balance": False},
            WINDOW,
            {"bidirectional_mask": IMAGES},
        ),
        ({}, CHUNK, {"bidirectional_mask": IMAGES}),
        (UNPACKED, {}, {"ids": HOLES}),
        (UNPACKED, {"attention_type": "full"}, {"ids": HOLES}),
        (UNPACKED | CONTEXT, CHUNK, {"ids": HOLES}),
        (UNPACKED, WINDOW, {"ids": HOLES, "bidirectional_mask": IMAGES}),
        ({"eod_mask_loss": True, "reset_attention_mask": False}, WINDOW, {"ids": HOLES}),
        ({"config_class": RLConfig}, {}, {"ids": HOLES}),
    ],
    ids=[
        *("chunks", "reordered-chunks", "softcap", "one-key-head", "images-across-devices"),
        *("images-across-chunks", "holes", "holes-in-an-encoder", "holes-in-reordered-chunks"),
        *("holes-and-images", "holes-at-document-ends", "holes-in-rl"),
    ],
)
def test_masks_are_those_of_dot_product(keys, layer, call):
    actual, expected = (attend(kernel, keys, layer, **call) for kernel in ("foveal", "dot_product"))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), actual, expected)


def test_the_clip_gets_the_logits_from_before_the_softcap():
    config = configure("llama", attention="foveal")
    mesh = maxtext_utils.get_mesh_from_config(config)
    op = AttentionOp(config, mesh, "foveal", 32, 4, 4, attn_logits_soft_cap=0.5)
    x = jnp.ones((4, 32, 4, 8))
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        op.apply_attention(x, x, x, IDS, POSITIONS, None, "train", record_max_logits=True)
    np.testing.assert_allclose(np.max(op.max_logits[...]), 8, rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "call", "message"),
    [
        ({}, {"mode": "autoregressive"}, "does not support model_mode=autoregressive"),
        ({}, {"indexer_mask": np.zeros((4, 32, 32))}, "does not support indexer_mask"),
        (CONTEXT, {"bidirectional_mask": IMAGES}, "image spans with context_parallel_load_balance"),
    ],
)
def test_a_call_is_refused_by_name(keys, call, message):
    with pytest.raises(ValueError, match=message):
        attend("foveal", keys, {}, **call)


OVERLAP = {"foveal_overlap": "full", "ici_tensor_sequence_parallelism": 2}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"context_parallel_strategy": "tree"}, "context_parallel_strategy is 'tree'"),
        ({"ici_context_usp_ulysses_parallelism": 2}, "expected context_parallel_strategy=usp"),
        ({"ulysses_qkv": "device"}, "does not support saving ulysses_qkv"),
        ({"compile_topology": "v5e-16"}, "compile_topology=v5e-16, which is no GPU"),
        ({"config_class": RLConfig, "ulysses_qkv": "device"}, "saving ulysses_qkv"),
        ({"config_class": CompileConfig, "foveal_overlap": "mlp"}, "parallelism above 1"),
        ({"foveal_overlap": "all"}, "'disabled', 'mlp' or 'full'"),
        ({"foveal_overlap": "mlp"}, "needs ici_tensor_sequence_parallelism above 1"),
        (OVERLAP | {"shard_mode": "explicit"}, "does not support shard_mode=explicit"),
        (OVERLAP | {"quantization": "fp8_gpu"}, "does not support quantization=fp8_gpu"),
        ({"attention": "dot_product", "context_parallel_strategy": "ulysses"}, "only .* on TPU"),
    ],
)
def test_a_configuration_is_refused_by_name(keys, message):
    with pytest.raises(ValueError, match=message):
        configure("llama", **{"attention": "foveal"} | keys)


@pytest.mark.parametrize(
    ("strategy", "order"),
    [
        (ReorderStrategy.DUAL_CHUNK_SWAP, [0, 1, 6, 7, 2, 3, 4, 5]),
        (ReorderStrategy.STRIPED, [0, 2, 4, 6, 1, 3, 5, 7]),
    ],
)
def test_a_gpus_batch_is_reordered_without_transformer_engine(strategy, order):
    batch = dict.fromkeys(["inputs", "images"], np.arange(8)[None])
    batch = max_utils.reorder_causal_load_balanced(batch, 2, strategy, "gpu")
    assert batch["inputs"][0].tolist() == order
    assert batch["images"][0].tolist() == [*range(8)]
