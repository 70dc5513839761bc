"""Runs a case through `foveal.torch.attention`."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

from foveal.torch import Stats, _private, attention
from harness.accuracy import assert_accurate
from harness.case import make_inputs
from harness.layouts import arrange

fills_workspace = True  # Not with `--initcheck`.


@contextlib.contextmanager
def poisoned(value=math.nan):
    """Results start as `value`, and workspace as 0xFF bytes: NaN in every float dtype."""

    def filling(owner, name):
        empty = getattr(owner, name)

        def filled(*args, **kwargs):
            tensor = empty(*args, **kwargs)
            if tensor.is_floating_point():
                return tensor.fill_(value)
            return tensor.fill_(255) if fills_workspace else tensor

        return mock.patch.object(owner, name, empty and filled)  # An allocator may be missing.

    with (
        filling(torch, "empty"),
        filling(torch.Tensor, "new_empty"),
        filling(_private, "empty_on_cpu"),
        filling(_private, "empty_on_current_gpu"),
    ):
        yield


def _if_given(inputs):
    return {
        name: x for name in ("fp8", "mask", "select") if (x := getattr(inputs, name)) is not None
    }


def differentiate(case, inputs, function=attention):
    """Every result of one forward and one backward pass, by name."""
    q, k, v, dout = arrange(case.layout, inputs.q, inputs.k, inputs.v, inputs.dout)
    leaves = {"dq": q, "dk": k, "dv": v, "dsink": inputs.sink}
    leaves |= {"dbias": inputs.bias} if case.with_dbias else {}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items() if x is not None}
    q, k, v = map(leaves.get, ("dq", "dk", "dv"))
    for x in (q, k, v)[: len(inputs.fp8 or ())]:
        x.grad_dtype = case.dtype
    options = {"alibi": inputs.alibi, **_if_given(inputs), **inputs.documents, **case.options}
    options["bias"] = leaves.get("dbias", inputs.bias)
    out, stats = function(q, k, v, sink=leaves.get("dsink"), return_stats=True, **options)
    roots = [(out, dout)] + ([] if inputs.dlse is None else [(stats.lse, inputs.dlse)])
    outputs, seeds = zip(*roots, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds)
    results = {"out": out.detach(), "lse": stats.lse.detach(), "max_logit": stats.max_logit}
    return results | dict(zip(leaves, gradients, strict=True))


def run(case, inputs):
    with poisoned():
        return differentiate(case, inputs)


def check(case, device, inputs=None):
    """Holds a case to the accuracy rule, and its forward pass to bitwise repeatability."""
    inputs = inputs or make_inputs(case, device)
    results = run(case, inputs)
    assert_accurate(case, inputs, results)

    q, k, v, _ = arrange(case.layout, inputs.q, inputs.k, inputs.v, inputs.dout)
    with poisoned(), torch.no_grad():
        scores = {"bias": inputs.bias, "alibi": inputs.alibi, "sink": inputs.sink}
        again = attention(
            q, k, v, **scores, **_if_given(inputs), **inputs.documents, **case.options
        )
    if not torch.equal(again, results["out"]):
        where = (again != results["out"]).nonzero()
        report = f"{len(where)} elements of out, the first at {where[0].tolist()}"
        pytest.fail(f"a second call, without statistics, changed {report}: {case}", pytrace=False)
    return results


def assert_repeats(case, device, times=3):
    """All results, gradients included, bit for bit."""
    inputs = make_inputs(case, device)
    first = run(case, inputs)
    for _ in range(times):
        torch.testing.assert_close(run(case, inputs), first, rtol=0, atol=0)


def attend_as_nested(*operands, cu_seqlens, **options):
    """`attention` on a pack, by way of jagged nested tensors."""
    jagged = (nested_tensor_from_jagged(x, cu_seqlens) for x in operands)
    out, stats = attention(*jagged, **options)
    return out.values(), Stats(stats.lse.values(), stats.max_logit)
