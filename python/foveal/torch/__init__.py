"""Foveal for PyTorch."""

from foveal.torch._attention import Stats, attention

__all__ = ["Stats", "attention"]
