"""The tables of cases with a `mask`."""

import itertools
import random

import torch

from harness.bias import Bias
from harness.case import Case, dense, packed, padded, segments
from harness.tables import plain as tables
from harness.tables import schedules
from harness.tables.bias import COMMON, SHAPES
from harness.tables.plain import MASKS, RAGGED
from harness.tables.scores import EVERY_SCORE
from harness.user_mask import BOOLEANS, LAYOUTS, SPANS, Mask

_D128 = {"dims": (128, 128)}
# Every case here has the options of one of these, each of which has GPU kernels of its own.
FAMILIES = {
    "d64": {},
    "d96": {"dims": (96, 96)},
    "d128": _D128,
    "d192": {"dims": (192, 128)},
    "d256": {"dims": (256, 256)},
    "fp16": _D128 | {"dtype": torch.float16},
    "softcap": {"dims": (256, 256), "softcap": 2.0},
    "scores": EVERY_SCORE,
    "bias": {"bias": Bias("1hqk")},
    "everything": _D128 | EVERY_SCORE | {"bias": Bias("hqk", float32=True, holes=0.2)},
    "fp8": _D128 | {"fp8": True},
    "e4m3": _D128 | {"fp8": "head"},
}
_FAMILY_LIST = list(FAMILIES.values())
_CROSS = padded(141, [141, 0, 77]), padded(290, [271, 9, 290])


def _mixed(size=40):
    """Both forms in turn. There are eleven, so that cycles drift."""
    masks = [("both",), ("blocks", "bhqk"), ("two-bands",), ("random", "b1qk"), ("key",)]
    masks += [("query",), ("blocks", "qk"), ("key-bands",), ("two",), ("random", "hqk")]
    return itertools.cycle([Mask(*mask, size=size) for mask in [*masks, ("both-bands",)]])


def _masked(case, mask):
    form = "" if mask.axes is None else f"-{mask.axes or 'scalar'}"
    layout = "" if mask.layout == "contiguous" else f"-{mask.layout}"
    return case.but(name=f"mask-{mask.pattern}{form}{layout}-{case.name}", mask=mask)


def _patterns():
    batch = Case("batch", dense(2, 400), heads=(2, 1), sink=3)
    pack = Case("pack", RAGGED, causal=True, dlse=True, index_dtype=torch.int64)
    for pattern in SPANS:
        yield _masked(batch, Mask(pattern, size=130))
        yield _masked(pack, Mask(pattern))
    for pattern in BOOLEANS:
        yield _masked(batch, Mask(pattern, "bhqk", size=128))
    yield _masked(pack, Mask("tree", "qk"))


def _shapes():
    for index, axes in enumerate(SHAPES):
        sides = [RAGGED] if "b" not in axes and len(axes) < 4 and index % 2 else _CROSS
        case = Case("shape", *sides, sink=3, causal=index % 4 < 2)
        yield _masked(case, Mask("random" if axes.strip("1") else "all", axes))
    yield _masked(Case("shape", dense(2, 70), sink=1, dlse=True), Mask("none", ""))
    for layout in LAYOUTS[1:]:
        case = Case("strides", dense(2, 70), dense(2, 272))
        yield _masked(case, Mask("both", layout=layout))
        yield _masked(case, Mask("random", "1hqk", layout=layout))


def _beside_the_rest():
    """Every form of documents, visibility rule, group and family."""
    cross = packed([40, 270, 1]), packed([300, 75, 140], gap=1)
    cases = [case for case in tables.DOCUMENTS if case.causal]
    for name, align in zip(
        ("window", "two-sided", "chunk", "kept", "many-kept", "kept-chunk"),
        itertools.cycle(["end", "start"]),
    ):
        cases.append(Case(f"rule-{name}", *cross, heads=(2, 1), align=align, **MASKS[name]))
    for group in (3, 4, 5, 8, 32):
        cases.append(Case(f"group{group}", packed([131, 5, 37], gap=2), heads=(group, 1), sink=2))
    cases.append(Case("bhsd", padded(140, [140, 67]), dims=(53, 61), layout="bhsd"))
    cases.append(Case("deterministic", RAGGED, heads=(6, 2), deterministic=True))
    yield from map(_masked, cases, _mixed())
    for name, family in FAMILIES.items():
        options = {"heads": (2, 1), "sink": 3, "dlse": True, **family}
        yield _masked(Case(name, RAGGED, causal=True, **options), Mask("both"))
        yield _masked(Case(name, *_CROSS, **MASKS["many-kept"], **options), Mask("blocks", "bhqk"))
    for axes, mask in zip(COMMON, _mixed(130), strict=False):
        yield _masked(Case(f"bias-{axes}", dense(2, 300), sink=3, bias=Bias(axes)), mask)
    for name, mask in (("softcap", Mask("specks", "hqk", size=9)), ("everything", Mask("two"))):
        yield _masked(Case(f"raw-{name}", RAGGED, raw_max_logit=True, **FAMILIES[name]), mask)


def _tiny_documents():
    chosen = [x for x in schedules.TINY_DOCUMENTS if x.name.endswith(("-d64", "transposed"))]
    return map(_masked, chosen, _mixed(7))


SMALL = [*_patterns(), *_shapes(), *_beside_the_rest(), *_tiny_documents()]


def _few_queries():
    chosen = [x.but(dims=(128, 128)) for x in schedules.FEW_QUERIES if not x.bias]
    return map(_masked, chosen, _mixed(700))


def _long():
    """Many tiles to a row, and items to an SM. Most get the fused backward."""
    pack = packed([2500, 3333], gap=5, before=3, after=70)
    masks, heads = _mixed(500), itertools.cycle([(8, 2), (4, 4), (8, 1), (6, 2), (5, 1)])
    for name, family in FAMILIES.items():
        options = {"sink": 5, **family}
        sides = [packed([2300, 700], gap=5)] if "bias" in family else [pack]
        for case in (
            Case(f"long-{name}", *sides, heads=next(heads), causal=True, **options),
            Case(f"long-cross-{name}", dense(2, 1100), dense(2, 2900), dlse=True, **options),
        ):
            yield _masked(case, next(masks))
    row = Case("long", dense(1, 4096), heads=(8, 2), **_D128)
    for pattern in ("tree", "tree-window", "images", "diffusion", "all-spanned"):
        yield _masked(row.but(causal="tree" in pattern), Mask(pattern, size=300))
    for pattern, axes in (("triangle", "qk"), ("specks", "hqk"), ("holes", "qk"), ("blocks", "k")):
        yield _masked(row, Mask(pattern, axes, size=256))
    yield _masked(row, Mask("blocks", "hqk", size=256, layout="sliced"))
    kept = Case("long-kept", pack, causal=True, window=(1200, 0), keep_first=140)
    yield from map(_masked, [kept] * 2, _mixed(500))


def _huge():
    """Calls in which the planner picks the backward pass, and over 40,000 rows on either side."""
    for case in schedules.UNKNOWN_LENGTHS:
        if case.dims == (128, 128):
            yield _masked(case, Mask("tree", size=900))
    wide = Case("many-heads", dense(1, 8192), heads=(32, 4), sink=5, **_D128)
    yield _masked(wide.but(causal=True), Mask("tree", size=100))
    yield _masked(wide, Mask("triangle", "qk"))
    # Two passes and the fused one, each with its groups of heads split. Then two passes without.
    long = wide.but(name="long-row", queries=dense(1, 16384), heads=(16, 2))
    for size in (100, 1100):
        yield _masked(long.but(name=f"long-row-{size}"), Mask("hub", size=size))
    yield _masked(long.but(window=(300, 0)), Mask("images", size=100))
    many_keys = Case("many-keys", dense(1, 400), dense(1, 70_001), heads=(4, 1), **_D128)
    many_queries = Case("many-queries", dense(1, 41_000), dense(1, 700), heads=(2, 1), sink=3)
    many_documents = Case("many-documents", packed([2200, 900, 30] * 14, gap=1), causal=True)
    for case in (many_keys, many_queries):
        yield _masked(case, Mask("both-bands", size=300))
        yield _masked(case, Mask("blocks", "qk", size=300))
    yield _masked(many_documents, Mask("tree-window", size=200))


DETERMINISTIC = [
    _masked(case.but(name=f"deterministic-{case.name}"), mask)
    for case, mask in zip(tables.DETERMINISTIC, _mixed(300), strict=False)
]
LARGE = [*_few_queries(), *_long(), *DETERMINISTIC, *_huge()]


def _sanitized():
    """With rows that end where storage does."""
    pack = packed([150, 1, 0, 67], gap=3, before=2)
    ids = segments([(1, 40), (0, 3), (2, 131)]), segments([(2, 70), (3, 5), (1, 9)])
    long = Case("sanitize-long", dense(1, 2077), heads=(2, 1), causal=True, **_D128)
    few = Case("sanitize-few-queries", dense(1, 3), dense(1, 9001), **_D128)
    yield _masked(Case("sanitize", pack, causal=True, index_dtype=torch.int64), Mask("both"))
    yield _masked(Case("sanitize-ids", *ids, heads=(5, 1), **MASKS["kept"]), Mask("random", "hqk"))
    yield _masked(Case("sanitize-bias", dense(2, 133), **FAMILIES["bias"]), Mask("both"))
    yield _masked(Case("sanitize-d256", pack, dims=(256, 256)), Mask("random", "k"))
    yield _masked(long, Mask("both"))
    yield _masked(long, Mask("blocks", "qk", size=200, layout="sliced"))
    yield _masked(few, Mask("two"))


SANITIZED = list(_sanitized())


def random_case(seed):
    """Any combination of options, with a mask."""
    draw = random.Random(f"mask{seed}")
    pattern = draw.choice([*SPANS, *BOOLEANS, *["both", "both-bands", "random", "blocks"] * 3])
    axes = draw.choice(SHAPES + COMMON * 3) if pattern in BOOLEANS else None
    mask = Mask(pattern, axes, size=draw.choice([5, 40, 128]), layout=draw.choice(LAYOUTS))
    options = {"dims": (64, 64), "dlse": draw.random() < 0.4, "deterministic": draw.random() < 0.3}
    return _masked(tables.random_case(seed).but(**options | draw.choice(_FAMILY_LIST)), mask)
