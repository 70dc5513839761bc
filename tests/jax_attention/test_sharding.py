"""Sharded input on four CPU devices: right results, and no gathers."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from foveal.jax import Stats, attention
from harness.accuracy import assert_accurate
from harness.bias import Bias
from harness.case import Case, make_inputs, packed, padded, segments
from harness.jax_front import arrays_of, differentiate, to_torch
from harness.tables.scores import EVERY_SCORE

pytestmark = pytest.mark.jax

OPTIONS = {"dims": (16, 8), "dtype": torch.float32, "causal": True, "sink": 2, "dlse": True}
IDS = segments(*[[(1, 5 + 6 * row), (0, 2), (2, 30 - 7 * row)] for row in range(4)])
BATCH = Case("sharded-batch", IDS, heads=(8, 4), window=(9, 0), **OPTIONS)
LENGTHS = Case("sharded-lengths", padded(40, [40, 0, 7, 33]), heads=(4, 4), **OPTIONS)
PACK = Case("sharded-pack", packed([9, 20, 1, 6], gap=1), heads=(8, 4), **OPTIONS)
BOTH = ("data", "model")
MODES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}

# The case, and the mesh axes of its batch, its query heads and its key heads.
SPLITS = {
    "batch": (LENGTHS, BOTH, None, None),
    "heads": (BATCH, None, BOTH, BOTH),
    "batch-and-heads": (BATCH, "data", "model", "model"),
    "pack": (PACK, None, BOTH, BOTH),
    "one-key-head": (BATCH.but(heads=(4, 1)), "data", "model", None),
    "key-heads-on-half": (BATCH.but(heads=(8, 2)), None, BOTH, "data"),
    "values-in-keys": (BATCH.but(heads=(8, 2), values_in_keys=True), None, BOTH, "data"),
}


def make_mesh(mode, shape=(2, 2)):
    return jax.make_mesh(shape, BOTH, MODES[mode], devices=jax.devices("cpu"))


def specs_of(case, batch, heads, kv_heads, rows=None):
    tokens = (batch, rows)[-len(case.queries.shape) :]
    specs = dict.fromkeys(("q", "out", "lse"), P(*tokens, heads))
    specs |= dict.fromkeys("kv", P(*tokens, kv_heads))
    specs |= dict.fromkeys(("sink", "alibi", "max_logit"), P(heads))
    if case.bias:
        split = {"b": batch, "h": heads}
        specs["bias"] = P(*map(split.get, case.bias.axes))
    specs |= {f"d{name}": spec for name, spec in specs.items()}
    return specs | {"segment_ids": P(*tokens), "seqlens": P(batch), "cu_seqlens": P()}


def place(arrays, mesh, specs):
    return {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in arrays.items()}


def moves(compiled):
    """The collectives of a program, other than reductions."""
    return re.findall(r"all-gather|all-to-all|collective-permute", compiled.as_text())


def check(case, mesh, specs, function=attention):
    inputs = make_inputs(case, "cpu")
    arrays = place(arrays_of(inputs), mesh, specs)
    program = jax.jit(partial(differentiate, case, function=function))
    compiled = program.lower(arrays).compile()
    results = compiled(arrays)
    assert_accurate(case, inputs, to_torch(results))
    return compiled, results


@pytest.mark.parametrize(
    ("mode", "split"),
    [*itertools.product(["auto", "explicit"], SPLITS), ("mixed", "batch-and-heads")],
)
def test_jit_gathers_nothing(mode, split):
    case, *axes = SPLITS[split]
    mesh, specs = make_mesh(mode), specs_of(case, *axes)
    with jax.set_mesh(mesh):
        compiled, results = check(case, mesh, specs)
    assert moves(compiled) == []
    for name in ("out", "lse", "dq"):
        wanted = NamedSharding(mesh, specs[name])
        assert results[name].sharding.is_equivalent_to(wanted, results[name].ndim), name


@pytest.mark.parametrize(
    ("mode", "split", "bias"),
    [
        ("auto", "batch-and-heads", "bhqk"),
        ("auto", "batch-and-heads", "1hqk"),
        ("explicit", "batch-and-heads", "b11k"),
        ("mixed", "batch-and-heads", "qk"),
        ("explicit", "batch", "hqk"),
        ("auto", "pack", "h1k"),
        ("explicit", "one-key-head", "1hqk"),
        ("auto", "key-heads-on-half", "b1qk"),
    ],
)
def test_the_mask_and_dbias_are_those_of_the_whole_problem(mode, split, bias):
    case, *axes = SPLITS[split]
    # The shards' offsets pass 2^32.
    case = case.but(bias=Bias(bias), batch_offset=2**32 - 1, head_offset=3, **EVERY_SCORE)
    mesh, specs = make_mesh(mode), specs_of(case, *axes)
    with jax.set_mesh(mesh):
        compiled, results = check(case, mesh, specs)
    assert moves(compiled) == []
    wanted = NamedSharding(mesh, specs["bias"])
    assert results["dbias"].sharding.is_equivalent_to(wanted, len(bias))


@pytest.mark.parametrize("manual", [BOTH, ("data",)])
def test_shard_map_takes_traced_offsets_and_sums_dbias(manual):
    case = BATCH.but(bias=Bias("1hqk"), **EVERY_SCORE)
    heads = "model" if "model" in manual else None
    specs = specs_of(case, "data", heads, heads)

    def mapped(**arguments):
        arrays = {name: arguments.pop(name) for name in specs.keys() & arguments.keys()}

        def local(arrays):
            offsets = {"batch_offset": 2 * jax.lax.axis_index("data")}
            offsets |= {"head_offset": 4 * jax.lax.axis_index("model")} if heads else {}
            out, stats = attention(**arrays, **arguments | offsets)
            return out, Stats(stats.lse, jax.lax.pmax(stats.max_logit, "data"))

        in_specs = ({name: specs[name] for name in arrays},)
        out_specs = specs["out"], Stats(specs["lse"], specs["max_logit"])
        options = {"in_specs": in_specs, "out_specs": out_specs, "axis_names": set(manual)}
        return jax.shard_map(local, **options)(arrays)

    mesh = make_mesh("explicit")
    with jax.set_mesh(mesh):
        check(case, mesh, specs_of(case, "data", "model", "model"), mapped)


@pytest.mark.parametrize(
    ("mode", "values_in_keys"), [("auto", False), ("explicit", False), ("auto", True)]
)
def test_two_key_heads_serve_four_devices(mode, values_in_keys):
    case = BATCH.but(heads=(8, 2), values_in_keys=values_in_keys)
    compiled, _ = check(case, make_mesh(mode, (1, 4)), specs_of(case, None, "model", None))
    assert moves(compiled) == []


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_jit_needs_no_current_mesh(mode):
    compiled, _ = check(BATCH, make_mesh(mode), specs_of(BATCH, "data", "model", "model"))
    assert moves(compiled) == []


@pytest.mark.parametrize(
    ("mode", "axes"),
    [
        ("auto", ("data", "model", "model")),
        ("auto", (None, BOTH[::-1], BOTH[::-1])),
        ("auto", (None, None, None)),
        ("mixed", ("data", None, None)),
        ("explicit", ("model", "data", "data")),
    ],
)
def test_input_may_first_meet_the_mesh_inside_jit(mode, axes):
    inputs, specs = make_inputs(BATCH, "cpu"), specs_of(BATCH, *axes)
    arrays = jax.device_get(arrays_of(inputs))
    put = jax.lax.with_sharding_constraint if mode == "auto" else jax.sharding.reshard

    def run(arrays):
        return differentiate(BATCH, {name: put(x, specs[name]) for name, x in arrays.items()})

    with jax.set_mesh(make_mesh(mode)):
        compiled = jax.jit(run).lower(arrays).compile()
        assert_accurate(BATCH, inputs, to_torch(compiled(arrays)))
    assert moves(compiled) == []


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_float64_in_a_context(mode):
    with jax.enable_x64():
        case = BATCH.but(dtype=torch.float64)
        check(case, make_mesh(mode), specs_of(case, "data", "model", "model"))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("case", "axes"),
    [(PACK, (None, "model", "model", "data")), (BATCH.but(heads=(6, 3)), ("data", "model", None))],
    ids=["tokens", "heads-across-groups"],
)
def test_a_split_that_cannot_be_kept_is_gathered(mode, case, axes):
    mesh = make_mesh(mode)
    with jax.set_mesh(mesh):
        compiled, _ = check(case, mesh, specs_of(case, *axes))
    assert "all-gather" in moves(compiled)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("split", ["batch-and-heads", "one-key-head"])
@pytest.mark.parametrize("model_axis", ["manual", "explicit", "auto"])
def test_shard_map_gathers_only_over_an_automatic_axis(model_axis, split, check_vma):
    case, *axes = SPLITS[split]
    mesh, placed = make_mesh("auto" if model_axis == "auto" else "explicit"), specs_of(case, *axes)
    manual, specs = BOTH, placed
    if model_axis != "manual":
        manual, specs = ("data",), specs_of(case, "data", None, None)

    def mapped(**arguments):
        arrays = {name: arguments.pop(name) for name in specs.keys() & arguments.keys()}

        def local(arrays):
            out, stats = attention(**arrays, **arguments)
            return out, Stats(stats.lse, jax.lax.pmax(stats.max_logit, "data"))

        in_specs = ({name: specs[name] for name in arrays},)
        out_specs = specs["out"], Stats(specs["lse"], specs["max_logit"])
        options = {"in_specs": in_specs, "out_specs": out_specs, "check_vma": check_vma}
        return jax.shard_map(local, axis_names=set(manual), **options)(arrays)

    with jax.set_mesh(mesh):
        compiled, _ = check(case, mesh, placed, mapped)
    # JAX 0.10 itself gathers the arguments of a shard_map over the explicit axes it leaves out.
    if model_axis != "explicit" or jax.__version_info__ >= (0, 11):
        assert bool(moves(compiled)) == (model_axis == "auto")


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("with_sink", "axes"),
    [(False, ("data", "model")), (True, ("data", "model")), (True, (BOTH, None))],
)
def test_a_mapped_axis_may_be_the_sharded_one(mode, with_sink, axes):
    def gradients(q, k, v, sink):
        def loss(q, k, v, sink):
            one = partial(attention, causal=True, sink=sink if with_sink else None)
            return jnp.square(jax.vmap(one)(q, k, v)).sum()

        return jax.grad(loss, (0, 1, 2, 3))(q, k, v, sink)

    arrays = arrays_of(make_inputs(BATCH.but(queries=padded(20, [20] * 4)), "cpu"))
    arrays = {name: arrays[name] for name in ("q", "k", "v", "sink")}
    expected = jax.jit(gradients)(**arrays)
    mesh = make_mesh(mode)
    arrays = place(arrays, mesh, specs_of(BATCH, *axes, axes[1]))
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradients).lower(**arrays).compile()
        for found, wanted in zip(compiled(**arrays), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
    assert moves(compiled) == []


@pytest.mark.parametrize("row", range(4))
def test_a_nan_on_any_device_reaches_max_logit(row):
    q = np.ones((4, 3, 2, 8), np.float32)
    q[row, 1, 1] = np.nan
    peaks = jax.jit(lambda q: attention(q, q, q, return_stats=True)[1].max_logit)
    sharded = jax.device_put(q, NamedSharding(make_mesh("auto"), P(BOTH)))
    np.testing.assert_array_equal(peaks(sharded), peaks(jax.device_put(q, jax.devices("cpu")[0])))
