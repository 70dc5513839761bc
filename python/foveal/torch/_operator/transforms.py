"""`torch.func`. Its transforms need autograd functions outside the operator, of a slower kind than
a plain call can afford, and a rule that maps each operator over samples."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal._arguments import Options
from foveal.torch._operator.inputs import FLAT_NAMES, Inputs, flatten, unflatten

# The tensors that have a batch axis, beside out, lse and their gradients.
_PER_ROW = (
    *("q", "k", "v", "seqlens_q", "seqlens_k", "segment_ids_q", "segment_ids_k"),
    *("mask_query", "mask_key", "select_indices"),
)


def refuse_forward_mode(ctx: Any, *_: Any) -> NoReturn:
    raise NotImplementedError(
        "Foveal has no forward-mode derivative (jvp, jacfwd, hessian or dual tensors); expected "
        "reverse mode, such as backward, torch.func.grad, vjp or jacrev"
    )


def refuse_second_derivative(ctx: Any, *_: Any) -> NoReturn:
    raise NotImplementedError(
        "Foveal has no double backward: its gradients cannot be differentiated"
    )


class FovealTransformed(torch.autograd.Function):
    """Takes `with_max_logit`, the options and the tensors of `Inputs`."""

    generate_vmap_rule = True
    jvp = staticmethod(refuse_forward_mode)

    @staticmethod
    def forward(with_max_logit: bool, options: Options, *tensors: Any) -> Any:
        return torch.ops.foveal.attention.default(with_max_logit, *flatten(tensors, options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.options, *tensors = inputs
        ctx.save_for_backward(*output[:2], *tensors)
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor, _: Tensor) -> Any:
        out, lse, *tensors = ctx.saved_tensors
        wanted = Inputs(*ctx.needs_input_grad[-len(tensors) :])
        dq, dk, dv, dsink, dbias = FovealAttentionBackward.apply(
            wanted.sink, wanted.bias, out, lse, dout, dlse, *flatten(tensors, ctx.options)
        )
        gradients = Inputs(
            dq,
            dk,
            dv if wanted.v else None,
            dsink if wanted.sink else None,
            dbias if wanted.bias else None,
        )
        return None, None, *gradients


class FovealAttentionBackward(torch.autograd.Function):
    """Makes a second derivative raise, in any call. `once_differentiable` would silently drop it
    where `dout` is a constant, as in a gradient penalty."""

    generate_vmap_rule = True
    backward = jvp = staticmethod(refuse_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.foveal._attention_backward.default(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


def in_turns(operator: Any, info: Any, dims: Sequence[Any], *flat: Any) -> Any:
    """The vmap rule that calls an operator once for each sample."""

    def sample(x: Any, dim: Any, n: int) -> Any:
        if isinstance(dim, (list, tuple)):
            return [sample(*pair, n) for pair in zip(x, dim, strict=True)]
        return x if dim is None else x.select(dim, n)

    each = [operator(*sample(flat, dims, n)) for n in range(info.batch_size)]
    if isinstance(each[0], Tensor):
        return torch.stack(each), 0
    results = tuple(map(torch.stack, zip(*each, strict=True)))
    return results, (0,) * len(results)


def mapped(operator: Any, leading: int, info: Any, dims: Sequence[int | None], *flat: Any) -> Any:
    """The vmap rule of an operator that has `leading` arguments before `Inputs` and `Options`.

    The samples make one batch, in one call. They take turns if that would mix their results
    (max_logit, dsink), move their dropout masks, copy a bias or a boolean mask, or need an axis
    that is not there.
    """
    samples, q_dim = info.batch_size, dims[leading]
    inputs, options = unflatten(flat[leading:])
    named = zip(FLAT_NAMES, flat[leading:], strict=False)
    per_row = [isinstance(x, Tensor) for x in flat[:leading]]
    per_row += [name in _PER_ROW and x is not None for name, x in named]
    packed = inputs.q.ndim - (q_dim is not None) == 3
    if (
        any(x is True for x in flat[:leading])
        or options.dropout
        or inputs.bias is not None
        or inputs.mask is not None
        or (packed and (inputs.cu_seqlens_q is not None or inputs.seqlens_q is not None))
        or any(dim is not None and not rows for dim, rows in zip(dims, per_row, strict=False))
    ):
        return in_turns(operator, info, dims, *flat)

    def joined(x: Tensor, dim: int | None) -> Tensor:
        x = x.expand(samples, *x.shape) if dim is None else x.movedim(dim, 0)
        return x if packed else x.flatten(0, 1)

    batch = [joined(x, d) if rows else x for x, d, rows in zip(flat, dims, per_row, strict=False)]
    results = operator(*batch)
    result_dims = tuple(0 if x.ndim > 1 else None for x in results)  # The rest are empty.
    if not packed:
        rows = inputs.q.shape[int(q_dim == 0)]
        results = tuple(x.unflatten(0, (samples, rows)) if x.ndim > 1 else x for x in results)
    return results, result_dims
