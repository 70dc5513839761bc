"""The scales of e4m3 input."""

from typing import Any

import torch
from torch import Tensor

from foveal._arguments import (
    BLOCK_COLUMNS,
    FP8_SCALES,
    Options,
    check_block_scale,
    is_block_scale,
    not_floating,
)
from foveal.torch._groups import is_distributed
from foveal.torch._operator.inputs import Inputs
from foveal.torch._private import transforms


def wants_wider_gradient(x: Tensor | None) -> bool:
    if x is None or x.dtype is not torch.float8_e4m3fn or not torch.is_grad_enabled():
        return False
    for _ in transforms():  # vmap's wrappers hide that the tensor inside requires a gradient.
        x = x if x.requires_grad else torch.func.debug_unwrap(x, recurse=False)
    return x.requires_grad


def with_scales(
    inputs: Inputs, options: Options, scales: tuple[Tensor | float, ...], across_ranks: bool
) -> tuple[Inputs, Options]:
    """Block scales have a row for each token. Where tokens are sharded, mapped or nested, they are
    applied here, and the call goes on in bfloat16."""
    operands = inputs.operands.values()
    indirect = (
        across_ranks
        or bool(transforms())
        or any(is_distributed(x) or x.is_nested for x in operands)
    )
    decodes = indirect and any(map(is_block_scale, scales))
    changes: dict[str, Any] = {}
    for name, scale, x in zip(FP8_SCALES, scales, operands, strict=False):
        # Autograd rounds each gradient to its tensor's dtype, unless that is a leaf with another.
        if wants_wider_gradient(x) and (indirect or not x.is_leaf or x.grad_dtype is x.dtype):
            raise ValueError(
                f"{name[0]} has dtype {x.dtype} and requires a gradient, which that cannot hold; "
                "expected 16-bit input with fp8=True, or without cp and torch.func, a leaf with a "
                "wider grad_dtype that is no DTensor or nested tensor"
            )
        if not isinstance(scale, Tensor):
            scale = torch.full((), scale, dtype=torch.float32, device=x.device)
        if not scale.is_floating_point():
            raise not_floating(name, scale.dtype)
        if decodes:
            check_block_scale(name, scale, x)
            changes[name[0]] = _decoded(x, scale.detach())
        else:
            changes[name] = scale.detach() if is_block_scale(scale) else scale.detach().float()
    return inputs._replace(**changes), options._replace(fp8=not decodes)


def _decoded(codes: Tensor, scales: Tensor) -> Tensor:
    blocks = zip(
        codes.bfloat16().split(BLOCK_COLUMNS, -1), scales.bfloat16().split(1, -1), strict=True
    )
    return torch.cat([block * scale for block, scale in blocks], -1)
