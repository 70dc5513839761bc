"""The inner attention modules.

torchtitan decides by class which layers its QK-Clip and its load balancer serve. So these derive
from its FlexAttention classes, although they replace every method that would run FlexAttention.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch_remat
from torch import Tensor
from torchtitan.distributed.parallelism_context import MeshAxisName
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.attention import MLAAttention
from torchtitan.models.common.attention.cp_attention import (
    AllGatherKVFlexInnerAttention,
    CPInnerAttention,
)
from torchtitan.models.common.attention.cp_mla import AllGatherKVMLAFlexAttention
from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention

from foveal._context_parallel import Strategy
from foveal.torch import ContextParallel, attention


class FovealAttention(QKClipFlexInnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(QKClipFlexInnerAttention.Config):
        window: tuple[int, int] = (-1, 0)
        qk_clip: bool = False
        strategy: Strategy = "p2p"
        invariant: bool = False

        @property
        def is_full_attention(self) -> bool:
            return self.window in ((-1, 0), (-1, -1))

        def build_attention_metadata(self, positions: Tensor, **_: object) -> Tensor:
            """Segment ids, which all layers share. Unlike offsets, they have a fixed shape."""
            return (positions == 0).cumsum(0)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window, self.qk_clip, self.strategy = config.window, config.qk_clip, config.strategy
        self.invariant = config.invariant

    def forward(
        self,
        q_THK: Tensor,
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Tensor | ContextParallel,
        scale: float | None = None,
        enable_gqa: bool = False,
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
        **others: object,
    ) -> Tensor:
        """torchtitan's sharding rules go by the names of the first three arguments."""
        for name, value in others.items():
            if value is not None:
                raise ValueError(f"{name} is given; expected None, since Foveal has no such option")
        documents: dict[str, Any]
        if isinstance(attention_metadata, ContextParallel):
            documents = {"cp": attention_metadata.with_strategy(self.strategy)}
        elif isinstance(attention_metadata, Tensor):
            documents = {"segment_ids": attention_metadata}
        else:
            raise TypeError(
                f"attention_metadata is a {type(attention_metadata).__name__}; expected what the "
                "model's preprocess_inputs makes of a batch with positions"
            )
        clips = self.qk_clip and self.training
        results = attention(
            q_THK.to(v_THV.dtype),
            k_THK.to(v_THV.dtype),
            v_THV,
            causal=self.window[1] == 0,
            window=self.window,
            scale=scale,
            invariant=self.invariant,
            return_stats=clips or out_transform is not None,
            **documents,
        )
        if isinstance(results, Tensor):
            return results.to(q_THK.dtype)
        out, stats = results
        if clips and not torch_remat.is_recomputing():
            self.max_attention_logits_H.append(stats.max_logit)
        out = out.to(q_THK.dtype)
        return out if out_transform is None else out_transform(out, stats.lse)


def _context_parallel(segment_ids: Tensor, *, permutation: Tensor | None) -> ContextParallel:
    """Reads the documents from the device, once for each micro-batch."""
    _, lengths = segment_ids.cpu().unique_consecutive(return_counts=True)
    group = spmd_mesh_group(MeshAxisName.CP)
    cp = ContextParallel(
        lengths, group=group, layout="contiguous" if permutation is None else "zigzag"
    )
    if permutation is not None:
        own = permutation[0].cpu().chunk(group.size())[group.rank()]
        if not torch.equal(own, cp.shard(torch.arange(len(segment_ids)))):
            raise ValueError(
                "context_parallel_load_balancer does not give each rank a head and a tail; "
                "expected HeadTailCPLoadBalancer or None"
            )
    return cp


class FovealCPAttention(FovealAttention, AllGatherKVFlexInnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(FovealAttention.Config, CPInnerAttention.Config):
        reduce_dtype: str = "float32"  # Only the base class reads it.

    prepare_cp_metadata = staticmethod(_context_parallel)


class FovealCPLatentAttention(AllGatherKVMLAFlexAttention):
    """Projects this rank's latents, and leaves the exchange to the `FovealAttention` inside."""

    @dataclass(kw_only=True, slots=True)
    class Config(AllGatherKVMLAFlexAttention.Config):
        pass

    prepare_cp_metadata = staticmethod(_context_parallel)
    forward = MLAAttention.forward
