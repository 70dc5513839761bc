"""QK-Clip's rules, free of any framework: which rows of a projection take how much of a factor."""

import enum
import math
import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple


class Share(enum.IntEnum):
    """What a row is multiplied by, as the power of sqrt(g)."""

    NONE = 0
    HALF = 1
    ALL = 2


class Run(NamedTuple):
    """Consecutive rows that take the same share of one query head's factor."""

    rows: int
    share: Share
    head: int = 0


def check_threshold(threshold: float) -> float:
    if isinstance(threshold, bool) or not isinstance(threshold, numbers.Real):
        raise TypeError(f"threshold must be a number, got {threshold!r}")
    if math.isnan(threshold) or threshold <= 0:
        raise ValueError(f"threshold must be positive (inf clips nothing), got {threshold!r}")
    return float(threshold)


def check_integer(argument: str, value: int, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{argument} must be at least {least}, got {value}")


@dataclass(frozen=True)
class Geometry:
    """The head counts and sizes of one attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    latent_rope_dim: int

    def __post_init__(self) -> None:
        for argument in ("heads", "kv_heads", "head_dim", "value_dim"):
            check_integer(argument, getattr(self, argument), 1)
        check_integer("latent_rope_dim", self.latent_rope_dim, 0)
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads={self.heads}, got {self.kv_heads}")
        if self.latent_rope_dim >= self.head_dim:
            raise ValueError(
                f"latent_rope_dim must be less than head_dim={self.head_dim}, which includes it, "
                f"got {self.latent_rope_dim}"
            )


def map_rows(
    geometry: Geometry, given: Collection[str], layout: str | None
) -> dict[str, list[Run]]:
    """The rows, in order, of each projection named in `given`: "q", "k", "kv" or "qkv"."""
    _check_projections(given, layout)
    group = geometry.heads // geometry.kv_heads
    key_dim = geometry.head_dim - geometry.latent_rope_dim
    # Scaling a key that several heads share would change the logits of them all.
    own_key = group == 1 and set(given) != {"q"}

    def part(kind: str, kv_head: int) -> list[Run]:
        if kind == "v":
            return [Run(geometry.value_dim, Share.NONE)]
        if kind == "k":
            return [Run(key_dim, Share.HALF, kv_head) if own_key else Run(key_dim, Share.NONE)]
        runs = []
        for head in range(kv_head * group, (kv_head + 1) * group):
            runs.append(Run(key_dim, Share.HALF if own_key else Share.ALL, head))
            runs.append(Run(geometry.latent_rope_dim, Share.ALL, head))
        return runs

    def projection(kinds: str) -> list[Run]:
        kv_heads = range(geometry.kv_heads)
        if layout == "interleaved":
            return [run for kv_head in kv_heads for kind in kinds for run in part(kind, kv_head)]
        return [run for kind in kinds for kv_head in kv_heads for run in part(kind, kv_head)]

    return {kinds: projection(kinds) for kinds in given}


def _check_projections(given: Collection[str], layout: str | None) -> None:
    if set(given) not in ({"q"}, {"q", "k"}, {"q", "kv"}, {"qkv"}):
        raise ValueError(
            "the projections must be q and k, q and kv, q alone or qkv alone, "
            f"got {' and '.join(given) or 'none'}"
        )
    fused = "kv" in given or "qkv" in given
    # Both layouts have the same shape, so a wrong default would go unnoticed.
    if fused and layout not in ("stacked", "interleaved"):
        raise ValueError(
            "layout must say how a fused projection's rows are ordered: 'stacked' (all queries, "
            f"all keys, all values) or 'interleaved' (the same for each key head), got {layout!r}"
        )
    if not fused and layout is not None:
        raise ValueError(f"layout describes kv or qkv and must be None without one, got {layout!r}")
