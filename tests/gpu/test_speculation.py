"""Without statistics, Hopper's forward first tries each tile's softmax without its maximum."""

from functools import partial

import pytest
import torch

from foveal.torch import attention
from harness.accuracy import assert_accurate
from harness.case import Case, dense, each, make_inputs, packed
from harness.torch_front import poisoned, run
from harness.user_mask import Mask

_PACK = packed([2700, 1, 333, 90, 4100, 0, 1500], gap=3, after=9)
_BATCH = Case("", dense(3, 1340), heads=(6, 6), deterministic=True)
_TALL = Case("", _PACK, heads=(32, 4), causal=True, sink=5, deterministic=True)
CASES = [
    *(_BATCH.but(name=f"d{size}", dims=(size, size)) for size in (48, 64, 80, 160)),
    _BATCH.but(name="d128", queries=dense(2, 1280), dims=(128, 128)),
    *(_TALL.but(name=f"tall-d{size}", dims=(size, size)) for size in (32, 64, 128)),
    _TALL.but(name="tall-d192", dims=(192, 128)),
    _TALL.but(name="narrow-d192", dims=(192, 128), window=(127, 0)),
    _TALL.but(name="kept", dims=(128, 128), window=(500, 0), keep_first=300),
    _TALL.but(name="invariant", dims=(128, 128), invariant=True),
    _BATCH.but(name="mask", dims=(128, 128), mask=Mask("random", "qk")),
    _BATCH.but(name="few-queries", queries=dense(1, 9), keys=dense(1, 20_000), dims=(128, 128)),
    _TALL.but(name="fp16", dims=(128, 128), dtype=torch.float16),
    _TALL.but(name="window", dims=(128, 128), window=(500, 0)),
    _BATCH.but(name="dropout", dims=(128, 128), dropout=0.25, causal=True),
    _BATCH.but(name="softcap", softcap=50.0, causal=True),
]
_SCALE = 0.125
# In nats: a reference moves from 5.5 on, and scores are made again from 43.7. Then come the end of
# fp32's range, and the largest offset.
JUMPS = [8, 30, 45, 48, 120, 4000]


def with_jumps(case, jump):
    """A few keys raise the logits of some of the queries in each warp by `jump`."""
    inputs = make_inputs(case, "cuda")
    inputs.q[..., 0] *= 0  # Padding stays NaN.
    inputs.k[..., 0] *= 0
    inputs.q[..., ::7, :, 0] += 1 / _SCALE
    inputs.k[..., 200::450, :, 0] += jump
    return inputs


@pytest.mark.gpu
@pytest.mark.parametrize("jump", JUMPS)
@each(CASES)
def test_a_late_jump_of_the_logits_changes_no_bit(case, jump):
    case = case.but(scale=_SCALE)
    inputs = with_jumps(case, jump)
    careful = run(case, inputs)
    assert_accurate(case, inputs, careful)

    leaves = {f"d{name}": getattr(inputs, name).requires_grad_() for name in "qkv"}
    with poisoned():
        out = attention(
            *leaves.values(), sink=inputs.sink, mask=inputs.mask, **inputs.documents, **case.options
        )
        gradients = torch.autograd.grad(out, list(leaves.values()), inputs.dout)
    for name, found in {"out": out, **dict(zip(leaves, gradients, strict=True))}.items():
        assert torch.equal(found, careful[name]), name


@pytest.mark.gpu
@pytest.mark.parametrize("jump", [18, 30, 60])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (512, 512)], ids=str)
def test_a_key_that_takes_all_the_weight_gives_its_value_exactly(dims, jump):
    """An error of out would come back through delta, as a gradient where there should be none."""
    case = _BATCH.but(name="saturated", queries=dense(4, 600), dims=dims)
    inputs = make_inputs(case, "cuda")
    inputs.q[..., 0] = 1 / _SCALE
    inputs.k[..., 0] = 0
    inputs.k[:, 400, :, 0] = jump
    inputs.k[..., 1:] /= 8
    inputs.v[:, 400] += inputs.v[:, 400].sign()
    out = attention(inputs.q, inputs.k, inputs.v, scale=_SCALE)
    assert torch.equal(out, inputs.v[:, 400:401].expand_as(out))


@pytest.mark.gpu
@pytest.mark.sanitize
@each([case for case in CASES if case.name in ("d64", "tall-d192")])
def test_each_way_to_make_the_scores_again(case):
    """From Q in registers, and in shared memory. The sanitizers need no reference."""
    case = case.but(scale=_SCALE)
    inputs = with_jumps(case, 120)
    call = partial(attention, inputs.q, inputs.k, inputs.v, **inputs.documents, **case.options)
    with poisoned():
        assert torch.equal(call(), call(return_stats=True)[0])
