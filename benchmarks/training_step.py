"""Times a whole training step of a gpt-oss in transformers, under each attention implementation.

The attention layers have gpt-oss's sizes, and are windowed and full in turn. The experts and the
vocabulary are small. A step is forward, backward and AdamW, by the wall clock. The exit status is 1
if Foveal fails, or if its gradients differ from those of every peer that ran. Compiling
flex_attention takes minutes; `--peers eager` leaves it out.
"""

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import create_masks_for_generate

import foveal.compat.transformers  # noqa: F401

from .layers import positive
from .report import markdown
from .workloads import web_pack

# Those that gpt-oss accepts and that need no download. It refuses sdpa, which has no sinks.
PEERS = ["eager", "flex_attention", "flash_attention_4"]
_WARM_UP = 2
_TOLERANCE = 0.05  # Of a gradient's norm.
_SIZES = {
    "cuda": {"hidden_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8},
    "cpu": {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2},
}
_VOCABULARY = 1024


@dataclass
class Result:
    batch: str
    implementation: str
    step_ms: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    loss: float | None = None
    difference: float | None = None  # From Foveal's, of the projection's gradient that is farthest.
    failure: str | None = None


def _model(implementation: str, layers: int, device: str) -> Any:
    config = transformers.AutoConfig.for_model(
        "gpt_oss",
        **_SIZES[device],
        head_dim=64,
        sliding_window=128,
        num_hidden_layers=layers,
        vocab_size=_VOCABULARY,
        intermediate_size=_SIZES[device]["hidden_size"],
        num_local_experts=1,  # With no choice of expert, rounding cannot change the routing.
        num_experts_per_tok=1,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            config,
            attn_implementation=implementation,
            dtype=torch.bfloat16 if device == "cuda" else torch.float32,
        )


def _batch(lengths: tuple[int, ...], device: str) -> dict[str, Tensor]:
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    ids = torch.randint(_VOCABULARY, positions.shape, generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(positions == 0, -100)
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    return {name: x.to(device) for name, x in batch.items()}


def _loss(model: Any, batch: dict[str, Tensor]) -> Any:
    # Some releases make gpt-oss's masks without the positions, and peers would miss the packing.
    like = model.lm_head.weight.new_empty(*batch["input_ids"].shape, 0)
    masks = create_masks_for_generate(model.config, like, None, None, batch["position_ids"])
    return model(**batch, attention_mask=masks, use_cache=False).loss


def _train(result: Result, model: Any, batch: dict[str, Tensor], steps: int) -> list[Tensor]:
    """Fills in the result, and returns the first step's gradients of the attention projections."""
    on_gpu = batch["input_ids"].is_cuda
    wait: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for step in range(_WARM_UP + steps):
        if on_gpu and step == _WARM_UP:
            torch.cuda.reset_peak_memory_stats()
        wait()
        began = time.perf_counter()
        loss = _loss(model, batch)
        loss.backward()
        if step == 0:
            result.loss = loss.item()
            gradients = [
                weight.grad.to("cpu", torch.float32)
                for name, weight in model.named_parameters()
                if "self_attn" in name and weight.ndim == 2
            ]
        optimizer.step()
        optimizer.zero_grad()
        wait()
        if step >= _WARM_UP:
            result.step_ms.append(1e3 * (time.perf_counter() - began))
    result.peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else None
    return gradients


def compare(name: str, lengths: tuple[int, ...], flags: argparse.Namespace) -> list[Result]:
    results = [Result(name, implementation) for implementation in ("foveal", *flags.peers)]
    ours = None
    for result in results:
        print(f"{name}: {result.implementation}", file=sys.stderr, flush=True)
        try:
            batch = _batch(lengths, flags.device)
            model = _model(result.implementation, flags.layers, flags.device)
            gradients = _train(result, model, batch, flags.steps)
        except Exception as error:  # A peer may be missing, refuse the model or run out of memory.
            result.failure = f"{type(error).__name__}: {' '.join(str(error).split()):.160}"
        else:
            if result is results[0]:
                ours = gradients
            elif ours is not None:
                shares = [(a - b).norm() / b.norm() for a, b in zip(gradients, ours, strict=True)]
                result.difference = torch.stack(shares).max().item()
        model = None
        gc.collect()
        torch.cuda.empty_cache()
    return results


def is_sound(results: list[Result]) -> bool:
    differences = [result.difference for result in results if result.difference is not None]
    agrees = not differences or any(difference <= _TOLERANCE for difference in differences)
    return results[0].failure is None and agrees


def _row(result: Result) -> dict[str, str]:
    row = {"batch": result.batch, "attention": result.implementation}
    if result.failure:
        return row | {"step": "failed"}
    return row | {
        "step": f"{statistics.median(result.step_ms):.1f} ms",
        "peak memory": f"{result.peak_bytes / 2**30:.2f} GiB" if result.peak_bytes else "",
        "loss": f"{result.loss:.4f}",
        "gradients differ by": "" if result.difference is None else f"{result.difference:.1e}",
    }


def main(command: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.training_step", description=__doc__)
    add = parser.add_argument
    add("--device", choices=list(_SIZES), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--tokens", type=positive, help="8192; on a CPU 256, and a tiny model")
    add("--layers", type=positive, default=2, help="default: %(default)s")
    add("--steps", type=positive, default=5, help="timed steps (%(default)s)")
    add("--peers", nargs="*", default=PEERS, help="attn_implementation names (%(default)s)")
    add("--json", type=Path, help="also write the results to this file")
    flags = parser.parse_args(command)
    tokens = flags.tokens or (8192 if flags.device == "cuda" else 256)
    batches = {"one document": (tokens,), "web pack": web_pack(tokens)}

    compared = [compare(name, lengths, flags) for name, lengths in batches.items()]
    results = [result for one_batch in compared for result in one_batch]
    machine = "CPU" if flags.device == "cpu" else torch.cuda.get_device_name()
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    title = f"{machine}, {versions}, {flags.layers} layers, {tokens} tokens"
    print(f"{title}\n\n{markdown([_row(result) for result in results])}\n")
    for note in dict.fromkeys(f"{r.implementation}: {r.failure}" for r in results if r.failure):
        print(note)
    if flags.json:
        flags.json.write_text(json.dumps({"title": title, "results": list(map(asdict, results))}))
    return int(not all(map(is_sound, compared)))


if __name__ == "__main__":
    sys.exit(main())
