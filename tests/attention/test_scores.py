"""Softcap, ALiBi and dropout beside every other option, against the float64 reference."""

import pytest
import torch

from foveal.torch import attention
from harness.case import Case, dense, each, make_inputs
from harness.reference import solve
from harness.tables import scores as score_tables
from harness.tables.plain import RAGGED
from harness.tables.scores import EDGES, EVERY_SCORE, MEDIUM, PAIRS, in_few_kernels, random_case
from harness.torch_front import check, run

pytestmark = pytest.mark.scores

HALVES = [torch.bfloat16, torch.float16]
SEEDS = range(1000, 1080)
ON_GPU = in_few_kernels([*PAIRS, *EDGES, *MEDIUM, *(random_case(seed, HALVES) for seed in SEEDS)])


def strictest(case):
    """float32 shows the smallest faults, wherever the dtype is not the point."""
    return case.but(dtype=torch.float32) if case.dtype == torch.bfloat16 else case


@each(
    [
        *map(strictest, PAIRS + EDGES),
        *(random_case(seed, [*HALVES, torch.float32, torch.float64]) for seed in SEEDS[:50]),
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
@each(score_tables.SANITIZED)
def test_each_kernel(case):
    check(case, "cuda")


@pytest.mark.parametrize("softcap", [1e-6, 0.3, 4.0, 1e6])
def test_float64_keeps_its_precision(softcap):
    case = Case("float64", RAGGED, dtype=torch.float64, sink=2, dlse=True, **EVERY_SCORE)
    case = case.but(softcap=softcap)
    inputs = make_inputs(case, "cpu")
    torch.testing.assert_close(run(case, inputs), solve(case, inputs).exact, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("softcap", [1e-3, 1e6])
def test_extreme_caps_in_float32(softcap):
    check(Case("extreme-cap", RAGGED, dtype=torch.float32, softcap=softcap), "cpu")


def test_values_worked_out_by_hand():
    """The scores are 2 * tanh(3 / 2) - 0.5 and 2 * tanh(-1 / 2), beside a sink of 4."""
    q, k, v = (torch.tensor(x)[:, None, None] for x in ([1.0], [3.0, -1.0], [1.0, 10.0]))
    options = {"softcap": 2, "alibi": torch.tensor([0.5]), "sink": torch.tensor([4.0])}
    out, stats = attention(q, k, v, return_stats=True, **options)
    found = [x.item() for x in (out, *stats)]
    assert found == pytest.approx([0.130755, 4.072476, 1.310297], abs=1e-5)


def test_slopes_take_any_float_dtype_and_stride_and_get_no_gradient():
    q = make_inputs(Case("slopes", dense(9)), "cpu").q.requires_grad_()
    slopes = (torch.arange(8, dtype=torch.float16) / 8).requires_grad_()
    with pytest.warns(UserWarning, match="no gradient"):
        out = attention(q, q, q, alibi=slopes[::2])
    out.sum().backward()
    assert slopes.grad is None
    assert torch.equal(out, attention(q, q, q, alibi=torch.arange(4) / 4))


@pytest.mark.parametrize(("gain", "shift"), [(0.25, 1.0), (0.25, 1.3), (1, 1.3)])
def test_the_derivative_of_a_saturated_softcap_in_float32(gain, shift):
    case = Case("saturated", dense(2, 131), causal=True, softcap=2.0, gain=gain, shift=shift)
    check(case.but(dtype=torch.float32), "cpu")
