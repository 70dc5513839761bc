"""A policy gradient for a group of replies, with their prompt computed once.

It is compared with the usual way, in which each reply has its own copy of the prompt.
"""

import torch
from torch import Tensor, nn

from devices import why_not_gpu
from foveal.torch import MLP, SelfAttention, masks

VOCABULARY, WIDTH, WINDOW = 256, 128, 64


class Model(nn.Module):
    """Two layers with sinks, as in gpt-oss: one has a sliding window, and one sees everything."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.attentions = nn.ModuleList(SelfAttention(WIDTH, 2, use_sink=True) for _ in range(2))
        self.mlps = nn.ModuleList(MLP(WIDTH, 2 * WIDTH) for _ in range(2))

    def forward(self, tokens: Tensor, lengths: Tensor, parents: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for attend, mlp, window in zip(self.attentions, self.mlps, (WINDOW, None), strict=True):
            # The window goes to the builder, which counts it along each path of the tree.
            spans, positions = masks.tree(lengths, parents, len(tokens), window)
            x = x + attend(x, positions, mask=spans, causal=True)
            x = x + mlp(x)
        scores: Tensor = self.head(x)
        return scores


def log_probabilities(model: Model, prompt: Tensor, replies: list[Tensor]) -> Tensor:
    """Of each reply. The prompt is the root of a tree, and the replies are its children."""
    lengths = prompt.new_tensor([len(prompt), *map(len, replies)])
    parents = prompt.new_tensor([-1] + [0] * len(replies))
    scores = model(torch.cat([prompt, *replies]), lengths, parents).float()
    of_prompt, *of_replies = scores.split([len(prompt), *map(len, replies)])
    # The prompt's last token predicts the first token of every reply.
    losses = [
        nn.functional.cross_entropy(torch.cat([of_prompt[-1:], own[:-1]]), reply, reduction="sum")
        for own, reply in zip(of_replies, replies, strict=True)
    ]
    return -torch.stack(losses)


def main() -> float:
    device = "cpu" if why_not_gpu() else "cuda"
    torch.manual_seed(0)
    model = Model().to(device)
    prompt, *replies = (torch.randint(VOCABULARY, (n,), device=device) for n in (500, 90, 40, 130))
    rewards = torch.randn(len(replies), device=device)

    def gradient(groups: list[list[Tensor]]) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logs = torch.cat([log_probabilities(model, prompt, group) for group in groups])
        loss = -(logs * (rewards - rewards.mean())).sum()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])

    shared, apart = gradient([replies]), gradient([[reply] for reply in replies])
    difference, generated = float((shared - apart).norm() / apart.norm()), sum(map(len, replies))
    print(f"{len(prompt) + generated} tokens in place of {len(replies) * len(prompt) + generated}")
    print(f"The gradients differ by {difference:.1e} of their norm")
    return difference


if __name__ == "__main__":
    main()
