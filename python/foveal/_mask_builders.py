"""The builders of `foveal.torch.masks` and `foveal.jax.masks`, over a few array operations.

Shapes never depend on values, so every builder can be traced, and none syncs with the host.
"""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from foveal._arguments import Spans

Array = TypeVar("Array")
Integers: TypeAlias = Sequence[int] | Sequence[Sequence[int]]


def _check_count(name: str, value: object, least: int) -> None:
    is_fraction = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    if is_fraction or isinstance(value, (tuple, list, str, bool)) or value is None:
        raise TypeError(f"{name} is {value!r:.80}; expected a number of tokens")
    if isinstance(value, numbers.Integral) and int(value) < least:  # Or else it is symbolic.
        raise ValueError(f"{name} is {value}; expected at least {least}")


def _read_reach(name: str, value: int) -> int:
    """A window or a block. One of `sys.maxsize` would wrap around in int32."""
    _check_count(name, value, 1)
    return min(int(value), 2**31 - 1) if isinstance(value, numbers.Integral) else value


def _check_shape(name: str, x: Any, shape: tuple[int, ...], why: str) -> None:
    if tuple(x.shape) != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected {list(shape)}, {why}")


def _check_tree(lengths: list[int], parents: list[int], tokens: int) -> None:
    if min(lengths) < 0 or sum(lengths) > tokens:
        raise ValueError(
            f"lengths are {lengths!r:.80}, {sum(lengths)} in all; expected none below 0, and at "
            f"most tokens={tokens} in all"
        )
    used = max((n + 1 for n, length in enumerate(lengths) if length), default=0)
    path = [-1]  # From the root to the segment before this one.
    for segment, parent in enumerate(parents[:used]):
        while path and path[-1] != parent:
            path.pop()
        if not path:
            raise ValueError(
                f"segment {segment} has the parent {parent}; expected -1, the segment before it or "
                "an ancestor of that one, since a tree is stored depth first"
            )
        path.append(segment)


class Builders(ABC, Generic[Array]):
    """A framework gives the operations. They work on int32, along the last axis."""

    @abstractmethod
    def _integers(self, name: str, values: Any, like: Any = None) -> Any:
        """`values` as an int32 array, on the device of `like` if it is not an array yet."""

    @abstractmethod
    def _on_host(self, x: Any) -> bool:
        """Whether reading `x` needs no sync and no break in a trace."""

    @abstractmethod
    def _count(self, like: Any, size: int) -> Any:
        """0 to `size - 1`, repeated over the leading axes of `like`."""

    @abstractmethod
    def _take(self, x: Any, index: Any) -> Any: ...

    @abstractmethod
    def _scatter_max(self, x: Any, index: Any, values: Any) -> Any: ...

    @abstractmethod
    def _running_max(self, x: Any, reverse: bool = False) -> Any: ...

    @abstractmethod
    def _where(self, condition: Any, x: Any, y: Any) -> Any: ...

    @abstractmethod
    def _stack(self, x: Any, y: Any, axis: int) -> Any: ...

    def prefix_lm(
        self,
        prefix_lengths: Array | Integers,
        tokens: int,
        cu_seqlens: Array | Integers | None = None,
    ) -> Spans[Array]:
        """Each document's prefix sees itself whole, and the rest is causal. Use without `causal`.

        Args:
            prefix_lengths: `[B]` for a batch, or `[N]` beside `cu_seqlens`.
            tokens: The rows of the pack, or of each batch row.
            cu_seqlens: The `[N+1]` offsets of a pack. With a leading axis on both arrays, a batch
                of packs.
        """
        rows, start, prefix = self._documents("prefix_lengths", prefix_lengths, tokens, cu_seqlens)
        return Spans(query=self._range(start, (start + prefix).clip(min=rows + 1))[..., None, :])

    def bidirectional_blocks(
        self, block_ids: Array | Integers, window: int | None = None
    ) -> Spans[Array]:
        """Causal text, in which blocks such as images see themselves whole. Use without `causal`.

        Args:
            block_ids: `[B,S]` or `[T]`. A block is a run of one positive id, and 0 is text.
            window: Beside its block, a query sees only this many tokens, which end with itself.
        """
        ids = self._per_token(block_ids)
        if self._on_host(negative := ids < 0) and negative.any():
            raise ValueError(
                f"block_ids has {int(ids.min())}; expected 0 for text, and more for blocks. Add 1 "
                "to ids that give text -1, as transformers' block_sequence_ids do"
            )
        rows, first, end = self._runs(ids)
        first, end = self._where(ids != 0, first, rows), self._where(ids != 0, end, rows + 1)
        if window is None:
            return Spans(query=self._range(0 * rows, end)[..., None, :])
        window = _read_reach("window", window)
        return Spans(
            query=self._range((rows + 1 - window).clip(min=0 * rows, max=first), end)[..., None, :]
        )

    def block_causal(self, block_ids: Array | Integers) -> Spans[Array]:
        """Each block, such as a video's frame, sees itself and all before it. Use without `causal`.

        Args:
            block_ids: `[B,S]` or `[T]`. A block is a run of one id, which may be 0.
        """
        rows, _, end = self._runs(self._per_token(block_ids))
        return Spans(query=self._range(0 * rows, end)[..., None, :])

    def block_diffusion(
        self,
        lengths: Array | Integers,
        block: int,
        tokens: int,
        cu_seqlens: Array | Integers | None = None,
    ) -> Spans[Array]:
        """Each document is its noised tokens, and then their clean copy. Use without `causal`.

        A noised block sees itself and the clean blocks before it. A clean block sees itself and
        the clean blocks before it. Rows after the clean copy see nothing.

        Args:
            lengths: The tokens of one copy: `[B]` for a batch, or `[N]` beside `cu_seqlens`.
            block: The tokens of a block. A document's last block may be shorter.
            tokens, cu_seqlens: As for `prefix_lm`. They count both copies.
        """
        block = _read_reach("block", block)
        rows, start, length = self._documents("lengths", lengths, tokens, cu_seqlens, copies=2)
        clean = start + length
        copy = self._where(rows < clean, start, clean)
        first = (rows - copy) // block * block
        end = (first + block).clip(max=length)
        is_noised, is_real = rows < clean, (rows >= start) & (rows < clean + length)
        own = self._range(start + first, start + self._where(is_noised, end, first))
        earlier = self._range(clean, clean + self._where(is_noised, first, end))
        return Spans(query=self._stack(own, earlier, -2) * is_real[..., None, None])

    def tree(
        self,
        lengths: Array | Integers,
        parents: Array | Integers,
        tokens: int,
        window: int | None = None,
    ) -> tuple[Spans[Array], Array]:
        """Each token sees the path from its root to itself. `causal=True` changes nothing.

        The segments of a tree are stored one after another, depth first. Several trees make a
        pack that needs no `cu_seqlens`. Rows after the last segment see nothing.

        Args:
            lengths: The tokens of each segment, `[B,N]` or `[N]`. Pad it with zeros at the end.
            parents: The index of each segment's parent, or -1 for a root.
            tokens: The rows of the pack, or of each batch row.
            window: A query sees only this many tokens of its path, which end with itself.

        Returns:
            The spans, and each token's position on its path, `[B,S]` or `[T]`, for RoPE.
        """
        _check_count("tokens", tokens, 0)
        length = self._integers("lengths", lengths)
        parent = self._integers("parents", parents, length)
        if length.ndim not in (1, 2) or not length.shape[-1]:
            raise ValueError(
                f"lengths has shape {list(length.shape)}; expected [B,N] or [N], N > 0"
            )
        _check_shape("parents", parent, tuple(length.shape), "as lengths has")
        count = length.shape[-1]
        if self._on_host(length) and self._on_host(parent):
            trees = (x.reshape(-1, count).tolist() for x in (length, parent))
            for one in zip(*trees, strict=True):
                _check_tree(one[0], one[1], tokens)

        # Pointer jumping: `jumps[n]` is the ancestor 2^n steps up, or else the root.
        segments = self._count(length, count)
        is_root = (parent < 0) | (parent >= segments)
        jumps = [self._where(is_root, segments, parent)]
        stop = self._integers("lengths", length.cumsum(-1))
        start = stop - length
        depth = self._take(length, jumps[0]) * ~is_root  # The position of a segment's first token.
        subtree_end = stop * (length > 0)
        while 1 << (len(jumps) - 1) < count:
            depth = depth + self._take(depth, jumps[-1])
            subtree_end = self._scatter_max(subtree_end, jumps[-1], subtree_end)
            jumps.append(self._take(jumps[-1], jumps[-1]))

        rows, segment = self._owners(start, tokens)
        is_real = rows < stop[..., -1:]
        positions = (rows + self._take(depth - start, segment)) * is_real
        key = self._range(rows, self._where(is_real, self._take(subtree_end, segment), rows))
        if window is None:
            return Spans(key=key), positions
        window = _read_reach("window", window)
        oldest = (positions + 1 - window).clip(min=0)
        # Climbs to the highest segment that starts after that position. Its parent holds it.
        for jump in reversed(jumps):
            above = self._take(jump, segment)
            segment = self._where(self._take(depth, above) > oldest, above, segment)
        above = self._take(jumps[0], segment)
        segment = self._where(self._take(depth, segment) > oldest, above, segment)
        first = oldest + self._take(start - depth, segment)
        return Spans(query=self._range(first, rows + 1)[..., None, :], key=key), positions

    def _range(self, first: Any, end: Any) -> Any:
        return self._stack(first, end, -1)

    def _per_token(self, block_ids: Any) -> Any:
        ids = self._integers("block_ids", block_ids)
        if ids.ndim not in (1, 2):
            raise ValueError(f"block_ids has shape {list(ids.shape)}; expected [B,S] or [T]")
        return ids

    def _runs(self, ids: Any) -> tuple[Any, Any, Any]:
        """For each row: its index, and the first row and the end of its run of equal ids."""
        tokens = ids.shape[-1]
        rows = self._count(ids, tokens)
        opens = ids != self._take(ids, (rows - 1).clip(min=0))
        closes = ids != self._take(ids, (rows + 1).clip(max=tokens - 1))
        rows_after = self._running_max((tokens - 1 - rows) * closes, reverse=True)
        return rows, self._running_max(rows * opens), tokens - rows_after

    def _owners(self, starts: Any, tokens: int) -> tuple[Any, Any]:
        """For each row: its index, and which of the ascending `starts` is the last up to it."""
        rows = self._count(starts, tokens + 1)
        indices = self._count(starts, starts.shape[-1])
        marks = self._scatter_max(0 * rows, starts.clip(min=0, max=tokens), indices)
        return rows[..., :-1], self._running_max(marks)[..., :-1]

    def _documents(
        self, name: str, values: Any, tokens: int, cu_seqlens: Any, copies: int = 1
    ) -> tuple[Any, Any, Any]:
        """For each row: its index, its document's first row, and its document's one of `values`."""
        _check_count("tokens", tokens, 0)
        if cu_seqlens is None:
            lengths = self._integers(name, values)[..., None]
            starts, slots = 0 * lengths, 0 * lengths + tokens
        else:
            offsets = self._integers("cu_seqlens", cu_seqlens)
            if offsets.ndim == 0 or offsets.shape[-1] < 2:
                raise ValueError(
                    f"cu_seqlens has shape {list(offsets.shape)}; expected [N+1], N > 0"
                )
            lengths = self._integers(name, values, offsets)
            starts, slots = offsets[..., :-1], offsets[..., 1:] - offsets[..., :-1]
            _check_shape(name, lengths, tuple(starts.shape), "one for each document of cu_seqlens")
        if lengths.ndim > 2:
            raise ValueError(f"{name} has too many axes; expected one value for each document")
        wrong = (lengths < 0) | (copies * lengths > slots)
        if self._on_host(wrong) and wrong.any():
            length, slot = int(lengths[wrong][0]), int(slots[wrong][0])
            raise ValueError(
                f"{name} has {length} for a document of {slot} rows; expected 0 to {slot // copies}"
            )
        rows, document = self._owners(starts, tokens)
        return rows, self._take(starts, document), self._take(lengths, document)
