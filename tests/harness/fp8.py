"""Quantisation to e4m3, by PyTorch's own casts."""

import dataclasses
import math

import torch

from foveal.torch import attention

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def _largest(x, padding=None):
    """[..., 1, heads, 1]: the largest finite magnitude in each head of each batch row."""
    sizes = x.double().abs().nan_to_num(0, 0)
    if padding is not None:
        sizes = sizes.masked_fill(padding.to(x.device)[..., None, None], 0)
    return torch.nn.functional.pad(sizes, (0, 0, 0, 0, 0, 1)).amax((-3, -1), keepdim=True)


def quantized(x, padding=None):
    """In float64, what `fp8=True` makes of an operand."""
    scale = torch.exp2((_largest(x, padding) / 448).log2().ceil().clamp(min=-100))
    return (x / scale).clamp(-448, 448).to(E4M3).double() * scale


def encode(x, per_head=False):
    """e4m3 values and their scale, which is no power of two, and differs widely between heads."""
    heads = x.shape[-2]
    scale = torch.tensor(1 / 448, device=x.device) * max([1e-3, *_largest(x).flatten().tolist()])
    if per_head:
        scale = scale * torch.linspace(1, 5, heads, device=x.device)
    return (x.float() / scale[..., None]).to(E4M3), scale


def encode_blocks(x):
    """MX. Scales differ between neighbouring blocks, and padding's are NaN."""
    largest = torch.stack([block.float().abs().amax(-1) for block in x.split(32, -1)], -1)
    spare = torch.arange(largest.numel(), device=x.device).view_as(largest) % 5
    scales = torch.exp2((largest / 448).log2().ceil().clamp(min=-100) + spare).to(E8M0)
    return (x / _factors(scales, x)).to(E4M3), scales


def _factors(scales, x):
    if scales.dtype is not E8M0:
        return scales[..., None]
    return scales.float().repeat_interleave(32, -1)[..., : x.shape[-1]]


def on_quantized_values(case, inputs):
    """The inputs of the problem without fp8 that means the same."""
    operands = {name: x for name in "qkv" if (x := getattr(inputs, name)) is not None}
    if inputs.fp8 is None:
        sides = {"q": case.queries, "k": case.key_side, "v": case.key_side}
        values = {name: quantized(x, sides[name].padding()) for name, x in operands.items()}
    else:
        scales = dict(zip(operands, inputs.fp8, strict=True))
        values = {name: x.double() * _factors(scales[name], x) for name, x in operands.items()}
    return dataclasses.replace(inputs, **values, fp8=None)


def with_a_giant(tokens):
    """q, k, v and dout of a pack, whose last token coarsens the others' rounding if they share its
    scales. It is to be a document of its own."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, dout = (torch.randn(tokens, n, 8, generator=generator) for n in (4, 2, 2, 4))
    q[-1, ::3, 0], k[-1, 0, 1], v[-1, 1, 0], dout[-1] = 2**16, 2**16, 2**16, 0
    return q, k, v, dout


def beside_an_infinity(tokens):
    """q, k and v. The largest finite value of v shares its row with an infinity, in column 0."""
    q, k, v = torch.randn(3, tokens, 4, 8, generator=torch.Generator().manual_seed(0))
    v[3, :, 0], v[3, :, 1] = math.inf, 100
    return q, k, v


def check_scales_between_bf16_values(device):
    """Value times scale is far from any bf16, and logits are near 100. Weights that the backward
    made of rounded values would not sum to 1, and neither would dv."""
    q, k, v = (torch.ones(n, 1, 64, device=device).to(E4M3).requires_grad_() for n in (1, 40, 40))
    for x in (q, k, v):
        x.grad_dtype = torch.float32
    odd = 1 + 15 / 4096
    out, stats = attention(q, k, v, scale=1.5, fp8=(odd, odd, 1.0), return_stats=True)
    out.backward(torch.ones_like(out))
    assert math.isclose(stats.max_logit.item(), 96 * odd**2, rel_tol=1e-5)
    assert math.isclose(v.grad[:, 0, 0].sum().item(), 1, rel_tol=1e-2)


def plain_attention(q, k, v, sink, emulate):
    """`out` in float64, of one unmasked document. The emulation quantises with one scale per
    tensor, and rounds `256 * exp(s - max)`."""

    def operand(x):
        codes, scale = encode(x)
        return (codes.double() * scale if emulate else x.double()).transpose(0, 1)

    scores = operand(q) @ operand(k).mT / math.sqrt(q.shape[-1])
    top = scores.amax(-1, keepdim=True)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True) + (sink[:, None, None] - top).exp()
    if emulate:
        weights = weights.mul_(256).to(E4M3).double().div_(256)
    return (weights @ operand(v) / total).transpose(0, 1)
