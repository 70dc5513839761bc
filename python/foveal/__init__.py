"""Exact, fused attention for training. The front ends are `foveal.torch` and `foveal.jax`."""

from foveal import _nvrtc

_nvrtc.register_wheels()
