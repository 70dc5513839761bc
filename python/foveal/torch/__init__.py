"""Foveal for PyTorch."""

from foveal.torch._attention import Stats, attention
from foveal.torch._qk_clip import QKClip, clip_factors

__all__ = ["QKClip", "Stats", "attention", "clip_factors"]
