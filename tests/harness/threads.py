"""Ranks as threads of this process. They share one CUDA context, so unlike processes on one card
they do not take turns on it, and compute-sanitizer sees them all."""

from concurrent.futures import ThreadPoolExecutor, as_completed

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import multi_threaded_pg as threaded

from harness.torch_front import poisoned


def run_threads(ranks, function):
    """What `function` returns on each rank."""
    store, group_type = dist.HashStore(), threaded.ProcessLocalGroup

    def one_rank(rank):
        dist.init_process_group("threaded", store=store, rank=rank, world_size=ranks)
        # The backward pass must run in its rank's thread.
        with torch.autograd.set_multithreading_enabled(False):
            return function()

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    world, dist.distributed_c10d._world = dist.distributed_c10d._world, threaded.ThreadLocalWorld()
    try:
        # Threads undo their own patches in any order. This one outlasts them.
        with poisoned(), ThreadPoolExecutor(ranks) as pool:
            futures = [pool.submit(one_rank, rank) for rank in range(ranks)]
            for future in as_completed(futures):
                if error := future.exception():
                    group_type.exception_handle(error)  # Ends the others' waits.
                    raise error
            return [future.result() for future in futures]
    finally:
        group_type.reset()
        dist.distributed_c10d._world = world
        torch._C._distributed_c10d._set_thread_isolation_mode(False)
