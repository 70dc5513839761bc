"""Context parallelism inside `shard_map`, on four CPU devices."""

import copy
import math
import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from foveal.jax import LSE_NAME, OUT_NAME, ContextParallel, Selection, Spans, Stats, attention
from harness.accuracy import assert_accurate
from harness.case import make_inputs
from harness.jax_front import arrays_of, differentiate, to_torch
from harness.tables import parallel as tables
from harness.tables.parallel import EVERYTHING, EVERYTHING_BATCHED, STRATEGIES

pytestmark = pytest.mark.jax

PAIR = ("inner", "outer")
TOKENS = 30

# Optimising machine code would take most of these tests' time.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def make_mesh(ranks, kind=AxisType.Auto):
    """Of one axis, or for a pair of sizes, of two."""
    shape, names = ((ranks,), ("cp",)) if isinstance(ranks, int) else (ranks, PAIR)
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices)


def make_context(total, ranks, kind=AxisType.Auto, mesh=None, **settings):
    axis_name = "cp" if isinstance(ranks, int) else PAIR
    return ContextParallel(
        total, axis_name=axis_name, mesh=mesh or make_mesh(ranks, kind), **settings
    )


def ids_of(side):
    ids = np.zeros(math.prod(side.shape), np.int32)
    for number, (start, length) in enumerate(side.documents().values(), 1):
        ids[start : start + length] = number
    return ids.reshape(side.shape)


def across(cp, check_vma=True, function=attention):
    """`attention` on whole arrays, by way of `cp`."""
    split = "cp" if cp.axis_name == "cp" else PAIR[::-1]

    def call(q, k, v, return_stats=False, **given):
        axis = q.ndim - 3
        if isinstance(given.get("mask"), Spans):
            given |= {
                f"spans_{n}": x for n, x in given.pop("mask")._asdict().items() if x is not None
            }
        if select := given.pop("select", None):
            given["indices"] = select.indices
        given |= {"q": q, "k": k, "v": v}
        options = {name: x for name, x in given.items() if not isinstance(x, jax.Array)}
        arrays = {n: x for n, x in given.items() if n not in options}
        by_token = {"q", "k", "v", "segment_ids", "spans_query", "indices"}
        axes = dict.fromkeys(arrays.keys() & by_token, axis)
        for name in arrays.keys() & {"bias", "mask"}:
            if arrays[name].shape[-2:-1] == (cp.total_length,):
                axes[name] = arrays[name].ndim - 2
        for name, dim in axes.items():
            floating = jnp.issubdtype(arrays[name].dtype, jnp.floating)
            arrays[name] = cp.shard(arrays[name], dim, fill=math.nan if floating else 7)

        def on_device(arrays):
            spans = {n: arrays.pop(f"spans_{n}") for n in Spans._fields if f"spans_{n}" in arrays}
            arrays |= {"mask": Spans(**spans)} if spans else {}
            if select:
                arrays["select"] = Selection(arrays.pop("indices"), select.key_block)
            return function(**arrays, **options, cp=cp, return_stats=True)

        specs = {name: P(*[None] * axes[name], split) if name in axes else P() for name in arrays}
        out, stats = jax.shard_map(
            on_device,
            mesh=cp.mesh,
            in_specs=(specs,),
            out_specs=(specs["q"], Stats(specs["q"], P())),
            check_vma=check_vma,
        )(arrays)
        out, stats = cp.unshard(out, axis), stats._replace(lse=cp.unshard(stats.lse, axis))
        return (out, stats) if return_stats else out

    return call


def check(case, ranks, strategy, layout, check_vma=True, held=False, **settings):
    side = case.queries
    if layout in ("balanced", "document_zigzag"):
        slots = tables.lengths_of(side)[0]
        settings["lengths"] = slots[0] if len(side.shape) == 2 else slots
    inputs = make_inputs(case, "cpu")
    if held:
        settings["mask"] = jax.tree.map(np.asarray, inputs.mask)
    cp = make_context(side.shape[-1], ranks, strategy=strategy, layout=layout, **settings)
    with jax.enable_x64(case.dtype is torch.float64):
        arrays = {n: x for n, x in arrays_of(inputs).items() if n not in inputs.documents}
        if held:
            del arrays["mask"]
        if inputs.documents:
            arrays["segment_ids"] = ids_of(side)
        everywhere = jax.NamedSharding(cp.mesh, P())
        run = jit(
            partial(differentiate, case, function=across(cp, check_vma)), out_shardings=everywhere
        )
        assert_accurate(case, inputs, to_torch(run(jax.tree.map(np.asarray, arrays))))


WAYS = [(ranks, strategy) for strategy in STRATEGIES for ranks in (2, 3, 4)] + [((2, 2), "a2a+p2p")]


@pytest.mark.parametrize(("ranks", "strategy"), WAYS, ids=str)
def test_every_option_at_once(ranks, strategy):
    index = WAYS.index((ranks, strategy))
    cases = EVERYTHING, EVERYTHING_BATCHED, tables.EVERYTHING_SPANNED, tables.EVERYTHING_MASKED
    case = cases[index % 2 + 2 * (index % 3 > 0)]  # Each strategy on two ranks has no mask.
    settings = {"multiple_of": 1 + index % 3, "held": strategy == "all_gather" and ranks == 3}
    check(case, ranks, strategy, tables.LAYOUTS[(index + 1) % 5], **settings)


@pytest.mark.parametrize(
    ("name", "ranks", "strategy", "layout"),
    [
        ("chunks", 2, "a2a", "zigzag"),
        ("narrow-window", 4, "all_gather", "striped"),
        ("192-128", 2, "p2p", "contiguous"),
        ("fewer-tokens-than-ranks", 3, "p2p", "zigzag"),
        ("no-tokens", 2, "a2a", "zigzag"),
        ("bias-by-key", (2, 2), "a2a+p2p", "striped"),
        ("everything-raw", (2, 2), "a2a+p2p", "zigzag"),
        ("everything-in-keys", 3, "all_gather", "zigzag"),
        ("fp8-in-keys", (2, 2), "a2a+p2p", "striped"),
    ],
    ids=str,
)
def test_special_cases(name, ranks, strategy, layout):
    """Each is a program to compile, so the PyTorch tests have the whole table."""
    check(next(case for case in tables.CASES if case.name == name), ranks, strategy, layout)


@pytest.mark.parametrize(
    ("case", "ranks", "strategy", "settings"),
    [
        (tables.SEVEN_KEY_HEADS, 2, "a2a", {"check_vma": False}),
        (tables.SEVEN_KEY_HEADS, (2, 2), "all_gather", {"check_vma": False}),
        (tables.SEVEN_KEY_HEADS, (2, 2), "a2a", {}),
        (tables.SEVEN_KEY_HEADS, 1, "p2p", {"multiple_of": 16}),
    ],
)
def test_other_meshes(case, ranks, strategy, settings):
    check(case, ranks, strategy, "zigzag", **settings)


def operands(*batch):
    return tuple(jax.random.normal(jax.random.key(0), (3, *batch, TOKENS, 4, 8)))


def assert_close(actual, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected)


def gradient_of(function, **options):
    return jit(jax.grad(lambda *x: jnp.sin(function(*x, **options)).sum(), (0, 1, 2)))


def test_a_new_packing_compiles_nothing():
    call = across(make_context(TOKENS, 4))
    run = jax.jit(lambda ids: call(*operands(), segment_ids=ids, causal=True, chunk=4))
    for lengths in ([30], [7, 1, 22]):
        ids = jnp.repeat(jnp.arange(1, len(lengths) + 1), np.array(lengths))
        assert_close(run(ids), attention(*operands(), segment_ids=ids, causal=True, chunk=4))
    assert run._cache_size() == 1


@pytest.mark.parametrize("batch", [(), (2,)])
def test_static_lengths_are_the_documents(batch):
    cp = make_context(TOKENS, 3, lengths=[7, 0, 23], layout="document_zigzag")
    ids = jnp.broadcast_to(1 + (jnp.arange(TOKENS) >= 7), (*batch, TOKENS))
    expected = attention(*operands(*batch), segment_ids=ids)
    assert_close(jax.jit(across(cp))(*operands(*batch)), expected)


def test_a_window_moves_only_its_keys():
    call = across(make_context(TOKENS, 3, layout="contiguous"))
    ids = jnp.ones(TOKENS, jnp.int32)
    text = jax.jit(lambda *x: call(*x, segment_ids=ids, window=(3, 0))).lower(*operands()).as_text()
    moves = re.findall(r"collective_permute.*pairs = dense<(.*?)>.*-> tensor<(\d+)x", text)
    assert moves == [("[[0, 1], [1, 2]]", "3")] * 2


def test_under_vmap_and_checkpoint():
    def mapped(q, k, v, **options):
        keep = jax.checkpoint_policies.save_only_these_names(OUT_NAME, LSE_NAME)
        return jax.vmap(jax.checkpoint(partial(attention, **options), policy=keep))(q, k, v)

    def function(*arguments, **options):
        out, stats = mapped(*arguments, **options)
        return out, stats._replace(max_logit=stats.max_logit.max(0))

    call = across(make_context(TOKENS, (2, 2), strategy="a2a+p2p"), function=function)
    expected = gradient_of(attention, causal=True)(*operands(2))
    assert_close(gradient_of(call, causal=True)(*operands(2)), expected)


def test_explicit_mesh_axes_beside_data_parallelism():
    mesh = jax.make_mesh(
        (2, 2), ("data", "cp"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu")
    )
    cp, spec = ContextParallel(TOKENS, axis_name="cp", multiple_of=4), P("data", "cp")
    whole = jax.tree.map(np.asarray, operands(2))
    expected = gradient_of(attention, causal=True)(*whole)

    def call(*whole):
        shards = [cp.shard(x, 1) for x in whole]
        assert jax.typeof(shards[0]).sharding.spec[:2] == ("data", "cp")
        local = partial(attention, causal=True, cp=cp)
        return cp.unshard(jax.shard_map(local, in_specs=spec, out_specs=spec)(*shards), 1)

    with jax.set_mesh(mesh):
        assert cp.rows == 16
        assert_close(gradient_of(call)(*jax.device_put(whole, P("data"))), expected)


def test_a_context_is_a_static_value():
    cp = ContextParallel(8, axis_name="cp", lengths=[3, 5])
    assert {cp: 1}[ContextParallel(8, axis_name="cp", lengths=np.array([3, 5]))] == 1
    assert cp.with_strategy("a2a") != cp == cp.with_strategy("a2a").with_strategy("p2p")
    tokens = make_context(6, 2, multiple_of=4).shard(np.arange(6), fill=-100)
    assert tokens.tolist() == [0, 1, -100, -100, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_context_with_a_mesh_can_be_pickled(kind):
    cp = make_context(8, 2, kind, lengths=[3, 5], layout="document_zigzag")
    loaded = pickle.loads(pickle.dumps(cp))
    with jax.set_mesh(cp.mesh):
        assert loaded.shard(np.arange(8)).tolist() == cp.shard(np.arange(8)).tolist()
    assert copy.deepcopy(cp) == copy.copy(cp) == cp


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_lowers_for_a_gpu(strategy):
    halves = [x.astype(jnp.bfloat16) for x in operands()]
    traced = gradient_of(across(make_context(TOKENS, 2, strategy=strategy))).trace(*halves)
    assert "foveal_backward" in traced.lower(lowering_platforms=("cuda",)).as_text()


def inside(cp=None, heads=4, rows=15, **options):
    q = jnp.zeros((rows, heads, 8))
    call = partial(attention, q, q, q, cp=cp or ContextParallel(TOKENS, axis_name="cp"), **options)
    jax.eval_shape(jax.shard_map(call, mesh=make_mesh(2), in_specs=(), out_specs=P("cp")))


def beside_a_split_batch():
    with jax.set_mesh(make_mesh((2, 2), AxisType.Explicit)):
        cp, spec = ContextParallel(TOKENS, axis_name="inner"), P(None, "inner")
        q = jax.device_put(np.zeros((2, TOKENS, 4, 8), np.float32), P("outer", "inner"))
        options = {"in_specs": spec, "out_specs": spec, "axis_names": {"inner"}}
        jax.eval_shape(jax.shard_map(partial(attention, cp=cp), **options), q, q, q)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_context(-1, 2), "total_length is -1"),
        (lambda: make_context(8, 2, layout="snake"), 'layout is "snake"'),
        (lambda: make_context(8, 2, strategy="ring"), "strategy is 'ring'"),
        (lambda: make_context(8, 2, strategy="a2a+p2p"), "axis_name is 'cp'; .* a pair"),
        (lambda: make_context(8, 2, layout="document_zigzag"), "lengths is None"),
        (lambda: make_context(8, 2, lengths=[3, 4]), "adds up to total_length, 8"),
        (lambda: make_context(8, 2).shard(np.zeros(7)), "expected 8 tokens along dim 0"),
        (lambda: ContextParallel(8, axis_name="cp").rows, "Give ContextParallel a mesh"),
        (lambda: attention(*operands(), cp=make_context(TOKENS, 4)), "all devices' 32 tokens"),
        (lambda: inside(make_context(TOKENS, 3)), "expected the shard_map's"),
        (beside_a_split_batch, "q is split as .*outer.* that the shard_map leaves out"),
        (lambda: inside(rows=30), "q has 30 tokens .* expected this rank's 15"),
        (lambda: inside(make_context(TOKENS, 2, strategy="a2a"), heads=3), "q has 3 heads"),
        (lambda: inside(cu_seqlens=np.array([0, 15])), "cu_seqlens is given beside cp"),
        (lambda: inside(segment_ids=np.ones(30, int)), r"segment_ids has shape \[30\]"),
        (lambda: inside(segment_ids=(np.ones(15, int),) * 2), "segment_ids is a pair"),
        (lambda: inside(bias=np.zeros((15, 15))), r"broadcasts to \[4, 15, 30\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
