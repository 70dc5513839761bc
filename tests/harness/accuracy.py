"""The accuracy rule of docs/attention.md, and short reports of where results break it."""

import contextlib
import dataclasses
import math

import pytest
import torch

from harness import kernels
from harness.case import statistics_dtype
from harness.fp8 import on_quantized_values
from harness.reference import solve
from harness.tables.plain import kernel_dims
from harness.tables.scores import SCORES

_STATISTICS = ("lse", "max_logit")


def _norms(x):
    """The largest magnitude and the RMS."""
    return torch.stack([x.abs().max(), x.square().mean().sqrt()])


def _error(value, exact):
    """Equal infinities are no error."""
    return (value.double() - exact).masked_fill(value == exact, 0)


def _dtype(case, name):
    if name == "dbias" and case.bias.float32:
        return torch.float32
    return statistics_dtype(case.dtype) if name in (*_STATISTICS, "dsink") else case.dtype


def _on_fp8_cores(case, result):
    on_hopper = result.is_cuda and kernels.target() == "sm_90a"
    return case.fp8 not in (False, "block") and on_hopper and max(case.dims) <= 256


def _rounds_weights(case, result):
    """To e4m3, which only the kernels that also take V in e4m3 do."""
    plain = not any(getattr(case, name) for name in ("bias", "mask", "select", *SCORES))
    return _on_fp8_cores(case, result) and plain and kernel_dims(case)[1] == 128


def _allowance(case, name, reference):
    exact, s = reference.exact[name], reference.largest_score
    summing = 2**-12 if _on_fp8_cores(case, exact) else 2**-21
    if name in _STATISTICS:
        added = 2**-21 + summing * s
    else:
        u = max(torch.finfo(dtype).eps for dtype in (case.dtype, _dtype(case, name))) / 2
        m = torch.maximum(_norms(exact), _norms(reference.spread[name]))
        added = (3 * u + summing * s) * m + (2**-24 if case.dtype == torch.float16 else 0)
    if name == "out" and _rounds_weights(case, exact):
        added = added + m * m.new_tensor([2**-3, 2**-5])
    return 2 * _norms(_error(reference.baseline[name], exact)) + added


def _locate(case, name, value, exact, wrong):
    """Where the worst of the `wrong` elements is, and how far they spread along each axis."""
    axes = ["batch", "row", "head", "column"][2 - len(case.queries.shape) :]
    axes = ["head"] if name in ("max_logit", "dsink") else axes[: value.ndim]
    if name == "dbias":
        axes = ["batch", "head", "query", "key"][4 - value.ndim :]
    badness = _error(value, exact).abs().nan_to_num(nan=math.inf).masked_fill(~wrong, -1)
    worst = tuple(int(index) for index in torch.unravel_index(badness.argmax().cpu(), value.shape))
    extents = []
    for position, axis in enumerate(axes):
        hit = wrong.movedim(position, 0).reshape(value.shape[position], -1).any(1).nonzero()
        extents.append(f"{axis} {int(hit[0])}..{int(hit[-1])} ({len(hit)})")
    return (
        f"worst at {', '.join(f'{a} {i}' for a, i in zip(axes, worst, strict=True))}: "
        f"{float(value[worst]):.5g} for {float(exact[worst]):.5g}; {int(value.isnan().sum())} NaN; "
        f"{int(wrong.sum())}/{wrong.numel()} wrong in {', '.join(extents)}"
    )


def _stray(name, value, reference):
    """The elements that should be exact zeros, and are not."""
    if name not in reference.live:
        return torch.zeros_like(value, dtype=torch.bool)
    return (value != 0) & ~reference.live[name]


def _figures(case, name, value, reference):
    strays = _stray(name, value, reference).sum(dtype=torch.float64)
    errors = _norms(_error(value, reference.exact[name]))
    return torch.cat([errors, _allowance(case, name, reference), strays[None]])


def _judge(case, name, value, reference, figures):
    """What is wrong with one result, or None."""
    largest, rms, largest_allowed, rms_allowed, strays = figures
    assert math.isfinite(largest_allowed), f"{case}: the baseline's {name} is not finite"
    if largest <= largest_allowed and rms <= rms_allowed and not strays:
        return None

    exact = reference.exact[name]
    error = _error(value, exact)
    wrong = _stray(name, value, reference) | ~(error.abs() <= largest_allowed)
    if not wrong.any():
        wrong = error.abs() > rms_allowed
    ratios = _norms(error.nan_to_num(0, 0, 0)) / _allowance(case, name, reference)
    return (
        f"error/allowance {float(ratios[0]):.3g} max, {float(ratios[1]):.3g} rms; "
        + (f"{int(strays)} non-zero where nothing is visible; " if strays else "")
        + _locate(case, name, value, exact, wrong)
    )


def _solve_fp8(case, inputs, out):
    """Where `out` carries the rounding of the weights, the gradients are held to what follows
    from that `out`: its error enters them exactly as a gradient of lse does."""
    inputs = on_quantized_values(case, inputs)
    forward = solve(case, inputs)
    if not _rounds_weights(case, out):
        return forward
    dlse = ((forward.exact["out"] - out) * inputs.dout).sum(-1).nan_to_num(0, 0, 0)
    dlse = dlse if inputs.dlse is None else dlse + inputs.dlse
    return solve(case, dataclasses.replace(inputs, dlse=dlse))


@contextlib.contextmanager
def _one_thread():
    """The reference's blocks are so small that threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def violations(case, inputs, results, without=()):
    """{result: what is wrong with it}. Each of the reference's must be there, or in `without`."""
    reference = _solve_fp8(case, inputs, results["out"]) if case.fp8 else solve(case, inputs)
    verdicts, figures = {}, {}
    for name, exact in reference.exact.items():
        if name in without:
            continue
        value, dtype = results[name], _dtype(case, name)
        if (value.shape, value.dtype) != (exact.shape, dtype):
            verdicts[name] = (
                f"is {value.dtype} {list(value.shape)}, not {dtype} {list(exact.shape)}"
            )
        elif value.numel():
            figures[name] = _figures(case, name, value, reference)
    # One read for all, since each waits for a turn on a GPU that other workers share.
    rows = torch.stack(list(figures.values())).tolist() if figures else []
    for name, row in zip(figures, rows, strict=True):
        verdicts[name] = _judge(case, name, results[name], reference, row)
    return {name: verdict for name, verdict in verdicts.items() if verdict}


def assert_accurate(case, inputs, results, without=()):
    if found := violations(case, inputs, results, without):
        lines = [f"  {name}: {verdict}" for name, verdict in found.items()]
        pytest.fail("\n".join([f"{'+'.join(found)} of {case}", *lines]), pytrace=False)
