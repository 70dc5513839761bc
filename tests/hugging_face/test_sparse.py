"""Models whose indexers choose their keys."""

from unittest import mock

import pytest
import torch

from foveal.compat.transformers import _attention
from hugging_face.models import (
    GROUPED,
    OFFSETS,
    assert_near,
    build,
    padding,
    positions,
    tokens,
)

INDEXER = {"index_n_heads": 8, "index_head_dim": 16, "index_topk": 4}
LATENT = INDEXER | {"q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT | {"indexer_types": ["full", "shared"]},
    "minimax_m3_vl_text": GROUPED
    | {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 2, "index_topk_blocks": 3}
    | {"layer_types": ["indexed_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
    | {"rotary_dim": 8, "dense_intermediate_size": 32},
    "qwen4_text": GROUPED
    | {"indexer_n_heads": 8, "indexer_head_dim": 16, "indexer_budget": 4}
    | {"indexer_compress_ratio": 2, "layer_types": ["indexed_attention"] * 2, "hc_lowrank": 8},
    "deepseek_v4": INDEXER
    | {"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 16, "sliding_window": 3}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}}
    | {"index_topk": 2, "o_groups": 2, "o_lora_rank": 8, "moe_intermediate_size": 8}
    | {"n_routed_experts": 2, "num_experts_per_tok": 2, "mlp_layer_types": ["moe"] * 2},
}


def both(family):
    return (
        build(family, implementation, **MODELS[family]) for implementation in ("foveal", "eager")
    )


def results(model, real, **batch):
    """The indexers get no gradient."""
    logits = model(**batch).logits[real]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    (logits * weights).sum().backward()
    named = model.named_parameters()
    return {"logits": logits}, {name: x.grad for name, x in named if x.grad is not None}


def assert_same(family, real, **batch):
    with mock.patch.object(_attention, "attention", wraps=_attention.attention) as attention:
        ours, eager = (results(model, real, **batch) for model in both(family))
    for actual, expected in zip(ours, eager, strict=True):
        assert_near(actual, expected)
    # DeepSeek-V4 turns its choice into a mask, and passes only that.
    assert (attention.call_args_list[0].kwargs["select"] is None) == (family == "deepseek_v4")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", MODELS)
def test_training_equals_eager_attention(family, side):
    real = padding(side).bool()
    assert_same(family, real, input_ids=tokens(), attention_mask=padding(side))


def test_a_pack_with_offsets():
    batch = {"input_ids": tokens().view(1, -1), "position_ids": positions().view(1, -1)}
    offsets = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS, "use_cache": False}
    assert_same("deepseek_v32", ..., **batch, **offsets)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["deepseek_v32", "minimax_m3_vl_text"])
def test_generation_equals_eager_attention(family, cache):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": padding("left"), "cache_implementation": cache}
    ours, eager = (model.eval().generate(tokens(), **options).logits for model in both(family))
    assert_near(dict(enumerate(ours)), dict(enumerate(eager)))


@pytest.mark.parametrize("family", ["deepseek_v32", "minimax_m3_vl_text"])
def test_a_packing_that_the_indexer_ignores_gives_a_warning(family):
    with pytest.warns(UserWarning, match="documents of this batch are not kept apart"):
        next(both(family))(tokens(), position_ids=positions())
