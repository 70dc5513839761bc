"""Exact, fused attention for training. The PyTorch front end is `foveal.torch`."""
