"""Attention straight from its definition, one score matrix per document and head.

It runs on the inputs' device and never reads a value back, so it stays quick where several
processes share a GPU.
"""

import collections
import dataclasses
import itertools
import math

import torch

from harness import dropout
from harness.case import statistics_dtype
from harness.masks import positions, score_shape, visible, with_four_axes
from harness.selection import selected
from harness.user_mask import shown

_SCORES_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}


@dataclasses.dataclass
class Reference:
    exact: dict  # Each result in float64.
    baseline: dict  # Each result of plain unfused attention in the case's dtype.
    spread: dict  # The root-sum-square of the products summed into each element.
    live: dict  # Elements with a visible pair, as masks that broadcast. The others must be zero.
    largest_score: torch.Tensor  # S of the accuracy rule.


def _product(a, b):
    """A matrix product as hardware does it: summed in at least float32, and rounded once."""
    wide = statistics_dtype(a.dtype)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def _attend(dtype, scale, seen, raw, q, k, v, dout, sink, dlse, softcap, bias, penalty, keep):
    """Unfused attention and its gradients in `dtype`, on [document, head, row, column] tensors."""
    leaves = {"dq": q, "dk": k, "dv": v} | ({} if sink is None else {"dsink": sink})
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in leaves.items()}
    if bias is not None:
        wide = torch.promote_types(bias.dtype, dtype)
        leaves["dbias"] = bias.to(wide).masked_fill(~seen, 0).requires_grad_()
    q, k, v, *_ = leaves.values()
    # A query that sees nothing is shown every key, to avoid NaN, and its results are replaced.
    blind = ~seen.any(-1, keepdim=True)
    mask = q.new_zeros(seen.shape).masked_fill_(~(seen | blind), -math.inf)

    dots = scores = _product(q, k.mT) * scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = (scores + leaves["dbias"]).to(dtype)
    if penalty is not None:
        scores = scores - penalty.to(dtype)
    logits = scores = scores + mask
    if sink is not None:
        logits = torch.cat([scores, leaves["dsink"][:, None, None].expand(*q.shape[:-1], 1)], -1)
    weights = logits.softmax(-1)
    of_keys = weights if sink is None else weights[..., :-1]
    if keep is not None:
        of_keys = (of_keys * keep.to(statistics_dtype(dtype))).to(dtype)
    out = _product(of_keys, v).masked_fill(blind, 0)
    lse = logits.to(statistics_dtype(dtype)).logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    max_logit = (
        (dots + mask if raw else scores).amax(-1).masked_fill(blind[..., 0], -math.inf).amax((0, 2))
    )

    roots = [(out, dout.to(dtype))] + ([] if dlse is None else [(lse, dlse.to(lse.dtype))])
    outputs, seeds = zip(*roots, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds)
    results = {"out": out, "lse": lse, "max_logit": max_logit}
    results |= zip(leaves, gradients, strict=True)
    return {name: x.detach() for name, x in results.items()}, weights.detach().masked_fill_(
        blind, 0
    )


def _squared_products(scale, weights, out, q, k, v, dout, sink, dlse, softcap, bias, keep, **_):
    """Per result element, the sum of the squares of the products that are summed into it.

    The gradient of a score is `p * (keep * sum(dout * v) - sum(dout * out) + dlse)`.
    """
    q2, k2, v2, dout2 = (x.double().square() for x in (q, k, v, dout))
    p2 = weights[..., : k.shape[-2]].square()
    row_terms = (dout2 * out.square()).sum(-1, keepdim=True)
    if dlse is not None:
        row_terms = row_terms + dlse.double().square()[..., None]
    kept2 = p2 if keep is None else p2 * keep.square()
    dscore2 = dlogit2 = kept2 * (dout2 @ v2.mT) + p2 * row_terms
    if softcap is not None:
        share = (q.double() @ k.double().mT * (scale / softcap)).tanh()
        dscore2 = dlogit2 * (1 - share.square()).square()
    sums = {
        "out": kept2 @ v2,
        "dq": dscore2 @ k2 * scale**2,
        "dk": dscore2.mT @ q2 * scale**2,
        "dv": kept2.mT @ dout2,
    }
    if sink is not None:
        sums["dsink"] = (weights[..., -1:].square() * row_terms).sum((0, 2, 3))
    if bias is not None:
        sums["dbias"] = dlogit2
    return sums


def _blocks(case, device):
    """Yields (mask, query rows, key rows, query heads) for documents of one size at a time."""
    keys = case.key_side.documents()
    by_size = collections.defaultdict(list)
    for name, (q_start, q_length) in case.queries.documents().items():
        k_start, k_length = keys.get(name, (0, 0))
        if q_length and k_length:
            by_size[q_length, k_length].append((q_start, k_start))
    if not by_size:
        return

    all_starts = torch.tensor(list(itertools.chain(*by_size.values())), device=device)
    grouped_starts = all_starts.split([len(starts) for starts in by_size.values()])
    for (q_length, k_length), starts in zip(by_size, grouped_starts, strict=True):
        seen = visible(case, q_length, k_length, device)
        elements = max(seen.numel(), k_length * case.dims[0] // 2)
        matrices = max(1, _SCORES_AT_ONCE[device.type] // elements)
        for some in starts.split(max(1, matrices // case.heads[0])):
            q_rows = some[:, :1] + torch.arange(q_length, device=device)
            k_rows = some[:, 1:] + torch.arange(k_length, device=device)
            for heads in torch.arange(case.heads[0], device=device).split(matrices):
                yield seen, q_rows, k_rows, heads


def _bias_index(case, q_rows, k_rows, heads):
    """Where a block's [document, head, query, key] lie among the batch's scores."""
    _, _, q_count, k_count = score_shape(case)
    queries = q_rows[:, None, :, None]
    batch = queries[:, :, :1] // q_count
    return batch, heads[None, :, None, None], queries % q_count, k_rows[:, None, None] % k_count


def _add_to_bias(total, index, block):
    """Sums over broadcast axes first, since a GPU adds to one element slowly."""
    index = list(index)
    for axis in range(4):
        if total.shape[axis] == 1:
            index[axis] = index[axis].new_zeros(())
            if axis:  # Documents of one batch row may lie in different rows of the bias.
                block = block.sum(axis, keepdim=True)
    *index, block = torch.broadcast_tensors(*index, block)
    total.index_put_(index, block, accumulate=True)


class _Totals:
    """Whole float64 results, built from blocks."""

    def __init__(self, case, inputs):
        self.case, self.bias, device = case, inputs.bias, inputs.q.device
        (heads, kv_heads), (dim, dim_v) = case.heads, case.dims
        q_rows, k_rows = math.prod(case.queries.shape), math.prod(case.key_side.shape)
        shapes = {
            "out": (q_rows, heads, dim_v),
            "lse": (q_rows, heads),
            "max_logit": (heads,),
            "dq": (q_rows, heads, dim),
            "dk": (k_rows, kv_heads, dim),
            "dv": (k_rows, kv_heads, dim_v),
        } | ({} if case.sink is None else {"dsink": (heads,)})
        if case.with_dbias:
            shapes["dbias"] = with_four_axes(inputs.bias).shape
        self.values = {
            name: torch.zeros(shape, dtype=torch.float64, device=device)
            for name, shape in shapes.items()
        }
        self.values["lse"].fill_(-math.inf)
        self.values["max_logit"].fill_(-math.inf)

    def add(self, block, at_queries, at_keys, heads, at_bias):
        for name, total in self.values.items():
            if (value := block.get(name)) is None:
                continue
            if name == "dbias":
                _add_to_bias(total, at_bias, value.double())
            elif name == "max_logit":
                total[heads] = torch.maximum(total[heads], value.double())
            elif name == "dsink":
                total[heads] += value
            elif name in ("dk", "dv"):
                rows = at_keys[0] * total.shape[1] + at_keys[1]
                shares = value.double().expand(*rows.shape, -1).flatten(0, -2)
                total.flatten(0, 1).index_add_(0, rows.flatten(), shares)
            else:
                total[at_queries] = value.double()

    def finish(self):
        results = dict(self.values)
        for name in ("out", "lse", "dq"):
            results[name] = results[name].unflatten(0, self.case.queries.shape)
        for name in ("dk", "dv"):
            results[name] = results[name].unflatten(0, self.case.key_side.shape)
        if self.case.values_in_keys:
            results["dk"][..., : self.case.dims[1]] += results.pop("dv")
        if "dbias" in results:
            results["dbias"] = results["dbias"].view(self.bias.shape)
        return results


def solve(case, inputs):
    device = inputs.q.device
    scale = case.dims[0] ** -0.5 if case.scale is None else case.scale
    group = case.heads[0] // case.heads[1]
    v = inputs.k[..., : case.dims[1]] if case.values_in_keys else inputs.v
    q, k, v, dout = (x.flatten(0, -3) for x in (inputs.q, inputs.k, v, inputs.dout))
    exact, baseline, squares = (_Totals(case, inputs) for _ in range(3))
    pairs_seen = _Totals(case.but(dims=(1, 1)), inputs)
    largest = torch.zeros((), dtype=torch.float64, device=device)
    if case.dropout:
        query_words, key_words = dropout.words(case, device)

    for seen, q_rows, k_rows, heads in _blocks(case, device):
        at_queries = q_rows[:, None], heads[:, None]
        at_keys = k_rows[:, None], heads[:, None] // group
        block = {
            "q": q[at_queries],
            "k": k[at_keys],
            "v": v[at_keys],
            "dout": dout[at_queries],
            "sink": None if inputs.sink is None else inputs.sink[heads],
            "dlse": None if inputs.dlse is None else inputs.dlse.flatten(0, -2)[at_queries],
            "softcap": case.softcap,
            "bias": None,
            "penalty": None,
            "keep": None,
        }
        at_bias = None
        if inputs.mask is not None:
            seen = seen & shown(inputs.mask, *_bias_index(case, q_rows, k_rows, heads))
        if inputs.select is not None:
            seen = seen & selected(case, inputs.select, q_rows, heads, k_rows.shape[1])
        if inputs.bias is not None:
            at_bias = _bias_index(case, q_rows, k_rows, heads)
            block["bias"] = inputs.bias.expand(score_shape(case))[at_bias]
            seen = seen & (block["bias"] != -math.inf)
        if inputs.alibi is not None:
            p, j = positions(case, *seen.shape[-2:], device)
            block["penalty"] = inputs.alibi[heads, None, None].double() * (p - j).abs()
        if case.dropout:
            pairs = query_words[at_queries][..., None], key_words[k_rows][:, None, None]
            block["keep"] = dropout.kept(case.dropout, *pairs).double() / (1 - case.dropout)
        where = at_queries, at_keys, heads, at_bias
        baseline.add(_attend(case.dtype, scale, seen, case.raw_max_logit, **block)[0], *where)
        results, weights = _attend(torch.float64, scale, seen, case.raw_max_logit, **block)
        exact.add(results, *where)
        squares.add(_squared_products(scale, weights, results["out"], **block), *where)

        # Down long columns, PyTorch's `any` reads scratch memory that initcheck finds unwritten.
        by_key = seen.mT.contiguous()
        counts = {"out": seen.any(-1)[..., None], "dk": by_key.any(-1)[..., None], "dbias": seen}
        pairs_seen.add(counts, *where)
        magnitudes = block["q"].double().abs() @ block["k"].double().abs().mT * scale
        if inputs.bias is not None:
            # A bias so low that its key has no weight would otherwise excuse every error.
            magnitudes += block["bias"].abs().masked_fill(weights[..., : seen.shape[-1]] == 0, 0)
        largest = largest.maximum(magnitudes.masked_fill_(~seen, 0).max())
        largest = largest.maximum(results["lse"].nan_to_num(neginf=0).abs().max())

    rounded = baseline.finish()
    rounded |= {name: rounded[name].to(case.dtype).double() for name in {"dk", "dv"} & {*rounded}}
    if case.with_dbias:
        rounded["dbias"] = rounded["dbias"].to(inputs.bias.dtype).double()
    counts = pairs_seen.finish()
    live = {name: counts[name] > 0 for name in ("out", "dk", "dbias") if name in counts}
    sums = {name: x for name, x in squares.finish().items() if name not in ("lse", "max_logit")}
    return Reference(
        exact=exact.finish(),
        baseline=rounded,
        spread={name: x.sqrt() for name, x in sums.items()},
        live=live | {"dq": live["out"], "dv": live["dk"]},
        largest_score=largest,
    )
