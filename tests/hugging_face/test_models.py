"""`attn_implementation="foveal"`, against the same model with eager attention."""

from unittest import mock

import pytest
import torch
import transformers
from benchmarks import training_step

from foveal.compat.transformers import _attention, attach_qk_clip
from hugging_face.models import (
    ALL_ONES,
    FAMILIES,
    OFFSETS,
    PADDING,
    assert_near,
    assert_same_training,
    attend,
    build,
    differentiate,
    gradients,
    padding,
    tokens,
)


@pytest.mark.parametrize("side", [None, *PADDING])
@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches(family, side):
    ours, eager = build(family), build(family, "eager")
    batch, real = {"input_ids": tokens()}, ALL_ONES.bool()
    if side:
        real = padding(side).bool()
        # As `generate` numbers them: padding looks like a restart.
        batch |= {"attention_mask": real.long(), "position_ids": (real.cumsum(-1) - 1) * real}
    assert_same_training(ours, ours(**batch).logits[real], eager, eager(**batch).logits[real])


def test_a_position_bias_gets_its_gradient():
    def run(implementation):
        torch.manual_seed(0)
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
        config = transformers.T5Config(vocab_size=50, dropout_rate=0.0, **sizes)
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            config, attn_implementation=implementation
        )
        return model, model(tokens(), padding("holes"), tokens()[:, :6]).logits

    assert_same_training(*run("foveal"), *run("eager"))


def test_dropout_applies_in_training_and_repeats_under_checkpointing():
    def run(model):
        torch.manual_seed(3)
        return gradients(model, model(tokens(), labels=tokens()).loss)

    model, without = build("llama", attention_dropout=0.5), run(build("llama"))
    dropped = run(model)
    assert not torch.allclose(dropped["lm_head.weight"], without["lm_head.weight"], atol=1e-3)
    model.gradient_checkpointing_enable()
    assert_near(run(model), dropped)
    assert_near(run(model.eval()), without)


def test_dropout_has_the_configured_rate():
    """With uniform weights and one-hot values, the output shows each weight."""
    zeros, values = torch.zeros(4, 4, 64, 64), torch.eye(64).expand(4, 4, 64, 64)
    torch.manual_seed(0)
    weights, _ = attend(torch.nn.Module(), zeros, zeros, values, None, 0.4, is_causal=False)
    assert (weights == 0).float().mean().item() == pytest.approx(0.4, abs=0.01)
    assert weights.max().item() == pytest.approx(1 / 64 / 0.6)


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("deterministic", [None, False, True])
def test_deterministic_reaches_attention(deterministic, clipped, monkeypatch):
    """A CPU always repeats, so only the argument can show it."""
    spy, model = mock.Mock(wraps=_attention.attention), build("llama")
    monkeypatch.setattr(_attention, "attention", spy)
    if clipped:
        attach_qk_clip(model)
    model(tokens(), deterministic=deterministic)
    assert [call.kwargs["deterministic"] for call in spy.mock_calls] == [bool(deterministic)] * 2


@pytest.mark.parametrize("option", ["invariant", "precise"])
def test_numerics_reach_attention(option, monkeypatch):
    spy = mock.Mock(wraps=_attention.attention)
    monkeypatch.setattr(_attention, "attention", spy)
    build("llama")(tokens(), **{option: True})
    assert [call.kwargs[option] for call in spy.mock_calls] == [True] * 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"output_attentions": True}, "output_attentions is True"),
        ({"indices": OFFSETS}, "indices is given to a .* that has no indexer"),
        ({"cu_seq_lens_q": OFFSETS}, "cu_seq_lens_k is None"),
        ({"seq_idx": ALL_ONES[:, 1:]}, r"seq_idx has shape \[2, 12\]; expected \[2, 13\]"),
        ({"attention_mask": torch.ones(2, 1, 13, 13, dtype=torch.int64)}, "as torch.int64"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(given, message):
    with pytest.raises(ValueError, match=message):
        build("llama")(tokens(), **given)


@pytest.mark.parametrize("side", ["left", "holes"])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_bf16_is_as_near_to_fp32_as_eager_attention(family, side, device):
    def run(implementation, in_bf16):
        model, real = build(family, implementation).to(device), padding(side).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=in_bf16):
            logits = model(tokens().to(device), real).logits[real.bool()].float()
        parts = differentiate(model, logits)
        return [torch.cat([x.flatten() for x in part.values()]) for part in parts]

    results = run("foveal", True), run("eager", True), run("eager", False)
    for ours, eager, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 2 * (eager - exact).norm()


@pytest.mark.parametrize(("scale", "status"), [(1.0, 0), (1.5, 1)])
def test_the_benchmark_reports_each_peer_and_notices_wrong_gradients(
    scale, status, monkeypatch, capsys
):
    def scaled(module, q, *others, **keywords):
        return attend(module, q * scale, *others, **keywords)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "foveal", scaled)
    monkeypatch.setattr(training_step, "web_pack", lambda tokens: (20, tokens - 20))
    flags = ["--device", "cpu", "--tokens", "160", "--steps", "1", "--peers", "eager", "sdpa"]
    assert training_step.main(flags) == status
    report = capsys.readouterr().out
    assert report.count(" ms ") == 4
    assert "sdpa: ValueError" in report
