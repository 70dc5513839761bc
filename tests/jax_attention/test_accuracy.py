"""The tables of cases through JAX: against the float64 reference, and against PyTorch's bits."""

import jax
import pytest
import torch

from attention import test_bias as test_attention_bias
from attention import test_scores as test_attention_scores
from attention.test_accuracy import HALVES, RANDOM, once
from attention.test_fp8 import on as on_device
from foveal.jax._operator import launch
from harness import jax_front, torch_front
from harness.accuracy import assert_accurate
from harness.case import Case, make_inputs
from harness.tables import bias as bias_tables
from harness.tables import masks as mask_tables
from harness.tables import plain as tables
from harness.tables import raw_max_logit as raw_tables
from harness.tables import scores as score_tables
from harness.tables import wide as wide_tables

pytestmark = pytest.mark.jax

# JAX has no strided arrays.
SMALL = [case for case in tables.SMALL if case.layout == "contiguous"]


@pytest.mark.parametrize(("case", "on"), [*once(SMALL, "cpu"), *once(SMALL, "cuda")])
def test_small(case, on):
    jax_front.check(case, on)


@pytest.mark.parametrize(
    ("case", "on"), list(once([*tables.MEDIUM, *tables.GRID_LIMITS, *RANDOM], "cuda"))
)
def test_large_and_random(case, on):
    jax_front.check(case.but(layout="contiguous"), on)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [*test_attention_scores.ON_GPU, *test_attention_bias.ON_GPU], ids=lambda case: case.name
)
def test_score_options_and_bias(case):
    jax_front.check(case.but(layout="contiguous"), "cuda")


@pytest.mark.parametrize(
    ("case", "where"),
    [
        *on_device("cpu", raw_tables.SMALL[::4] + raw_tables.SMALL[1::4]),
        *on_device("cuda", raw_tables.SMALL),
    ],
)
def test_raw_max_logit(case, where):
    jax_front.check(case, where)


@pytest.mark.mask
@pytest.mark.parametrize(
    ("case", "where"),
    [
        *on_device("cpu", mask_tables.SMALL[::17]),
        *on_device("cuda", mask_tables.SMALL[::3] + mask_tables.LARGE[::6]),
    ],
)
def test_mask(case, where):
    jax_front.check(case.but(layout="contiguous"), where)


@pytest.mark.parametrize(
    ("case", "where"),
    [
        *on_device("cpu", wide_tables.IN_KEYS[1::4]),
        *on_device("cuda", wide_tables.SMALL[::3] + wide_tables.IN_KEYS[5:7]),
    ],
)
def test_wide_heads_and_values_in_keys(case, where):
    jax_front.check(case, where)


def with_scores(on):
    dtypes = HALVES if on == "cuda" else [*HALVES, torch.float32, torch.float64]
    scored = [
        *score_tables.EDGES[len(tables.MASKS) :],
        *(score_tables.random_case(n, dtypes) for n in range(10)),
    ]
    biased = [*bias_tables.SMALL[::5], *(bias_tables.random_case(n, dtypes) for n in range(15))]
    biased += [case for case in bias_tables.SMALL if case.name == "bias-sink-and-window"]
    if on == "cuda":
        scored, biased = score_tables.in_few_kernels(scored), bias_tables.in_few_kernels(biased)
    marks = [pytest.mark.gpu] if on == "cuda" else []
    for cases, mark in ((scored, pytest.mark.scores), (biased, pytest.mark.bias)):
        for case in cases:
            yield pytest.param(case, on, id=f"{on}-{case.name}", marks=[*marks, mark])


@pytest.mark.parametrize(
    ("case", "on"),
    [
        *once(RANDOM[:40], "cpu"),
        *once([*tables.DETERMINISTIC, *RANDOM[:24]], "cuda"),
        *with_scores("cpu"),
        *with_scores("cuda"),
    ],
)
def test_deterministic_results_are_those_of_pytorch(case, on):
    case = case.but(deterministic=True, layout="contiguous")
    inputs = make_inputs(case, on)
    ours, theirs = jax_front.run(case, inputs), torch_front.differentiate(case, inputs)

    def bits(x):
        return x.flatten().view(torch.uint8) if x.numel() else x

    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(bits(ours[name]), bits(theirs[name]))] == []
    assert_accurate(case, inputs, ours)


@pytest.mark.parametrize("dims", [(7, 13), (8, 3), (21, 16)])
def test_the_padding_that_a_gpu_needs_changes_nothing(monkeypatch, dims):
    monkeypatch.setitem(launch._HEAD_MULTIPLE, "cpu", 8)
    jax.clear_caches()
    case = Case("padded-heads", tables.RAGGED, dims=dims, sink=2, dlse=True, dtype=torch.float32)
    jax_front.check(case, "cpu")
