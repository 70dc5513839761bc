"""Transformer Engine's `DotProductAttention`. docs/switching.md lists the differences."""

from foveal.compat.transformer_engine._module import DotProductAttention

__all__ = ["DotProductAttention"]
