"""The enumerations that the functions take. A member's value is what the Flax module calls it."""

from enum import Enum
from typing import TypeVar


class AttnBiasType(Enum):
    NO_BIAS = "no_bias"
    PRE_SCALE_BIAS = "pre_scale_bias"
    POST_SCALE_BIAS = "post_scale_bias"


class AttnMaskType(Enum):
    NO_MASK = "no_mask"
    PADDING_MASK = "padding"
    CAUSAL_MASK = "causal"
    PADDING_CAUSAL_MASK = "padding_causal"
    CAUSAL_BOTTOM_RIGHT_MASK = "causal_bottom_right"
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = "padding_causal_bottom_right"


class AttnSoftmaxType(Enum):
    VANILLA_SOFTMAX = "vanilla"
    OFF_BY_ONE_SOFTMAX = "off_by_one"
    LEARNABLE_SOFTMAX = "learnable"


class QKVLayout(Enum):
    BS3HD = "bs3hd"
    BSHD_BS2HD = "bshd_bs2hd"
    BSHD_BSHD_BSHD = "bshd_bshd_bshd"
    T3HD = "t3hd"
    THD_T2HD = "thd_t2hd"
    THD_THD_THD = "thd_thd_thd"

    def is_thd(self) -> bool:
        return self.value.startswith("t")


class CPStrategy(Enum):
    DEFAULT = "default"
    ALL_GATHER = "all_gather"
    RING = "ring"


class ReorderStrategy(Enum):
    DualChunkSwap = "dual_chunk_swap"
    Striped = "striped"


_Kind = TypeVar("_Kind", bound=Enum)


def read_kind(name: str, given: object, kind: type[_Kind]) -> _Kind:
    """Takes a member, or its value in either case, with its words in any order."""
    text = str(given.value if isinstance(given, kind) else given).lower()
    words = sorted(text.replace("allgather", "all_gather").split("_"))
    for member in kind:
        if sorted(member.value.split("_")) == words:
            return member
    values = [member.value for member in kind]
    raise ValueError(f"{name} is {given!r}; expected Foveal's {kind.__name__}, or one of {values}")
