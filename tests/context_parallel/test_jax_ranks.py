"""Context parallelism in JAX on a GPU: processes share it, and meet over loopback."""

from functools import partial

import jax
import pytest
from jax.sharding import AxisType

from context_parallel import test_jax as test_jax_parallel
from harness.jax_ranks import run_jax_ranks
from harness.tables.parallel import MASKED_ON_GPU, ON_GPU, holders_of

pytestmark = [pytest.mark.gpu, pytest.mark.jax]

RANKS = 2
WAYS = {
    "everything": ("p2p", "balanced"),
    "everything-batched": ("all_gather", "striped"),
    "everything-fp8": ("p2p", "zigzag"),
    "odd-sizes": ("p2p", "zigzag"),
    "long-kept": ("p2p", "zigzag"),
    "everything-spans": ("p2p", "zigzag"),
    "uneven": ("a2a", "contiguous"),
}


def one_rank(cases):
    mesh = jax.make_mesh((RANKS,), ("cp",), (AxisType.Auto,))
    for case in cases:
        test_jax_parallel.check(case, RANKS, *WAYS[case.name], mesh=mesh, held=holders_of(case)[0])


@pytest.mark.parametrize(
    "ring_cases", [[x for x in ON_GPU + MASKED_ON_GPU if x.name in WAYS]], ids=[""]
)
def test_on_nccl(ring_cases):
    run_jax_ranks(RANKS, partial(one_rank, ring_cases))


def one_of_four_ranks(case):
    mesh = jax.make_mesh((2, 2), test_jax_parallel.PAIR, (AxisType.Auto,) * 2)
    test_jax_parallel.check(case, (2, 2), "a2a+p2p", "zigzag", mesh=mesh)


def test_heads_and_ring_together_on_nccl():
    (case,) = (x for x in ON_GPU if x.name == "everything")
    run_jax_ranks(4, partial(one_of_four_ranks, case))
