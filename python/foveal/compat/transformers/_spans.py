"""Turns blocks that see themselves whole, trees and holes in the padding into `Spans`."""

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from foveal.compat.transformers._mask import TREE, Mask
from foveal.torch import Spans, masks


def show_blocks(mask: Mask, ids: Tensor, documents: Tensor | None) -> bool:
    """Lets tokens of one id see each other, beside a causal mask. False if spans cannot say it.

    `ids` are the keys', with -1 for text, and the queries are the last keys. An id may have
    several runs: Molmo 2's images all share one.
    """
    if is_tracing(ids) or not ids.numel():
        return False
    ids, rows = ids.long(), torch.arange(ids.shape[1], device=ids.device)
    in_block = ids >= 0 if mask.real_keys is None else (ids >= 0) & mask.real_keys
    if documents is not None:
        ids = ids * (documents.max() + 1) + documents
    ids = ids.where(in_block, -1 - rows)  # Each token of text is a block of its own.
    ordered, order = ids.sort(stable=True)
    first = order.gather(1, torch.searchsorted(ordered, ids))
    end = order.gather(1, torch.searchsorted(ordered, ids, right=True) - 1) + 1
    enclosed = end < end.cummax(1).values  # Between two runs of another id.
    facts = torch.stack([in_block.any(), enclosed.any(), (enclosed & in_block).any()])
    has_blocks, has_gaps, ids_alternate = facts.tolist()
    window = mask.window_beside_blocks
    if ids_alternate or (has_gaps and window is not None):
        return False
    if not has_blocks:
        if window is not None:
            mask.window = (window - 1, -1)
        return True
    oldest = 0 * first if window is None else first.minimum(rows + 1 - window).clamp(min=0)
    # A query's range covers the gaps in its block, so their text must hide itself from it.
    key = torch.stack([first, torch.full_like(first, len(rows))], -1).int() if has_gaps else None
    spans = Spans(torch.stack([oldest, end], -1).int()[:, :, None], key)
    mask.set_spans(spans, first_query=len(rows) - mask.shape[2])
    mask.sees_ahead = True
    return True


def follow_tree(mask: Mask) -> None:
    """Replaces the documents and the window by those of the tree in the model's keywords."""
    batch_size, _, queries, keys = mask.shape
    offsets, parents = ((mask.keywords or {}).get(name) for name in TREE)
    if not (isinstance(offsets, Tensor) and isinstance(parents, Tensor)):
        raise TypeError(f"expected {TREE[0]} and {TREE[1]} together, each a tensor")
    plain = mask.causal and mask.visible is None and mask.chunk is None and mask.blocks is None
    if not plain or queries != keys or (mask.window or (0, -1))[1] != -1:
        raise ValueError(
            f"{TREE[1]} is given beside a cache, or to a model with chunks, bidirectional "
            "attention or a custom mask; expected causal attention, with or without a window"
        )
    window = None if mask.window is None else mask.window[0] + 1
    spans, _ = masks.tree(offsets.diff(), parents, queries, window)
    query = None if spans.query is None else spans.query.expand(batch_size, -1, -1, -1)
    key = None if spans.key is None else spans.key.expand(batch_size, -1, -1)
    mask.set_spans(Spans(query, key))
    mask.is_tree, mask.window = True, None


def hide_holes(mask: Mask, real_keys: Tensor) -> None:
    """No query sees a key that is padding."""
    query, key = mask.spans or Spans()
    shown = real_keys.int()[..., None]
    if key is None:
        key = torch.arange(2, dtype=torch.int32, device=shown.device) * mask.shape[2]
    mask.set_spans(Spans(query, key.to(shown.device) * shown))
