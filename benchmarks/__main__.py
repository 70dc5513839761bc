"""Times Foveal beside its peers, checks the timed results and prints tables.

Suites:
  models     the rows of workloads.json (the default with a GPU)
  sweep      other lengths, head groups, windows and packs, against the best peer
  overheads  the cost of `sink` and `return_stats`, workspace and host time
  cpu        fp32 against scaled_dot_product_attention (the default without a GPU)

The exit status is 1 if Foveal fails or is wrong on a row. A missed target is only reported.
"""

import argparse
import json
import platform
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from . import flex, measure
from .contenders import CPU_CONTENDERS, GPU_CONTENDERS, Contender, foveal, installed
from .measure import Record
from .problem import Attention, Problem, describe
from .report import tables, time_cell
from .workloads import SUITES, Workload, matching

_STARTED = time.monotonic()


def _log(message: str) -> None:
    print(f"[{time.monotonic() - _STARTED:5.1f} s] {message}", file=sys.stderr, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    comma_separated = partial(str.split, sep=",")
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="one or more of the suites above")
    add("--rows", type=comma_separated, default=["*"], help="such as 'llama-8k,gptoss-*'")
    add("--contenders", type=comma_separated, default=installed(), help="default: %(default)s")
    add("--rounds", type=int, default=5, help="rounds behind each median (default: %(default)s)")
    add("--portable", action="store_true", help="compare Foveal's portable back end, against FA2")
    add("--profile", action="store_true", help="also list the time of each of Foveal's kernels")
    add("--json", type=Path, metavar="FILE", help="write the results here after every row")
    return parser


def _select(arguments: argparse.Namespace) -> dict[str, list[Workload]]:
    """The workloads of each chosen suite. Raises ValueError for a bad argument."""
    has_gpu = torch.cuda.is_available()
    suites = arguments.suites or ["models" if has_gpu else "cpu"]
    for suite in suites:
        if suite not in SUITES:
            raise ValueError(f"no suite is named {suite!r}; choose from {', '.join(SUITES)}")
        if suite != "cpu" and not has_gpu:
            raise ValueError(f"the suite {suite!r} needs a CUDA GPU; only 'cpu' runs here")
    for name in arguments.contenders:
        if name not in installed():
            raise ValueError(f"--contenders has {name!r}; installed are {', '.join(installed())}")
    if arguments.portable and (arguments.profile or {"overheads", "cpu"} & {*suites}):
        raise ValueError("--portable takes only the suites 'models' and 'sweep', and no --profile")
    if arguments.rounds < 1:
        raise ValueError(f"--rounds is {arguments.rounds}; it must be at least 1")
    offered = (one for suite in suites for one in SUITES[suite]())
    chosen = {one.name for one in matching(offered, arguments.rows)}
    plan = {suite: [one for one in SUITES[suite]() if one.name in chosen] for suite in suites}
    return {suite: workloads for suite, workloads in plan.items() if workloads}


def _compile_ahead(workloads: list[Workload], contenders: dict[str, Contender]) -> Contender:
    """Fills Flex's cache before any timing. Returns Flex, minus the variants that failed."""
    _log("compiling FlexAttention in worker processes")
    with flex.compiling(workloads, "cuda") as failures:
        # Foveal and cuDNN compile on first use too, and the wait is free.
        for workload in workloads:
            for name in contenders.keys() & {"foveal", "cudnn"}:
                with suppress(Exception):  # It happens again in the timed run, which reports it.
                    contenders[name](Problem(workload, "cuda")).run()
    _log("compiled")

    def prepare(problem: Problem) -> Attention:
        if reason := failures.get(flex.variant(problem.workload)):
            raise RuntimeError(reason)
        return flex.flex(problem)

    return prepare


def _environment(device: str) -> Record:
    software = f"PyTorch {torch.__version__}"
    if device == "cpu":
        vectors = torch.backends.cpu.get_cpu_capability()
        machine = f"{torch.get_num_threads()} {platform.machine()} threads with {vectors}"
        return {"machine": machine, "software": software}
    software += f", cuDNN {torch.backends.cudnn.version()}"
    return {"machine": torch.cuda.get_device_name(), "software": software}


def _measured(workload: Workload, device: str, method: Callable[[Problem], Record]) -> Record:
    try:
        return method(Problem(workload, device))
    except Exception as error:
        return {"status": "failed", "reason": describe(error)}


def _progress(row: Record) -> str:
    parts = [
        f"{name} {time_cell(record, mark_left_out=False)}"
        for name, record in row.get("contenders", {}).items()
    ]
    return f"{row['name']}: {', '.join(parts) or row.get('reason', 'no contenders')}"


def _foveal_failed(row: Record) -> bool:
    return row.get("status") == "failed" or any(
        name.startswith("foveal") and record["status"] != "ok"
        for name, record in row.get("contenders", {}).items()
    )


def _save(results: Record, path: Path | None) -> None:
    if path:
        # A run that is killed while writing keeps the file that it had.
        unfinished = path.with_name(path.name + ".tmp")
        unfinished.write_text(json.dumps(results, indent=1) + "\n")
        unfinished.replace(path)


def _run(plan: dict[str, list[Workload]], arguments: argparse.Namespace) -> Record:
    on_cpu, on_gpu = (
        {name: one for name, one in contenders.items() if name in arguments.contenders}
        for contenders in (CPU_CONTENDERS, GPU_CONTENDERS)
    )
    if arguments.portable and "foveal" in on_gpu:
        on_gpu["foveal"] = partial(foveal, backend="portable")
    compared = plan.get("models", []) + plan.get("sweep", [])
    flexed = [one for one in compared if not one.dropout]
    if flexed and "flex" in on_gpu:
        on_gpu["flex"] = _compile_ahead(flexed, on_gpu)

    results: Record = {}
    to_profile: dict[Workload, Record] = {}
    for suite, workloads in plan.items():
        device, contenders = ("cpu", on_cpu) if suite == "cpu" else ("cuda", on_gpu)
        method = partial(measure.comparison, contenders=contenders, rounds=arguments.rounds)
        if suite == "overheads":
            method = partial(measure.overheads, rounds=arguments.rounds)
        results[suite] = _environment(device) | {"rows": []}
        for workload in workloads:
            row = {"name": workload.name} | _measured(workload, device, method)
            if arguments.portable and device == "cuda" and "target" in row:
                row["target"] = {"speed_up": 1.0, "over": "fa2"}
            results[suite]["rows"].append(row)
            _log(_progress(row))
            _save(results, arguments.json)
            if arguments.profile and device == "cuda" and "status" not in row:
                to_profile.setdefault(workload, row)

    # Last, because launches stay slower once the profiler has attached.
    for workload, row in to_profile.items():
        row |= _measured(workload, "cuda", lambda one: {"kernels": measure.kernel_breakdown(one)})
        _save(results, arguments.json)
    return results


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        plan = _select(arguments)
        _save({}, arguments.json)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    results = _run(plan, arguments)
    print(tables(results))
    return int(any(_foveal_failed(row) for suite in results.values() for row in suite["rows"]))


if __name__ == "__main__":
    sys.exit(main())
