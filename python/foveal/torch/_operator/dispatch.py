"""Registers `torch.ops.foveal.attention` and its private backward operator.

The autograd kernels are written out because `torch.library.register_autograd` walks the operator's
schema in Python on every call, which alone would take much of the host time that a call may use.
"""

import warnings
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any, TypeAlias, get_args

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from foveal._arguments import NO_ALIBI_GRADIENT, Options
from foveal.torch import _private
from foveal.torch._groups import is_distributed
from foveal.torch._operator import distributed, jagged, launch, transforms
from foveal.torch._operator.inputs import FIRST_TENSORS, FLAT_NAMES, Inputs, flatten, unflatten

# Two kernels. One has the signature of `launch.forward`, and one that of the backward operator.
Passes: TypeAlias = tuple[Callable[..., Any], Callable[..., Any]]

_SYMBOLIC = ("seed", "batch_offset", "head_offset")  # A new value does not compile anew.
_HALVES = (torch.bfloat16, torch.float16)
_CAST = (torch.float32, *_HALVES)
_AUTOCAST_KEYS, _AUTOGRAD_KEYS = (
    reduce(or_, [torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names])
    for names in (
        ("AutocastCPU", "AutocastCUDA"),
        ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"),
    )
)


def _declaration(name: str) -> str:
    """An argument in an operator's schema. Later ones have defaults, so that there can be more."""
    owner = Inputs if name in Inputs._fields else Options
    annotation = owner.__annotations__[name]
    kind, *optional = get_args(annotation) or [annotation]
    declared = f"{'SymInt' if name in _SYMBOLIC else kind.__name__}{'?' * len(optional)} {name}"
    required = name in FLAT_NAMES[:FIRST_TENSORS]
    return declared if required else f"{declared}={owner._field_defaults[name]!r}"


def by_name(kernel: Callable[..., Any], leading: int) -> Callable[..., Any]:
    """An operator has flat arguments. A kernel takes `leading` ones, `Inputs` and `Options`."""
    return lambda *flat: kernel(*flat[:leading], *unflatten(flat[leading:]))


INPUTS = ", ".join(map(_declaration, FLAT_NAMES))
BACKWARD_SCHEMA = (
    "bool with_dsink, bool with_dbias, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"{INPUTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
library = torch.library.Library("foveal", "DEF")
library.define(
    f"attention(bool with_max_logit, {INPUTS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.define(f"_attention_backward({BACKWARD_SCHEMA}", tags=(torch.Tag.pt2_compliant_tag,))
_attention = torch.ops.foveal.attention.default
_attention_backward = torch.ops.foveal._attention_backward.default


def below_autograd(operator: Any, *arguments: Any) -> Any:
    with _private.without_keys(_AUTOGRAD_KEYS):
        return operator(*arguments)


class FovealAttention(torch.autograd.Function):
    """Takes the kernels, the forward one's arguments, and then the differentiable inputs again."""

    jvp = staticmethod(transforms.refuse_forward_mode)

    @staticmethod
    def forward(
        ctx: Any, passes: Passes, with_max_logit: bool, inputs: Inputs, options: Options, *_: Any
    ) -> Any:
        out, lse, max_logit = passes[0](with_max_logit, inputs, options)
        ctx.save_for_backward(out, lse, *inputs)
        ctx.call = passes, options
        ctx.mark_non_differentiable(max_logit)
        ctx.set_materialize_grads(False)
        return out, lse, max_logit

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, dmax_logit: None) -> Any:
        out, lse, *tensors = ctx.saved_tensors
        *_, with_dv, with_dsink, with_dbias = ctx.needs_input_grad
        (_, kernel), options = ctx.call
        if dout is None:
            dout = torch.zeros_like(out)
        dq, dk, dv, dsink, dbias = kernel(
            with_dsink, with_dbias, out, lse, dout, dlse, *flatten(tensors, options)
        )
        dsink, dbias = dsink if with_dsink else None, dbias if with_dbias else None
        return None, None, None, None, dq, dk, dv if with_dv else None, dsink, dbias


# `Function.apply` without its Python half, which serves only functorch's transforms.
_apply_plainly = super(torch.autograd.Function, FovealAttention).apply


def with_fixed_slopes(inputs: Inputs) -> Inputs:
    """The warning is here, inside the operator, since Dynamo cannot trace one."""
    if inputs.alibi is None or not (inputs.alibi.requires_grad and torch.is_grad_enabled()):
        return inputs
    warnings.warn(NO_ALIBI_GRADIENT.format("alibi.detach()"), stacklevel=1)
    return inputs._replace(alibi=inputs.alibi.detach())


def differentiable(
    apply: Any, passes: Passes, with_max_logit: bool, inputs: Inputs, options: Options
) -> Any:
    # no_grad leaves forward mode on, and only the Function refuses a tangent.
    if not (torch.is_grad_enabled() or _private.may_be_in_forward_mode()):
        return passes[0](with_max_logit, inputs, options)
    q, k, v, sink, bias = inputs.q, inputs.k, inputs.v, inputs.sink, inputs.bias
    return apply(passes, with_max_logit, with_fixed_slopes(inputs), options, q, k, v, sink, bias)


def _redispatch(with_max_logit: bool, inputs: Inputs, options: Options) -> Any:
    return below_autograd(_attention, with_max_logit, *flatten(inputs, options))


def _autograd_backward(*arguments: Any) -> Any:
    if not torch.is_grad_enabled():
        return below_autograd(_attention_backward, *arguments)
    return transforms.FovealAttentionBackward.apply(*arguments)


def _backward(*arguments: Any) -> Any:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return _attention_backward(*arguments)
    return below_autograd(_attention_backward, *arguments)  # It saves a trip through Python.


def autocast(inputs: Inputs) -> Inputs:
    """Casts q, k and v as PyTorch's own attention does: all floats but float64. A bias is cast
    only if it has the other 16-bit dtype."""
    device = "cuda" if inputs.q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return inputs
    q, k, v, bias = inputs.q, inputs.k, inputs.v, inputs.bias
    dtype = torch.get_autocast_dtype(device)
    if not (q.dtype is k.dtype is dtype and (v is None or v.dtype is dtype)):
        inputs = inputs.changed(lambda x: x.to(dtype) if x.dtype in _CAST else x)
    if bias is not None and bias.dtype in _HALVES and inputs.q.dtype is dtype:
        inputs = inputs._replace(bias=bias.to(dtype))
    return inputs


def _autocast_forward(with_max_logit: bool, inputs: Inputs, options: Options) -> Any:
    inputs = autocast(inputs)
    with _private.without_keys(_AUTOCAST_KEYS):
        return _attention(with_max_logit, *flatten(inputs, options))


_KERNELS: dict[str, Callable[..., Any]] = {
    "CompositeExplicitAutograd": launch.forward,
    "Autograd": partial(differentiable, FovealAttention.apply, (_redispatch, _backward)),
    "AutocastCPU": _autocast_forward,
    "AutocastCUDA": _autocast_forward,
}
for _key, _kernel in _KERNELS.items():
    library.impl("attention", by_name(_kernel, 1), _key)
torch.library.register_fake(_attention, by_name(launch.traced_forward, 1), lib=library)

library.impl("_attention_backward", by_name(launch.backward, 6), "CompositeExplicitAutograd")
library.impl("_attention_backward", _autograd_backward, "Autograd")
torch.library.register_fake(_attention_backward, by_name(launch.traced_backward, 6), lib=library)

for _operator, _leading in ((_attention, 1), (_attention_backward, 6)):
    _rule = partial(transforms.mapped, _operator, _leading)
    torch.library.register_vmap(_operator, _rule, lib=library)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _needs_dispatcher(inputs: Inputs) -> bool:
    """Whether anything but the kernels registered above would see the call."""
    if (
        torch.compiler.is_compiling()
        or inputs.q.is_meta
        or has_torch_function_unary(inputs.q)  # Also under a function mode.
        or _private.may_be_observed()
    ):
        return True
    for x in inputs:  # noqa: SIM110 (a generator is slower)
        if x is not None and (type(x) not in _PLAIN_TYPES or x.is_neg()):
            return True
    return False


def _dispatched(with_max_logit: bool, inputs: Inputs, options: Options) -> Any:
    if any(is_distributed(x) for x in inputs):
        return distributed.attention(partial(attention, with_max_logit), inputs, options)
    if any(x is not None and x.is_nested for x in inputs):
        return jagged.attention(partial(attention, with_max_logit), inputs, options)
    if any(name in ("Grad", "Jvp") for name in _private.transforms()):
        inputs = with_fixed_slopes(autocast(inputs))
        return transforms.FovealTransformed.apply(with_max_logit, options, *inputs)
    return _attention(with_max_logit, *flatten(inputs, options))


def attention(with_max_logit: bool, inputs: Inputs, options: Options) -> Any:
    """The operator. A plain eager call skips two trips through the dispatcher, which would take a
    third of its host time."""
    if _needs_dispatcher(inputs):
        return _dispatched(with_max_logit, inputs, options)
    if _private.may_autocast():
        inputs = autocast(inputs)
    return differentiable(
        _apply_plainly, (launch.forward, _backward), with_max_logit, inputs, options
    )
