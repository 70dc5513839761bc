"""What `precise` and `invariant` cost, and how far dq is off as keys and values get an offset."""

import argparse
import statistics
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from foveal.torch import attention

from .check import Checker
from .contenders import foveal
from .layers import positive
from .problem import Problem
from .report import markdown
from .timing import Timer, rotated
from .workloads import SUITES, Workload, matching

_CALLS = 8
# Each option, and the call that it is compared with.
_BASELINES = {"deterministic": "plain", "invariant": "deterministic", "precise": "plain"}
_OFFSETS = (0, 0.5, 1, 2, 3, 4, 6, 8)


def costs(workload: Workload, device: str, rounds: int) -> dict[str, str]:
    problem = Problem(workload, device)
    timers = {"plain": Timer(foveal(problem))}
    timers |= {name: Timer(foveal(problem, **{name: True})) for name in _BASELINES}
    times: dict[str, list[float]] = {name: [] for name in timers}
    for index in range(1 + rounds):
        for name in rotated(timers, index):
            one = timers[name].round(_CALLS if device == "cuda" else 1)
            times[name].append(one.forward_ms + one.backward_ms)
    checker = Checker(problem)
    for name, timer in timers.items():
        if fault := checker.fault(timer.results, sink=workload.sink):
            raise RuntimeError(f"{workload.name}, {name}: {fault}")
    ms = {name: statistics.median(own[1:]) for name, own in times.items()}
    row = {"workload": workload.name, "plain": f"{ms['plain']:.2f}"}
    return row | {x: f"{ms[x]:.2f} ({ms[x] / ms[base] - 1:+.1%})" for x, base in _BASELINES.items()}


def _unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    hidden = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def errors(tokens: int, device: str) -> dict[str, list[float]]:
    """dq's relative error in bf16 at each offset, for one causal document with heads of 128."""
    causal = partial(attention, causal=True)
    ways = {"Foveal": causal, "Unfused": _unfused, "precise=True": partial(causal, precise=True)}
    noise = torch.randn(4, tokens, 2, 128, generator=torch.Generator().manual_seed(0)).to(device)
    found: dict[str, list[float]] = {name: [] for name in ways}
    for offset in _OFFSETS:
        q, k, v, dout = (x.bfloat16() for x in (noise[0], *(noise[1:3] + offset), noise[3]))
        wide = q.double().requires_grad_()
        (exact,) = torch.autograd.grad(_unfused(wide, k.double(), v.double()), wide, dout.double())
        for name, way in ways.items():
            (dq,) = torch.autograd.grad(way(q.requires_grad_(), k, v), q, dout)
            found[name].append(float((dq - exact).norm() / exact.norm()))
    return found


def draw(found: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, values), color in zip(found.items(), ("#0072b2", "#999999", "#d55e00"), strict=True):
        axes.semilogy(_OFFSETS, [100 * x for x in values], "o-", label=name, color=color)
    axes.set(title=title, xlabel="Offset of k and v", ylabel="Relative error of dq")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.hashsalt": "foveal", "svg.fonttype": "none"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.numerics", description=__doc__)
    parser.add_argument("--rows", default="*", help="such as 'llama-8k,gptoss-*' (default: all)")
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    parser.add_argument("--tokens", type=positive, default=4096, help="of the errors' document")
    parser.add_argument("--chart", type=Path, help="draw the errors in this file")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    suite = SUITES["models" if device == "cuda" else "cpu"]()
    try:
        usable = [one for one in suite if not (one.deterministic or one.dropout)]
        chosen = matching(usable, arguments.rows.split(","))
    except ValueError as error:
        parser.error(str(error))
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{machine}, forward + backward in milliseconds. invariant is over deterministic\n")
    print(markdown([costs(one, device, arguments.rounds) for one in chosen]), end="\n\n")

    found = errors(arguments.tokens, device)
    rows = [
        {"dq at offset": name} | {str(x): f"{y:.2%}" for x, y in zip(_OFFSETS, own, strict=True)}
        for name, own in found.items()
    ]
    print(markdown(rows))
    if arguments.chart:
        draw(found, f"bf16, {arguments.tokens:,} causal tokens, {machine}", arguments.chart)


if __name__ == "__main__":
    main()
