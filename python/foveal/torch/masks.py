"""Builds `attention`'s `mask` from what a data loader has. Results are on the inputs' device."""

from typing import Any

import torch
from torch import Tensor

from foveal._mask_builders import Builders
from foveal.torch._private import transforms

__all__ = ["bidirectional_blocks", "block_causal", "block_diffusion", "prefix_lm", "tree"]


class _Builders(Builders[Tensor]):
    def _integers(self, name: str, values: Any, like: Tensor | None = None) -> Tensor:
        x = torch.as_tensor(values, device=None if like is None else like.device)
        if x.is_floating_point() and x.numel():
            raise ValueError(f"{name} has dtype {x.dtype}; expected integers")
        return x.int()

    def _on_host(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or transforms():
            return False
        return x.is_cpu and type(x) is Tensor  # A fake tensor has no values.

    def _count(self, like: Tensor, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=like.device).expand(
            *like.shape[:-1], size
        )

    def _take(self, x: Tensor, index: Tensor) -> Tensor:
        return x.gather(-1, index.long())

    def _scatter_max(self, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
        return x.scatter_reduce(-1, index.long(), values, "amax")

    def _running_max(self, x: Tensor, reverse: bool = False) -> Tensor:
        return x.flip(-1).cummax(-1).values.flip(-1) if reverse else x.cummax(-1).values

    def _where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.where(condition, x, y)

    def _stack(self, x: Tensor, y: Tensor, axis: int) -> Tensor:
        return torch.stack([x, y], axis)


_builders = _Builders()
bidirectional_blocks = _builders.bidirectional_blocks
block_causal = _builders.block_causal
block_diffusion = _builders.block_diffusion
prefix_lm = _builders.prefix_lm
tree = _builders.tree
