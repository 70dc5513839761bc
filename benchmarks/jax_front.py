"""Times Foveal's JAX front end beside its PyTorch front end and JAX's own attention.

Rows are those of workloads.json on a GPU, and the `cpu` suite without one. A time is of forward +
backward: the median of rounds in every order, each a queue of calls under the wall clock.

The exit status is 1 if Foveal fails or is wrong on a row.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch
from torch.utils.dlpack import from_dlpack

from foveal.jax import attention

from .check import Checker
from .contenders import foveal
from .report import markdown
from .workloads import SUITES, Workload, matching
from .workloads.problem import DROPOUT_SEED, Problem, RefusedError, describe

_ROUND_SECONDS = 0.1
_Run = Callable[[], dict[str, Any]]


def _compiled(problem: Problem, forward: Callable[..., tuple[Any, dict[str, Any]]]) -> _Run:
    """`forward` takes the leaves and `cu_seqlens`, and gives `out` and any other results."""
    names = ["q", "k", "v", *(name for name in ("sink", "bias") if getattr(problem.workload, name))]
    leaves = {name: jax.numpy.from_dlpack(getattr(problem, name).detach()) for name in names}
    dout, cu_seqlens = map(jax.numpy.from_dlpack, (problem.dout, problem.cu_seqlens))

    @jax.jit
    def both_passes(leaves: dict[str, Any], dout: Any, cu_seqlens: Any) -> dict[str, Any]:
        out, backward, others = jax.vjp(
            lambda leaves: forward(**leaves, cu_seqlens=cu_seqlens), leaves, has_aux=True
        )
        gradients = {f"d{name}": x for name, x in backward(dout)[0].items()}
        return {"out": out, **others, **gradients}

    return partial(both_passes, leaves, dout, cu_seqlens)


def _foveal_in_jax(problem: Problem) -> _Run:
    workload = problem.workload

    def forward(cu_seqlens: Any, **arrays: Any) -> tuple[Any, dict[str, Any]]:
        results: Any = attention(
            **arrays,
            cu_seqlens=cu_seqlens if workload.packed else None,
            causal=workload.causal,
            window=None if workload.window is None else (workload.window, 0),
            dropout=workload.dropout,
            seed=DROPOUT_SEED,
            deterministic=workload.deterministic,
            return_stats=workload.max_logit,
        )
        if workload.max_logit:
            return results[0], {"max_logit": results[1].max_logit}
        return results, {}

    return _compiled(problem, forward)


def _jax_own(problem: Problem) -> _Run:
    workload = problem.workload
    if workload.packed or workload.sink or workload.max_logit or workload.deterministic:
        raise RefusedError("JAX's call has no packs, sinks, max logits or deterministic option")
    if workload.dropout:
        raise RefusedError("JAX's call has no dropout")

    def forward(
        q: Any, k: Any, v: Any, cu_seqlens: Any, bias: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        out = jax.nn.dot_product_attention(
            q,
            k,
            v,
            bias,
            is_causal=workload.causal,
            local_window_size=None if workload.window is None else (workload.window, 0),
            implementation="xla" if problem.device == "cpu" else "cudnn",
        )
        return out, {}

    return _compiled(problem, forward)


def _seconds(run: _Run, calls: int, device: str) -> float:
    """For each call. An untimed one goes first, to bring the device and its caches up."""

    def wait(results: dict[str, Any]) -> None:
        if isinstance(results["dq"], jax.Array):
            results["dq"].block_until_ready()
        elif device == "cuda":
            torch.cuda.synchronize()

    wait(run())
    began = time.perf_counter()
    for _ in range(calls - 1):
        run()
    wait(run())
    return (time.perf_counter() - began) / calls


def compare(workload: Workload, device: str, rounds: int) -> dict[str, float | str]:
    """Each contender's milliseconds, or why it has none."""
    problem = Problem(workload, device)
    checker = Checker(problem)
    contenders: dict[str, Callable[[Problem], _Run]] = {
        "foveal.torch": lambda problem: foveal(problem).run,
        "foveal.jax": _foveal_in_jax,
        "jax.nn": _jax_own,
    }
    runs, outcome = {}, dict[str, float | str]()
    for name, prepare in contenders.items():
        try:
            run = prepare(problem)
            results = {
                key: x.detach() if isinstance(x, torch.Tensor) else from_dlpack(x)
                for key, x in jax.block_until_ready(run()).items()
            }
            if fault := checker.fault(results):
                outcome[name] = f"wrong: {fault}"
            else:
                runs[name] = run, max(1, round(_ROUND_SECONDS / _seconds(run, 1, device)))
        except Exception as error:
            outcome[name] = describe(error)
    # At the power limit a time depends on what ran before. Rotating would keep the neighbours.
    orders = itertools.islice(itertools.cycle(itertools.permutations(runs)), rounds)
    times = [{name: _seconds(*runs[name], device) for name in order} for order in orders]
    outcome |= {name: 1e3 * statistics.median(one[name] for one in times) for name in runs}
    return {name: outcome[name] for name in contenders}


def _cells(outcome: dict[str, float | str]) -> dict[str, str]:
    def ratio(above: str, below: str) -> str:
        x, y = outcome[above], outcome[below]
        return "" if isinstance(x, str) or isinstance(y, str) else f"{x / y:.3f}"

    return {
        **{name: "-" if isinstance(x, str) else f"{x:.3f} ms" for name, x in outcome.items()},
        "jax / torch": ratio("foveal.jax", "foveal.torch"),
        "speed-up over jax.nn": ratio("jax.nn", "foveal.jax"),
    }


def main(argv: list[str] | None = None) -> int:
    # The two frameworks share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jax_front", description=__doc__)
    parser.add_argument("--rows", default="*", help="such as 'llama-8k,gptoss-*'")
    parser.add_argument("--rounds", type=int, default=6, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; it must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    offered = SUITES["cpu" if device == "cpu" else "models"]()
    try:
        chosen = matching(offered, arguments.rows.split(","))
    except ValueError as error:
        parser.error(str(error))

    rows, notes, failed = [], [], False
    for workload in chosen:
        outcome = compare(workload, device, arguments.rounds)
        rows.append({"row": workload.name} | _cells(outcome))
        print(rows[-1], file=sys.stderr, flush=True)
        reasons = {name: x for name, x in outcome.items() if isinstance(x, str)}
        notes += [f"- {workload.name}, {name}: {reason}" for name, reason in reasons.items()]
        failed |= any(name.startswith("foveal") for name in reasons)
    machine = "CPU" if device == "cpu" else torch.cuda.get_device_name()
    peer = "XLA" if device == "cpu" else "cuDNN"
    title = f"{machine}, JAX {jax.__version__} ({peer} attention), PyTorch {torch.__version__}"
    print(title, "", markdown(rows), "", *notes, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
