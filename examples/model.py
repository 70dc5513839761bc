"""A small byte-level language model with gpt-oss's attention.

Heads are grouped, each has a learned sink, and layers alternate between a sliding window and the
whole document. Tokens are packed, so there is no batch axis.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.torch import QKClip, attention

VOCABULARY = 256
HEAD_DIM = 64
WINDOW = 128
ROPE_BASE = 10_000.0


def rotary_angles(positions: Tensor) -> tuple[Tensor, Tensor]:
    exponents = torch.arange(0, HEAD_DIM, 2, device=positions.device) / HEAD_DIM
    angles = positions[:, None, None] * ROPE_BASE**-exponents
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    # The angles are fp32, and attention wants q and k in v's dtype.
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, windowed: bool) -> None:
        super().__init__()
        self.kv_heads = width // HEAD_DIM
        self.heads = 2 * self.kv_heads
        self.window = (WINDOW - 1, 0) if windowed else None
        self.qkv = nn.Linear(width, (self.heads + 2 * self.kv_heads) * HEAD_DIM)
        self.out = nn.Linear(self.heads * HEAD_DIM, width)
        self.sink = nn.Parameter(torch.zeros(self.heads))

    def forward(
        self, x: Tensor, cu_seqlens: Tensor, rotary: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        qkv = self.qkv(x).unflatten(-1, (-1, HEAD_DIM))
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        q, k = rotate(qk, *rotary).split_with_sizes([self.heads, self.kv_heads], dim=1)
        out, stats = attention(
            q,
            k,
            v,
            cu_seqlens=cu_seqlens,
            causal=True,
            window=self.window,
            sink=self.sink,
            return_stats=True,
        )
        return self.out(out.flatten(1)), stats.max_logit


class Block(nn.Module):
    def __init__(self, width: int, windowed: bool) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width)
        self.attention = Attention(width, windowed)
        self.mlp_norm = nn.RMSNorm(width)
        self.gate_and_up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(
        self, x: Tensor, cu_seqlens: Tensor, rotary: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        attended, max_logit = self.attention(self.attention_norm(x), cu_seqlens, rotary)
        x = x + attended
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up), max_logit


class Model(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, windowed=i % 2 == 0) for i in range(layers))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def add_to(self, clip: QKClip) -> None:
        layers = [module for module in self.modules() if isinstance(module, Attention)]
        for index, layer in enumerate(layers):
            clip.add(
                f"layer {index}",
                qkv=layer.qkv,
                layout="stacked",
                heads=layer.heads,
                kv_heads=layer.kv_heads,
                head_dim=HEAD_DIM,
            )

    def forward(
        self, tokens: Tensor, positions: Tensor, cu_seqlens: Tensor, clip: QKClip
    ) -> Tensor:
        """The `[T, VOCABULARY]` scores of each token's successor."""
        x = self.embedding(tokens)
        rotary = rotary_angles(positions)
        for index, block in enumerate(self.blocks):
            x, max_logit = block(x, cu_seqlens, rotary)
            clip.record(f"layer {index}", max_logit)
        scores: Tensor = self.head(self.norm(x))
        return scores
