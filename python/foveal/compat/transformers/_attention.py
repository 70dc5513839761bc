"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor, nn

from foveal import _arguments
from foveal.compat.transformers import _checks, _sparse
from foveal.compat.transformers._documents import segment_ids
from foveal.compat.transformers._introspection import always_crosses
from foveal.compat.transformers._mask import Mask
from foveal.compat.transformers._qk_clip import recorder_of
from foveal.compat.transformers._towers import Windows
from foveal.torch import ContextParallel, attention
from foveal.torch._additive_mask import from_finite_mask


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    invariant: bool = False,
    precise: bool = False,
    cp: ContextParallel | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    foveal_windows: Windows | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The function for `AttentionInterface`: `[B, H, S, D]` in, and `[B, S, H, Dv]` out."""
    _checks.refuse_unsupported(others)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    select = None
    if indices is not None or block_indices is not None:
        select, mask = _sparse.selection(module, q, k, indices, block_indices, cp, others)
    # As in eager attention, a mask overrides the layer's `is_causal` and `sliding_window`.
    elif attention_mask is None:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", not always_crosses(module))
        # Eager attention ignores `sliding_window`, and bidirectional models count on that.
        as_eager = not is_causal and hasattr(module, "config")
        mask = _plain_mask(bool(is_causal), None if as_eager else sliding_window)
    elif isinstance(attention_mask, Mask):
        mask = attention_mask
    else:
        mask = _finished_mask(attention_mask)
        if attention_mask.is_floating_point():
            q, mask.visible = from_finite_mask(
                q, attention_mask, q.dtype, s_aux is not None, shared=True
            )

    if mask.keywords is not None:
        cp = mask.keywords.get("cp") if cp is None else cp
        others = mask.keywords | {name: x for name, x in others.items() if x is not None}
    elif cp is None:
        _checks.refuse_lost_cp(module)
    _checks.refuse_lost_tree(module, mask, others)
    if invariant or _arguments.ALWAYS_INVARIANT:
        _checks.check_invariant(mask)

    ids: Tensor | tuple[Tensor, Tensor] | None = None
    if cp is not None:
        _checks.check_under_cp(getattr(module, "config", None), mask, position_bias)
    elif foveal_windows is not None:
        ids = foveal_windows.segment_ids(q)
    # A tensor is the whole mask, unless it has one row for all queries and so no documents.
    elif select is None and (
        not isinstance(attention_mask, Tensor) or attention_mask.shape[2] == 1 < q.shape[1]
    ):
        ids = segment_ids(module, q, k, mask, others)

    options: dict[str, Any] = {
        "segment_ids": ids,
        "causal": mask.causal and not mask.sees_ahead,
        "window": mask.window,
        "mask": mask.argument(q.device),
        "select": select,
        "scale": scaling,
        "softcap": softcap,
        "bias": _bias(q, mask.visible, position_bias),
        "sink": s_aux,
        "dropout": dropout,
        "deterministic": bool(deterministic),
        "invariant": invariant,
        "precise": precise,
        "cp": cp,
    }
    recorder = recorder_of(module) if module.training else None
    if recorder is not None:
        recorder.warn_if_trained_without_clip(q)
    if recorder is None or not recorder.has_clip:
        return attention(q, k, v, return_stats=False, **options), None
    out, stats = attention(q, k, v, return_stats=True, raw_max_logit=True, **options)
    recorder.record(stats.max_logit)
    return out, None


def _bias(q: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is not None and mask.is_floating_point():
        bias = mask.to(q.device) if bias is None else mask.to(q.device) + bias
    return bias if bias is None or bias.dtype is q.dtype else bias.float()


def _plain_mask(causal: bool, window: int | tuple[int, int] | None) -> Mask:
    mask = Mask()
    mask.causal = causal
    if isinstance(window, int):
        if window < 1:
            raise ValueError(f"sliding_window is {window}; expected None, or at least 1")
        window = (window - 1, window - 1)  # It counts the query itself.
    mask.window = window
    return mask


def _finished_mask(given: object) -> Mask:
    if not isinstance(given, Tensor):
        raise TypeError(f"attention_mask is a {type(given).__name__}; expected a tensor or None")
    if given.ndim != 4 or not (given.dtype is torch.bool or given.is_floating_point()):
        raise ValueError(
            f"attention_mask reached a layer as {given.dtype} {list(given.shape)}; expected four "
            "axes, of booleans (True shows) or of floats to add to the scores"
        )
    mask = Mask()
    # Autograd cannot save a tensor that was made in inference mode.
    frozen = torch.is_grad_enabled() and not torch.compiler.is_compiling() and given.is_inference()
    mask.visible = given.clone() if frozen and given.dtype is torch.bool else given
    return mask
