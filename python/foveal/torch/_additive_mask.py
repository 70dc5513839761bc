"""Turns the additive masks of other libraries into `attention`'s `bias`."""

import math
from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from foveal.torch._private import version_of

_HIDES = -8000.0  # A value of an additive mask below this, such as -1e4, hides its key.
# All layers save the same copy for the backward pass. An entry lives as long as autograd's graph.
_converted: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()


def unexpanded(x: Tensor) -> Tensor:
    """A view that broadcasts to `x`, so that arithmetic on it does not copy the expanded size."""
    return x if x.requires_grad else x[tuple(slice(None if step else 1) for step in x.stride())]


def from_finite_mask(
    q: Tensor, mask: Tensor, scores: torch.dtype, has_sink: bool = False, *, shared: bool = False
) -> tuple[Tensor, Tensor]:
    """Queries and a bias that give unfused attention's output under a mask of `finfo.min` or -1e9.

    Hidden keys get `-inf`, so that QK-Clip does not count their logits. A row that is hidden whole
    would have an `lse` too large for fp32 to resolve, and so meaningless gradients. Its maximum is
    subtracted, which leaves its softmax unchanged. Where the other library adds a large enough mask
    to scores of the dtype `scores`, it also rounds that row's scores away and makes its weights
    uniform: a query of zeros does the same.

    With `shared`, calls reuse one bias until PyTorch sees the mask change. It misses writes through
    NumPy or `.data`.
    """
    stored = unexpanded(mask)[(None,) * (4 - mask.ndim)]
    peak = stored.detach().amax(-1, keepdim=True)
    # A sink takes such a row's whole weight, so there the output is 0 and nothing is subtracted.
    shift = peak.where((peak < _HIDES / 2) & peak.isfinite() & (not has_sink), 0)
    rounded_away = shift * torch.finfo(torch.promote_types(scores, mask.dtype)).eps < -16
    q = q - q.detach() * rounded_away.transpose(1, 2).to(q.device)

    def convert() -> Tensor:
        bias = stored - shift
        return bias.masked_fill_(bias < _HIDES, -math.inf)

    if not shared or torch.compiler.is_compiling() or mask.requires_grad or mask.is_inference():
        return q, convert()
    key = id(mask), version_of(mask), has_sink
    if (bias := _converted.get(key)) is None:
        bias = _converted[key] = convert()
        vars(bias)["source"] = mask  # Keeps its id from being reused.
    return q, bias
