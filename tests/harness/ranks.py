"""Runs scenarios on processes that meet over loopback, and cases through `cp=` on those."""

import dataclasses
import gc
import math
import os
import sys
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from foveal.torch import ContextParallel, Selection, Spans, attention
from harness.case import make_inputs
from harness.tables.parallel import has_query_axis, lengths_of
from harness.torch_front import differentiate, poisoned

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# CPU ranks are forks of one clean process, which imports these once for all tests.
_SLOW_IMPORTS = [
    "foveal.torch",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
]


def share_one_gpu(rank, environment=os.environ):
    """NCCL takes ranks with different host ids for different machines."""
    environment["NCCL_HOSTID"] = f"rank-{rank}"
    environment["NCCL_SOCKET_IFNAME"] = LOOPBACK
    for transport in ("P2P", "SHM", "IB"):
        environment[f"NCCL_{transport}_DISABLE"] = "1"


def _run_rank(rank, ranks, backend, folder, scenarios):
    gc.freeze()  # A collection would visit, and so copy, all that the fork shares.
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    if backend == "nccl":
        share_one_gpu(rank)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    if backend == "gloo" and hasattr(os, "SCHED_BATCH"):
        # Or gloo's threads, on waking, displace the holder of a lock and then spin on that lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = dist.FileStore(str(folder / "store"), ranks)
    timeout = timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    for scenario in scenarios:
        try:
            scenario()
        except BaseException as error:  # pytest's failures are no Exception.
            name = getattr(scenario, "__name__", scenario)  # A partial has none.
            raise AssertionError(f"{name} failed on rank {rank}") from error
    (folder / f"passed.{rank}").touch()
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(ranks, backend, folder, scenarios):
    """Starting the processes costs more than most scenarios, so one start serves them all."""
    torch.multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    method = "forkserver" if backend == "gloo" else "spawn"
    arguments = ranks, backend, folder, scenarios
    torch.multiprocessing.start_processes(_run_rank, arguments, ranks, start_method=method)
    assert len(list(folder.glob("passed.*"))) == ranks


def context_for(case, **settings):
    lengths, seqlens = lengths_of(case.queries)
    return ContextParallel(lengths, seqlens=seqlens, **settings)


def _own_rows_of(cp, mask, tokens):
    if isinstance(mask, Spans):
        return mask if mask.query is None else mask._replace(query=cp.shard(mask.query, -3, fill=3))
    return cp.shard(mask, -2, fill=True) if mask.shape[-2:-1] == (tokens,) else mask


def _own_lists(cp, select, axis, tokens):
    """This rank's selection, and the unsharded one that all ranks' amount to. Consecutive local
    rows share a list: that of the first. Lists of padding alone repeat an index."""
    size = select.query_block

    def by_row(lists, rows):
        return lists.repeat_interleave(size, axis).narrow(axis, 0, rows)

    own = cp.shard(by_row(select.indices, tokens), axis, fill=0 if size == 1 else -1)
    own = own[..., ::size, :, :]
    whole = Selection(cp.unshard(by_row(own, cp.rows), axis), select.key_block)
    return dataclasses.replace(select, indices=own), whole


def differentiate_across(case, group, device="cpu", function=attention, held=False, **settings):
    """The case's inputs, and every result as if from one device. A `held` mask is cp's own."""
    inputs = make_inputs(case, device)
    cp = context_for(case, group=group, mask=inputs.mask if held else None, **settings)
    axis = len(case.queries.shape) - 1
    names = [name for name in ("q", "k", "v", "dout", "dlse") if getattr(inputs, name) is not None]
    shards = {name: cp.shard(getattr(inputs, name), axis, fill=math.nan) for name in names}
    if has_query_axis(case):
        shards["bias"] = cp.shard(inputs.bias, -2, fill=math.nan)
    if inputs.mask is not None:
        shards["mask"] = None if held else _own_rows_of(cp, inputs.mask, case.queries.shape[-1])
    if inputs.select is not None:
        shards["select"], inputs.select = _own_lists(cp, inputs.select, axis, inputs.q.shape[axis])
    own = dataclasses.replace(inputs, documents={}, **shards)
    with poisoned():
        results = differentiate(case, own, partial(function, cp=cp))

    for name in [x for x in ("out", "lse", "dq", "dk", "dv") if x in results]:
        padding = results[name][~cp.valid]
        assert (padding == (-math.inf if name == "lse" else 0)).all(), f"padding of {name}: {case}"
        results[name] = cp.unshard(results[name], axis)
    for name in results.keys() & {"dbias"} if has_query_axis(case) else ():
        results[name] = cp.unshard(results[name], -2)
    for name in ("dsink", *(() if has_query_axis(case) else ["dbias"])):
        for member in group if isinstance(group, tuple) else [group]:
            if name in results:
                dist.all_reduce(results[name], group=member)
    return inputs, results
