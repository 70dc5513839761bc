"""Checks that all ranks make the same call, since mismatched collectives hang or corrupt data."""

import contextlib
import hashlib
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveal.torch._context_parallel.collectives import maximum
from foveal.torch._groups import is_capturing

_FIELDS = 48  # The same for every caller, so that ranks in different calls still meet.
_SHOWN_CHARACTERS = 200
_CONNECT_TIMEOUT, _LEAST_TIMEOUT = timedelta(seconds=30), timedelta(minutes=10)

# For each group that serves only GPUs, an all-reduce over gloo; None if that could not connect.
_host_maximum: "weakref.WeakKeyDictionary[dist.ProcessGroup, Any]" = weakref.WeakKeyDictionary()


def digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


@contextlib.contextmanager
def agreed(
    groups: Sequence[dist.ProcessGroup], device: torch.device
) -> Iterator[dict[str, object]]:
    """The body checks its arguments, and describes them in the dictionary. Every rank raises if
    any body does, or if the descriptions differ. No exchange is safe before that."""
    fields: dict[str, object] = {}
    try:
        yield fields
    except (TypeError, ValueError):
        _compare(groups, device, [1])
        raise
    differ = _compare(groups, device, [0, *map(digest, fields.values())])
    if differ[0]:
        raise ValueError("another rank of cp refused its arguments; its error says why")
    names = [name for name, differs in zip(fields, differ[1:], strict=False) if differs]
    if any(differ):
        own = ", ".join(f"{name} is {fields[name]!r:.{_SHOWN_CHARACTERS}}" for name in names)
        raise ValueError(
            f"the ranks of cp disagree on {', '.join(names) or 'the call'}; expected the same on "
            f"each. On rank {dist.get_rank()}, {own or 'it has fewer arguments'}"
        )


def _compare(
    groups: Sequence[dist.ProcessGroup], device: torch.device, numbers: list[int]
) -> list[bool]:
    """Which numbers differ between the ranks.

    The hosts compare them. Reading an answer from the GPU would wait for all queued compute, even
    on another stream, under CUDA_DEVICE_MAX_CONNECTIONS=1.
    """
    if is_capturing(device):
        return [False] * _FIELDS
    numbers = numbers + [0] * (_FIELDS - len(numbers))
    both = torch.tensor([numbers, [-n for n in numbers]], device="cpu")
    for group in groups:
        if group.size() == 1:
            continue
        if "cpu:" in dist.get_backend_config(group):
            maximum([group], both)
            continue
        if group not in _host_maximum:
            _host_maximum[group] = _connect_hosts(group, device)
        if reduce := _host_maximum[group]:
            reduce(both)
        else:
            both = maximum([group], both.to(device)).cpu()
    highest, negated_lowest = both.tolist()
    return [high != -low for high, low in zip(highest, negated_lowest, strict=True)]


def _connect_hosts(
    group: dist.ProcessGroup, device: torch.device
) -> Callable[[Tensor], Any] | None:
    """Waits for the GPU. `new_group` would need ranks outside `group` to make the same calls."""

    def largest(number: int) -> int:
        return int(maximum([group], torch.tensor([number], device=device)))

    # This is also a barrier. The prefix is random, since a store can outlive a restarted job.
    prefix = f"foveal/{largest(secrets.randbits(62))}"
    store: Any = dist.PrefixStore(prefix, group.get_group_store())  # type: ignore[attr-defined, unused-ignore]
    gloo: Any = None
    failure = "on another rank"
    try:
        gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), _CONNECT_TIMEOUT)
    except RuntimeError as error:
        failure = str(error)
    if not largest(int(gloo is None)):
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp.MAX, max(store.timeout, _LEAST_TIMEOUT)
        return lambda values: gloo.allreduce([values], options).wait()
    warnings.warn(
        f"gloo could not connect the ranks of cp ({failure}), so each call waits for the GPU to "
        "compare their arguments. Set GLOO_SOCKET_IFNAME to an interface that reaches them all",
        stacklevel=2,
    )
    return None
