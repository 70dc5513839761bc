"""The operators' kernels: allocate results and workspace, and call the C++ library."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal import _core
from foveal._arguments import Options, RingStepRows, argument_of, unknown_dtype
from foveal.torch import _private
from foveal.torch._operator.inputs import Inputs, Results

_CPU = -1
_GPU_HEAD_MULTIPLE = 8
_Gradients: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
# Takes a shape, its dense strides and a dtype.
_Allocator: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
_DTYPES = {getattr(torch, name): dtype for name, dtype in _core.DType.__members__.items()}


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype is torch.float8_e4m3fn else q.dtype


def statistics_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype is torch.float64 else torch.float32


def _device_number(tensor: Tensor) -> int:
    # PyTorch's ROCm builds call their devices "cuda" too.
    first = _core.FIRST_ROCM_DEVICE if torch.version.hip else 0
    return first + (tensor.device.index or 0) if tensor.is_cuda else _CPU


def _described(inputs: Inputs) -> Inputs:
    """`inputs` without their memory. Only what C++ has no name for is refused here."""
    described: dict[str, Any] = {}
    for field, x in inputs._asdict().items():
        if x is None:
            continue
        name = argument_of(field)
        if not (x.is_cuda or x.is_cpu or (x.is_meta and inputs.q.is_meta)):
            raise ValueError(f"{name} is on {x.device}; expected q's CPU or CUDA device")
        if x.dtype not in _DTYPES:
            raise unknown_dtype(name, x.dtype)
        if x.is_nested:
            raise ValueError(f"{name} is nested and strided; expected layout=torch.jagged")
        if x.layout is not torch.strided:
            raise ValueError(f"{name} has layout {x.layout}; expected a dense tensor")
        described[field] = 0, _DTYPES[x.dtype], _device_number(x), x.shape, (0,) * x.ndim
    return inputs._replace(**described)


def check(inputs: Inputs, options: Options, ring_step: RingStepRows | None = None) -> _core.Problem:
    """Validates a call."""
    try:
        return _core.Problem(inputs, options, ring_step)
    except BufferError:
        _described(inputs)  # It names the tensor.
        raise


def addressable(tensor: Tensor) -> Tensor:
    """`tensor` if kernels can use it in place, and else a dense copy with zeros after each head."""
    if _core.addressable(tensor):
        return tensor
    size = tensor.shape[-1]
    if size % _GPU_HEAD_MULTIPLE == 0:
        return tensor.clone(memory_format=torch.contiguous_format)
    padded = tensor.new_zeros(*tensor.shape[:-1], size + -size % _GPU_HEAD_MULTIPLE)
    padded[..., :size] = tensor
    return padded


def addressable_inputs(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    if options.scale is None:  # The default must not follow a padded head size.
        options = options._replace(scale=inputs.q.shape[-1] ** -0.5)
    inputs, size = inputs.changed(addressable), options.value_dim
    # Here the padding is more of k's columns. Their results are cut off, and their dout is zero.
    if size is not None and not _core.addressable(inputs.k[..., :size]):
        options = options._replace(value_dim=size + -size % _GPU_HEAD_MULTIPLE)
    return inputs, options


def with_quick_bias(inputs: Inputs) -> Inputs:
    """A GPU reads a bias many times slower unless its key axis is contiguous. This copies such a
    bias, without expanding the axes along which it is broadcast."""
    bias = inputs.bias
    if bias is None or not bias.is_cuda or not 0 < bias.ndim <= 4 or bias.stride(-1) <= 1:
        return inputs
    own = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]
    return inputs._replace(bias=own.contiguous().expand_as(bias))


def unpadded(result: Tensor, size: int) -> Tensor:
    if result.shape[-1] == size:
        return result
    return result[..., :size].clone(memory_format=torch.contiguous_format)


def unpadded_gradients(inputs: Inputs, *gradients: Tensor) -> list[Tensor]:
    """dq, dk and dv, which is empty if there is no v."""
    pairs = zip(gradients, inputs.operands.values(), strict=False)
    results = [unpadded(gradient, x.shape[-1]) for gradient, x in pairs]
    return [*results, results[0].new_empty(0)] if inputs.v is None else results


def _resources(workspace: Tensor) -> _core._Resources:
    device = workspace.get_device()
    stream = 0 if device == _CPU else _private.current_stream(device)
    return workspace.data_ptr(), workspace.numel(), stream, torch.get_num_threads()


def _plain_allocator(q: Tensor) -> _Allocator:
    return lambda shape, _, dtype: q.new_empty(shape, dtype=dtype)


def _quick_allocator(q: Tensor) -> _Allocator:
    """Inductor's allocators skip the dispatcher, but serve only the current GPU. An empty tensor
    is left to the plain one, since PyTorch gives it strides by another rule."""
    device = q.get_device()
    suits = q.numel() and (device == _CPU or device == _private.current_device())
    quick = _private.empty_on_cpu if device == _CPU else _private.empty_on_current_gpu
    return (suits and quick) or _plain_allocator(q)


def _empty_results(empty: _Allocator, q: Tensor, size: int, with_max_logit: bool) -> Results:
    *rows, heads, _ = q.shape
    wide = statistics_dtype(q)
    row, batch = heads * size, rows[-1] * heads
    skipped = 2 - len(rows)  # A pack has no batch axis.
    return (
        empty((*rows, heads, size), (batch * size, row, size, 1)[skipped:], output_dtype(q)),
        empty((*rows, heads), (batch, heads, 1)[skipped:], wide),
        empty((heads if with_max_logit else 0,), (1,), wide),
    )


def _empty_gradients(with_dsink: bool, with_dbias: bool, inputs: Inputs) -> _Gradients:
    q, bias, dtype = inputs.q, inputs.bias, output_dtype(inputs.q)
    shapes = q.shape, inputs.k.shape, (0,) if inputs.v is None else inputs.v.shape
    dq, dk, dv = (q.new_empty(shape, dtype=dtype) for shape in shapes)
    dsink = q.new_empty(q.shape[-2] if with_dsink else 0, dtype=statistics_dtype(q))
    if with_dbias and bias is not None:
        return dq, dk, dv, dsink, bias.new_empty(bias.shape)
    return dq, dk, dv, dsink, dq.new_empty(0)


def forward(with_max_logit: bool, inputs: Inputs, options: Options) -> Results:
    """Returns out, lse and max_logit, which is empty unless it was asked for."""
    inputs = with_quick_bias(inputs)
    problem = check(inputs, options)
    if not problem.addressable():
        out, lse, max_logit = forward(with_max_logit, *addressable_inputs(inputs, options))
        return unpadded(out, inputs.value_size(options)), lse, max_logit

    empty = _quick_allocator(inputs.q)
    out, lse, max_logit = _empty_results(
        empty, inputs.q, inputs.value_size(options), with_max_logit
    )
    workspace = empty((problem.forward_workspace_bytes(),), (1,), torch.uint8)
    problem.forward(out, lse, max_logit if with_max_logit else None, _resources(workspace))
    return out, lse, max_logit


def backward(
    with_dsink: bool,
    with_dbias: bool,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    inputs: Inputs,
    options: Options,
) -> _Gradients:
    """Returns dq, dk, dv, dsink and dbias. dv is empty without v, and the last two unless they
    were asked for."""
    # Read here, so that a compiled graph follows the switch too.
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    inputs = with_quick_bias(inputs)
    problem = check(inputs, options)
    if not problem.addressable():
        dq, dk, dv, dsink, dbias = backward(
            with_dsink, with_dbias, out, lse, dout, dlse, *addressable_inputs(inputs, options)
        )
        dq, dk, dv = unpadded_gradients(inputs, dq, dk, dv)
        return dq, dk, dv, dsink, dbias

    out, dout = addressable(out), addressable(dout)
    dq, dk, dv, dsink, dbias = _empty_gradients(with_dsink, with_dbias, inputs)
    workspace = out.new_empty(problem.backward_workspace_bytes(), dtype=torch.uint8)
    optional = (
        None if inputs.v is None else dv,
        dsink if with_dsink else None,
        dbias if with_dbias else None,
    )
    problem.backward(out, lse, dout, dlse, dq, dk, *optional, _resources(workspace))
    return dq, dk, dv, dsink, dbias


def check_ring_step(inputs: Inputs, options: Options, total: int) -> None:
    """Validates one rank's part of a problem of `total` rows."""
    pieces = 0, _core.DType.int32, _device_number(inputs.q), (1, 2), (2, 1)
    check(inputs, options, RingStepRows(pieces, pieces, stride=1, total=total))


def _ring_step(name: str, inputs: Inputs, options: Options, rows: RingStepRows, *rest: Any) -> None:
    problem = check(inputs, options, rows)
    size = getattr(problem, f"{name}_workspace_bytes")()
    workspace = inputs.q.new_empty(size, dtype=torch.uint8)
    getattr(problem, name)(*rest, _resources(workspace))


# Merges a ring step into out, lse and max_logit.
forward_ring_step = partial(_ring_step, "forward")
# From out, lse, dout and dlse, adds a ring step's share to dq, dk, dv, dsink and dbias.
backward_ring_step = partial(_ring_step, "backward")


def traced_forward(with_max_logit: bool, inputs: Inputs, options: Options) -> Results:
    # Reading a symbolic integer would pin the compiled graph to it. The real call checks those.
    sizes = (size for tensor in inputs if tensor is not None for size in tensor.shape)
    symbolic = any(isinstance(value, torch.SymInt) for value in (*sizes, *options))
    if not symbolic or inputs.q.ndim not in (3, 4):
        check(_described(inputs), options)
    return result_shapes(with_max_logit, inputs, options)


def result_shapes(with_max_logit: bool, inputs: Inputs, options: Options) -> Results:
    size = inputs.value_size(options)
    return _empty_results(_plain_allocator(inputs.q), inputs.q, size, with_max_logit)


def traced_backward(with_dsink: bool, with_dbias: bool, *arguments: Any) -> _Gradients:
    *_, inputs, _ = arguments
    return _empty_gradients(with_dsink, with_dbias, inputs)
