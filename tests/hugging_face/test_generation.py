"""Generation, and other calls with a cache of keys."""

import pytest
import torch
import transformers

from hugging_face.models import (
    ALL_ONES,
    DECODERS,
    OFFSETS,
    assert_near,
    build,
    one_by_one,
    padding,
    positions,
    tokens,
)


@pytest.mark.parametrize("family", ["llama", "persimmon"])
def test_generate_keeps_a_packed_prompt_apart_in_a_static_cache(family):
    output = build(family).generate(
        tokens(),
        attention_mask=ALL_ONES,
        position_ids=positions(),
        cache_implementation="static",
        max_new_tokens=2,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert_near({"": output.logits[0]}, {"": one_by_one(build(family, "eager"))[[12, 25]]})


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "llama4_text", "persimmon"])
def test_a_pack_in_a_static_cache(family):
    ours, real = build(family), padding("right")
    cache = transformers.StaticCache(ours.config, 20)
    for _ in range(2):  # Once it has been used, it counts its keys in a tensor.
        packed = positions([[5, 1, 7], [3, 5, 5]])
        logits = ours(tokens(), real, packed, cache).logits
        expected = one_by_one(build(family, "eager"), [[5, 1, 7], [3, 5]])
        assert_near({"": logits[real.bool()]}, {"": expected})
        cache.reset()


def test_invariant_needs_a_cache_with_all_keys():
    model, ids = build("mistral"), tokens()

    def decode(cache):
        model(ids[:, :12], None, None, cache)
        return {"logits": model(ids[:, 12:], None, None, cache, invariant=True).logits}

    assert_near(decode(transformers.DynamicCache()), {"logits": model(ids).logits[:, 12:]})
    with pytest.raises(ValueError, match="invariant is given beside a cache"):
        decode(transformers.DynamicCache(config=model.config))
    model = build("llama")
    with pytest.raises(ValueError, match="invariant is given beside a cache"):
        decode(transformers.StaticCache(model.config, 20))


def test_a_cached_pack_is_continued_by_offsets_and_not_by_seq_idx():
    model, ids, places = build("llama"), tokens()[:1], positions()[:1]

    def go_on(**packing):
        cache = transformers.DynamicCache(config=model.config)
        model(ids[:, :10], None, places[:, :10], cache)
        return model(ids[:, 10:], None, places[:, 10:], cache, **packing).logits[0]

    with pytest.raises(ValueError, match="seq_idx covers 3 tokens beside a cache of 13"):
        go_on(seq_idx=torch.full((1, 3), 2))
    logits = go_on(cu_seq_lens_q=torch.tensor([0, 0, 0, 3]), cu_seq_lens_k=OFFSETS[:4])
    assert_near({"": logits}, {"": one_by_one(build("llama", "eager"))[10:13]})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["left", "holes"])
@pytest.mark.parametrize("family", DECODERS)
def test_generate(family, side, cache):
    def generate(implementation):
        mask = padding(side)
        mask[:, -1] = 1
        result = build(family, implementation).generate(
            tokens(),
            attention_mask=mask,
            max_new_tokens=4,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(result.logits)}

    assert_near(generate("foveal"), generate("eager"))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", ["gpt_oss", "llama", "llama4_text"])
def test_many_queries_after_a_cache(family, static):
    ours, real = build(family), padding("left")
    kind = transformers.StaticCache if static else transformers.DynamicCache
    cache = kind(config=ours.config, **({"max_cache_len": 20} if static else {}))
    ours(tokens()[:, :7], real[:, :7], None, cache)
    logits = ours(tokens()[:, 7:], real, None, cache).logits
    assert_near({"": logits}, {"": build(family, "eager")(tokens(), real).logits[:, 7:]})
