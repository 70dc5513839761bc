"""Foveal for PyTorch."""

from foveal import _moved
from foveal._arguments import Selection, Spans
from foveal.torch import _private, masks
from foveal.torch._attention import Stats, attention
from foveal.torch._context_parallel.context import ContextParallel
from foveal.torch._functional import scaled_dot_product_attention, varlen_attn
from foveal.torch._indexer import selected_weights, top_keys
from foveal.torch._layers import MLP, SelfAttention
from foveal.torch._qk_clip.clip import QKClip, clip_factors
from foveal.torch._routing import route_attention
from foveal.torch._tensor_parallel.matmul import all_gather_matmul, matmul_reduce_scatter

__all__ = [
    "MLP",
    "ContextParallel",
    "QKClip",
    "Selection",
    "SelfAttention",
    "Spans",
    "Stats",
    "all_gather_matmul",
    "attention",
    "clip_factors",
    "masks",
    "matmul_reduce_scatter",
    "route_attention",
    "scaled_dot_product_attention",
    "selected_weights",
    "top_keys",
    "varlen_attn",
]

_moved.restore_old_names(__name__)
_private.name_for_export(Spans, serialized_type_name="foveal.Spans")
_private.register_with_one_leaf(Selection, "indices", "foveal.Selection")
