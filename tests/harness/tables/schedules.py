"""Cases for each way in which a GPU cuts up a call by its shape."""

import itertools
import random

from harness.bias import Bias
from harness.case import Case, dense, packed, padded, segments
from harness.tables import sliding, stored_ds, strips
from harness.tables.plain import MASKS, RAGGED
from harness.tables.scores import EVERY_SCORE

DERIVED_SIZES = [32, 48, 80, 96, 112, 160, 192, 224]


def _head_sizes():
    """Each size's two passes and its fused pass, with full heads and with narrower ones."""
    long = packed([2700, 2177], gap=5, before=3, after=70)
    for size in DERIVED_SIZES:
        full, less = (size, size), (size - 8, size - 13)
        yield Case(f"d{size}-short", RAGGED, heads=(8, 2), dims=full, sink=2)
        yield Case(f"d{size}-window", RAGGED, heads=(3, 1), dims=less, **MASKS["kept"])
        yield Case(f"d{size}-long", long, heads=(8, 2), dims=full, causal=True, sink=5)
        yield Case(f"d{size}-cross", dense(2, 701), dense(2, 2400), heads=(3, 3), dims=less)
        yield Case(f"d{size}-two-passes", long, heads=(4, 1), dims=full, deterministic=True)
    for size in (32, 80, 160):
        options = {"dims": (size, size), "bias": Bias("hqk"), **EVERY_SCORE}
        yield Case(f"d{size}-options", RAGGED, causal=True, **options)


def _few_queries():
    """The forward splits the keys."""
    dims = itertools.cycle([(64, 64), (128, 128), (192, 128), (256, 256), (80, 80)])
    pack = packed([1, 40, 0, 3], gap=2), packed([9000, 300, 9001, 0], gap=5, after=9)
    forms = {
        "decode": ([dense(1, 1), dense(1, 70_001)], {"heads": (8, 1), "causal": True}),
        "batch": ([dense(3, 2), padded(9000, [9000, 0, 130])], {"heads": (4, 2), "sink": 8}),
        "chunk": ([dense(1, 200), dense(1, 8000)], {"heads": (3, 1), "causal": True, "sink": 2}),
        "start": ([dense(1, 70), dense(1, 8000)], {"causal": True, "align": "start"}),
        "pack": (pack, {"causal": True, "sink": 9}),
        "kept": (pack, {"causal": True, "window": (4000, 0), "keep_first": 1500}),
        "ids": ([segments([(1, 5), (0, 2), (2, 1)]), segments([(2, 20_000), (1, 3)])], {}),
        "peaked": ([dense(2, 9), dense(2, 6000)], {"gain": 4}),
        "fp8": ([dense(1, 9), dense(1, 9000)], {"fp8": True, "dims": (128, 128), "sink": 3}),
        "options": (pack, {"bias": Bias("hqk"), "dims": (64, 64), **EVERY_SCORE}),
    }
    for name, (sides, options) in forms.items():
        yield Case(f"few-queries-{name}", *sides, **{"dims": next(dims)} | options)


def _tiny_documents():
    """Several share a work item."""
    draw = random.Random(0)
    sizes = [draw.choice([1, 2, 7, 8, 16, 16, 31, 33, 49, 64, 65, 96, 0, 200]) for _ in range(60)]
    runs = [(0 if n % 11 == 5 else n + 1, size) for n, size in enumerate(sizes)]
    sides = {
        "pack": packed(sizes, before=5, after=3),
        "ids": segments(runs, runs[::-1]),
        "batch": dense(23, 16),
        "windows": dense(9, 49),
        "padded": padded(20, [20, 20, 3, 0, 20, 19, 20, 20]),
    }
    masks = itertools.cycle(["full", "causal", "tiny-window", "two-sided", "chunk", "kept", "full"])
    shapes = [((64, 64), (2, 2)), ((128, 128), (4, 2)), ((32, 32), (3, 1)), ((256, 256), (4, 1))]
    for (name, side), (dims, heads) in itertools.product(sides.items(), shapes):
        options = {"dims": dims, "heads": heads, "sink": 1, **MASKS[next(masks)]}
        yield Case(f"tiny-{name}-d{dims[0]}", side, **options)
    yield Case("tiny-transposed", dense(23, 16), layout="bhsd", causal=True)
    yield Case("tiny-fp8", sides["pack"], dims=(128, 128), fp8=True, causal=True)
    for name in ("pack", "batch"):
        yield Case(f"tiny-{name}-options", sides[name], bias=Bias("hqk"), **EVERY_SCORE)
    # Long documents make this one fused.
    yield Case("tiny-among-long", packed([3, 5, 9, 7000, 2, 2, 60, 8]), heads=(2, 1), causal=True)


def _dense():
    """No planner runs. The first of each size is small enough to need no queue either."""
    bands = [
        {"causal": True},
        {},
        {"causal": True, "window": (150, 0)},
        {"window": (33, 200), "align": "start"},
    ]
    for (dims, heads), n in itertools.product(
        [((64, 64), (6, 2)), ((128, 128), (16, 2)), ((256, 256), (5, 5))], range(4)
    ):
        batch, queries, keys = [(2, 333, 333), (19, 197, 210), (9, 700, 700), (3, 2300, 2390)][n]
        options = {"dims": dims, "heads": heads, "sink": 4 if n % 2 else None, **bands[n]}
        yield Case(f"dense-{n}-d{dims[0]}", dense(batch, queries), dense(batch, keys), **options)
    yield Case("dense-fused", dense(5, 2500), dense(5, 2601), heads=(8, 2), causal=True, sink=5)
    # So much Q and dO that the queue's tail hands out neighbouring items together.
    yield Case("dense-streaks", dense(3, 4300), heads=(16, 4), dims=(128, 128), causal=True)


def _short_rows():
    """The forward takes its other tilings."""
    for dims in ((64, 64), (128, 128), (192, 128)):
        options = {"heads": (32, 4), "dims": dims, "causal": True, "window": (127, 0), "sink": 3}
        yield Case(f"narrow-d{dims[0]}", packed([700, 1, 333, 90, 1500], gap=3, after=9), **options)
    long = packed([2700, 1, 333, 90, 4100, 0, 1500], gap=3, after=9)
    for dims in ((32, 32), (64, 64), (128, 128), (192, 128)):
        yield Case(f"tall-d{dims[0]}", long, heads=(32, 4), dims=dims, causal=True, sink=5)
    # A warpgroup sees a single key of the last tile that it must not skip.
    edge = {"dims": (128, 128), "heads": (16, 16), "causal": True, "deterministic": True}
    yield Case("tall-edge", dense(2, 3072), dense(2, 3073), **edge)
    yield Case("short-batch", dense(64, 110), heads=(12, 12), sink=3)
    yield Case("narrow-padded", padded(100, [100, 0, 77, 93] * 16), heads=(12, 12))


def _unknown_lengths():
    """Large enough for the planner to choose between the fused pass and the two passes."""
    lengths = {"long": [40, 7900, 1, 90, 300, 5], "short": [700, 1, 90, 300, 500] * 6}
    shapes = [((128, 128), (32, 4)), ((64, 64), (66, 11)), ((96, 96), (44, 44))]
    for (name, sizes), (dims, heads) in itertools.product(lengths.items(), shapes):
        options = {"dims": dims, "heads": heads, "causal": True, "sink": 5}
        runs = [(0 if n == 3 else n + 1, size) for n, size in enumerate(sizes)]
        yield Case(f"{name}-ids-d{dims[0]}", segments([*runs, (0, 50)]), **options)


def _many_rounds():
    """The fused pass has enough items to zero and round most of dq itself."""
    pack = packed([2700, 2177], gap=5, before=3, after=70)
    d128 = {"dims": (128, 128), "causal": True}
    yield Case("rounds-pack", pack, heads=(32, 32), sink=5, **d128)
    yield Case("rounds-folded", dense(5, 2300), heads=(48, 12), layout="bhsd", **d128)
    yield Case("rounds-split", dense(1, 9001), heads=(24, 1), **d128)
    yield Case("rounds-padded", padded(900, [900, 0, 641, 33] * 3), heads=(24, 12), causal=True)
    yield Case("rounds-unseen", dense(3, 1500), dense(3, 1100), heads=(31, 31), causal=True)
    yield Case("rounds-d48", dense(4, 777), heads=(23, 23), dims=(40, 48), layout="bhsd")
    yield Case("rounds-one-query", dense(1, 1), dense(1, 4000), heads=(64, 64))
    yield Case("rounds-d32", dense(5, 401), heads=(33, 33), dims=(24, 32))
    yield Case("rounds-d80", dense(3, 1100), heads=(24, 24), dims=(72, 72))
    yield Case("rounds-d96", pack, heads=(18, 18), dims=(96, 83), causal=True)


FEW_QUERIES = list(_few_queries())
TINY_DOCUMENTS = list(_tiny_documents())
UNKNOWN_LENGTHS = list(_unknown_lengths())
MANY_ROUNDS = list(_many_rounds())
ALL = [
    *_head_sizes(),
    *_dense(),
    *_short_rows(),
    *FEW_QUERIES,
    *TINY_DOCUMENTS,
    *UNKNOWN_LENGTHS,
    *MANY_ROUNDS,
    *sliding.SERVED,
    *sliding.NEAR_MISSES,
    *stored_ds.ALL,
    *strips.SERVED,
    *strips.NEAR_MISSES,
]
_SANITIZED = {
    "dense-0-d64",
    "narrow-d128",
    "narrow-d192",
    "d32-cross",
    "d80-cross",
    "d160-window",
    "few-queries-kept",
    "tiny-ids-d64",
    "rounds-d32",
}
SANITIZED = [case for case in ALL if case.name in {*_SANITIZED, "tiny-padded-d128"}]
SANITIZED += sliding.SANITIZED + stored_ds.SANITIZED + strips.SANITIZED
