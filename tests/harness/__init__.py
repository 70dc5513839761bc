"""One harness for every back end and front end.

`case` describes a problem and makes its inputs, `reference` solves it in float64, and `accuracy`
judges results. None of them imports Foveal: only `torch_front`, `jax_front` and `kernels` call it.
"""
