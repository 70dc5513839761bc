"""Foveal for JAX."""

from foveal import _moved
from foveal._arguments import Selection, Spans
from foveal.jax import masks
from foveal.jax._attention import Stats, attention
from foveal.jax._context_parallel.context import ContextParallel
from foveal.jax._dot_product import dot_product_attention
from foveal.jax._indexer import selected_weights, top_keys
from foveal.jax._operator.gradient import LSE_NAME, OUT_NAME
from foveal.jax._qk_clip.clip import clip_factors, qk_clip
from foveal.jax._qk_clip.weights import ClipLayer
from foveal.jax._tensor_parallel.matmul import all_gather_matmul, matmul_reduce_scatter

__all__ = [
    "LSE_NAME",
    "OUT_NAME",
    "ClipLayer",
    "ContextParallel",
    "Selection",
    "Spans",
    "Stats",
    "all_gather_matmul",
    "attention",
    "clip_factors",
    "dot_product_attention",
    "masks",
    "matmul_reduce_scatter",
    "qk_clip",
    "selected_weights",
    "top_keys",
]

_moved.restore_old_names(__name__)
