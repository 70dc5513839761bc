"""Times the indexer, its backward pass and its target, on one causal document."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from foveal.torch import selected_weights, top_keys

from .layers import positive
from .report import markdown


def _cost(call: Callable[[], object], on_gpu: bool, rounds: int) -> str:
    """On a GPU, with the memory of the results and the workspace."""
    times, memory = [], ""
    for _ in range(1 + rounds):
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        start = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize()
            memory = f" ({(torch.cuda.max_memory_allocated() - before) / 1e6:.0f} MB)"
        times.append(time.perf_counter() - start)
    return f"{1e3 * statistics.median(times[1:]):.2f}{memory}"


def costs(tokens: int, heads: int, count: int, device: str, rounds: int) -> dict[str, str]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(tokens, *shape, device=device, dtype=torch.bfloat16)

    leaves = [
        x.requires_grad_() for x in (normal(heads, 128), normal(1, 128), normal(heads).float())
    ]
    q, k, weights = leaves
    select, scores = top_keys(q, k, weights, count, causal=True)
    dscores = torch.randn_like(scores)
    latent, lse = (normal(64, 576), normal(1, 576)), normal(64).float()
    calls: dict[str, Callable[[], object]] = {
        "top_keys": lambda: top_keys(q, k, weights, count, causal=True),
        "its backward": lambda: torch.autograd.grad(scores, leaves, dscores, retain_graph=True),
        "selected_weights, 64:1 x 576": lambda: selected_weights(*latent, lse, select, causal=True),
    }
    row = {"indexer": f"{tokens:,} tokens, {heads} heads of 128, top {count:,}"}
    return row | {name: _cost(call, device == "cuda", rounds) for name, call in calls.items()}


def main(argv: list[str] | None = None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens, count = (32768, 2048) if device == "cuda" else (1024, 64)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.indexer", description=__doc__)
    for name, default in {"tokens": tokens, "heads": 32, "count": count, "rounds": 5}.items():
        parser.add_argument(
            f"--{name}", type=positive, default=default, help="default: %(default)s"
        )
    given = parser.parse_args(argv)
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, milliseconds\n")
    print(markdown([costs(given.tokens, given.heads, given.count, device, given.rounds)]))


if __name__ == "__main__":
    main()
