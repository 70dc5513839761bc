"""`with_foveal`: rewrites a training configuration."""

import copy
from typing import Any, Literal, TypeVar

import spmd_types
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.distributed.cuda_graph import cuda_graphs_supported
from torchtitan.models.common import attention as titan
from torchtitan.models.common.attention import cp_attention, cp_mla
from torchtitan.models.common.decoder_sharding import mla_kv_projection_sharding_config
from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention

from foveal.compat.torchtitan._attention import (
    FovealAttention,
    FovealCPAttention,
    FovealCPLatentAttention,
)

_Config = TypeVar("_Config")
# Only these very classes. A subclass may have another mask.
_CAUSAL = (
    titan.FlexInnerAttention,
    QKClipFlexInnerAttention,
    cp_attention.AllGatherKVFlexInnerAttention,
    cp_attention.UlyssesFlexInnerAttention,
)
_SLIDING = (
    titan.SlidingWindowFlexInnerAttention,
    cp_attention.AllGatherKVSlidingWindowFlexInnerAttention,
    cp_attention.UlyssesSlidingWindowFlexInnerAttention,
)
_VARLEN = (titan.VarlenInnerAttention, cp_attention.UlyssesVarlenInnerAttention)
_LATENT = (
    titan.MLAAttention,
    cp_mla.AllGatherKVMLAFlexAttention,
    cp_mla.UlyssesMLAAttention,
    FovealCPLatentAttention,
)


def with_foveal(
    config: _Config, *, strategy: Literal["p2p", "all_gather", "a2a"] = "p2p"
) -> _Config:
    """A copy of a `Trainer.Config` whose decoder layers attend with Foveal.

    Call it last, once the parallelism is set. docs/torchtitan.md says what it supports.

    Args:
        config: It is not changed.
        strategy: How the ranks exchange tokens if `context_parallel_degree` is more than 1.
    """
    given: Any = config
    if not isinstance(getattr(getattr(given, "model", None), "layers", None), list):
        raise TypeError(
            f"config is a {type(config).__qualname__}; expected a Trainer.Config whose model is a "
            "decoder with layers"
        )
    if strategy not in ("p2p", "all_gather", "a2a"):
        raise ValueError(f"strategy is {strategy!r}; expected 'p2p', 'all_gather' or 'a2a'")
    across_ranks = given.parallelism.context_parallel_degree > 1
    _check_settings(given, across_ranks)

    converted = copy.deepcopy(given)
    settings = {"strategy": strategy, "invariant": given.debug.batch_invariant}
    for layer in (*converted.model.layers, *(getattr(converted.model, "mtp_layers", None) or ())):
        for _, outer, _, _ in layer.traverse(titan.Attention.Config):
            if not isinstance(outer, titan.LinearAttention.Config):
                outer.inner_attention = _convert(outer.inner_attention, across_ranks, settings)
    converted.__post_init__()
    result: _Config = converted
    return result


def _check_settings(config: Any, across_ranks: bool) -> None:
    if config.debug.spmd_typechecking:
        raise ValueError("debug.spmd_typechecking is True; expected False, since Foveal lacks it")
    if not across_ranks:
        return
    if not config.training.disable_cuda_graphs and cuda_graphs_supported():
        raise ValueError(
            "training.disable_cuda_graphs is False; expected True under context parallelism, where "
            "Foveal plans each batch's communication on the host"
        )
    balancer = config.parallelism.context_parallel_load_balancer
    if balancer is not None and type(balancer) is not HeadTailCPLoadBalancer.Config:
        raise ValueError(
            f"parallelism.context_parallel_load_balancer is a {type(balancer).__qualname__}; "
            "expected HeadTailCPLoadBalancer.Config or None"
        )


def _convert(inner: Any, across_ranks: bool, settings: dict[str, Any]) -> Any:
    kind = inner._owner
    if kind in _LATENT:
        if kind is cp_mla.AllGatherKVMLAFlexAttention:  # It projected all ranks' tokens.
            inner.wkv_b.sharding_config = mla_kv_projection_sharding_config(cp=spmd_types.S(0))
        return (FovealCPLatentAttention if across_ranks else titan.MLAAttention).Config(
            wkv_b=inner.wkv_b,
            packed_kv_head_dim=inner.packed_kv_head_dim,
            inner_attention=_convert(inner.inner_attention, False, settings),
            sharding_config=inner.sharding_config,
        )
    qk_clip = kind is QKClipFlexInnerAttention
    if kind in _CAUSAL:
        window = (-1, 0)
    elif kind in _SLIDING:
        window = (inner.window_size - 1, 0)
    elif kind in _VARLEN:
        window = inner.window_size
    elif kind in (FovealAttention, FovealCPAttention):
        window, qk_clip = inner.window, inner.qk_clip
    else:
        raise ValueError(
            f"a layer's inner_attention is {kind.__name__}; expected torchtitan's varlen, flex, "
            "sliding-window or latent attention, whose masks Foveal knows"
        )
    return (FovealCPAttention if across_ranks else FovealAttention).Config(
        window=window, qk_clip=qk_clip, sharding_config=inner.sharding_config, **settings
    )
