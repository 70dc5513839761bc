"""Jagged nested tensors. Their values are a pack, and their offsets its `cu_seqlens`."""

from typing import Any

import torch

from foveal._arguments import DOCUMENT_ARRAYS, Options, argument_of
from foveal.torch import _private
from foveal.torch._operator.inputs import Attend, Inputs, Results


def attention(attend: Attend, inputs: Inputs, options: Options) -> Results:
    """Calls `attend` with the pack. out and lse are jagged like q."""
    for name, x in zip(Inputs._fields[3:], inputs[3:], strict=True):
        if x is not None and (x.is_nested or name in DOCUMENT_ARRAYS):
            raise ValueError(
                f"{argument_of(name)} is nested, or describes documents "
                "beside nested input; expected only q, k and v to be nested, with their own lengths"
            )
    q, k = _checked("q", inputs.q), _checked("k", inputs.k)
    v = None if inputs.v is None else _checked("v", inputs.v)
    if v is not None and (v.offsets() is not k.offsets() or v.lengths() is not k.lengths()):
        message = "v has other sequence lengths or offsets than k; expected the same"
        if v.shape[0] != k.shape[0]:
            raise ValueError(message)
        _private.assert_async((_bounds(k) == _bounds(v)).all(), message)
    pack = inputs._replace(
        q=q.values(),
        k=k.values(),
        v=None if v is None else v.values(),
        cu_seqlens_q=q.offsets(),
        cu_seqlens_k=k.offsets(),
        seqlens_q=q.lengths(),
        seqlens_k=k.lengths(),
    )
    out, lse, max_logit = attend(pack, options)
    # With q's very offsets, PyTorch knows that the results have q's ragged axis.
    out, lse = (
        torch.nested.nested_tensor_from_jagged(x, q.offsets(), q.lengths()) for x in (out, lse)
    )
    return out, lse, max_logit


def _checked(name: str, x: Any) -> Any:
    if x.layout is not torch.jagged:
        raise ValueError(
            f"{name} has layout {x.layout} in a call with nested input; expected q, k and v all "
            "to be nested with layout=torch.jagged"
        )
    if x.ndim != 4 or x.values().shape[1:] != x.shape[2:]:
        raise ValueError(
            f"{name} has shape {list(x.shape)}; expected [batch, ragged tokens, heads, head size]"
        )
    return x


def _bounds(x: Any) -> Any:
    lengths = x.offsets().diff() if x.lengths() is None else x.lengths()
    return torch.cat([x.offsets()[:-1], lengths])
