"""Describes a case's `mask` argument, makes it, and says which pairs it shows."""

import dataclasses
import math
import random
import zlib

import torch

from foveal.torch import Spans
from harness.masks import score_shape, with_four_axes

LAYOUTS = ("contiguous", "transposed", "sliced", "every_other", "expanded")


@dataclasses.dataclass(frozen=True)
class Mask:
    pattern: str  # Of SPANS or of BOOLEANS.
    axes: str | None = None  # None for spans. Booleans have these axes, written as a Bias's.
    _: dataclasses.KW_ONLY
    size: int = 40  # About how many rows a block, an image or a branch has.
    layout: str = "contiguous"


class _Rows:
    """One side's [batch, rows], and where the other side of each row's document lies."""

    def __init__(self, own, other, draw):
        shape, self.limit, self.draw = (1, *own.shape)[-2:], other.shape[-1], draw
        self.row = torch.arange(shape[1]).expand(shape)
        begin, end = torch.zeros(math.prod(shape), dtype=int), torch.zeros(shape, dtype=int)
        partners = other.documents()
        for name, (start, length) in own.documents().items():
            first, count = partners.get(name, (0, 0))
            begin[start : start + length] = first % max(self.limit, 1)
            end.view(-1)[start : start + length] = count
        self.begin = begin.view(shape)
        self.end = self.begin + end

    def uniform(self, *shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(self.draw.getrandbits(32)))

    def within(self, shares):
        """[batch, rows, n, 2] ranges, from shares of each row's document."""
        begin, end = self.begin[..., None, None], self.end[..., None, None]
        return begin + (shares * (end - begin + 1)).floor().long()

    def runs(self, size):
        """For each row: the index, the first row and the end of its run of about `size` rows."""
        rows, cuts = self.row.shape[1], [0]
        while cuts[-1] < rows:
            cuts.append(cuts[-1] + self.draw.randint(1 + size // 4, 2 * size))
        cuts = torch.tensor(cuts)
        index = torch.searchsorted(cuts, self.row.contiguous(), right=True) - 1
        return index, cuts[index], cuts[index + 1]


def _scattered(rows, count, _):
    """Unordered and overlapping. A sixth are reversed, and some ends lie anywhere at all."""
    shape = *rows.row.shape, count, 2
    spans = rows.within(rows.uniform(*shape) * 1.2 - 0.1)
    spans = torch.where(rows.uniform(*shape[:-1], 1) < 1 / 3, spans, spans.sort().values)
    far = [-(2**63), -(2**32), -(2**31), -1, 0, rows.limit, 2**31 - 1, 2**31, 2**32 + 5, 2**63 - 1]
    picks = torch.tensor(far)[(rows.uniform(*shape) * len(far)).long()]
    return torch.where(rows.uniform(*shape) < 0.08, picks, spans)


def _banded(rows, count, size):
    """Runs of rows share their ranges, so whole tiles are hidden or shown. Some runs have none."""
    run, *_ = rows.runs(size)
    batch, runs = len(run), 1 + run.shape[1]
    shares = (rows.uniform(batch, runs, 2 * count).sort().values * 1.2 - 0.1).unflatten(-1, (-1, 2))
    shares = shares.flip(2) * (rows.uniform(batch, runs, count, 1) > 0.15)
    return rows.within(shares[torch.arange(batch)[:, None], run])


def _ranges(*pairs):
    return torch.stack([torch.stack(torch.broadcast_tensors(*pair), -1) for pair in pairs], -2)


def _subtrees(keys, size):
    """A forest, depth first: a key is seen from its own row to the end of its subtree."""
    run, _, end = keys.runs(size)
    ends, path = end.unique().tolist(), []
    for node in range(len(ends)):
        del path[keys.draw.randint(min(len(path), int(keys.draw.random() < 0.9)), len(path)) :]
        path.append(node)
        for ancestor in path:
            ends[ancestor] = ends[node]
    return _ranges((keys.row, torch.tensor(ends, dtype=int)[run]))[..., 0, :]


def _images(queries, size):
    """Causal, but every other run sees itself whole."""
    run, _, end = queries.runs(size)
    return _ranges((torch.tensor(0), torch.where(run % 2 == 1, end, queries.row + 1)))


def _hub(queries, size):
    """All queries see the first keys, and a window."""
    return _ranges(
        (torch.tensor(0), queries.row.clamp(max=size)), (queries.row - size, queries.row)
    )


def _diffusion(queries, size):
    """A noisy half sees its own block and the clean half's earlier ones, which is block-causal."""
    half = (queries.row.shape[1] + 1) // 2
    noisy, first = queries.row < half, queries.row % half // size * size
    clean = torch.tensor(half), half + first + size * ~noisy
    return _ranges((first, (first + size).clamp(max=half) * noisy), clean)


def _constant(rows, begin, end):
    return _ranges((torch.full_like(rows.row, begin), torch.tensor(end)))


# Each takes the queries, the keys and a size, and gives the spans of both.
SPANS = {
    "query": lambda q, k, size: (_scattered(q, 1, size), None),
    "two": lambda q, k, size: (_scattered(q, 2, size), None),
    "key": lambda q, k, size: (None, _scattered(k, 1, size)[..., 0, :]),
    "both": lambda q, k, size: (_scattered(q, 2, size), _scattered(k, 1, size)[..., 0, :]),
    "query-bands": lambda q, k, size: (_banded(q, 1, size), None),
    "two-bands": lambda q, k, size: (_banded(q, 2, size), None),
    "key-bands": lambda q, k, size: (None, _banded(k, 1, size)[..., 0, :]),
    "both-bands": lambda q, k, size: (_banded(q, 2, size), _banded(k, 1, size)[..., 0, :]),
    "tree": lambda q, k, size: (None, _subtrees(k, size)),
    "tree-window": lambda q, k, size: (_ranges((q.row - 3 * size, q.end)), _subtrees(k, size)),
    "hub": lambda q, k, size: (_hub(q, size), None),
    "images": lambda q, k, size: (_images(q, size), None),
    "diffusion": lambda q, k, size: (_diffusion(q, size), None),
    "all-spanned": lambda q, k, _: (_constant(q, -5, 2**63 - 1), _constant(k, 0, 2**40)[..., 0, :]),
    "none-spanned": lambda q, k, _: (_constant(q, 7, 7), None),
}


def _blocks(uniform, shape, size):
    """Each head has its own. Some rows of blocks are hidden whole."""
    coarse = *shape[:2], *(-(-n // size) for n in shape[2:])
    shown = (uniform(coarse) < 0.5) & (uniform((*coarse[:3], 1)) < 0.9)
    for axis in (2, 3):
        shown = shown.index_select(axis, torch.arange(shape[axis], device=shown.device) // size)
    return shown


# Each takes a source of uniform numbers, a shape of four axes and a size.
BOOLEANS = {
    "random": lambda uniform, shape, _: uniform(shape) < 0.6,
    "blocks": _blocks,
    # About one element of a block differs from the others.
    "specks": lambda uniform, shape, size: uniform(shape) < size**-2,
    "holes": lambda uniform, shape, size: uniform(shape) >= size**-2,
    "triangle": lambda uniform, shape, _: (uniform(shape) >= 0).tril(shape[3] - shape[2]),
    "all": lambda uniform, shape, _: uniform(shape) >= 0,
    "none": lambda uniform, shape, _: uniform(shape) < 0,
}


def shown(mask, batch, head, query, key):
    """Whether the mask shows the pairs with these indices, which broadcast together."""
    if not isinstance(mask, Spans):
        whole = with_four_axes(mask)
        index = zip((batch, head, query, key), whole.shape, strict=True)
        return whole[tuple(x % length for x, length in index)]
    result = True
    if mask.query is not None:
        begin, end = with_four_axes(mask.query)[batch, query].unbind(-1)
        result = ((begin <= key[..., None]) & (key[..., None] < end)).any(-1)
    if mask.key is not None:
        begin, end = with_four_axes(mask.key)[0, batch, key].unbind(-1)
        result = result & (begin <= query) & (query < end)
    return result


def make_mask(case, device):
    """Seeded by the case's name. A pattern of spans may be given as booleans too."""
    spec, seed, whole = case.mask, zlib.crc32(case.name.encode()), score_shape(case)
    if spec.pattern in SPANS:
        draw, sides = random.Random(seed), (case.queries, case.key_side)
        spans = SPANS[spec.pattern](_Rows(*sides, draw), _Rows(*sides[::-1], draw), spec.size)
        mask = Spans(*(x if x is None else _stored(case, x, device) for x in spans))
        if spec.axes is None:
            return mask

    shape = [1 if x == "1" else n for x, n in zip(spec.axes.rjust(4, "1"), whole, strict=True)]
    if spec.pattern in SPANS:
        axes = (torch.arange(n, device=device) for n in shape)
        booleans = shown(mask, *torch.meshgrid(*axes, indexing="ij")).contiguous()
    else:
        source = device if math.prod(shape) > 2**20 else "cpu"
        generator = torch.Generator(source).manual_seed(seed)
        booleans = BOOLEANS[spec.pattern](
            lambda shape: torch.rand(shape, generator=generator, device=source), shape, spec.size
        )
    booleans, most = arranged(spec.layout, booleans.to(device)), 2 + len(case.queries.shape)
    if spec.layout == "expanded":
        return booleans.expand(whole)[(0,) * (4 - most)]
    return booleans[(0,) * (4 - min(len(spec.axes), most))]


def _stored(case, spans, device):
    limits = torch.iinfo(case.index_dtype)
    spans = spans.clamp(limits.min, limits.max).to(device, case.index_dtype)
    if case.mask.layout == "expanded":
        spans = spans[:1].expand_as(spans)
    return arranged(case.mask.layout, spans)[(0,) * (2 - len(case.queries.shape))]


def arranged(layout, x):
    """Storage that a view leaves out holds ones. A sliced one is misaligned."""
    if layout == "transposed":
        backwards = list(range(x.ndim))[::-1]
        return x.permute(backwards).contiguous().permute(backwards)
    if layout == "sliced":
        return x.new_ones([n + 1 for n in x.shape])[(slice(1, None),) * x.ndim].copy_(x)
    if layout == "every_other":
        return x.new_ones([*x.shape, 2])[..., 1].copy_(x)
    return x
