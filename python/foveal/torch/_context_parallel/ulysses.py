"""Ulysses (`a2a`): all-to-alls turn shards of tokens into shards of heads, and back again."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveal._arguments import FP8_SCALES, Options
from foveal._context_parallel import head_parts
from foveal.torch._context_parallel.collectives import all_gather
from foveal.torch._operator.inputs import Attend, Inputs, Results

_PER_KEY_HEAD = ("k", "v", "select_indices")


class Ulysses:
    """Tensors travel as `[rank, tokens, (batch), heads, columns]`. The columns of a bias or of a
    boolean mask are its keys.

    `order` puts the rows that arrive in global order. With `overlap`, a rank's key heads go in two
    parts, and each part's all-to-alls overlap the other's attention.
    """

    def __init__(
        self, group: dist.ProcessGroup, order: Tensor, inputs: Inputs, overlap: bool
    ) -> None:
        self.group, self.order, self.inputs = group, order, inputs
        self.ranks, self.axis = group.size(), inputs.token_axis
        self.rows, self.heads, kv_heads = *inputs.q.shape[-3:-1], inputs.k.shape[-2]
        self.copies, parts = head_parts(self.heads, kv_heads, self.ranks, overlap)
        self.parts = [heads.stop - heads.start for heads, _ in parts]
        self.key_parts = [heads.stop - heads.start for _, heads in parts]

    def around(
        self, start: Callable[..., Any], attend: Attend, options: Options, with_stats: bool
    ) -> Results:
        """`start(*tensors)` starts an all-to-all. max_logit is -inf for other ranks' heads."""
        q = self.inputs.q
        # What travels by heads, with its token axis, and what every rank gets whole.
        by_heads = {
            name: (x if name == "q" else self._copied(x), self.axis)
            for name, x in self.inputs.operands.items()
        }
        whole: dict[str, Any] = {}
        for name, x in (("bias", self.inputs.bias), ("mask", self.inputs.mask)):
            if x is None:
                continue
            x = x[(None,) * (q.ndim - x.ndim)]
            if x.shape[-3:-1] == (self.heads, self.rows):
                by_heads[name] = x, -2
            else:
                whole[name] = self._gathered(start, x, -2) if x.shape[-2] == self.rows else x
        inputs = self.inputs
        if (indices := inputs.select_indices) is not None:
            if options.query_block > 1:  # In global order, other rows are neighbours.
                by_row = indices.repeat_interleave(options.query_block, self.axis)
                indices = by_row.narrow(self.axis, 0, self.rows)
                options = options._replace(query_block=1)
            if indices.shape[-2] > 1:
                by_heads["select_indices"] = self._copied(indices), self.axis
            else:
                inputs = inputs._replace(select_indices=self._gathered(start, indices, self.axis))
        if inputs.mask_query is not None:
            inputs = inputs._replace(mask_query=self._gathered(start, inputs.mask_query, self.axis))
        outbound = [
            self._by_rank(
                x.movedim(axis, 0), self.key_parts if name in _PER_KEY_HEAD else self.parts
            )
            for name, (x, axis) in by_heads.items()
        ]
        transfers = [start(*part) for part in zip(*outbound, strict=True)]

        returns, maxima = [], []
        own_first = self.group.rank() * self.heads // self.ranks
        bounds = itertools.pairwise(itertools.accumulate(self.parts, initial=own_first))
        for transfer, (first, end) in zip(transfers, bounds, strict=True):
            own = {n: x[..., first:end, :, :] if x.shape[-3] > 1 else x for n, x in whole.items()}
            for (name, (_, axis)), x in zip(by_heads.items(), transfer.wait(), strict=True):
                own[name] = self._in_order(x, axis)
            for name, x in (("sink", inputs.sink), ("alibi", inputs.alibi)):
                own[name] = x if x is None else x[first:end]
            out, lse, part_maximum = attend(
                self._with_own_scales(inputs._replace(**own), first, end),
                options._replace(head_offset=options.head_offset + first),
            )
            inbound = [self._by_owner(out, 0)]
            if with_stats:
                inbound.append(self._by_owner(lse[..., None], -math.inf))
            returns.append(start(*inbound))
            maxima.append(part_maximum)

        out, *rest = map(self._joined, zip(*(transfer.wait() for transfer in returns), strict=True))
        if not with_stats:
            return out, out.new_empty(0), out.new_empty(0)
        max_logit = maxima[0].new_full((self.heads,), -math.inf)
        max_logit[own_first : own_first + sum(self.parts)] = torch.cat(maxima)
        return out, rest[0].squeeze(-1), max_logit

    def _with_own_scales(self, own: Inputs, first: int, end: int) -> Inputs:
        """The FP8 scales for the query heads from `first` to `end`."""
        for name, x in zip(FP8_SCALES, own.operands.values(), strict=False):
            scale = getattr(own, name)
            if scale is not None and scale.ndim:
                by_query_head = scale.repeat_interleave(self.heads // scale.shape[-1], -1)
                step = (end - first) // x.shape[-2]
                own = own._replace(**{name: by_query_head[..., first:end:step]})
        return own

    def _copied(self, x: Tensor) -> Tensor:
        if self.copies == 1:
            return x
        return x.unsqueeze(-2).expand(*x.shape[:-1], self.copies, -1).flatten(-3, -2)

    def _by_rank(self, x: Tensor, parts: list[int]) -> Sequence[Tensor]:
        by_rank = torch.unflatten(x, -2, (self.ranks, sum(parts))).movedim(-3, 0)
        return by_rank.split_with_sizes(parts, -2)

    def _gathered(self, start: Callable[..., Any], x: Tensor, token_axis: int) -> Tensor:
        return self._in_order(all_gather(start, self.ranks, x.movedim(token_axis, 0)), token_axis)

    def _in_order(self, x: Tensor, token_axis: int) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.order).movedim(0, token_axis)

    def _by_owner(self, x: Tensor, padding: float) -> Tensor:
        x = x.movedim(self.axis, 0)
        rows = x.new_full((self.ranks * self.rows, *x.shape[1:]), padding)
        return rows.index_copy_(0, self.order, x).view(self.ranks, self.rows, *x.shape[1:])

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        by_token = [x.movedim(0, -3).movedim(0, self.axis) for x in parts]
        return torch.cat(by_token, -2).flatten(-3, -2).contiguous()
