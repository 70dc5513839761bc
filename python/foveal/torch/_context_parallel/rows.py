"""The planner's runs, and a batch's documents and spans, as index tensors."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from foveal._context_parallel import HostSpans
from foveal._core import Runs

_HOST = torch.device("cpu")


def upload(x: Tensor, device: torch.device) -> Tensor:
    """From the host, without waiting for the GPU, as a large copy from pageable memory would."""
    if device.type != "cuda":
        return x.to(device)
    with torch.cuda.device(device):
        return x.pin_memory().to(device, non_blocking=True)


def _integers(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=_HOST)


def int32_bytes(x: Tensor) -> bytes:
    integers = bytearray(4 * x.numel())
    if integers:
        torch.frombuffer(integers, dtype=torch.int32).copy_(x.flatten())
    return bytes(integers)


def span_arrays(spans: HostSpans, queries: Tensor) -> dict[str, Tensor]:
    """As `attention` takes them, for the queries in these global rows. All are on the host."""
    arrays = {}
    if spans.query:
        whole = _table(bytearray(spans.query), 2, _HOST).view(*spans.rows, -1, 2)
        arrays["mask_query"] = whole.index_select(-3, queries.clamp(max=spans.rows[-1] - 1))
    if spans.key:
        arrays["mask_key"] = _table(bytearray(spans.key), 2, _HOST).view(*spans.rows, 2)
    return arrays


def _table(integers: bytearray, columns: int, device: torch.device) -> Tensor:
    return upload(torch.frombuffer(integers, dtype=torch.int32).view(-1, columns), device)


def _expanded(runs: Runs, column: int, stride: int, device: torch.device) -> Tensor:
    """Every row of the runs, as a prefix sum of their distances: only the runs are uploaded."""
    distances = torch.full((runs.rows,), stride, dtype=torch.int64, device=device)
    if runs:
        table = _table(runs.table(), 3, device)
        jumps, rows = table[:, column].long(), table[:, 2].long()
        jumps[1:] -= (jumps + (rows - 1) * stride)[:-1]
        distances.index_copy_(0, rows.cumsum(0) - rows, jumps)
    return distances.cumsum_(0)


def local_rows(lists: list[Runs], device: torch.device) -> Iterator[Tensor]:
    """An index for each list. They reach the device in one small copy."""
    index = _expanded(Runs.joined(lists), 0, 1, device)
    return iter(index.split_with_sizes([runs.rows for runs in lists]))


def global_rows(runs: Runs, stride: int, device: torch.device = _HOST) -> Tensor:
    return _expanded(runs, 1, stride, device)


def piece_tables(lists: list[Runs], device: torch.device) -> Iterator[Tensor]:
    joined = _table(bytearray().join(runs.pieces() for runs in lists), 2, device)
    return iter(joined.split_with_sizes([len(runs) + 1 for runs in lists]))


class Documents:
    """Of the unsharded batch. All tensors are on the host."""

    def __init__(self, lengths: list[list[int]], seqlens: list[list[int]], total: int) -> None:
        self._lengths, self._seqlens, self._total = lengths, seqlens, total

    def locate(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """`[batch, rows]` twice: each global row's document, counted from 1, and its position in
        that. Both are 0 on padding."""
        batch, total = len(self._lengths), self._total
        begins = [
            begin
            for row, slots in enumerate(self._lengths)
            for begin in itertools.islice(
                itertools.accumulate(slots, initial=row * total), len(slots)
            )
        ]
        # A last document, past all rows, is there to be found by the padding at the end.
        begin = _integers([*begins, 2**62])
        end = begin + _integers([*itertools.chain(*self._seqlens), 0])
        flat = rows + total * torch.arange(batch, device=_HOST)[:, None]
        document = torch.searchsorted(end, flat, right=True)
        position = flat - begin[document]
        real = (position >= 0) & (rows < total)
        return (document + 1) * real, position * real

    def arrays(self, packed: bool) -> dict[str, Tensor]:
        """As `attention` takes them, in the form that tells the kernels most."""
        if packed:
            offsets = list(itertools.accumulate(self._lengths[0], initial=0))
            return {"cu_seqlens": _integers(offsets), "seqlens": _integers(self._seqlens[0])}
        if all(len(row) <= 1 for row in self._seqlens):
            return {"seqlens": _integers([sum(row) for row in self._seqlens])}
        return {"segment_ids": self.locate(torch.arange(self._total, device=_HOST))[0].int()}
