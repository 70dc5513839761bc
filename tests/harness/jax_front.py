"""Runs a case through `foveal.jax.attention`. Inputs and results are PyTorch's, for the judge."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

from foveal.jax import attention
from harness.accuracy import assert_accurate
from harness.case import make_inputs


def to_jax(tree, device="cpu"):
    """Copies through the host, which needs no agreement between the frameworks' streams."""

    def convert(x):
        if not isinstance(x, torch.Tensor):
            return x
        x = x.cpu().contiguous()
        if x.dtype is torch.bfloat16:
            values = x.view(torch.int16).numpy().view(jnp.bfloat16)
        elif x.dtype is torch.float8_e4m3fn:
            values = x.view(torch.int8).numpy().view(jnp.float8_e4m3fn)
        elif x.dtype is torch.float8_e8m0fnu:
            values = x.view(torch.int8).numpy().view(jnp.float8_e8m0fnu)
        else:
            values = x.numpy()
        return jax.device_put(values, jax.local_devices(backend=device)[0])

    return jax.tree.map(convert, tree)


def to_torch(tree, device="cpu"):
    def convert(x):
        values = np.array(x)
        if x.dtype == jnp.bfloat16:
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(values).to(device)

    return jax.tree.map(convert, tree)


def arrays_of(inputs, device="cpu"):
    """The case's arrays by name: `attention`'s, `dout` and `dlse`."""
    named = vars(inputs) | inputs.documents
    return to_jax({n: x for n, x in named.items() if n != "documents" and x is not None}, device)


def differentiate(case, arrays, function=attention):
    """Every result of one forward and one backward pass, by name."""
    seeds = {name: arrays[f"d{name}"] for name in ("out", "lse") if f"d{name}" in arrays}
    leaves = {name: arrays[name] for name in ("q", "k", "v", "sink") if name in arrays}
    leaves |= {"bias": arrays["bias"]} if case.with_dbias else {}
    fixed = {n: x for n, x in arrays.items() if n not in (*leaves, "dout", "dlse")}
    fixed |= {"v": None} if case.values_in_keys else {}

    def forward(leaves):
        out, stats = function(**leaves, **fixed, **case.options, return_stats=True)
        results = {"out": out, **stats._asdict()}
        return {name: results[name] for name in seeds}, results

    _, backward, results = jax.vjp(forward, leaves, has_aux=True)
    return results | {f"d{name}": gradient for name, gradient in backward(seeds)[0].items()}


def run(case, inputs):
    device = inputs.q.device.type
    wide = case.dtype is torch.float64 or case.index_dtype is torch.int64
    with jax.enable_x64(wide):
        results = jax.jit(partial(differentiate, case))(arrays_of(inputs, device))
        assert results["out"].devices() == {jax.devices(device)[0]}
        return to_torch(results, device)


def check(case, device):
    inputs = make_inputs(case, device)
    if inputs.q.dtype is not torch.float8_e4m3fn:
        return assert_accurate(case, inputs, run(case, inputs))
    # JAX refuses to differentiate e4m3 input.
    arrays = arrays_of(inputs, device)
    codes = {name: arrays.pop(name) for name in "qkv" if name in arrays}
    results = differentiate(case, arrays, partial(attention, **codes))
    assert_accurate(case, inputs, to_torch(results, device), without=("dq", "dk", "dv"))
