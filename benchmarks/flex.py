"""Compiled FlexAttention as a contender, and worker processes that fill its compilation cache."""

import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .problem import Attention, Problem, RefusedError, describe, key_intervals
from .workloads import Workload

_BLOCK = 128
_MAX_WORKERS = 16  # Each holds a CUDA context and one problem's tensors.
_WORKER_TIMEOUT_S = 600


def _mask_function(workload: Workload, first: Tensor) -> Callable[..., Tensor]:
    """The cheapest causal predicate that fits.

    Windows and documents enter as tensors, so that other values reuse the compiled kernels.
    """
    if workload.packed:
        return lambda b, h, query, key: (key <= query) & (key >= first[query])
    if workload.window is not None:
        window = torch.tensor(workload.window, dtype=torch.int32, device=first.device)
        return lambda b, h, query, key: (key <= query) & (query - key <= window)
    return lambda b, h, query, key: key <= query


def block_mask(workload: Workload, device: str) -> Any:
    """What `create_block_mask` gives, without its quadratic memory or a compilation of its own."""
    from torch.nn.attention.flex_attention import BlockMask

    length = workload.token_shape[-1]
    first, end = (x[:length].to(device, torch.int32) for x in key_intervals(workload))
    # Interval ends never decrease, so a block's first and last rows speak for all of it.
    top = torch.arange(0, length, _BLOCK, device=device)
    bottom = (top + _BLOCK).clamp(max=length) - 1
    touched = (bottom >= first[top, None]) & (top < end[bottom, None])
    full = (top >= first[bottom, None]) & (top + _BLOCK <= end[top, None])
    full &= (top + _BLOCK <= length)[:, None]

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        flags = blocks.int()[None, None]
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *listed(touched & ~full),
        *listed(full),
        BLOCK_SIZE=_BLOCK,
        mask_mod=_mask_function(workload, first),
        seq_lengths=(length, length),
    )


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch._dynamo

    # Static shapes give the fastest kernels, at one compilation for each.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, fullgraph=True, dynamic=False)


@functools.cache
def _compiled() -> Callable[..., dict[str, Tensor]]:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    # The transposes are compiled too: otherwise the backward would copy dout.
    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        bias: Tensor | None,
        sink: Tensor | None,
        max_logit: bool,
    ) -> dict[str, Tensor]:
        packed = q.dim() == 3
        if packed:
            q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
        result: Any = flex_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            score_mod=None if bias is None else lambda s, b, h, query, key: s + bias[h, query, key],
            block_mask=mask,
            enable_gqa=q.shape[2] != k.shape[2],
            return_aux=AuxRequest(lse=sink is not None, max_scores=max_logit),
        )
        out, aux = result
        out = out.transpose(1, 2)
        if sink is not None:
            out = (out * torch.sigmoid(aux.lse.transpose(1, 2) - sink).unsqueeze(-1)).to(q.dtype)
        results = {"out": out.squeeze(0) if packed else out}
        if max_logit:
            results["max_logit"] = aux.max_scores.detach().amax(dim=(0, 2))
        return results

    return _compile(attend)


def flex(problem: Problem) -> Attention:
    workload = problem.workload
    if workload.dropout:
        raise RefusedError("has no dropout")
    mask = block_mask(workload, problem.device) if workload.causal else None
    sink = problem.sink if workload.sink else None
    arguments = (problem.q, problem.k, problem.v, mask, problem.bias, sink, workload.max_logit)
    return Attention(problem, functools.partial(_compiled(), *arguments), workload.sink)


def variant(workload: Workload) -> Workload:
    """Equal for workloads that share their compiled kernels."""
    window = None if workload.packed or workload.window is None else 0
    shape = workload.token_shape
    return replace(workload, name="", lengths=shape, window=window, deterministic=False)


def _compile_in_worker(workload: Workload, device: str) -> str | None:
    try:
        worker = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps((workload, device)),
            cwd=Path(__file__).parents[1],
            capture_output=True,
            timeout=_WORKER_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"did not compile in {_WORKER_TIMEOUT_S} s"
    if worker.returncode == 0:
        return None
    lines = worker.stderr.decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"its compilation ended with status {worker.returncode}"


@contextmanager
def compiling(workloads: list[Workload], device: str) -> Iterator[dict[Workload, str]]:
    """Compiles in other processes while the body runs, and waits for them on leaving it.

    The dictionary then holds the reason for each `variant` that failed.
    """
    # Inductor's own pools of processes would compete with the workers, and later with the timing.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    failures: dict[Workload, str] = {}
    distinct = {variant(workload): workload for workload in workloads}
    with ThreadPoolExecutor(min(_MAX_WORKERS, os.cpu_count() or 1)) as pool:
        jobs = {key: pool.submit(_compile_in_worker, one, device) for key, one in distinct.items()}
        yield failures
        # The compiler's first use costs seconds, and there is nothing else to do yet.
        with suppress(Exception):  # The workers meet the same error, and report it.
            _compile(lambda x: x + 1)(torch.zeros(1, device=device))
    failures.update({key: reason for key, job in jobs.items() if (reason := job.result())})


def _worker() -> None:
    workload, device = pickle.load(sys.stdin.buffer)
    try:
        # Reading a result waits for the kernels, so that a fault ends this process, not the run.
        flex(Problem(workload, device)).run()["dq"].sum().item()
    except Exception as error:
        sys.exit(describe(error))


if __name__ == "__main__":
    _worker()
