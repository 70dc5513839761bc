"""Ulysses (`a2a`): all-to-alls turn shards of tokens into shards of heads, and back again."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from foveal._arguments import FP8_SCALES
from foveal._context_parallel import head_parts
from foveal.jax._operator import counters as _counters
from foveal.jax._operator.call import Arrays, keys_and_values


class Ulysses:
    """`order` picks the rows to attend with from all that arrive. With `overlap`, a device's key
    heads go in two parts, so that XLA can run one's all-to-alls beside the other's attention."""

    def __init__(
        self, axes: tuple[str, ...], order: Array, operands: Arrays, overlap: bool
    ) -> None:
        self.axes, self.order, self.operands = axes, order, operands
        self.ranks, self.rank = jax.lax.axis_size(axes), jax.lax.axis_index(axes)
        self.rows, self.heads = operands["q"].shape[-3:-1]
        self.token_axis = operands["q"].ndim - 3
        kv_heads = operands["k"].shape[-2]
        self.copies, self.parts = head_parts(self.heads, kv_heads, self.ranks, overlap)

    def around(self, attend: Callable[[Arrays], Arrays]) -> Arrays:
        """max_logit is -inf for the heads of other devices."""
        parts = [attend(self._part(heads, key_heads)) for heads, key_heads in self.parts]
        results = {
            "out": self._shard_tokens([part["out"] for part in parts], 0),
            "lse": self._shard_tokens([part["lse"][..., None] for part in parts], -jnp.inf)[..., 0],
        }
        if "max_logit" in parts[0]:
            own = jnp.concatenate([part["max_logit"] for part in parts])
            is_own = jnp.arange(self.ranks)[:, None] == self.rank
            results["max_logit"] = jnp.where(is_own, own, -jnp.inf).ravel()
        return results

    def _part(self, heads: slice, key_heads: slice) -> Arrays:
        operands, tokens = dict(self.operands), self.token_axis
        first = self.rank * (self.heads // self.ranks) + heads.start

        def own_heads(x: Array, axis: int) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, first, heads.stop - heads.start, axis)

        def own_key_heads(x: Array) -> Array:
            return self._shard_heads(jnp.repeat(x, self.copies, -2), key_heads, tokens + 1, tokens)

        operands["q"] = self._shard_heads(operands["q"], heads, tokens + 1, tokens)
        for name in keys_and_values(operands):
            operands[name] = own_key_heads(operands[name])
        for name in operands.keys() & {"sink", "alibi"}:
            operands[name] = own_heads(operands[name], 0)
        for name in operands.keys() & set(FP8_SCALES):
            by_query_head = jnp.repeat(operands[name], self.heads // operands[name].shape[-1], -1)
            stride = (heads.stop - heads.start) // operands[name[0]].shape[-2]
            operands[name] = own_heads(by_query_head, -1)[..., ::stride]
        if "counters" in operands:
            operands["counters"] = _counters.advance(operands["counters"], 0, first)
        for name in sorted(operands.keys() & {"bias", "mask"}):
            x = jax.lax.broadcast_to_rank(operands[name], tokens + 3)
            if x.shape[-3:-1] == (self.heads, self.rows):
                x = self._shard_heads(x, heads, tokens, tokens + 1)
            elif x.shape[-2] == self.rows:
                x = self._gathered(x, tokens + 1)
            elif x.shape[-3] > 1:
                x = own_heads(x, tokens)
            operands[name] = x
        if "mask_query" in operands:
            operands["mask_query"] = self._gathered(operands["mask_query"], tokens)
        if (indices := operands.get("select_indices")) is not None:
            if indices.shape[-2] == 1:
                operands["select_indices"] = self._gathered(indices, tokens)
            else:
                operands["select_indices"] = own_key_heads(indices)
        return operands

    def _gathered(self, x: Array, token_axis: int) -> Array:
        whole: Array = jax.lax.all_gather(x, self.axes, axis=token_axis, tiled=True)
        return whole.take(self.order, token_axis)

    def _shard_heads(self, x: Array, part: slice, head_axis: int, token_axis: int) -> Array:
        before, heads, after = x.shape[:head_axis], x.shape[head_axis], x.shape[head_axis + 1 :]
        x = x.reshape(*before, self.ranks, heads // self.ranks, *after)
        x = jax.lax.slice_in_dim(x, part.start, part.stop, axis=head_axis + 1)
        x = jax.lax.collapse(x, head_axis, head_axis + 2)
        x = jax.lax.all_to_all(x, self.axes, head_axis, token_axis, tiled=True)
        return x.take(self.order, token_axis)

    def _shard_tokens(self, parts: list[Array], padding: float) -> Array:
        tokens, arrived = self.token_axis, []
        for x in parts:
            batch, (heads, columns) = x.shape[:tokens], x.shape[-2:]
            rows = jnp.full((*batch, self.ranks * self.rows, heads, columns), padding, x.dtype)
            rows = rows.at[..., self.order, :, :].set(x, unique_indices=True)
            rows = jax.lax.all_to_all(rows, self.axes, tokens, tokens + 1, tiled=True)
            arrived.append(rows.reshape(*batch, self.rows, self.ranks, heads, columns))
        return jax.lax.collapse(jnp.concatenate(arrived, -2), tokens + 1, tokens + 3)
