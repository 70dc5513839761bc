"""Cases for Hopper's backward with stored dS, which needs heads of 128 or more, and tens of
millions of visible pairs."""

from harness.bias import Bias
from harness.case import Case, dense, packed, padded, segments

_PACK = packed([2700, 2177, 1, 333, 64, 65, 0, 130], gap=5, before=3, after=70)
_RUNS = [(3, 2100), (0, 9), (1, 17), (7, 1500), (2, 640), (0, 50)]
_LATENT = {"heads": (16, 16), "dims": (192, 128)}
_D256 = {"heads": (16, 8), "dims": (256, 256)}

# The planner takes that schedule for these.
TAKEN = [
    Case("stored-pack", _PACK, causal=True, sink=5, **_LATENT),
    Case(
        "stored-d128",
        packed([1500, 700, 1, 333] * 7, gap=3),
        heads=(32, 8),
        dims=(128, 128),
        causal=True,
    ),
    Case(
        "stored-d128-short",
        packed([700, 129, 1, 64, 333, 65, 190] * 22, gap=1),
        heads=(32, 8),
        dims=(128, 128),
        causal=True,
    ),
    Case(
        "stored-d128-batch",
        dense(11, 1001),
        heads=(24, 24),
        dims=(128, 128),
        causal=True,
        deterministic=True,
        softcap=20.0,
    ),
    Case("stored-short-pack", packed([700, 513, 90] * 6, gap=1), heads=(24, 12), dims=(256, 256)),
    Case("stored-split", dense(2, 3000), heads=(16, 4), dims=(256, 256), causal=True),
    Case("stored-parts", dense(3, 2001), heads=(18, 6), dims=(216, 211), deterministic=True),
    Case("stored-ids", segments(_RUNS, _RUNS[::-1]), causal=True, deterministic=True, **_D256),
    Case("stored-padded", padded(1500, [1500, 0, 641, 33, 1023]), heads=(32, 32), dims=(152, 160)),
    Case("stored-window", dense(3, 4099), window=(333, 70), heads=(32, 4), dims=(192, 192)),
    Case("stored-chunk", _PACK, chunk=1000, layout="bhsd", **_LATENT),
    Case("stored-cross", dense(5, 1111), dense(5, 2222), causal=True, **_LATENT),
    Case("stored-start", dense(5, 2222), dense(5, 1500), causal=True, align="start", **_D256),
    Case("stored-unseen", dense(5, 2222), dense(5, 1111), causal=True, **_D256),
    Case(
        "stored-other-ids",
        segments([(1, 3000), (2, 900), (4, 70), (0, 30)]),
        segments([(2, 2000), (0, 7), (3, 100), (1, 1700)]),
        heads=(32, 32),
        dims=(192, 128),
    ),
    Case("stored-options", _PACK, causal=True, softcap=3.0, alibi=0.25, dropout=0.25, **_D256),
    Case("stored-d384", _PACK, heads=(16, 8), dims=(376, 384), causal=True),
    Case("stored-d512", _PACK, heads=(16, 2), dims=(512, 512), causal=True, sink=5),
    Case("stored-latent", _PACK, heads=(16, 1), dims=(576, 512), values_in_keys=True, causal=True),
]

# dbias is summed from the stored dS.
_WINDOW = {"causal": True, "window": (511, 0)}
WITH_BIAS = [
    # Its rounds have 8, 12 and 12 heads.
    Case("stored-bias-groups", dense(16, 768), heads=(32, 8), dims=(128, 128), bias=Bias("hqk")),
    Case("stored-bias-fixed", dense(16, 700), bias=Bias("hqk", gradient=False), **_LATENT),
    Case(
        "stored-bias-window",
        dense(5, 2048),
        heads=(8, 8),
        dims=(128, 128),
        bias=Bias("hqk"),
        sink=5,
        **_WINDOW,
    ),
    Case(
        "stored-bias-own",
        dense(9, 601),
        dense(9, 1101),
        heads=(16, 16),
        dims=(128, 128),
        bias=Bias("bhqk", holes=0.2, hidden_rows=True),
    ),
    Case(
        "stored-bias-batch",
        dense(19, 520),
        heads=(16, 16),
        dims=(120, 120),
        bias=Bias("hqk", layout="sliced"),
        deterministic=True,
    ),
    # The kernel that sums dS looks up 32 batch rows at a time.
    Case(
        "stored-bias-long-batch", dense(67, 300), heads=(32, 32), dims=(128, 128), bias=Bias("hqk")
    ),
    Case(
        "stored-bias-unseen",
        dense(9, 1203),
        dense(9, 1000),
        heads=(16, 4),
        dims=(256, 256),
        bias=Bias("hqk", layout="transposed"),
        causal=True,
    ),
]

# The host offers it, and the planner keeps the two passes: dS does not fit, or documents are tiny.
TURNED_DOWN = [
    Case("stored-too-long", packed([7000, *[100] * 9]), heads=(8, 8), dims=(192, 128)),
    Case("stored-tiny-ids", segments([(n + 1, 9 + n % 30) for n in range(700)]), **_D256),
]
ALL = TAKEN + WITH_BIAS + TURNED_DOWN
DETERMINISTIC = [case.but(sink=5) for case in ALL if case.deterministic]
SANITIZED = [
    case for case in ALL if case.name in ("stored-pack", "stored-short-pack", "stored-bias-own")
]
