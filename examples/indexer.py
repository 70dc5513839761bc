"""Sparse attention as DeepSeek-V3.2 trains it: a small indexer learns which keys attention weighs.

While it warms up, attention is dense and the indexer learns from all keys. After that, attention
sees only the indexer's choice, and the indexer goes on learning from the weights of those keys.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

from corpus import LONGEST_DOCUMENT
from foveal.torch import SelfAttention, selected_weights, top_keys
from model import HEAD_DIM, Model

WARM_UP = 0.2  # share of the run
KEPT_KEYS = 120  # a quarter of those that a query of the default corpus sees, on average
INDEXER_HEADS = 4
INDEXER_DIM = 32


def rope(x: Tensor, positions: Tensor) -> Tensor:
    """As `SelfAttention` applies it."""
    exponents = torch.arange(0, x.shape[-1], 2, device=x.device) / x.shape[-1]
    angles = positions[:, None, None] * 10_000.0**-exponents
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class SparseAttention(nn.Module):
    """Each call leaves an `indexer_loss`, summed over its tokens, which trains only the indexer."""

    def __init__(self, attention: SelfAttention, width: int) -> None:
        super().__init__()
        self.attention = attention
        self.project = nn.Linear(width, (INDEXER_HEADS + 1) * INDEXER_DIM, bias=False)
        self.weigh = nn.Linear(width, INDEXER_HEADS, bias=False)
        self.warming_up = True
        self.indexer_loss = torch.zeros(())

    def forward(self, x: Tensor, *, window: None, fp8: bool, **where: Any) -> Tensor:
        positions = where["cp"].positions.to(x.device) if "cp" in where else where.pop("positions")
        projected = self.project(x.detach()).unflatten(-1, (-1, INDEXER_DIM))
        normed = nn.functional.rms_norm(projected, [INDEXER_DIM])
        q, k = rope(normed, positions).split([INDEXER_HEADS, 1], -2)
        weights = self.weigh(x.detach()) * (INDEXER_HEADS * INDEXER_DIM) ** -0.5
        count = LONGEST_DOCUMENT if self.warming_up else KEPT_KEYS
        select, scores = top_keys(q, k, weights, count, **where)

        chosen = None if self.warming_up else select
        out, stats = self.attention(
            x, positions, select=chosen, fp8=fp8, return_stats=True, **where
        )

        target = selected_weights(*self._queries_and_keys(x, positions), stats.lse, select, **where)
        target = nn.functional.normalize(target, p=1, dim=-1)
        # The cross-entropy has the KL divergence's gradient. A finite floor keeps 0 * -inf out.
        self.indexer_loss = -(target * scores.clamp(min=-1e4).log_softmax(-1)).sum()
        return cast(Tensor, out)

    @torch.no_grad()
    def _queries_and_keys(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's own. Its projection holds two query heads, a key and a value in turn."""
        qkv: Any = self.attention.qkv
        heads = qkv(x).unflatten(-1, (-1, 4, HEAD_DIM))
        return rope(heads[:, :, :2].flatten(1, 2), positions), rope(heads[:, :, 2], positions)


def add_indexers(model: Model, width: int) -> list[SparseAttention]:
    """To the layers that have no window."""
    blocks: list[Any] = [block for block in model.blocks if block.window is None]
    for block in blocks:
        block.attention = SparseAttention(block.attention, width)
    return [block.attention for block in blocks]
