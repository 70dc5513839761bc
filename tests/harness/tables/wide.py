"""The cases with heads wider than 256, and with values inside the keys. Those of a GPU share the
kernels of a few families."""

import itertools

import torch

from harness.bias import Bias
from harness.case import Case, dense, packed, padded, segments
from harness.tables.plain import MASKS, RAGGED
from harness.tables.scores import EVERY_SCORE
from harness.user_mask import Mask

SQUARE, LATENT = (512, 512), (576, 512)
BETWEEN = [(264, 264), (320, 320), (384, 256), (512, 64), (64, 512), (520, 8), (571, 509)]
# One family has every score option, and one has fp16.
_SCORED = {"dims": LATENT, "bias": Bias("hqk"), **EVERY_SCORE}
_FP16 = {"dims": SQUARE, "dtype": torch.float16}
_SHORT = packed([70, 1, 0, 133], gap=3, before=2, after=5)


def _case(name, *sides, **options):
    dim, dim_v = options["dims"]
    return Case(f"wide-d{dim}v{dim_v}-{name}", *sides, **{"heads": (2, 1)} | options)


def _small():
    cross = padded(70, [70, 0, 37]), padded(150, [131, 9, 150])
    ids = segments([(0, 3), (7, 66), (2, 1), (0, 9), (1, 20)], [(3, 99)])
    for dims in (SQUARE, LATENT):
        yield _case("pack", RAGGED, dims=dims, causal=True, sink=3, dlse=True)
        yield _case("cross", *cross, dims=dims, heads=(3, 3), **MASKS["kept"])
        yield _case("ids", ids, dims=dims, heads=(8, 2), **MASKS["two-sided"])
        yield _case("deterministic", _SHORT, dims=dims, heads=(6, 1), deterministic=True)
    masks = itertools.cycle(["causal", "full", "chunk", "tiny-window"])
    for dims in BETWEEN:
        yield _case("between", _SHORT, dims=dims, sink=1, **MASKS[next(masks)])
    for heads in (64, 128):
        side = packed([21, 2, 9], gap=1)
        yield _case(f"h{heads}", side, dims=LATENT, heads=(heads, 1), causal=True, sink=2)
    yield _case("tiny", dense(9, 11), dims=SQUARE, causal=True)
    yield _case("transposed", dense(2, 70), dims=SQUARE, heads=(4, 2), layout="bhsd")
    yield _case("peaked", _SHORT, dims=SQUARE, causal=True, gain=3)
    yield _case("fp16", _SHORT, causal=True, sink=2, **_FP16)
    yield _case("options", _SHORT, causal=True, sink=2, raw_max_logit=True, **_SCORED)
    yield _case("options-cross", *cross, **_SCORED | {"bias": Bias("b11k", holes=0.3)})
    yield _case("spans", _SHORT, dims=LATENT, causal=True, sink=2, mask=Mask("both"))
    yield _case("booleans", *cross, dims=LATENT, mask=Mask("blocks", "bhqk"))
    yield _case("fp8", _SHORT, dims=SQUARE, causal=True, fp8=True)
    yield _case("e4m3", _SHORT, dims=SQUARE, heads=(4, 2), causal=True, fp8="head")


def _in_keys(name, *sides, **options):
    return _case(f"{name}-in-keys", *sides, values_in_keys=True, **options)


def _small_in_keys():
    cross = padded(70, [70, 0, 37]), padded(150, [131, 9, 150])
    for dims in (SQUARE, LATENT, (64, 64), (128, 64), (256, 256), (21, 13), (32, 12)):
        yield _in_keys("pack", _SHORT, dims=dims, heads=(4, 2), causal=True, sink=3, dlse=True)
    for heads in (64, 128):
        side = packed([21, 2, 9], gap=1)
        yield _in_keys(f"h{heads}", side, dims=LATENT, heads=(heads, 1), causal=True)
    yield _in_keys("cross", *cross, dims=LATENT, heads=(3, 3), **MASKS["kept"])
    yield _in_keys("between", _SHORT, dims=(320, 264), layout="gaps")
    yield _in_keys("narrow-values", _SHORT, dims=(576, 64), causal=True)
    yield _in_keys("deterministic", _SHORT, dims=LATENT, heads=(6, 1), deterministic=True)
    yield _in_keys("options", _SHORT, causal=True, sink=2, **_SCORED)
    yield _in_keys("spans", _SHORT, dims=LATENT, heads=(8, 1), mask=Mask("two-bands"))
    yield _in_keys("tiny", dense(9, 11), dims=(64, 32), causal=True)
    yield _in_keys("copied", _SHORT, dims=(64, 40), layout="columns_first")
    for dims in (SQUARE, (128, 128), (128, 64)):
        yield _in_keys("fp8", _SHORT, dims=dims, causal=True, fp8=True)
        yield _in_keys("e4m3", _SHORT, dims=dims, heads=(4, 2), causal=True, fp8="head")
    # An item of this fold is a single token.
    side = packed([70, 2, 9], gap=1)
    yield _in_keys("h64-spans", side, dims=LATENT, heads=(64, 1), mask=Mask("both"))
    yield _in_keys("precise", _SHORT, dims=LATENT, heads=(8, 1), causal=True, precise=True)


def _medium():
    """Many tiles to a row, and each way in which a GPU cuts up a call."""
    long = packed([2300, 700], gap=5, before=3, after=70)
    for dims in (SQUARE, LATENT):
        yield _case("long", long, dims=dims, heads=(8, 2), causal=True, sink=5)
        yield _case("long-full", dense(2, 701), dense(2, 1400), dims=dims, heads=(3, 3), dlse=True)
        yield _case("long-deterministic", long, dims=dims, heads=(4, 1), deterministic=True)
        few = dense(2, 3), padded(9000, [9000, 130])
        yield _case("few-queries", *few, dims=dims, heads=(16, 1), causal=True, sink=8)
        # Enough blocks of keys that an item takes a whole group.
        yield _case("whole-groups", dense(5, 1800), dims=dims, heads=(8, 4), **MASKS["window"])
    for heads in (64, 128):
        yield _case(f"long-h{heads}", dense(1, 600), dims=LATENT, heads=(heads, 1), causal=True)
    yield _case("long-fp16", long, **MASKS["kept-chunk"], **_FP16)
    yield _case("long-options", packed([900, 300], gap=5), causal=True, **_SCORED)
    yield _case("long-spans", long, dims=LATENT, heads=(8, 1), mask=Mask("both", size=200))
    yield _case("long-fp8", long, dims=SQUARE, causal=True, fp8=True)
    for dims in (SQUARE, LATENT, (128, 128), (192, 128), (256, 256)):
        yield _in_keys("long", long, dims=dims, heads=(8, 2), causal=True, sink=5)
        yield _in_keys("long-deterministic", long, dims=dims, heads=(4, 1), deterministic=True)
    yield _in_keys("long-h64", dense(1, 900), dims=LATENT, heads=(64, 1), causal=True)
    yield _in_keys("long-precise", long, dims=LATENT, heads=(8, 1), causal=True, precise=True)
    yield _in_keys("few-queries", dense(1, 1), dense(1, 2100), dims=LATENT, heads=(128, 1))


IN_KEYS = list(_small_in_keys())
SMALL = [*_small(), *IN_KEYS, _case("precise", _SHORT, dims=LATENT, causal=True, precise=True)]
MEDIUM = list(_medium())
_SANITIZED = (
    "v512-cross",
    "d320v320-between",
    "d512v512-pack",
    "h64",
    "v512-options",
    "h64-in-keys",
    "v512-spans",
    "h64-spans-in-keys",
    "precise",
    "precise-in-keys",
)
SANITIZED = [case for case in SMALL if case.name.endswith(_SANITIZED)]
