"""A workload's tensors, and the form in which every contender runs on them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from . import Workload
from .masks import Masked
from .selections import Selected

DROPOUT_SEED = 1  # Foveal's. It is fixed so that the results can be checked.


class Problem:
    """Seeded unit-normal inputs: bf16 on a GPU, fp32 on a CPU."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        self.device = device
        generator = torch.Generator(device).manual_seed(0)
        dtype = torch.float32 if device == "cpu" else torch.bfloat16

        def rows(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        trains = not workload.forward_only
        self.q = rows(*workload.token_shape, workload.heads, workload.dim).requires_grad_(trains)
        self.k, self.v = (
            rows(*workload.key_shape, workload.kv_heads, dim).requires_grad_(trains)
            for dim in (workload.dim, workload.dim_v)
        )
        if workload.values_in_keys:
            self.v = self.k[..., : workload.dim_v]
        self.dout = rows(*workload.token_shape, workload.heads, workload.dim_v)
        # Near the size of lse, where a dropped sink shows in bf16.
        sink = 4 + torch.randn(workload.heads, generator=generator, device=device)
        self.sink = sink.requires_grad_(trains)
        self.bias = None
        if workload.bias:
            shape = (workload.heads, *[workload.token_shape[-1]] * 2)
            self.bias = rows(*shape).requires_grad_(trains)
        offsets = [0, *accumulate(workload.lengths)]
        self.cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)
        self.real_rows: Tensor | None = None  # Which rows of a padded batch hold tokens.
        self.mask = Masked(workload, device) if workload.mask else None
        self.select = Selected(workload, device) if workload.select else None

    def floor_ms(self) -> float:
        if self.select:
            return self.workload.floor_ms(self.select.pairs())
        batch = 1 if self.workload.packed else len(self.workload.lengths)
        return self.workload.floor_ms(None if self.mask is None else batch * self.mask.pairs())

    def in_foveals_form(self) -> tuple["Problem", dict[str, Tensor]]:
        """The problem as Foveal gets it, and the argument that describes its documents."""
        workload = self.workload
        if not (workload.segment_ids or workload.row_length):
            return self, {"cu_seqlens": self.cu_seqlens} if workload.packed else {}
        ids: list[list[int]] = []
        width = workload.row_length or workload.tokens
        for number, length in enumerate(workload.lengths, 1):
            if not (ids and workload.segment_ids) or len(ids[-1]) + length > width:
                ids.append([])
            ids[-1] += [number] * length
        table = self.cu_seqlens.new_tensor([row + [0] * (width - len(row)) for row in ids])
        if not workload.row_length:
            return self, {"segment_ids": table[0]}
        batch = copy.copy(self)
        batch.real_rows = table > 0
        for name in ("q", "k", "v", "dout"):
            packed = getattr(self, name)
            padded = packed.new_zeros(*table.shape, *packed.shape[1:])
            padded[batch.real_rows] = packed.detach()
            setattr(batch, name, padded.requires_grad_(packed.requires_grad))
        if workload.segment_ids:
            return batch, {"segment_ids": table}
        return batch, {"seqlens": self.cu_seqlens.diff()}

    def unpadded(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.real_rows is None:
            return results
        return {name: x[self.real_rows] if x.dim() > 1 else x for name, x in results.items()}


def key_intervals(workload: Workload) -> tuple[Tensor, Tensor]:
    """Each query's first key and one past its last, counting through the whole batch or pack."""
    lengths = torch.tensor(workload.lengths)
    key_lengths = torch.tensor(workload.key_lengths)
    ends = key_lengths.cumsum(0)
    rows = torch.arange(workload.tokens)
    first = (ends - key_lengths).repeat_interleave(lengths)
    if workload.window is not None:
        first = torch.maximum(first, rows - workload.window)
    return first, rows + 1 if workload.causal else ends.repeat_interleave(lengths)


@dataclass
class Attention:
    """One contender, ready to run one problem."""

    problem: Problem
    forward: Callable[[], dict[str, Tensor]]  # Gives "out", and "max_logit" if it has that.
    sink: bool = False  # Whether `forward` applies the problem's sink.

    def backward(self, out: Tensor) -> dict[str, Tensor]:
        problem = self.problem
        if problem.workload.forward_only:
            return {}
        leaves = {"dq": problem.q, "dk": problem.k, "dv": problem.v}
        if problem.workload.values_in_keys:
            del leaves["dv"]
        if self.sink:
            leaves["dsink"] = problem.sink
        if problem.bias is not None:
            leaves["dbias"] = problem.bias
        gradients = torch.autograd.grad(out, list(leaves.values()), problem.dout)
        return dict(zip(leaves, gradients, strict=True))

    def run(self) -> dict[str, Tensor]:
        results = self.forward()
        return results | self.backward(results["out"])


class RefusedError(Exception):
    """A contender has no kernel for a problem."""


def describe(error: Exception) -> str:
    """One line for a table's notes."""
    text = " ".join(str(error).split())[:240]
    return text if isinstance(error, RefusedError) else f"{type(error).__name__}: {text}"
