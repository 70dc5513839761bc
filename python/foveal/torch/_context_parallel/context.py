"""`ContextParallel`: who holds which rows of one batch."""

import copy
import hashlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import get_worker_info

from foveal import _context_parallel as rules
from foveal import _core
from foveal._arguments import Reader, Spans
from foveal._context_parallel import HostSpans, Layout, Strategy
from foveal.torch._context_parallel import handles
from foveal.torch._context_parallel.agreement import agreed, digest
from foveal.torch._context_parallel.collectives import DifferentiableAllToAll, all_gather
from foveal.torch._context_parallel.rows import Documents, global_rows, int32_bytes, upload
from foveal.torch._groups import device_type
from foveal.torch._private import disable_dynamo, group_named

_Lengths: TypeAlias = Sequence[int] | Sequence[Sequence[int]] | Tensor
_Group: TypeAlias = dist.ProcessGroup | tuple[dist.ProcessGroup, dist.ProcessGroup] | None
_T = TypeVar("_T")

_read = Reader(Tensor)


class ContextParallel:
    """Spreads the tokens of one batch over the ranks of a group, for `attention(..., cp=cp)`.

    Every rank makes one per batch, from the same arguments; that needs no communication, so a
    `DataLoader` worker may do it. docs/context-parallel.md describes the strategies and layouts.

    Args:
        lengths: Host integers: each document's slot. One list for a pack, or for a batch whose rows
            are alike; otherwise one list per batch row.
        group: The ranks; by default all. For `"a2a+p2p"`, the pair `(a2a group, p2p group)`.
        strategy: `"p2p"` (ring attention), `"all_gather"`, `"a2a"` (Ulysses) or `"a2a+p2p"`.
        layout: `"balanced"`, or for data that is sharded already, `"contiguous"`, `"zigzag"`,
            `"document_zigzag"` or `"striped"`.
        seqlens: The real length of each slot, in the form of `lengths`. The rest is padding.
        multiple_of: `rows` is a multiple of this.
        mask: The unsharded batch's `Spans`, on the host. Every call with this `cp` applies them, in
            place of its own `mask`. `"balanced"` evens their work, and keys that they hide from a
            rank do not travel to it.

    Attributes:
        rows: Of each rank, padding included. It follows from the total, the number of ranks and
            `multiple_of` alone.
        positions: Each local row's int64 position in its document, and 0 on padding: `[rows]`, or
            with one list per batch row `[B, rows]`. On the current GPU if the group uses NCCL.
        valid: Likewise, whether each local row is real.
    """

    def __init__(
        self,
        lengths: _Lengths,
        *,
        group: _Group = None,
        strategy: Strategy = "p2p",
        layout: Layout = "balanced",
        seqlens: _Lengths | None = None,
        multiple_of: int = 1,
        mask: Spans[Tensor] | None = None,
    ) -> None:
        slots, nested = rules.read_lengths("lengths", lengths)
        real = None if seqlens is None else rules.read_lengths("seqlens", seqlens)[0]
        self._description = slots, nested, real, layout, multiple_of
        self._spans = self._placed_by = rules.read_spans(_read, mask, int32_bytes)
        self._strategy = strategy
        rules.check_strategy(strategy, "group", group)
        # A spawned worker has no ranks. The process that unpickles this will place the rows.
        if group is not None or dist.is_initialized() or get_worker_info() is None:
            self._place(group)

    @disable_dynamo
    def _place(self, group: _Group) -> None:
        slots, nested, real, layout, multiple_of = self._description
        self._groups = _read_groups(self._strategy, group)
        self._rank, self._ranks = _rank_and_size(self._groups)
        self._batch = _core.Batch(slots, real)
        self._total = self._batch.total  # Dynamo cannot read the C++ objects.
        self._batch_size = len(slots) if nested else None
        placed = rules.with_spans(self._batch, self._placed_by)
        self._placement = rules.place(placed, layout, self._ranks, multiple_of)
        self._documents = Documents(slots, real or slots, self._total)
        self._cache: dict[Hashable, Any] = {}
        self._facts: dict[str, object] = {
            "lengths": _summary(slots if nested else slots[0]),
            "seqlens": _summary((real or slots) if nested else (real or slots)[0]),
            "layout": layout,
            "the layout's mask": _summary_of_spans(self._placed_by),
            "cp's mask": _summary_of_spans(self._spans),
            "cp.rows": self._placement.rows,
        }

        self._own = global_rows(self._placement.held(self._rank), self._placement.stride)
        document, position = (x if nested else x[0] for x in self._documents.locate(self._own))
        # A forked worker cannot use CUDA.
        device = torch.device("cpu" if get_worker_info() else device_type(self._groups[0]))
        self._valid = document > 0
        self.rows: int = self._placement.rows
        self.positions: Tensor = upload(position, device)
        self.valid: Tensor = upload(self._valid, device)
        self._handle = handles.new_handle(self)

    def __getstate__(self) -> tuple[Any, ...]:
        """Neither groups nor plans can be pickled. Groups go by name, and plans are made again."""
        names = [group.group_name for group in vars(self).get("_groups", ())]
        return self._description, self._strategy, names, self._placed_by, self._spans

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._description, self._strategy, names, *spans = state
        self._placed_by, self._spans = spans or (None, None)  # Old pickles lack them.
        groups: Any = tuple(map(group_named, names))
        self._place(groups[0] if len(groups) == 1 else groups or None)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if "_groups" in vars(self):
                return object.__getattribute__(self, name)
            raise AttributeError(
                f"ContextParallel has no {name} in a spawned DataLoader worker, which does not "
                "know its rank; return it with the batch, and use it in the training process"
            )

    def with_strategy(self, strategy: Strategy, group: _Group = None) -> Self:
        """The same placement under another strategy, for some of a model's layers.

        Going to or from `"a2a+p2p"` needs a `group` too: the same ranks, as a pair or as one.
        """
        other = copy.copy(self)
        own: Any = self._groups if len(self._groups) == 2 else self._groups[0]
        other._strategy = strategy
        other._groups = _read_groups(strategy, own if group is None else group)
        new, old = _rank_and_size(other._groups), _rank_and_size(self._groups)
        if new != old:
            raise ValueError(
                f"group makes this rank {new[0]} of {new[1]}; expected rank {old[0]} of {old[1]}, "
                "as in cp's group"
            )
        return other

    @disable_dynamo
    def with_mask(self, mask: Spans[Tensor] | None) -> Self:
        """The same placement under other host spans, or under none, for some of the layers."""
        other = copy.copy(self)
        other._spans = rules.read_spans(_read, mask, int32_bytes)
        rules.with_spans(self._batch, other._spans)  # Checks them.
        other._facts = self._facts | {"cp's mask": _summary_of_spans(other._spans)}
        del other._handle
        other._handle = handles.new_handle(other)
        return other

    def shard(self, x: Tensor, dim: int = 0, *, fill: float = 0) -> Tensor:
        """This rank's `rows` of `x`, which holds all tokens along `dim`. It is differentiable.

        Padding becomes `fill`. Where batch rows differ in their padding, `x` must be
        `[B, tokens, ...]` for that; in any other `x`, only rows that no batch row uses are filled.
        That includes a bias: `[heads, tokens, tokens]`, or with `dim=-2` `[heads, tokens, 1]`.
        """
        total = self._total
        given_dim, dim = dim, _token_axis(x, dim, total, "all")
        if torch.compiler.is_compiling():
            context, valid = handles.arguments_for(self), self.valid.to(x.device)
            index = handles.index(*context, "_own_rows", x.detach(), self.rows, [])
        else:
            index, valid = self._own_rows(x), self._valid_on(x.device)
        # The heads of a bias can be as many as the batch rows by chance.
        like_bias = x.shape[2:] == (total,) or (given_dim == -2 and x.shape[2:] == (1,))
        if valid.ndim == 2 and (dim != 1 or len(x) != len(valid) or like_bias):
            valid = valid.any(0)
        valid = valid.view(*valid.shape, *[1] * (x.ndim - dim - 1))
        rows = x.index_select(dim, index)
        if x.dtype is torch.float8_e8m0fnu:  # It has no `where` either.
            code = rows.new_full((), fill, dtype=torch.float32).to(x.dtype).view(torch.uint8)
            return rows.view(torch.uint8).where(valid, code).view(x.dtype)
        if x.dtype is torch.float8_e4m3fn:  # It has no masked_fill_.
            return rows.where(valid, rows.new_full((), fill))
        return rows.masked_fill_(~valid, fill)

    def unshard(self, x: Tensor, dim: int = 0) -> Tensor:
        """All ranks' rows along `dim`, in their original order, on every rank.

        It is a collective. The gradient of `x` is summed over the ranks.
        """
        _read.check_tensor("x", x)
        with ExitStack() as pending:
            start: Callable[..., Any] = partial(DifferentiableAllToAll, pending)
            if torch.compiler.is_compiling():
                rest = [_token_axis(x, dim, self.rows, "this rank's"), int(wants_gradient(x))]
                context = handles.arguments_for(self)
                order = handles.index(*context, "_agreed_order", x.detach(), self._total, rest)
                start = partial(handles.TracedAllToAll, order)
            else:
                order = self._agreed_order(x, dim, wants_gradient(x))
            x = x.movedim(dim, 0)
            for group in self._groups:
                x = all_gather(partial(start, group), group.size(), x).flatten(0, 1)
        return x.movedim(0, dim).index_select(dim, order)

    @disable_dynamo
    def _own_rows(self, x: Tensor) -> Tensor:
        last = self._total - 1
        return self._cached(("own", x.device), lambda: upload(self._own.clamp(max=last), x.device))

    @disable_dynamo
    def _agreed_order(self, x: Tensor, dim: int, differentiable: bool) -> Tensor:
        with agreed(self._groups, x.device) as fields:
            dim = _token_axis(x, dim, self.rows, "this rank's")
            fields |= self._facts | {"x": describe(x, differentiable), "dim": dim}
        return self._order(x.device, 0, self._ranks)[: self._total]

    def _valid_on(self, device: torch.device) -> Tensor:
        if device == self.valid.device:
            return self.valid
        return self._cached(("valid", device), lambda: upload(self._valid, device))

    def _order(self, device: torch.device, first: int, ranks: int) -> Tensor:
        """The index that puts the rows of these ranks, laid end to end, in global order."""

        def make() -> Tensor:
            runs = _core.Runs.joined([*map(self._placement.held, range(first, first + ranks))])
            return global_rows(runs, self._placement.stride, device).argsort()

        return self._cached(("order", device, first, ranks), make)

    def _cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._cache:
            # An evaluation may come first, and autograd cannot save what that would make.
            with torch.inference_mode(False):
                self._cache[key] = make()
        value: _T = self._cache[key]
        return value


def _summary(values: object) -> str:
    """Stands for long lists in every comparison between the ranks."""
    return f"{values!r:.80} (digest {digest(values):x})"


def _summary_of_spans(spans: HostSpans | None) -> str | None:
    if spans is None:
        return None
    sides = [hashlib.sha256(side).hexdigest()[:14] for side in (spans.query, spans.key)]
    return f"spans for {list(spans.rows)} rows (digests {sides})"


def wants_gradient(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def describe(x: Tensor | None, differentiable: bool) -> str | None:
    """What the ranks must agree on about a tensor."""
    if x is None:
        return None
    gradient = "with a gradient" if differentiable else "without a gradient"
    return f"{x.dtype} {list(x.shape)} on {x.device.type} {gradient}"


def _token_axis(x: Tensor, dim: int, tokens: int, whose: str) -> int:
    _read.check_tensor("x", x)
    if not -x.ndim <= _read.integer("dim", dim) < x.ndim or x.shape[dim] != tokens:
        raise ValueError(
            f"x has shape {list(x.shape)}; expected {whose} {tokens} tokens along dim {dim}"
        )
    return dim % x.ndim


def _read_groups(strategy: Strategy, group: object) -> tuple[dist.ProcessGroup, ...]:
    """One group, or that of a2a and that of p2p."""
    rules.check_strategy(strategy, "group", group)
    if group is None:
        if not dist.is_initialized():
            raise ValueError(
                "group is None without a default group; expected a process group, or a call of "
                "torch.distributed.init_process_group first"
            )
        group = dist.group.WORLD
    groups: tuple[Any, ...] = tuple(group) if isinstance(group, (tuple, list)) else (group,)
    if not all(isinstance(member, dist.ProcessGroup) for member in groups):
        raise _read.wrong_type("group", group, "a process group that this rank is in")
    if len(groups) == 2:
        shared = set.intersection(*(set(dist.get_process_group_ranks(g)) for g in groups))
        if len(shared) > 1:
            raise ValueError(
                f"group is a pair that shares the ranks {sorted(shared)}; expected a row and a "
                "column of a grid of ranks, which share only this one"
            )
    return groups


def _rank_and_size(groups: Sequence[dist.ProcessGroup]) -> tuple[int, int]:
    """This rank's number, and how many there are. The ranks of an a2a group are consecutive."""
    rank, size = 0, 1
    for group in groups:
        rank, size = rank + size * group.rank(), size * group.size()
    return rank, size
