"""A model of transformers on two ranks has the loss and the gradients of one process."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from foveal.compat.transformers import attach_qk_clip, shard_batch
from foveal.torch import ContextParallel
from harness.ranks import run_ranks
from hugging_face.models import (
    LENGTHS,
    assert_near,
    build,
    documents,
    gradients,
    one_by_one,
    positions,
    tokens,
)

SEQLENS = [[5, 1, 7], [9, 2]]  # The second row ends in two tokens of padding.


def whole_batch():
    labels, mask = tokens(), torch.ones_like(tokens())
    labels[0, 1:3] = -100  # A prompt, so that the ranks count unlike numbers of labels.
    mask[1, -2:] = 0
    batch = {"input_ids": tokens(), "labels": labels}
    return batch | {"attention_mask": mask, "position_ids": positions()}


def one_process(family="gpt_oss"):
    model = build(family, "eager")
    logits = [model(ids).logits[0, :-1] for ids in documents(tokens(), SEQLENS)]
    labels = [x[0, 1:] for x in documents(whole_batch()["labels"], SEQLENS)]
    loss = cross_entropy(torch.cat(logits), torch.cat(labels))
    return loss.detach(), gradients(model, loss)


def gpt_oss_with_fsdp_and_checkpointing():
    expected_loss, expected = one_process()
    alone = build("gpt_oss")
    clip = attach_qk_clip(alone, math.inf, dist.group.WORLD)
    alone(**whole_batch())
    peaks = clip.step()

    model, mesh = build("gpt_oss"), init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    clip = attach_qk_clip(model, math.inf, dist.group.WORLD)
    for strategy, layout, left_out in [
        ("p2p", "zigzag", None),
        ("all_gather", "striped", "attention_mask"),
        ("a2a", "balanced", "position_ids"),
    ]:
        cp = ContextParallel(LENGTHS, seqlens=SEQLENS, strategy=strategy, layout=layout)
        batch = {name: x for name, x in whole_batch().items() if name != left_out}
        loss = model(**shard_batch(batch, cp)).loss
        loss.backward()
        total = loss.detach().clone()
        dist.all_reduce(total)
        assert_close(total / 2, expected_loss)
        assert_near({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
        assert_near(clip.step(), peaks)
        model.zero_grad()


def layers_that_drop_their_keywords():
    cp = ContextParallel(LENGTHS, seqlens=SEQLENS)
    own = shard_batch(whole_batch(), cp)
    for family in ("stablelm", "nemotron", "falcon"):
        expected_loss, expected = one_process(family)
        model = build(family)
        model.gradient_checkpointing_enable()
        loss = model(**own).loss
        results = gradients(model, loss) | {"loss": loss.detach()}
        for x in results.values():
            dist.all_reduce(x.div_(2))
        assert_near(results, expected | {"loss": expected_loss})

    with pytest.raises(ValueError, match="does not reach its FalconAttention"):
        model(**own, attention_mask=torch.zeros(1, 1, cp.rows, cp.rows))
    # Nothing is left behind for the next call.
    assert_close(model(tokens()).logits, build(family, "eager")(tokens()).logits)


def a_compiled_model_finds_cp_and_records_each_layer():
    own, model = (
        shard_batch(whole_batch(), ContextParallel(LENGTHS, seqlens=SEQLENS)),
        build("nemotron"),
    )
    clip = attach_qk_clip(model, math.inf, dist.group.WORLD)
    model(**whole_batch())
    peaks = clip.step()
    torch.compile(model, backend="eager")(**own)
    assert_near(clip.step(), peaks)


def tensor_parallel_ranks_record_their_own_heads():
    alone, _ = dist.new_subgroups(1)
    mesh, results = init_device_mesh("cpu", (2,)), []
    plan = {f"{x}_proj": ColwiseParallel() for x in "qkv"} | {"o_proj": RowwiseParallel()}
    for split in (False, True):
        model = build("llama", num_hidden_layers=1)
        if split:
            parallelize_module(model.model.layers[0].self_attn, mesh, plan)
        clip = attach_qk_clip(model, math.inf, alone)
        model(tokens())
        results += [x.chunk(2)[dist.get_rank()] for x in clip.step().values()]
    assert_close(*results)


def tensor_parallel_sinks_are_dtensors(folder):
    eager = build("gpt_oss", "eager", num_hidden_layers=1)
    eager.save_pretrained(folder)
    dist.barrier()
    styles = dict.fromkeys(["q_proj", "k_proj", "v_proj", "sinks"], "colwise") | {
        "o_proj": "rowwise"
    }
    plan = {f"model.layers.*.self_attn.{name}": style for name, style in styles.items()}
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        attn_implementation="foveal",
        experts_implementation="eager",
        distributed_config=DistributedConfig(tp_size=2, tp_plan=plan),
    )
    assert model.model.layers[0].self_attn.sinks.to_local().shape == (2,)
    found, expected = (gradients(x, x(tokens(), labels=tokens()).loss) for x in (model, eager))
    whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}
    assert_near(whole, expected)


def rope_that_depends_on_the_length_is_refused():
    def run(**rope):
        model = build("llama", rope_parameters={"rope_theta": 100.0, "factor": 4.0, **rope})
        model(**shard_batch({"input_ids": tokens()}, ContextParallel(LENGTHS)))

    longrope = {"rope_type": "longrope", "long_factor": [4.0] * 8}
    longrope["original_max_position_embeddings"] = 8
    with pytest.raises(ValueError, match="rope_type='dynamic'"):
        run(rope_type="dynamic")
    with pytest.raises(ValueError, match="rope_type='longrope'"):
        run(**longrope, short_factor=[1.0] * 8)
    run(**longrope, short_factor=[4.0] * 8)


def layers_that_mix_tokens_without_attention_are_refused():
    own = shard_batch({"input_ids": tokens()}, ContextParallel(LENGTHS))
    experts = {"num_local_experts": 2, "head_dim": 8}
    for family, settings in {
        "minimax": experts | {"layer_types": ["linear_attention", "full_attention"]},
        "jamba": {"attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    }.items():
        with pytest.raises(ValueError, match="layers, which would see only this rank's tokens"):
            build(family, **settings)(**own)


def positions_that_the_model_would_misread_are_named():
    cp, batch = ContextParallel(LENGTHS), {"input_ids": tokens()}
    model, eager = (build("roberta", name, is_decoder=True).eval() for name in ("foveal", "eager"))
    with pytest.raises(ValueError, match="positions count from pad_token_id"):
        model(**shard_batch(batch, cp))
    logits = model(**shard_batch(batch | {"position_ids": positions() + 1}, cp)).logits
    assert_near({"": cp.unshard(logits, 1).flatten(0, 1)}, {"": one_by_one(eager)})
    with pytest.warns(UserWarning, match="reads no position_ids"):
        build("llama")(cp.shard(tokens(), 1), cp=cp)


def a_given_count_is_that_of_all_ranks():
    batch = whole_batch() | {"num_items_in_batch": 50}
    assert shard_batch(batch, ContextParallel(LENGTHS, seqlens=SEQLENS))["num_items_in_batch"] == 25


def mistakes_are_named():
    cp, batch, model = ContextParallel(LENGTHS), whole_batch(), build("llama")
    with pytest.raises(ValueError, match="hides tokens that are real to cp"):
        shard_batch(batch, cp)
    with pytest.raises(ValueError, match=r"has shape \[2, 12\]; expected \[2, 13\]"):
        shard_batch({"input_ids": tokens()[:, 1:]}, cp)
    with pytest.raises(ValueError, match=r"'labels'\] has shape \[2\]"):
        shard_batch({"input_ids": tokens(), "labels": torch.zeros(2)}, cp)
    with pytest.raises(TypeError, match="cp is a NoneType"):
        shard_batch(batch, None)
    own = shard_batch({"input_ids": tokens()}, cp)
    with pytest.raises(ValueError, match="attention_mask is given beside cp"):
        model(**own, attention_mask=cp.valid)
    with pytest.raises(ValueError, match="a custom mask"):
        model(**own, attention_mask=torch.zeros(1, 1, cp.rows, cp.rows))
    with pytest.raises(ValueError, match="chunks"):
        build("llama4_text")(**own)
    # Only the first rank has a prefix.
    types = torch.full_like(own["input_ids"], dist.get_rank() == 0)
    with pytest.raises(ValueError, match="token_type_ids"):
        build("hrm_text", prefix_lm=True, head_dim=8)(**own, token_type_ids=types)


def test_two_ranks(tmp_path):
    scenarios = [
        gpt_oss_with_fsdp_and_checkpointing,
        layers_that_drop_their_keywords,
        a_compiled_model_finds_cp_and_records_each_layer,
        tensor_parallel_ranks_record_their_own_heads,
        partial(tensor_parallel_sinks_are_dtensors, tmp_path / "model"),
        rope_that_depends_on_the_length_is_refused,
        layers_that_mix_tokens_without_attention_are_refused,
        positions_that_the_model_would_misread_are_named,
        a_given_count_is_that_of_all_ranks,
        mistakes_are_named,
    ]
    run_ranks(2, "gloo", tmp_path, scenarios)
