"""A workload's tensors, and the form in which every contender runs on them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from .workloads import Workload

DROPOUT_SEED = 1  # Foveal's. It is fixed so that the results can be checked.


class Problem:
    """Seeded unit-normal inputs: bf16 on a GPU, fp32 on a CPU."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        self.device = device
        generator = torch.Generator(device).manual_seed(0)
        dtype = torch.float32 if device == "cpu" else torch.bfloat16

        def rows(heads: int, dim: int) -> Tensor:
            shape = (*workload.token_shape, heads, dim)
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        self.q = rows(workload.heads, workload.dim).requires_grad_()
        self.k = rows(workload.kv_heads, workload.dim).requires_grad_()
        self.v = rows(workload.kv_heads, workload.dim_v).requires_grad_()
        self.dout = rows(workload.heads, workload.dim_v)
        # Near the size of lse, where a dropped sink shows in bf16.
        sink = 4 + torch.randn(workload.heads, generator=generator, device=device)
        self.sink = sink.requires_grad_()
        self.bias = None
        if workload.bias:
            shape = (workload.heads, *[workload.token_shape[-1]] * 2)
            self.bias = torch.randn(
                shape, generator=generator, device=device, dtype=dtype, requires_grad=True
            )
        offsets = [0, *accumulate(workload.lengths)]
        self.cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)


def key_intervals(workload: Workload) -> tuple[Tensor, Tensor]:
    """Each query's first key and one past its last, counting through the whole batch or pack."""
    lengths = torch.tensor(workload.lengths)
    ends = lengths.cumsum(0)
    rows = torch.arange(workload.tokens)
    first = (ends - lengths).repeat_interleave(lengths)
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
        leaves = {"dq": problem.q, "dk": problem.k, "dv": problem.v}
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
