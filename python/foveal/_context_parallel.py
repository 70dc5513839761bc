"""Context parallelism for every front end: its arguments, and how a plan becomes ring steps.

A run (src/parallel/runs.h) is a range of local rows whose global rows are evenly spaced.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import gcd, prod
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from foveal import _core
from foveal._arguments import MASK_ARRAYS, Options, Reader, Spans, unknown_dtype
from foveal._core import Runs

Strategy: TypeAlias = Literal["p2p", "all_gather", "a2a", "a2a+p2p"]
Layout: TypeAlias = Literal["balanced", "contiguous", "zigzag", "document_zigzag", "striped"]

# The last axes that each side of Spans may have.
_SPAN_AXES: dict[str, list[tuple[int, ...]]] = {"query": [(1, 2), (2, 2)], "key": [(2,)]}
_read = Reader()


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def read_lengths(name: str, value: Any) -> tuple[list[list[int]], bool]:
    """One list per batch row, and whether they were given so."""

    def listed(values: Any) -> Sequence[Any]:
        values = _plain(values)
        if not isinstance(values, (list, tuple)):
            raise _read.wrong_type(name, value, "a list of integers, or one list per batch row")
        return values

    rows = listed(value)
    nested = len(rows) > 0 and isinstance(_plain(rows[0]), (list, tuple))
    entry = f"an entry of {name}"
    lists = [[_read.integer(entry, n) for n in listed(row)] for row in (rows if nested else [rows])]
    return lists, nested


class HostSpans(NamedTuple):
    """A `ContextParallel`'s own mask, as int32 bytes: it can be hashed, and cannot change under
    the plans made from it. A side that was not given is empty."""

    rows: tuple[int, ...]  # (tokens,), or (batch, tokens).
    query: bytes
    key: bytes


def read_spans(read: Reader, mask: object, as_int32: Callable[[Any], bytes]) -> HostSpans | None:
    if mask is None:
        return None
    if not isinstance(mask, Spans):
        raise read.wrong_type("mask", mask, "Spans or None. Pass booleans to attention")
    rows: tuple[int, ...] = ()
    sides = []
    for (side, forms), x in zip(_SPAN_AXES.items(), read.mask(mask)[1:], strict=True):
        if x is None:
            sides.append(b"")
            continue
        if str(x.dtype).removeprefix("torch.") not in ("int32", "int64"):
            raise unknown_dtype(f"mask.{side}", x.dtype)
        own, last = tuple(x.shape[: -len(forms[0])]), tuple(x.shape[-len(forms[0]) :])
        rows = rows or own
        if last not in forms or own != rows or len(rows) not in (1, 2):
            raise ValueError(
                f"mask.{side} has shape {list(x.shape)}; expected query as [tokens, 1 or 2, 2] and "
                "key as [tokens, 2], both with a batch axis in front or both without"
            )
        sides.append(as_int32(x.clip(0, 2**31 - 1)))
    return HostSpans(rows, *sides) if rows else None


def with_spans(batch: _core.Batch, spans: HostSpans | None) -> _core.Batch:
    if spans is None:
        return batch
    if spans.rows[-1] != batch.total:
        raise ValueError(
            f"mask has spans for {spans.rows[-1]} tokens; expected all {batch.total}, unsharded"
        )
    return batch.with_spans(prod(spans.rows[:-1]), spans.query, spans.key)


def check_one_mask(spans: HostSpans | None, given: Callable[[str], object]) -> None:
    """Keys that cp's spans hide never arrive, so no other mask may take their place."""
    if spans is not None and any(given(name) is not None for name in MASK_ARRAYS):
        raise ValueError(
            "mask is given beside a cp that has its own, which every call applies; expected cp "
            "alone. For another mask, pass cp.with_mask(spans), or cp.with_mask(None) and mask"
        )


def place(batch: _core.Batch, layout: object, ranks: int, multiple_of: object) -> _core.Placement:
    if not isinstance(layout, str):
        raise _read.wrong_type("layout", layout, "the name of one")
    return batch.place(layout, ranks, _read.integer("multiple_of", multiple_of))


def check_strategy(strategy: object, name: str, ranks: object) -> None:
    """`ranks` is the argument `name`, which says who takes part."""
    if strategy not in get_args(Strategy):
        raise ValueError(
            f'strategy is {strategy!r}; expected "p2p", "all_gather", "a2a" or "a2a+p2p"'
        )
    is_pair = isinstance(ranks, (tuple, list))
    if strategy == "a2a+p2p" and not (isinstance(ranks, (tuple, list)) and len(ranks) == 2):
        raise ValueError(f'{name} is {ranks!r}; "a2a+p2p" expects a pair: (for a2a, for p2p)')
    if strategy != "a2a+p2p" and is_pair:
        raise ValueError(f'{name} is {ranks!r}; "{strategy}" expects a single one')


def check_rows(rows: int, **shapes: Sequence[int]) -> None:
    for name, shape in shapes.items():
        if shape[-3] != rows:
            raise ValueError(
                f"{name} has {shape[-3]} tokens (shape {list(shape)}); with cp, expected this "
                f"rank's {rows}, as cp.shard gives them"
            )


def check_lists(shape: Sequence[int], k_shape: Sequence[int], query_block: int) -> None:
    """For the indices of a selection, beside k of this rank's rows."""
    *batch, rows, kv_heads, _ = k_shape
    lists = [*batch, -(-rows // max(query_block, 1))]
    if [*shape[:-2]] != lists or (shape[-2] != 1 and shape[-2] != kv_heads):
        raise ValueError(
            f"select.indices has shape {list(shape)}; with cp, expected {lists} and then [G, K]: "
            f"lists for this rank's {rows} rows, where G is 1 or k's {kv_heads} heads"
        )


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise ValueError(
            f"q has {heads} heads; a2a expects a multiple of its {ranks} ranks. "
            '"p2p" and "all_gather" take any number'
        )


def check_invariant(strategy: str, kv_heads: int, a2a_ranks: int, ranks: int) -> None:
    if a2a_ranks < ranks:
        raise ValueError(
            f'invariant is given with the strategy "{strategy}"; expected "a2a", since the others '
            "add up a row's terms rank by rank"
        )
    if kv_heads % ranks:
        raise ValueError(
            f"k has {kv_heads} heads; with invariant, a2a expects a multiple of its {ranks} ranks, "
            "since it would otherwise add up dk and dv rank by rank"
        )


def head_parts(
    heads: int, kv_heads: int, ranks: int, overlap: bool
) -> tuple[int, list[tuple[slice, slice]]]:
    """For Ulysses: how often each key head is repeated so that every rank gets whole ones, and a
    rank's (query heads, key heads) in parts. With `overlap` there are two, given two key heads."""
    check_heads(heads, ranks)
    copies = ranks // gcd(kv_heads, ranks)
    own = kv_heads * copies // ranks
    group = heads // ranks // own
    cuts = (0, own // 2, own) if overlap and own > 1 else (0, own)
    return copies, [(slice(a * group, b * group), slice(a, b)) for a, b in pairwise(cuts)]


def traffic(
    placement: _core.Placement, batch: _core.Batch, options: Options, *, known: bool = True
) -> _core.Traffic:
    return _core.Traffic(placement, batch, known, *mask_of(options))


def mask_of(options: Options) -> tuple[bool, int, int, int | None, int]:
    """The options that decide which keys travel."""
    left, right = options.window_left, options.window_right
    return options.causal, left, right, options.chunk, options.keep_first


def rounds(strategy: Strategy, traffic: _core.Traffic) -> list[list[int]]:
    """The ring distances that each all-to-all covers. Only this tells p2p from all_gather."""
    distances = traffic.distances()
    return [distances] if strategy == "all_gather" and distances else [[d] for d in distances]


def ring_steps(arrivals: list[Runs], stride: int) -> tuple[Runs | None, list[Runs]]:
    """From each peer's runs in a buffer: how to reorder it, if at all, and each ring step's keys.

    Keys of several peers make one ring step once they are in global order. Stripes stay apart,
    since together they would have no even stride.
    """
    if len(arrivals) == 1 or stride > 1:
        return None, arrivals
    order = Runs.joined(arrivals).in_global_order()
    return order, [order.end_to_end(0)]
