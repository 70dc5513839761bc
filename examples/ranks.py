"""The processes that torchrun starts for one run."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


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
def joined(cp: int, tp: int, device: str) -> Iterator[DeviceMesh | None]:
    """Yields the ranks as a mesh with the axes "cp" and "tp", if there are several."""
    if cp * tp == 1:
        yield None
        return
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    yield init_device_mesh(device, (cp, tp), mesh_dim_names=("cp", "tp"))
    dist.destroy_process_group()


@torch.no_grad()
def add_up(loss: Tensor, model: nn.Module, mesh: DeviceMesh) -> None:
    """Turns this rank's shares of the loss and of the gradients into their totals."""
    shares: list[Any] = [loss, *(parameter.grad for parameter in model.parameters())]
    _sum_in_place([x for x in shares if not hasattr(x, "to_local")], None)
    # Split layers have DTensors, whose gradients hold all tensor-parallel ranks' tokens already.
    if split := [x.to_local() for x in shares if hasattr(x, "to_local")]:
        _sum_in_place(split, mesh.get_group("cp"))


def _sum_in_place(tensors: list[Tensor], group: dist.ProcessGroup | None) -> None:
    joint = torch.cat([x.flatten() for x in tensors])
    dist.all_reduce(joint, group=group)
    for x, total in zip(tensors, joint.split_with_sizes([x.numel() for x in tensors]), strict=True):
        x.copy_(total.view_as(x))
