"""Problems in Transformer Engine's terms. The tables have the shapes and names of its own tests,
as of release 2.20."""

import dataclasses
import itertools
import random

from harness.bias import Bias
from harness.case import Case, Side, dense, padded


@dataclasses.dataclass(frozen=True)
class Config:
    name: str
    batch: int
    tokens: int
    heads: int
    dim: int
    _: dataclasses.KW_ONLY
    keys: int | None = None
    groups: int | None = None
    dim_v: int | None = None
    mask: str = "no_mask"
    window: tuple | None = None
    bias: str | None = None  # The axes of a post_scale_bias.
    softmax: str = "vanilla"
    format: str = "bshd"
    gaps: bool = False  # Whether there is padding between the documents of a pack.

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __str__(self):
        return f"{self.name}-{self.format}{'-gaps' * self.gaps}"

    def packed(self, gaps):
        mask = {"no_mask": "padding", "causal": "padding_causal"}.get(self.mask, self.mask)
        return self.but(format="thd", mask=mask, gaps=gaps)

    def shrunk(self, factor):
        """Lengths and windows over `factor`, if they are that long. Heads keep number and size."""

        def less(n):
            return n // factor if n and n >= factor else n

        window = self.window and tuple(map(less, self.window))
        return self.but(tokens=less(self.tokens), keys=less(self.keys), window=window)

    def case(self, multiple_of=1):
        """What the configuration means. A pack's slots are multiples of `multiple_of`."""
        draw = random.Random(self.name)

        def side(rows):
            if "padding" not in self.mask:
                return dense(self.batch, rows)
            lengths = [draw.randint(max(1, rows // 4), rows) for _ in range(self.batch)]
            if self.format != "thd":
                return padded(rows, lengths)
            slots = [n + self.gaps * draw.randint(1, 3) for n in lengths]
            slots = [-(-n // multiple_of) * multiple_of for n in slots]
            offsets = list(itertools.accumulate(slots, initial=0))
            return Side((offsets[-1],), offsets, lengths if self.gaps else None)

        return Case(
            self.name,
            side(self.tokens),
            self.keys and side(self.keys),
            heads=(self.heads, self.groups or self.heads),
            dims=(self.dim, self.dim_v or self.dim),
            causal="causal" in self.mask,
            align="start" if self.mask in ("causal", "padding_causal") else "end",
            window=self.window,
            bias=self.bias and Bias(self.bias),
            sink=None if self.softmax == "vanilla" else 3.0,
        )


MAX_LOGIT = [
    Config("max_logit_1", 1, 2048, 24, 128, keys=4096),
    Config("max_logit_2", 2, 2048, 24, 128, mask="causal"),
    Config("max_logit_3", 2, 1, 16, 128, keys=2048, mask="padding_causal"),
    Config("max_logit_4", 8, 128, 16, 192, keys=2048, bias="1hqk"),
    Config("max_logit_5", 8, 128, 16, 512, keys=2048, mask="causal", window=(20, 0)),
]

TOO_WIDE = Config("max_logit_6", 8, 1, 16, 1024, keys=2048)

SOFTMAX = [
    Config(f"softmax_{i}_{j}", 2, 2048, 64, 64, groups=8, mask=mask, window=window, softmax=softmax)
    for i, mask, window in [
        (1, "no_mask", None),
        (2, "causal", None),
        (3, "padding", None),
        (4, "causal", (128, 0)),
        (5, "padding_causal", (128, 0)),
    ]
    for j, softmax in enumerate(["vanilla", "off-by-one", "learnable"])
]

THD = [
    Config(f"layout_{i}_{j}", 2, 2048, heads, dim, mask=mask, window=window, format="thd", **more)
    for i, (mask, window) in enumerate(
        [
            ("padding", None),
            ("padding_causal", None),
            ("padding_causal_bottom_right", None),
            ("padding", (4, 4)),
            ("padding_causal", (4, 0)),
            ("padding_causal_bottom_right", (4, 0)),
        ]
    )
    for j, (heads, dim, more) in enumerate(
        [(16, 64, {}), (24, 128, {"groups": 1}), (24, 128, {"keys": 4096})]
    )
]

# It has one table for each of two back ends. Rows that both have are here once, under "fused".
CONTEXT_PARALLEL = [
    Config("flash_cp_1_2", 2, 4096, 12, 128, mask="causal", window=(512, 0)),
    Config("flash_cp_1_3", 2, 4096, 12, 128, window=(512, 512)),
    Config("flash_cp_2_1", 2, 4096, 12, 128, groups=2),
    Config("flash_cp_2_3", 2, 4096, 12, 128, groups=2, window=(512, 512)),
    Config("flash_cp_3_1", 2, 4096, 12, 192, dim_v=128),
    Config("flash_cp_3_2", 2, 4096, 12, 192, dim_v=128, mask="causal", window=(512, 0)),
    Config("flash_cp_3_3", 2, 4096, 12, 192, dim_v=128, window=(512, 512)),
    Config("fused_cp_1_0", 2, 4096, 12, 128, mask="causal"),
    Config("fused_cp_1_1", 2, 4096, 12, 128),
    Config("fused_cp_1_2", 2, 4096, 12, 128, mask="causal", bias="1hqk"),
    Config("fused_cp_1_3", 2, 4096, 12, 128, bias="1hqk"),
    Config("fused_cp_1_4", 2, 4096, 12, 128, bias="bhqk"),
    Config("fused_cp_1_5", 2, 4096, 12, 128, mask="causal", window=(512, 512)),
    Config("fused_cp_2_0", 2, 4096, 32, 128, groups=4, mask="causal"),
    Config("fused_cp_2_1", 2, 4096, 32, 128, mask="causal", window=(128, 0)),
    Config("fused_cp_2_2", 2, 4096, 12, 128, groups=2, mask="causal", bias="1hqk"),
    Config("fused_cp_2_3", 2, 4096, 12, 128, groups=2, mask="causal", bias="11qk"),
    Config("fused_cp_2_4", 2, 4096, 12, 128, groups=2, mask="causal", bias="111k"),
    Config("fused_cp_2_5", 2, 4096, 12, 128, groups=2, bias="1hqk"),
    Config("fused_cp_2_6", 2, 4096, 12, 128, groups=2, mask="causal", window=(512, 512)),
    Config("fused_cp_3_0", 2, 4096, 12, 128, dim_v=64, mask="causal"),
    Config("fused_cp_3_1", 2, 4096, 128, 192, dim_v=128, mask="causal"),
    Config("fused_cp_3_2", 2, 4096, 12, 128, dim_v=64, mask="causal", bias="1hqk"),
    Config("fused_cp_3_3", 2, 4096, 12, 128, dim_v=64, bias="1hqk"),
    Config("fused_cp_3_4", 2, 4096, 12, 128, dim_v=64, bias="b1qk"),
    Config("fused_cp_4_0", 2, 4096, 64, 64, groups=8, mask="causal"),
    Config("fused_cp_4_1", 2, 4096, 64, 64, groups=8, mask="causal", softmax="off-by-one"),
    Config("fused_cp_4_2", 2, 4096, 64, 64, groups=8, mask="causal", softmax="learnable"),
    Config("fused_cp_4_3", 2, 4096, 64, 64, mask="causal", window=(128, 0), softmax="learnable"),
    Config("fused_cp_5_0", 2, 1024, 16, 256, mask="causal"),
    Config("fused_cp_5_1", 2, 1024, 16, 256, mask="causal", window=(128, 0)),
]
