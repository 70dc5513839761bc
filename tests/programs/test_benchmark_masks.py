"""The benchmark's suite `masks`: every contender, the checker and the floor see one mask."""

from dataclasses import replace

import pytest
import torch
from benchmarks import contenders, flex, measure, workloads
from benchmarks.workloads import masks
from benchmarks.workloads.problem import Problem
from torch.nn.attention.flex_attention import create_block_mask

from foveal.torch import attention

BATCH = workloads.Workload("", (640, 640), False, 4, 2, dim=8, dim_v=8, causal=False)
SMALL = {
    "tree": replace(BATCH, lengths=(600,), causal=True, sink=True, mask="small"),
    "images": replace(BATCH, lengths=(1200,), mask="images"),
    "diffusion": replace(BATCH, mask="diffusion"),
    "pack": replace(BATCH, lengths=(300, 1, 90, 309), packed=True, mask="prefixes"),
    "booleans": replace(BATCH, mask="causal"),
    "by-head": replace(BATCH, mask="sparse"),
}


@pytest.fixture(params=SMALL)
def problem(request, monkeypatch):
    tree = masks.masks.tree([300, 100, 50, 150], [-1, 0, 1, 0], 600, window=280)[0]
    monkeypatch.setitem(masks.MASKS, "small", lambda *_: tree)
    return Problem(SMALL[request.param], "cpu")


def seen_by_foveal(problem):
    """`[heads, queries, keys]` of one batch row: a bias has a gradient where a key is visible."""
    length = problem.workload.token_shape[-1]
    bias = torch.zeros(problem.workload.heads, length, length, requires_grad=True)
    options = problem.in_foveals_form()[1] | {"causal": problem.workload.causal, "bias": bias}
    tensors = problem.q, problem.k, problem.v
    _, stats = attention(*tensors, mask=problem.mask.argument, return_stats=True, **options)
    return torch.autograd.grad(stats.lse.sum(), bias)[0] > 0


def test_the_checker_follows_the_mask(problem):
    def unmasked(problem):
        return contenders.foveal(Problem(replace(problem.workload, mask=""), "cpu"))

    peers = {"foveal": contenders.foveal, "unmasked": unmasked, "sdpa": contenders.sdpa}
    records = measure.compare(problem, peers, 1)
    assert [record["status"] for record in records.values()] == ["ok", "wrong", "refused"]


def test_flex_and_the_floor_get_foveals_mask(problem):
    seen = seen_by_foveal(problem)
    assert problem.mask.pairs() == seen.sum() / len(seen)
    length = seen.shape[-1]
    ours = flex.general_block_mask(problem.mask, length)
    heads, rows = torch.arange(len(seen)), torch.arange(length)
    assert (ours.mask_mod(0, heads[:, None, None], rows[:, None], rows) == seen).all()
    count = ours.shape[1]
    theirs = create_block_mask(lambda b, h, q, k: seen[h, q, k], 1, count, length, length, "cpu")
    for mine, expected in zip(ours.as_tuple()[:-1], theirs.as_tuple()[:-1], strict=True):
        torch.testing.assert_close(mine, expected, rtol=0, atol=0)


def test_each_tree_fills_its_row():
    trees = [one for one in workloads.SUITES["masks"]() if one.name.startswith("tree")]
    assert len(trees) == 3
    for workload in trees:
        spans = masks.Masked(workload, "cpu").argument.key
        assert spans[0, -1].tolist() == [workload.tokens - 1, workload.tokens]
