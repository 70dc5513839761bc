"""`mask`, as spans and as booleans, beside every other option, against the float64 reference."""

import dataclasses
import math
import re

import pytest
import torch

from attention.test_fp8 import on
from foveal.torch import Spans, attention
from harness.accuracy import assert_accurate
from harness.bias import Bias
from harness.case import Case, dense, make_inputs, packed, padded
from harness.reference import solve
from harness.tables import masks as tables
from harness.tables.scores import EVERY_SCORE
from harness.torch_front import check, run
from harness.user_mask import Mask

pytestmark = pytest.mark.mask

RANDOM = [tables.random_case(seed) for seed in range(3000, 3080)]


def strictest(cases):
    """float32 shows the smallest faults, wherever the dtype is not the point."""
    for index, case in enumerate(cases):
        keep = index % 5 == 0 or case.dtype == torch.float16 or case.fp8
        yield case if keep else case.but(dtype=torch.float32)


@pytest.mark.parametrize(
    ("case", "where"),
    [*on("cpu", strictest(tables.SMALL + RANDOM[:12])), *on("cuda", tables.SMALL + RANDOM)],
)
def test_small_mask(case, where):
    check(case, where)


@pytest.mark.parametrize(("case", "where"), on("cuda", tables.LARGE))
def test_large_mask(case, where):
    check(case, where)


@pytest.mark.sanitize
@pytest.mark.parametrize(("case", "where"), on("cuda", tables.SANITIZED))
def test_each_mask_kernel(case, where):
    check(case, where)


@pytest.mark.parametrize("pattern", ["both-bands", "blocks"])
def test_a_mask_in_float64_keeps_its_precision(pattern):
    mask = Mask(pattern, "bhqk" if pattern == "blocks" else None)
    case = Case("float64", padded(300, [300, 67]), dtype=torch.float64, sink=2, dlse=True)
    case = case.but(mask=mask, bias=Bias("h1k"), **EVERY_SCORE)
    inputs = make_inputs(case, "cpu")
    torch.testing.assert_close(run(case, inputs), solve(case, inputs).exact, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (Spans(query=[[[1, 3]], [[2, 1]]]), [55, 0]),
        (Spans(query=[[[2, 9], [-4, 1]], [[0, 2], [1, 3]]]), [50.5, 37]),
        (Spans(key=[[0, 1], [1, 2], [0, 2]]), [50.5, 55]),
        (Spans([[[0, 2]], [[0, 2]]], [[0, 1], [1, 2], [0, 2]]), [1, 10]),
        (Spans(), [37, 37]),
        ([[True, True, False], [False, False, True]], [5.5, 100]),
    ],
)
def test_masks_worked_out_by_hand(mask, expected):
    """Each query averages the values that it sees."""
    v = torch.tensor([1.0, 10.0, 100.0])[:, None, None]
    mask = (
        Spans(*(x and torch.tensor(x) for x in mask)) if type(mask) is Spans else torch.tensor(mask)
    )
    out = attention(torch.zeros(2, 1, 1), v, v, mask=mask)
    assert out.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("form", ["query", "key", "booleans"])
def test_tiles_inside_a_masks_bounding_box_are_skipped(form, device):
    """A product with a hidden tile would turn its NaN into one in `out` and `dq`."""
    case = Case("skipped", dense(200), dense(2000), heads=(2, 1))
    inputs, row = make_inputs(case, device), torch.arange(2000, device=device)
    seen = (row < 100) | (row >= 1900)
    inputs.mask = {
        "query": Spans(query=row.new_tensor([[1900, 2000], [0, 100]]).expand(200, 2, 2)),
        "key": Spans(key=seen[:, None] * row.new_tensor([0, 200])),
        "booleans": seen,
    }[form]
    spoilt = dataclasses.replace(inputs, v=inputs.v.clone())
    spoilt.v[600:1400] = math.nan
    assert_accurate(case, inputs, run(case, spoilt))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["query", "key"])
def test_a_mask_of_70000_rows_stands_in_for_documents(form):
    """The reference could not hold such a document, so it gets the many that the spans describe."""
    lengths = [2900, 1, 700, 1433] * 14
    case = Case("spanned", packed(lengths), heads=(4, 1), dims=(128, 128), causal=True, sink=4)
    inputs = make_inputs(case, "cuda")
    own = inputs.documents["cu_seqlens"].unfold(0, 2, 1)
    own = own.repeat_interleave(own.new_tensor(lengths), 0)
    mask = Spans(query=own[:, None]) if form == "query" else Spans(key=own)
    assert_accurate(case, inputs, run(case, dataclasses.replace(inputs, documents={}, mask=mask)))


def ints(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


BAD_MASKS = [
    (ints(6, 5, dtype=torch.float32), "mask has dtype float32; expected bool, with True visible"),
    (ints(6, 5, dtype=torch.bfloat16), "Pass an additive mask as bias"),
    (ints(6, 5), "mask has dtype int32; expected bool"),
    (ints(6, 5, dtype=torch.uint8), "uint8; expected bool, with True visible"),
    (ints(2, 5) > 0, "mask has shape [2, 5]; expected one that broadcasts to [2, 4, 6, 5]"),
    (ints(1, 1, 1, 1, 1) > 0, "mask has 5 axes; expected at most 4"),
    (Spans(ints(2, 6, 2)), "mask.query has shape [2, 6, 2]; expected [2, 6, 1, 2] or [2, 6, 2, 2]"),
    (Spans(ints(2, 6, 3, 2)), "mask.query has shape [2, 6, 3, 2]"),
    (Spans(ints(6, 1, 2)), "mask.query has shape [6, 1, 2]"),
    (Spans(ints(2, 6, 1, 2) / 2), "mask.query has dtype float32; expected int32 or int64"),
    (Spans(key=ints(2, 6, 2)), "mask.key has shape [2, 6, 2]; expected [2, 5, 2]"),
    (Spans(key=ints(2, 5, 2) > 0), "mask.key has dtype bool; expected int32 or int64"),
    (Spans(key=ints(2, 5, 2, dtype=torch.int16)), "int16; expected int32 or int64"),
    ((ints(2, 6, 1, 2), None), "(tuple); expected Spans, a boolean tensor or None"),
    ("causal", "mask is 'causal' (str); expected Spans"),
    (Spans(key=[0, 5]), "mask.key is [0, 5] (list); expected a tensor or None"),
]


@pytest.mark.parametrize(("mask", "message"), BAD_MASKS)
def test_a_bad_mask_is_named(mask, message):
    q, k = torch.zeros(2, 6, 4, 8), torch.zeros(2, 5, 2, 8)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        attention(q, k, k, mask=mask)


@pytest.mark.parametrize("name", ["q", "k", "bias", "sink", "alibi", "seqlens"])
def test_only_a_mask_or_ids_may_be_booleans(name):
    arguments = dict.fromkeys("qkv", torch.zeros(1, 6, 1, 8))
    arguments[name] = arguments.get(name, torch.zeros(1)) > 0
    with pytest.raises(ValueError, match=rf"^{name} has dtype (torch\.)?bool"):
        attention(**arguments)
