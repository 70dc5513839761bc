"""The same values in other memory layouts. Storage that a view leaves out holds NaN."""

import math

import torch

# Kernels use these in place on every device, and the others on a CPU only.
ADDRESSABLE = ("contiguous", "sbhd", "bhsd", "fused_qkv", "fused_kv", "gaps")
UNADDRESSABLE = ("columns_first", "every_other_column", "odd_address", "odd_stride")


def arrange(layout, q, k, v, dout):
    if v is None:
        q, k, _, dout = arrange(layout, q, k, k, dout)
        return q, k, None, dout
    if layout == "fused_qkv":
        fused = torch.cat([q, k, v], -2)
        return *fused.split([x.shape[-2] for x in (q, k, v)], -2), dout
    if layout == "fused_kv":
        return q, *torch.cat([k, v], -1).split([k.shape[-1], v.shape[-1]], -1), dout
    return tuple(map(_SINGLE[layout], (q, k, v, dout)))


def _swapped(x, first, second):
    return x.transpose(first, second).contiguous().transpose(first, second)


def _inside(x, shape, cut):
    return cut(x.new_full(shape, math.nan)).copy_(x)


def _gaps(x):
    *outer, size = x.shape
    where = (*[slice(1, None)] * len(outer), slice(8, 8 + size))
    return _inside(x, (*[n + 1 for n in outer], size + 24), lambda storage: storage[where])


_SINGLE = {
    "contiguous": lambda x: x,
    "sbhd": lambda x: _swapped(x, 0, -3),
    "bhsd": lambda x: _swapped(x, -3, -2),
    "gaps": _gaps,
    "columns_first": lambda x: _swapped(x, -3, -1),
    "every_other_column": lambda x: _inside(x, (*x.shape, 2), lambda s: s[..., 0]),
    "odd_address": lambda x: _inside(x, (x.numel() + 1,), lambda s: s[1:].view(x.shape)),
    "odd_stride": lambda x: _inside(x, (*x.shape[:-1], x.shape[-1] + 3), lambda s: s[..., :-3]),
}
