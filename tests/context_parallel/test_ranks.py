"""Context parallelism in PyTorch, on four processes."""

import contextlib
import functools
import itertools
import math
import random
import time
import zlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from benchmarks import context_parallel
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from compat import test_ranks as test_compat_ranks
from context_parallel import test_dispatch, test_masks, test_selections
from foveal.torch import ContextParallel, SelfAttention, attention
from foveal.torch._operator import launch
from harness.accuracy import assert_accurate
from harness.case import dense
from harness.fp8 import beside_an_infinity, encode, with_a_giant
from harness.ranks import differentiate_across, run_ranks
from harness.tables import parallel as tables
from harness.tables.parallel import EVERYTHING, EVERYTHING_BATCHED, LAYOUTS, STRATEGIES

RANKS = 4
LENGTHS = [9, 8, 8, 12, 8, 13]


@functools.cache
def own_group(*partition):
    """The list that holds this rank, as a group; None if there is none."""
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition])[0]


def grid():
    return own_group((0, 1), (2, 3)), own_group((0, 2), (1, 3))


def on_all_ranks():
    """Every strategy, as arguments."""
    flat = [{"strategy": strategy, "group": None} for strategy in STRATEGIES]
    return [*flat, {"strategy": "a2a+p2p", "group": grid()}]


def check(case, ranks, **settings):
    """Each rank has all results, and judges a share of the checks."""
    inputs, results = differentiate_across(case, **settings)
    name = f"{case.name} on {ranks} ranks, {settings['strategy']}, {settings.get('layout')}"
    name += ", held by cp" * settings.get("held", False)
    if zlib.crc32(name.encode()) % ranks == dist.get_rank() % ranks:
        assert_accurate(case.but(name=name), inputs, results)
    return results


def all_ways():
    """Every strategy on every rank count. The way is None for a rank that sits out."""
    pairs, three = own_group((0, 1), (2, 3)), own_group((0, 1, 2))
    ways = [(4, way) for way in on_all_ranks()]
    ways += [
        (n, {"strategy": s, "group": g}) for n, g in ((2, pairs), (3, three)) for s in STRATEGIES
    ]
    return [(n, None if n == 3 and three is None else way) for n, way in ways]


def every_case():
    for shift, (ranks, way) in enumerate(all_ways()):
        if way is None:
            continue
        for index, case in enumerate(tables.CASES):
            layouts = tables.layouts_of(case)
            if ranks < 4 or case not in (EVERYTHING, EVERYTHING_BATCHED):
                layouts = [layouts[(index + shift) % len(layouts)]]
            for layout in layouts:
                check(case, ranks, layout=layout, multiple_of=8 if index % 4 == 3 else 1, **way)


def every_mask(cases=tables.MASKED, device="cpu"):
    """The first case goes every way. The others take turns, as do the layouts."""
    for shift, (ranks, way) in enumerate(all_ways()):
        for index, case in enumerate(cases if way else ()):
            layouts = tables.layouts_of(case)
            for turn, held in enumerate(tables.holders_of(case), index + shift):
                if turn % (2 if index == 0 else 5) == 0:
                    layout = layouts[(index + 2 * shift) % len(layouts)]
                    settings = {"layout": layout, "multiple_of": 8 if turn % 3 == 2 else 1, **way}
                    check(case, ranks, device=device, held=held, **settings)


def sizes_that_do_not_divide():
    for way in on_all_ranks():
        check(tables.LONG, 4, **way)
    check(tables.SEVEN_KEY_HEADS, 2, strategy="a2a", group=grid()[0])
    check(EVERYTHING.but(heads=(5, 5)), 4, strategy="p2p", group=None)


def groups_of_one_rank():
    alone, world = own_group((0,), (1,), (2,), (3,)), dist.group.WORLD
    check(EVERYTHING, 1, strategy="p2p", group=alone, multiple_of=16)
    for group in ((alone, world), (world, alone)):
        check(EVERYTHING, 4, strategy="a2a+p2p", group=group)


def operands(cp=None, heads=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    whole = torch.randn(3, sum(LENGTHS), heads, 8, generator=generator).to(dtype)
    return [(x if cp is None else cp.shard(x)).requires_grad_() for x in whole]


def on_one_rank(*arguments, **options):
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS)])
    return attention(*(arguments or operands()), cu_seqlens=offsets, **options)


def dropout_without_a_seed_follows_rank_0():
    torch.manual_seed(0)
    expected = on_one_rank(dropout=0.5)
    for way in on_all_ranks():
        cp = ContextParallel(LENGTHS, **way)
        torch.manual_seed(dist.get_rank())
        assert_close(cp.unshard(attention(*operands(cp), dropout=0.5, cp=cp)), expected)


def fp8_rounds_alike_on_every_rank(device="cpu", dtype=torch.float32):
    """A GPU rounds weights by the order of their tiles, so in bf16 each query sees one key."""
    lengths = [*LENGTHS, 1]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    window = None if dtype is torch.float32 else (0, 0)
    *whole, dout = (x.to(device, dtype) for x in with_a_giant(sum(lengths)))

    def results(q, k, v, dout, copies=1, **where):
        q, k, v = leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        k, v = (x.repeat_interleave(copies, -2) for x in (k, v))
        out, stats = attention(q, k, v, window=window, fp8=True, return_stats=True, **where)
        seeds = (dout * (window is None), dout[..., 0].float())
        return out, stats.lse, *torch.autograd.grad((out, stats.lse), leaves, seeds)

    codes, scales = zip(*(encode(x[:-1], per_head=True) for x in whole), strict=True)
    of_codes = attention(*codes, window=window, fp8=scales)
    for way in on_all_ranks():
        cp = ContextParallel(lengths, **way)
        own = results(*(cp.shard(x, fill=1e30) for x in (*whole, dout)), cp=cp)
        # a2a repeats two key heads for four ranks, and each copy's gradient is rounded.
        copies = 2 if way["strategy"] == "a2a" else 1
        assert_close([*map(cp.unshard, own)], results(*whole, dout, copies, cu_seqlens=offsets))
        cp = ContextParallel([sum(LENGTHS)], **way)
        out = attention(*map(cp.shard, codes), window=window, fp8=scales, cp=cp)
        assert_close(cp.unshard(out), of_codes)
    with pytest.raises(ValueError, match="expected float8_e4m3fn input, or no scales"):
        attention(*(cp.shard(x[:-1]) for x in whole), fp8=scales, cp=cp)


def fp8_counts_a_value_beside_an_infinity():
    whole = beside_an_infinity(13)
    expected = attention(*whole, fp8=True)
    for way in on_all_ranks():
        cp = ContextParallel([13], **way)
        out = cp.unshard(attention(*map(cp.shard, whole), fp8=True, cp=cp))
        assert_close(out[..., 1:], expected[..., 1:])


def sink_and_bias_have_gradients_beside_e4m3_input():
    *whole, _ = with_a_giant(14)
    codes, scales = zip(*(encode(x[:-1], per_head=True) for x in whole), strict=True)
    sink, bias = torch.arange(4.0, requires_grad=True), torch.zeros(4, 13, 13, requires_grad=True)
    out = attention(*codes, sink=sink, bias=bias, fp8=scales)
    expected = torch.autograd.grad(out.sum(), (sink, bias))
    for way in on_all_ranks():
        cp = ContextParallel([13], **way)
        out = attention(
            *map(cp.shard, codes), sink=sink, bias=cp.shard(bias, -2), fp8=scales, cp=cp
        )
        gradients = torch.autograd.grad(out.sum(), (sink, bias))
        for gradient in gradients:
            dist.all_reduce(gradient)
        assert_close(gradients, expected)


def a_nan_logit_reaches_every_rank():
    for way in on_all_ranks():
        cp = ContextParallel(LENGTHS, **way)
        q, k, v = (x.detach() for x in operands())
        q[30, 1] = math.nan
        _, stats = attention(*map(cp.shard, (q, k, v)), cp=cp, return_stats=True)
        assert stats.max_logit.isnan().tolist() == [False, True, False, False]


class DelayedTransport:
    """Moves nothing until it is waited for, and then only after a pause. Before that, the receiver
    holds NaN. It notes what is in flight during each kernel. Kernels and starts of exchanges are
    its events, and the one numbered `fails_at` raises."""

    def __init__(self, fails_at=None):
        self.events, self.fails_at = 0, fails_at
        self.in_flight, self.buffers, self.kernels = 0, [], []
        self.exchange, self.random = dist.all_to_all_single, random.Random(dist.get_rank())

    def count_event(self):
        self.events += 1
        if self.events - 1 == self.fails_at:
            raise MemoryError

    def start(self, received, sent, received_rows, sent_rows, group, async_op):
        self.count_event()
        self.in_flight += 1
        self.buffers.append(StorageWeakRef(received.fill_(255).untyped_storage()))

        def wait():
            time.sleep(self.random.choice([0, 0, 0.003]))
            arrived = torch.empty_like(received)
            self.exchange(arrived, sent, received_rows, sent_rows, group)
            received.copy_(arrived)
            self.in_flight -= 1

        return SimpleNamespace(wait=wait)

    def watching(self, direction, kernel):
        def run(*arguments):
            self.count_event()
            held = sum(not buffer.expired() for buffer in self.buffers)
            self.kernels.append((direction, self.in_flight > 0, held))
            return kernel(*arguments)

        return run

    @contextlib.contextmanager
    def installed(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(dist, "all_to_all_single", self.start))
            for module, name, direction in (
                (launch, "forward", "forward"),
                (launch, "forward_ring_step", "forward"),
                (launch, "_empty_gradients", "backward"),
                (launch, "backward_ring_step", "backward"),
            ):
                watched = self.watching(direction, getattr(module, name))
                stack.enter_context(mock.patch.object(module, name, watched))
            yield self

    def overlapped(self, direction):
        return [busy for name, busy, _ in self.kernels if name == direction]


def exchanges_run_beside_kernels_and_survive_delay():
    case = EVERYTHING.but(queries=dense(64), window=None, heads=(8, 8), deterministic=True)
    # Only a ring's last forward step has nothing left to fetch.
    forward = {"p2p": [True] * 3 + [False], "a2a": [True] * 2}
    backward = {"p2p": 5, "all_gather": 3, "a2a": 2, "a2a+p2p": 3}
    for way in on_all_ranks():
        strategy = way["strategy"]
        prompt = check(case, 4, layout="zigzag", **way)
        with DelayedTransport().installed() as transport:
            _, delayed = differentiate_across(case, layout="zigzag", **way)
        assert_close(delayed, prompt, rtol=0, atol=0)
        assert transport.overlapped("forward") == forward.get(strategy, [True, False])
        # With a single round, its step lies between the keys' arrival and their gradients' start.
        single = strategy in ("all_gather", "a2a+p2p")
        expected = [True, False, True] if single else [True] * backward[strategy]
        assert transport.overlapped("backward") == expected, strategy
        if strategy == "p2p":
            held = {
                name: max(n for d, _, n in transport.kernels if d == name)
                for name in ("forward", "backward")
            }
            # k and v of two rounds, and in the backward also the gradients of this rank's own keys.
            assert held == {"forward": 4, "backward": 6}


def no_exception_abandons_an_exchange():
    def step(function, cp):
        leaves = operands(cp, heads=8)
        return torch.autograd.grad(function(*leaves, cp=cp).sum(), leaves)

    for way in on_all_ranks():
        cp = ContextParallel(LENGTHS, **way)
        expected = step(attention, cp)
        # Checkpointing ends its recomputation early, by an exception.
        with DelayedTransport().installed() as transport:
            assert_close(step(partial(checkpoint, attention, use_reentrant=False), cp), expected)
        assert transport.in_flight == 0, way

    for way in on_all_ranks():
        # Every rank runs the same kernels here, so all fail at the same point.
        cp = ContextParallel([sum(LENGTHS)], **way)
        with DelayedTransport().installed() as whole:
            step(attention, cp)
        for fails_at in range(whole.events):
            with DelayedTransport(fails_at).installed() as transport:
                with pytest.raises(MemoryError) as kept:  # It keeps the frames and the graph alive.
                    step(attention, cp)
                assert transport.in_flight == 0, (way, fails_at, kept)


def empty_ring_steps_vanish_and_only_needed_keys_travel():
    cp = ContextParallel([400], layout="contiguous")
    q = torch.randn(100, 1, 8)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        attention(q, q, q, causal=True, window=(7, 0), cp=cp)
    received = [len(call.args[0]) for call in exchange.call_args_list]
    assert received == [7 if dist.get_rank() else 0] * 2


def disagreement_is_an_error_on_every_rank():
    odd = dist.get_rank() == 3

    def call(way, lengths=LENGTHS, settings=None, heads=4, dtype=torch.float32, **options):
        cp = ContextParallel(lengths, **way | (settings or {}))
        return attention(*operands(cp, heads, dtype), cp=cp, **options)

    for way in on_all_ranks():
        for change, message in [
            ({"lengths": LENGTHS[::-1]}, "disagree on lengths, seqlens; .* lengths is "),
            ({"settings": {"seqlens": [1] * 6}}, "disagree on seqlens"),
            ({"settings": {"layout": "striped"}}, "disagree on layout"),
            ({"settings": {"multiple_of": 32}}, "disagree on cp.rows"),
            ({"heads": 8}, "disagree on q, k, v"),
            ({"dtype": torch.float64}, "disagree on q, k, v"),
            ({"window": (3, 0)}, r"disagree on window; .* window is \("),
            ({"causal": True}, "disagree on causal"),
            ({"sink": torch.zeros(4)}, "disagree on sink"),
            ({"dropout": 0.1}, "disagree on dropout, seed"),
            ({"return_stats": True}, "disagree on return_stats"),
            ({"chunk": 0}, "chunk is 0" if odd else "another rank of cp refused"),
        ]:
            with pytest.raises(ValueError, match=message):
                call(way, **change if odd else {})
        with pytest.raises(ValueError, match="disagree on q"), torch.set_grad_enabled(odd):
            call(way)
        cp = ContextParallel(LENGTHS, **way)
        with pytest.raises(ValueError, match="q is on meta; with cp, expected a CPU or CUDA"):
            attention(*(x.to("meta") for x in operands(cp)), cp=cp)
        # A call that agreed before is checked again, and an error leaves the group usable.
        out = attention(*operands(cp), cp=cp)
        with pytest.raises(ValueError, match="disagree on"):
            cp.unshard(out) if odd else attention(*operands(cp), cp=cp)
        assert_close(cp.unshard(out), on_one_rank())
    with pytest.raises(ValueError, match="disagree on strategy"):
        call({"strategy": "a2a" if odd else "p2p"})


def a_group_for_gpus_compares_on_the_hosts():
    """A gloo group poses as NCCL's, whose every all-reduce the host would have to wait for."""

    def calls_of_the_group(cp):
        with (
            mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        ):
            assert_close(cp.unshard(attention(*operands(cp), cp=cp)), on_one_rank())
            with pytest.raises(ValueError, match="disagree on causal"):
                attention(*operands(cp), cp=cp, causal=dist.get_rank() == 3)
        return all_reduce.call_count

    for way in on_all_ranks():
        calls_of_the_group(ContextParallel(LENGTHS, **way))
        assert calls_of_the_group(ContextParallel(LENGTHS, **way)) == 0

    def fails_on_one_rank(*arguments, connect=dist.ProcessGroupGloo):
        connected.append(connect(*arguments))
        if dist.get_rank() == 1:
            raise RuntimeError("no route")
        return connected[0]

    cp, connected = ContextParallel(LENGTHS, group=dist.new_group()), []
    with (
        mock.patch.object(dist, "ProcessGroupGloo", fails_on_one_rank),
        pytest.warns(UserWarning, match="gloo could not connect .* Set GLOO_SOCKET_IFNAME"),
    ):
        calls_of_the_group(cp)
    assert calls_of_the_group(cp) == 3


def a_gradient_through_lse_on_one_rank_only():
    for way in on_all_ranks():
        cp = ContextParallel(LENGTHS, layout="contiguous", **way)
        whole, own = operands(), operands(cp)
        out, stats = on_one_rank(*whole, return_stats=True)
        (stats.lse[: cp.rows].sum() + out[cp.rows :].sum()).backward()
        out, stats = attention(*own, cp=cp, return_stats=True)
        (out if dist.get_rank() else stats.lse).sum().backward()
        assert_close([cp.unshard(x.grad) for x in own], [x.grad for x in whole])


def shards_and_positions():
    tokens = torch.arange(1, 21)
    for layout in LAYOUTS:
        cp = ContextParallel([6, 14], seqlens=[4, 14], layout=layout, multiple_of=4)
        assert (cp.rows, cp.positions.dtype, cp.valid.dtype) == (8, torch.int64, torch.bool)
        assert cp.unshard(cp.positions).tolist() == [0, 1, 2, 3, 0, 0, *range(14)]
        assert torch.equal(cp.shard(tokens, fill=-100) == -100, ~cp.valid)
        assert not cp.positions[~cp.valid].any()
        assert cp.unshard(cp.shard(tokens)).tolist() == [1, 2, 3, 4, 0, 0, *range(7, 21)]
        paired = cp.with_strategy("a2a+p2p", grid())
        assert torch.equal(paired.unshard(cp.shard(tokens)), cp.unshard(paired.shard(tokens)))

    cp = ContextParallel(torch.tensor([[2, 3], [4, 0]]))
    assert cp.unshard(cp.positions, 1).tolist() == [[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]]
    assert torch.equal(cp.shard(torch.ones(2, 5), 1) == 1, cp.valid)
    assert torch.equal(cp.shard(torch.ones(2, 5, 1), 1)[..., 0] == 1, cp.valid)
    # Biases with as many heads as there are batch rows.
    assert cp.unshard(cp.shard(torch.ones(2, 5, 5), 1), 1).all()
    assert cp.unshard(cp.shard(torch.ones(2, 5, 1), -2), -2).all()

    x = torch.ones(2, 5, requires_grad=True)
    cp.unshard(cp.shard(x, 1), -1).sum().backward()
    dist.all_reduce(x.grad)
    assert x.grad.tolist() == [[RANKS] * 5, [RANKS] * 4 + [0]]


def collate_whole(samples):
    """A spawned worker does not know its rank."""
    cp = ContextParallel(samples, layout="striped", multiple_of=4)
    with pytest.raises(AttributeError, match="use it in the training process"):
        cp.shard(torch.arange(sum(samples)))
    return {"cp": cp}


def made_in_a_data_loader(device="cpu"):
    def collate_shards(way, samples):
        cp = ContextParallel(samples, layout="striped", multiple_of=4, **way)
        return {"cp": cp, "tokens": cp.shard(torch.arange(sum(samples)))}

    def check_loaded(method, collate, way):
        (batch,) = DataLoader(
            LENGTHS,
            len(LENGTHS),
            num_workers=1,
            collate_fn=collate,
            pin_memory=device == "cuda",
            timeout=100,
            multiprocessing_context=method,
        )
        cp, expected = batch["cp"], collate_shards(way, LENGTHS)
        assert_close(batch.get("tokens", expected["tokens"]), expected["tokens"])
        assert_close([cp.positions, cp.valid], [expected["cp"].positions, expected["cp"].valid])
        assert (cp._groups, cp._strategy) == (expected["cp"]._groups, expected["cp"]._strategy)
        return cp

    for way in [*on_all_ranks()[2:], {"group": grid()[1]}]:
        cp = check_loaded("fork", partial(collate_shards, way), way)
        if device == "cpu":
            assert_close(cp.unshard(attention(*operands(cp), cp=cp)), on_one_rank())
    if dist.get_rank() == 2 and device == "cpu":  # One rank, since spawning is slow.
        check_loaded("spawn", collate_whole, {})


def one_list_serves_a_whole_batch():
    q, k, v = (torch.stack([x, x.flip(0)]) for x in operands())
    expected = torch.stack([on_one_rank(*row) for row in zip(q, k, v, strict=True)])
    cp = ContextParallel(LENGTHS)
    for strategy in STRATEGIES:
        out = attention(*(cp.shard(x, 1) for x in (q, k, v)), cp=cp.with_strategy(strategy))
        assert_close(cp.unshard(out, 1), expected)


def checkpointing_compiling_and_autocast():
    def layer(q, k, v, cp):
        q = q * (1 + cp.positions[:, None, None] / 10)
        return attention(q, k, v, causal=True, dropout=0.2, cp=cp).sin()

    def gradients(function, cp):
        torch.manual_seed(0)
        leaves = operands(cp)
        return torch.autograd.grad(function(*leaves, cp).sum(), leaves)

    graphs = []
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    for way in on_all_ranks():
        cp = ContextParallel(LENGTHS, **way)
        with torch.inference_mode():
            layer(*(x.detach() for x in operands(cp)), cp)
        expected = gradients(layer, cp)
        assert_close(gradients(partial(checkpoint, layer, use_reentrant=False), cp), expected)
        assert_close(gradients(compiled, cp), expected)
        with torch.autocast("cpu", torch.bfloat16):
            assert attention(*operands(cp), cp=cp).dtype is torch.bfloat16
    before = len(graphs)
    gradients(compiled, ContextParallel([50, 8]))
    assert len(graphs) == before > 0


def a_layer_takes_its_positions_from_cp():
    torch.manual_seed(0)
    layer, x = SelfAttention(16, 4), torch.randn(sum(LENGTHS), 16)
    cp, offsets = ContextParallel(LENGTHS), torch.tensor([0, *itertools.accumulate(LENGTHS)])
    expected = layer(x, cu_seqlens=offsets, causal=True)
    assert_close(cp.unshard(layer(cp.shard(x), cp=cp, causal=True)), expected)


def the_benchmark_checks_and_times_each_strategy():
    rows, failed = context_parallel.measure(24, torch.device("cpu"), 1)
    assert not failed
    assert [sum(" ms" in cell for cell in row.values()) for row in rows] == [5] * 4

    def wrong_under_cp(*operands, **options):
        return attention(*operands, scale=0.1 if "cp" in options else None, **options)

    with mock.patch.object(context_parallel, "attention", wrong_under_cp):
        assert context_parallel.measure(24, torch.device("cpu"), 1)[1]


def bad_arguments():
    cp, world = ContextParallel(LENGTHS), dist.group.WORLD
    q, k, v = operands(cp)
    nested = ContextParallel([LENGTHS, LENGTHS])
    make, attend = ContextParallel, partial(attention, q, k, v, cp=cp)
    for call, message in [
        (lambda: make([4, -1]), "lengths holds -1"),
        (lambda: make([2**31]), "lengths holds 2147483648"),
        (lambda: make([4], seqlens=[5]), "seqlens holds 5; expected 0 to .* 4"),
        (lambda: make([4], seqlens=[2, 2]), "seqlens has 2 entries"),
        (lambda: make([[4], [4]], seqlens=[4]), "seqlens has 1 batch rows"),
        (lambda: make([4], layout="snake"), 'layout is "snake"; expected "balanced"'),
        (lambda: make([[4], [2, 2]], layout="document_zigzag"), "differ between batch rows"),
        (lambda: make([4], multiple_of=0), "multiple_of is 0"),
        (lambda: make([4], multiple_of=2**62), "multiple_of is 4611686018427387904"),
        (lambda: make([4], strategy="ring"), "strategy is 'ring'; expected \"p2p\""),
        (lambda: make([4], strategy="a2a+p2p"), "group is None; .* expects a pair"),
        (lambda: make([4], group=grid()), '"p2p" expects a single one'),
        (lambda: make([4], strategy="a2a+p2p", group=(world, world)), "shares the ranks"),
        (lambda: cp.with_strategy("p2p", grid()[0]), r"group makes this rank \d of 2"),
        (lambda: cp.shard(q), r"x has shape \[15, 4, 8\]; expected all 58 tokens along dim 0"),
        (lambda: cp.unshard(q, 1), "expected this rank's 15 tokens along dim 1"),
        (lambda: attention(*operands(), cp=cp), "q has 58 tokens .* expected this rank's 15"),
        (lambda: attention(q, k[:3], v[:3], cp=cp), "k has 3 tokens"),
        (lambda: attend(cu_seqlens=torch.tensor([0, 15])), "cu_seqlens is given beside cp"),
        (lambda: attend(bias=torch.zeros(15, 15)), r"broadcasts to \[4, 15, 58\]"),
        (lambda: attend(cp=nested), "expected a batch of 2"),
        (
            lambda: attention(*operands(cp, 6), cp=cp.with_strategy("a2a")),
            "q has 6 heads; a2a expects a multiple of its 4 ranks",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for call, message in [
        (lambda: make(58), r"lengths is 58 \(int\); expected a list"),
        (lambda: make([4.0]), "an entry of lengths is 4.0"),
        (lambda: make([4], group="all"), "group is 'all'"),
        (lambda: cp.shard([1]), r"x is \[1\]"),
        (lambda: attend(cp=4), "cp is 4"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    for strategy in ("p2p", "a2a"):
        with pytest.raises(NotImplementedError, match="no double backward"):
            torch.autograd.grad(attend(cp=cp.with_strategy(strategy)).sum(), q, create_graph=True)


def test_on_gloo(tmp_path):
    scenarios = [
        every_case,
        every_mask,
        partial(every_mask, tables.SELECTED),
        sizes_that_do_not_divide,
        groups_of_one_rank,
        dropout_without_a_seed_follows_rank_0,
        fp8_rounds_alike_on_every_rank,
        partial(fp8_rounds_alike_on_every_rank, dtype=torch.bfloat16),
        fp8_counts_a_value_beside_an_infinity,
        sink_and_bias_have_gradients_beside_e4m3_input,
        a_nan_logit_reaches_every_rank,
        exchanges_run_beside_kernels_and_survive_delay,
        no_exception_abandons_an_exchange,
        empty_ring_steps_vanish_and_only_needed_keys_travel,
        disagreement_is_an_error_on_every_rank,
        a_group_for_gpus_compares_on_the_hosts,
        a_gradient_through_lse_on_one_rank_only,
        shards_and_positions,
        made_in_a_data_loader,
        one_list_serves_a_whole_batch,
        checkpointing_compiling_and_autocast,
        a_layer_takes_its_positions_from_cp,
        the_benchmark_checks_and_times_each_strategy,
        bad_arguments,
        *test_dispatch.ON_GLOO,
        *test_masks.ON_GLOO,
        *test_selections.ON_GLOO,
        *test_compat_ranks.ON_GLOO,
    ]
    run_ranks(RANKS, "gloo", tmp_path, scenarios)


def test_a_context_needs_ranks():
    with pytest.raises(ValueError, match="group is None without a default group"):
        ContextParallel(LENGTHS)
