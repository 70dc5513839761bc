"""Gemma 4, whose global layers have heads of 512."""

import pytest
import torch
import transformers

from hugging_face.models import (
    GROUPED,
    SHARED,
    Watch,
    assert_same_training,
    padding,
    tokens,
)

IMAGE = 49
TEXT = SHARED | GROUPED | {"sliding_window": 3, "num_hidden_layers": 4, "global_head_dim": 512}
TEXT |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
TEXT |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8}
VISION = (
    SHARED | GROUPED | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 4}
)
VARIANTS = {
    "plain": {},
    "shared keys": {"num_kv_shared_layers": 2},
    "values from keys": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}


def both(kind, make_config):
    for implementation in ("foveal", "eager"):
        torch.manual_seed(0)
        model = kind._from_config(make_config(), attn_implementation=implementation)
        for name, parameter in model.named_parameters():
            if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores.
                torch.nn.init.constant_(parameter, len(parameter) ** -0.5)
        yield model


def assert_same(ours, eager, batch):
    real = padding("right").bool()
    with Watch() as watch:
        logits = ours(**batch, attention_mask=real).logits[real]
    assert (13, 512) in watch.shapes
    assert (13, 13) not in watch.shapes
    assert_same_training(ours, logits, eager, eager(**batch, attention_mask=real).logits[real])


@pytest.mark.parametrize("variant", VARIANTS)
def test_text(variant):
    settings = TEXT | VARIANTS[variant]
    models = both(transformers.Gemma4ForCausalLM, lambda: transformers.Gemma4TextConfig(**settings))
    assert_same(*models, {"input_ids": tokens()})


@pytest.mark.parametrize("variant", VARIANTS)
def test_images(variant):
    def config():
        text = TEXT | VARIANTS[variant] | {"use_bidirectional_attention": "vision"}
        return transformers.Gemma4Config(
            text_config=text, vision_config=VISION, image_token_id=IMAGE, initializer_range=0.2
        )

    images = torch.zeros(2, 13, dtype=torch.int64)
    images[0, 1:5] = images[0, 8:12] = images[1, 2:6] = 1
    batch = {
        "input_ids": (tokens() % IMAGE).masked_fill(images.bool(), IMAGE),
        "mm_token_type_ids": images,
        "pixel_values": torch.rand(3, 16, 12, generator=torch.Generator().manual_seed(3)),
        "image_position_ids": torch.cartesian_prod(*[torch.arange(4)] * 2).expand(3, 16, 2),
    }
    assert_same(*both(transformers.Gemma4ForConditionalGeneration, config), batch)
