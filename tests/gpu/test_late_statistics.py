"""On Hopper, the pass over the keys starts while a few SMs still write most heads' statistics."""

import pytest
import torch

from harness.accuracy import assert_accurate
from harness.case import Case, each, make_inputs, padded
from harness.torch_front import run

# So few items, in rows so near the end, that the pass would overtake the statistics.
_ROWS = Case("", padded(2304, [0, 0, 0, 0, 0, 0, 31, 900]), causal=True, sink=2)
_ODD = padded(2305, [0, 0, 0, 0, 0, 900, 2305])  # An early and a late head share a sector.
CASES = [
    _ROWS.but(name="fused-d64", dims=(64, 64), heads=(32, 16)),
    _ROWS.but(name="fused-d128", queries=_ODD, dims=(128, 128), heads=(9, 9)),
    _ROWS.but(name="stored-d192", dims=(192, 128), heads=(16, 16)),
    _ROWS.but(name="stored-d256", dims=(256, 256), heads=(16, 16)),
    _ROWS.but(name="stored-d512", dims=(512, 512), heads=(8, 8)),
]


@pytest.mark.gpu
@each(CASES)
def test_the_pass_waits_for_the_heads_that_it_reaches(case):
    """A CUDA graph leaves no gaps between the launches, in which the statistics could finish."""
    inputs = make_inputs(case, "cuda")
    run(case, inputs)  # Loads the kernels.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(case, inputs)
    graph.replay()
    assert_accurate(case, inputs, results)
