"""What `precise` and `invariant` cost, and the gradients' errors where k and v have an offset."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.torch import attention

from .check import Checker
from .contenders import foveal
from .layers import positive
from .measure import kernel_breakdown, with_scratch_bytes
from .report import markdown
from .timing import Timer, rotated
from .workloads import SUITES, matching
from .workloads.problem import Attention, Problem

_CALLS = 8
# Each option, and the call that it is compared with.
_BASELINES = {"deterministic": "plain", "invariant": "deterministic", "precise": "plain"}
_OFFSETS = (0, 0.5, 1, 2, 3, 4, 6, 8)
_KEYS = (128, 1024, 8192, 32768, 131072)


def _variants(problem: Problem) -> dict[str, Attention]:
    return {"plain": foveal(problem)} | {x: foveal(problem, **{x: True}) for x in _BASELINES}


def costs(problem: Problem, rounds: int) -> list[dict[str, str]]:
    workload, on_gpu = problem.workload, problem.device == "cuda"
    timers = {name: Timer(variant) for name, variant in _variants(problem).items()}
    times: dict[str, list[float]] = {name: [] for name in timers}
    for index in range(1 + rounds):
        for name in rotated(timers, index):
            one = timers[name].round(_CALLS if on_gpu else 1)
            times[name].append(one.forward_ms + one.backward_ms)
    ms = {name: statistics.median(own[1:]) for name, own in times.items()}
    checker = Checker(problem)
    rows = []
    for name, timer in timers.items():
        if fault := checker.fault(timer.results, sink=workload.sink):
            raise RuntimeError(f"{workload.name}, {name}: {fault}")
        base = _BASELINES.get(name)
        scratch = f"{with_scratch_bytes(timer.attention.run)[1] / 1e6:.1f}" if on_gpu else "-"
        rows.append(
            {
                "Workload": workload.name,
                "Call": name,
                "ms": f"{ms[name]:.3f}",
                "Cost": f"{ms[name] / ms[base] - 1:+.1%} over {base}" if base else "",
                "Workspace, MB": scratch,
            }
        )
    return rows


def _print_kernels(problem: Problem) -> None:
    for name, variant in _variants(problem).items():
        times = (f"{x['kernel']} {x['us']:.0f}" for x in kernel_breakdown(variant))
        print(f"{problem.workload.name}, {name}, µs: {', '.join(times).replace('foveal_', '')}")


def _unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    hidden = q.new_ones(len(q), len(k), dtype=torch.bool).triu(1 + len(k) - len(q))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    scores: Tensor = q @ k.mT * q.shape[-1] ** -0.5
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def errors(queries: int, keys: int, offset: float, device: str) -> dict[str, list[float]]:
    """The relative errors of dq and dk in bf16, for the last queries of a causal document."""
    causal = partial(attention, causal=True)
    ways: dict[str, Callable[..., Any]] = {"Foveal": causal, "Unfused": _unfused}
    ways["precise=True"] = partial(causal, precise=True)
    generator = torch.Generator(device).manual_seed(0)
    q, dout, k, v = (
        (torch.randn(rows, 2, 128, generator=generator, device=device) + shift).bfloat16()
        for rows, shift in [(queries, 0.0)] * 2 + [(keys, offset)] * 2
    )

    def gradients(way: Callable[..., Any], dtype: torch.dtype) -> tuple[Tensor, ...]:
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k)]
        return torch.autograd.grad(way(*leaves, v.to(dtype)), leaves, dout.to(dtype))

    exact = gradients(_unfused, torch.float64)
    return {
        name: [
            float((found - true).norm() / true.norm())
            for found, true in zip(gradients(way, torch.bfloat16), exact, strict=True)
        ]
        for name, way in ways.items()
    }


def _error_table(heading: str, found: dict[str, dict[str, list[float]]]) -> str:
    def cells(own: dict[str, list[float]]) -> dict[str, str]:
        return {name: f"{dq:.3%}, {dk:.3%}" for name, (dq, dk) in own.items()}

    return markdown([{heading: label} | cells(own) for label, own in found.items()])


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
    parser.add_argument("--profile", action="store_true", help="also list each kernel's time")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if arguments.profile and device == "cpu":
        parser.error("--profile needs a GPU")
    suite = SUITES["models" if device == "cuda" else "cpu"]()
    try:
        usable = [one for one in suite if not (one.deterministic or one.dropout)]
        chosen = matching(usable, arguments.rows.split(","))
    except ValueError as error:
        parser.error(str(error))
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    problems = (Problem(one, device) for one in chosen)
    print(f"{machine}, forward + backward\n")
    print(markdown([row for one in problems for row in costs(one, arguments.rounds)]))

    tokens = arguments.tokens
    by_offset = {str(x): errors(tokens, tokens, x, device) for x in _OFFSETS}
    print(f"\nErrors of dq and dk, for {tokens:,} tokens\n\n{_error_table('Offset', by_offset)}")
    lengths = [n for n in _KEYS if n <= 32 * tokens]
    by_length = {f"{n:,}, {x}": errors(128, n, x, device) for n in lengths for x in (4, 7.3, 8)}
    print(f"\nFor a document's last 128 queries\n\n{_error_table('Keys, offset', by_length)}\n")
    if arguments.chart:
        of_dq = {name: [own[name][0] for own in by_offset.values()] for name in by_offset["0"]}
        draw(of_dq, f"bf16, {tokens:,} causal tokens, {machine}", arguments.chart)
    # Last, because launches stay slower once the profiler has attached.
    for one in chosen if arguments.profile else ():
        _print_kernels(Problem(one, device))


if __name__ == "__main__":
    main()
