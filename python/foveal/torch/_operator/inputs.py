"""The operator's tensors by name."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from foveal._arguments import Options


class Inputs(NamedTuple):
    """C++ reads them by name, and the operator's schema follows from them."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    sink: Tensor | None = None
    bias: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None
    segment_ids_q: Tensor | None = None
    segment_ids_k: Tensor | None = None
    alibi: Tensor | None = None
    device_seed: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    mask: Tensor | None = None
    mask_query: Tensor | None = None
    mask_key: Tensor | None = None
    select_indices: Tensor | None = None

    @property
    def token_axis(self) -> int:
        return self.q.ndim - 3

    @property
    def operands(self) -> dict[str, Tensor]:
        """q, k and v, if there is one."""
        return {"q": self.q, "k": self.k} | ({} if self.v is None else {"v": self.v})

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        """With each of the operands changed."""
        v = None if self.v is None else change(self.v)
        return self._replace(q=change(self.q), k=change(self.k), v=v)

    def value_size(self, options: Options) -> int:
        if self.v is not None:
            return self.v.shape[-1]
        return self.k.shape[-1] if options.value_dim is None else options.value_dim


# Exported programs list the operator's arguments by position. So the tensors and the options that
# were released first stay in front, and those that came later follow.
FIRST_TENSORS = Inputs._fields.index("mask")
_FIRST_OPTIONS = Options._fields.index("raw_max_logit") + 1
_LATER = FIRST_TENSORS + _FIRST_OPTIONS
_LATER_OPTIONS = len(Inputs._fields) + _FIRST_OPTIONS


def flatten(inputs: Sequence[Any], options: Sequence[Any]) -> tuple[Any, ...]:
    """In the order of the operator's arguments."""
    return (
        *inputs[:FIRST_TENSORS],
        *options[:_FIRST_OPTIONS],
        *inputs[FIRST_TENSORS:],
        *options[_FIRST_OPTIONS:],
    )


def unflatten(flat: Sequence[Any]) -> tuple[Inputs, Options]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    return (
        Inputs(*flat[:FIRST_TENSORS], *flat[_LATER:_LATER_OPTIONS]),
        Options(*flat[FIRST_TENSORS:_LATER], *flat[_LATER_OPTIONS:]),
    )


FLAT_NAMES = flatten(Inputs._fields, Options._fields)
Results: TypeAlias = tuple[Tensor, Tensor, Tensor]  # out, lse and max_logit.
Attend: TypeAlias = Callable[[Inputs, Options], Results]
