"""torchtitan's training engine takes a step on Foveal, and on its own FlexAttention."""

import copy
import importlib
import re
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import cpu_engine  # noqa: F401
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing import assert_close
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform.base import convert_config_type
from torchtitan.distributed.context_parallel import (
    HeadTailCPLoadBalancer,
    PTRRFlexAttentionCPLoadBalancer,
)
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.common.linear import Linear
from torchtitan.models.deepseek_v3.model import DeepSeekV3Model
from torchtitan.models.gpt_oss import flavors as gpt_oss
from torchtitan.models.kimi_k2_7 import KimiK25Model
from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

from foveal.compat.torchtitan import _convert, with_foveal
from foveal.torch import attention
from harness.calls import counted_calls
from harness.ranks import run_ranks

MANUAL = Path(__file__).parents[3] / "docs/torchtitan.md"
LENGTHS, LAYERS = [150, 1, 41], 2  # The first is longer than gpt-oss's window.
TOKENS = sum(LENGTHS)
GAIN = 14  # On the queries. It takes some heads past the threshold of 100.
# Its debug model has experts of full size.
gpt_oss._build_gptoss_layers = partial(
    lambda build, **sizes: build(**sizes | {"hidden_dim": 64}), gpt_oss._build_gptoss_layers
)


def recipe(family, attn_backend="flex", **degrees):
    parallelism = ParallelismConfig(**degrees)
    model = importlib.import_module(f"torchtitan.models.{family}").build_model_config(
        "debugmodel", seq_len=TOKENS, attn_backend=attn_backend, parallelism=parallelism
    )
    model.layers, model.local_compile_regions = model.layers[:LAYERS], []
    if family == "kimi_k2_7":
        model.vision_encoder = None
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=0.0)])
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            max_context_length=TOKENS,
            mixed_precision_param="float32",
        ),
        debug=DebugConfig(seed=0),
    )


def switched(config, snippet=0, strategy="p2p"):
    names = {"config": copy.deepcopy(config), "with_foveal": with_foveal}
    code = re.findall(r"```py\n(.*?)```", MANUAL.read_text(), re.DOTALL)[snippet]
    exec(code.replace("p2p", strategy), names)
    return names["config"]


def step(config, query_gain=1.0, compiled=None):
    """The loss, the gradients, and the weights after the optimizer's hooks."""
    _clear_sharding_prop_cache()  # It holds the previous engine's meshes.
    with tempfile.TemporaryDirectory() as folder:
        engine = TrainingEngine(
            config, model_config=config.model, max_num_documents=None, output_dir=folder
        )
        engine.initialize(hf_assets_path=None)
    (model,), generator = engine.model_parts, torch.Generator().manual_seed(0)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum.
    for name, parameter in model.named_parameters():
        # Scores and sinks of about 1, so that one wrong key shows.
        whole = torch.randn(parameter.shape, generator=generator)
        whole *= parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1
        whole *= query_gain if name.endswith("wq.weight") else 1
        own = torch.distributed.tensor.distribute_tensor(
            whole, parameter.device_mesh, parameter.placements, src_data_rank=None
        )
        parameter.detach().copy_(own)

    for block in model.layers.values() if compiled else ():
        # FSDP's hooks stay outside the graph, as in torchtitan's own regions.
        part = block if compiled == "block" else block.attention
        part.forward = torch.compile(part.forward, fullgraph=True)

    tokens, labels = torch.randint(1000, (2, TOKENS), generator=generator)
    batch = TokenizedTrainingMicrobatch(
        input=tokens,
        labels=labels,
        positions=torch.cat([torch.arange(length) for length in LENGTHS]),
        padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
        loss_token_counts=torch.tensor(TOKENS),
        routing_token_counts=torch.tensor([TOKENS]),
    )
    copies = engine.parallelism_context.dp_shard  # Each such rank has the same batch.
    loss = engine.forward_backward(
        microbatch_groups=[[batch]],
        global_loss_token_counts=batch.loss_token_counts * copies,
        global_routing_token_counts=batch.routing_token_counts * copies,
    ).loss
    if config.parallelism.tensor_parallel_degree == 1:
        dist.all_reduce(loss)
    parameters = dict(model.named_parameters())
    gradients = {name: x.grad.full_tensor() for name, x in parameters.items() if x.grad is not None}
    weights = {name: x.detach().full_tensor().clone() for name, x in parameters.items()}
    engine.optim_step()
    shrunk = {
        name: x.detach().full_tensor().norm(dim=-1) / weights[name].norm(dim=-1)
        for name, x in parameters.items()
        if name.endswith(("wq.weight", "wkv_b.weight"))
    }
    return {"loss": loss, "gradients": gradients, "shrunk": shrunk}


def assert_near(actual, expected):
    assert_close(actual["loss"], expected["loss"])
    assert_close(actual["shrunk"], expected["shrunk"])
    assert actual["gradients"].keys() == expected["gradients"].keys()
    for name, x in expected["gradients"].items():
        error = (actual["gradients"][name] - x).abs().max()
        assert error <= 1e-5 * x.abs().max(), (name, error / x.abs().max())


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("family", ["llama3", "gpt_oss", "deepseek_v3"])
def test_a_step_matches_flex_attention(family):
    expected = step(recipe(family))
    for attn_backend in ("flex", "varlen"):
        with counted_calls() as calls:
            assert_near(step(switched(recipe(family, attn_backend))), expected)
        assert len(calls) == LAYERS  # The default remat policy keeps attention's results.


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(("family", "part"), [("llama3", "block"), ("gpt_oss", "attention")])
def test_compiles_whole(family, part):
    """Compiled experts would round to bf16, in spite of cpu_engine."""
    config = switched(recipe(family))
    config.activation_remat = None
    for _, linear, *_ in config.model.traverse(Linear.Config):
        linear.inplace_wgrad_accum = False  # torchtitan cannot compile that.
    with counted_calls() as calls:
        assert_near(step(config, compiled=part), step(recipe(family)))
    assert len(calls) == LAYERS


def assert_same_with_the_clip(ours, theirs):
    """Gradients are compared at ordinary logits. Near 100, fp32 rounds both sides' too coarsely."""
    assert_near(step(ours), step(theirs))
    actual, expected = step(ours, GAIN), step(theirs, GAIN)
    factors = expected["shrunk"]["layers.0.attention.wq.weight"]
    assert factors.min() < 0.95 < 0.9999 < factors.max()
    assert_close((actual["loss"], actual["shrunk"]), (expected["loss"], expected["shrunk"]))


def kimis_clip_under_data_parallelism():
    """torchtitan's clip needs more than one rank."""
    assert_same_with_the_clip(switched(recipe("kimi_k2_7")), recipe("kimi_k2_7"))


def latent_attention_and_the_clip_under_context_parallelism():
    """Kimi's clip on DeepSeek-V3, since torchtitan has no context parallelism for Kimi."""
    config = recipe("deepseek_v3", context_parallel_load_balancer=HeadTailCPLoadBalancer.Config())
    for layer in config.model.layers:
        latent = layer.attention.inner_attention
        latent.inner_attention = convert_config_type(
            latent.inner_attention, QKClipFlexInnerAttention
        )
    hooks = KimiK25Model._register_optimizer_hooks
    with mock.patch.object(DeepSeekV3Model, "_register_optimizer_hooks", hooks):
        assert_same_with_the_clip(switched(config, 1), config)


def sinks_and_windows_under_context_parallelism():
    expected = step(recipe("gpt_oss"))
    head_tail = HeadTailCPLoadBalancer.Config()
    for strategy, balancer in (("p2p", head_tail), ("all_gather", None), ("a2a", head_tail)):
        config = recipe("gpt_oss", "varlen", context_parallel_load_balancer=balancer)
        assert_near(step(switched(config, 1, strategy)), expected)


def tensor_parallelism():
    config = recipe("llama3", tensor_parallel_degree=2)
    assert_near(step(switched(config)), step(config))


def test_two_ranks(tmp_path):
    scenarios = [
        kimis_clip_under_data_parallelism,
        latent_attention_and_the_clip_under_context_parallelism,
        sinks_and_windows_under_context_parallelism,
        tensor_parallelism,
    ]
    run_ranks(2, "gloo", tmp_path, scenarios)


def test_the_given_config_is_not_changed_and_converts_twice():
    config = recipe("gpt_oss")
    before = config.to_dict()
    once = with_foveal(config)
    assert config.to_dict() == before
    assert [x.attention.inner_attention.window for x in with_foveal(once).model.layers] == [
        (127, 0),
        (-1, 0),
    ]


@dataclass(kw_only=True, slots=True)
class RLConfig(TrainingEngine.Config):
    """The fields of the RL trainer's, whose module needs more packages."""

    model: object


def test_batch_invariant_makes_the_calls_invariant():
    config = RLConfig(model=recipe("llama3").model, debug=DebugConfig(batch_invariant=True))
    inner = with_foveal(config).model.layers[0].attention.inner_attention.build()
    q, k, v = torch.randn(3, 600, 2, 8)
    inner.window, ids = (200, 0), torch.ones(600, dtype=torch.int32)
    expected = attention(q, k, v, causal=True, window=(200, 0), invariant=True)
    assert torch.equal(inner(q, k, v, attention_metadata=ids), expected)


class OwnMask(FlexInnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(FlexInnerAttention.Config):
        pass


def test_refusals():
    with pytest.raises(TypeError, match=r"expected a Trainer\.Config"):
        with_foveal(recipe("llama3").model)
    with pytest.raises(ValueError, match="strategy is 'ring'"):
        with_foveal(recipe("llama3"), strategy="ring")

    config = recipe("llama3")
    config.model.layers[1].attention.inner_attention = OwnMask.Config()
    with pytest.raises(ValueError, match="inner_attention is OwnMask"):
        with_foveal(config)

    config = recipe("llama3")
    config.debug.spmd_typechecking = True
    with pytest.raises(ValueError, match="spmd_typechecking"):
        with_foveal(config)

    config = recipe(
        "llama3", context_parallel_load_balancer=PTRRFlexAttentionCPLoadBalancer.Config()
    )
    with pytest.raises(ValueError, match="load_balancer is a PTRR"):
        switched(config, 1)

    config = recipe("llama3")
    config.parallelism.context_parallel_degree = 2
    with (
        mock.patch.object(_convert, "cuda_graphs_supported", return_value=True),
        pytest.raises(ValueError, match="disable_cuda_graphs"),
    ):
        with_foveal(config)

    module = with_foveal(recipe("llama3")).model.layers[0].attention.inner_attention.build()
    q = torch.ones(4, 2, 8)
    with pytest.raises(ValueError, match="score_mod is given"):
        module(q, q, q, attention_metadata=torch.ones(4).long(), score_mod=max)
    with pytest.raises(TypeError, match="attention_metadata is a NoneType"):
        module(q, q, q, attention_metadata=None)
