"""Times Foveal beside its peers, checks the timed results and prints tables.

Suites:
  models     the attention layers of well-known models (the default with a GPU)
  breadth    other ordinary shapes: odd head sizes and groups, softcap, cross-attention
  small      short sequences and decoding, against scaled_dot_product_attention
  masks      trees, image spans, block diffusion and boolean masks
  selected   sparse models' selected keys, and independent random ones; without peers
  wide       heads of 512, and of 576 with the values inside the keys
  random     realistic shapes from a seeded generator
  sweep      other lengths, head groups, windows and packs
  overheads  the cost of `sink` and `return_stats`, workspace and host time
  cpu        fp32 against scaled_dot_product_attention (the default without a GPU)

Speed-ups are over the fastest peer of each row. FlashAttention-3 and 4 join where they are
installed. The exit status is 1 if Foveal fails or is wrong on a row.
"""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from . import flex, measure, workers
from .contenders import CPU_CONTENDERS, GPU_CONTENDERS, Contender, foveal, installed
from .measure import Record
from .report import tables, time_cell
from .workloads import SUITES, Workload, matching, random_workloads
from .workloads.problem import Attention, Problem, describe

_STARTED = time.monotonic()
_TIMEOUT_S = {"flex": 600, "fa4": 60, "foveal": 60}  # To compile and run one row.
_AGAINST_SDPA = {"cpu", "small"}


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
    add("--seed", type=int, help="of the suite 'random' (default: 0)")
    add("--count", type=int, help="rows of the suite 'random' (default: 60)")
    add("--unbroken", action="store_true", help="time with no pauses, as training loads the GPU")
    add(
        "--workers",
        type=int,
        default=min(16, os.cpu_count() or 1),  # Each holds a CUDA context and a row's tensors.
        help="processes that compile ahead; 0 compiles in this one (default: %(default)s)",
    )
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
    uncompared = {"overheads", "cpu"} & {*suites}
    if arguments.portable and (arguments.profile or uncompared):
        raise ValueError("--portable takes only suites with peers on a GPU, and no --profile")
    if arguments.unbroken and uncompared:
        raise ValueError(f"--unbroken does not apply to the suite {min(uncompared)!r}")
    for flag, least in {"rounds": 1, "count": 1, "workers": 0}.items():
        if (value := getattr(arguments, flag)) is not None and value < least:
            raise ValueError(f"--{flag} is {value}; it must be at least {least}")
    offered = {suite: SUITES[suite]() for suite in suites}
    if draw := {x: n for x in ("seed", "count") if (n := getattr(arguments, x)) is not None}:
        if "random" not in suites:
            raise ValueError("--seed and --count apply only to the suite 'random'")
        offered["random"] = random_workloads(**draw)
    chosen = matching((one for rows in offered.values() for one in rows), arguments.rows)
    plan = {suite: [one for one in rows if one in chosen] for suite, rows in offered.items()}
    return {suite: workloads for suite, workloads in plan.items() if workloads}


def _compile_ahead(
    plan: dict[str, list[Workload]], contenders: dict[str, Contender], count: int
) -> dict[str, Contender]:
    """Fills the disk caches. Returns the contenders, whose peers now skip what failed there."""
    on_gpu = [one for suite, rows in plan.items() if suite != "cpu" for one in rows]
    others = {*_AGAINST_SDPA, "overheads", "selected"}
    with_peers = [one for suite in plan if suite not in others for one in plan[suite]]

    def key(name: str, workload: Workload) -> Hashable:
        return name, flex.variant(workload) if name == "flex" else workload

    # The slowest compilers go first.
    rows = {"flex": with_peers, "fa4": with_peers, "foveal": on_gpu}
    jobs = {
        key(name, one): (contenders[name], one, _TIMEOUT_S[name])
        for name in rows
        if name in contenders
        for one in rows[name]
    }
    if not (jobs and count):
        return contenders
    _log(f"compiling {len(jobs)} jobs in worker processes")
    with workers.compiling(jobs, "cuda", count) as failures:
        # cuDNN keeps its kernels only in memory, and the wait is free.
        for workload in with_peers if "cudnn" in contenders else []:
            with suppress(Exception):  # It happens again in the timed run, which reports it.
                contenders["cudnn"](Problem(workload, "cuda")).run()
    _log("compiled")

    def prepare(name: str, problem: Problem) -> Attention:
        if reason := failures.get(key(name, problem.workload)):
            raise RuntimeError(reason)
        return contenders[name](problem)

    return contenders | {x: partial(prepare, x) for x in ("flex", "fa4") if x in contenders}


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
    with_sdpa, on_gpu = (
        {name: one for name, one in contenders.items() if name in arguments.contenders}
        for contenders in (CPU_CONTENDERS, GPU_CONTENDERS)
    )
    if arguments.portable and "foveal" in on_gpu:
        on_gpu["foveal"] = with_sdpa["foveal"] = partial(foveal, backend="portable")
    on_gpu = _compile_ahead(plan, on_gpu, arguments.workers)

    results: Record = {}
    to_profile: dict[Workload, Record] = {}
    for suite, workloads in plan.items():
        device = "cpu" if suite == "cpu" else "cuda"
        contenders = with_sdpa if suite in _AGAINST_SDPA else on_gpu
        if suite == "selected":
            contenders = {name: one for name, one in contenders.items() if name == "foveal"}
        method = partial(
            measure.comparison,
            contenders=contenders,
            rounds=arguments.rounds,
            unbroken=arguments.unbroken,
        )
        if suite == "overheads":
            method = partial(measure.overheads, rounds=arguments.rounds)
        results[suite] = _environment(device) | {"unbroken": arguments.unbroken, "rows": []}
        if suite == "random":
            results[suite]["seed"] = arguments.seed or 0
        for workload in workloads:
            row = {"name": workload.name} | _measured(workload, device, method)
            if arguments.portable:
                row["over"] = "fa2"
            results[suite]["rows"].append(row)
            _log(_progress(row))
            _save(results, arguments.json)
            if arguments.profile and device == "cuda" and "status" not in row:
                to_profile.setdefault(workload, row)

    # Last, because launches stay slower once the profiler has attached.
    for workload, row in to_profile.items():
        row |= _measured(workload, "cuda", measure.profile)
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
