"""The bias and its gradient beside every other option, against the float64 reference."""

import pytest
import torch

from foveal.torch import attention
from harness.bias import Bias
from harness.case import Case, dense, each, make_inputs, padded
from harness.reference import solve
from harness.tables import bias as bias_tables
from harness.tables.bias import DETERMINISTIC, MEDIUM, SMALL, in_few_kernels, random_case
from harness.tables.scores import EVERY_SCORE
from harness.torch_front import check, run

pytestmark = pytest.mark.bias

HALVES = [torch.bfloat16, torch.float16]
SEEDS = range(2000, 2050)
ON_GPU = [
    *in_few_kernels([*SMALL, *MEDIUM, *DETERMINISTIC, *(random_case(n, HALVES) for n in SEEDS)]),
    *bias_tables.SOME_SCORES,
    *bias_tables.BANDED,
]


def mostly_strictest(cases):
    """float32 shows the smallest faults, wherever the dtype is not the point."""
    for index, case in enumerate(cases):
        keep = index % 5 == 0 or case.dtype == torch.float16 or case.bias.lowest_keys
        yield case if keep else case.but(dtype=torch.float32)


@each(
    [
        *mostly_strictest(SMALL),
        *(random_case(seed, [*HALVES, torch.float32, torch.float64]) for seed in SEEDS[:40]),
    ]
)
def test_on_a_cpu(case):
    check(case, "cpu")


@pytest.mark.gpu
@each(ON_GPU)
def test_on_a_gpu(case):
    check(case, "cuda")


@pytest.mark.gpu
@pytest.mark.sanitize
@each(in_few_kernels(bias_tables.SANITIZED))
def test_each_kernel(case):
    check(case, "cuda")


@pytest.mark.parametrize("axes", ["bhqk", "1hqk", "b11k", "h11"])
def test_float64_keeps_its_precision(axes):
    case = Case("float64", padded(150, [150, 67]), dtype=torch.float64, sink=2, dlse=True)
    case = case.but(bias=Bias(axes), **EVERY_SCORE)
    inputs = make_inputs(case, "cpu")
    torch.testing.assert_close(run(case, inputs), solve(case, inputs).exact, rtol=1e-12, atol=1e-12)


def test_a_float32_bias_is_not_rounded_to_the_dtype_of_q(device):
    """Softmax ignores a constant, but beside 512, bfloat16 has no bits left for the rest."""
    case = Case("not-rounded", dense(2, 140), bias=Bias("1hqk", float32=True))
    inputs = make_inputs(case, device)
    expected = run(case, inputs)
    inputs.bias += 512
    found = run(case, inputs)
    torch.testing.assert_close(found["lse"] - 512, expected["lse"], rtol=0, atol=1e-3)
    for name in ("out", "dq", "dk", "dv", "dbias"):
        assert (found[name] - expected[name]).norm() < 0.01 * expected[name].norm(), name


def test_values_worked_out_by_hand():
    """The logits are 2 * tanh(3 / 2) + 1 and 2 * tanh(-1 / 2) + 4."""
    q, k, v = (torch.tensor(x)[:, None, None] for x in ([1.0], [3.0, -1.0], [1.0, 10.0]))
    bias = torch.tensor([1.0, 4.0], requires_grad=True)
    out, stats = attention(q, k, v, softcap=2, bias=bias, return_stats=True)
    out.backward()
    found = [*(x.item() for x in (out, *stats)), *bias.grad.tolist()]
    assert found == pytest.approx([6.093822, 3.644962, 3.075766, -2.210819, 2.210819], abs=1e-4)
