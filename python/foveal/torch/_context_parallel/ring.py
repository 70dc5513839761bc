"""Ring attention: queries stay on their rank, and the keys that they need come to them.

Round n fetches keys from the rank n places back, while the ring step before it computes. The
backward pass fetches them again, and returns dk and dv in fp32 or fp64, so each is rounded once.

    forward    compute     own      1        2        3
               all-to-all  kv 1     kv 2     kv 3
    backward   compute     own/2    1        2        3        own/2
               all-to-all  kv 1     kv 2     kv 3
                                             dkv 1    dkv 2    dkv 3

With `precise`, a sweep like the forward's comes first, for each query's sum over all its keys.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveal import _core
from foveal._arguments import Options, RingStepRows
from foveal.torch._context_parallel.collectives import AllToAll, refuse_double_backward
from foveal.torch._context_parallel.schedule import Round, Schedule
from foveal.torch._operator import dispatch, launch
from foveal.torch._operator.inputs import Inputs, Results


class _Ring:
    """One forward or backward pass. Keys that travel have their tokens along axis 0."""

    def __init__(
        self, group: dist.ProcessGroup, schedule: Schedule, inputs: Inputs, options: Options
    ) -> None:
        self.group, self.schedule, self.given = group, schedule, inputs
        self.value_size = inputs.value_size(options)
        inputs, self.options = launch.addressable_inputs(launch.with_quick_bias(inputs), options)
        self.inputs = inputs
        self.axis, self.pending = inputs.token_axis, ExitStack()
        self.own_keys = [x.movedim(self.axis, 0) for x in (inputs.k, inputs.v) if x is not None]
        self.wide = launch.statistics_dtype(inputs.q)
        self.progress: tuple[Tensor | None, ...] = ()

    def forward(self) -> Results:
        q = self.inputs.q
        out = self._result(self.inputs.value_size(self.options))
        lse = q.new_full(q.shape[:-1], -math.inf, dtype=self.wide)
        max_logit = q.new_full(q.shape[-2:-1], -math.inf, dtype=self.wide)
        self._sweep(lambda step: launch.forward_ring_step(*step, out, lse, max_logit))
        return launch.unpadded(out, self.value_size), lse, max_logit

    def backward(
        self,
        with_dsink: bool,
        with_dbias: bool,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None,
    ) -> tuple[Tensor, ...]:
        refuse_double_backward()
        if torch.are_deterministic_algorithms_enabled():
            self.options = self.options._replace(deterministic=True)
        given = launch.addressable(out), lse, launch.addressable(dout), dlse
        q, *keys = self.inputs.operands.values()
        sink, bias = self.inputs.sink, self.inputs.bias
        own, (first_half, second_half) = self.schedule.own, self.schedule.halves
        dq, sums = self._result(q.shape[-1]), [*map(self._zeros, keys)]
        dsink = self._zeros(sink) if with_dsink and sink is not None else None
        dbias = self._zeros(bias) if with_dbias and bias is not None else None
        own_dkv = [x.movedim(self.axis, 0) for x in sums]
        returning: list[tuple[Round[Tensor], AllToAll]] = []

        if self.options.precise:
            self._first_sweep(given, dq)

        def attend_own(queries: Tensor) -> None:
            # Every real query sees its own key, so the halves touch each once, as dsink needs.
            arguments = self._ring_step(self.own_keys, queries, own)
            launch.backward_ring_step(*arguments, *given, dq, *_pair(sums), dsink, dbias)

        def attend(round_: Round[Tensor], keys: list[Tensor]) -> None:
            dkv = [*map(self._zeros, keys)]
            views = [x.movedim(0, self.axis) for x in dkv]
            for pieces in round_.ring_steps:
                arguments = self._ring_step(keys, own, pieces)
                launch.backward_ring_step(*arguments, *given, dq, *_pair(views), None, dbias)
            if round_.order is not None:
                dkv = [torch.empty_like(x).index_copy_(0, round_.order, x) for x in dkv]
            splits = round_.received_rows, round_.sent_rows
            returning.append((round_, AllToAll(self.pending, self.group, dkv, *splits)))
            if len(returning) > 1:
                _add_arrivals(own_dkv, *returning.pop(0))

        with self.pending:
            self._circulate(lambda: attend_own(first_half), attend)
            attend_own(second_half)
            if returning:
                _add_arrivals(own_dkv, *returning.pop())
        dtype = launch.output_dtype(q)
        dq, dk, dv = (x.to(dtype) for x in launch.unpadded_gradients(self.given, dq, *sums))
        dbias = dq.new_empty(0) if dbias is None or bias is None else dbias.to(bias.dtype)
        return dq, dk, dv, lse.new_empty(0) if dsink is None else dsink, dbias

    def _first_sweep(self, given: tuple[Tensor | None, ...], dq: Tensor) -> None:
        shape = *dq.shape[:-1], dq.shape[-1] + _core.EXCESS_COLUMNS
        self.progress += (dq.new_zeros(shape, dtype=self.wide),)
        self._sweep(lambda step: launch.backward_ring_step(*step, *given, dq, *[None] * 4))

    def _sweep(self, run: Callable[[tuple[Inputs, Options, RingStepRows]], None]) -> None:
        """Runs the ring steps of all local queries, and sends nothing back."""
        own = self.schedule.own

        def attend(keys: list[Tensor], ring_steps: list[Tensor]) -> None:
            for pieces in ring_steps:
                run(self._ring_step(keys, own, pieces))

        with self.pending:
            self._circulate(
                lambda: attend(self.own_keys, [own]),
                lambda round_, keys: attend(keys, round_.ring_steps),
            )

    def _circulate(
        self, first: Callable[[], None], visit: Callable[[Round[Tensor], list[Tensor]], None]
    ) -> None:
        """Runs `first`, and visits each round's keys. It holds those of two rounds at most."""
        rounds = self.schedule.rounds
        fetches = map(self._fetch, rounds)
        transfer = next(fetches, None)
        first()
        for round_ in rounds:
            assert transfer is not None
            keys = transfer.wait()
            if round_.order is not None:
                keys = [x.index_select(0, round_.order) for x in keys]
            transfer = next(fetches, None)
            visit(round_, keys)
            del keys

    def _fetch(self, round_: Round[Tensor]) -> AllToAll:
        packed = [x.index_select(0, round_.sent) for x in self.own_keys]
        return AllToAll(self.pending, self.group, packed, round_.sent_rows, round_.received_rows)

    def _ring_step(
        self, keys: list[Tensor], query_pieces: Tensor, key_pieces: Tensor
    ) -> tuple[Inputs, Options, RingStepRows]:
        k, v = _pair([x.movedim(0, self.axis) for x in keys])
        stride, total = self.schedule.stride, self.schedule.total
        rows = RingStepRows(query_pieces, key_pieces, stride, total, *self.progress)
        return self.inputs._replace(k=k, v=v), self.options, rows

    def _result(self, columns: int) -> Tensor:
        """Allocates out or dq, and `progress`: the accumulator and counts that ring steps share."""
        q, ids = self.inputs.q, self.inputs.segment_ids_q
        shape = *q.shape[:-1], columns
        accumulator = torch.empty(shape, dtype=self.wide, device=q.device)
        segments = None if ids is None else q.new_zeros(1 + ids.numel(), 4, dtype=torch.int32)
        self.progress = accumulator, q.new_zeros(q.shape[:-2], dtype=torch.int32), segments
        return torch.empty(shape, dtype=launch.output_dtype(q), device=q.device)

    def _zeros(self, like: Tensor) -> Tensor:
        return like.new_zeros(like.shape, dtype=self.wide)


def _pair(tensors: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """k and v, or their gradients. Values inside the keys have no tensor."""
    return tensors[0], tensors[1] if len(tensors) > 1 else None


def _add_arrivals(dkv: list[Tensor], round_: Round[Tensor], transfer: AllToAll) -> None:
    """Peer by peer: no row then comes twice in one addition, so the result is deterministic."""
    rows = round_.sent.split(round_.sent_rows)
    for total, arrived in zip(dkv, transfer.wait(), strict=True):
        for index, share in zip(rows, arrived.split(round_.sent_rows), strict=True):
            if len(index):
                total.index_add_(0, index, share)


def kernels(group: dist.ProcessGroup, schedule: Schedule) -> tuple[Any, Any]:
    """In place of `launch.forward` and `launch.backward`. max_logit is this rank's own."""

    def forward(with_max_logit: bool, inputs: Inputs, options: Options) -> Results:
        out, lse, max_logit = _Ring(group, schedule, inputs, options).forward()
        return out, lse, max_logit if with_max_logit else max_logit.new_empty(0)

    def backward(*arguments: Any) -> Any:
        *leading, inputs, options = arguments
        return _Ring(group, schedule, inputs, options).backward(*leading)

    return forward, backward


def attend_in_ring(
    group: dist.ProcessGroup,
    schedule: Schedule,
    inputs: Inputs,
    options: Options,
    with_stats: bool = False,
) -> Any:
    forward, backward = kernels(group, schedule)
    apply, passes = dispatch.FovealAttention.apply, (forward, dispatch.by_name(backward, 6))
    return dispatch.differentiable(apply, passes, with_stats, inputs, options)
