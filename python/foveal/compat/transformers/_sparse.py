"""Layers whose indexer chooses their keys, as in DeepSeek-V3.2, GLM-5, Qwen 4 and MiniMax-M3.

The library's indices count the rows of k, so such a call has no documents of its own.
"""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from foveal.compat.transformers._documents import token_documents
from foveal.compat.transformers._introspection import running_call
from foveal.compat.transformers._mask import TREE, Mask
from foveal.torch import Selection, Spans
from foveal.torch._private import disable_dynamo


def selection(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    indices: Tensor | None,
    block_indices: Any,
    cp: object,
    given: dict[str, Any],
) -> tuple[Selection[Tensor], Mask]:
    """`attention`'s `select`, and what else hides keys."""
    name = "block_indices" if indices is None else "indices"
    if not hasattr(module, "indexer"):
        raise ValueError(
            f"{name} is given to a {type(module).__name__} that has no indexer; expected None"
        )
    if cp is not None:
        raise ValueError(
            f"cp is given to a {type(module).__name__}, whose indexer sees only this rank's "
            "tokens; expected a model without sparse attention"
        )
    mask = Mask()
    if indices is not None:  # They hold the causal rule, the padding and the packing.
        return Selection(indices[:, :, None]), mask

    counts = given.get("foveal_counts")
    if counts is None:
        raise ValueError(
            f"block_indices reaches Foveal from a {type(module).__name__} without its padding. Use "
            "another attn_implementation for this model"
        )
    # Counts of real tokens end with the last query. A static cache's unused rows come first.
    rows = torch.arange(k.shape[1], device=k.device)
    is_real = counts.diff().gather(1, (rows - counts[:, :1]).clamp(max=counts.shape[1] - 2)) > 0
    ends = (given["cache_position"] + 1).expand(q.shape[:2])
    mask.spans = Spans(
        query=torch.stack([0 * ends, ends], -1)[:, :, None],
        key=torch.stack([0 * is_real, q.shape[1] * is_real], -1),
    )
    indexer: Any = module.indexer
    return Selection(block_indices.transpose(1, 2), indexer.block_size), mask


def follow_indexers(module: ModuleType) -> None:
    names = vars(module)
    if "create_compression_mask" not in names:
        return
    names["create_compression_mask"] = _checking(names["create_compression_mask"])
    for kind in list(names.values()):
        own = isinstance(kind, type) and kind.__module__ == module.__name__
        if own and kind.__name__ == "MiniMaxM3VLAttention":
            kind.forward = _passing_counts(kind.forward)


def _passing_counts(original: Callable[..., Any]) -> Callable[..., Any]:
    """The layer drops its mask, although a chosen block may hold padding."""

    @functools.wraps(original)
    def forward(
        self: Any,
        hidden_states: Any,
        position_embeddings: Any,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.config._attn_implementation == "foveal":
            kwargs["foveal_counts"] = attention_mask
        return original(self, hidden_states, position_embeddings, attention_mask, *args, **kwargs)

    return forward


def _checking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def create(config: Any, inputs_embeds: Tensor, *args: Any, **kwargs: Any) -> Any:
        if config._attn_implementation == "foveal" and kwargs.get("cu_seq_lens_q") is None:
            _check_one_document(config, inputs_embeds)
        return original(config, inputs_embeds, *args, **kwargs)

    return create


@disable_dynamo
def _check_one_document(config: object, tokens: Tensor) -> None:
    """Runs once for a batch whose indexers are told of no packing."""
    call = running_call(config)
    if call is None or tokens.shape[1] == 1 or is_tracing(tokens):
        return
    given, name = call.keywords, type(call.model).__name__
    if given.get(TREE[1]) is not None:
        raise ValueError(f"{TREE[1]} is given to a {name}, whose indexer knows no trees")
    padding: Any = given.get("attention_mask")
    is_plain = isinstance(padding, Tensor) and padding.ndim == 2
    real = padding[:, -tokens.shape[1] :].to(tokens.device) != 0 if is_plain else None
    ids = token_documents(tokens, Mask(), real, given)
    offsets = given.get("cu_seq_lens_q")
    if ids is not None and real is not None:
        ids = ids.where(real, ids.amax(-1, keepdim=True))
    if (offsets is not None and len(offsets) - 1 > len(tokens)) or (
        ids is not None and bool((ids != ids[:, -1:]).any())
    ):
        warnings.warn(
            f"The documents of this batch are not kept apart: the indexer of a {name} is told "
            "nothing of them. Use a padded batch, or cu_seq_lens_q if the model reads that",
            stacklevel=2,
        )
