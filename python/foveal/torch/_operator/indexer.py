"""The private operators behind `top_keys` and `selected_weights`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal import _core
from foveal import _indexer as rules
from foveal._arguments import DOCUMENT_ARRAYS, Options, unknown_dtype
from foveal._indexer import Step
from foveal.torch import _private, masks
from foveal.torch._operator import launch, transforms
from foveal.torch._operator.inputs import Inputs


def _run(step: Step, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.dtype not in launch._DTYPES:
            raise unknown_dtype(name, x.dtype)
    tensors |= {name: launch.addressable(tensors[name]) for name in "qk"}
    size = _core.indexer_workspace_bytes(tensors, step)
    workspace = tensors["q"].new_empty(size, dtype=torch.uint8)
    _core.run_indexer(tensors, step, launch._resources(workspace))


def _per_entry(q: Tensor, lists: Tensor, count: int) -> Tensor:
    shape = *q.shape[:-2], *lists.shape[-2:-1], max(count, 0)
    return q.new_empty(shape, dtype=launch.statistics_dtype(q))


@torch.library.custom_op("foveal::_key_ranges", mutates_args=())
def key_ranges(q: Tensor, k: Tensor, documents: list[Tensor | None], causal: bool) -> Tensor:
    named: dict[str, Any] = dict(zip(DOCUMENT_ARRAYS, documents, strict=True))
    launch.check(Inputs(q, k, None, **named), Options(value_dim=1))
    zero = q.new_zeros(*q.shape[:-3], 1, dtype=torch.int32)
    sizes = q.shape[-3], k.shape[-3]
    ranges: Tensor = rules.key_ranges(masks._builders, zero, sizes, documents, causal)
    return ranges


@key_ranges.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:-2], 2, dtype=torch.int32)


def _empty_top(q: Tensor, k: Tensor, ranges: Tensor, weights: Tensor, count: int, *_: Any) -> Any:
    scores = _per_entry(q, k, count)
    return torch.empty_like(scores, dtype=torch.int32), scores


@torch.library.custom_op("foveal::_top_keys", mutates_args=())
def _top_keys(
    q: Tensor,
    k: Tensor,
    ranges: Tensor,
    weights: Tensor,
    count: int,
    key_block: int,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    indices, scores = _empty_top(q, k, ranges, weights, count)
    step = Step(rules.TOP_KEYS, count, key_block)
    _run(step, q=q, k=k, ranges=ranges, per_head=weights, indices=indices, per_entry=scores)
    return indices, scores


@torch.library.custom_op("foveal::_top_keys_backward", mutates_args=())
def _gradients(
    q: Tensor,
    k: Tensor,
    ranges: Tensor,
    weights: Tensor,
    indices: Tensor,
    dscores: Tensor,
    key_block: int,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    deterministic |= torch.are_deterministic_algorithms_enabled()
    step = Step(rules.BACKWARD, indices.shape[-1], key_block, deterministic=deterministic)
    size, q, k = q.shape[-1], launch.addressable(q), launch.addressable(k)
    dq, dk, dweights = q.new_empty(q.shape), *map(weights.new_empty, (k.shape, weights.shape))
    read = {"ranges": ranges, "per_head": weights, "indices": indices, "per_entry": dscores}
    _run(step, q=q, k=k, dq=dq, dk=dk, dweights=dweights, **read)
    return launch.unpadded(dq, size), launch.unpadded(dk, size).to(k.dtype), dweights


@_gradients.register_fake
def _(q: Tensor, k: Tensor, ranges: Tensor, weights: Tensor, *_: Any) -> Any:
    return tuple(x.new_empty(x.shape) for x in (q, k, weights))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], output[0])
    ctx.options = inputs[5:]
    ctx.set_materialize_grads(False)


class _Gradients(transforms.FovealAttentionBackward):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _gradients(*arguments)


def _backward(ctx: Any, _: None, dscores: Tensor | None) -> Any:
    if dscores is None:
        return (None,) * 7
    gradients = _Gradients.apply if torch.is_grad_enabled() else _gradients
    dq, dk, dweights = gradients(*ctx.saved_tensors, dscores, *ctx.options)
    return dq, dk, None, dweights, None, None, None


_top_keys.register_fake(_empty_top)
_top_keys.register_autograd(_backward, setup_context=_save)


class _Transformed(torch.autograd.Function):
    """The operator's own rule does not serve `torch.func`, and silently drops a tangent."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_backward)
    jvp = staticmethod(transforms.refuse_forward_mode)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _top_keys(*arguments)


def top_keys(*arguments: Any) -> Any:
    transformed = _private.transforms() or _private.may_be_in_forward_mode()
    return (_Transformed.apply if transformed else _top_keys)(*arguments)


def _empty_sums(q: Tensor, k: Tensor, ranges: Tensor, lse: Tensor, indices: Tensor, *_: Any) -> Any:
    return _per_entry(q, indices, indices.shape[-1] if indices.ndim else 0)


@torch.library.custom_op("foveal::_selected_weights", mutates_args=())
def selected_weights(
    q: Tensor,
    k: Tensor,
    ranges: Tensor,
    lse: Tensor,
    indices: Tensor,
    key_block: int,
    query_block: int,
    scale: float | None,
) -> Tensor:
    sums: Tensor = _empty_sums(q, k, ranges, lse, indices)
    scale = q.shape[-1] ** -0.5 if scale is None else scale  # Not that of a padded head.
    step = Step(rules.SELECTED_WEIGHTS, sums.shape[-1], key_block, query_block, scale)
    _run(step, q=q, k=k, ranges=ranges, per_head=lse, indices=indices, per_entry=sums)
    return sums


selected_weights.register_fake(_empty_sums)

for _operator in (key_ranges, _top_keys, _gradients, selected_weights):
    _operator.register_vmap(partial(transforms.in_turns, _operator))
