"""The cases of context parallelism, for both front ends."""

import itertools

import torch

from harness.bias import Bias
from harness.case import Case, dense, packed, padded, segments
from harness.selection import Select
from harness.user_mask import Mask

STRATEGIES = ("p2p", "all_gather", "a2a")
LAYOUTS = ("balanced", "contiguous", "zigzag", "document_zigzag", "striped")

_UNEVEN = packed([9, 8, 8, 12, 8, 12])
_GAPS = packed([30, 0, 1, 62, 17], gap=3, before=2, after=5)
_ROWS = segments([(1, 40), (0, 3), (2, 58)], [(5, 7), (3, 80)], [(0, 101)])
_PADDED = padded(47, [47, 1, 30])
_SCORES = {"softcap": 3.0, "alibi": 0.3, "dropout": 0.3, "sink": 3, "dlse": True}


def _case(name, side, **options):
    """Twelve heads divide by 2, 3 and 4 ranks."""
    return Case(name, side, **{"heads": (12, 4), "dims": (16, 16)} | options)


EVERYTHING = _case(
    "everything", _GAPS, causal=True, window=(25, 0), keep_first=2, bias=Bias("hqk"), **_SCORES
)
EVERYTHING_BATCHED = _case(
    "everything-batched",
    _PADDED,
    window=(20, 9),
    bias=Bias("1hqk", float32=True, holes=0.3),
    batch_offset=2,
    head_offset=5,
    dtype=torch.float32,
    **_SCORES,
)
CASES = [
    EVERYTHING,
    EVERYTHING_BATCHED,
    _case("uneven", _UNEVEN, causal=True),
    _case("full", _GAPS, dtype=torch.float16, layout="fused_qkv", heads=(12, 12)),
    _case("sink-20", dense(131), causal=True, sink=20, gain=2.0, dlse=True),
    _case("chunks", _ROWS, chunk=16, keep_first=3, bias=Bias("b1qk"), layout="sbhd", sink=2),
    _case("narrow-window", dense(2, 50), window=(1, 0), alibi=0.5, dtype=torch.float64),
    _case("own-key-only", _UNEVEN, window=(0, 0), sink=0),
    _case("one-key-head", _ROWS, causal=True, heads=(12, 1), dropout=0.5, deterministic=True),
    _case("192-128", _UNEVEN, causal=True, heads=(12, 3), dims=(192, 128), scale=0.05),
    _case("fewer-tokens-than-ranks", packed([1]), sink=0, bias=Bias("hqk")),
    _case("no-tokens", packed([0, 0]), causal=True, sink=0),
    # Many rows lose every key of their own rank, and meet the sink in a later ring step.
    _case("hidden-keys", _UNEVEN, sink=0, bias=Bias("hqk", holes=0.8, hidden_rows=True)),
    _case("bias-by-key", _PADDED, causal=True, bias=Bias("bh1k", float32=True)),
    _case("bias-by-query", _UNEVEN, sink=2, bias=Bias("q1", float32=True)),
    _case("fixed-bias", _UNEVEN, bias=Bias("qk", gradient=False, layout="transposed")),
    _case("very-negative", dense(90), causal=True, shift=5.5),
    EVERYTHING.but(name="everything-fp8", fp8=True),
    _case("fp8", _ROWS, causal=True, sink=20, gain=2.0, fp8=True),
    EVERYTHING.but(name="everything-raw", bias=Bias("hqk", holes=0.8), raw_max_logit=True),
    EVERYTHING.but(name="everything-in-keys", dims=(21, 13), values_in_keys=True),
    _case("fp8-in-keys", _ROWS, heads=(12, 1), fp8=True, deterministic=True, values_in_keys=True),
]
EVERYTHING_SPANNED = EVERYTHING.but(name="everything-spans", mask=Mask("both-bands", size=4))
EVERYTHING_MASKED = EVERYTHING_BATCHED.but(name="everything-booleans", mask=Mask("random", "bhqk"))
MASKED = [
    EVERYTHING_SPANNED,
    EVERYTHING_MASKED,
    EVERYTHING_BATCHED.but(name="everything-batched-spans", mask=Mask("both", layout="sliced")),
    EVERYTHING.but(name="tree-fp8", fp8=True, window=None, mask=Mask("tree", size=6)),
    EVERYTHING.but(name="blocks-raw", raw_max_logit=True, mask=Mask("blocks", "qk", size=7)),
    _case("tree-window", _ROWS, causal=True, sink=20, gain=2.0, mask=Mask("tree-window", size=5)),
    _case("diffusion", dense(2, 50), heads=(12, 1), mask=Mask("diffusion", size=4)),
    # Many rows lose every key of their own rank, or every key.
    _case("scattered", _UNEVEN, sink=0, dlse=True, index_dtype=torch.int64, mask=Mask("both")),
    _case("nothing-shown", _UNEVEN, sink=0, dlse=True, mask=Mask("none-spanned")),
    _case(
        "spans-and-bias-by-query",
        _UNEVEN,
        sink=2,
        bias=Bias("q1", float32=True),
        mask=Mask("query"),
    ),
    _case("booleans-by-key", _PADDED, causal=True, mask=Mask("random", "bh1k")),
    _case("booleans-by-query", _UNEVEN, sink=2, mask=Mask("random", "q1")),
    _case("one-spanned-token", packed([1]), sink=0, mask=Mask("all-spanned")),
    _case("no-spanned-tokens", packed([0, 0]), sink=0, mask=Mask("both")),
]
_BY_HEAD = Select(5, 4, per_head=True)
# Those with a query_block have no bias, whose NaN would follow the unsharded rows' lists.
SELECTED = [
    EVERYTHING.but(name="everything-selected", select=Select(20, per_head=True)),
    EVERYTHING_MASKED.but(
        name="everything-booleans-selected", select=Select(9, 2, layout="sliced")
    ),
    EVERYTHING_SPANNED.but(name="everything-spans-selected", select=Select(7, 8), precise=True),
    _case("one-list-for-all-heads", _ROWS, causal=True, sink=20, gain=2.0, select=Select(12)),
    _case("blocks-by-head", _GAPS, heads=(12, 2), sink=2, dlse=True, select=_BY_HEAD),
    _case("shared-lists", _ROWS, heads=(12, 3), select=Select(3, 16, 8, per_head=True)),
    _case("one-shared-list", _UNEVEN, sink=0, select=Select(1, 4, 128), index_dtype=torch.int64),
    _case("selected-in-keys", _GAPS, heads=(12, 1), values_in_keys=True, select=Select(9, 1, 2)),
    _case("selected-fp8", _ROWS, causal=True, fp8=True, deterministic=True, select=_BY_HEAD),
    _case("nothing-selected", _UNEVEN, sink=0, dlse=True, select=Select(0)),
    _case("no-selecting-tokens", packed([0, 0]), sink=0, select=Select(2)),
]
SEVEN_KEY_HEADS = _case("28-7", _UNEVEN, causal=True, heads=(28, 7), dropout=0.1)
LONG = _case(
    "2999", packed([1000, *[250] * 4, 999]), causal=True, heads=(4, 1), dims=(8, 8), alibi=0.02
)

_SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_MIXED = packed([700, 3, 1290, 129, 0, 411], gap=5, after=9)
_LONG_ROWS = segments([(1, 700), (0, 30), (2, 900)], [(0, 5), (3, 1500)])
LONG_HIDDEN = _case(
    "long-hidden",
    packed([500, 300], gap=3),
    sink=0,
    dlse=True,
    deterministic=True,
    bias=Bias("hqk", holes=0.9, hidden_rows=True),
)
# The small cases, and those with many tiles to a ring step, for each pass and head size.
ON_GPU = [
    *(case if case.dtype in _SIXTEEN_BITS else case.but(dtype=torch.bfloat16) for case in CASES),
    _case("fused-128", dense(8500), causal=True, dims=(128, 128), sink=5, dlse=True),
    _case("fused-64", packed([3100, 2000], gap=7), causal=True, dims=(64, 64), heads=(24, 3)),
    _case("two-passes", _MIXED, dims=(128, 128), deterministic=True, sink=20, gain=2.0),
    _case("window-128", _MIXED, causal=True, window=(127, 0), keep_first=4, dims=(64, 64), sink=2),
    _case("80", _MIXED, causal=True, dims=(80, 80), sink=2),
    _case("fused-96", dense(5000), dims=(96, 96), heads=(4, 2), dlse=True),
    _case("256", _MIXED, causal=True, dims=(256, 256), sink=2, dlse=True),
    _case("wide", _MIXED, causal=True, dims=(512, 512), heads=(4, 2), sink=2, dlse=True),
    _case("wide-in-keys", _MIXED, causal=True, dims=(576, 512), heads=(8, 1), values_in_keys=True),
    _case("fused-in-keys", dense(5000), dims=(128, 128), heads=(4, 2), values_in_keys=True),
    _case("192-128-long", _MIXED, causal=True, dims=(192, 128), heads=(12, 12)),
    _case("odd-sizes", _UNEVEN, causal=True, dims=(21, 13), sink=0, dlse=True),
    EVERYTHING.but(name="everything-128", queries=_MIXED, window=(600, 0), dims=(128, 128)),
    _case("aligned-bias", dense(2, 1536), causal=True, bias=Bias("1hqk")),
    _case("long-bias-by-key", padded(900, [900, 333]), bias=Bias("b11k", float32=True)),
    _case("lowest-keys", dense(600), bias=Bias("1hqk", lowest_keys=350)),
    _case("long-by-query", padded(600, [600, 0, 333]), sink=2, dlse=True, bias=Bias("bhq1")),
    _case("long-kept", _LONG_ROWS, window=(90, 40), chunk=300, keep_first=200, dtype=torch.float16),
    LONG_HIDDEN,
    _case("long-alibi", _MIXED, alibi=0.05),
    _case(
        "long-fp8", _MIXED, causal=True, keep_first=3, window=(900, 0), dims=(128, 128), fp8=True
    ),
    _case("256-fp8", _MIXED, causal=True, dims=(256, 256), sink=2, fp8=True),
    _case("long-dropout", _MIXED, causal=True, dropout=0.2),
    LONG_HIDDEN.but(name="long-raw", dims=(128, 128), causal=True, raw_max_logit=True),
]
_MASKED_128 = {"heads": (4, 2), "dims": (128, 128), "sink": 2, "dlse": True}
# As ON_GPU. The small cases share their kernels, which raw_max_logit would not.
MASKED_ON_GPU = [
    *(x.but(dtype=torch.bfloat16, raw_max_logit=False) for x in MASKED),
    _case("long-tree", dense(8500), causal=True, mask=Mask("tree", size=300), **_MASKED_128),
    _case(
        "long-bands", _MIXED, deterministic=True, mask=Mask("both-bands", size=150), **_MASKED_128
    ),
    _case("long-blocks", _LONG_ROWS, mask=Mask("blocks", "b1qk", size=200), **_MASKED_128),
    _case("long-diffusion", dense(3000), mask=Mask("diffusion", size=32)),
]
_LATENT = {"dims": (576, 512), "heads": (64, 1), "values_in_keys": True}
# As ON_GPU, with one head size for all but the last.
SELECTED_ON_GPU = [
    *(
        x.but(dtype=torch.bfloat16, dims=(128, 128), bias=x.bias and EVERYTHING.bias)
        for x in SELECTED
    ),
    _case("long-top", _MIXED, causal=True, select=Select(300, pattern="near"), **_MASKED_128),
    _case("long-by-head", _LONG_ROWS, select=Select(4, 64, per_head=True), **_MASKED_128),
    _case("long-tiles", dense(3000), select=Select(9, 64, 64), deterministic=True, **_MASKED_128),
    _case("long-latent", packed([700, 300]), causal=True, select=Select(200), **_LATENT),
]


def lengths_of(side):
    """`lengths` and `seqlens`: one list each for a pack, and else one per batch row."""
    batch, rows = (1, *side.shape)[-2:]
    lengths, seqlens = [], []
    for row in range(batch):
        own = [
            (start - row * rows, length)
            for start, length in side.documents().values()
            if batch == 1 or start // rows == row
        ]
        if not own or own[0][0] > 0:
            own.insert(0, (0, 0))
        starts = [start for start, _ in own]
        lengths.append([end - start for start, end in itertools.pairwise([*starts, rows])])
        seqlens.append([length for _, length in own])
    return (lengths, seqlens) if len(side.shape) == 2 else (lengths[0], seqlens[0])


def layouts_of(case):
    """A zigzag by document needs the same slots in every batch row."""
    return [x for x in LAYOUTS if x != "document_zigzag" or case.queries.segment_ids is None]


def holders_of(case):
    """Whether the context holds the mask, in each way that the case allows."""
    return (True, False) if case.mask and case.mask.axes is None else (False,)


def has_query_axis(case):
    return case.bias is not None and case.bias.axes[-2:-1] == "q"
