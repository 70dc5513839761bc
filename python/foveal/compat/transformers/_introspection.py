"""Everything that the adapter learns about transformers by other means than its hooks.

`AttentionInterface` and `AttentionMaskInterface` hand over neither the running model, nor what a
mask function means, nor which sequence a layer attends over. Each function here says what happens
when a release of transformers defeats it.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

from foveal.compat.transformers._mask import Mask

# Before Python 3.13, reading a frame's locals keeps their old values alive for as long as it runs.
# So only these are read: a training loop would hold on to the previous step's outputs.
_CALLS = ("_wrapped_call_impl", "_call_impl")  # Those of `Module.__call__`.
_FRAMES = (*_CALLS, "wrapper", "forward", "generate")  # `generate` makes masks too.
_MEDIA_SETTINGS = ("conv_dim", "in_channels", "num_channels", "num_mel_bins", "patch_size")
_MEDIA_INPUTS = {"input_features", "input_values", "pixel_values"}
_MIXERS = (
    "conv",
    "hybrid",
    "hybrid_sliding",
    "linear_attention",
    "mamba",
    "recurrent",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)


class Call(NamedTuple):
    model: PreTrainedModel  # The innermost.
    keywords: dict[str, Any]  # An inner model's win over an outer one's.
    has_token_ids: bool  # Whether any of the models got `input_ids`, and not only embeddings.


def running_call(config: object) -> Call | None:
    """The call of the running models that have this config, or None outside them.

    Some models keep their keywords from their layers, so they are read from the stack, which Dynamo
    cannot trace. With None, a layer goes by the keywords that it is handed.
    """
    call = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name not in _FRAMES or not code.co_flags & inspect.CO_VARKEYWORDS:
            continue
        values = frame.f_locals
        if _has_config(values.get("self"), config):
            given = values.get("kwargs", {})
            if code.co_name in _CALLS:
                # What a model could have been given, and was not, is not taken from an outer one.
                names = _positional_names(type(values["self"]).forward)
                given = dict(zip(names, chain(values["args"], repeat(None)), strict=False)) | given
            model, inner, has_ids = call or Call(values["self"], {}, False)
            call = Call(model, given | inner, has_ids or given.get("input_ids") is not None)
    return call


def adds_virtual_tokens() -> bool:
    """Whether PEFT's prompt or prefix tuning is running. If missed, a refusal becomes a warning."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "peft.peft_model":
            config = getattr(frame.f_locals.get("self"), "active_peft_config", None)
            if getattr(config, "is_prompt_learning", False):
                return True
    return False


@functools.cache
def _positional_names(forward: Callable[..., Any]) -> list[str]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _has_config(model: object, config: object) -> bool:
    own = vars(model).get("config") if isinstance(model, PreTrainedModel) else None
    return own is not None and (own is config or getattr(own, "text_config", own) is config)


def add_rule(mask: Mask, function: Any) -> bool:
    """Narrows `mask` by one of the library's mask functions, read from its name and closure.

    Any function that is not known in both gives False, and the caller builds its dense mask.
    """
    if function is masking_utils.causal_mask_function:
        mask.causal = True
        return True
    match _origin(function):
        case "and_masks", {"mask_functions": parts}:
            return all(add_rule(mask, part) for part in parts)
        case "or_masks", {"mask_functions": (base, overlay)} if mask.blocks is None:
            return _add_blocks(mask, base, overlay)
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return add_rule(mask, inner)  # Each rule here already applies within a document.
        case "sliding_window_overlay", {"sliding_window": size} if mask.window is None:
            mask.window = (size - 1, -1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": size} if not mask.window:
            mask.window = (size, size)
        case "chunked_overlay", {"chunk_size": size} if mask.chunk is None:
            mask.chunk = size
        case "packed_sequence_mask_function", {"packed_sequence_mask": x} if mask.documents is None:
            mask.documents = x
        case _:
            return function is masking_utils.bidirectional_mask_function
    return True


def _add_blocks(mask: Mask, base: Any, overlay: Any) -> bool:
    """Knows only blocks over a causal mask, which may have a window."""
    rest = Mask()
    if not (add_rule(rest, base) and rest.causal):
        return False
    match _origin(overlay), rest.window, rest.chunk, rest.documents, rest.blocks:
        case ("blockwise_overlay", {"block_sequence_ids": ids}), None | (_, -1), None, None, None:
            mask.blocks = ids
            mask.window_beside_blocks = None if rest.window is None else rest.window[0] + 1
            return True
    return False


def _origin(function: Any) -> tuple[str, dict[str, Any]] | None:
    """The library's function that made this one, and the variables that it closed over."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__qualname__.partition(".")[0], {name: x.cell_contents for name, x in cells}


def always_crosses(module: object) -> bool:
    """Whether the layer is cross-attention by its own flag or name."""
    return bool(getattr(module, "is_cross_attention", False)) or "Cross" in type(module).__name__


def crosses(module: object) -> bool:
    """Whether a layer that is not causal is cross-attention. In a decoder, it must be."""
    return always_crosses(module) or bool(getattr(module, "is_decoder", False))


def attends_over_text(config: object, in_decoder: bool) -> bool:
    """Whether a layer's tokens are the text's, and not an image's or a sound's. In doubt, warns."""
    if not isinstance(config, PreTrainedConfig):
        return True
    has_media_settings = any(hasattr(config, name) for name in _MEDIA_SETTINGS)
    return bool(
        _is_text(type(config), in_decoder, hasattr(config, "vocab_size"), has_media_settings)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_text(kind: Any, in_decoder: bool, has_vocabulary: bool, has_media_settings: bool) -> bool:
    takes_text, takes_media_alone = _inputs_of(kind)
    if kind.base_config_key in ("audio_config", "vision_config"):
        return False
    if has_vocabulary:  # Some encoders have one too, or share their config with a decoder of text.
        return (takes_text and in_decoder) or not takes_media_alone
    # In the library's own models, an encoder of text always has a vocabulary.
    built_in = kind.__module__.startswith("transformers.models.")
    if has_media_settings or takes_media_alone or (built_in and not in_decoder):
        return False
    warnings.warn(
        f"cu_seq_lens_q or seq_idx reaches a layer whose {kind.__name__} shows neither a "
        "vocabulary nor media, and is taken to describe that layer's tokens. If they are text, "
        "give the config a vocab_size. If not, pack with position_ids alone",
        stacklevel=2,
    )
    return True


@functools.cache
def _inputs_of(kind: type) -> tuple[bool, bool]:
    """Of the models declared for a config class: whether one takes token ids, and whether one takes
    only something else."""
    takes_text = takes_media_alone = False
    for model in _models_of(kind):
        parameters = inspect.signature(model.forward).parameters.keys()
        if parameters & {"input_ids", "decoder_input_ids"}:
            takes_text = True
        elif parameters & _MEDIA_INPUTS or "text" not in model.input_modalities:
            takes_media_alone = True
    return takes_text, takes_media_alone


def _models_of(kind: type) -> list[type[PreTrainedModel]]:
    found = []
    for base in kind.__mro__:
        with contextlib.suppress(ImportError):
            module = importlib.import_module(base.__module__.replace("configuration_", "modeling_"))
            found += [
                x
                for x in vars(module).values()
                if isinstance(x, type) and issubclass(x, PreTrainedModel)
                if x.config_class is base and x.forward is not nn.Module.forward
            ]
    return found


def never_calls_foveal(model: PreTrainedModel) -> bool:
    """Whether it is a model of text whose layers all bypass `AttentionInterface`."""
    uses_interface = hasattr(sys.modules.get(type(model).__module__), "ALL_ATTENTION_FUNCTIONS")
    return not uses_interface and _inputs_of(cast(type, type(model.config)))[0]


def counts_positions_from_padding(model: PreTrainedModel) -> bool:
    """Whether its first position is `pad_token_id + 1`, as in RoBERTa."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None) is not None


def other_mixers(config: object) -> list[str]:
    """The model's types of layers that mix tokens without attention."""
    lists = [getattr(config, name, None) or () for name in ("layer_types", "layers_block_type")]
    return [kind for kind in _MIXERS if any(kind in kinds for kinds in lists)]
