"""Foveal for PyTorch."""

from foveal.torch._attention import Stats, attention
from foveal.torch._layers import MLP, SelfAttention
from foveal.torch._matmul import all_gather_matmul, matmul_reduce_scatter
from foveal.torch._parallel.context import ContextParallel
from foveal.torch._qk_clip import QKClip, clip_factors

__all__ = [
    "MLP",
    "ContextParallel",
    "QKClip",
    "SelfAttention",
    "Stats",
    "all_gather_matmul",
    "attention",
    "clip_factors",
    "matmul_reduce_scatter",
]
