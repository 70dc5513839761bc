"""Cases for `top_keys` and `selected_weights`, and their checks against float64."""

import dataclasses
import math

import torch

from foveal.torch import Selection, selected_weights, top_keys
from harness import case as attention_case
from harness.case import Side, dense, packed, padded, segments


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    queries: Side
    keys: Side | None = None
    heads: tuple[int, int] = (4, 1)
    dim: int = 16
    count: int = 9
    key_block: int = 1
    causal: bool = True
    dtype: torch.dtype = torch.bfloat16
    deterministic: bool = False

    but = dataclasses.replace

    def __str__(self):
        return self.name


PACK = packed([70, 1, 0, 21], gap=3, before=2, after=5)
CASES = [
    Case("batch", dense(2, 40)),
    Case("pack", PACK, heads=(19, 1), dim=24, deterministic=True),
    Case("blocks", PACK, heads=(6, 2), key_block=4, count=5),
    Case("padded", padded(30, [30, 0, 11]), causal=False, dim=13),
    Case("ids", segments([(2, 20), (0, 3), (1, 25)]), key_block=2, causal=False),
    Case("decoding", padded(3, [3, 2]), padded(300, [300, 270]), heads=(70, 1), dim=128, count=70),
    Case("long-keys", dense(1, 2), dense(1, 4200), count=130),
    Case("wide", dense(1, 5), dense(1, 140), heads=(16, 1), dim=256),
    Case("more-queries", packed([9, 4]), packed([5, 7]), count=20),
]


def make_arrays(case, device):
    """q, k, weights and the document arguments; then each query's first key, and which it sees.
    Padding holds NaN."""
    sides = case.queries, case.keys or case.queries
    generator = torch.Generator().manual_seed(0)
    shapes = [(*side.shape, heads, case.dim) for side, heads in zip(sides, case.heads, strict=True)]
    q, k, weights = (torch.randn(x, generator=generator) for x in (*shapes, shapes[0][:-1]))
    # Dot products are then exact in fp32, so rounding puts none on the other side of relu's kink.
    q, k = ((x * 32).round() / 32 for x in (q, k))
    rows = [side.shape[-1] for side in sides]
    first = torch.zeros(math.prod(sides[0].shape), dtype=torch.int64)
    seen = torch.zeros(len(first), rows[1], dtype=torch.bool)
    real = [torch.zeros(math.prod(side.shape), dtype=torch.bool) for side in sides]
    for name, (start, length) in sides[0].documents().items():
        key_start, keys = sides[1].documents()[name]
        real[0][start : start + length] = real[1][key_start : key_start + keys] = True
        first[start : start + length] = origin = key_start % rows[1]
        own = torch.ones(length, keys, dtype=torch.bool)
        seen[start : start + length, origin : origin + keys] = (
            own.tril(keys - length) if case.causal else own
        )
    for x, side in ((q, 0), (k, 1), (weights, 0)):
        x[~real[side].view(sides[side].shape)] = math.nan
    arrays = q.to(device, case.dtype), k.to(device, case.dtype), weights.to(device)
    documents = attention_case.index_arrays(
        attention_case.Case("", case.queries, case.keys), device
    )
    layout = (x.view(*sides[0].shape, *x.shape[1:]).to(device) for x in (first, seen))
    return *arrays, documents, *layout


def _dots(q, k):
    """`[..., Sq, H, Sk]`"""
    return torch.einsum(
        "...ihd,...jhd->...ihj", q, k.repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    )


def _by_list(x, lists):
    return x.unflatten(-2, (lists, -1)).sum(-2)


def _at_rows(x, seen, rows, fill):
    """From `[..., Sq, G, Sk]`, with `fill` for rows that the query does not see."""
    safe = rows.clamp(0, x.shape[-1] - 1)
    visible = seen[..., None, :].expand_as(x).gather(-1, safe) & (rows == safe)
    return x.gather(-1, safe).where(visible, fill)


def assert_near(name, actual, exact, precision):
    assert actual.shape == exact.shape, name
    largest = exact.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=precision * largest, msg=name)


def differentiate(q, k, weights, dscores, count, function=top_keys, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, weights)]
    select, scores = function(*leaves, count, **options)
    assert select.key_block == options["key_block"]
    return select.indices, scores.detach(), *torch.autograd.grad(scores, leaves, dscores)


def check_top_keys(case, device, run=differentiate):
    q, k, weights, documents, first, seen = make_arrays(case, device)
    wide = [x.double().nan_to_num().requires_grad_() for x in (q, k, weights)]
    by_key = _by_list(_dots(*wide[:2]).relu() * wide[2][..., None], case.heads[1])
    blocks = torch.arange(1, seen.shape[-1] + case.count, device=device)
    last_rows = first[..., None, None] + blocks * case.key_block - 1
    exact = _at_rows(by_key, seen, last_rows.expand(*by_key.shape[:-1], -1), -math.inf)
    best = exact.detach().topk(case.count).values
    dscores = torch.randn(best.shape, generator=torch.Generator().manual_seed(1)).to(device)
    dscores = dscores.where(best.isfinite(), math.nan)

    options = {x: getattr(case, x) for x in ("key_block", "causal", "deterministic")}
    indices, scores, *gradients = run(q, k, weights, dscores, case.count, **options, **documents)
    assert indices.dtype == torch.int32
    assert torch.equal(indices >= 0, best.isfinite())
    assert ((indices.diff() > 0) | (indices[..., 1:] == -1)).all()
    chosen = exact.gather(-1, indices.long().clamp(min=0)).where(indices >= 0, -math.inf)
    sums = 1e-13 if case.dtype == torch.float64 else 1e-5
    assert_near("the choice", chosen.detach().sort(descending=True).values, best, sums)
    assert_near("scores", scores, chosen.detach(), sums)
    # dq and dk are rounded twice: each product's gradient, and then the result.
    rounding = max(torch.finfo(case.dtype).eps, sums)
    expected = torch.autograd.grad(chosen, wide, dscores.double().nan_to_num())
    for row in zip(
        ("dq", "dk", "dweights"), gradients, expected, (rounding, rounding, 1e-5), strict=True
    ):
        assert_near(*row)


def check_selected_weights(case, device, run=selected_weights, lists=1, query_block=1):
    q, k, _, documents, first, seen = make_arrays(case, device)
    logits = _dots(*(x.double().nan_to_num() for x in (q, k))) * case.dim**-0.5
    lse = logits.where(seen[..., None, :], -math.inf).logsumexp(-1)
    by_key = _by_list((logits - lse[..., None]).exp(), lists)
    rows = case.queries.shape[-1]
    shape = *case.queries.shape[:-1], -(-rows // query_block), lists, case.count
    most = seen.shape[-1] // case.key_block + 3
    indices = torch.randint(-2, most, shape, generator=torch.Generator().manual_seed(2)).to(device)
    own = indices.repeat_interleave(query_block, -3)[..., :rows, :, :]
    starts = (first[..., None, None] + own * case.key_block).where(own >= 0, -1000)
    exact = sum(_at_rows(by_key, seen, starts + n, 0) for n in range(case.key_block))
    indices[indices == -2] = 2**31 - 1
    select = Selection(indices, case.key_block, query_block)
    lse = lse.to(torch.promote_types(case.dtype, torch.float32))
    sums = run(q, k, lse, select, causal=case.causal, **documents)
    assert exact.any()
    assert not sums.requires_grad
    assert_near("sums", sums, exact, 1e-13 if case.dtype == torch.float64 else 1e-5)


# Cases, and the keywords of check_selected_weights.
TARGETS = [
    (CASES[1], {}),
    (CASES[2], {"lists": 2, "query_block": 4}),
    (CASES[3].but(heads=(6, 3)), {}),
    (CASES[5].but(name="wide", dim=200), {}),
    (CASES[5].but(name="blocks-of-128", heads=(4, 2), key_block=128, count=3), {"lists": 2}),
]


def check_ties(device):
    """Scores of two values, over several rounds of the GPU's scan."""
    k = (torch.arange(4500, device=device) % 1000 == 999).view(-1, 1, 1).expand(-1, 1, 8)
    ones = torch.ones(1, 1, 8, device=device, dtype=torch.bfloat16)
    for count, ties in ((7, 3), (4300, 4296)):
        select, _ = top_keys(ones, k.bfloat16(), ones[..., 0], count)
        zeros = [n for n in range(4500) if n % 1000 != 999][:ties]
        assert select.indices.flatten().tolist() == sorted([*zeros, 999, 1999, 2999, 3999])


def check_nan(device):
    """A key that holds NaN is chosen, so that the loss shows it."""
    q, k, weights, *_ = make_arrays(Case("nan", dense(1, 2), dense(1, 30)), device)
    k[0, 17, 0, 3] = -math.nan
    select, scores = top_keys(q, k, weights, 1)
    assert (select.indices == 17).all()
    assert scores.isnan().all()
