"""Times one round of calls, forward and backward apart."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .workloads.problem import Attention

_CYCLES_PER_SECOND = 2e9  # No less than the GPU's clock, so a sleep is never shorter than asked.
_MIN_SLEEP_S = 2e-3
_MAX_SLEEP_S = 0.1
_ATTEMPTS = 3


class Stopwatch:
    """Times one contender's one pass: by the wall clock on a CPU, by events on a GPU.

    There the calls queue up behind a sleeping kernel. That leaves the host's time out, and every
    auxiliary kernel and memset in.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._host_seconds_per_call = 1e-3

    def time(self, call: Callable[[], object], calls: int) -> tuple[float, bool]:
        """Milliseconds for each call, and whether the device may have waited for the host."""
        if self._device == "cpu":
            return 1e3 * host_seconds(call, calls) / calls, False
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        sleep = min(_MAX_SLEEP_S, _MIN_SLEEP_S + 2 * calls * self._host_seconds_per_call)
        torch.cuda._sleep(int(sleep * _CYCLES_PER_SECOND))
        start.record()
        self._host_seconds_per_call = host_seconds(call, calls) / calls
        stop.record()
        woke_early = start.query()
        stop.synchronize()
        return start.elapsed_time(stop) / calls, woke_early


def host_seconds(call: Callable[[], object], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        call()
    return time.perf_counter() - began


def rotated(contenders: Iterable[str], index: int) -> list[str]:
    """The order of one round. It rotates so that all meet the same power throttling."""
    names = list(contenders)
    return [names[(index + turn) % len(names)] for turn in range(len(names))]


@dataclass
class Round:
    forward_ms: float
    backward_ms: float
    includes_host_time: bool


class Timer:
    """Times rounds of one contender, and keeps the results of its latest call."""

    def __init__(self, attention: Attention) -> None:
        self.results: dict[str, Tensor] = {}
        self.attention = attention
        self._trains = not attention.problem.workload.forward_only
        self._outs: list[Tensor] = []
        self._forward_watch = Stopwatch(attention.problem.device)
        self._backward_watch = Stopwatch(attention.problem.device)

    def round(self, calls: int) -> Round:
        for _ in range(_ATTEMPTS):
            forward_ms, forward_early = self._forward_watch.time(self._forward, calls)
            backward_ms, backward_early = 0.0, False
            if self._trains:
                backward_ms, backward_early = self._backward_watch.time(self._backward, calls)
            if not (forward_early or backward_early):
                break
        return Round(forward_ms, backward_ms, forward_early or backward_early)

    def unbroken_round(self, calls: int) -> Round:
        """Alternates the passes on a GPU with no pause, as training does.

        The first half of the calls is not counted: it lets the clock settle at the power limit.
        """
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * calls + 1)]
        starved = []
        events[0].record()
        # Training wakes autograd's thread once a step. Doing so for each call can starve the GPU.
        with torch.autograd.set_multithreading_enabled(False):
            for index in range(2 * calls):
                if index % 2 == 0:
                    self._forward()
                elif self._trains:
                    self._backward()
                # If all that came before this pass has finished, the GPU may have waited for it.
                starved.append(events[index].query())
                events[index + 1].record()
        events[-1].synchronize()
        counted = range(calls // 2 * 2, 2 * calls)
        times = [events[index].elapsed_time(events[index + 1]) for index in counted]
        backward_ms = statistics.fmean(times[1::2]) if self._trains else 0.0
        return Round(statistics.fmean(times[::2]), backward_ms, any(starved[counted.start :]))

    # Each backward has a forward of its own, as in training: a retained graph would forbid
    # compiled code to reuse its saved buffers.
    def _forward(self) -> None:
        self.results = self.attention.forward()
        if self._trains:
            self._outs.append(self.results["out"])

    def _backward(self) -> None:
        self.results |= self.attention.backward(self._outs.pop(0))
