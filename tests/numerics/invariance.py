"""Puts one document among random others, and compares the bits of its results."""

import dataclasses
import math
import random

import torch

from foveal.torch import Spans, attention
from harness.case import Case, dense, index_arrays, packed, padded, segments

_FORMS = ("cu_seqlens", "slots", "seqlens", "ids", "batched ids")


@dataclasses.dataclass(frozen=True)
class Document:
    """`case` is one dense document. `pairs` is "bias", "booleans", "spans" or None."""

    case: Case
    pairs: str | None = None
    backend: str | None = None

    @property
    def length(self):
        return self.case.queries.shape[0]


def _sides(rng, form, lengths):
    """The two sides of documents with these (queries, keys), and the key of each in `documents`."""
    spare = {name: rng.randrange(70) for name in ("gap", "before", "after")}
    keys = list(range(len(lengths)))
    if form in ("cu_seqlens", "slots"):
        spare["gap"] *= form == "slots"
        return [packed(own, **spare) for own in zip(*lengths, strict=True)], keys
    if form == "seqlens":
        return [padded(max(own) + spare["gap"], own) for own in zip(*lengths, strict=True)], keys
    batch = 1 if form == "ids" else 2
    gaps = [rng.choice([0, 0, spare["gap"]]) for _ in lengths]

    def row(own, number):
        return [run for i in keys[number::batch] for run in ((0, gaps[i]), (i + 1, own[i]))]

    sides = [segments(*(row(own, n) for n in range(batch))) for own in zip(*lengths, strict=True)]
    return sides, [(i % batch, i + 1) for i in keys]


def _tensors(document, device):
    """By name. Scores spread so widely that running maxima keep moving."""
    case, length = document.case, document.length
    (heads, kv_heads), (dim, dim_v) = case.heads, case.dims
    generator = torch.Generator().manual_seed(length)
    shapes = {"q": (heads, dim), "k": (kv_heads, dim), "v": (kv_heads, dim_v)}
    shapes |= {"dout": (heads, dim_v)}
    named = {n: torch.randn(length, *shape, generator=generator) for n, shape in shapes.items()}
    named["q"] *= 4
    named["dout"] *= 2**-12  # As in training, where fp16's dS is subnormal.
    if document.pairs in ("bias", "booleans"):
        named["pairs"] = torch.randn(length, length, generator=generator)
    named = {name: x.to(device, case.dtype) for name, x in named.items()}
    for name in ("sink", "alibi"):
        if getattr(case, name):
            named[name] = getattr(case, name) * torch.rand(heads, generator=generator).to(device)
    return named


def _pair_options(kind, own, sides, rows, queries, keys):
    """The bias or mask of a call whose flat `rows` hold the document's `queries` and `keys`."""
    (*batch, q_rows), k_rows, device = sides[0].shape, sides[1].shape[-1], own["q"].device
    first_key = rows[1].start % k_rows
    if kind == "spans":  # A block of the first keys, and a reach that jumps from row to row.
        at = torch.arange(queries.start, queries.stop, device=device)
        ends = [at * 0 + 150, (at + 1).clamp(max=170), (at - at * 37 % 211).clamp(min=0), at + 1]
        spans = torch.tensor([0, k_rows], device=device).repeat(math.prod(batch) * q_rows, 2, 1)
        spans[rows[0]] = torch.stack(ends, -1).view(-1, 2, 2) + first_key
        return {"mask": Spans(spans.view(*batch, q_rows, 2, 2))}
    pairs = torch.ones(math.prod(batch) * q_rows, k_rows, dtype=own["q"].dtype, device=device)
    pairs[rows[0], first_key : first_key + keys.stop] = own["pairs"][queries, keys]
    pairs = pairs.view(*batch, 1, q_rows, k_rows)
    return {"bias": pairs} if kind == "bias" else {"mask": pairs > 1}


def _attend(document, own, sides, key, queries, keys, kv_heads):
    """The results of the document's `queries` on its `keys`, as `key` of `sides`."""
    case, device = document.case, own["q"].device
    group = case.heads[0] // case.heads[1]
    heads = slice(kv_heads.start * group, kv_heads.stop * group)
    rows = [slice(at, at + n) for at, n in (side.documents()[key] for side in sides)]

    def among_others(name):
        index, part = (1, (keys, kv_heads)) if name in "kv" else (0, (queries, heads))
        side, values = sides[index], own[name][part]
        x = torch.randn(math.prod(side.shape), *values.shape[1:], device=device).to(case.dtype)
        x[rows[index]] = values
        x[side.padding().flatten().to(device)] = math.nan
        return x.unflatten(0, side.shape)

    operands = [among_others(x).requires_grad_() for x in ("qk" if case.values_in_keys else "qkv")]
    q, k, v, *_ = *operands, None
    boundaries = Case("", sides[0], None if sides[0] == sides[1] else sides[1])
    options = case.options | index_arrays(boundaries, device) | {"backend": document.backend}
    options |= {name: own[name][heads] for name in ("sink", "alibi") if name in own}
    if document.pairs:
        options |= _pair_options(document.pairs, own, sides, rows, queries, keys)
    out, stats = attention(q, k, v, return_stats=True, **options)
    results = {"out": out, "lse": stats.lse}
    if queries == keys == slice(0, document.length):
        gradients = torch.autograd.grad(out, operands, among_others("dout"))
        results |= zip(("dq", "dk", "dv"), gradients, strict=False)
    return {
        name: x.detach().flatten(0, len(sides[0].shape) - 1)[rows[name in ("dk", "dv")]]
        for name, x in results.items()
    }


def changed_bits(document, device, seeds):
    """For each seed in which a result differs from that of the document alone, a description.

    Odd seeds of a causal document take only some queries, as a chunked prefill or decoding does."""
    case, length, own = document.case, document.length, _tensors(document, device)
    everything, group = slice(0, length), case.heads[0] // case.heads[1]
    alone = _attend(
        document, own, [dense(length)] * 2, 0, *[everything] * 2, slice(0, case.heads[1])
    )
    assert all(x.isfinite().any() and not x.isnan().any() for x in alone.values())
    changes = []
    for seed in seeds:
        rng = random.Random(seed)
        queries = everything
        if case.causal and seed % 2:
            end = rng.randint(1, length)
            queries = slice(end - rng.choice([1, rng.randint(1, end)]), end)
        lengths = [(n, n) for n in rng.choices([1, 5, 30, 64, 200], k=rng.randint(1, 4))]
        place = rng.randint(0, len(lengths))
        lengths.insert(place, (queries.stop - queries.start, queries.stop))
        form = rng.choice(_FORMS)
        sides, keys = _sides(rng, form, lengths)
        kv_heads = slice(*sorted(rng.sample(range(case.heads[1] + 1), 2)))
        found = _attend(
            document, own, sides, keys[place], queries, slice(0, queries.stop), kv_heads
        )
        for name, x in found.items():
            each = 1 if name in ("dk", "dv") else group
            expected = alone[name][queries, kv_heads.start * each : kv_heads.stop * each]
            if not torch.equal(*(y.contiguous().view(torch.uint8) for y in (x, expected))):
                changes.append(f"{name} with seed {seed}: {form}, {lengths}, queries {queries}")
    return changes


def assert_invariant(document, device, seeds):
    changes = changed_bits(document, device, seeds)
    assert not changes, f"{len(changes)} results changed, first {changes[:3]}: {document}"
