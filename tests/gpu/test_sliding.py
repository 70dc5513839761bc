"""Hopper's kernels for short windows. The tests of accuracy run the same cases."""

import pytest
import torch

from harness import kernels
from harness.case import each, make_inputs
from harness.tables import strips
from harness.tables.sliding import NEAR_MISSES, SERVED
from harness.torch_front import differentiate


@pytest.mark.gpu
@pytest.mark.parametrize("case", SERVED + NEAR_MISSES, ids=lambda case: case.name)
def test_the_cases_reach_the_pass_that_they_are_for(case):
    inputs = make_inputs(case, "cuda")
    launched = kernels.launched_by(lambda: differentiate(case, inputs))
    slides = case in SERVED and kernels.target() == "sm_90a"
    assert launched & {"foveal_forward", "foveal_sliding_forward"}
    assert ("foveal_sliding_gradients" in launched) == slides


@pytest.mark.gpu
@each(strips.SERVED + strips.NEAR_MISSES)
def test_the_cases_reach_the_forward_that_they_are_for(case):
    inputs = make_inputs(case, "cuda")
    launched = kernels.launched_by(lambda: differentiate(case, inputs))
    slides = case in strips.SERVED and kernels.target() == "sm_90a"
    assert ("foveal_sliding_forward" in launched) == slides
    assert ("foveal_forward" in launched) != slides


@pytest.mark.gpu
@pytest.mark.parametrize("case", SERVED[1:4], ids=lambda case: case.name)
def test_nan_stays_with_its_key_head(case):
    """A block walks from one key head to the next, and a tile can reach into the next group."""
    inputs = make_inputs(case, "cuda")
    clean = differentiate(case, inputs)
    group = case.heads[0] // case.heads[1]
    for x, heads in ((inputs.q, group), (inputs.dout, group), (inputs.k, 1), (inputs.v, 1)):
        x[..., heads : 2 * heads, :] = torch.nan
    found = differentiate(case, inputs)
    for name, heads in (("dq", group), ("dk", 1), ("dv", 1)):
        for others in (slice(heads), slice(2 * heads, None)):
            assert torch.equal(found[name][..., others, :], clean[name][..., others, :]), name
        assert found[name][..., heads, :].isnan().any()
