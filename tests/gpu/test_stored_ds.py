"""Hopper's backward with stored dS. The tests of accuracy run the same cases."""

import pytest
import torch

from harness import kernels
from harness.accuracy import assert_accurate
from harness.case import each, make_inputs, packed
from harness.tables.stored_ds import ALL
from harness.torch_front import differentiate, run

pytestmark = pytest.mark.gpu


def named(*names):
    return each([case for case in ALL if case.name.removeprefix("stored-") in names])


@each(ALL)
def test_the_cases_reach_the_pass_that_they_are_for(case):
    inputs = make_inputs(case, "cuda")
    launched = kernels.launched_by(lambda: differentiate(case, inputs))
    on_hopper = kernels.target() == "sm_90a"
    assert ("foveal_stored_dq" in launched) == on_hopper
    assert ("foveal_sum_stored_ds" in launched) == (on_hopper and case.with_dbias)


@named("pack", "ids", "parts", "bias-batch")
def test_nan_stays_with_its_key_head(case):
    """Each round finds the dS of other heads in the memory that it is about to use."""
    case = case.but(deterministic=True)
    inputs = make_inputs(case, "cuda")
    clean = differentiate(case, inputs)
    group = case.heads[0] // case.heads[1]
    inputs.dout[..., :group, :] = torch.nan
    found = differentiate(case, inputs)
    for name, heads in (("dq", group), ("dk", 1), ("dv", 1)):
        assert torch.equal(found[name][..., heads:, :], clean[name][..., heads:, :]), name
        assert found[name][..., 0, :].isnan().any()


@named("pack")
def test_a_cuda_graph_follows_new_lengths(case):
    """The planner takes stored dS, then the two passes, finds a fault, and takes fewer rounds."""
    packs = ([2700, 2177, 1, 722], [5597, 1, 1, 1], [3000, -100, 2000, 700], [1400] * 4)
    case = case.but(queries=packed(packs[0]), heads=(32, 32))
    static = make_inputs(case, "cuda")
    run(case, static)  # Loads the kernels.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(case, static)
    for lengths in packs:
        side = packed(lengths)
        static.documents["cu_seqlens"].copy_(torch.tensor(side.cu_seqlens))
        graph.replay()
        if min(lengths) < 0:
            assert all(results[name].isnan().all() for name in ("dq", "dk", "dv"))
        else:
            assert_accurate(case.but(queries=side), static, results)
