"""The ring steps of context parallelism on a GPU, in every layout and on up to eight ranks."""

import math
import time
from threading import Lock

import pytest
import torch

from foveal.torch import ContextParallel, attention
from foveal.torch._operator import launch
from harness import kernels
from harness.accuracy import assert_accurate
from harness.ranks import differentiate_across
from harness.tables.parallel import MASKED_ON_GPU, ON_GPU, SELECTED_ON_GPU, holders_of, layouts_of
from harness.threads import run_threads

WAYS = [(3, "p2p"), (4, "all_gather"), (8, "p2p"), (2, "all_gather"), (5, "p2p")]
SANITIZED = ("everything", "everything-batched", "odd-sizes", "long-kept", "fused-64")
SANITIZED += ("scattered", "everything-booleans", "wide", "wide-in-keys")


def check(case, device, ranks, **way):
    found = run_threads(ranks, lambda: differentiate_across(case, None, device, **way))
    assert_accurate(case.but(name=f"{case.name} on {ranks} ranks, {way}"), *found[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("ring_cases", [[case] for case in ON_GPU], ids=lambda x: x[0].name)
def test_every_layout(ring_cases):
    (case,) = ring_cases
    for turn, layout in enumerate(layouts_of(case), ON_GPU.index(case)):
        ranks, strategy = WAYS[turn % len(WAYS)]
        check(case, "cuda", ranks, strategy=strategy, layout=layout)


@pytest.mark.gpu
@pytest.mark.parametrize("ring_cases", [[x] for x in MASKED_ON_GPU], ids=lambda x: x[0].name)
def test_masks_in_every_layout(ring_cases):
    """If cp holds the spans, queries never meet some keys that the other rules show them."""
    (case,) = ring_cases
    for turn, layout in enumerate(layouts_of(case), MASKED_ON_GPU.index(case)):
        ranks, strategy = WAYS[turn % len(WAYS)]
        held = turn % 3 > 0 and True in holders_of(case)
        check(case, "cuda", ranks, strategy=strategy, layout=layout, held=held)


@pytest.mark.gpu
@pytest.mark.select
@pytest.mark.parametrize("ring_cases", [[x] for x in SELECTED_ON_GPU], ids=lambda x: x[0].name)
def test_selections_in_every_layout(ring_cases):
    (case,) = ring_cases
    for turn, layout in enumerate(layouts_of(case), SELECTED_ON_GPU.index(case)):
        ranks, strategy = WAYS[turn % len(WAYS)]
        check(case, "cuda", ranks, strategy=strategy, layout=layout)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "ring_cases", [[x for x in ON_GPU + MASKED_ON_GPU if x.name in SANITIZED]], ids=[""]
)
def test_under_a_sanitizer(ring_cases):
    for case in ring_cases:
        for held in holders_of(case):
            check(case, "cuda", 2, strategy="p2p", layout="zigzag", held=held)


def test_a_nan_logit_stays_in_its_row_and_head(device):
    def one_rank():
        cp = ContextParallel([300], layout="zigzag")
        q, k, v = torch.ones(3, 300, 2, 64, dtype=torch.bfloat16, device=device)
        q[290, 1] = math.nan
        out, stats = attention(*map(cp.shard, (q, k, v)), causal=True, cp=cp, return_stats=True)
        return cp.unshard(out), stats.max_logit

    for out, max_logit in run_threads(3, one_rank):
        assert out.isnan().any(-1).nonzero().tolist() == [[290, 1]]
        assert max_logit.isnan().tolist() == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "portable"])
def test_a_ring_step_leaves_whole_sms_free(backend, monkeypatch):
    """A small call stands in for NCCL. On Hopper, its kernel needs all of an SM's shared memory."""
    small = torch.ones(8, 1, 64, dtype=torch.bfloat16, device="cuda")
    step, lock, beside, overtook = launch.forward_ring_step, Lock(), torch.cuda.Stream(), []

    def probe():
        with torch.cuda.stream(beside):
            attention(small, small, small, backend=fastest)
        beside.synchronize()

    def probed_step(*arguments):
        with lock:
            torch.cuda.synchronize()
            step(*arguments)
            ended = torch.cuda.current_stream().record_event()
            time.sleep(0.01)  # For the step to get past its planning kernels.
            probe()
            overtook.append(not ended.query())

    def one_rank():
        x = torch.randn(2**16, 32, 128, dtype=torch.bfloat16, device="cuda")
        attention(x, x, x, cp=ContextParallel([2**17], strategy="p2p"), backend=backend)

    fastest = "hopper" if kernels.target(portable=True) == "sm_90" else None
    probe()
    monkeypatch.setattr(launch, "forward_ring_step", probed_step)
    run_threads(2, one_rank)
    assert len(overtook) >= 4
    assert any(overtook)  # Another process on the GPU can delay a probe.
