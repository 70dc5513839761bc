"""Seeded random arguments and boundaries: each call gives a result or a clear refusal."""

import itertools
import math
import random
import re

import pytest
import torch

from foveal.torch import Spans, attention
from harness.accuracy import assert_accurate
from harness.bias import Bias
from harness.case import Case, Side, index_arrays, make_inputs
from harness.tables.scores import EVERY_SCORE
from harness.torch_front import differentiate, poisoned
from harness.user_mask import Mask

NUMBERS = [0, 1, -1, 2, 5, 2**31, -(2**31), 2**63, -(2**70), 0.5, 1e-40, math.inf, math.nan]
OTHERS = [None, True, False, "", "start", "cpu", "hopper", "portable", (), [1, 2, 3], {}, 1j]
DTYPES = [torch.float32] * 4 + [torch.int32, torch.int64] * 2
DTYPES += [torch.bfloat16, torch.float64, torch.bool, torch.uint8, torch.complex64]


def good_arguments(draw):
    batch = draw.choice([(), (2,)])
    q, k, v = (torch.ones(*batch, 5, heads, 3) for heads in (4, 2, 2))
    lengths = {"seqlens": torch.tensor([2, 3])}
    documents = lengths if batch else lengths | {"cu_seqlens": torch.tensor([0, 2, 5])}
    documents = draw.choice([{}, documents, {"segment_ids": torch.ones(*batch, 5, dtype=int)}])
    scores = {"bias": torch.ones(4, 5, 5), "sink": torch.ones(4), "alibi": torch.ones(4)}
    spans = Spans(torch.arange(10).view(5, 1, 2), torch.arange(10).view(5, 2))
    mask = draw.choice(
        [None, torch.ones(5, 5) > 0, Spans(*(x.expand(*batch, *x.shape) for x in spans))]
    )
    return {"q": q, "k": k, "v": v, "mask": mask, **documents, **scores, "dropout": 0.5, "seed": 1}


def any_value(draw, good):
    """Often one close to `good`, which gets past more of the checks."""
    if isinstance(good, Spans) and draw.random() < 0.8:
        return Spans(*(draw.choice([x, None, any_value(draw, x)]) for x in good))
    if draw.random() < 0.15:
        return any_value(draw, good), any_value(draw, good)
    if draw.random() < (0.1 if isinstance(good, torch.Tensor) else 0.8):
        return draw.choice(NUMBERS + OTHERS)
    shape = [draw.choice([0, 1, 2, 3, 4, 5]) for _ in range(draw.randint(0, 5))]
    if isinstance(good, torch.Tensor) and draw.random() < 0.7:
        shape = [n if draw.random() < 0.8 else draw.choice([0, 1, n + 1]) for n in good.shape]
    values = torch.tensor([draw.randint(-1, 6) for _ in range(math.prod(shape))])
    return values.view(shape).to(draw.choice(DTYPES))


def test_any_arguments_give_results_or_an_error_that_names_one():
    names = ["q", "k", "v", *attention.__kwdefaults__]
    draw, outcomes = random.Random(0), []
    for _ in range(4000):
        arguments = good_arguments(draw)
        for name in draw.sample(names, draw.randint(1, 2)):
            arguments[name] = any_value(draw, arguments.get(name))
        leaves = [x for x in arguments.values() if getattr(x, "dtype", None) == torch.float32]
        for leaf in leaves:
            leaf.requires_grad_()
        try:
            with poisoned():
                results = attention(**arguments)
                out = results[0] if isinstance(results, tuple) else results
                out.sum().backward()
        except (TypeError, ValueError) as error:
            outcomes.append(re.split(r"[ \[.]", str(error))[0])
        else:
            outcomes.append("accepted")
            written = [out, *(x.grad for x in leaves if x.grad is not None)]
            assert all(x.isfinite().all() for x in written), arguments
    assert set(outcomes) == {"accepted", *names}
    assert outcomes.count("accepted") > 200


ROWS = 140


def any_side(draw, form):
    """Boundaries that are right about half of the time, and whether they are."""

    def spoilt(values):
        odd = [-1, ROWS, ROWS + 1, 2**31 - 1, -(2**31), draw.randint(0, ROWS)]
        return [draw.choice(odd) if draw.random() < 0.07 else x for x in values]

    offsets = sorted(draw.randint(0, ROWS) for _ in range(4))
    slots = [end - start for start, end in itertools.pairwise(offsets)]
    if form == "ids":
        runs = [draw.choice([0, 1, 2, 3, 4, -1, 2**31 - 1]) for _ in range(3)]
        ids = [id_ for id_, size in zip(runs, slots, strict=True) for _ in range(size)]
        named = [id_ for id_, _ in itertools.groupby(ids) if id_]
        return Side((ROWS,), segment_ids=ids + [0] * (ROWS - len(ids))), len(set(named)) == len(
            named
        )
    offsets, lengths = spoilt(offsets), spoilt([draw.randint(0, size) for size in slots])
    spans = zip(itertools.pairwise(offsets), lengths, strict=True)
    right = all(0 <= start <= start + size <= end <= ROWS for (start, end), size in spans)
    return Side((ROWS,), offsets, lengths), right


@pytest.mark.bias
@pytest.mark.parametrize("form", ["offsets", "ids"])
@pytest.mark.parametrize("mask", [None, Mask("both")], ids=["plain", "mask"])
def test_any_boundaries_give_the_reference_or_a_refusal(device, form, mask):
    draw, verdicts = random.Random(form), []
    plain = Case("fuzz", Side((ROWS,)), heads=(2, 1), causal=True, sink=1, bias=Bias("hqk"))
    plain = plain.but(bias=None, mask=mask) if mask else plain.but(**EVERY_SCORE)
    inputs = make_inputs(plain.but(causal=False), device)
    for _ in range(30):
        (queries, right_queries), (keys, right_keys) = (any_side(draw, form) for _ in "qk")
        case = plain.but(queries=queries, keys=keys)
        inputs.documents = index_arrays(case, device)
        verdicts.append(right_queries and right_keys)
        with poisoned(math.nan if verdicts[-1] else 0.0):
            if verdicts[-1]:
                assert_accurate(case, inputs, differentiate(case, inputs))
            elif device == "cpu":
                with pytest.raises(ValueError, match=r"cu_seqlens|seqlens|segment_ids"):
                    differentiate(case, inputs)
            else:
                results = differentiate(case, inputs)
                assert [name for name, x in results.items() if not x.isnan().all()] == [], case
    assert 3 <= sum(verdicts) <= 27
