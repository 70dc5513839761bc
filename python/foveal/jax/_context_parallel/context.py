"""`ContextParallel`: which device holds which rows. It is static."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, get_abstract_mesh

from foveal import _context_parallel as rules
from foveal import _core
from foveal._arguments import Reader, Spans
from foveal._context_parallel import HostSpans, Layout, Strategy
from foveal.jax._context_parallel.schedule import table_of

_read = Reader(Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class ContextParallel:
    """Spreads tokens over a mesh axis, for `attention(..., cp=cp)`.

    It is hashable, and holds no array. docs/context-parallel.md describes the strategies and
    layouts.

    Attributes:
        total_length: The tokens of a pack, or of each batch row, before sharding.
        axis_name: The mesh axis, or a pair `(a2a axis, p2p axis)`, which `"a2a+p2p"` needs. With a
            pair, tokens are split over `(p2p axis, a2a axis)`.
        strategy: `"p2p"`, `"all_gather"`, `"a2a"` or `"a2a+p2p"`.
        layout: `"zigzag"`, `"contiguous"`, `"striped"`, `"balanced"` or `"document_zigzag"`.
        lengths: Document lengths that are known while tracing, and add up to `total_length`. The
            last two layouts place rows by them. They are the documents of a call without
            `segment_ids`.
        multiple_of: `rows` is a multiple of this.
        mesh: By default the current one, of `jax.set_mesh` or `shard_map`.
        mask: Unsharded `Spans` that are known while tracing, for all batch rows alike. Every call
            with this `cp` applies them, in place of its own `mask`. `"balanced"` evens their work,
            and keys that they hide from a device do not travel to it.
    """

    total_length: int
    _: dataclasses.KW_ONLY
    axis_name: str | tuple[str, str]
    strategy: Strategy = "p2p"
    layout: Layout = "zigzag"
    lengths: Sequence[int] | None = None
    multiple_of: int = 1
    mesh: Mesh | AbstractMesh | None = None
    mask: Spans[Any] | HostSpans | None = dataclasses.field(default=None, repr=False)
    _placed_by: HostSpans | None = dataclasses.field(default=None, repr=False, init=False)

    def __post_init__(self) -> None:
        names: Any = self.axis_name
        is_pair = isinstance(names, tuple) and len(set(names)) == len(names) == 2
        if not (is_pair or isinstance(names, str)):
            raise _read.wrong_type("axis_name", names, "a mesh axis, or a tuple of two")
        # Collectives run over two axes as over one, so every strategy takes a pair.
        rules.check_strategy(
            self.strategy, "axis_name", names if self.strategy == "a2a+p2p" else None
        )
        total = _read.integer("total_length", self.total_length)
        if total < 0:
            raise ValueError(f"total_length is {total}; expected 0 or more")
        if self.lengths is not None:
            rows, nested = rules.read_lengths("lengths", self.lengths)
            if nested or sum(rows[0]) != total:
                raise ValueError(
                    f"lengths is {self.lengths!r:.80}; expected one list that adds up to "
                    f"total_length, {total}"
                )
            object.__setattr__(self, "lengths", tuple(rows[0]))
        elif self.layout == "document_zigzag":
            raise ValueError('lengths is None; layout "document_zigzag" expects the documents')
        rules.place(self._batch(None), self.layout, 1, self.multiple_of)
        spans = self.mask if isinstance(self.mask, HostSpans) else _read_spans(self.mask)
        self._batch(spans)  # Checks them.
        object.__setattr__(self, "mask", spans)
        object.__setattr__(self, "_placed_by", spans)

    def __getstate__(self) -> dict[str, Any]:
        """Devices cannot be pickled, and only the mesh's axes matter."""
        return vars(self) | {"mesh": self.mesh and self.mesh.abstract_mesh}

    def __deepcopy__(self, _: object = None) -> ContextParallel:
        return self

    __copy__ = __deepcopy__

    @property
    def rows(self) -> int:
        """Of each device, padding included."""
        return self._placement().rows

    def with_strategy(self, strategy: Strategy) -> ContextParallel:
        """The same placement under another strategy, for some of a model's layers."""
        return self._placed_alike(strategy=strategy)

    def with_mask(self, mask: Spans[Any] | None) -> ContextParallel:
        """The same placement under other static spans, or under none, for some of the layers."""
        return self._placed_alike(mask=mask)

    def shard(self, x: Array | np.ndarray[Any, Any], dim: int = 0, *, fill: float = 0) -> Array:
        """Outside `shard_map`: pads the tokens along `dim` with `fill`, and orders them so that an
        even split gives each device its `rows`."""
        dim = _token_axis(x, dim, self.total_length)
        rows = self._global_rows()
        widths = [(0, len(rows) - self.total_length if a == dim else 0) for a in range(x.ndim)]
        return self._take(jnp.pad(x, widths, constant_values=fill), rows, dim, self._axes)

    def unshard(self, x: Array | np.ndarray[Any, Any], dim: int = 0) -> Array:
        """Outside `shard_map`: undoes `shard`."""
        order = self._global_rows().argsort()
        dim = _token_axis(x, dim, len(order))
        return self._take(jnp.asarray(x), order[: self.total_length], dim, None)

    def _placed_alike(self, **changes: Any) -> ContextParallel:
        other = dataclasses.replace(self, **changes)
        object.__setattr__(other, "_placed_by", self._placed_by)
        return other

    @property
    def _spans(self) -> HostSpans | None:
        return cast(HostSpans | None, self.mask)

    @property
    def _axes(self) -> tuple[str, ...]:
        """Those that split the tokens, the slowest first."""
        return (self.axis_name,) if isinstance(self.axis_name, str) else self.axis_name[::-1]

    def _mesh(self) -> Mesh | AbstractMesh:
        mesh = get_abstract_mesh() if self.mesh is None else self.mesh
        if not set(self._axes) <= set(mesh.axis_names):
            raise ValueError(
                f"axis_name is {self.axis_name!r}; expected among the mesh's axes, "
                f"{mesh.axis_names}. Give ContextParallel a mesh, or use jax.set_mesh"
            )
        return mesh

    def _batch(self, spans: HostSpans | None) -> _core.Batch:
        lengths = [self.total_length] if self.lengths is None else [*self.lengths]
        return rules.with_spans(_core.Batch([lengths], None), spans)

    def _placement(self) -> _core.Placement:
        return _place(self, math.prod(self._mesh().shape[axis] for axis in self._axes))

    def _global_rows(self) -> np.ndarray[Any, Any]:
        """Those of all devices, end to end."""
        placement = self._placement()
        runs = table_of(_core.Runs.joined([*map(placement.held, range(placement.ranks))]))
        rows = [first + placement.stride * np.arange(count) for _, first, count in runs]
        return np.concatenate([np.arange(0), *rows]).astype(np.int32)

    def _own_rows(self) -> Array:
        """Inside `shard_map`: the global rows that this device holds."""
        by_device = self._global_rows().reshape(self._placement().ranks, self.rows)
        return jnp.asarray(by_device)[jax.lax.axis_index(self._axes)]

    def _take(
        self, x: Array, rows: np.ndarray[Any, Any], dim: int, split: tuple[str, ...] | None
    ) -> Array:
        mesh, taken = self._mesh(), x.at[(*[slice(None)] * dim, rows)]
        if not mesh.explicit_axes:
            return taken.get(unique_indices=True)

        def sharding(tokens: tuple[str, ...] | None) -> NamedSharding:
            spec = [*jax.typeof(x).sharding.spec]
            spec[dim] = tokens
            return NamedSharding(mesh, PartitionSpec(*spec))

        # In two steps, since JAX 0.12.1 cannot transpose a gather that also splits its result.
        whole = taken.get(unique_indices=True, out_sharding=sharding(None))
        is_explicit = set(self._axes) <= set(mesh.explicit_axes)
        result: Array = jax.sharding.reshard(whole, sharding(split if is_explicit else None))
        return result


@functools.lru_cache(maxsize=16)
def _place(cp: ContextParallel, ranks: int) -> _core.Placement:
    return rules.place(cp._batch(cp._placed_by), cp.layout, ranks, cp.multiple_of)


def _read_spans(mask: object) -> HostSpans | None:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(mask)):
        raise TypeError(
            "mask is traced; ContextParallel expects spans that are known while tracing. Pass "
            "traced ones to attention"
        )
    on_host = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, Array) else x, mask)
    spans = rules.read_spans(_read, on_host, lambda x: x.astype(np.int32).tobytes())
    if spans is not None and len(spans.rows) > 1:
        raise ValueError(
            "mask has a batch axis; ContextParallel expects one batch row's spans, which serve "
            "all. Pass spans that differ between batch rows to attention"
        )
    return spans


def _token_axis(x: Any, dim: int, tokens: int) -> int:
    if not isinstance(x, (Array, np.ndarray)):
        raise _read.wrong_type("x", x, "an array")
    shape = x.shape
    if not -len(shape) <= _read.integer("dim", dim) < len(shape) or shape[dim] != tokens:
        raise ValueError(f"x has shape {list(shape)}; expected {tokens} tokens along dim {dim}")
    return dim % len(shape)
