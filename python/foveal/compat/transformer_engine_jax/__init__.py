"""Stand-ins for the attention of `transformer_engine.jax`. docs/jax.md lists the differences.

They follow the source of Transformer Engine 2.21, and have not been run beside it.
"""

from foveal.compat.transformer_engine_jax._fused import fused_attn
from foveal.compat.transformer_engine_jax._kinds import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    ReorderStrategy,
)
from foveal.compat.transformer_engine_jax._module import DotProductAttention
from foveal.compat.transformer_engine_jax._reorder import (
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from foveal.compat.transformer_engine_jax._sequences import SequenceDescriptor

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "DotProductAttention",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "fused_attn",
    "inverse_reorder_causal_load_balancing",
    "reorder_causal_load_balancing",
]
