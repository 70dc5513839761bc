"""DTensors, and `torch.compile` through `cp`. test_ranks.py runs these on its four processes."""

import copy
import functools
import gc
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from foveal.torch import ContextParallel, Stats, attention
from foveal.torch._context_parallel import handles
from harness.accuracy import assert_accurate
from harness.case import make_inputs
from harness.ranks import differentiate_across
from harness.tables.parallel import (
    EVERYTHING,
    EVERYTHING_BATCHED,
    EVERYTHING_MASKED,
)
from harness.torch_front import differentiate
from harness.user_mask import Mask

WHOLE, BY_ROW, BY_HEAD = Replicate(), Shard(0), Shard(2)


@functools.cache
def mesh_of(*shape, device="cpu"):
    return init_device_mesh(device, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def spread(x, mesh, placements):
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)


def ways(device="cpu"):
    grid = mesh_of(2, 2, device=device)
    pair = grid.get_group("inner"), grid.get_group("outer")
    flat = [{"strategy": name, "group": None} for name in ("p2p", "all_gather", "a2a")]
    return [*flat, {"strategy": "a2a+p2p", "group": pair}]


def compiled(function, backend="aot_eager"):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def operands(kv_heads=2, batch=3):
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (batch, 10, 12, 4), "k": (batch, 10, kv_heads, 4), "v": (batch, 10, kv_heads, 6)}
    shapes |= {"sink": (12,), "bias": (12, 10, 10)}
    return {n: torch.randn(x, generator=generator, dtype=torch.float64) for n, x in shapes.items()}


def results(tensors, attend=attention, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    out, stats = attend(**leaves, causal=True, return_stats=True, **options)
    whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in (out, *stats)]
    loss = whole[0].sin().sum() + whole[1].nan_to_num(neginf=0).cos().sum()
    gradients = torch.autograd.grad(loss, [*leaves.values()])
    for gradient, leaf in zip(gradients, leaves.values(), strict=True):
        assert getattr(gradient, "placements", None) == getattr(leaf, "placements", None)
    return whole + [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]


def dtensors_match_the_plain_call():
    """Three batch rows leave a rank with fewer, or none. Six, three or one key heads are shared."""
    line, grid = mesh_of(4), mesh_of(2, 2)
    ids = torch.tensor([[1] * 4 + [2] * 6, [1] * 7 + [0] * 3, [3] * 10])
    options = {"dropout": 0.3, "alibi": torch.arange(12.0) / 20, "batch_offset": 1}
    for n, (mesh, placements, kv_heads) in enumerate(
        [
            (line, [BY_ROW], 2),
            (line, [BY_HEAD], 4),
            (line, [BY_HEAD], 6),
            (line, [BY_HEAD], 1),
            (grid, [BY_ROW, BY_HEAD], 2),
            (grid, [BY_HEAD, BY_ROW], 3),
            (grid, [BY_ROW, BY_ROW], 2),
            (grid, [BY_HEAD, BY_HEAD], 12),
            (grid, [WHOLE, BY_HEAD], 2),
        ]
    ):
        tensors, everywhere = operands(kv_heads), [WHOLE] * mesh.ndim
        tensors["bias"] = tensors["bias"][[slice(None), slice(1), (slice(3), None)][n % 3]]
        documents = {"segment_ids": ids} if n % 2 else {"seqlens": torch.tensor([10, 0, 4])}
        torch.manual_seed(0)
        expected = results(tensors, **options, **documents)
        given = {name: spread(x, mesh, placements) for name, x in [*tensors.items()][:3]}
        given["k"] = given["k"].redistribute(placements=everywhere) if n % 2 else given["k"]
        given["sink"] = spread(
            tensors["sink"], mesh, [Shard(0)] * mesh.ndim if n % 2 else everywhere
        )
        given["bias"] = spread(tensors["bias"], mesh, everywhere) if n % 2 else tensors["bias"]
        torch.manual_seed(dist.get_rank())
        assert_close(
            results(given, **options, **documents), expected, msg=f"layout {n}: {{}}".format
        )


def dtensors_are_accurate(device="cpu"):
    mesh = mesh_of(2, 2, device=device)

    def attend(placements, q, k, v, **options):
        whole = (DTensor.from_local(x, mesh, [WHOLE] * 2) for x in (q, k, v) if x is not None)
        q, k, *v = (x.redistribute(placements=placements) for x in whole)
        out, stats = attention(q, k, *v or [None], **options)
        assert out.placements == stats.lse.placements == placements
        return out.full_tensor(), Stats(*(x.full_tensor() for x in stats))

    for case, placements in (
        (EVERYTHING, (WHOLE, Shard(1))),
        (EVERYTHING.but(heads=(12, 1), values_in_keys=True), (WHOLE, Shard(1))),
        (EVERYTHING_BATCHED, (BY_ROW, BY_HEAD)),
    ):
        case = case.but(dtype=torch.bfloat16)
        inputs = make_inputs(case, device)
        assert_accurate(case, inputs, differentiate(case, inputs, partial(attend, placements)))


def dtensors_compiled_under_cp_and_with_a_nan():
    grid, tensors = mesh_of(2, 2), operands(batch=2)
    given = tensors | {name: spread(tensors[name], grid, [BY_ROW, BY_HEAD]) for name in "qkv"}
    given["sink"] = spread(tensors["sink"], grid, [WHOLE] * 2)
    options = {"dropout": 0.3, "seed": 1}
    expected = results(tensors, **options)
    assert_close(results(given, compiled(attention), **options), expected)

    cp, heads = ContextParallel([10], group=grid.get_group("outer")), grid["inner"]
    own = (spread(cp.shard(tensors[name], 1), heads, [BY_HEAD]) for name in "qkv")
    scores = {"sink": tensors["sink"], "bias": cp.shard(tensors["bias"], -2)}
    out = attention(*own, causal=True, cp=cp, **scores, **options)
    assert_close(cp.unshard(out.full_tensor(), 1), expected[0])

    tensors["q"][1, 3, 7] = math.nan
    q, k, v = (spread(tensors[name], grid, [BY_ROW, BY_HEAD]) for name in "qkv")
    max_logit = attention(q, k, v, return_stats=True)[1].max_logit
    assert max_logit.full_tensor().isnan().tolist() == [n == 7 for n in range(12)]


def dtensor_sinks_beside_local_operands():
    mesh, rank = mesh_of(4), dist.get_rank()
    q, k, v, sink, _ = operands(kv_heads=4).values()
    expected = attention(q, k, v, sink=sink.requires_grad_())
    (dsink,) = torch.autograd.grad(expected.sin().sum(), sink)
    for placement in (Shard(0), WHOLE):
        own = spread(sink, mesh, [placement]).requires_grad_()
        out = attention(*(x.chunk(4, 2)[rank] for x in (q, k, v)), sink=own)
        assert_close(out, expected.chunk(4, 2)[rank])
        assert_close(torch.autograd.grad(out.sin().sum(), own)[0].full_tensor(), dsink)


def mistakes_with_dtensors():
    mesh, (q, k, v, sink, _) = mesh_of(4), operands().values()
    by_head = spread(q, mesh, [BY_HEAD])
    for call, message in [
        (lambda: attention(spread(q, mesh, [Shard(1)]), k, v), "To shard tokens, pass .* cp"),
        (lambda: attention(DTensor.from_local(q, mesh, [Partial()]), k, v), "q has placements"),
        (lambda: attention(spread(q[:, :, :6], mesh, [BY_HEAD]), k, v), "multiple of the 4 ranks"),
        (lambda: attention(by_head, k, v, sink=sink[:3]), "heads of all ranks, 12"),
        (lambda: attention(by_head, spread(k, mesh_of(2, 2), [WHOLE] * 2), v), "expected q's mesh"),
        (lambda: attention(q, spread(k, mesh, [WHOLE]), v), "k is a DTensor beside a plain q"),
        (lambda: attention(q, k, v, sink=spread(sink, mesh, [BY_ROW])), r"sink has shape \[3\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def compiled_calls_are_accurate(device="cpu"):
    fp8 = EVERYTHING.but(name="everything-fp8", fp8=True)
    cases = EVERYTHING_BATCHED.but(dtype=torch.bfloat16), fp8, EVERYTHING, fp8
    if device == "cpu":  # A GPU would compile more kernels for these.
        cases = cases[0].but(mask=Mask("both")), fp8, EVERYTHING_MASKED, fp8.but(mask=Mask("two"))
        cases = *cases[:3], cases[3].but(dims=(16, 8), values_in_keys=True)
    for way, case in zip(ways(device), cases, strict=True):
        found = differentiate_across(case, device=device, function=compiled(attention), **way)
        assert_accurate(case, *found)


def one_graph_serves_every_packing():
    def layer(x, cp, other):
        q, k, v = cp.shard(x, 1) * (1 + cp.positions[:, None, None] / 10)
        out = attention(q, k[:, :2], v[:, :2].detach(), causal=True, dropout=0.2, cp=cp)
        attend = partial(attention, window=(3, 0), cp=other)
        return cp.unshard(checkpoint(attend, out, k, v, use_reentrant=False))

    def step(function, lengths, way):
        torch.manual_seed(0)
        x = torch.randn(3, sum(lengths), 4, 8, dtype=torch.float64, requires_grad=True)
        torch.manual_seed(dist.get_rank())
        cp = ContextParallel(lengths, **way)
        out = function(x, cp, cp.with_strategy("all_gather"))
        del cp  # The backward pass must do without it.
        return out, torch.autograd.grad(out.sin().sum(), x)

    gc.collect()
    alive = len(handles._contexts)
    for way in ways()[2:3]:
        counter = CompileCounterWithBackend("aot_eager")
        function = compiled(layer, counter)
        for lengths in ([9, 20, 1], [30], [2] * 15):
            assert_close(step(function, lengths, way), step(layer, lengths, way))
        assert counter.frame_count == 1
    torch._dynamo.reset()
    del counter, function
    gc.collect()
    assert len(handles._contexts) == alive


def compiled_ranks_still_compare_and_transforms_are_refused():
    cp, q = ContextParallel([40]), torch.ones(10, 4, 8)
    odd = ContextParallel([30, 10]) if dist.get_rank() == 3 else copy.copy(cp)
    with pytest.raises(ValueError, match="disagree on lengths"):
        compiled(attention, "eager")(q, q, q, cp=odd)
    with pytest.raises(NotImplementedError, match=r"cp is given under a torch\.func transform"):
        torch.func.grad(lambda q: attention(q, q, q, cp=cp).sum())(q)
    for strategy in ("p2p", "a2a"):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(q, q)
            with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                attention(dual, q, q, cp=cp.with_strategy(strategy))


ON_GLOO = [
    dtensors_match_the_plain_call,
    dtensors_are_accurate,
    dtensors_compiled_under_cp_and_with_a_nan,
    dtensor_sinks_beside_local_operands,
    mistakes_with_dtensors,
    compiled_calls_are_accurate,
    one_graph_serves_every_packing,
    compiled_ranks_still_compare_and_transforms_are_refused,
]
ON_NCCL = [partial(dtensors_are_accurate, "cuda"), partial(compiled_calls_are_accurate, "cuda")]
