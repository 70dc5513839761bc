"""`mask`, as spans and as booleans, beside every other option, against the float64 reference."""

import pytest
import torch

from attention.test_fp8 import on
from harness.tables import masks as tables
from harness.torch_front import check

pytestmark = pytest.mark.mask

RANDOM = [tables.random_case(seed) for seed in range(3000, 3080)]


def strictest(cases):
    """float32 shows the smallest faults, wherever the dtype is not the point."""
    for index, case in enumerate(cases):
        keep = index % 5 == 0 or case.dtype == torch.float16 or case.fp8
        yield case if keep else case.but(dtype=torch.float32)


@pytest.mark.parametrize(
    ("case", "where"),
    [*on("cpu", strictest(tables.SMALL + RANDOM[:20])), *on("cuda", tables.SMALL + RANDOM)],
)
def test_small_mask(case, where):
    check(case, where)


@pytest.mark.parametrize(("case", "where"), on("cuda", tables.LARGE))
def test_large_mask(case, where):
    check(case, where)


@pytest.mark.sanitize
@pytest.mark.parametrize(("case", "where"), on("cuda", tables.SANITIZED))
def test_each_mask_kernel(case, where):
    check(case, where)
