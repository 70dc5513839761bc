"""Spans that `ContextParallel` holds itself. test_ranks.py runs `ON_GLOO` on its four processes."""

import gc
import pickle
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from benchmarks.context_parallel import imagined_ranks
from torch._dynamo.testing import CompileCounter
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from context_parallel.test_dispatch import compiled, mesh_of, spread, ways
from foveal.torch import ContextParallel, Spans, attention, masks
from foveal.torch._context_parallel import handles
from harness.fp8 import encode

TOKENS = 38


def shared_prompts(*groups):
    """The spans and positions, from the lengths of each prompt and its replies."""
    lengths, parents = [], []
    for group in groups:
        parents += [-1, *[len(lengths)] * (len(group) - 1)]
        lengths += group
    return masks.tree(lengths, parents, sum(lengths))


TREE, _ = shared_prompts((3, 14, 2, 9), (4, 1, 5))


def random_spans(seed, *batch):
    draw = partial(torch.randint, -3, TOKENS + 3, generator=torch.Generator().manual_seed(seed))
    return Spans(draw((*batch, TOKENS, 2, 2)), draw((*batch, TOKENS, 2)).sort().values)


def results(cp, *batch, function=attention, **options):
    """out and the gradients of q, k and v, on all tokens."""
    generator, axis = torch.Generator().manual_seed(0), len(batch)
    whole = torch.randn(3, *batch, TOKENS, 4, 8, dtype=torch.float64, generator=generator)
    leaves = [(cp.shard(x, axis) if cp else x).requires_grad_() for x in whole]
    out = function(*leaves, sink=torch.arange(4.0), cp=cp, **options)
    found = out.detach(), *torch.autograd.grad(out.sin().sum(), leaves)
    return [cp.unshard(x, axis) if cp else x for x in found]


def test_shared_prompts_are_balanced_on_eight_ranks():
    draw = random.Random(0)
    prompts = 5600, 1400, 4100, 2700
    groups = ([n, *(draw.randint(150, 1300) for _ in range(8))] for n in prompts)
    tree, positions = shared_prompts(*groups)
    work = positions + 1  # A query sees its path.

    def busiest_over_mean(**settings):
        loads = []
        for rank in range(8):
            with imagined_ranks(8, rank):
                loads.append(ContextParallel([len(work)], **settings).shard(work).sum())
        return 8 * max(loads) / work.sum()

    assert busiest_over_mean(mask=tree) <= 1.05
    assert busiest_over_mean() > 1.1


def only_keys_that_the_spans_show_travel():
    """Ranks hold ten rows each. Replies start at rows 3, 17 and 19, and another prompt at 28."""
    for strategy in ("p2p", "all_gather"):
        cp = ContextParallel([TOKENS], layout="contiguous", strategy=strategy, mask=TREE)
        q = torch.ones(cp.rows, 1, 8)
        for own, expected in ((cp, [0, 10, 3 + 1, 2]), (cp.with_mask(None), [0, 10, 20, 30])):
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
                attention(q, q, q, causal=True, cp=own)
            keys_and_values = sum(len(call.args[0]) for call in sent.call_args_list)
            assert keys_and_values == 2 * expected[dist.get_rank()]


def layers_with_other_masks_share_a_layout():
    other, tokens = random_spans(1), torch.arange(TOKENS)
    for way in ways():
        given = Spans(key=TREE.key.clone())
        cp = ContextParallel([TOKENS], mask=given, **way)
        given.key.zero_()  # cp has a copy.
        assert_close(results(cp, causal=True), results(None, causal=True, mask=TREE))
        for layer in (cp.with_mask(other), pickle.loads(pickle.dumps(cp.with_mask(other)))):
            assert torch.equal(layer.shard(tokens), cp.shard(tokens))
            assert_close(results(layer, causal=True), results(None, causal=True, mask=other))
        own = other._replace(query=cp.shard(other.query, -3))
        found = results(cp.with_mask(None), causal=True, mask=own)
        assert_close(found, results(None, causal=True, mask=other))
    plain = ContextParallel([TOKENS])
    assert not torch.equal(cp.unshard(plain.shard(tokens)), tokens)


def spans_serve_a_batch_with_or_without_its_axis():
    each, one = random_spans(2, 2), random_spans(3)
    repeated = Spans(*(x.expand(2, *x.shape) for x in one))
    for way, lengths in zip(ways(), [[TOKENS], [[TOKENS]] * 2] * 2, strict=True):
        for given, whole in ((each, each), (one, repeated)):
            cp = ContextParallel(lengths, mask=given, **way)
            assert_close(results(cp, 2), results(None, 2, mask=whole))


def spans_beside_e4m3_input_and_dtensors():
    spans, mesh = random_spans(6), mesh_of(2, 2)
    whole = torch.randn(3, TOKENS, 4, 8, generator=torch.Generator().manual_seed(0))
    codes, scales = zip(*(encode(x, per_head=True) for x in whole), strict=True)
    plain = ContextParallel([TOKENS], group=mesh.get_group("outer"))
    own = spans._replace(query=plain.shard(spans.query))
    for cp, mask in ((plain, own), (plain.with_mask(spans), None)):
        out = attention(*map(cp.shard, codes), fp8=scales, mask=mask, cp=cp)
        assert_close(cp.unshard(out), attention(*codes, fp8=scales, mask=spans))
        by_head = (spread(cp.shard(x), mesh["inner"], [Shard(1)]) for x in whole)
        out = attention(*by_head, mask=mask, cp=cp).full_tensor()
        assert_close(cp.unshard(out), attention(*whole, mask=spans))


def one_graph_serves_all_spans():
    gc.collect()
    alive = len(handles._contexts)
    counter = CompileCounter()
    function, cp = compiled(attention, counter), ContextParallel([TOKENS], mask=TREE, **ways()[3])
    for mask in (TREE, random_spans(4), None):
        found = results(cp if mask is TREE else cp.with_mask(mask), function=function, causal=True)
        assert_close(found, results(None, causal=True, mask=mask))
    assert counter.frame_count == 1
    torch._dynamo.reset()
    del counter, function, cp
    gc.collect()
    assert len(handles._contexts) == alive


def mistakes_with_masks():
    odd, spans, make = dist.get_rank() == 3, random_spans(5), partial(ContextParallel, [TOKENS])
    cp, plain = make(mask=TREE), make()
    q, seen = torch.ones(cp.rows, 4, 8), torch.ones(cp.rows, TOKENS, dtype=torch.bool)
    attend = partial(attention, q, q, q)
    for call, message in [
        (lambda: attend(cp=cp, mask=TREE), "mask is given beside a cp that has its own"),
        (lambda: attend(cp=cp.with_strategy("a2a"), mask=seen), "beside a cp that has its own"),
        (lambda: attend(cp=cp.with_mask(spans) if odd else cp), "disagree on cp's mask"),
        (lambda: cp.with_mask(None).unshard(q) if odd else plain.unshard(q), "the layout's mask"),
        (lambda: attend(cp=plain, mask=seen if odd else TREE), r"disagree on mask, mask\.key"),
        (lambda: attend(cp=plain, mask=spans), r"mask.query has shape .* expected \[10, 1, 2\]"),
        (lambda: attend(cp=plain, mask=Spans(key=TREE.key[:10])), r"expected \[38, 2\]"),
        (lambda: attend(cp=plain, mask=seen[:, :10]), r"broadcasts to \[4, 10, 38\]"),
        (lambda: attend(cp=make(mask=random_spans(0, 2))), "a batch of 2, as in cp's mask"),
        (lambda: make(mask=Spans(key=TREE.key[:10])), "spans for 10 tokens; expected all 38"),
        (lambda: cp.with_mask(Spans(spans.query[:10])), "spans for 10 tokens; expected all 38"),
        (lambda: make(mask=Spans(key=TREE.key[:0])), "spans for 0 tokens; expected all 38"),
        (lambda: make(mask=Spans(TREE.key)), r"mask.query has shape \[38, 2\]"),
        (lambda: make(mask=Spans(spans.query, spans.key[None])), "mask.key has shape .* both"),
        (lambda: make(mask=Spans(key=TREE.key.float())), "mask.key has dtype torch.float32"),
        (
            lambda: ContextParallel([[TOKENS]] * 3, mask=random_spans(0, 2)),
            "mask has 2 batch rows; expected the 3 of lengths",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="Pass booleans to attention"):
        make(mask=seen)


ON_GLOO = [
    only_keys_that_the_spans_show_travel,
    layers_with_other_masks_share_a_layout,
    spans_serve_a_batch_with_or_without_its_axis,
    spans_beside_e4m3_input_and_dtensors,
    one_graph_serves_all_spans,
    mistakes_with_masks,
]
