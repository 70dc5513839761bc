"""Each builder against its definition, pair by pair, in both front ends."""

import functools
import importlib
import itertools
import random
import sys

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

TOKENS = 24


@pytest.fixture(params=["torch", pytest.param("jax", marks=pytest.mark.jax)])
def front(request):
    return request.param


@pytest.fixture
def build(front):
    """Calls a builder on nested lists. JAX traces it."""
    masks = importlib.import_module(f"foveal.{front}.masks")
    if front == "torch":
        return lambda name, **given: getattr(masks, name)(**given)
    import jax

    @functools.cache
    def traced(name):
        builder = getattr(masks, name)
        static = {"tokens", "block", "window"} & {*builder.__code__.co_varnames[:6]}
        return jax.jit(builder, static_argnames=static)

    return lambda name, **given: traced(name)(
        **{key: np.array(x) if isinstance(x, list) else x for key, x in given.items()}
    )


def visible(spans):
    rows, seen = np.arange(TOKENS), True
    if spans.query is not None:
        first, end = np.moveaxis(np.asarray(spans.query), -1, 0)[..., None]
        seen = ((first <= rows) & (rows < end)).any(-2)
    if spans.key is not None:
        first, end = np.moveaxis(np.asarray(spans.key), -1, 0)[..., None]
        seen = seen & ((first <= rows) & (rows < end)).swapaxes(-1, -2)
    return seen


def table(sees, size=TOKENS):
    return np.array([[bool(sees(i, j)) for j in range(size)] for i in range(size)], bool)


def random_tree(rng, count):
    """Empty segments and several roots are among them, and padding with any parent."""
    parents, path = [], []
    for segment in range(count):
        del path[rng.choice([rng.randint(0, len(path)), len(path), len(path)]) :]
        parents.append(path[-1] if path else -1)
        path.append(segment)
    lengths = [rng.randint(0, TOKENS // count) for _ in parents]
    return [*lengths, 0, 0], [*parents, 0, 99]


def paths(lengths, parents):
    """For each token, the rows from its root to itself."""
    whole, result = {-1: []}, []
    for segment, (length, parent) in enumerate(zip(lengths, parents, strict=True)):
        whole[segment] = whole.get(parent, [])
        for _ in range(length):
            whole[segment] = [*whole[segment], len(result)]
            result.append(whole[segment])
    return result + [[]] * (TOKENS - len(result))


@pytest.mark.parametrize(("count", "window"), [(1, 3), (6, None), (6, 1), (6, 4), (12, 7)])
def test_a_token_of_a_tree_sees_its_path(build, count, window):
    rng = random.Random(count)
    trees = [random_tree(rng, count) for _ in range(40)]
    trees.append(([1] * (count + 2), list(range(-1, count + 1))))  # The deepest.
    lengths, parents = map(list, zip(*trees, strict=True))
    spans, positions = build("tree", lengths=lengths, parents=parents, tokens=TOKENS, window=window)
    for tree, seen, numbers in zip(trees, visible(spans), np.asarray(positions), strict=True):
        expected = paths(*tree)
        assert [row.nonzero()[0].tolist() for row in seen] == [
            path[-(window or TOKENS) :] for path in expected
        ]
        assert numbers.tolist() == [max(len(path) - 1, 0) for path in expected]
    alone, _ = build("tree", lengths=lengths[0], parents=parents[0], tokens=TOKENS, window=window)
    assert (visible(alone) == visible(spans)[0]).all()


def runs(ids):
    return [n for n, (_, run) in enumerate(itertools.groupby(ids)) for _ in run]


IDS = [[int(x) for x in row] for row in ("001111111100220111000033", "111100000011211100000000")]


@pytest.mark.parametrize("window", [None, 1, 5, sys.maxsize])
def test_blocks_see_themselves_whole_among_causal_text(build, window):
    spans = build("bidirectional_blocks", block_ids=IDS, window=window)
    for ids, seen in zip(IDS, visible(spans), strict=True):

        def sees(i, j, ids=ids):
            return 0 <= i - j < (window or TOKENS) or (ids[i] and runs(ids)[i] == runs(ids)[j])

        assert (seen == table(sees)).all()


def test_a_block_sees_itself_and_those_before(build):
    run = runs(IDS[0])
    expected = table(lambda i, j: run[j] <= run[i])
    assert (visible(build("block_causal", block_ids=IDS[0])) == expected).all()


def prefix_sees(prefix):
    return lambda i, j: j <= i or (i < prefix and j < prefix)


def diffusion_sees(length, block=3):
    def sees(i, j):
        if max(i, j) >= 2 * length:
            return False
        ours, theirs = i % length // block, j % length // block
        if j < length:
            return i < length and theirs == ours
        return theirs < ours or (i >= length and theirs == ours)

    return sees


@pytest.mark.parametrize(
    ("name", "argument", "more", "definition"),
    [
        ("prefix_lm", "prefix_lengths", {}, prefix_sees),
        ("block_diffusion", "lengths", {"block": 3}, diffusion_sees),
    ],
)
def test_builders_from_lengths_in_batches_and_packs(build, name, argument, more, definition):
    batch = visible(build(name, **{argument: [0, 7, 12]}, tokens=TOKENS, **more))
    assert (batch == np.stack([table(definition(n)) for n in (0, 7, 12)])).all()

    offsets, lengths = [[1, 9, 9, 23], [0, 3, 14, 24]], [[4, 0, 6], [1, 5, 5]]
    packs = build(name, **{argument: lengths}, tokens=TOKENS, cu_seqlens=offsets, **more)
    for seen, bounds, values in zip(visible(packs), offsets, lengths, strict=True):
        for (first, end), value in zip(itertools.pairwise(bounds), values, strict=True):
            assert (seen[first:end, first:end] == table(definition(value), end - first)).all()
    pack = build(name, **{argument: lengths[0]}, tokens=TOKENS, cu_seqlens=offsets[0], **more)
    assert (visible(pack) == visible(packs)[0]).all()


def test_builders_compile_to_one_graph_and_read_nothing():
    from foveal.torch import masks

    def everything(lengths, parents, ids):
        tokens = ids.shape[-1]
        return (
            masks.tree(lengths, parents, tokens, window=3),
            masks.prefix_lm(lengths, tokens),
            masks.block_diffusion(lengths, 2, tokens),
            masks.bidirectional_blocks(ids, window=3),
            masks.block_causal(ids),
        )

    given = torch.tensor([4, 3, 5]), torch.tensor([-1, 0, 0]), torch.tensor(IDS)
    traced = torch.compile(everything, fullgraph=True, dynamic=True, backend="eager")(*given)
    ours, expected = map(torch.utils._pytree.tree_leaves, (traced, everything(*given)))
    assert all(x is y or torch.equal(x, y) for x, y in zip(ours, expected, strict=True))
    everything(*(x.to("meta") for x in given))  # These have no values to read.
    with FakeTensorMode() as mode:
        everything(*map(mode.from_tensor, given))


def test_builders_run_under_vmap():
    from foveal.torch import masks

    def build(lengths, parents):
        return masks.tree(lengths, parents, 9)[0].key, masks.prefix_lm(lengths[..., 0], 9).query

    given = torch.tensor([[3, 2, 4], [1, 1, 5]]), torch.tensor([[-1, 0, 0], [-1, 0, 1]])
    assert all(map(torch.equal, torch.vmap(build)(*given), build(*given)))


@pytest.mark.parametrize(
    ("name", "given", "reach"),
    [
        ("tree", {"lengths": [3, 2, 4], "parents": [-1, 0, 0]}, "window"),
        ("block_diffusion", {"lengths": [7]}, "block"),
    ],
)
def test_a_reach_past_32_bits_does_not_wrap_around(build, name, given, reach):
    found = (build(name, tokens=TOKENS, **given, **{reach: n}) for n in (2**32 + 1, TOKENS))
    assert np.array_equal(*(visible(x[0] if name == "tree" else x) for x in found))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("tree", ([1, 1, 1, 1], [-1, 0, 0, 1], 9), "segment 3 has the parent 1.*depth first"),
        ("tree", ([1, 1], [1, -1], 9), "segment 0 has the parent 1"),
        ("tree", ([5, 5], [-1, 0], 9), "10 in all.*tokens=9"),
        ("tree", ([5, -1], [-1, 0], 9), "none below 0"),
        ("tree", ([5, 1], [-1], 9), r"parents has shape \[1\]; expected \[2\]"),
        ("tree", ([], [], 9), r"lengths has shape \[0\]"),
        ("tree", ([5], [-1], 9, 0), "window is 0"),
        ("tree", ([5], [-1], 9, (127, 0)), r"window is \(127, 0\); expected a number of tokens"),
        ("tree", ([5], [-1], 9, np.float32(2)), "window is .*; expected a number of tokens"),
        ("bidirectional_blocks", ([-1, 0, 0],), "block_ids has -1; expected 0 for text"),
        ("prefix_lm", ([10], 9), "prefix_lengths has 10 for a document of 9 rows"),
        ("prefix_lm", ([1.5], 9), "prefix_lengths has dtype.*expected integers"),
        ("prefix_lm", ([1], 9, [0, 4, 9]), "one for each document of cu_seqlens"),
        ("block_diffusion", ([5], 2, 9), "lengths has 5 .* expected 0 to 4"),
        ("block_diffusion", ([4], 0, 9), "block is 0"),
        ("block_causal", ([[[1]]],), "block_ids has shape"),
    ],
)
def test_bad_input_is_named(front, name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(importlib.import_module(f"foveal.{front}.masks"), name)(*arguments)
