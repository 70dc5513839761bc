"""`select` under context parallelism in JAX, inside `shard_map` and on whole arrays."""

import jax
import numpy as np
import pytest

from context_parallel.test_jax import TOKENS, assert_close, check, gradient_of, inside, operands
from context_parallel.test_jax_on_mesh import AUTO, EXPLICIT, make_mesh
from foveal.jax import ContextParallel, Selection, attention
from harness.tables.parallel import SELECTED

pytestmark = [pytest.mark.jax, pytest.mark.select]


@pytest.mark.parametrize(
    ("name", "ranks", "strategy", "layout"),
    [
        ("everything-selected", 3, "p2p", "striped"),
        ("everything-selected", (2, 2), "a2a+p2p", "zigzag"),
        ("one-list-for-all-heads", 2, "all_gather", "contiguous"),
        ("blocks-by-head", 4, "a2a", "zigzag"),
    ],
    ids=str,
)
def test_each_strategy(name, ranks, strategy, layout):
    """Each case is a program to compile, so the PyTorch tests have the whole table."""
    check(next(case for case in SELECTED if case.name == name), ranks, strategy, layout)


@pytest.mark.parametrize(
    ("kind", "strategy", "query_block", "groups"),
    [(AUTO, "p2p", 2, 4), (EXPLICIT, "a2a", 4, 1), (AUTO, "p2p", 32, 1)],
)
def test_lists_of_whole_arrays_follow_the_sharded_rows(kind, strategy, query_block, groups):
    """Each device has 16 rows, so the last size of block spans both."""
    mesh = make_mesh(kind, kind)
    cp = ContextParallel(TOKENS, axis_name="cp", strategy=strategy, multiple_of=8, mesh=mesh)
    order = np.random.default_rng(0).random((32 // query_block, groups, 17)).argsort()
    indices = (order[..., :6] - 1).astype(np.int32)

    def call(*whole):
        out = attention(*map(cp.shard, whole), select=Selection(indices, 2, query_block), cp=cp)
        return cp.unshard(out)

    with jax.set_mesh(mesh):
        by_row = np.asarray(cp.unshard(indices.repeat(query_block, 0)))
        found = gradient_of(call)(*operands())
    assert_close(found, gradient_of(attention, select=Selection(by_row, 2))(*operands()))


def test_lists_for_all_rows_are_refused_on_a_device():
    with pytest.raises(ValueError, match=r"select.indices has shape .* expected \[15\] and then"):
        inside(select=Selection(np.zeros((TOKENS, 1, 1), np.int32)))
