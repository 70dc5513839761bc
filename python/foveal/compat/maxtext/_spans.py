"""MaxText's masks that documents and windows cannot express: images, and padding inside a text.

A token sees the tokens of its own segment id, and 0 is an id like any other. So where 0 interrupts
a text, the text and the padding are two interleaved documents, and each takes a call of its own.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from foveal.jax import ContextParallel, Spans


def may_have_holes(config: Any) -> bool:
    """Whether the batches mark padding by a token's value, or pad a row on both sides."""
    if hasattr(config, "rl") or getattr(config, "loss", None) == "grpo" or config.use_dpo:
        return True  # Tunix makes those batches.
    return bool(not config.packing or (config.eod_mask_loss and not config.reset_attention_mask))


def masks_of(
    ids: Array | None,
    images: Array | None,
    kind: str,
    window: tuple[int, int] | None,
    has_holes: bool,
    cp: ContextParallel | None,
) -> list[dict[str, Any]]:
    """In the `shard_map`: the `mask` and `segment_ids` of each call. Their outputs add up."""
    ids, images = _whole(ids, cp), _whole(images, cp)
    batch, length = next(x.shape for x in (ids, images) if x is not None)
    rows = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
    reach = length if window is None else window[0]
    first = rows - (rows % (reach + 1) if kind == "chunk" else reach)
    end = jnp.full_like(rows, length) if kind == "full" else rows + 1
    ranges = [jnp.stack([first, end], -1), *([] if images is None else [_runs(images, rows)])]
    query = jnp.stack(ranges, -2)

    def own(x: Array) -> Array:
        return x if cp is None else x[:, cp._own_rows()]

    if ids is None or not has_holes:
        return [{"mask": Spans(own(query)), "segment_ids": None if ids is None else own(ids + 1)}]

    def among(members: Array) -> Spans[Array]:
        key = members[..., None] * jnp.array([0, length], jnp.int32)
        return Spans(own(members[..., None, None] * query), key)

    filled = jnp.take_along_axis(ids, lax.cummax(jnp.where(ids != 0, rows, 0), 1), 1)
    return [{"mask": among(ids != 0), "segment_ids": own(filled + 1)}, {"mask": among(ids == 0)}]


def _whole(x: Array | None, cp: ContextParallel | None) -> Array | None:
    """All devices' tokens, in their original order."""
    if x is None or cp is None:
        return x
    gathered: Array = lax.all_gather(x, cp._axes, axis=1, tiled=True)
    return gathered[:, cp._global_rows().argsort()]


def _runs(inside: Array, rows: Array) -> Array:
    """The run of Trues around each token. It is empty at a False."""
    begin = lax.cummax(jnp.where(inside, 0, rows + 1), 1)
    end = lax.cummin(jnp.where(inside, rows.shape[1], rows), 1, reverse=True)
    return jnp.stack([begin, end], -1)
