"""`top_keys` and `selected_weights` in JAX."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P

from context_parallel.test_jax import make_context
from foveal.jax import Selection, selected_weights, top_keys
from harness.jax_front import to_jax, to_torch
from sparse.indexer import CASES, TARGETS, check_selected_weights, check_top_keys

pytestmark = pytest.mark.jax


def traced(function, device, *arguments, **options):
    """Calls it under jit, from and to PyTorch's tensors. With no device, jit places them."""
    static = {name: options.pop(name) for name in [*options] if isinstance(options[name], int)}
    given = to_jax((arguments, options), device or "cpu")
    arguments, options = given if device else jax.device_get(given)
    return to_torch(jax.jit(partial(function, **static))(*arguments, **options))


def differentiate(function, device, q, k, weights, dscores, count, **options):
    def both(q, k, weights, dscores, **options):
        choose = lambda *arrays: function(*arrays, count, **options)[::-1]  # noqa: E731
        scores, pull_back, select = jax.vjp(choose, q, k, weights, has_aux=True)
        return select.indices, scores, *pull_back(dscores)

    return traced(both, device, q, k, weights, dscores, **options)


@pytest.mark.parametrize("each", CASES[1:4], ids=str)
def test_top_keys(each, device):
    check_top_keys(each, "cpu", partial(differentiate, top_keys, device))


def test_selected_weights(device):
    each, options = TARGETS[1]
    check_selected_weights(each, "cpu", partial(traced, selected_weights, device), **options)


def test_vmap():
    def mapped(q, k, weights, count, **options):
        return jax.vmap(partial(top_keys, count=count, **options))(q, k, weights)

    check_top_keys(CASES[0], "cpu", partial(differentiate, mapped, "cpu"))


def test_the_backward_reads_xlas_flag_for_determinism(monkeypatch):
    q = jnp.ones((6, 2, 8))  # XLA reads the variable once, and must not see this one.
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops")
    gradient = jax.grad(lambda q: top_keys(q, q, q[..., 0], 2)[1].sum())
    text = jax.jit(gradient).lower(q).as_text()
    assert "deterministic = true" in text
    assert "deterministic = false" not in text


def test_numpys_wide_indices_do_not_wrap_around():
    q, indices = jnp.zeros((1, 1, 8)), np.array([[[2**32, -(2**32), 0]]])
    assert selected_weights(q, q, q[..., 0], Selection(indices)).tolist() == [[[0, 0, 1]]]


def test_bad_arguments_are_named():
    q = jnp.ones((6, 2, 8))
    with pytest.raises(ValueError, match=r"weights has shape \[6\]; expected \[6, 2\]"):
        top_keys(q, q, q[:, 0, 0], 2)


def test_under_context_parallelism():
    each = CASES[4].but(causal=True, dtype=torch.float32)
    cp = make_context(each.queries.shape[-1], 4, multiple_of=5)
    axis = len(each.queries.shape) - 1

    def across(function, *arrays):
        own = (cp.shard(x, axis, fill=math.nan if x.dtype.kind == "f" else 7) for x in arrays)
        split = P(*[None] * axis, "cp")
        results = jax.shard_map(function, mesh=cp.mesh, in_specs=split, out_specs=split)(*own)
        return jax.tree.map(partial(cp.unshard, dim=axis), results)

    def choose(q, k, weights, count, segment_ids, **options):
        def on_device(q, k, weights, ids):
            return top_keys(q, k, weights, count, segment_ids=ids, cp=cp, **options)

        return across(on_device, q, k, weights, segment_ids)

    def sums(q, k, lse, select, segment_ids, causal):
        def on_device(q, k, lse, indices, ids):
            own = Selection(indices, select.key_block)
            return selected_weights(q, k, lse, own, segment_ids=ids, causal=causal, cp=cp)

        return across(on_device, q, k, lse, select.indices, segment_ids)

    check_top_keys(each, "cpu", partial(differentiate, choose, None))
    check_selected_weights(each, "cpu", partial(traced, sums, None))
