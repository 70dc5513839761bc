"""A tree gives each branch the loss and the gradients of that branch run alone."""

import numpy as np
import pytest
import torch

from foveal.torch import attention, masks

# Two roots, a fork below a fork, an empty segment, and then three rows of padding.
LENGTHS, PARENTS = [150, 70, 0, 33, 140, 1, 90, 20, 45], [-1, 0, 0, 2, 2, 4, 4, -1, 7]
TOKENS = sum(LENGTHS) + 3


def branches():
    rows = dict(enumerate(torch.arange(sum(LENGTHS)).split(LENGTHS)))
    for segment, parent in enumerate(PARENTS):
        if parent >= 0:
            rows[segment] = torch.cat([rows[parent], rows[segment]])
    return [path for segment, path in rows.items() if segment not in PARENTS]


def alone(q, k, v, sink, window, slopes):
    """Unfused, in float64."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    behind = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5 - slopes * behind
    scores = scores.masked_fill((behind < 0) | (behind >= (window or TOKENS)), -torch.inf)
    weights = torch.cat([scores, sink[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)


def with_pytorch(tensors, weights, window, slopes, has_sink, device="cpu", dtype=torch.float64):
    q, k, v, sink = leaves = [x.detach().to(device, dtype).requires_grad_() for x in tensors]
    tree = (torch.tensor(x, device=device) for x in (LENGTHS, PARENTS))
    spans, positions = masks.tree(*tree, TOKENS, window)
    options = {"sink": sink} if has_sink else {"bias": slopes * positions}
    out = attention(q, k, v, mask=spans, causal=True, **options).cpu().double()
    return out.detach(), torch.autograd.grad(out, leaves, weights.double(), materialize_grads=True)


def step_in_jax(window, tree, tensors, weights):
    import jax

    from foveal.jax import attention, masks

    spans, _ = masks.tree(*tree, TOKENS, window)
    out, backward = jax.vjp(lambda *x: attention(*x[:3], mask=spans, sink=x[3]), *tensors)
    return out, backward(weights)


def with_jax(tensors, weights, window, slopes, has_sink):
    import jax

    *arrays, dout = (x.detach().float().numpy() for x in (*tensors, weights))
    given = jax.device_put((np.array([LENGTHS, PARENTS]), arrays, dout), jax.devices("cpu")[0])
    results = jax.jit(step_in_jax, static_argnums=0)(window, *given)
    return jax.tree.map(lambda x: torch.from_numpy(np.array(x)), results)


def on_a_gpu(*given):
    return with_pytorch(*given, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(
    ("run", "has_sink", "tolerance"),
    [
        pytest.param(with_pytorch, True, 1e-12, id="sinks"),
        pytest.param(with_pytorch, False, 1e-12, id="alibi as a bias"),
        pytest.param(with_jax, True, 1e-5, id="jax", marks=pytest.mark.jax),
        pytest.param(on_a_gpu, True, 2.0**-6, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_each_branch_is_as_if_alone(run, has_sink, tolerance, window):
    torch.manual_seed(0)
    shapes = [(TOKENS, heads, 64) for heads in (4, 2, 2)] + [(4,)]
    tensors = [torch.randn(shape).bfloat16().double().requires_grad_() for shape in shapes]
    sink = tensors[3] if has_sink else torch.full((4,), -torch.inf).double()
    slopes = torch.rand(4, 1, 1).double() * (0 if has_sink else 0.1)
    for rows in branches():
        weights = torch.zeros(shapes[0]).double()
        weights[rows] = torch.randn(len(rows), 4, 64).bfloat16().double()
        expected = alone(*(x[rows] for x in tensors[:3]), sink, window, slopes)
        gradients = torch.autograd.grad(expected, tensors, weights[rows], materialize_grads=True)
        out, found = run(tensors, weights, window, slopes, has_sink)
        assert not out[-3:].any()
        for actual, wanted in zip([out[rows], *found], [expected, *gradients], strict=True):
            assert (actual.cpu() - wanted).norm() <= tolerance * wanted.norm()
