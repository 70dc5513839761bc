"""The masks of the suite `masks`, and the form in which peers and the checker take them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import and_, or_
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.torch import Spans, masks

from . import Workload

Mask: TypeAlias = "Spans[Tensor] | Tensor"  # Of one pack, or of every row of a batch.

_CHUNK_ROWS = 512


def _log_normal(generator: torch.Generator, count: int, median: int) -> list[int]:
    return (median * (0.6 * torch.randn(count, generator=generator)).exp()).int().tolist()


def _rollouts(workload: Workload, generator: torch.Generator) -> Mask:
    """Four prompts, each with eight replies."""
    lengths: list[int] = []
    parents: list[int] = []
    for prompt in (6100, 2350, 3900, 1200):
        parents += [-1, *[len(lengths)] * 8]
        lengths += [prompt, *_log_normal(generator, 8, 500)]
    return masks.tree(lengths, parents, workload.tokens)[0]


def _branching(
    generator: torch.Generator, root: int, median: int, forks: Sequence[int]
) -> tuple[list[int], list[int]]:
    """The lengths and parents of a tree whose segments at depth `n` have `forks[n]` children."""
    lengths, parents = [root], [-1]

    def grow(parent: int, depth: int) -> None:
        for _ in range(forks[depth] if depth < len(forks) else 0):
            lengths.extend(_log_normal(generator, 1, median))
            parents.append(parent)
            grow(len(lengths) - 1, depth + 1)

    grow(0, 0)
    return lengths, parents


def _agent(workload: Workload, generator: torch.Generator) -> Mask:
    """A system prompt, and five turns that each fork in two."""
    return masks.tree(*_branching(generator, 3000, 400, [2] * 5), workload.tokens)[0]


def _search(workload: Workload, generator: torch.Generator) -> Mask:
    """Short steps of a tree search, under a window that follows each path."""
    tree = _branching(generator, 1500, 90, [6, 4, 3, 2])
    return masks.tree(*tree, workload.tokens, window=1024)[0]


def _images(workload: Workload, generator: torch.Generator) -> Mask:
    """A window of 1,024 tokens, and an image of 280 after every 497 of text."""
    rows = torch.arange(workload.token_shape[-1])
    return masks.bidirectional_blocks(rows % 777 >= 497, window=1024)


def _video(workload: Workload, generator: torch.Generator) -> Mask:
    """Blocks of three frames, of 1,560 tokens each."""
    return masks.block_causal(torch.arange(workload.token_shape[-1]) // (3 * 1560))


def _diffusion(workload: Workload, generator: torch.Generator) -> Mask:
    """Noised tokens and their clean copy, in blocks of 32."""
    tokens = workload.token_shape[-1]
    return masks.block_diffusion(torch.tensor(tokens // 2), 32, tokens)


def _prefixes(workload: Workload, generator: torch.Generator) -> Mask:
    """Any share of each document is its prefix."""
    offsets = torch.tensor([0, *accumulate(workload.lengths)])
    shares = torch.rand(len(workload.lengths), generator=generator)
    return masks.prefix_lm((shares * offsets.diff()).int(), workload.tokens, offsets)


def _causal_booleans(workload: Workload, generator: torch.Generator) -> Mask:
    return torch.ones(1, *[workload.token_shape[-1]] * 2, dtype=torch.bool).tril_()


def _sparse_blocks(workload: Workload, generator: torch.Generator) -> Mask:
    """In each head, a block of 128 queries sees itself and a random quarter of the other blocks."""
    count = workload.token_shape[-1] // 128
    blocks = torch.rand(workload.heads, count, count, generator=generator) < 0.25
    blocks |= torch.eye(count, dtype=torch.bool)
    return blocks[:, :, None, :, None].expand(-1, -1, 128, -1, 128).flatten(3, 4).flatten(1, 2)


MASKS: dict[str, Callable[[Workload, torch.Generator], Mask]] = {
    "rollouts": _rollouts,
    "agent": _agent,
    "search": _search,
    "images": _images,
    "video": _video,
    "diffusion": _diffusion,
    "prefixes": _prefixes,
    "causal": _causal_booleans,
    "sparse": _sparse_blocks,
}


@dataclass(frozen=True)
class Rule:
    """Whether a query sees a key, from tables with these names. It takes any library's integers."""

    causal: bool
    names: tuple[str, ...]

    def __call__(self, tables: Sequence[Any], head: Any, query: Any, key: Any) -> Any:
        table = dict(zip(self.names, tables, strict=True))

        def inside(name: str, row: Any, other: Any) -> Any:
            before_end = other < table[f"{name} end"][row]
            first = table.get(f"{name} first")
            return before_end if first is None else before_end & (other >= first[row])

        terms = [key <= query] if self.causal else []
        if spans := [inside(x, query, key) for x in ("query 0", "query 1") if f"{x} end" in table]:
            terms.append(reduce(or_, spans))
        if "key end" in table:
            terms.append(inside("key", key, query))
        if "booleans" in table:
            terms.append(table["booleans"][query, key] != 0)
        if "booleans by head" in table:
            terms.append(table["booleans by head"][head, query, key] != 0)
        return reduce(and_, terms)


class Masked:
    """A workload's mask on a device: as Foveal takes it, and as a rule with the fewest lookups."""

    def __init__(self, workload: Workload, device: str) -> None:
        mask = MASKS[workload.mask](workload, torch.Generator().manual_seed(0))
        self._length, self._heads = workload.token_shape[-1], 1
        self.argument: Mask
        if isinstance(mask, Tensor):
            self.argument, self._heads = mask.to(device), len(mask)
            flags = self.argument.view(torch.uint8)
            tables = {"booleans by head": flags} if self._heads > 1 else {"booleans": flags[0]}
        else:
            batch = workload.token_shape[:-1]
            query, key = (x if x is None else x.expand(*batch, *x.shape).to(device) for x in mask)
            self.argument, tables = Spans(query, key), _bounds(workload, mask)
        self.rule = Rule(workload.causal, tuple(tables))
        self.tables = [x.to(device).contiguous() for x in tables.values()]

    def visible(self, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """`[heads or 1, queries, keys]`, for rows of one batch row."""
        seen: Tensor = self.rule(self.tables, heads[:, None, None], queries[None, :, None], keys)
        return seen

    def _chunks(self) -> Iterator[Tensor]:
        heads, rows = (
            torch.arange(n, device=self.tables[0].device) for n in (self._heads, self._length)
        )
        return (self.visible(heads, queries, rows) for queries in rows.split(_CHUNK_ROWS))

    def pairs(self) -> float:
        """The visible pairs of one batch row, as the mean over the heads."""
        return float(sum(chunk.count_nonzero() for chunk in self._chunks())) / self._heads

    def tiles(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Which tiles are partly visible, and which whole, as `[1, heads or 1, rows, columns]`."""
        counts = []
        for chunk in self._chunks():
            padded = pad(chunk, (0, -self._length % width, 0, -chunk.shape[1] % height))
            counts.append(padded.unflatten(2, (-1, width)).unflatten(1, (-1, height)).sum((2, 4)))
        count = torch.cat(counts, 1)[None]
        return (count > 0) & (count < height * width), count == height * width


def _bounds(workload: Workload, spans: "Spans[Tensor]") -> dict[str, Tensor]:
    """The spans cut to their documents, without the bounds that decide nothing."""
    tables = {}
    query = spans.query
    if workload.packed:
        lengths = torch.tensor(workload.lengths)
        end = lengths.cumsum(0).repeat_interleave(lengths)[:, None, None]
        first = end - lengths.repeat_interleave(lengths)[:, None, None]
        query = (torch.cat([first, end], -1) if query is None else query.clip(first, end)).int()
    for n, span in enumerate(() if query is None else query.unbind(1)):
        tables[f"query {n} end"] = span[:, 1]
        if span[:, 0].any():
            tables[f"query {n} first"] = span[:, 0]
    if spans.key is not None:
        first, tables["key end"] = spans.key.unbind(1)
        if (first > (torch.arange(len(first)) if workload.causal else 0)).any():
            tables["key first"] = first
    return tables


def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of tiles and their columns, as FlexAttention and FA4 take them."""
    flags = tiles.int().contiguous()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
