"""Heads wider than 256."""

import pytest

from attention.test_fp8 import on
from harness.tables.wide import MEDIUM, SANITIZED, SMALL
from harness.torch_front import check


@pytest.mark.parametrize(("case", "where"), [*on("cpu", SMALL), *on("cuda", SMALL + MEDIUM)])
def test_against_the_reference(case, where):
    check(case, where)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("case", SANITIZED, ids=lambda case: case.name)
def test_each_kernel(case):
    check(case, "cuda")
