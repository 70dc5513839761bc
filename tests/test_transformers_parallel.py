"""A model of transformers on two ranks has the loss and the gradients of one process."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from foveal.compat.transformers import attach_qk_clip, shard_batch
from foveal.torch import ContextParallel
from harness.ranks import run_ranks
from transformers_models import LENGTHS, assert_near, build, documents, gradients, positions, tokens

SEQLENS = [[5, 1, 7], [9, 2]]  # The second row ends in two tokens of padding.


def whole_batch():
    labels, mask = tokens(), torch.ones_like(tokens())
    labels[0, 1:3] = -100  # A prompt, so that the ranks count unlike numbers of labels.
    mask[1, -2:] = 0
    batch = {"input_ids": tokens(), "labels": labels}
    return batch | {"attention_mask": mask, "position_ids": positions()}


def one_process():
    model = build("gpt_oss", "eager")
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


def test_two_ranks(tmp_path):
    scenarios = [
        gpt_oss_with_fsdp_and_checkpointing,
        a_given_count_is_that_of_all_ranks,
        mistakes_are_named,
    ]
    run_ranks(2, "gloo", tmp_path, scenarios)
