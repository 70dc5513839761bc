"""Times calls with `fp8` beside those without, and checks each one's `out`."""

import argparse
import copy
import statistics

import torch

from .check import Checker
from .contenders import foveal_with
from .layers import positive
from .report import markdown
from .timing import Stopwatch, Timer, rotated
from .workloads import SUITES, Workload, matching
from .workloads.problem import Attention, Problem

_CALLS = 8
_TOLERANCE = 0.08  # On unit-normal inputs, e4m3 costs about 0.05 of the norm.
_SCALE = 1 / 64


def _forms(problem: Problem) -> dict[str, Attention]:
    encoded = copy.copy(problem)
    encoded.q, encoded.k, encoded.v = (
        (x.detach() / _SCALE).to(torch.float8_e4m3fn) for x in (problem.q, problem.k, problem.v)
    )
    scales = (torch.tensor(_SCALE, device=problem.device),) * 3
    options = {"sink": problem.workload.sink, "stats": problem.workload.max_logit}
    return {
        "plain": foveal_with(problem, **options),
        "fp8": foveal_with(problem, **options, fp8=True),
        "e4m3": foveal_with(encoded, **options, fp8=scales),
    }


def measure(workload: Workload, device: str, rounds: int) -> dict[str, str]:
    problem = Problem(workload, device)
    forms, checker = _forms(problem), Checker(problem, _TOLERANCE)
    for name, form in forms.items():
        if fault := checker.fault({"out": form.forward()["out"]}, sink=form.sink):
            raise RuntimeError(f"{workload.name}, {name}: {fault}")

    calls = _CALLS if device == "cuda" else 1
    watch, timers = Stopwatch(device), {name: Timer(forms[name]) for name in ("plain", "fp8")}
    forward: dict[str, list[float]] = {name: [] for name in forms}
    backward: dict[str, list[float]] = {name: [] for name in timers}
    # All forwards first, or one of the three would follow a backward's throttling.
    for index in range(1 + rounds):
        for name in rotated(forms, index):
            forward[name].append(watch.time(forms[name].forward, calls)[0])
    for index in range(1 + rounds):
        for name in rotated(timers, index):
            backward[name].append(timers[name].round(calls).backward_ms)

    plain, fp8, e4m3 = (statistics.median(times[1:]) for times in forward.values())
    plain_back, fp8_back = (statistics.median(times[1:]) for times in backward.values())
    flop = 2 * workload.visible_pairs() * workload.heads * (workload.dim + workload.dim_v)
    return {
        "workload": workload.name,
        "forward": f"{plain:.2f}",
        "with fp8": f"{fp8:.2f} ({plain / fp8:.2f})",
        "on e4m3 input": f"{e4m3:.2f} ({plain / e4m3:.2f})",
        "its TFLOP/s": f"{flop / e4m3 / 1e9:,.0f}",
        "backward": f"{plain_back:.2f}",
        "backward with fp8": f"{fp8_back:.2f}",
        "both passes": f"{(plain + plain_back) / (fp8 + fp8_back):.2f}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("--rows", default="*", help="such as 'llama-8k,gptoss-*' (default: all)")
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    workloads = SUITES["cpu"]()
    if device == "cuda":
        workloads = [one for one in SUITES["models"]() if not one.deterministic]
        workloads += [one for one in SUITES["sweep"]() if one.name.startswith("length")]
    try:
        chosen = matching(workloads, arguments.rows.split(","))
    except ValueError as error:
        parser.error(str(error))
    rows = [measure(one, device, arguments.rounds) for one in chosen]
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{machine}, milliseconds, and speed-ups over the call without fp8", end="\n\n")
    print(markdown(rows))


if __name__ == "__main__":
    main()
