"""Turns the mask functions of transformers into options and spans, in place of a square mask."""

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from foveal.compat.transformers import _checks, _spans
from foveal.compat.transformers._documents import segment_ids, text_packing
from foveal.compat.transformers._introspection import (
    add_rule,
    never_calls_foveal,
    running_call,
)
from foveal.compat.transformers._mask import TREE, Mask
from foveal.torch._private import disable_dynamo

_PACKING = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", *TREE)


def describe(*, attention_mask: Tensor | Mask | None = None, **others: Any) -> Mask:
    """The function for `AttentionMaskInterface`."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    mask: Mask = _describe(attention_mask, **others)
    return mask


# Dynamo cannot look into a closure, and would take every mask for a custom one.
@disable_dynamo
def _describe(
    attention_mask: Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    **others: Any,
) -> Mask:
    sdpa_mask: Callable[..., Any] = masking_utils.sdpa_mask
    build_visible = functools.partial(
        sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        **others | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
    )
    config = others.get("config")  # The text's, even where a multimodal model makes the mask.
    call = running_call(config)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)

    def complete(mask: Mask) -> Mask:
        mask.shape = torch.Size((batch_size, 1, q_length, kv_length))
        mask.dtype = others.get("dtype", mask.dtype)
        mask.device = others.get("device", mask.device)
        if padding is not None:
            mask.real_keys = padding[:, kv_offset : kv_offset + kv_length]
        if call:
            _take_keywords(mask, call.keywords, config, causal)
        return mask

    mask = Mask()
    understood = add_rule(mask, mask_function)
    if mask.blocks is not None:  # They come with a causal rule and a window of their own.
        windows = mask.window is not None and mask.window_beside_blocks is not None
        understood, mask.causal = understood and not (mask.causal or windows), True
    causal = mask.causal
    layer = SimpleNamespace(config=config, is_causal=causal)
    # A static cache has unused keys after the last query, and may count them on the device.
    ends_meet = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if mask.chunk is not None:  # Chunks are counted from the first token, so it must be a query.
        understood = understood and ends_meet and bool(q_offset == 0)
    understood = understood and (ends_meet or not (causal or mask.window is not None))
    if not (understood and _add_blocks(layer, complete(mask), kv_offset)):
        mask = complete(Mask())
        mask.visible = build_visible()
        mask.fills_cache = 1 < q_length < kv_length and q_offset == 0
    in_booleans = causal and mask.visible is not None and q_length < kv_length
    mask.loses_first_keys = in_booleans or kv_offset > 0
    if any(name in (mask.keywords or {}) for name in TREE):
        _spans.follow_tree(mask)
    if mask.real_keys is not None and mask.visible is None:
        mask.may_have_holes = mask.is_tree or _may_have_holes(mask.real_keys)
        if mask.may_have_holes:
            _spans.hide_holes(mask, mask.real_keys)

    if call:
        _checks.check_call(call, config, mask, causal, q_offset - kv_offset)
        if call.keywords.get("cp") is None and not (mask.is_tree or never_calls_foveal(call.model)):
            # From a copy, since a cycle would keep the tensor until the next garbage collection.
            build = functools.partial(_eager_mask, layer, copy.copy(mask), build_visible)
            mask.build = functools.cache(build)
    return mask


def _add_blocks(layer: object, mask: Mask, first_key: int) -> bool:
    """False if the mask has blocks that only booleans can express."""
    if mask.blocks is None:
        return True
    batch_size, _, queries, keys = mask.shape
    ids = mask.blocks[:batch_size, first_key : first_key + keys].to(mask.device)
    if ids.shape != (batch_size, keys) or queries > keys:
        return False
    documents = segment_ids(layer, mask.blank(2), mask.blank(3), mask, mask.keywords or {})
    return _spans.show_blocks(mask, ids, None if documents is None else documents[1])


def _take_keywords(mask: Mask, given: dict[str, Any], config: Any, causal: bool) -> None:
    # Of two sequences, nothing says which one the packing describes.
    crosses = not causal and given.get("encoder_hidden_states") is not None
    names = (
        ("cp",) if crosses or getattr(config, "is_encoder_decoder", False) else ("cp", *_PACKING)
    )
    mask.keywords = {name: given[name] for name in names if given.get(name) is not None}
    mask.keywords = text_packing(config, causal, mask.keywords)
    numbers, (batch_size, _, q_length, _) = given.get("attention_mask"), mask.shape
    if len(names) > 1 and isinstance(numbers, Tensor) and numbers.dtype is not torch.bool:
        mask.numbers = numbers if numbers.shape == (batch_size, q_length) else None


def _eager_mask(layer: object, mask: Mask, build_visible: Callable[[], Tensor]) -> Tensor:
    """The tensor that eager attention would get, with the batch's documents kept apart."""
    visible = build_visible() if mask.visible is None else mask.visible
    if ids := segment_ids(layer, mask.blank(2), mask.blank(3), mask, mask.keywords or {}):
        queries, keys = ids[0][:, None, :, None], ids[1][:, None, None]
        visible = visible & ((queries == keys) | (queries == 0))
    hidden = visible.new_full(mask.shape, torch.finfo(mask.dtype).min, dtype=mask.dtype)
    return hidden.masked_fill_(visible, 0)


def _may_have_holes(real: Tensor) -> bool:
    # Holes need spans, which slow every layer: one read per batch is the cheaper of the two.
    if is_tracing(real):
        return True
    starts = real & ~torch.nn.functional.pad(real, (1, 0))[:, :-1]
    return bool((starts.sum(-1) > 1).any())
