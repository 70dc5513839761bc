"""Registers `torch.ops.foveal.attention` and its private backward operator.

The autograd kernels are written out because `torch.library.register_autograd` walks the operator's
schema in Python on every call, which alone would take much of the host time that a call may use.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal.torch import _launch

_INPUTS = """
    Tensor q, Tensor k, Tensor v, Tensor? sink,
    Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqlens_q, Tensor? seqlens_k,
    Tensor? segment_ids_q, Tensor? segment_ids_k,
    bool causal, int window_left, int window_right, int? chunk, int keep_first, str align,
    float? scale, str? backend
"""
_DIFFERENTIABLE = 4  # q, k, v and sink.

_library = torch.library.Library("foveal", "DEF")
_library.define(
    f"attention(bool with_max_logit, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    "_attention_backward(bool with_dsink, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"{_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
attention = torch.ops.foveal.attention.default
_attention_backward = torch.ops.foveal._attention_backward.default


def _below_autograd(operator: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


class FovealAttention(torch.autograd.Function):
    """Takes the operator's arguments as one tuple, then the differentiable ones again."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_: Tensor | None) -> tuple[Tensor, ...]:
        out, lse, max_logit = _below_autograd(attention, *arguments)
        options_start = 1 + _launch.TENSOR_COUNT
        ctx.save_for_backward(out, lse, *arguments[1:options_start])
        ctx.options = arguments[options_start:]
        ctx.mark_non_differentiable(max_logit)
        ctx.set_materialize_grads(False)
        return out, lse, max_logit

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> Any:
        out, lse, *tensors = ctx.saved_tensors
        with_dsink = ctx.needs_input_grad[-1]
        if dout is None:
            dout = torch.zeros_like(out)
        dq, dk, dv, dsink = _attention_backward(
            with_dsink, out, lse, dout, dlse, *tensors, *ctx.options
        )
        return None, dq, dk, dv, dsink if with_dsink else None


class FovealAttentionBackward(torch.autograd.Function):
    """Makes a second derivative raise. `once_differentiable` would silently drop it where `dout`
    is a constant, as in a gradient penalty."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return _below_autograd(_attention_backward, *arguments)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(
            "foveal.torch.attention has no double backward: its gradients cannot be differentiated"
        )


def _autograd_forward(*arguments: Any) -> Any:
    if not torch.is_grad_enabled():
        return _below_autograd(attention, *arguments)
    return FovealAttention.apply(arguments, *arguments[1 : 1 + _DIFFERENTIABLE])


def _autograd_backward(*arguments: Any) -> Any:
    if not torch.is_grad_enabled():
        return _below_autograd(_attention_backward, *arguments)
    return FovealAttentionBackward.apply(*arguments)


_library.impl("attention", _launch.forward, "CompositeExplicitAutograd")
_library.impl("attention", _autograd_forward, "Autograd")
torch.library.register_fake(attention, _launch.traced_forward, lib=_library)

_library.impl("_attention_backward", _launch.backward, "CompositeExplicitAutograd")
_library.impl("_attention_backward", _autograd_backward, "Autograd")
torch.library.register_fake(_attention_backward, _launch.traced_backward, lib=_library)
