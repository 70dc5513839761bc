"""Context parallelism in PyTorch over NCCL, on four processes that share a GPU."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from context_parallel import test_dispatch
from context_parallel.test_ranks import (
    RANKS,
    all_ways,
    check,
    every_mask,
    fp8_rounds_alike_on_every_rank,
    made_in_a_data_loader,
    on_all_ranks,
)
from foveal.torch import ContextParallel, attention
from harness.case import dense, make_inputs
from harness.ranks import differentiate_across, run_ranks
from harness.tables import parallel as tables
from harness.tables.parallel import EVERYTHING


def can_run(case, ranks, strategy):
    """Ulysses deals out whole heads."""
    return case.heads[0] % {"a2a": ranks, "a2a+p2p": 2}.get(strategy, 1) == 0


def on_a_gpu(cases):
    """Every strategy on every rank count takes every sixth case that it can, with the layouts in
    turn. Processes take turns on the GPU, so test_steps.py runs the whole table in threads.
    """
    failures = []
    for shift, (ranks, way) in enumerate(all_ways()):
        runnable = [case for case in cases if way and can_run(case, ranks, way["strategy"])]
        for index, case in enumerate(runnable):
            if (index + shift) % 6 and index > 0:
                continue
            layouts = tables.layouts_of(case)
            try:
                check(
                    case,
                    ranks,
                    device="cuda",
                    layout=layouts[(index + shift // 3) % len(layouts)],
                    **way,
                )
            except pytest.fail.Exception as failure:  # Only the judge fails, so all can go on.
                failures.append(str(failure))
            except Exception as error:
                error.add_note(f"{case.name} on {ranks} ranks, {way['strategy']}")
                raise
    assert not failures, "\n".join(failures)


def determinism_on_a_gpu():
    case = tables.LONG_HIDDEN
    for way in on_all_ranks():
        first, second = (differentiate_across(case, device="cuda", **way)[1] for _ in range(2))
        assert_close(first, second, rtol=0, atol=0)


def disagreement_on_a_gpu():
    cp = ContextParallel([128])
    q = make_inputs(EVERYTHING.but(queries=dense(32), dims=(64, 64), bias=None), "cuda").q
    with pytest.raises(ValueError, match="disagree on causal"):
        attention(q, q, q, causal=dist.get_rank() == 0, cp=cp)


def a_step_does_not_wait_for_queued_compute():
    """Each step makes its own ContextParallel, as packed training does. Its positions take 128 KiB,
    which is more than the driver copies from pageable memory without waiting."""
    lengths = [1000, 24] * 64
    tokens = torch.arange(sum(lengths))
    whole = torch.randn(3, len(tokens), 8, 64, device="cuda", dtype=torch.bfloat16)

    def step(way):
        cp = ContextParallel(lengths, layout="zigzag", **way)
        cp.shard(tokens)
        leaves = [cp.shard(x).requires_grad_() for x in whole]
        out, _ = attention(*leaves, causal=True, return_stats=True, cp=cp)
        torch.autograd.grad(out, leaves, torch.ones_like(out))

    def waits(way):
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)  # Clock cycles: a second or more.
        queued = torch.cuda.current_stream().record_event()
        step(way)
        return queued.query()

    waited = []
    for way in on_all_ranks():
        step(way)  # Loads the kernels and connects the ranks.
        # The allocators grow the first time that the host runs ahead, which is no steady state.
        somewhere = torch.tensor([waits(way)], device="cuda").int()
        dist.all_reduce(somewhere)
        if somewhere.item() and waits(way):
            waited.append(way["strategy"])
    assert not waited


@pytest.mark.gpu
@pytest.mark.parametrize("ring_cases", [tables.ON_GPU + tables.MASKED_ON_GPU[:1]], ids=[""])
def test_on_nccl(tmp_path, monkeypatch, ring_cases):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # As Megatron requires.
    scenarios = [partial(on_a_gpu, ring_cases[:-1]), partial(every_mask, ring_cases[-1:], "cuda")]
    scenarios += [determinism_on_a_gpu, disagreement_on_a_gpu]
    scenarios.append(partial(fp8_rounds_alike_on_every_rank, "cuda", torch.bfloat16))
    scenarios += [a_step_does_not_wait_for_queued_compute, partial(made_in_a_data_loader, "cuda")]
    run_ranks(RANKS, "nccl", tmp_path, scenarios + test_dispatch.ON_NCCL)
