"""Exact, fused attention for training. The PyTorch front end is `foveal.torch`."""

from foveal import _nvrtc

_nvrtc.register_wheels()
