"""Images, prefixes and trees become spans, and give eager attention's results."""

import itertools
import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import masking_utils

from harness.calls import counted_calls
from hugging_face.models import (
    GROUPED,
    SHARED,
    Watch,
    assert_near,
    assert_same_training,
    attend,
    build,
    padding,
    positions,
    tokens,
)

IMAGE = 49  # The id of an image's tokens, of which each has four.
VISION = SHARED | {"image_size": 8, "patch_size": 4, "vision_use_head": False}
TEXT = SHARED | GROUPED | {"sliding_window": 3}  # Narrower than an image.
LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}


def flags(*rows):
    return torch.tensor([[int(flag) for flag in row] for row in rows])


def gemma3():
    return transformers.Gemma3Config(
        text_config=TEXT | LAYERS | {"query_pre_attn_scalar": 9},
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        initializer_range=0.2,
    )


def paligemma(text):
    return lambda: transformers.PaliGemmaConfig(
        text_config=SHARED | GROUPED | text,
        vision_config=VISION | {"model_type": "siglip_vision_model"},
        projection_dim=32,
        image_token_index=IMAGE,
    )


# The configuration, where the images are, and the `token_type_ids`.
IMAGES = flags("0111100111100", "0111100000000")
PREFIXES = flags("0111100000000", "0111100000000"), flags("0000000111111", "0000001111111")
MODELS = {
    "gemma3": (gemma3, IMAGES, IMAGES),
    "gemma3 without images": (gemma3, 0 * IMAGES, 0 * IMAGES),
    "paligemma": (paligemma({"model_type": "gemma"}), *PREFIXES),
    "paligemma2": (paligemma(TEXT | {"model_type": "gemma2"}), *PREFIXES),
}


def both(make_config):
    for implementation in ("foveal", "eager"):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(
            make_config(), attn_implementation=implementation
        )
        for name, parameter in model.named_parameters():
            if name.endswith("mm_input_projection_weight"):  # Its zeros would blank the images.
                torch.nn.init.normal_(parameter, std=0.2)
        yield model


def batch_of(images, types):
    batch = {"input_ids": (tokens() % IMAGE).masked_fill(images.bool(), IMAGE)}
    if images.any():
        size = int(images.sum()) // 4, 3, 8, 8
        batch["pixel_values"] = torch.randn(size, generator=torch.Generator().manual_seed(3))
    return batch | {"token_type_ids": types}


@pytest.mark.parametrize(
    "real",
    [None, padding("right"), flags("0111111111111", "1111111011100")],
    ids=["whole", "right", "left and holes"],
)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_with_images_trains_as_eager_attention_does_with_no_square_mask(name, real):
    make_config, images, types = MODELS[name]
    if "pali" in name:  # Its processor gives padding the prefix's type.
        types = types if real is None else types * real
    ours, eager = both(make_config)
    if "without" in name:
        for model in (ours, eager):
            del model.model.vision_tower, model.model.multi_modal_projector
    batch = batch_of(images, types) | {"attention_mask": real, "use_cache": False}
    kept = ... if real is None else real.bool()
    with Watch() as watch:
        logits = ours(**batch).logits[kept]
    assert (13, 13) not in watch.shapes
    assert_same_training(ours, logits, eager, eager(**batch).logits[kept])


@pytest.mark.parametrize("name", ["gemma3", "paligemma2"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_each_document_of_a_pack_keeps_its_own_images(name, use_cache):
    ours, eager = both(MODELS[name][0])
    images = flags("1111001111000", "0000001111000")
    types = images if name == "gemma3" else flags("0000010000011", "0011110000001")
    batch, places = batch_of(images, types), positions([[6, 7], [6, 7]])
    with Watch() as watch:
        logits = ours(**batch, position_ids=places, use_cache=use_cache).logits
    assert (13, 13) not in watch.shapes
    pixels = iter(batch.pop("pixel_values"))
    for row, part in itertools.product([slice(0, 1), slice(1, 2)], [slice(6), slice(6, 13)]):
        alone = {key: x[row, part] for key, x in (batch | {"position_ids": places}).items()}
        alone["pixel_values"] = next(pixels)[None] if images[row, part].any() else None
        assert_near({"": logits[row, part]}, {"": eager(**alone).logits})


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("gemma3", "dynamic"),
        ("gemma3", "static"),
        ("paligemma2", "dynamic"),
        ("paligemma", "static"),
    ],
)
def test_generation_after_images(name, cache):
    make_config, images, types = MODELS[name]
    ours, eager = (
        model.generate(
            **batch_of(images, types if name == "gemma3" else 0 * types),
            attention_mask=flags("0111111111111", "1111111111111"),
            max_new_tokens=3,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        for model in both(make_config)
    )
    assert_near(*({"": torch.stack(logits)} for logits in (ours, eager)))


def test_any_block_ids_mean_what_they_do_to_transformers():
    """Ids with several runs, windows within and around the blocks, padding, and cached keys."""
    rng, forms = random.Random(0), set()
    for _ in range(200):
        choices = rng.choice([[-1], [-1, 0], [-1, 0, 1], [0, 1, 2]])
        rows = [[rng.choice(choices) for _ in range(9)] for _ in range(2)]
        ids = torch.tensor([sorted(row) for row in rows] if rng.random() < 0.3 else rows)
        blocks, window = masking_utils.blockwise_overlay(ids), rng.randint(1, 4)
        causal, near = (
            masking_utils.causal_mask_function,
            masking_utils.sliding_window_overlay(window),
        )
        either, all_of = masking_utils.or_masks, masking_utils.and_masks
        function = rng.choice(
            [
                either(causal, blocks),
                either(all_of(near, causal), blocks),
                all_of(either(causal, blocks), near),
                all_of(either(all_of(near, causal), blocks), causal),
            ]
        )
        first_key, first_query = sorted(rng.choice([0, 0, 2, 5]) for _ in range(2))
        real = torch.tensor([[rng.random() < 0.8 for _ in range(9)] for _ in range(2)])
        real = rng.choice([real, real.sort().values, torch.ones_like(real)])
        sizes = {"q_length": 9 - first_query, "kv_length": 9 - first_key, "batch_size": 2}
        given = sizes | {"q_offset": first_query, "kv_offset": first_key, "attention_mask": real}
        mask = transformers.AttentionMaskInterface()["foveal"](mask_function=function, **given)
        forms.add((mask.visible is None, *(x is None for x in mask.spans or ())))
        expected = masking_utils.sdpa_mask(
            mask_function=function, allow_is_causal_skip=False, **given
        )

        dropped = rng.choice([0, 1])
        v = torch.eye(9 - first_key).expand(2, 1, -1, -1)
        q, kept = 0 * v[:, :, first_query - first_key + dropped :], real[:, first_query + dropped :]
        out, _ = attend(torch.nn.Module(), q, 0 * v, v, mask[:, :, dropped:])
        assert torch.equal(out[:, :, 0][kept] > 0, expected[:, 0, dropped:][kept])
    assert len(forms) == 5  # Booleans, no mask, and spans of the queries, the keys or both.


# A prompt with two replies, of which the second forks, and then another root.
SEGMENTS, PARENTS = [3, 2, 1, 3, 2, 2], [-1, 0, 0, 2, 2, -1]
BRANCHES = [[0, 1, 2, 3, 4], [0, 1, 2, 5, 6, 7, 8], [0, 1, 2, 5, 9, 10], [11, 12]]
TREE = {
    "position_ids": torch.tensor([[0, 1, 2, 3, 4, 3, 4, 5, 6, 4, 5, 0, 1]]),
    "tree_cu_seqlens_q": torch.tensor([0, *itertools.accumulate(SEGMENTS)]),
    "tree_segment_parents": torch.tensor(PARENTS),
}


@pytest.mark.parametrize(
    "more", [{"use_cache": False}, {"attention_mask": torch.ones(2, 13)}], ids=["bare", "mask"]
)
@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_a_tree_trains_as_its_branches_do_alone(family, more):
    ours, eager = build(family), build(family, "eager")
    with Watch() as watch, counted_calls() as calls:
        logits = ours(tokens(), **TREE, **more).logits
    assert (13, 13) not in watch.shapes
    assert len(calls) == SHARED["num_hidden_layers"]
    alone = torch.cat([eager(tokens()[:, rows]).logits for rows in BRANCHES], 1)
    assert_same_training(ours, logits[:, [*itertools.chain(*BRANCHES)]], eager, alone)


def test_a_tree_that_cannot_be_followed_is_refused():
    for family in ("llama4_text", "bert"):
        with pytest.raises(ValueError, match="expected causal attention, with or without a window"):
            build(family)(tokens(), **TREE)
    model = build("llama")
    with pytest.raises(ValueError, match="whose mask was made without it"):
        model(tokens(), torch.ones(1, 1, 13, 13, dtype=torch.bool), **TREE)
    with pytest.raises(TypeError, match="and tree_segment_parents together"):
        model(tokens(), tree_cu_seqlens_q=TREE["tree_cu_seqlens_q"])
    with pytest.raises(ValueError, match="beside a cache"):
        model(tokens(), None, TREE["position_ids"], model(tokens())[1], **dict([*TREE.items()][1:]))


def test_layers_that_mix_tokens_outside_attention_warn_of_a_tree():
    model = build("lfm2", layer_types=["conv", "full_attention"])
    with pytest.warns(UserWarning, match="branches of this tree are not kept apart.*'conv'"):
        model(tokens(), **TREE, use_cache=False)


def test_a_tree_without_positions_warns():
    with pytest.warns(UserWarning, match="tree_segment_parents is given without position_ids"):
        build("llama")(tokens(), **TREE | {"position_ids": None})


def test_the_manuals_tree():
    page = (Path(__file__).parents[2] / "docs/transformers.md").read_text()
    names = {"model": build("gpt_oss"), "input_ids": tokens()[:, :12]}
    exec(re.search(r"## Trees.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    rows = [0, 1, 2, 3, 4, 8, 9, 10, 11]
    expected = build("gpt_oss", "eager")(tokens()[:, rows]).logits
    assert_near({"": names["logits"][:, rows]}, {"": expected})
