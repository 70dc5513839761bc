"""Ring attention: local queries attend to other devices' keys, one ring step at a time.

XLA orders the work. A barrier ties each exchange to the step two before its own, so it can overlap
the step between, but cannot start sooner and pile up keys in memory.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from foveal import _context_parallel as rules
from foveal import _core
from foveal.jax._collectives import permute, vary_alike
from foveal.jax._context_parallel.context import ContextParallel
from foveal.jax._context_parallel.schedule import Round, Table, make_schedule
from foveal.jax._operator.call import (
    Arrays,
    Call,
    keys_and_values,
    output_dtype,
    so_far,
    statistics_dtype,
)
from foveal.jax._operator.mapping import mappable
from foveal.jax._operator.sharding import launch_sharded


@dataclasses.dataclass(frozen=True)
class Ring:
    """Runs either pass of a `Call`. max_logit is the device's own."""

    cp: ContextParallel
    axes: tuple[str, ...]
    pooled: int  # How many devices have pooled their rows by Ulysses.
    documents_known: bool

    def __call__(self, call: Call, operands: Arrays) -> Arrays:
        return getattr(_Pass(self, call, operands), call.direction)()  # type: ignore[no-any-return]


class _Pass:
    """One pass. Keys and values in transit, and their gradients, have their tokens on axis 0."""

    def __init__(self, ring: Ring, call: Call, operands: Arrays) -> None:
        cp = ring.cp
        placement = cp._placement().pool(ring.pooled)
        batch = cp._batch(cp._spans)
        traffic = rules.traffic(placement, batch, call.options, known=ring.documents_known)
        self.schedule = make_schedule(placement, traffic, cp.strategy)
        self.call = call._replace(ring=None, ring_step=(placement.stride, cp.total_length))
        self.operands, self.axes, self.rank = operands, ring.axes, jax.lax.axis_index(ring.axes)
        self.axis = 0 if call.packed else 1
        self.own_keys = {
            name: operands[name].swapaxes(0, self.axis) for name in keys_and_values(operands)
        }
        self.totals: Arrays = {}

    def forward(self) -> Arrays:
        types = self.call._replace(ring_step=None).result_types(
            {n: self.operands[n] for n in ("q", *self.own_keys)}
        )
        for name, result in types.items():
            self.totals[name] = self._filled(result.shape, -np.inf)
        self.totals |= self._carried("out", types["out"].shape)
        self._sweep()
        return {name: self.totals[name] for name in types}

    def _sweep(self) -> None:
        """Runs the ring steps of all local queries, and sends nothing back."""
        own = self.schedule.own

        def attend(keys: Arrays, ring_steps: list[Table]) -> None:
            for pieces in ring_steps:
                self.totals = self._ring_step(keys, own, pieces, self.totals)

        self._circulate(
            lambda: attend(self.own_keys, [own]),
            lambda round_, keys: attend(keys, round_.ring_steps),
        )

    def backward(self) -> Arrays:
        own, (first_half, second_half) = self.schedule.own, self.schedule.halves
        primals = {name: self.operands[name.removeprefix("d")] for name in self.call.results}
        self.totals = self._carried("dq", primals["dq"].shape)
        if self.call.options.precise:  # Each query's sum over all its keys must come first.
            *rows, dim = primals["dq"].shape
            self.totals["corrections"] = self._filled((*rows, dim + _core.EXCESS_COLUMNS), 0)
            self._sweep()
        self.totals = {name: self._filled(x.shape, 0) for name, x in primals.items()} | self.totals
        returning: list[tuple[jax.Array, Arrays]] = []

        def attend_own(queries: Table) -> None:
            # Every real query sees its own key, so the halves touch each once, as dsink needs.
            self.totals = self._ring_step(self.own_keys, queries, own, self.totals)

        def add_arrivals() -> None:
            while returning:
                rows, partials = returning.pop(0)
                for name, partial in partials.items():
                    self.totals[name] = _add_rows(self.totals[name], rows, partial, self.axis)

        def attend(round_: Round, keys: Arrays) -> None:
            totals = {
                name: x for name, x in self.totals.items() if name not in ("dk", "dv", "dsink")
            }
            for name, x in keys.items():
                totals[f"d{name}"] = self._filled(x.swapaxes(0, self.axis).shape, 0)
            for pieces in round_.ring_steps:
                totals = self._ring_step(keys, own, pieces, totals)
            partials = {
                name: totals.pop(name).swapaxes(0, self.axis) for name in map("d{}".format, keys)
            }
            self.totals |= totals
            add_arrivals()
            returning.extend(self._return_gradients(round_, partials))

        self._circulate(lambda: attend_own(first_half), attend)
        attend_own(second_half)
        add_arrivals()
        return {name: self.totals[name].astype(output_dtype(x)) for name, x in primals.items()}

    def _circulate(self, first: Callable[[], None], visit: Callable[[Round, Arrays], None]) -> None:
        rounds = self.schedule.rounds
        fetches = map(self._fetch, rounds)
        in_flight = next(fetches, {})
        first()
        for round_ in rounds:
            self.own_keys, keys, self.totals = jax.lax.optimization_barrier(
                vary_alike((self.own_keys, in_flight, self.totals))
            )
            in_flight = next(fetches, {})
            if round_.order is not None:
                keys = _take(keys, round_.order.rows_of(self.rank))
            visit(round_, keys)

    def _fetch(self, round_: Round) -> Arrays:
        arrivals = [
            permute(_take(self.own_keys, sent.rows_of(self.rank)), self.axes, pairs)
            for pairs, sent in round_.hops
        ]
        return {name: jnp.concatenate([keys[name] for keys in arrivals]) for name in self.own_keys}

    def _return_gradients(self, round_: Round, partials: Arrays) -> list[tuple[jax.Array, Arrays]]:
        """For each hop, the local key rows, and the partial dk and dv that arrive for them."""
        ends = np.cumsum([hop.sent.size for hop in round_.hops])
        if round_.order is not None:
            order = round_.order.rows_of(self.rank)
            partials = {
                name: _add_rows(self._filled((ends[-1], *x.shape[1:]), 0), order, x, 0)
                for name, x in partials.items()
            }
        arrivals = []
        for (pairs, sent), end in zip(round_.hops, ends, strict=True):
            part = {name: x[end - sent.size : end] for name, x in partials.items()}
            back = [pair[::-1] for pair in pairs]
            arrivals.append((sent.rows_of(self.rank), permute(part, self.axes, back)))
        return arrivals

    def _ring_step(self, keys: Arrays, queries: Table, pieces: Table, totals: Arrays) -> Arrays:
        operands = self.operands | {name: x.swapaxes(0, self.axis) for name, x in keys.items()}
        operands["query_pieces"] = jnp.asarray(queries)[self.rank]
        operands["key_pieces"] = jnp.asarray(pieces)[self.rank]
        operands |= {so_far(name): x for name, x in totals.items()}
        call = self.call._replace(results=tuple(totals))
        return mappable(launch_sharded, call)(vary_alike(operands))

    def _carried(self, name: str, shape: tuple[int, ...]) -> Arrays:
        """out or dq, with its accumulator and what else the ring steps pass on to each other."""
        q, ids = self.operands["q"], self.operands.get("segment_ids_q")
        state = {
            name: jax.lax.empty(shape, output_dtype(q)),
            f"{name}_sums": jax.lax.empty(shape, statistics_dtype(q)),
            "keys_met": jnp.zeros(shape[:-2], np.int32),
        }
        if ids is not None:
            state["segments"] = jnp.zeros((1 + ids.size, 4), np.int32)
        return state

    def _filled(self, shape: tuple[int, ...], value: float) -> jax.Array:
        return jnp.full(shape, value, statistics_dtype(self.operands["q"]))


def _take(keys: Arrays, rows: jax.Array) -> Arrays:
    return {name: x.at[rows].get(mode="fill", fill_value=0) for name, x in keys.items()}


def _add_rows(total: jax.Array, rows: jax.Array, terms: jax.Array, axis: int) -> jax.Array:
    """Adds `terms`, which has its tokens first, to these rows along `axis`."""
    total, rows, terms = vary_alike((total, rows, terms.swapaxes(0, axis)))
    where = (*[slice(None)] * axis, rows)
    return jnp.asarray(total).at[where].add(terms, mode="drop", wrap_negative_indices=False)
