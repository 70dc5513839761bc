"""`select` in JAX: the table, and its transformations, sharding and export."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P

from attention.test_fp8 import on
from foveal.jax import Selection, attention
from harness import jax_front
from harness.case import Case, dense, make_inputs
from harness.jax_front import to_jax
from harness.selection import Select, make_selection
from harness.tables import selections as tables
from jax_attention.test_compilation import export
from jax_attention.test_mask import assert_close
from jax_attention.test_sharding import SPLITS, check, make_mesh, moves, specs_of
from sparse.test_select import BAD_SELECTIONS

pytestmark = [pytest.mark.jax, pytest.mark.select]

CASE = Case("selected", dense(2, 23), heads=(4, 4), dims=(8, 8), dtype=torch.float32)
CASE = CASE.but(select=Select(5, 2, 4, per_head=True))
NO_KEYS = next(case for case in tables.SMALL if case.select.count == 0)


@jax.grad
def gradient(q, select):
    return jnp.sin(attention(q, q, q, select=select)).sum()


@pytest.mark.parametrize(
    ("case", "where"), [*on("cpu", [*tables.SMALL[::17], NO_KEYS]), *on("cuda", tables.SMALL[::7])]
)
def test_a_sample_of_the_table(case, where):
    jax_front.check(case, where)


@pytest.mark.parametrize(
    ("mode", "split", "per_head"),
    [
        ("explicit", "batch-and-heads", True),
        ("auto", "pack", False),
        ("auto", "one-key-head", True),
        ("explicit", "key-heads-on-half", True),
    ],
)
def test_lists_are_sharded_like_the_batch_and_the_key_heads(mode, split, per_head):
    case, batch, heads, kv_heads = SPLITS[split]
    mesh, specs = make_mesh(mode), specs_of(case, batch, heads, kv_heads)
    specs["select"] = specs["k"] if per_head else P()
    with jax.set_mesh(mesh):
        compiled, _ = check(case.but(select=Select(4, 2, 2, per_head=per_head)), mesh, specs)
    assert moves(compiled) == []


@pytest.mark.parametrize("per_head", [True, False])
def test_devices_that_share_key_heads_pick_their_lists(per_head):
    case = SPLITS["heads"][0].but(heads=(8, 2), select=Select(4, 2, per_head=per_head))
    mesh, specs = make_mesh("explicit", (1, 4)), specs_of(case, None, "model", None)
    with jax.set_mesh(mesh):
        check(case, mesh, specs | {"select": P()})


@pytest.mark.parametrize(("rows", "axis"), [((2, 23), 0), ((23,), None)])
def test_vmap_over_selections(rows, axis):
    case = CASE.but(queries=dense(*rows))
    cases = [case.but(name=str(n)) for n in range(3)]
    qs = to_jax([make_inputs(each, "cpu").q for each in cases])
    own = to_jax([make_selection(each if axis == 0 else case, "cpu") for each in cases])
    select = jax.tree.map(lambda *x: jnp.stack(x), *own) if axis == 0 else own[0]
    found = jax.jit(jax.vmap(gradient, (0, axis)))(jnp.stack(qs), select)
    assert_close(found, list(map(jax.jit(gradient), qs, own)))


def test_a_selection_can_be_the_input_of_an_exported_program():
    inputs = make_inputs(CASE, "cpu")
    q, select = to_jax((inputs.q, inputs.select))
    other = Selection(select.indices[:, ::-1], 2, 4)
    assert_close(export(gradient, q, select).call(q, other), jax.jit(gradient)(q, other))


def test_a_selection_lowers_for_a_gpu():
    inputs = make_inputs(CASE.but(dtype=torch.bfloat16), "cpu")
    traced = jax.jit(gradient).trace(*to_jax((inputs.q, inputs.select)))
    assert "foveal_backward" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_numpy_indices_past_32_bits_do_not_wrap_around():
    q = to_jax(make_inputs(CASE, "cpu").q)
    indices = np.broadcast_to(np.array([5 - 2**32, 2**32 + 6, 7]), (2, 23, 1, 3))
    assert_close(attention(q, q, q, select=Selection(indices)), np.broadcast_to(q[:, 7:8], q.shape))


def test_a_bad_selection_is_named():
    q, k = to_jax((torch.zeros(2, 6, 4, 8), torch.zeros(2, 5, 2, 8)))
    for select, message in BAD_SELECTIONS:
        with pytest.raises((TypeError, ValueError)) as error:
            attention(q, k, k, select=to_jax(select))
        assert message in str(error.value)
    repeated = to_jax(Selection(torch.ones(2, 6, 1, 2, dtype=torch.int32)))
    with pytest.raises(Exception, match=r"select\.indices repeats 1"):
        attention(q, k, k, select=repeated).block_until_ready()
