"""Finds a batch's documents in whichever form they reach a layer. Nothing here reads a device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from foveal.compat.transformers._introspection import attends_over_text, crosses
from foveal.compat.transformers._mask import TREE, Mask


def text_packing(config: object, in_decoder: bool, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, without offsets, `seq_idx` and a tree if the layer's tokens are not the text's."""
    names = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", *TREE)
    if all(given.get(name) is None for name in names) or attends_over_text(config, in_decoder):
        return dict(given)
    return {name: x for name, x in given.items() if name not in names}


def segment_ids(
    module: object, q: Tensor, k: Tensor, mask: Mask, given: Mapping[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """The ids of the queries and of the keys, from the packing and the padding together."""
    if mask.is_tree:
        return None
    if not mask.dropped_queries:
        return _segment_ids(module, q, k, mask, given)
    # The packing still describes the queries that the model has sliced off.
    whole = q.new_empty(len(q), mask.dropped_queries + q.shape[1], 0)
    ids = _segment_ids(module, whole, k, mask, given)
    return None if ids is None else (ids[0][:, mask.dropped_queries :], ids[1])


def _segment_ids(
    module: object, q: Tensor, k: Tensor, mask: Mask, given: Mapping[str, Any]
) -> tuple[Tensor, Tensor] | None:
    real = None if mask.real_keys is None else mask.real_keys.to(q.device)
    causal = mask.causal or (mask.visible is not None and getattr(module, "is_causal", False))
    one_sequence = q.shape[1] == k.shape[1] and (causal or not crosses(module))
    given = text_packing(getattr(module, "config", None), causal or crosses(module), given)
    ids = _from_offsets(q, k, causal, given)
    if ids is not None and not (causal or one_sequence):
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k reach the cross-attention of {type(module).__name__}"
            ", and nothing says which sequence they describe; expected a padded batch. "
            "position_ids can pack a decoder, but all documents then see the whole encoder row"
        )
    if ids is None and one_sequence:
        own = token_documents(q, mask, real, given)
        ids = None if own is None else (own, own)
    elif ids is None and causal:
        ids = _beside_cache(q, k, mask, real, given)
    if mask.chunk is not None:
        whole = q.new_ones(q.shape[:2], dtype=torch.int64) if ids is None else ids[0]
        chunks = _cut(whole, real, mask.chunk)
        ids = chunks, chunks
    if real is None or mask.may_have_holes or mask.visible is not None:
        return ids
    queries, keys = ids or (real.new_ones(x.shape[:2], dtype=torch.int64) for x in (q, k))
    # Positions count from a document's end, so both sides must lose the same tokens. Otherwise
    # this may be cross-attention, where the mask says nothing of the queries.
    if mask.causal or mask.window is not None:
        queries = queries * real[:, k.shape[1] - q.shape[1] :]
    return queries, keys * real


def _from_offsets(
    q: Tensor, k: Tensor, causal: bool, given: Mapping[str, Any]
) -> tuple[Tensor, Tensor] | None:
    queries, keys = given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return None
    return _number_rows("cu_seq_lens_q", queries, q, causal), _number_rows(
        "cu_seq_lens_k", keys, k, causal
    )


def _number_rows(name: str, offsets: object, x: Tensor, causal: bool) -> Tensor:
    if not isinstance(offsets, Tensor) or offsets.ndim != 1:
        raise ValueError(
            f"{name} is {offsets!r}; expected cu_seq_lens_q and cu_seq_lens_k together, each a "
            "tensor of offsets with one axis"
        )
    rows = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
    ids = torch.searchsorted(offsets.to(x.device), rows, right=True)
    # Rows outside the offsets get 0. But under a causal mask, those after the last offset can join
    # the last document: that is right if they are real, and harmless if they are padding.
    return ids.clamp(max=len(offsets) - 1) if causal else ids % len(offsets)


def token_documents(
    q: Tensor, mask: Mask, real: Tensor | None, given: Mapping[str, Any]
) -> Tensor | None:
    """Each query's document, counted from 1, if a per-token value of the batch shows it."""
    numbers = given.get("seq_idx") if mask.documents is None else mask.documents
    if numbers is not None:
        if numbers.shape not in (q.shape[:2], (1, q.shape[1]), (q.shape[1],)):
            raise ValueError(
                f"seq_idx has shape {list(numbers.shape)}; expected {list(q.shape[:2])}, one for "
                "each of this layer's tokens"
            )
        ids: Tensor = numbers.to(q.device) + 1
        return ids.expand(q.shape[:2])
    # transformers looks for restarts only where there is neither a padding mask nor a cache.
    starts = _restarts(q, real, given.get("position_ids"))
    if mask.numbers is not None:
        changes = number_changes(mask.numbers.to(q.device))
        starts = changes if starts is None else starts | changes
    return None if starts is None else (starts.cumsum(-1) + 1).expand(q.shape[:2])


def _restarts(q: Tensor, real: Tensor | None, positions: Tensor | None) -> Tensor | None:
    if positions is None or positions.shape[-2:] not in (q.shape[:2], (1, q.shape[1])):
        return None
    positions = positions.to(q.device)
    if positions.ndim > 2:  # Multimodal RoPE: only a document's first token is 0 on every axis.
        starts = (positions.flatten(0, -3) == 0).all(0)
        return starts if real is None else starts & real
    if real is not None:
        positions = torch.where(real, positions, positions.max() + 1)
    return positions == positions.amin(-1, keepdim=True)


def number_changes(numbers: Tensor) -> Tensor:
    """Where an `attention_mask` such as `1 1 2 2 2 0` differs from its last non-zero value."""
    numbers = numbers.ceil() if numbers.is_floating_point() else numbers
    rows = torch.arange(numbers.shape[1], device=numbers.device)
    filled = numbers.gather(1, (rows * (numbers != 0)).cummax(-1).values)
    before = torch.cat([filled[:, :1], filled[:, :-1]], 1)
    return (filled != before) & (before != 0)


def _beside_cache(
    q: Tensor, k: Tensor, mask: Mask, real: Tensor | None, given: Mapping[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """A cache keeps no documents, so only the first tokens that go into it can be told apart."""
    if given.get("seq_idx") is not None:
        raise ValueError(
            f"seq_idx covers {q.shape[1]} tokens beside a cache of {k.shape[1]} keys; expected "
            "cu_seq_lens_q and cu_seq_lens_k, which cover the keys too"
        )
    if mask.fills_cache is False:
        return None
    own = token_documents(q, mask, None if real is None else real[:, : q.shape[1]], given)
    if own is None:
        return None
    if isinstance(mask.fills_cache, Tensor):
        own = own.where(mask.fills_cache.to(q.device), 1)
    return own, torch.cat([own, own[:, -1:].expand(-1, k.shape[1] - q.shape[1])], 1)


def _cut(ids: Tensor, real: Tensor | None, size: int) -> Tensor:
    """Numbers the chunks, which count from each document's start, after any left padding."""
    if real is not None:
        ids = ids * (real.cumsum(-1) > 0)
    rows = torch.arange(ids.shape[1], device=ids.device)
    starts = (rows * (ids != ids.roll(1, -1))).cummax(-1).values
    return ((rows - starts) % size == 0).cumsum(-1) * (ids != 0)
