"""e4m3 input with a power-of-two scale for each 32 columns."""

import pytest
import torch

from attention.test_fp8 import on
from foveal.torch import ContextParallel, attention
from harness.bias import Bias
from harness.case import Case, dense, make_inputs, packed
from harness.fp8 import E4M3, E8M0, on_quantized_values
from harness.tables.plain import RAGGED
from harness.threads import run_threads
from harness.torch_front import check
from harness.user_mask import Mask

_PACK = packed([150, 1, 0, 70], gap=3, before=2)
PLAIN = Case("plain", RAGGED, causal=True, sink=3, fp8="block")
CASES = [
    PLAIN,
    Case("part-of-a-block", _PACK, dims=(76, 50), heads=(3, 1), window=(40, 9), fp8="block"),
    Case("bias", dense(2, 70), dense(2, 190), bias=Bias("1hqk"), dlse=True, fp8="block"),
    Case("spans", _PACK, dims=(128, 128), mask=Mask("both"), fp8="block"),
    Case("tiny-values", _PACK, gain=2.0**-30, fp8="block"),
    Case("numerics", _PACK, causal=True, precise=True, invariant=True, fp8="block"),
    Case("wide", _PACK, dims=(571, 509), heads=(2, 1), causal=True, fp8="block"),
    Case("absorbed", _PACK, dims=(576, 512), heads=(2, 1), values_in_keys=True, fp8="block"),
    Case("values-in-keys", _PACK, dims=(76, 50), values_in_keys=True, fp8="block"),
]


@pytest.mark.parametrize(("case", "where"), [*on("cpu", CASES), *on("cuda", CASES)])
def test_against_the_reference(case, where):
    check(case, where)


def test_every_way_gives_the_bits_of_bfloat16_input(device):
    case = PLAIN.but(queries=dense(2, 64), dims=(40, 64))
    inputs = make_inputs(case, device)
    exact, arrays = on_quantized_values(case, inputs), (inputs.q, inputs.k, inputs.v, *inputs.fp8)
    expected = attention(*(x.bfloat16() for x in (exact.q, exact.k, exact.v)), invariant=True)

    def attend(q, k, v, *scales, cp=None):
        return attention(q, k, v, fp8=scales, invariant=True, cp=cp)

    def across_ranks():
        cp = ContextParallel([64], strategy="a2a")
        return cp.unshard(attend(*(cp.shard(x, 1) for x in arrays), cp=cp), 1)

    transposed = [x.transpose(0, 2).contiguous().transpose(0, 2) for x in arrays]
    assert torch.equal(attend(*arrays), expected)
    assert torch.equal(attend(*transposed), expected)
    assert torch.equal(
        torch.compile(attend, backend="aot_eager", fullgraph=True)(*arrays), expected
    )
    assert torch.equal(torch.vmap(attend)(*arrays), expected)
    assert torch.equal(run_threads(2, across_ranks)[0], expected)


@pytest.mark.parametrize("mapped", [False, True])
def test_errors(mapped):
    codes, scales = torch.ones(2, 5, 3, 40).to(E4M3), torch.ones(2, 5, 3, 2).to(E8M0)

    def attend(x, *fp8):
        return attention(x, x, x, fp8=fp8)

    for x, last, message in [
        (codes, scales[..., :1], r"v_scale has shape .*3, 1\]; expected .*3, 2\]"),
        (codes, scales.float(), "v_scale has dtype .*float32; expected float8_e8m0fnu"),
        (codes.bfloat16(), scales, "expected float8_e4m3fn input"),
    ]:
        with pytest.raises(ValueError, match=message):
            (torch.vmap(attend) if mapped else attend)(x, scales, scales, last)
