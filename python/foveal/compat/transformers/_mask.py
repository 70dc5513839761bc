"""`Mask`: what a model hands to its layers in place of a `[B, 1, Sq, Sk]` tensor."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal.torch import Spans

TREE = ("tree_cu_seqlens_q", "tree_segment_parents")  # TRL's keywords for a tree of segments.
_NO_TENSOR = (
    'this model treats its mask as a tensor, which attn_implementation="foveal" builds neither '
    "beside cp or a tree, nor for a model that bypasses AttentionInterface. Use another "
    "attn_implementation"
)


class Mask:
    """A mask as options of `attention`.

    Model code that computes with it gets eager attention's tensor, which is built only then.
    """

    ndim = 4  # Like a finished mask. `generate` builds those of a static cache ahead of the model.

    def __init__(self) -> None:
        self.shape, self.dtype, self.device = torch.Size(), torch.float32, torch.device("cpu")
        self.causal = False
        self.sees_ahead = False  # Whether `spans` take the place of `causal`, and show more.
        self.window: tuple[int, int] | None = None
        self.chunk: int | None = None
        self.documents: Tensor | None = None  # [B, S]: each token's document, counted from 0.
        self.numbers: Tensor | None = None  # [B, S]: `attention_mask` before its cast to bool.
        self.real_keys: Tensor | None = None  # [B, Sk]: False on padding.
        self.may_have_holes = False  # Whether a row's real keys may be more than one run.
        self.blocks: Tensor | None = None  # The library's `block_sequence_ids`.
        self.window_beside_blocks: int | None = None  # Unlike `window`, it does not cut a block.
        self.is_tree = False  # Whether `spans` take the place of documents.
        self.spans: Spans[Tensor] | None = None
        self.visible: Tensor | None = None  # [B, 1, Sq, Sk], where nothing else can express it.
        self.fills_cache: bool | Tensor = False  # Whether the queries are a static cache's first.
        # Whether a cache has dropped first keys, or booleans hide where its documents start.
        self.loses_first_keys = False
        self.dropped_queries = 0  # How many first queries the model has sliced off.
        self.keywords: dict[str, Any] | None = None  # The model's, as its layers may drop them.
        self.build: Callable[[], Tensor] | None = None  # Makes the tensor, where that is allowed.

    def tensor(self, error: type[Exception] = TypeError) -> Tensor:
        if self.build is None:
            raise error(_NO_TENSOR)
        return self.build()[:, :, self.dropped_queries :]

    def set_spans(self, spans: Spans[Tensor], first_query: int = 0) -> None:
        """`spans` may describe earlier queries than this mask has."""
        query, key = spans
        if first_query:
            query = None if query is None else query[:, first_query:]
            key = None if key is None else key - first_query
        self.spans = Spans(query, key)

    def argument(self, device: torch.device) -> Spans[Tensor] | Tensor | None:
        """`attention`'s `mask`."""
        if self.spans is not None:
            return Spans(*(None if x is None else x.to(device) for x in self.spans))
        if self.visible is not None and self.visible.dtype is torch.bool:
            return self.visible.to(device)
        return None

    def blank(self, axis: int) -> Tensor:
        """An empty `[B, S, 0]` tensor, with the queries' length (axis 2) or the keys' (axis 3)."""
        return torch.empty(self.shape[0], self.shape[axis], 0, device=self.device)

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(AttributeError), name)

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """Device maps move every argument of a layer. `attend` moves the parts by itself."""
        casts = any(isinstance(x, (torch.dtype, Tensor)) for x in (*args, *kwargs.values()))
        return self.tensor().to(*args, **kwargs) if casts else self

    def __getitem__(self, index: Any) -> "Mask | Tensor":
        """Keeping the last queries, as layers that share earlier keys do, needs no tensor."""
        if isinstance(index, tuple) and all(isinstance(part, slice) for part in index):
            whole = [range(length) for length in self.shape]
            kept = [
                axis[part] for axis, part in zip(whole, (*index, *[slice(None)] * 4), strict=False)
            ]
            first = kept[2].start
            if kept == [*whole[:2], whole[2][first:], whole[3]]:
                mask = copy.copy(self)
                mask.dropped_queries += first
                mask.shape = torch.Size(map(len, kept))
                mask.visible = None if self.visible is None else self.visible[:, :, first:]
                if self.spans is not None:
                    mask.set_spans(self.spans, first)
                return mask
        return self.tensor()[index]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*_built(args), **{name: _built(x) for name, x in (kwargs or {}).items()})


def _built(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_built, x))
    return x.tensor() if isinstance(x, Mask) else x


def _operator(name: str) -> Callable[..., Any]:
    def apply(mask: Mask, *others: object) -> Any:
        if not all(isinstance(x, (Tensor, Mask, int, float)) for x in others):
            return NotImplemented
        return getattr(mask.tensor(), name)(*_built(others))

    return apply


for (
    _name
) in "add radd sub rsub mul rmul truediv neg and rand or ror invert eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _operator(f"__{_name}__"))
