"""`mask` under context parallelism in JAX, in the call or in the context."""

import pickle
import re
from functools import partial

import jax
import numpy as np
import pytest

from context_parallel.test_jax import (
    TOKENS,
    across,
    assert_close,
    check,
    gradient_of,
    inside,
    make_context,
    operands,
)
from foveal.jax import Spans, attention
from harness.tables.parallel import MASKED

pytestmark = pytest.mark.jax

# A prompt of 3 tokens, and replies of 15 and 12.
TREE = Spans(key=np.repeat([[0, 30], [0, 18], [0, 30]], [3, 15, 12], 0))
WINDOWS = Spans(np.arange(TOKENS)[:, None, None] + [-2, 1])


def test_static_spans_in_a_ring_inside_ulysses():
    """Each case is a program to compile, so the PyTorch tests have the whole table."""
    case = next(case for case in MASKED if case.name == "scattered")
    check(case, (2, 2), "a2a+p2p", "balanced", held=True)


def test_only_keys_that_the_spans_show_travel():
    def moved(cp):
        text = jax.jit(partial(across(cp), causal=True)).lower(*operands()).as_text()
        return re.findall(r"collective_permute.*pairs = dense<(.*?)>.*-> tensor<(\d+)x", text)[::2]

    cp = make_context(TOKENS, 3, layout="contiguous", mask=TREE)
    assert moved(cp) == [("[[0, 1], [1, 2]]", "10"), ("[[0, 2]]", "3")]
    assert moved(cp.with_mask(WINDOWS)) == [("[[0, 1], [1, 2]]", "2")]
    assert moved(cp.with_mask(None)) == [("[[0, 1], [1, 2]]", "10"), ("[[0, 2]]", "10")]


def test_static_spans_serve_every_batch_row_on_a_mesh():
    cp = make_context(TOKENS, 2, layout="balanced", mask=TREE).with_mask(WINDOWS)

    def call(*whole):
        return cp.unshard(attention(*(cp.shard(x, 1) for x in whole), cp=cp), 1)

    expected = gradient_of(attention, window=(2, 0))(*operands(2))
    assert_close(gradient_of(call)(*operands(2)), expected)


def test_spans_are_part_of_a_static_value():
    make, tokens = partial(make_context, TOKENS, 2, layout="balanced"), np.arange(TOKENS)
    given = Spans(WINDOWS.query.copy())
    cp = make(mask=given)
    given.query[:] = 0  # cp has a copy.
    assert {cp: 1}[make(mask=jax.device_put(WINDOWS))] == 1
    assert len({cp, make(), make(mask=TREE), cp.with_mask(None), cp.with_mask(TREE)}) == 5
    other = pickle.loads(pickle.dumps(cp.with_mask(None).with_strategy("a2a")))
    with jax.set_mesh(cp.mesh):
        assert other.shard(tokens).tolist() == cp.shard(tokens).tolist()
        assert other.shard(tokens).tolist() != make().shard(tokens).tolist()


def test_mistakes():
    make = partial(make_context, TOKENS, 2)
    for call, message in [
        (lambda: inside(make(mask=TREE), mask=TREE), "beside a cp that has its own"),
        (lambda: inside(mask=WINDOWS), r"mask.query has shape .* expected \[15, 1, 2\]"),
        (lambda: inside(mask=Spans(key=TREE.key[:15])), r"expected \[30, 2\]"),
        (lambda: inside(mask=np.ones((15, 15), bool)), r"broadcasts to \[4, 15, 30\]"),
        (lambda: make(mask=Spans(key=TREE.key[:15])), "spans for 15 tokens; expected all 30"),
        (lambda: make(mask=Spans(key=TREE.key[None])), "mask has a batch axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="mask is traced"):
        jax.eval_shape(lambda spans: make(mask=spans), TREE)
