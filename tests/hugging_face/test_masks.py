"""Masks: custom ones, and models that do more with theirs than hand it to attention."""

import itertools

import pytest
import torch
import transformers
from transformers import masking_utils

from hugging_face.models import (
    ALL_ONES,
    GROUPED,
    PACKINGS,
    SHARED,
    WINDOW,
    assert_near,
    assert_same_training,
    attend,
    build,
    gradients,
    one_by_one,
    padding,
    positions,
    tokens,
)

GEMMA = SHARED | GROUPED | WINDOW | {"global_head_dim": 16}
VISION = SHARED | {"image_size": 8, "patch_size": 4}


def both(kind, make_config):
    for implementation in ("foveal", "eager"):
        torch.manual_seed(0)
        yield kind._from_config(make_config(), attn_implementation=implementation)


def assert_same_logits(ours, expected):
    assert_near({"": ours}, {"": expected})


def left_padded_mask(fill, dtype):
    visible = torch.ones(13, 13).tril().bool() & padding("left").bool()[:, None, None]
    fill = torch.finfo(dtype).min if fill == "min" else fill
    return torch.zeros(2, 1, 13, 13, dtype=dtype).masked_fill(~visible, fill)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma2"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *itertools.product([torch.float32, torch.bfloat16], ["min", -1e9, -1e4]),
        (torch.float16, "min"),
    ],
    ids=str,
)
def test_rows_that_a_finite_mask_hides_whole_train_as_in_eager_attention(family, dtype, fill):
    def run(implementation):
        model = build(family, implementation).to(dtype)
        labels = tokens().where(
            padding("left").bool(), -100
        )  # The first is predicted from padding.
        loss = model(tokens(), left_padded_mask(fill, dtype), labels=labels).loss
        return loss.item(), torch.nn.utils.get_total_norm(gradients(model, loss).values()).item()

    (loss, norm), (eager_loss, eager_norm) = run("foveal"), run("eager")
    assert loss == pytest.approx(eager_loss, rel=1e-4 if dtype is torch.float32 else 1e-2)
    assert norm == pytest.approx(eager_norm, rel=0.1)


def test_layers_share_one_copy_of_a_finite_mask_and_follow_its_changes():
    def save(x):
        if x.shape == mask.shape:
            saved.add(x.data_ptr())
        return x

    model, mask, saved = build("llama"), left_padded_mask("min", torch.float32), set()
    with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        first = model(tokens(), mask).logits
    assert len(saved) == 1
    assert not torch.allclose(model(tokens(), mask.zero_()).logits, first)


def test_a_bidirectional_decoder_without_a_mask_has_no_window():
    def config():
        experts = {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 8}
        vision = transformers.Gemma4VisionConfig(**VISION | GROUPED).to_dict()
        return transformers.DiffusionGemmaConfig(
            text_config=GEMMA | experts, vision_config=vision, canvas_length=13
        )

    models = both(transformers.DiffusionGemmaForBlockDiffusion, config)
    assert_same_logits(*(model(tokens(), decoder_input_ids=tokens()).logits for model in models))


def paligemma():
    return transformers.PaliGemmaConfig(
        text_config=SHARED | GROUPED | {"model_type": "gemma"},
        vision_config=VISION | {"model_type": "siglip_vision_model"},
        projection_dim=32,
    )


def test_a_mask_that_a_multimodal_model_makes_is_the_texts():
    model, _ = both(transformers.PaliGemmaForConditionalGeneration, paligemma)
    with pytest.warns(UserWarning, match="runs from 0 to 26, and the model has 13 tokens"):
        model(tokens()[:1], **PACKINGS["offsets"])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_mask_that_an_inner_model_takes_for_its_input(checkpointing):
    def run(model):
        if checkpointing:
            model.gradient_checkpointing_enable()
        suffix, real = (torch.arange(13) > 4).expand(2, 13).long(), padding("right")
        logits = model(tokens(), attention_mask=real, token_type_ids=suffix, use_cache=False).logits
        return gradients(model.model.language_model, logits[real.bool()].square().sum())

    assert_near(*map(run, both(transformers.PaliGemmaForConditionalGeneration, paligemma)))


@pytest.mark.parametrize("keep", [0, 1, 9])
@pytest.mark.parametrize("packing", [None, *PACKINGS])
def test_layers_that_share_earlier_keys_and_drop_the_first_queries(packing, keep):
    def config():
        return transformers.Gemma4TextConfig(
            **GEMMA | {"num_hidden_layers": 4},
            layer_types=["sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=2,
            vocab_size_per_layer_input=50,
            hidden_size_per_layer_input=8,
        )

    ours, eager = both(transformers.Gemma4ForCausalLM, config)
    if packing:
        batch = {"position_ids": positions()} | PACKINGS[packing]
        expected = one_by_one(eager).unflatten(0, (2, 13))
    else:
        batch = {"attention_mask": ALL_ONES.index_fill(1, torch.tensor([0, 1]), 0)}
        expected = eager(tokens(), **batch).logits
    logits = ours(tokens(), logits_to_keep=keep, **batch).logits
    assert_same_logits(logits[:, -(keep or 11) :], expected[:, -(keep or 11) :])


def test_an_audio_tower_with_attention_of_its_own_gets_a_tensor():
    def config():
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 8}
        return transformers.Gemma4AudioConfig(
            **sizes, subsampling_conv_channels=[8, 4], attention_chunk_size=4, initializer_range=0.2
        )

    sound, real = torch.randn(2, 80, 8), torch.arange(80) < torch.tensor([[80], [50]])
    ours, eager = both(transformers.Gemma4AudioModel, config)
    assert_same_logits(ours(sound, real, **PACKINGS["offsets"])[0], eager(sound, real)[0])


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_model_that_computes_with_its_mask_keeps_a_pack_apart(packing):
    ours, eager = build("doge"), build("doge", "eager")
    logits = ours(tokens(), position_ids=positions(), **PACKINGS[packing]).logits
    assert_same_logits(logits.flatten(0, 1), one_by_one(eager))


def test_a_window_of_four_is_four_keys_with_the_querys_own():
    zeros, values = torch.zeros(1, 1, 8, 8), torch.eye(8)[None, None]
    config = build("mistral").config
    mask = masking_utils.create_sliding_window_causal_mask(config, zeros[0], None, None)
    for given in (mask, None):
        out, _ = attend(torch.nn.Module(), zeros, zeros, values, given, sliding_window=4)
        assert out[0, 6, 0].tolist() == [0, 0, 0, 0.25, 0.25, 0.25, 0.25, 0]


@pytest.mark.parametrize("form", ["function", "booleans", "floats"])
def test_a_custom_mask(form):
    def prefix(batch, head, query, key):
        return key < 5

    def run(implementation):
        model = build("llama", implementation)
        visible = (torch.ones(13, 13).tril().bool() | (torch.arange(13) < 5))[None, None]
        mask = torch.zeros(1, 1, 13, 13).masked_fill(~visible, torch.finfo(torch.float32).min)
        if implementation == "foveal" and form == "booleans":
            mask = visible
        elif implementation == "foveal" and form == "function":
            mask = masking_utils.create_causal_mask(
                model.config, torch.empty(2, 13, 0), None, None, or_mask_function=prefix
            )
        return model, model(tokens(), mask).logits

    assert_same_training(*run("foveal"), *run("eager"))


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_with_attention_of_its_own_is_told_so(family):
    config = transformers.AutoConfig.for_model(family, **SHARED)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="foveal")
    with pytest.raises((AttributeError, TypeError), match="treats its mask as a tensor"):
        model(tokens())


@pytest.mark.parametrize("use", [lambda x: torch.cat([x, x]), lambda x: 1 - x, lambda x: ~x])
def test_computing_with_the_mask_names_the_cause(use):
    mask = masking_utils.create_causal_mask(build("llama").config, torch.empty(1, 3, 0), None, None)
    with pytest.raises(TypeError, match="treats its mask as a tensor"):
        use(mask)


def test_a_mask_function_with_an_unknown_closure_is_built_densely(monkeypatch):
    def overlay(width):  # As if a release had renamed its variable.
        def inner(batch, head, query, key):
            return key > query - width

        inner.__module__, inner.__qualname__ = (
            masking_utils.__name__,
            "sliding_window_overlay.inner",
        )
        return inner

    monkeypatch.setattr(masking_utils, "sliding_window_overlay", overlay)
    assert_same_logits(*(build("mistral", name)(tokens()).logits for name in ("foveal", "eager")))


def test_layers_share_the_booleans_of_a_custom_mask():
    def save(x):
        if x.shape[-2:] == (13, 13):
            saved.append((x.dtype, x.data_ptr()))
        return x

    model, saved = build("llama"), []
    mask = masking_utils.create_causal_mask(
        model.config, torch.empty(2, 13, 0), None, None, or_mask_function=lambda b, h, q, k: k < 5
    )
    with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        logits = model(tokens(), mask).logits
    assert saved == [(torch.bool, saved[0][1])] * 2

    with torch.inference_mode():
        frozen = mask.visible.clone()
    assert_same_logits(model(tokens(), frozen).logits, logits)
