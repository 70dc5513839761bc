"""`attention=foveal`: what MaxText's `AttentionOp` asks for, in a `shard_map`."""

import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P
from maxtext.common import common_types as names
from maxtext.common.common_types import AttentionType
from maxtext.layers.attention_op import AttentionOp
from maxtext.utils import max_utils
from maxtext.utils.sharding import mesh_axes_for_dim

from foveal.compat.maxtext._settings import NAME, STRATEGIES, refuse
from foveal.compat.maxtext._spans import masks_of, may_have_holes
from foveal.compat.maxtext._token_order import RingOrdered, layout_of
from foveal.jax import ContextParallel, attention
from foveal.jax._operator.gradient import also_named

_TYPES = ("global", "local_sliding", "chunk", "mla", "full")
# The other arguments of `apply_attention` must keep their defaults. These three serve decoding.
_UNUSED = ("lengths", "use_ragged_attention", "kv_cache_part")


def install() -> None:
    original = AttentionOp.apply_attention
    signature = inspect.signature(original)
    known = {*inspect.signature(_attend).parameters, *_UNUSED}

    @functools.wraps(original)
    def apply_attention(op: Any, *arguments: Any, **keywords: Any) -> Any:
        if op.attention_kernel != NAME:
            return original(op, *arguments, **keywords)
        _, *given = signature.bind(op, *arguments, **keywords).arguments.items()
        defaults = signature.parameters
        refuse({name: x is not defaults[name].default for name, x in given if name not in known})
        out = _attend(op, **{name: x for name, x in given if name in known - {*_UNUSED}})
        return out, None, None

    AttentionOp.apply_attention = apply_attention


def _attend(
    op: Any,
    query: Array,
    key: Array,
    value: Array,
    decoder_segment_ids: Array | None,
    segment_positions: Array | None,
    model_mode: str,
    bidirectional_mask: Array | None = None,
    sinks: Any = None,
    record_max_logits: bool = False,
) -> Array:
    kind = AttentionType(op.attention_type).value
    refuse(
        {
            f"model_mode={model_mode}": model_mode != names.MODEL_MODE_TRAIN,
            f"attention_type={kind}": kind not in _TYPES,
            "cross-attention": query.shape[1] != key.shape[1],
        }
    )
    op.check_attention_inputs(query, key, value)
    batch, heads, tokens, _ = op._logical_to_mesh_axes(op.flash_axis_names_q)
    cp = _context(op, mesh_axes_for_dim(tokens), query.shape[1])
    is_reordered = cp is not None and cp.layout != "contiguous"
    balanced = "with context_parallel_load_balance"
    refuse(
        {
            f"image spans {balanced}": is_reordered and bidirectional_mask is not None,
            # Its tokens may not be the ones that the input pipeline reordered.
            f"an encoder {balanced}": is_reordered and kind == "full" != op.config.attention_type,
        }
    )

    head_shards = math.prod(op.mesh.shape[axis] for axis in mesh_axes_for_dim(heads))
    copies = head_shards // math.gcd(head_shards, key.shape[2])
    arrays = {"q": query, "k": key, "v": value}
    if copies > 1:
        arrays |= {name: jnp.repeat(arrays[name], copies, 2) for name in "kv"}
    if sinks is not None:
        arrays["sink"] = sinks[...]
    options: dict[str, Any] = {"scale": 1.0, "softcap": op.attn_logits_soft_cap or None, "cp": cp}
    # The max logits feed QK-Clip, which must see how large they are before the softcap.
    options["raw_max_logit"] = record_max_logits
    window = _window(op, kind)
    has_holes = decoder_segment_ids is not None and may_have_holes(op.config)
    takes_spans = has_holes or bidirectional_mask is not None
    if bidirectional_mask is None:
        options |= {"causal": kind != "full", "window": window}
    else:
        arrays["images"] = bidirectional_mask
    if kind == "chunk" and not takes_spans:
        positions = segment_positions if is_reordered else None
        decoder_segment_ids = _by_chunk(op, query, decoder_segment_ids, positions)
    if decoder_segment_ids is not None:
        arrays["ids"] = decoder_segment_ids

    specs = dict.fromkeys("qkv", P(batch, tokens, heads, None))
    specs |= {"sink": P(heads), "ids": P(batch, tokens), "images": P(batch, tokens)}

    @jax.shard_map(
        mesh=op.mesh,
        in_specs=({name: specs[name] for name in arrays},),
        out_specs=(specs["q"], P(batch, heads)),
    )
    def on_device(shards: dict[str, Any]) -> tuple[Array, Array | None]:
        ids, images = shards.pop("ids", None), shards.pop("images", None)
        if takes_spans:
            masks = masks_of(ids, images, kind, window, has_holes, cp)
        else:  # MaxText's padding attends to itself, which a router's statistics can see.
            masks = [{"segment_ids": None if ids is None else ids + 1}]
        call: Any = functools.partial(attention, return_stats=record_max_logits, **options)
        with also_named("context"):  # What MaxText's remat policies call attention's results.
            results = [call(**shards, **mask) for mask in masks]
        if not record_max_logits:
            return functools.reduce(jnp.add, results), None
        peak = functools.reduce(jnp.maximum, (stats.max_logit for _, stats in results))
        return functools.reduce(jnp.add, (out for out, _ in results)), peak[None]

    out: Array
    out, max_logits = on_device(
        {n: op._maybe_shard_with_pspec(x, specs[n]) for n, x in arrays.items()}
    )
    if record_max_logits:
        op.max_logits = nnx.Intermediate(max_logits)
    return out


def _by_chunk(op: Any, query: Array, ids: Array | None, positions: Array | None) -> Array:
    """MaxText's chunks do not restart with each document, so each becomes a document of its own."""
    length, size = query.shape[1], op.chunk_attn_window_size
    most = length // size + 2
    chunks = (jnp.arange(length)[None] if positions is None else positions) // size % most
    return jnp.broadcast_to(chunks if ids is None else ids * most + chunks, query.shape[:2])


def _window(op: Any, kind: str) -> tuple[int, int] | None:
    name = {"local_sliding": "sliding_window_size", "chunk": "chunk_attn_window_size"}.get(kind)
    if name is None:
        return None
    if (size := getattr(op, name)) is None or size < 1:
        raise ValueError(f"{name} is {size} with attention_type={kind}; expected 1 or more")
    return size - 1, 0


def _context(op: Any, axes: tuple[str, ...], length: int) -> ContextParallel | None:
    """`axes` shard the tokens, and none has size 1."""
    layout, name = layout_of(op.config, op.mesh), op.context_parallel_strategy
    ring_axis, ulysses_axis = op.config.context_sharding, op.config.ulysses_context_sharding
    reordered_for = max_utils.reordered_cp_size(op.config, op.mesh)
    others = tuple(axis for axis in axes if axis != ulysses_axis)
    refuse(
        {
            f"context_parallel_strategy={name}": name not in STRATEGIES,
            f"tokens that are sharded over {axes}": len(others) > 1
            or axes[: len(others)] != others,
            f"tokens that are reordered for {ring_axis!r} but sharded over {axes}": (
                reordered_for > 1 and others != (ring_axis,)
            ),
            "the striped order under usp": len(axes) == 2 and layout == "striped",
        }
    )
    if not axes:
        return None
    multiple = math.prod(op.mesh.shape[axis] for axis in axes) * (1 + (layout == "zigzag"))
    if length % multiple:
        raise ValueError(f"max_target_length is {length}; expected a multiple of {multiple}")
    if len(axes) == 2:
        pair = ulysses_axis, axes[0]
        return RingOrdered(length, axis_name=pair, strategy="a2a+p2p", layout=layout)
    if name == "usp":  # One of its two axes has size 1.
        name = "ring" if others else "ulysses"
    return ContextParallel(length, axis_name=axes[0], strategy=STRATEGIES[name], layout=layout)
