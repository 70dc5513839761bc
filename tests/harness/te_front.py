"""Runs a configuration through the stand-in for Transformer Engine's `DotProductAttention`."""

import itertools

import torch

from foveal.compat.transformer_engine import DotProductAttention
from harness.accuracy import assert_accurate
from harness.case import make_inputs


def inputs_for(config, case, device="cpu"):
    inputs = make_inputs(case, device)
    if config.softmax == "off-by-one":
        inputs.sink.zero_()
    return inputs


def module_for(config, inputs, **settings):
    settings = {
        "num_gqa_groups": config.groups,
        "qkv_format": config.format,
        "attn_mask_type": config.mask,
        "window_size": config.window,
        "attention_type": "cross" if config.keys else "self",
        "softmax_type": config.softmax,
        "return_max_logit": True,
    } | settings
    channels = (config.dim, config.dim_v) if config.dim_v else config.dim
    module = DotProductAttention(config.heads, channels, **settings).to(inputs.q.device)
    if config.softmax == "learnable":
        module.load_state_dict({"softmax_offset": inputs.sink})
    return module


def offsets_for(case, device="cpu"):
    """The `cu_seqlens` arguments."""
    arrays = {}
    for name, side in (("q", case.queries), ("kv", case.key_side)):
        if side.seqlens:
            arrays[f"cu_seqlens_{name}"] = list(itertools.accumulate(side.seqlens, initial=0))
        if side.cu_seqlens:
            arrays[f"cu_seqlens_{name}{'_padded' * bool(side.seqlens)}"] = side.cu_seqlens
    return {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in arrays.items()}


def differentiate(config, inputs, module, call=None, **arguments):
    """Every result by name, in the harness's layout. `call` takes the place of the module's."""
    leaves = {"dq": inputs.q, "dk": inputs.k, "dv": inputs.v}
    leaves |= {"dbias": inputs.bias} if config.bias else {}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    leaves |= {"dsink": module.softmax_offset} if config.softmax == "learnable" else {}
    if config.bias:
        arguments.setdefault("core_attention_bias_type", "post_scale_bias")
        arguments["core_attention_bias"] = leaves["dbias"]

    def turned(x):
        return x.transpose(0, 1).contiguous() if config.format == "sbhd" else x

    operands = [turned(leaves[name]) for name in ("dq", "dk", "dv")]
    merged, max_logit = (module if call is None else call)(*operands, **arguments)
    assert merged.is_contiguous()
    out = turned(merged).unflatten(-1, inputs.dout.shape[-2:])
    gradients = torch.autograd.grad(out, list(leaves.values()), inputs.dout)
    return {"out": out.detach(), "max_logit": max_logit} | dict(zip(leaves, gradients, strict=True))


def judge(config, case, inputs, results):
    without = ("lse",) if config.softmax == "learnable" else ("lse", "dsink")
    assert_accurate(case, inputs, results, without)


def check(config, case, device="cpu", settings=None, **arguments):
    inputs = inputs_for(config, case, device)
    module = module_for(config, inputs, **settings or {})
    arguments = offsets_for(case, device) | arguments
    judge(config, case, inputs, differentiate(config, inputs, module, **arguments))
