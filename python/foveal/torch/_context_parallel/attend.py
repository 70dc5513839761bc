"""`attention` with `cp`: ring attention, Ulysses, or Ulysses around ring attention."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal import _context_parallel as rules
from foveal._arguments import (
    DOCUMENT_ARRAYS,
    FP8_SCALES,
    MASK_ARRAYS,
    Options,
    RingStepRows,
    argument_of,
)
from foveal.torch._context_parallel.agreement import agreed
from foveal.torch._context_parallel.collectives import (
    DifferentiableAllToAll,
    largest_logits,
    maximum,
)
from foveal.torch._context_parallel.context import ContextParallel, describe, wants_gradient
from foveal.torch._context_parallel.ring import attend_in_ring
from foveal.torch._context_parallel.rows import global_rows, piece_tables, span_arrays, upload
from foveal.torch._context_parallel.schedule import Schedule, make_schedule
from foveal.torch._context_parallel.ulysses import Ulysses
from foveal.torch._operator import dispatch, launch
from foveal.torch._operator.inputs import Attend, Inputs, Results
from foveal.torch._private import disable_dynamo


def split_of(cp: ContextParallel) -> tuple[bool, int, bool]:
    """Whether Ulysses runs, on how many ranks, and whether a ring does."""
    ulysses = "a2a" in cp._strategy or cp._ranks == 1  # On one rank every strategy is a local call.
    a2a_ranks = cp._groups[0].size() if ulysses else 1
    return ulysses, a2a_ranks, a2a_ranks < cp._ranks


@disable_dynamo
def attend_across_ranks(
    cp: ContextParallel, with_stats: bool, inputs: Inputs, options: Options
) -> Results:
    inputs = dispatch.with_fixed_slopes(inputs)
    groups, (_, a2a_ranks, in_ring) = cp._groups, split_of(cp)
    differentiable = [*map(wants_gradient, inputs[:5])]
    order, inputs = prepare(cp, False, with_stats, differentiable, inputs, options)

    run: Attend = partial(dispatch.attention, with_stats)
    if in_ring:
        schedule = schedule_for(cp, a2a_ranks, options, inputs.q.device)
        run = partial(attend_in_ring, groups[-1], schedule, with_stats=with_stats)

    def attend(inputs: Inputs, options: Options) -> Results:
        return run(add_spans(cp, inputs), options)

    if order is not None:
        # Around a ring nothing overlaps the all-to-alls: two groups' collectives never run at once.
        around = Ulysses(groups[0], order, inputs, overlap=not in_ring).around
        with ExitStack() as pending:
            start = partial(DifferentiableAllToAll, pending, groups[0])
            out, lse, max_logit = around(start, attend, options, with_stats)
    else:
        out, lse, max_logit = attend(inputs, options)
    return out, lse, largest_logits(groups, max_logit) if with_stats else max_logit


def prepare(
    cp: ContextParallel,
    compiled: bool,
    with_stats: bool,
    differentiable: list[bool],
    inputs: Inputs,
    options: Options,
) -> tuple[Tensor | None, Inputs]:
    """Checks the call on all ranks. Returns Ulysses' order of rows, if it runs, and the inputs with
    their documents and with the values that the ranks must share."""
    device, groups, (ulysses, a2a_ranks, in_ring) = inputs.q.device, cp._groups, split_of(cp)
    with agreed(groups, device) as fields:
        inputs = with_documents(cp, inputs, options)
        if inputs.select_indices is not None and device.type == "cpu":
            _check_lists(cp, inputs, options)
        rules.check_heads(inputs.q.shape[-2], a2a_ranks)
        if options.invariant:
            rules.check_invariant(cp._strategy, inputs.k.shape[-2], a2a_ranks, cp._ranks)
        fields |= _description(cp, inputs, options, with_stats, differentiable)
        fields["compiled"] = compiled and ulysses  # Which changes its all-to-alls.
    if inputs.device_seed is not None:
        # Every rank draws, which keeps their generators in step.
        drawn = inputs.device_seed * (cp._rank == 0)
        inputs = inputs._replace(device_seed=maximum(groups, drawn))
    if needs_largest_magnitudes(cp, inputs, options):
        inputs = _with_largest_magnitudes(cp, inputs)
    if not ulysses:
        return None, inputs
    order = cp._order(device, cp._rank - groups[0].rank(), a2a_ranks)
    return order if in_ring else order[: cp._total], inputs


def _check_lists(cp: ContextParallel, inputs: Inputs, options: Options) -> None:
    """A repeated index would otherwise raise on one rank, while the others wait for it."""
    (own,) = piece_tables([cp._placement.held(cp._rank)], inputs.q.device)
    rows = RingStepRows(own, own, cp._placement.stride, cp._total)
    launch.check(inputs, options, rows).check_lists(torch.get_num_threads())


def needs_largest_magnitudes(cp: ContextParallel, inputs: Inputs, options: Options) -> bool:
    return options.fp8 and inputs.q_scale is None and split_of(cp)[2] and cp.rows > 0


def _with_largest_magnitudes(cp: ContextParallel, inputs: Inputs) -> Inputs:
    """Each head's amax over all ranks, which FP8 ring steps take in place of scales."""
    operands = inputs.operands.values()
    finite = (x.detach().nan_to_num(0, 0, 0) for x in operands)
    rows = torch.cat([torch.linalg.vector_norm(x, math.inf, -1) for x in finite], -1)
    rows = rows.float().nan_to_num(0, 0)
    real = cp._valid_on(rows.device)[..., None]
    largest = maximum(cp._groups, rows.where(real, 0).amax(-2))
    scales = largest.split_with_sizes([x.shape[-2] for x in operands], -1)
    return inputs._replace(**dict(zip(FP8_SCALES, scales, strict=False)))


def with_documents(cp: ContextParallel, inputs: Inputs, options: Options) -> Inputs:
    """Checks the call, and adds the documents of the unsharded batch."""
    for name in DOCUMENT_ARRAYS:
        if getattr(inputs, name) is not None:
            raise ValueError(
                f"{name[:-2]} is given beside cp; expected cp alone, which has lengths"
            )
    q, k = inputs.q, inputs.k
    if inputs.q_scale is not None:  # A ring step would take them beside 16-bit input too.
        launch.check(inputs._replace(bias=None, mask=None, mask_key=None), options)
    rules.check_one_mask(cp._spans, partial(getattr, inputs))
    launch.check_ring_step(inputs, options, cp._total)
    rules.check_rows(cp.rows, q=q.shape, k=k.shape)
    if cp._batch_size is not None and (q.ndim == 3 or len(q) != cp._batch_size):
        raise ValueError(
            f"q has shape {list(q.shape)}; expected a batch of {cp._batch_size}, one for each list "
            "in cp's lengths"
        )
    if cp._spans is not None and cp._spans.rows[:-1] not in ((), q.shape[:-3]):
        raise ValueError(
            f"q has shape {list(q.shape)}; expected a batch of {cp._spans.rows[0]}, as in cp's mask"
        )
    return add_documents(cp, inputs)


def add_documents(cp: ContextParallel, inputs: Inputs) -> Inputs:
    q, packed = inputs.q, inputs.q.ndim == 3

    def moved() -> dict[str, Tensor]:
        arrays = cp._documents.arrays(packed)
        return {name: upload(x, q.device) for name, x in arrays.items()}

    documents: dict[str, Any] = {}
    for name, array in cp._cached(("documents", q.device, packed), moved).items():
        both = array if packed else array.expand(len(q), *array.shape[1:])
        documents |= {f"{name}_q": both, f"{name}_k": both}
    return inputs._replace(**documents)


def add_spans(cp: ContextParallel, inputs: Inputs) -> Inputs:
    """Adds cp's own mask, if it has one, to the rows that Ulysses has pooled, if it runs."""
    if (spans := cp._spans) is None:
        return inputs
    q, (_, a2a_ranks, _) = inputs.q, split_of(cp)

    def moved() -> dict[str, Tensor]:
        placement = cp._placement.pool(a2a_ranks)
        rows = global_rows(placement.held(cp._rank // a2a_ranks), placement.stride)
        arrays = span_arrays(spans, rows[: q.shape[-3]])
        return {name: upload(x, q.device) for name, x in arrays.items()}

    arrays: dict[str, Any] = cp._cached(("spans", q.device, a2a_ranks, spans), moved)
    if q.ndim == 4 and len(spans.rows) == 1:
        arrays = {name: x.expand(len(q), *x.shape) for name, x in arrays.items()}
    return inputs._replace(**arrays)


def _description(
    cp: ContextParallel,
    inputs: Inputs,
    options: Options,
    with_stats: bool,
    differentiable: list[bool],
) -> dict[str, object]:
    tensors = dict(zip(Inputs._fields, map(describe, inputs, differentiable), strict=False))
    for name in ("alibi", *MASK_ARRAYS, "select_indices"):
        tensors[argument_of(name)] = describe(getattr(inputs, name), False)
    settings = options._asdict()
    settings["window"] = settings.pop("window_left"), settings.pop("window_right")
    if inputs.device_seed is not None:
        settings["seed"] = None
    return cp._facts | {"strategy": cp._strategy, "return_stats": with_stats} | tensors | settings


def schedule_for(
    cp: ContextParallel, a2a_ranks: int, options: Options, device: torch.device
) -> Schedule:
    def make() -> Schedule:
        placement = cp._placement.pool(a2a_ranks)
        traffic = rules.traffic(placement, rules.with_spans(cp._batch, cp._spans), options)
        rank = cp._rank // a2a_ranks
        return make_schedule(placement, traffic, cp._total, cp._strategy, rank, device)

    mask = rules.mask_of(options), cp._spans
    return cp._cached(("schedule", device, cp._strategy, a2a_ranks, mask), make)
