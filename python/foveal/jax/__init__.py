"""Foveal for JAX."""

from foveal.jax._attention import Stats, attention
from foveal.jax._gradient import LSE_NAME, OUT_NAME

__all__ = ["LSE_NAME", "OUT_NAME", "Stats", "attention"]
