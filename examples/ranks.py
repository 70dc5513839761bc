"""The processes that torchrun starts for one run."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor


def is_first() -> bool:
    """Only the first process prints, logs and plots."""
    return os.environ.get("RANK", "0") == "0"


def check_count(flags: str, ranks: int) -> None:
    started = int(os.environ.get("WORLD_SIZE", "1"))
    if started != ranks:
        raise SystemExit(
            f"error: {flags} needs {ranks} process(es), and there are {started}. "
            f"Start it with: torchrun --nproc-per-node {ranks}"
        )


@contextlib.contextmanager
def joined(ranks: int, device: str) -> Iterator[None]:
    """Inside, there is a default process group if there are several ranks."""
    if ranks == 1:
        yield
        return
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    yield
    dist.destroy_process_group()


def add_up(shares: Iterable[Tensor | None], group: dist.ProcessGroup | None = None) -> None:
    """Sums each tensor over the ranks in place, with one collective."""
    tensors = [x for x in shares if x is not None]
    joint = torch.cat([x.flatten() for x in tensors])
    dist.all_reduce(joint, group=group)
    for x, total in zip(tensors, joint.split_with_sizes([x.numel() for x in tensors]), strict=True):
        x.copy_(total.view_as(x))
