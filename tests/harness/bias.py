"""Describes a case's bias, and makes it."""

import dataclasses
import math

import torch

from harness.masks import score_shape, visible
from harness.selection import selected
from harness.user_mask import shown

LAYOUTS = ("contiguous", "transposed", "heads_last", "sliced", "every_other_key", "expanded")


@dataclasses.dataclass(frozen=True)
class Bias:
    axes: str  # The end of "bhqk", with 1 for each axis to broadcast. A pack drops the first of 4.
    _: dataclasses.KW_ONLY
    float32: bool = False  # Otherwise q's dtype.
    layout: str = "contiguous"
    gradient: bool = True
    holes: float = 0.0  # The share of elements that are -inf.
    hidden_rows: bool = False  # Whether every third row, varying by head, is all -inf.
    lowest_keys: int = 0  # This many first keys hold the dtype's minimum.


def _used(case, inputs, shape, device):
    """The elements of a four-axis bias that some visible pair reads."""
    used = torch.zeros(shape, dtype=torch.bool, device=device)
    _, _, q_rows, k_rows = score_shape(case)
    keys = case.key_side.documents()
    for name, (q_start, q_length) in case.queries.documents().items():
        k_start, k_length = keys.get(name, (0, 0))
        if q_length and k_length:
            seen = visible(case, q_length, k_length, device)[None]
            batch, starts = q_start // q_rows, (0, q_start % q_rows, k_start % k_rows)
            if inputs.mask is not None:
                sizes = zip(starts, (case.heads[0], q_length, k_length), strict=True)
                axes = [torch.arange(x, x + n, device=device) for x, n in sizes]
                seen = seen & shown(inputs.mask, batch, *torch.meshgrid(*axes, indexing="ij"))
            if inputs.select is not None:
                rows = torch.arange(q_start, q_start + q_length, device=device)[None]
                heads = torch.arange(case.heads[0], device=device)
                seen = seen & selected(case, inputs.select, rows, heads, k_length)[0]
            part = used[batch % shape[0]]
            for axis, start in enumerate(starts):
                if part.shape[axis] == 1:
                    seen = seen.any(axis, keepdim=True)
                elif axis:
                    part = part.narrow(axis, start, seen.shape[axis])
            part |= seen
    return used


def make_bias(case, inputs, generator, device):
    """Normal values, with NaN wherever no visible pair reads them."""
    spec, source = case.bias, generator.device
    dtype = torch.float32 if spec.float32 else case.dtype
    whole = score_shape(case)
    shape = [1 if x == "1" else n for x, n in zip(spec.axes.rjust(4, "1"), whole, strict=True)]
    bias = torch.randn(shape, generator=generator, device=source).to(dtype)
    if spec.holes:
        holes = torch.rand(shape, generator=generator, device=source) < spec.holes
        bias.masked_fill_(holes, -math.inf)
    if spec.hidden_rows:
        for head in range(shape[1]):
            bias[:, head, head % 3 :: 3] = -math.inf
    bias[..., : spec.lowest_keys] = torch.finfo(dtype).min
    unused = ~_used(case, inputs, shape, device)
    bias = _arranged(spec.layout, bias.to(device).masked_fill_(unused, math.nan))
    most = 2 + len(case.queries.shape)
    if spec.layout == "expanded":
        return bias.expand(whole)[(0,) * (4 - most)]
    return bias[(0,) * (4 - min(len(spec.axes), most))]


def _arranged(layout, bias):
    """Storage that a view leaves out holds NaN."""
    if layout == "transposed":
        return bias.mT.contiguous().mT
    if layout == "heads_last":
        return bias.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced":
        return bias.new_full([n + 1 for n in bias.shape], math.nan)[1:, 1:, 1:, 1:].copy_(bias)
    if layout == "every_other_key":
        return bias.new_full([*bias.shape, 2], math.nan)[..., 1].copy_(bias)
    return bias
