"""Measures one row of a table. Every function returns plain data for the JSON file."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .check import Checker
from .contenders import Contender, foveal, foveal_with
from .timing import Round, Timer, host_seconds, rotated
from .workloads.problem import Attention, Problem, RefusedError, describe

Record = dict[str, Any]

_CALLS = 8
_ROUND_MS = 300  # Fewer calls make a round where the slowest contender would pass this.
_UNBROKEN_ROUND_MS = 200
_UNBROKEN_MAX_CALLS = 500
_HOST_CALLS = 30


def compare(
    problem: Problem, contenders: dict[str, Contender], rounds: int, unbroken: bool = False
) -> dict[str, Record]:
    """Times and checks each contender. One that refuses or fails drops out, with its reason."""
    records: dict[str, Record] = {name: {} for name in contenders}
    timers: dict[str, Timer] = {}

    @contextmanager
    def guarded(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            timers.pop(name, None)
            status = "refused" if isinstance(error, RefusedError) else "failed"
            records[name] = {"status": status, "reason": describe(error)}

    call_ms = {}
    for name, prepare in contenders.items():
        with guarded(name):
            attention = prepare(problem)
            attention.run()
            timers[name] = Timer(attention)
            warm_up = timers[name].round(1)
            call_ms[name] = warm_up.forward_ms + warm_up.backward_ms
    slowest_ms = max([_ROUND_MS / _CALLS, *call_ms.values()])
    calls = dict.fromkeys(timers, max(1, int(_ROUND_MS / slowest_ms)))
    if unbroken:  # Equal times rather than equal counts, so that all heat the GPU alike.
        for name, ms in call_ms.items():
            calls[name] = min(_UNBROKEN_MAX_CALLS, max(2, int(_UNBROKEN_ROUND_MS / ms)))
    time_round = Timer.unbroken_round if unbroken else Timer.round

    samples: dict[str, list[Round]] = {name: [] for name in timers}
    for index in range(rounds):
        for name in rotated(timers, index):
            with guarded(name):
                samples[name].append(time_round(timers[name], calls[name]))

    checker = Checker(problem)
    for name, timer in list(timers.items()):
        with guarded(name):
            own_mask = problem.workload.dropout > 0 and not name.startswith("foveal")
            results = timer.attention.problem.unpadded(timer.results)
            fault = checker.fault(results, norms_only=own_mask, sink=timer.attention.sink)
            records[name] = {
                "status": "wrong" if fault else "ok",
                "reason": fault,
                "without": _options_left_out(timer),
                "calls": calls[name],
                **_summary(samples[name]),
            }
    return records


def _options_left_out(timer: Timer) -> list[str]:
    workload = timer.attention.problem.workload
    left_out = {
        "sink": workload.sink and not timer.attention.sink,
        "max logit": workload.max_logit and "max_logit" not in timer.results,
    }
    return [option for option, missing in left_out.items() if missing]


def _summary(rounds: list[Round]) -> Record:
    return {
        "forward_ms": statistics.median(one.forward_ms for one in rounds),
        "backward_ms": statistics.median(one.backward_ms for one in rounds),
        "rounds_ms": [[one.forward_ms, one.backward_ms] for one in rounds],
        "includes_host_time": 2 * sum(one.includes_host_time for one in rounds) >= len(rounds),
    }


def comparison(
    problem: Problem, contenders: dict[str, Contender], rounds: int, unbroken: bool = False
) -> Record:
    return {
        "floor_ms": None if problem.device == "cpu" else problem.floor_ms(),
        "contenders": compare(problem, contenders, rounds, unbroken),
    }


def overheads(problem: Problem, rounds: int) -> Record:
    """What Foveal's options cost, and what it needs beside the device's time."""
    variants: dict[str, Contender] = {
        "foveal": partial(foveal_with, sink=False, stats=False),
        "foveal+sink": partial(foveal_with, sink=True, stats=False),
        "foveal+stats": partial(foveal_with, sink=False, stats=True),
    }
    contenders = compare(problem, variants, rounds)
    attention = foveal(problem)
    plain, with_both = (foveal_with(problem, sink=on, stats=on).forward for on in (False, True))
    results, forward_bytes = with_scratch_bytes(attention.forward)
    _, backward_bytes = with_scratch_bytes(lambda: attention.backward(results["out"]))
    return {
        "contenders": contenders,
        "workspace_bytes": {"forward": forward_bytes, "backward": backward_bytes},
        "fp32_qkv_bytes": 4 * problem.workload.qkv_elements,
        "forward_host_us": _host_microseconds([plain, with_both, _yardstick()], rounds),
    }


def with_scratch_bytes(call: Callable[[], dict[str, Tensor]]) -> tuple[dict[str, Tensor], int]:
    """A call's results, and the most device memory that it held beside them."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = call()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return results, peak - before - sum(result.nbytes for result in results.values())


def _yardstick() -> Callable[[], object]:
    """PyTorch's own attention. Hosts differ, and a shared one changes from moment to moment."""
    q = torch.randn(2, 8, 2048, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    return partial(torch.nn.functional.scaled_dot_product_attention, q, q, q, is_causal=True)


def _host_microseconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """Each call's median, over bursts that are too short to fill the device's queue."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, samples in zip(calls, seconds, strict=True):
            torch.cuda.synchronize()
            samples += (host_seconds(call, 1) for _ in range(_HOST_CALLS))
    torch.cuda.synchronize()
    return [1e6 * statistics.median(samples) for samples in seconds]


def profile(problem: Problem) -> Record:
    return {"kernels": kernel_breakdown(foveal(problem))}


def kernel_breakdown(attention: Attention) -> list[Record]:
    """The device time of each kernel and memset of Foveal's two passes, for one call."""
    attention.run()
    outs: list[Tensor] = []
    passes: dict[str, Callable[[], object]] = {
        "forward": lambda: outs.append(attention.forward()["out"]),
        "backward": lambda: attention.backward(outs.pop()),
    }
    kernels = []
    for name, call in passes.items():
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            for _ in range(_CALLS):
                call()
            torch.cuda.synchronize()
        kernels += [
            {
                "pass": name,
                "kernel": event.key,
                "launches": event.count / _CALLS,
                "us": event.self_device_time_total / _CALLS,
            }
            for event in trace.key_averages()
            if event.device_type.name == "CUDA"
        ]
    return kernels
