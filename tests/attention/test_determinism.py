"""Bitwise repeatable results, by the option and by PyTorch's switch."""

import contextlib

import pytest
import torch

from foveal import _core
from foveal.torch import attention
from harness.bias import Bias
from harness.case import Case, make_inputs, padded
from harness.tables import bias as bias_tables
from harness.tables import masks as mask_tables
from harness.tables import sliding, stored_ds
from harness.tables.plain import DETERMINISTIC
from harness.torch_front import differentiate


@contextlib.contextmanager
def switch(on):
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def changed_results(case, inputs, runs, disturb=lambda run: None):
    """The names of the results in which any run differs from the first. Only the end waits."""
    first = differentiate(case, inputs)
    changes = []
    for run in range(1, runs):
        disturb(run)
        results = differentiate(case, inputs)
        changes += [
            (x.view(torch.uint8) != first[n].view(torch.uint8)).any() for n, x in results.items()
        ]
    assert list(first) == [
        "out",
        "lse",
        "max_logit",
        "dq",
        "dk",
        "dv",
        "dsink",
    ] + case.with_dbias * ["dbias"]
    changed = torch.stack(changes).view(-1, len(first)).any(0).tolist()
    return [name for name, flag in zip(first, changed, strict=True) if flag]


@pytest.fixture
def competitor():
    """Queues a product of varying size on another stream, so that blocks start in another order."""
    stream = torch.cuda.Stream()
    matrix = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
    stream.wait_stream(torch.cuda.current_stream())

    def disturb(run):
        with torch.cuda.stream(stream):
            matrix[: 512 * (1 + run % 8)] @ matrix

    yield disturb
    stream.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *DETERMINISTIC,
        *(
            x
            for table in (bias_tables, mask_tables, sliding, stored_ds)
            for x in table.DETERMINISTIC
        ),
    ],
    ids=lambda case: case.name,
)
def test_200_runs_agree_beside_a_competing_stream(case, competitor):
    case = case.but(dlse=True)
    assert changed_results(case, make_inputs(case, "cuda"), 200, competitor) == []


@pytest.mark.gpu
def test_runs_agree_under_the_switch_alone():
    case = DETERMINISTIC[0].but(deterministic=False)
    inputs = make_inputs(case, "cuda")
    with switch(True):
        assert changed_results(case, inputs, 50) == []


@pytest.mark.parametrize("case", DETERMINISTIC[2::3], ids=lambda case: case.name)
def test_runs_agree_on_a_cpu(case):
    case = case.but(dtype=torch.float32, dlse=True)
    assert changed_results(case, make_inputs(case, "cpu"), 4) == []


@pytest.mark.parametrize("axes", ["1hqk", "qk", "b11k", "h11"])
def test_200_runs_agree_for_any_number_of_cpu_threads(axes):
    case = Case("threads", padded(200, [200, 140]), heads=(4, 2), dims=(4, 4), dtype=torch.float32)
    case = case.but(window=(150, 20), sink=5, dlse=True, dropout=0.1, bias=Bias(axes))
    inputs, before = make_inputs(case, "cpu"), torch.get_num_threads()
    try:
        changed = changed_results(case, inputs, 200, lambda n: torch.set_num_threads(1 + n // 50))
    finally:
        torch.set_num_threads(before)
    assert changed == []


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("option", "switched"), [(False, False), (True, False), (False, True)])
def test_the_backward_reads_the_option_and_the_switch(monkeypatch, compiled, option, switched):
    asked = []

    class Problem(_core.Problem):
        def __init__(self, inputs, options, ring_step):
            super().__init__(inputs, options, ring_step)
            asked.append(options.deterministic)

    monkeypatch.setattr(_core, "Problem", Problem)
    torch._dynamo.reset()
    function = (
        torch.compile(attention, backend="aot_eager", fullgraph=True) if compiled else attention
    )
    q = torch.ones(5, 2, 3, requires_grad=True)
    # A compiled backward pass refuses a switch that its forward pass did not see.
    with switch(switched and compiled):
        out = function(q, q, q, deterministic=option)
    with switch(switched):
        out.sum().backward()
    assert asked[-1] is (option or switched)
