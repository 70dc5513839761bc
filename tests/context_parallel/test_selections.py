"""`select` across ranks in PyTorch. test_ranks.py runs `ON_GLOO` on its four processes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from context_parallel import test_dispatch
from context_parallel.test_dispatch import BY_HEAD, BY_ROW, compiled, mesh_of, spread, ways
from context_parallel.test_masks import TOKENS, results
from foveal.torch import ContextParallel, Selection, attention


def random_indices(*shape, blocks):
    """`shape` ends with K."""
    scores = torch.rand(*shape[:-1], blocks, generator=torch.Generator().manual_seed(0))
    return scores.topk(shape[-1]).indices - 1


def dtensors_take_their_own_lists():
    """Ranks may share a key head, or have it alone, and lists may serve one key head or all."""
    line, grid = mesh_of(4), mesh_of(2, 2)
    for mesh, placements, kv_heads, groups in [
        (line, [BY_HEAD], 4, 4),
        (line, [BY_HEAD], 6, 6),
        (line, [BY_HEAD], 6, 1),
        (line, [BY_HEAD], 1, 1),
        (grid, [BY_ROW, BY_HEAD], 2, 2),
        (grid, [BY_ROW, BY_HEAD], 2, 1),
    ]:
        tensors, indices = (
            test_dispatch.operands(kv_heads),
            random_indices(3, 5, groups, 3, blocks=7),
        )
        expected = test_dispatch.results(tensors, select=Selection(indices, 2, 2))
        given = tensors | {name: spread(tensors[name], mesh, placements) for name in "qkv"}
        for own in (indices, spread(indices, mesh, [Shard(0)] * mesh.ndim)):
            assert_close(test_dispatch.results(given, select=Selection(own, 2, 2)), expected)


def a_selection_is_compiled_through_cp():
    for way, groups in zip(ways()[2:], (4, 1), strict=True):
        cp = ContextParallel([TOKENS], **way)
        own = random_indices(4, 3, groups, 6, blocks=20)[dist.get_rank()]
        whole = cp.unshard(own.repeat_interleave(4, 0)[: cp.rows])
        found = results(cp, function=compiled(attention), select=Selection(own, 2, 4))
        assert_close(found, results(None, select=Selection(whole, 2)))


def invariant_results_are_those_of_one_rank():
    cp, indices = ContextParallel([TOKENS], strategy="a2a"), random_indices(TOKENS, 4, 6, blocks=20)
    found = results(cp, invariant=True, select=Selection(cp.shard(indices), 2))
    expected = results(None, invariant=True, select=Selection(indices, 2))
    assert torch.equal(found[0], expected[0])
    assert_close(found, expected)


def mistakes_with_selections():
    odd = dist.get_rank() == 3
    for way in ways():
        cp = ContextParallel([TOKENS], **way)
        q, indices = torch.ones(cp.rows, 4, 8), random_indices(cp.rows, 1, 3, blocks=9)
        attend, repeated = partial(attention, q, q, q, cp=cp), indices.clone()
        repeated[2] = 5
        for select, message in [
            (Selection(repeated if odd else indices), "repeats 5" if odd else "another rank"),
            (Selection(indices, 1 + odd), "disagree on key_block"),
            (Selection(indices) if odd else None, r"disagree on select\.indices"),
            (Selection(indices.repeat(4, 1, 1)[:TOKENS]), r"expected \[10\] and then"),
        ]:
            with pytest.raises(ValueError, match=message):
                attend(select=select)
    with pytest.raises(Exception, match=r"select.indices has shape \[10, 3, 3\]"):
        compiled(attend)(select=Selection(indices.repeat(1, 3, 1)))


ON_GLOO = [
    dtensors_take_their_own_lists,
    a_selection_is_compiled_through_cp,
    invariant_results_are_those_of_one_rank,
    mistakes_with_selections,
]
