"""The tables of cases through JAX: against the float64 reference, and against PyTorch's bits."""

import jax
import pytest
import torch

from foveal.jax import _launch
from harness import jax_front, tables, torch_front
from harness.case import Case, make_inputs
from test_attention_accuracy import RANDOM, once

pytestmark = pytest.mark.jax

# JAX has no strided arrays.
SMALL = [case for case in tables.SMALL if case.layout == "contiguous"]


@pytest.mark.parametrize(("case", "on"), [*once(SMALL, "cpu"), *once(SMALL, "cuda")])
def test_small(case, on):
    jax_front.check(case, on)


@pytest.mark.parametrize(
    ("case", "on"), [*once(tables.MEDIUM[::7], "cuda"), *once(tables.GRID_LIMITS, "cuda")]
)
def test_large(case, on):
    jax_front.check(case, on)


@pytest.mark.parametrize(
    ("case", "on"),
    [*once(RANDOM[:40], "cpu"), *once([*tables.DETERMINISTIC, *RANDOM[:24]], "cuda")],
)
def test_deterministic_results_are_those_of_pytorch(case, on):
    case = case.but(deterministic=True, layout="contiguous")
    inputs = make_inputs(case, on)
    ours, theirs = jax_front.run(case, inputs), torch_front.differentiate(case, inputs)

    def bits(x):
        return x.flatten().view(torch.uint8) if x.numel() else x

    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(bits(ours[name]), bits(theirs[name]))] == []


@pytest.mark.parametrize("dims", [(7, 13), (8, 3), (21, 16)])
def test_the_padding_that_a_gpu_needs_changes_nothing(monkeypatch, dims):
    monkeypatch.setitem(_launch._HEAD_MULTIPLE, "cpu", 8)
    jax.clear_caches()
    case = Case("padded-heads", tables.RAGGED, dims=dims, sink=2, dlse=True, dtype=torch.float32)
    jax_front.check(case, "cpu")
