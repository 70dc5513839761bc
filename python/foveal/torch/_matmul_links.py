"""How the rows of a collective matmul travel between ranks."""

import os
import socket
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

# Returns once the transfer has ended, or on a GPU makes the current stream wait for that.
Wait: TypeAlias = Callable[[], object]

_symmetric: "weakref.WeakKeyDictionary[dist.ProcessGroup, bool]" = weakref.WeakKeyDictionary()


class Link:
    """Starts transfers of contiguous matrices. This base moves nothing, which serves for shapes."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    def shift(self, sent: Tensor, received: Tensor, target: int, source: int) -> Wait:
        """Sends to one rank, and receives from one. All ranks call it together."""
        return self.transfer(sent, received)

    def all_gather(self, sent: Tensor, received: Tensor) -> Wait:
        return self.transfer(sent, received)

    def all_to_all(self, sent: Tensor, received: Tensor) -> Wait:
        return self.transfer(sent, received)

    def transfer(self, sent: Tensor, received: Tensor) -> Wait:
        return lambda: None

    def symmetric_group(self, x: Tensor) -> str | None:
        """The group's name, if PyTorch's symmetric-memory operations can take `x`."""
        return None


class Loopback(Link):
    """This process alone."""

    def __init__(self) -> None:
        super().__init__(0, 1)

    def transfer(self, sent: Tensor, received: Tensor) -> Wait:
        received.copy_(sent)
        return lambda: None


class GroupLink(Link):
    def __init__(self, group: "dist.ProcessGroup") -> None:
        super().__init__(group.rank(), group.size())
        self._group = group

    def shift(self, sent: Tensor, received: Tensor, target: int, source: int) -> Wait:
        # Unlike send and recv, this works with every back end and device.
        def only(peer: int) -> list[int]:
            return [len(sent) if rank == peer else 0 for rank in range(self.size)]

        return self._start(dist.all_to_all_single, received, sent, only(source), only(target))

    def all_gather(self, sent: Tensor, received: Tensor) -> Wait:
        return self._start(dist.all_gather_into_tensor, received, sent)

    def all_to_all(self, sent: Tensor, received: Tensor) -> Wait:
        return self._start(dist.all_to_all_single, received, sent)

    def _start(self, collective: Callable[..., Any], *arguments: Any) -> Wait:
        wait: Wait = collective(*arguments, group=self._group, async_op=True).wait
        return wait

    def symmetric_group(self, x: Tensor) -> str | None:
        if not x.is_cuda or not x.numel():
            return None
        if self._group not in _symmetric:
            with torch.cuda.device(x.device):
                _symmetric[self._group] = _can_share_memory(self._group, x.device)
        return self._group.group_name if _symmetric[self._group] else None


def _can_share_memory(group: "dist.ProcessGroup", device: torch.device) -> bool:
    """Asks all ranks, since they must take the same path. It waits for the GPU, once per group."""

    def everyones(value: Any) -> list[Any]:
        values = [None] * group.size()
        dist.all_gather_object(values, value, group=group)
        return values

    if "nccl" not in dist.get_backend_config(group):
        return False
    cards = [
        (socket.gethostname(), str(torch.cuda.get_device_properties(index).uuid))
        for index in range(torch.cuda.device_count())
    ]
    own = cards[device.index]
    reachable = [
        card
        for index, card in enumerate(cards)
        if card == own or torch.cuda.can_device_access_peer(device.index, index)
    ]
    in_use = everyones(own)
    # The variable is PyTorch's own, and it refuses ranks on one card without it.
    apart = len(set(in_use)) == len(in_use)
    allowed = apart or os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1"
    if not all(everyones(allowed and all(card in reachable for card in in_use))):
        return False
    failures = [failure for failure in everyones(_map_workspace(group)) if failure]
    if failures:
        message = f"Symmetric memory failed, so collective matmuls use NCCL: {failures[0]}"
        warnings.warn(message, stacklevel=2)
    return not failures


def _map_workspace(group: "dist.ProcessGroup") -> str | None:
    """Why it failed, if it did. The import also registers `torch.ops.symm_mem`'s matmuls."""
    try:
        from torch.distributed._symmetric_memory import get_symm_mem_workspace

        get_symm_mem_workspace(group.group_name, 1 << 20)
    except (ImportError, RuntimeError) as error:
        return repr(error)
    return None
