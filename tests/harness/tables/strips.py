"""Cases for Hopper's forward of a short window. It needs heads of 56 or 64, groups of a multiple of
eight, and tokens times heads of at least 2^18 unless it is invariant."""

import itertools

from harness.case import Case, dense, packed, padded, segments
from harness.tables import sliding

# Their left sides put a strip's first key at different distances from a multiple of eight.
_MASKS = [
    {"causal": True, "window": (127, 0)},
    {"causal": True, "window": (128, 0)},
    {"window": (61, 67)},
    {"window": (0, 0)},
    {"window": (2, 126)},
    {"chunk": 65},
    {"causal": True, "chunk": 127, "window": (300, 0)},
    {"window": (121, 7)},
    {"window": (36, 92), "chunk": 200},
    {"causal": True, "window": (31, 0)},
]


def _like_sides():
    heads = itertools.cycle([(128, 16), (144, 6), (160, 10)])
    sides = itertools.cycle(sliding.SIDES.items())
    for number, mask in enumerate(_MASKS):
        name, side = next(sides)
        yield Case(
            f"strips-{number}-{name}", side, heads=next(heads), sink=2 * (number % 2), **mask
        )


def _unlike_sides():
    packs = packed([130, 60, 1, 0, 250, 9, 300], gap=1), packed([701, 1, 90, 5, 261, 0, 103], gap=2)
    queries = segments([(1, 40), (5, 70), (2, 230)], [(4, 100), (1, 9)])
    keys = segments([(2, 50), (4, 131), (1, 221)], [(5, 60), (1, 10)])
    sides = {
        "packs": packs,
        "ids": (queries, keys),
        "decoding": (dense(3, 1), padded(400, [400, 131, 6])),
        "more-queries": (dense(2, 333), dense(2, 150)),
    }
    masks = itertools.cycle(_MASKS[:3])
    for (name, pair), align in itertools.product(sides.items(), ("end", "start")):
        options = {"heads": (16, 2), "sink": 2, "invariant": True, "align": align}
        yield Case(f"strips-{name}-{align}", *pair, **options, **next(masks))
    yield Case("strips-prefill", dense(5, 301), dense(5, 1000), heads=(192, 6), **_MASKS[0])


_PACK = Case("", sliding.SIDES["pack"], heads=(128, 16), **_MASKS[0])

SERVED = [
    *_like_sides(),
    *_unlike_sides(),
    _PACK.but(name="strips-d56v50", dims=(56, 50), layout="bhsd"),
    _PACK.but(name="strips-all-padding", queries=padded(1100, [0, 0]), sink=1),
]
NEAR_MISSES = [
    _PACK.but(name="not-strips-long-window", window=(129, 0)),
    _PACK.but(name="not-strips-both-sides", causal=False, window=(65, 64)),
    _PACK.but(name="not-strips-chunk", causal=False, window=None, chunk=66),
    _PACK.but(name="not-strips-group", heads=(144, 12)),
    _PACK.but(name="not-strips-kept", keep_first=1),
    _PACK.but(name="not-strips-few-rows", queries=dense(2000)),
]
SANITIZED = [case for case in SERVED if case.name in {"strips-3-padded", "strips-packs-end"}]
