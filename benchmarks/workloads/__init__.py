"""What is timed: the problems of each suite, and their floor."""

import json
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from pathlib import Path

# What an H200 sustains on a large bf16 GEMM and on a large copy.
PEAK_FLOPS = 790e12
PEAK_BYTES_PER_SECOND = 4.3e12

_DEFINITIONS = json.loads(Path(__file__).with_name("workloads.json").read_text())
_PACK_TOKENS = 32768

# How often `random` draws each head size and each number of query heads per key head.
_HEAD_SIZE_WEIGHTS = (
    dict.fromkeys(range(16, 257, 8), 1)
    | dict.fromkeys((40, 48, 88, 112, 160), 3)
    | {32: 6, 64: 40, 72: 6, 80: 10, 96: 10, 128: 60, 192: 10, 256: 10}
)
_GROUP_WEIGHTS = dict.fromkeys(range(1, 17), 1) | {1: 20, 2: 5, 3: 2, 4: 10, 7: 2, 8: 10, 16: 3}
_RANDOM_FLOOR_MS = (0.05, 1.2)


@dataclass(frozen=True)
class Workload:
    """One attention problem."""

    name: str
    lengths: tuple[int, ...]  # Of each document of a pack, or each row of a batch.
    packed: bool
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    causal: bool = True
    window: int | None = None  # Earlier keys that a causal query sees, beside its own.
    sink: bool = False
    max_logit: bool = False
    deterministic: bool = False
    dropout: float = 0.0
    bias: bool = False  # One matrix per head, shared by the batch, with its gradient.
    softcap: float | None = None
    key_length: int | None = None  # Of each row of a batch, for cross-attention.
    forward_only: bool = False
    # The form in which Foveal gets a pack. Peers always get `cu_seqlens` and no padding.
    segment_ids: bool = False
    # As a padded batch with rows this long. Without `segment_ids`, each holds one document.
    row_length: int | None = None
    mask: str = ""  # One of `masks.MASKS`.
    values_in_keys: bool = False  # Foveal gets `v=None`, and peers a view of k.
    select: str = ""  # One of `selections.SELECTIONS`.
    independent: bool = False  # Whether each of its lists is a uniform draw of its own.

    def __post_init__(self) -> None:
        if self.key_length and (self.packed or self.causal or self.bias or self.dropout):
            raise ValueError("key_length needs a batch without causal masking, bias or dropout")
        if (self.segment_ids or self.row_length) and not self.packed:
            raise ValueError("segment_ids and row_length need a pack")
        if self.row_length and (self.bias or self.dropout):
            raise ValueError("row_length takes no bias or dropout")
        if self.mask and (self.window is not None or self.key_length or self.row_length):
            raise ValueError("mask takes no window, key_length or row_length")
        if self.select and (
            self.packed or self.lengths[1:] or self.mask or self.window is not None
        ):
            raise ValueError("select needs a batch of one row, without mask or window")
        if self.values_in_keys and self.row_length:
            raise ValueError("values_in_keys takes no row_length")

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def token_shape(self) -> tuple[int, ...]:
        """The axes of q before the heads."""
        return (self.tokens,) if self.packed else (len(self.lengths), self.lengths[0])

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return (self.key_length,) * len(self.lengths) if self.key_length else self.lengths

    @property
    def key_shape(self) -> tuple[int, ...]:
        """The axes of k and v before the heads."""
        return (len(self.lengths), self.key_length) if self.key_length else self.token_shape

    @property
    def qkv_elements(self) -> int:
        keys = sum(self.key_lengths)
        columns = self.dim + (0 if self.values_in_keys else self.dim_v)
        return self.tokens * self.heads * self.dim + keys * self.kv_heads * columns

    def visible_pairs(self) -> int:
        """How many (query, key) pairs one head scores, without `mask` and `select`."""
        if not self.causal:
            return sum(length * (self.key_length or length) for length in self.lengths)
        pairs = 0
        for length in self.lengths:
            reach = length if self.window is None else min(length, self.window + 1)
            pairs += length * reach - reach * (reach - 1) // 2
        return pairs

    def floor_ms(self, pairs: float | None = None) -> float:
        """The least time of the timed passes in bf16: the larger of arithmetic and traffic.

        Under a mask or a selection, `pairs` replaces `visible_pairs()`.
        """
        # Two GEMMs in the forward and five in the backward, four of the seven over `dim`.
        depth = self.dim + self.dim_v if self.forward_only else 4 * self.dim + 3 * self.dim_v
        flop = 2 * (self.visible_pairs() if pairs is None else pairs) * self.heads * depth
        # Each pass touches q, k, v and out once, and the backward their gradients too.
        touches = 1 if self.forward_only else 3
        traffic = touches * 2 * (self.qkv_elements + self.tokens * self.heads * self.dim_v)
        return 1e3 * max(flop / PEAK_FLOPS, traffic / PEAK_BYTES_PER_SECOND)


def _listed(key: str) -> list[Workload]:
    """One of the lists of rows in workloads.json."""
    return [
        Workload(
            name=row["name"],
            lengths=tuple(
                _DEFINITIONS["packs"][row["pack"]]
                if "pack" in row
                else [row["seqlen"]] * row["batch"]
            ),
            packed="pack" in row,
            heads=row["heads"],
            kv_heads=row["kv_heads"],
            dim=row["dim"],
            dim_v=row.get("dim_v", row["dim"]),
            causal=row["causal"],
            window=row["window"][0] if "window" in row else None,
            sink=row.get("sink", False),
            max_logit=row.get("max_logit", False),
            deterministic=row.get("deterministic", False),
            dropout=row.get("dropout", 0.0),
            bias=row.get("bias", False),
            softcap=row.get("softcap"),
            key_length=row.get("kv_seqlen"),
            forward_only=row.get("forward_only", False),
            segment_ids=row.get("segment_ids", False),
            mask=row.get("mask", ""),
            select=row.get("select", ""),
            values_in_keys=row.get("values_in_keys", False),
        )
        for row in _DEFINITIONS[key]
    ]


def model_workloads() -> list[Workload]:
    return _listed("workloads")


def selected_workloads() -> list[Workload]:
    """Each row, and then its worst case for kernels that share keys between queries."""
    return [
        each
        for one in _listed("selected")
        for each in (one, replace(one, name=f"{one.name}-independent", independent=True))
    ]


def _first_tokens(lengths: list[int], tokens: int) -> tuple[int, ...]:
    kept: list[int] = []
    for length in lengths:
        if tokens > 0:
            kept.append(min(length, tokens))
        tokens -= length
    return tuple(kept)


def web_pack(tokens: int) -> tuple[int, ...]:
    """The `web` pack, repeated or cut to this size."""
    return _first_tokens(_DEFINITIONS["packs"]["web"] * math.ceil(tokens / _PACK_TOKENS), tokens)


def _log_normal_pack(seed: int, median: int, sigma: float) -> tuple[int, ...]:
    draw = random.Random(seed).lognormvariate
    lengths = [math.ceil(draw(math.log(median), sigma)) for _ in range(2000)]
    return _first_tokens(lengths, _PACK_TOKENS)


def _skewed_pack() -> tuple[int, ...]:
    """One document of 30,000 tokens in the middle of 500 that average 71."""
    short_tokens = 2 * _PACK_TOKENS - 30000
    cuts = [0, *sorted(random.Random(0).sample(range(1, short_tokens), 499)), short_tokens]
    short = [end - start for start, end in pairwise(cuts)]
    return (*short[:250], 30000, *short[250:])


def sweep_workloads() -> list[Workload]:
    """Causal problems that leave a Llama-like one along one axis at a time."""
    dense = Workload("", (8192, 8192), False, heads=32, kv_heads=8, dim=128, dim_v=128)
    pack = replace(dense, lengths=tuple(_DEFINITIONS["packs"]["web"]), packed=True)
    dense_d64, pack_d64 = (replace(base, heads=64, dim=64, dim_v=64) for base in (dense, pack))
    return [
        replace(dense, name="length-512", lengths=(512,) * 32),
        replace(dense_d64, name="length-1k-d64", lengths=(1024,) * 16),
        replace(dense, name="length-2k", lengths=(2048,) * 8),
        # The longest rows have fewer heads, to keep a call well under a second.
        replace(dense_d64, name="length-16k-d64", lengths=(16384,), heads=16, kv_heads=2),
        replace(dense, name="length-32k", lengths=(32768,), heads=8, kv_heads=2),
        replace(dense, name="length-128k", lengths=(131072,), heads=4, kv_heads=1),
        replace(pack, name="group-1", kv_heads=32),
        replace(pack, name="group-4"),
        replace(pack, name="group-5", heads=40),
        replace(pack, name="group-8", kv_heads=4),
        replace(pack, name="group-16", kv_heads=2),
        replace(pack_d64, name="group-5-d64", heads=40),
        replace(pack_d64, name="group-8-d64"),
        *(replace(dense, name=f"window-{n}", window=n - 1) for n in (128, 512, 1024, 4096)),
        *(replace(dense_d64, name=f"window-{n}-d64", window=n - 1) for n in (256, 2048)),
        replace(pack, name="pack-web", lengths=_log_normal_pack(1, 750, 1.1)),
        replace(pack, name="pack-chat", lengths=_log_normal_pack(2, 200, 0.8)),
        replace(pack_d64, name="pack-web-d64", lengths=_log_normal_pack(3, 750, 1.1)),
        replace(pack_d64, name="pack-chat-d64", lengths=_log_normal_pack(4, 200, 0.8)),
        replace(pack, name="pack-skewed", lengths=_skewed_pack(), heads=16, kv_heads=4),
    ]


def _random_documents(rng: random.Random, base: Workload) -> Workload:
    """`base` as a batch or a pack, in one of the forms of boundaries, which its name states."""
    tokens = rng.choice((4096, 8192, 16384, 32768, 65536))
    length = rng.choice((256, 512, 577, 729, 1024, 1500, 2048, 3072, 4096, 8192, 16384))
    batch = max(1, tokens // length)
    form = rng.choices(("batch", "padded", "pack", "pack-ids", "batch-ids"), (8, 2, 5, 3, 2))[0]
    if form == "batch":
        return replace(base, name=f"batch-{batch}x{length}", lengths=(length,) * batch)

    def documents(total: int) -> tuple[int, ...]:
        drawn = [8 + int(rng.lognormvariate(math.log(median), 1)) for _ in range(total // 8 + 1)]
        return _first_tokens(drawn, total)

    median = rng.choice((100, 250, 750, 2000))
    base = replace(base, packed=True, segment_ids=form.endswith("ids"))
    if form.startswith("pack"):
        lengths = documents(tokens)
        return replace(base, name=f"{form}-{len(lengths)}in{tokens}", lengths=lengths)
    if form == "padded":
        lengths = tuple(rng.randint(length // 2, length) for _ in range(batch))
    else:
        lengths = tuple(n for _ in range(batch) for n in documents(length))
    return replace(base, name=f"{form}-{batch}x{length}", lengths=lengths, row_length=length)


def _random_workload(rng: random.Random, index: int) -> Workload:
    dim, group = (
        rng.choices(list(weights), list(weights.values()))[0]
        for weights in (_HEAD_SIZE_WEIGHTS, _GROUP_WEIGHTS)
    )
    latent = dim == 192 and rng.random() < 0.7  # MLA has narrower values, and no groups.
    dim_v, group = (128, 1) if latent else (dim, group)
    causal, deterministic = rng.random() < 0.7, rng.random() < 0.2
    window = rng.choice((128, 256, 512, 1024, 4096)) if causal and rng.random() < 0.3 else None
    # Only the sizes are drawn again, so that the limits on time leave the weights above alone.
    while True:
        kv_heads = rng.choice((4, 8, 12, 16, 20, 24, 32) if group == 1 else (1, 2, 4, 8))
        heads = group * kv_heads
        one = _random_documents(rng, Workload("", (), False, heads, kv_heads, dim, dim_v, causal))
        one = replace(one, window=window and window - 1, deterministic=deterministic)
        # Below a head size of 64 the softmax sets the time, which the floor does not count.
        floor_ms = replace(one, dim=max(dim, 64), dim_v=max(dim_v, 64)).floor_ms()
        if _RANDOM_FLOOR_MS[0] <= floor_ms <= _RANDOM_FLOOR_MS[1] and (
            heads <= 64 and (window or 0) < max(one.lengths)
        ):
            break
    mask = f"window{window}" if window else "causal" if causal else "full"
    name = f"{index}-d{dim}{'v128' * latent}-h{heads}on{kv_heads}-{one.name}-{mask}"
    return replace(one, name=name + "-deterministic" * deterministic)


def random_workloads(seed: int = 0, count: int = 60) -> list[Workload]:
    """Realistic shapes of at most a few milliseconds. A larger count extends the same list."""
    rng = random.Random(seed)
    return [_random_workload(rng, index) for index in range(count)]


def cpu_workloads() -> list[Workload]:
    dense = Workload("cpu-causal-2k", (2048,), False, heads=8, kv_heads=8, dim=64, dim_v=64)
    chat = _first_tokens(_DEFINITIONS["packs"]["chat"], 4096)
    return [dense, replace(dense, name="cpu-chat-4k", lengths=chat, packed=True)]


def matching(offered: Iterable[Workload], patterns: Sequence[str]) -> list[Workload]:
    """Those that `--rows` selects. Raises ValueError for a pattern that selects none."""
    workloads = list(offered)
    names = dict.fromkeys(one.name for one in workloads)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"--rows has {pattern!r}, which matches none of {', '.join(names)}")
    return [one for one in workloads if any(fnmatchcase(one.name, x) for x in patterns)]


SUITES: dict[str, Callable[[], list[Workload]]] = {
    "models": model_workloads,
    "breadth": partial(_listed, "breadth"),
    "small": partial(_listed, "small"),
    "masks": partial(_listed, "masks"),
    "selected": selected_workloads,
    "wide": partial(_listed, "wide"),
    "random": random_workloads,
    "sweep": sweep_workloads,
    "overheads": model_workloads,
    "cpu": cpu_workloads,
}
