"""Turns the mask functions of transformers into options, so that no square mask is built."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from foveal.compat.transformers._call import keywords_of

_PACKING = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")
_NO_TENSOR = (
    'this model treats its mask as a tensor, which attn_implementation="foveal" never builds; '
    "expected a model that leaves its mask to AttentionInterface. Use another attn_implementation"
)


class Mask:
    """What a model hands to its layers in place of a mask tensor.

    A layer that does its own attention fails on it, where `None` would show that layer every key.
    """

    # Like a finished mask. `generate` builds those of a static cache ahead of the model.
    ndim = 4

    def __init__(self) -> None:
        self.causal = False
        self.window: tuple[int, int] | None = None
        self.chunk: int | None = None  # The size of the pieces that each document is cut into.
        self.documents: Tensor | None = None  # [B, S], counted from 0.
        self.real_keys: Tensor | None = None  # [B, Sk]
        self.may_have_holes = False  # Whether a row's real keys may be more than one run.
        self.visible: Tensor | None = None  # [B, 1, Sq, Sk], where the options cannot say it.
        self.fills_cache: bool | Tensor = False  # Whether the queries are a static cache's first.
        self.keywords: dict[str, Any] | None = None  # The model's, as its layers may drop them.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_TENSOR)

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise TypeError(_NO_TENSOR)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(_NO_TENSOR)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = __lt__ = __gt__ = __getitem__ = _refuse


def describe(*, attention_mask: Tensor | Mask | None = None, **others: Any) -> Mask:
    """The function for `AttentionMaskInterface`."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    mask: Mask = _describe(attention_mask, **others)
    return mask


# Dynamo cannot look into a closure, and would take every mask for a custom one.
@_disable_dynamo
def _describe(
    attention_mask: Tensor | None,
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    **others: Any,
) -> Mask:
    mask = Mask()
    understood = _add_rule(mask, mask_function)
    keywords = _keywords(others.get("config"), mask.causal)
    # A static cache has unused keys after the last query, and may count them on the device.
    ends_meet = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if mask.chunk is not None:  # Chunks are counted from the first token, so it must be a query.
        understood = understood and ends_meet and bool(q_offset == 0)
    if not understood or (not ends_meet and (mask.causal or mask.window is not None)):
        mask = Mask()
        spelled_out: Callable[..., Any] = masking_utils.sdpa_mask
        mask.visible = spelled_out(
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            **others | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        )
        mask.fills_cache = 1 < q_length < kv_length and q_offset == 0
    mask.keywords = keywords
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        mask.real_keys = padding[:, kv_offset : kv_offset + kv_length]
        mask.may_have_holes = mask.visible is None and _may_have_holes(mask.real_keys)
    return mask


def _keywords(config: object, causal: bool) -> dict[str, Any] | None:
    given = keywords_of(config)
    if given is None:
        return None
    # Of two sequences, nothing says which one the packing describes.
    crosses = not causal and given.get("encoder_hidden_states") is not None
    packing = () if crosses or getattr(config, "is_encoder_decoder", False) else _PACKING
    return {name: given[name] for name in ("cp", *packing) if given.get(name) is not None}


def _add_rule(mask: Mask, function: Any) -> bool:
    """Narrows `mask` by one of the library's own mask functions. Any other gives False.

    They are closures, so their name and their cells are all that says what they do.
    """
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return False
    maker: str = function.__qualname__.partition(".")[0]
    if maker == "and_masks":
        return all(_add_rule(mask, part) for part in _cell(function, "mask_functions"))
    if maker == "remap_positions_for_packed_sequence":
        # Each rule here already applies to every document on its own.
        return _add_rule(mask, _cell(function, "mask_function"))
    if maker == "causal_mask_function":
        mask.causal = True
    elif maker == "sliding_window_overlay" and mask.window is None:
        mask.window = (_cell(function, "sliding_window") - 1, -1)
    elif maker == "sliding_window_bidirectional_overlay" and mask.window is None:
        mask.window = (_cell(function, "sliding_window"),) * 2
    elif maker == "chunked_overlay" and mask.chunk is None:
        mask.chunk = _cell(function, "chunk_size")
    elif maker == "packed_sequence_mask_function" and mask.documents is None:
        mask.documents = _cell(function, "packed_sequence_mask")
    else:
        return maker == "bidirectional_mask_function"
    return True


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _may_have_holes(real: Tensor) -> bool:
    # Holes need a bias, which slows every layer: one read per batch is the cheaper of the two.
    if is_tracing(real):
        return True
    starts = real & ~torch.nn.functional.pad(real, (1, 0))[:, :-1]
    return bool((starts.sum(-1) > 1).any())
