"""`attention` with `cp` in a compiled graph.

Whatever depends on the packing runs inside operators: the checks, and the kernels with their ring.
Ulysses is traced around them, so autograd saves the same tensors as in an eager call.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal import _context_parallel as rules
from foveal._arguments import FP8_SCALES, Options
from foveal.torch._context_parallel import attend, handles, ring
from foveal.torch._context_parallel.collectives import largest_logits
from foveal.torch._context_parallel.context import ContextParallel, wants_gradient
from foveal.torch._context_parallel.handles import CONTEXT, TracedAllToAll, context_of
from foveal.torch._context_parallel.ulysses import Ulysses
from foveal.torch._operator import dispatch, launch
from foveal.torch._operator.dispatch import INPUTS, by_name
from foveal.torch._operator.inputs import Inputs, Results, flatten


def attend_traced(
    cp: ContextParallel, with_stats: bool, inputs: Inputs, options: Options
) -> Results:
    context, (ulysses, a2a_ranks, in_ring) = handles.arguments_for(cp), attend.split_of(cp)
    rows = 0
    if ulysses:  # Bad shapes would fail in the traced code, before `_prepare` could name them.
        rules.check_rows(cp.rows, **{name: x.shape for name, x in inputs.operands.items()})
        if inputs.select_indices is not None:
            rules.check_lists(inputs.select_indices.shape, inputs.k.shape, options.query_block)
        rows = a2a_ranks * cp.rows if in_ring else cp._total
    shared = ["device_seed"] if inputs.device_seed is not None else []
    if attend.needs_largest_magnitudes(cp, inputs, options):
        shared += FP8_SCALES[: len(inputs.operands)]
    order, *values = _prepare(
        *context,
        rows,
        shared,
        with_stats,
        [wants_gradient(x) for x in inputs[:5]],
        *flatten([None if x is None else x.detach() for x in inputs], options),
    )
    inputs = inputs._replace(**dict(zip(shared, values, strict=True)))

    def run(inputs: Inputs, options: Options) -> Any:
        return _forward(*context, order, with_stats, *flatten(inputs, options))

    if ulysses:
        start = partial(TracedAllToAll, order, cp._groups[0])
        around = Ulysses(cp._groups[0], order, inputs, overlap=False).around
        out, lse, max_logit = around(start, run, options, with_stats)
    else:
        out, lse, max_logit = run(inputs, options)
    return out, lse, _largest_logits(*context, max_logit) if with_stats else max_logit


def _prepared(handle: Tensor, way: list[str], _: int, shared: list[str], *call: Any) -> Any:
    order, inputs = attend.prepare(context_of(handle, way), True, *call)
    order = inputs.q.new_empty(0, dtype=torch.int64) if order is None else order
    results = order, *(getattr(inputs, name) for name in shared)
    return [x.clone(memory_format=torch.contiguous_format) for x in results]


def _prepared_shapes(_: Tensor, __: Any, rows: int, shared: list[str], *call: Any) -> Any:
    inputs = call[-2]
    results = [inputs.q.new_empty(rows, dtype=torch.int64)]
    for name in shared:
        if name in FP8_SCALES:
            x = getattr(inputs, name[0])
            results.append(x.new_empty(*x.shape[:-3], x.shape[-2], dtype=torch.float32))
        else:
            results.append(torch.empty_like(inputs.device_seed))
    return results


def _run(direction: int, handle: Tensor, way: list[str], *arguments: Any) -> Any:
    """The forward (0) or backward (1) kernels, between Ulysses' all-to-alls if there are any."""
    cp, (*leading, inputs, options) = context_of(handle, way), arguments
    _, a2a_ranks, in_ring = attend.split_of(cp)
    passes: Any = launch.forward, launch.backward
    if in_ring:
        schedule = attend.schedule_for(cp, a2a_ranks, options, inputs.q.device)
        passes = ring.kernels(cp._groups[-1], schedule)
    inputs = attend.add_spans(cp, attend.add_documents(cp, inputs))
    return passes[direction](*leading, inputs, options)


# Checks the call on all ranks. It returns Ulysses' `rows` indices, and the inputs named `shared`.
_prepare = handles.define(
    f"_cp_prepare({CONTEXT}, SymInt rows, str[] shared, bool with_stats, bool[] differentiable, "
    f"{INPUTS}) -> Tensor[]",
    by_name(_prepared, 6),
    by_name(_prepared_shapes, 6),
)
_forward = handles.define(
    f"_cp_attention({CONTEXT}, Tensor after, bool with_max_logit, {INPUTS}) "
    "-> (Tensor, Tensor, Tensor)",
    by_name(lambda handle, way, _, *call: _run(0, handle, way, *call), 4),
    by_name(lambda *call: launch.result_shapes(*call[3:]), 4),
)
_backward = handles.define(
    f"_cp_attention_backward({CONTEXT}, {dispatch.BACKWARD_SCHEMA}",
    by_name(partial(_run, 1), 8),
    by_name(lambda *call: launch.traced_backward(*call[2:]), 8),
)
_largest_logits = handles.define(
    f"_cp_largest_logits({CONTEXT}, Tensor max_logit) -> Tensor",
    lambda handle, way, values: largest_logits(context_of(handle, way)._groups, values),
    lambda handle, way, values: torch.empty_like(values),
)


def _differentiable(handle: Tensor, way: list[str], after: Tensor, *call: Any) -> Any:
    def forward(with_max_logit: bool, inputs: Inputs, options: Options) -> Any:
        arguments = handle, way, after, with_max_logit, *flatten(inputs, options)
        return dispatch.below_autograd(_forward, *arguments)

    backward = partial(dispatch.below_autograd, _backward, handle, way)
    return dispatch.differentiable(dispatch.FovealAttention.apply, (forward, backward), *call)


dispatch.library.impl("_cp_attention", by_name(_differentiable, 4), "Autograd")
