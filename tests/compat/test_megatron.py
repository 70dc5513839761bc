"""The stand-in for Megatron-Core's `core_attention` slot, in one process and without Megatron."""

import warnings

import pytest
import torch

from harness.megatron_front import MaskType, build, differentiate_slot, packed_seq_params
from harness.tables.transformer_engine import Config
from harness.te_front import inputs_for, judge, offsets_for

PLAIN = Config("slot", 2, 24, 4, 16, groups=2, mask="causal", format="sbhd")


@pytest.mark.parametrize(
    ("config", "mask_type"),
    [
        (PLAIN.but(softmax="learnable", window=(5, 0)), "causal"),
        (PLAIN.but(mask="no_mask", bias="1hqk", softmax="off-by-one"), "no_mask"),
        (PLAIN.but(mask="padding"), "padding"),
        (PLAIN.packed(gaps=True), "causal"),
        (PLAIN.but(mask="no_mask").packed(gaps=False), "no_mask"),
    ],
    ids=str,
)
def test_matches_float64(config, mask_type):
    case = config.case()
    inputs = inputs_for(config, case)
    mask = params = None
    if config.format == "thd":
        params = packed_seq_params(**offsets_for(case))
    elif mask_type == "padding":
        mask = case.queries.padding()[:, None, None]
    elif mask_type == "causal":  # Megatron's data loader sends this along by default.
        mask = torch.ones(1, 1, 24, 24, dtype=torch.bool).triu(1)
    results = differentiate_slot(config, inputs, build(config), mask_type, mask, params)
    judge(config, case, inputs, results)


def test_batch_invariant_mode_makes_the_calls_invariant():
    settings = {"batch_invariant_mode": True, "attention_dropout": 0.5}
    module = build(PLAIN, settings | {"sequence_parallel": True})  # It then needs no RNG tracker.
    with pytest.raises(ValueError, match=r"dropout is 0\.5 with invariant"):
        module(torch.ones(24, 2, 4, 16), *torch.ones(2, 24, 2, 2, 16), None)


def test_latent_attention_brings_its_own_sizes_and_scale():
    config = PLAIN.but(dim=24, dim_v=8)
    case = config.case().but(scale=0.4)
    inputs = inputs_for(config, case)
    module = build(PLAIN, k_channels=24, v_channels=8, softmax_scale=0.4)
    judge(config, case, inputs, differentiate_slot(config, inputs, module, "causal"))


def test_packed_latent_attention_pads_its_values_and_says_so():
    config = PLAIN.packed(gaps=True)
    case, module = config.case(), build(config, k_channels=16, v_channels=8)
    inputs, params = inputs_for(config, case), packed_seq_params(**offsets_for(case))
    assert module.hidden_size_per_attention_head_v == 8
    module.hidden_size_per_attention_head_v = 16
    judge(config, case, inputs, differentiate_slot(config, inputs, module, "causal", None, params))


def test_the_softcap_comes_from_the_config():
    case, module = PLAIN.case().but(softcap=1.5), build(PLAIN, {"attn_logit_softcapping": 1.5})
    inputs = inputs_for(PLAIN, case)
    judge(PLAIN, case, inputs, differentiate_slot(PLAIN, inputs, module, "causal"))


def test_a_decoding_step_has_no_mask_and_its_window_ends_at_the_last_key():
    config = PLAIN.but(tokens=1, keys=24, mask="causal_bottom_right", window=(5, 0))
    case = config.case()
    inputs = inputs_for(config, case)
    judge(config, case, inputs, differentiate_slot(config, inputs, build(config), "no_mask"))


def test_the_sink_is_marked_as_split_by_heads():
    module = build(PLAIN.but(softmax="learnable"), {"tensor_model_parallel_size": 2})
    sink = module.bfloat16().softmax_offset
    assert (sink.tensor_model_parallel, sink.partition_dim, sink.partition_stride) == (True, 0, 1)


@pytest.mark.parametrize("softmax", ["vanilla", "learnable"])
def test_a_module_built_on_meta_can_be_initialised(softmax):
    usual = build(PLAIN.but(softmax=softmax))
    with torch.device("meta"):
        module = type(usual)(usual.config, 1, MaskType.causal, "self", pg_collection=object())
    for parameter in module.to_empty(device="cpu").parameters():
        parameter.detach().fill_(torch.nan)
    module.reset_parameters()
    torch.testing.assert_close(module.state_dict(), usual.state_dict())
    assert [vars(x) for x in module.parameters()] == [vars(x) for x in usual.parameters()]


@pytest.mark.parametrize(
    ("pattern", "windowed"), [(None, [1, 2, 3, 4]), (2, [1, 3]), ([0, 1, 1, 0], [2, 3])]
)
def test_which_layers_have_the_window(pattern, windowed):
    settings = {"window_size": (5, 0), "window_attn_skip_freq": pattern}
    for layer in range(1, 5):
        window = build(PLAIN, settings, layer_number=layer).window_size
        assert window == ((5, 0) if layer in windowed else (-1, 0))


@pytest.mark.parametrize("flag", ["qk_clip", "log_max_attention_logit", None])
def test_the_max_logit_runs_over_micro_batches_until_it_is_reset(flag):
    module = build(PLAIN, {"log_max_attention_logit": False} | ({flag: True} if flag else {}))
    keys = torch.ones(3, 1, 2, 16)

    def feed(logits):
        q = (torch.tensor(logits) / 4).view(4, 1).expand(3, 1, 4, 16).requires_grad_()
        assert module(q, keys, keys, None, attn_mask_type=MaskType.causal).shape == (3, 1, 64)
        return module.current_max_attn_logits

    if flag is None:
        assert feed([1.0, 2, 3, 4]) is None
        return
    feed([1.0, 8, -3, 4])
    running = feed([2.0, 2, -5, 6])
    assert not running.requires_grad
    assert running.tolist() == pytest.approx([2, 8, -3, 6])
    module.current_max_attn_logits = None
    assert feed([1.0, 1, 1, 1]).tolist() == pytest.approx([1, 1, 1, 1])


@pytest.mark.parametrize(("qk_clip", "expected"), [(True, 400), (False, 50 + 33)])
def test_the_clip_gets_the_logit_before_softcap_and_bias(qk_clip, expected):
    module = build(PLAIN, {"qk_clip": qk_clip, "attn_logit_softcapping": 50.0})
    q = torch.full((3, 1, 4, 16), 10.0)
    module(q, q[:, :, :2], q[:, :, :2], None, attention_bias=torch.full((1, 1, 3, 3), 33.0))
    assert module.current_max_attn_logits.tolist() == pytest.approx([expected] * 4)


def test_dropout_and_determinism_come_from_the_config():
    settings = {"attention_dropout": 0.1, "deterministic_mode": True}
    assert build(PLAIN, settings).deterministic
    assert build(PLAIN, settings).attention_dropout == 0.1
    assert build(PLAIN, settings, attention_dropout=0.0).attention_dropout == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp8_dot_product_attention": True}, "config.fp8_dot_product_attention is True"),
        ({"fp8_multi_head_attention": True}, "config.fp8_multi_head_attention is True"),
        ({"attention_cp_layout": "striped"}, "config.attention_cp_layout is 'striped'"),
        ({"context_parallel_size": 2}, "pg_collection.cp is None"),
    ],
)
def test_refusals_name_the_setting(settings, message):
    with pytest.raises(ValueError, match=message):
        build(PLAIN, settings)


def test_a_call_refuses_by_name():
    q, k = torch.zeros(3, 1, 4, 16), torch.zeros(3, 1, 2, 16)
    with pytest.raises(ValueError, match="bf16_backward is given"):
        build(PLAIN)(q, k, k, None, bf16_backward=True)


@pytest.mark.parametrize("mask_type", ["causal", "no_mask"])
def test_documents_in_an_ignored_mask_are_warned_of(mask_type, device):
    module, q = build(PLAIN), torch.zeros(6, 2, 4, 16, device=device, dtype=torch.bfloat16)
    mask = torch.ones(2, 1, 6, 6, dtype=torch.bool, device=device).triu(1)

    def two_layers():
        for _ in range(2):  # On a GPU, a call reports what an earlier one has found.
            module(q, q[:, :, :2], q[:, :, :2], mask, MaskType[mask_type]).cpu()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "attention_mask")
        two_layers()  # Flushes what an earlier test's mask has left.
        warnings.filterwarnings("error", "attention_mask")
        two_layers()
    mask[1, :, 2:, :2] = True  # As --reset-attention-mask marks a document that ends there.
    with pytest.warns(UserWarning, match="--reset-attention-mask"):
        two_layers()
