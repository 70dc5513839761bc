"""Small models of Megatron-Core, without Transformer Engine, beside their own attention."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from foveal.compat.megatron import DotProductAttention, with_foveal
from harness.calls import counted_calls
from harness.ranks import run_ranks

MANUAL = Path(__file__).parents[3] / "docs/switching.md"
VOCABULARY, LENGTH, LAYERS = 64, 16, 2
GPT_OSS = {"softmax_type": "learnable", "window_size": (3, 0), "window_attn_skip_freq": 2}


def switched(spec):
    names, section = {"spec": spec}, MANUAL.read_text().partition("## Megatron-Core")[2]
    exec(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1], names)
    return names["spec"]


class CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = {
            name: "cpu" if name == "device" and x else x for name, x in (kwargs or {}).items()
        }
        kwargs.pop("pin_memory", None)
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


@contextlib.contextmanager
def on_the_cpu(**sizes):
    """Megatron puts its tensors on the current GPU, and forks that GPU's generator."""
    without_gpus = SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
    with (
        mock.patch.object(torch.cuda, "current_device", return_value="cpu"),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=False),
        mock.patch.object(rotary_pos_embedding, "torch", without_gpus),
        mock.patch.object(CudaRNGStatesTracker, "fork", return_value=contextlib.nullcontext()),
        CudaMeansCpu(),
        torch.compiler.set_stance("force_eager"),
    ):
        parallel_state.initialize_model_parallel(**sizes)
        yield
        parallel_state.destroy_model_parallel()


def build(kind, switch=False, **settings):
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=32,
        num_attention_heads=4,
        num_query_groups=2,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        use_cpu_initialization=True,
        transformer_impl="local",
        **settings,
    )
    shared = {"vocab_size": VOCABULARY, "max_sequence_length": LENGTH}
    spec = get_gpt_layer_local_spec()
    if kind is GPTModel:
        spec = switched(spec) if switch else spec
        model = GPTModel(config, spec, position_embedding_type="rope", **shared)
    else:
        norm = spec.submodules.input_layernorm
        parts = HybridStackSubmodules(attention_layer=spec, final_norm=norm)
        stack = ModuleSpec(HybridStack, submodules=parts)
        stack = switched(stack) if switch else stack
        model = HybridModel(
            config, stack, hybrid_layer_pattern="**", position_embedding_type="rope", **shared
        )
    torch.manual_seed(0)  # Scores and sinks of about 1, so that one wrong key shows.
    for _, parameter in sorted(model.named_parameters()):
        torch.nn.init.normal_(parameter, std=0.2 if parameter.ndim > 1 else 1.0)
    return model


def batch(rows=2):
    generator = torch.Generator().manual_seed(1)
    tokens, labels = torch.randint(VOCABULARY, (2, rows, LENGTH), generator=generator)
    return tokens, torch.arange(LENGTH).expand(rows, -1), labels


def run(model, tokens, positions, labels, **options):
    return model(tokens, positions, None, labels=labels, **options).sum()


def results(model, loss):
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


def assert_near(actual, expected):
    assert actual.keys() == expected.keys()
    largest = max(x.abs().max().item() for name, x in expected.items() if name != "loss")
    assert_close(actual.pop("loss"), expected["loss"])
    for name, x in actual.items():
        assert_close(x, expected[name], rtol=0, atol=1e-5 * largest, msg=name)


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    with on_the_cpu():
        yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("settings", [{}, GPT_OSS], ids=["plain", "sinks and windows"])
@pytest.mark.parametrize("kind", [GPTModel, HybridModel])
def test_a_model_matches_its_own_attention(kind, settings):
    theirs = build(kind, **settings)
    ours = build(kind, switch=True, **settings)
    with counted_calls() as calls:
        assert_near(results(ours, run(ours, *batch())), results(theirs, run(theirs, *batch())))
    assert len(calls) == LAYERS


@pytest.mark.usefixtures("one_rank")
def test_a_pack_matches_its_documents():
    """Megatron's own attention takes no packs without Transformer Engine."""
    theirs = build(GPTModel, **GPT_OSS)
    documents = zip(*(x.split([5, 11], 1) for x in batch(1)), strict=True)
    expected = results(theirs, sum(run(theirs, *document) for document in documents))

    ours, offsets = build(GPTModel, switch=True, **GPT_OSS), torch.tensor([0, 5, 16]).int()
    params = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=11, max_seqlen_kv=11)
    assert_near(results(ours, run(ours, *batch(1), packed_seq_params=params)), expected)


@pytest.mark.usefixtures("one_rank")
def test_megatrons_clip_brings_the_logits_to_its_threshold():
    model = build(GPTModel, switch=True, qk_clip=True, qk_clip_threshold=0.1)
    attention = model.decoder.layers[0].self_attention
    attention.linear_qkv.bias.data.zero_()  # Its clip leaves the bias alone.
    run(model, *batch())
    assert attention.core_attention.current_max_attn_logits.min() > 0.15
    attention.clip_qk()
    run(model, *batch())
    peaks = attention.core_attention.current_max_attn_logits
    assert_close(peaks.view(2, -1).amax(1), torch.full((2,), 0.1))


def core(layer):
    return layer.submodules.self_attention.submodules.core_attention


def test_the_switch_copies_and_replaces_only_dot_product_attention():
    theirs, ours = hybrid_stack_spec.submodules, with_foveal(hybrid_stack_spec).submodules
    assert core(ours.attention_layer) is core(ours.mla_layer) is DotProductAttention
    assert core(theirs.attention_layer) is not DotProductAttention
    assert ours.dsa_layer == theirs.dsa_layer
    block = with_foveal(with_foveal(TransformerBlockSubmodules([get_gpt_layer_local_spec()] * 2)))
    assert [*map(core, block.layer_specs)] == [DotProductAttention] * 2
    with pytest.raises(ValueError, match="expected a specification in which some core_attention"):
        with_foveal(theirs.dsa_layer)


def context_parallelism():
    with on_the_cpu():
        theirs = build(GPTModel, **GPT_OSS)
        expected = results(theirs, run(theirs, *batch()))
    rank = dist.get_rank()
    own = [torch.cat([x.chunk(4, 1)[i] for i in (rank, 3 - rank)], 1) for x in batch()]
    with on_the_cpu(context_parallel_size=2):
        for strategy in ("p2p", "all_gather", "a2a"):
            settings = {"context_parallel_size": 2, "cp_comm_type": strategy}
            ours = build(GPTModel, switch=True, **GPT_OSS, **settings)
            actual = results(ours, run(ours, *own))
            for x in actual.values():
                dist.all_reduce(x)
            assert_near(actual, expected)


def test_context_parallelism_matches_one_process(tmp_path):
    run_ranks(2, "gloo", tmp_path, [context_parallelism])
