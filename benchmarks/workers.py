"""Worker processes that run contenders once, to fill their disk caches before any timing.

A kernel that faults or hangs there costs one worker, where it would otherwise end the whole run.
"""

import multiprocessing
import os
import signal
from collections.abc import Hashable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from queue import SimpleQueue

import torch

from .contenders import Contender
from .workloads import Workload
from .workloads.problem import Problem, RefusedError, describe

Job = tuple[Contender, Workload, int]  # The last is how many seconds it may take.

_WAIT_S = 10  # For the kernels alone, once they are queued.


def _run_once(contender: Contender, workload: Workload, timeout_s: int, device: str) -> str | None:
    """In a worker. An alarm's default action ends the process, even inside a CUDA call."""
    signal.alarm(timeout_s)
    try:
        results = contender(Problem(workload, device)).run()
        signal.alarm(_WAIT_S)
        results.popitem()[1].sum().item()  # Waits for the kernels.
        del results
        torch.cuda.empty_cache()
    except RefusedError:
        pass  # The timed run reports it.
    except Exception as error:
        return describe(error)
    finally:
        signal.alarm(0)
    return None


def _worker() -> ProcessPoolExecutor:
    """A pool of one, because a process that dies breaks every job of its pool."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@contextmanager
def compiling(jobs: dict[Hashable, Job], device: str, count: int) -> Iterator[dict[Hashable, str]]:
    """Runs the jobs in `count` processes while the body runs, and waits for them on leaving it.

    The dictionary then holds the reason for each job that failed.
    """
    # Inductor's own pools of processes would compete with the workers, and later with the timing.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    failures: dict[Hashable, str] = {}
    idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
    for _ in range(count):
        idle.put(_worker())

    def run(key: Hashable) -> None:
        worker = idle.get()
        try:
            reason = worker.submit(_run_once, *jobs[key], device).result()
        except BrokenProcessPool:
            reason = "it crashed or timed out in a worker process"
        if reason:
            failures[key] = reason
            worker.shutdown()  # Its CUDA context may be broken.
            worker = _worker()
        idle.put(worker)

    with ThreadPoolExecutor(count) as threads:
        finished = threads.map(run, jobs)
        yield failures
        list(finished)
        list(threads.map(lambda _: idle.get().shutdown(), range(count)))
