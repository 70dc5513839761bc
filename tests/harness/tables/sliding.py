"""Cases for Hopper's sliding backward, which needs a short window, a large group, and 32,768
rows over all key heads unless it is invariant."""

import itertools
import random

from harness.case import Case, dense, packed, padded, segments

_DIMS = [(64, 64), (128, 128), (192, 128)]
_WINDOW = {"causal": True, "window": (127, 0)}
_MASKS = [
    _WINDOW,
    {"causal": True, "window": (128, 0)},
    {"window": (64, 64)},
    {"causal": True, "window": (122, 0)},
    {"window": (0, 128)},
    {"window": (72, 49)},
    {"causal": True, "chunk": 129},
    {"chunk": 200, "window": (8, 119)},
]


def _sides():
    draw = random.Random(0)
    tiny = [draw.choice([0, 1, 2, 7, 8, 9, 16, 31, 49, 137]) for _ in range(110)]
    runs = [(0, 3), (7, 700), (2, 1), (0, 140), (-4, 129), (1, 136)]
    return {
        "pack": packed([1300, 1, 0, 67, 290, 128, 411], gap=3, before=2, after=5),
        "tiny": packed([*tiny[:50], *[0] * 70, *tiny[50:], *[0] * 40]),
        "batch": dense(3, 731),
        "padded": padded(600, [600, 0, 1, 77, 333]),
        "ids": segments(runs, runs[::-1]),
    }


SIDES = _sides()
_PACK = Case("", SIDES["pack"], heads=(128, 16), **_WINDOW)


def _served():
    masks = itertools.cycle(_MASKS)
    heads = itertools.cycle([(128, 16), (14, 2), (32, 2), (18, 3)])
    for (name, side), dims in itertools.product(SIDES.items(), _DIMS):
        case = Case(f"sliding-{name}-d{dims[0]}", side, dims=dims, heads=next(heads), sink=2)
        yield case.but(invariant=case.heads[1] < 16, **next(masks))
    forms = {
        "d56v50": {"dims": (56, 50)},
        "d80": {"dims": (80, 80), "layout": "bhsd"},
        "d168v8": {"dims": (168, 8), "layout": "gaps"},
        "one-key-head": {"queries": packed([900] * 37), "heads": (20, 1)},
        "short-rows": {"queries": dense(45, 49)},
        "all-padding": {"queries": padded(1100, [0, 0]), "sink": 1},
        "fp8": {"dims": (128, 128), "fp8": True},
        "unlike-rows": {"queries": padded(1100, [1100, 900]), "keys": padded(1100, [700, 1100])},
    }
    for name, changes in forms.items():
        yield _PACK.but(name=f"sliding-{name}", **changes)


def _unlike_sides():
    options = {"heads": (16, 2), "sink": 2, "invariant": True}
    packs = packed([130, 60, 1, 0, 250, 9, 300], gap=1), packed([700, 1, 90, 5, 261, 0, 100], gap=2)
    queries = segments([(1, 40), (5, 70), (2, 230)], [(4, 100), (1, 9)])
    keys = segments([(2, 50), (4, 131), (1, 220)], [(5, 60), (1, 10)])
    yield Case("sliding-prefill", *packs, **_WINDOW, **options)
    yield Case("sliding-start", *packs, dims=_DIMS[2], window=(5, 120), align="start", **options)
    yield Case("sliding-unlike-ids", queries, keys, dims=_DIMS[1], window=(64, 64), **options)


def _near_misses():
    forms = {
        "few-rows": {"queries": dense(700)},
        "small-group": {"heads": (64, 16)},
        "long-window": {"window": (129, 0)},
        "18-strips": {"causal": False, "window": (65, 63)},
        "one-sided": {"causal": False, "window": (0, None), "invariant": True},
        "tiny-window": {"window": (9, 0)},
        "kept": {"keep_first": 1},
        "precise": {"precise": True},
    }
    for name, changes in forms.items():
        yield _PACK.but(name=f"not-sliding-{name}", **changes)


SERVED = [*_served(), *_unlike_sides()]
NEAR_MISSES = list(_near_misses())
SANITIZED = [case for case in SERVED if case.name in {"sliding-padded-d64", "sliding-start"}]
DETERMINISTIC = [case.but(deterministic=True) for case in SERVED[:9:4]]
