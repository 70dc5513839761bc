"""Refuses, or warns of, calls that would silently give another result than the user expects."""

import inspect
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from foveal.compat.transformers._batch import is_default_positions
from foveal.compat.transformers._documents import number_changes, text_packing, token_documents
from foveal.compat.transformers._introspection import (
    Call,
    adds_virtual_tokens,
    counts_positions_from_padding,
    other_mixers,
    running_call,
)
from foveal.compat.transformers._mask import TREE, Mask

# A layer is handed every keyword of its model, so unknown ones cannot be refused. These are the
# ones that would change the result.
_UNSUPPORTED = ("block_table", "head_mask", "sinks")


def refuse_unsupported(given: dict[str, Any]) -> None:
    if given.get("output_attentions"):
        raise ValueError(
            "output_attentions is True; expected False, as Foveal never stores the weights. "
            'model.set_attn_implementation("eager") gives them'
        )
    for name in _UNSUPPORTED:
        if given.get(name) is not None:
            raise ValueError(
                f'{name} is a {type(given[name]).__name__}; expected None, as "foveal" has no such '
                "option. Use another attn_implementation for this model"
            )


def refuse_lost_tree(module: nn.Module, mask: Mask, given: dict[str, Any]) -> None:
    if mask.is_tree or given.get(TREE[1]) is None:
        return
    if TREE[1] in text_packing(getattr(module, "config", None), mask.causal, given):
        raise ValueError(
            f"{TREE[1]} reaches a {type(module).__name__} whose mask was made without it; expected "
            "a model that is called with the tree, and makes its mask with transformers' functions"
        )


def check_invariant(mask: Mask) -> None:
    if mask.loses_first_keys:
        raise ValueError(
            "invariant is given beside a cache that is static, or holds only a window or a chunk; "
            "expected a DynamicCache() made without a config, and a model without chunks, since "
            "the order of a sum follows from the document's first key"
        )


def refuse_lost_cp(module: nn.Module) -> None:
    if torch.compiler.is_compiling() or not (dist.is_available() and dist.is_initialized()):
        return
    # Taking it from the stack is no remedy: a checkpointed layer would not find it there again.
    call = running_call(getattr(module, "config", None))
    if call is not None and call.keywords.get("cp") is not None:
        raise ValueError(
            f"cp is given to the model but does not reach its {type(module).__name__}; expected a "
            "model that passes its keywords on, or makes its own mask with transformers' functions"
        )


def check_under_cp(config: object, mask: Mask, position_bias: Tensor | None) -> None:
    if mask.real_keys is not None:
        raise ValueError(
            "attention_mask is given beside cp; expected none, as cp's seqlens say what is "
            "padding. shard_batch(batch, cp) removes it"
        )
    # Blocks count even where this rank has none, so that all ranks raise.
    if any(
        x is not None for x in (mask.visible, mask.spans, mask.blocks, mask.chunk, position_bias)
    ):
        raise ValueError(
            "cp is given to a layer with a custom mask, token_type_ids, a tree, chunks or a "
            "position_bias, which cover only this rank's tokens; expected causal, windowed or full "
            "attention"
        )
    if mixers := other_mixers(config):
        raise ValueError(
            f"cp is given to a model with {mixers[0]!r} layers, which would see only this rank's "
            "tokens; expected a model in which attention alone mixes tokens"
        )
    _check_rope(getattr(config, "rope_parameters", None) or {})


def _check_rope(parameters: dict[str, Any]) -> None:
    for part in parameters.values():
        if isinstance(part, dict):  # One for each type of layer.
            _check_rope(part)
    kind = parameters.get("rope_type", "default")
    switches = kind != "default" and any(
        parameters.get(f"short_{name}") != parameters.get(f"long_{name}")
        for name in ("factor", "mscale")
    )
    if switches or "dynamic" in kind:
        raise ValueError(
            f"cp is given to a model with rope_type={kind!r}, which each rank would scale by its "
            "own largest position; expected rope_parameters that do not depend on the length: "
            "another type, or short_factor and any short_mscale equal to the long ones"
        )


def check_call(call: Call, config: Any, mask: Mask, causal: bool, cached: int | Tensor) -> None:
    """Runs per mask, outside compiled graphs. `cached` counts the keys before the first query."""
    if call.keywords.get("cp") is not None:
        _check_positions_under_cp(call)
    elif mask.is_tree:
        if call.keywords.get("position_ids") is None:
            warnings.warn(
                f"{TREE[1]} is given without position_ids, so a branch's positions count the "
                "siblings stored before it. Pass those of foveal.torch.masks.tree",
                stacklevel=2,
            )
        # TRL passes the depths to the kernels that it gives such layers.
        if (mixers := other_mixers(config)) and "tree_segment_depths" not in call.keywords:
            warnings.warn(
                f"The branches of this tree are not kept apart: the model's {mixers[0]!r} layers "
                "mix them outside attention",
                stacklevel=2,
            )
    elif not is_tracing(mask.blank(2)):
        _check_offsets(call, mask, causal, cached)
        if mask.shape[2] > 1 and (reason := _why_documents_mix(call, config, mask, cached)):
            warnings.warn(f"The documents of this batch are not kept apart: {reason}", stacklevel=2)


def _check_positions_under_cp(call: Call) -> None:
    name, positions = type(call.model).__name__, call.keywords.get("position_ids")
    if counts_positions_from_padding(call.model) and (
        positions is None or is_default_positions(positions)
    ):
        raise ValueError(
            f"cp is given to a {name}, whose positions count from pad_token_id + 1; expected such "
            "position_ids in the batch, since those of shard_batch count from 0"
        )
    if positions is None or "position_ids" not in inspect.signature(call.model.forward).parameters:
        warnings.warn(
            f"cp is given to a {name} that reads no position_ids, so each rank numbers its own "
            "tokens from the start. Unless the model uses no positions, its results are wrong: "
            "pass shard_batch(batch, cp) to a model that takes position_ids",
            stacklevel=2,
        )


def _check_offsets(call: Call, mask: Mask, causal: bool, cached: int | Tensor) -> None:
    given = mask.keywords or {}
    batch_size, _, q_length, _ = mask.shape
    for name, before in (("cu_seq_lens_q", 0), ("cu_seq_lens_k", cached)):
        offsets = given.get(name)
        if not isinstance(offsets, Tensor) or offsets.ndim != 1 or len(offsets) == 0:
            return  # The layer names the mistake.
        # With token ids and no cache, nothing has added tokens since the collator made the offsets.
        if call.has_token_ids and bool(before == 0) and not offsets.is_cpu:
            continue  # Not worth waiting for the GPU.
        length = int(before) + q_length
        first, last, total = (
            int(offsets.tolist()[0]),
            int(offsets.tolist()[-1]),
            batch_size * length,
        )
        if first == 0 and (last == total or (causal and len(offsets) == 2 and last < total)):
            continue
        if mask.real_keys is not None and last <= total:
            real = mask.real_keys[:, : int(cached) + q_length][:, -length:].flatten()
            if not (real[:first].any() or real[last:].any()):
                continue
        problem = f"{name} runs from {first} to {last}, and the model has {total} tokens"
        if adds_virtual_tokens():
            raise ValueError(
                f"{problem}; expected offsets that cover them all. Virtual tokens, as in PEFT's "
                "prompt and prefix tuning, need a padded batch"
            )
        warnings.warn(f"{problem}. That is right only if the rest is padding", stacklevel=2)


def _why_documents_mix(call: Call, config: Any, mask: Mask, cached: int | Tensor) -> str | None:
    """Reads the device only in the cases where packing would go wrong."""
    numbers = call.keywords.get("attention_mask")
    given = mask.keywords or {}
    offsets = given.get("cu_seq_lens_q")
    if mixers := other_mixers(config):
        if (offsets is not None and len(offsets) - 1 > mask.shape[0]) or _is_packed(mask, cached):
            return (
                f"the model's {mixers[0]!r} layers mix them outside attention, unless they run "
                " kernels that read seq_idx or cu_seq_lens_q. Use a padded batch"
            )
    elif offsets is None and bool(cached > 0) and _is_packed(mask, cached):
        return "a cache or a tuned prefix keeps no documents. Use offsets, or a padded batch"
    if (
        mask.numbers is None
        and isinstance(numbers, Tensor)
        and numbers.ndim == 2
        and numbers.dtype is not torch.bool
        and (getattr(config, "is_encoder_decoder", False) or bool(cached > 0))
        and number_changes(numbers).any()
    ):
        return "numbers in attention_mask count only in self-attention without a cache"
    return None


def _is_packed(mask: Mask, cached: int | Tensor) -> bool:
    q, real = mask.blank(2), mask.real_keys
    if real is not None:
        real = real[:, int(cached) : int(cached) + q.shape[1]]
    ids = token_documents(q, mask, real, mask.keywords or {})
    if ids is None:
        return False
    ids = ids if real is None else ids * real
    return bool(((ids != 0) & (ids != ids.amax(-1, keepdim=True))).any())
