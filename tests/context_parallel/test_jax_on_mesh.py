"""`cp` under plain `jit`, against the same call without it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from foveal.jax import ContextParallel, Spans, attention

pytestmark = pytest.mark.jax

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
TOKENS = 14  # The layouts pad it.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def make_mesh(*kinds):
    return jax.make_mesh((2, 2), ("other", "cp"), kinds, devices=jax.devices("cpu"))


def results(cp, arrays, ids, mask, spec=None):
    """Every result and gradient, in the tokens' own order."""
    token_axis = ids.ndim - 1
    dims = {"q": token_axis, "k": token_axis, "v": token_axis, "bias": -2}

    def loss(arrays):
        if cp:
            arrays = {n: cp.shard(x, dims[n]) if n in dims else x for n, x in arrays.items()}
        if spec:
            arrays["q"] = jax.sharding.reshard(arrays["q"], spec)
        own_ids = cp.shard(ids, token_axis) if cp else ids
        options = {"causal": True, "dropout": 0.25, "seed": 3, "return_stats": True, "mask": mask}
        if cp and isinstance(mask, Spans):
            options["mask"] = mask._replace(query=cp.shard(mask.query, -3))
        elif cp and mask is not None:
            options["mask"] = cp.shard(mask, -2)
        out, (lse, peak) = attention(**arrays, segment_ids=own_ids, cp=cp, **options)
        if spec:
            assert jax.typeof(out).sharding.spec == spec
        if cp:
            out, lse = cp.unshard(out, token_axis), cp.unshard(lse, token_axis)
        return jnp.sin(out).sum() + jnp.cos(lse).sum(), (out, lse, peak)

    return jit(jax.grad(loss, has_aux=True))(arrays)


@pytest.mark.parametrize(
    ("kinds", "strategy", "batch", "spec", "form"),
    [
        ((AUTO, AUTO), "p2p", (2,), None, "spans"),
        ((AUTO, AUTO), "a2a", (), None, None),
        ((EXPLICIT, EXPLICIT), "all_gather", (2,), P(None, "cp", "other", None), "booleans"),
        ((EXPLICIT, AUTO), "a2a", (2,), P("other", None, None, None), "spans"),
        ((AUTO, AUTO), "a2a+p2p", (3,), None, None),
    ],
)
def test_whole_arrays_give_the_results_of_one_device(kinds, strategy, batch, spec, form):
    random = np.random.default_rng(0)
    shapes = dict.fromkeys("kv", (*batch, TOKENS, 2, 8))
    shapes |= {"q": (*batch, TOKENS, 4, 8), "sink": (4,), "bias": (4, TOKENS, TOKENS)}
    arrays = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    ids = np.broadcast_to(1 + (np.arange(TOKENS) >= 5), (*batch, TOKENS))
    ends = np.sort(random.integers(-2, TOKENS + 2, (*batch, TOKENS, 3, 2)))
    mask = {
        "spans": Spans(ends[..., :2, :], ends[..., 2, :] + [-3, 5]),
        "booleans": random.random((4, TOKENS, TOKENS)) < 0.6,
    }.get(form)
    axis_name = ("other", "cp") if strategy == "a2a+p2p" else "cp"
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = results(None, arrays, ids, mask)
        with jax.set_mesh(make_mesh(*kinds)):
            cp = ContextParallel(TOKENS, axis_name=axis_name, strategy=strategy, multiple_of=4)
            actual = results(cp, arrays, ids, mask, spec)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-11), actual, expected)


def test_a_sharded_batch_is_not_gathered():
    mesh = make_mesh(AUTO, AUTO)
    cp = ContextParallel(16, axis_name="cp", mesh=mesh)
    sharding = jax.NamedSharding(mesh, P("other", "cp"))
    x = jax.ShapeDtypeStruct((2, 16, 2, 8), jnp.float32, sharding=sharding)
    program = jit(partial(attention, causal=True, cp=cp)).lower(x, x, x).compile().as_text()
    assert "collective-permute" in program
    assert "all-gather" not in program
    assert "all-to-all" not in program
