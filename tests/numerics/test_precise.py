"""`precise`: dq and dk where keys and values have a large common part."""

import pytest
import torch
from benchmarks import numerics as benchmark
from benchmarks.workloads import Workload

from attention.test_fp8 import on
from foveal import _arguments
from foveal.compat.flash_attn import flash_attn_func
from foveal.torch import attention, scaled_dot_product_attention
from harness.accuracy import assert_accurate
from harness.bias import Bias
from harness.case import Case, dense, make_inputs, packed
from harness.fp8 import on_quantized_values
from harness.ranks import differentiate_across
from harness.reference import solve
from harness.selection import Select
from harness.tables.plain import RAGGED
from harness.tables.scores import EVERY_SCORE
from harness.threads import run_threads
from harness.torch_front import run
from harness.user_mask import Mask
from numerics.invariance import Document, assert_invariant


def errors(case, inputs, results):
    """The worse relative error of dq and dk, and the worse ratio to unfused attention's."""
    reference = solve(case, on_quantized_values(case, inputs) if case.fp8 else inputs)
    found = []
    for name in ("dq", "dk"):
        exact = reference.exact[name]
        own, unfused = ((x[name] - exact).norm() for x in (results, reference.baseline))
        found.append(torch.stack([own / exact.norm(), own / unfused]))
    return torch.stack(found).amax(0).tolist()


def assert_precise(case, inputs, results):
    error, of_unfused = errors(case, inputs, results)
    assert error < 0.01, case
    assert of_unfused <= 1 or case.fp8, case  # There, unfused attention's input would be rounded.
    if not case.fp8:
        assert_accurate(case, inputs, results)


def check(case, device):
    inputs = make_inputs(case, device)
    assert_precise(case, inputs, run(case, inputs))


def check_across(case, device, ranks, **way):
    found = run_threads(ranks, lambda: differentiate_across(case, None, device, **way))
    assert_precise(case, *found[-1])


def offset(name, queries=RAGGED, keys=None, **options):
    return Case(name, queries, keys, **{"causal": True, "offset": 8.0, "precise": True} | options)


_D128 = {"dims": (128, 128)}
PACK = packed([300, 1, 40, 0, 170], gap=3)
PLAIN = offset("plain", PACK)
# Large sinks and dlse give dq a common part of its own, which would hide the error.
SINKS = offset("sink-dlse", PACK, sink=-6, dlse=True, window=(99, 0), keep_first=4)
SCORES = offset("scores", PACK, bias=Bias("hqk", float32=True), **EVERY_SCORE, **_D128)
WIDE = offset("d256", PACK, dims=(256, 256), heads=(2, 1), sink=-6)
LATENT = offset("d576", PACK, dims=(576, 512), heads=(8, 1), sink=-6)
SPANS = offset("spans", PACK, mask=Mask("two-bands"), causal=False, sink=-6)
IN_KEYS = offset("values-in-keys", PACK, values_in_keys=True, dims=(128, 96), heads=(8, 1))
SMALL = [
    *(offset(f"128-plus-{x}", dense(2, 128), offset=x) for x in (0.0, 2.0, 8.0)),
    PLAIN,
    SINKS,
    SCORES,
    WIDE,
    SPANS,
    IN_KEYS,
    offset("large-sink", sink=3, **_D128),
    offset("softcap", PACK, softcap=200.0),
    offset("booleans", PACK, mask=Mask("random", "qk"), **_D128),
    offset("selected", PACK, select=Select(9, 4), **_D128),
    offset("mla", PACK, dims=(192, 128), heads=(2, 2)),
    offset("odd", dims=(76, 50), heads=(3, 1)),
    offset("fp16", dtype=torch.float16, **_D128),
    offset("e4m3", PACK, fp8="head", **_D128),
    offset("128k", dense(16), dense(2**17), heads=(1, 1), dims=(8, 8), offset=7.3),
]
LARGE = [
    offset("4k", dense(2, 4096), heads=(8, 2), offset=4.0, **_D128),
    offset("128k-d64", dense(64), dense(2**17), offset=7.3),
    offset("128k-d128", dense(256), dense(2**17), **_D128),
    offset("128k-d256", dense(64), dense(2**17), dims=(256, 256), heads=(1, 1), offset=7.3),
    offset("many-items", packed([700, 30, 2000] * 12), heads=(16, 2), window=(500, 0), sink=-6),
    offset("d224", PACK, dims=(224, 224)),
    LATENT,
    LATENT.but(name="absorbed", heads=(64, 1), values_in_keys=True),
    offset("128k-d576", dense(64), dense(2**17), dims=(576, 512), heads=(1, 1), offset=7.3),
    offset("fp8", PACK, fp8=True, **_D128),
]


@pytest.mark.parametrize(("case", "where"), [*on("cpu", SMALL), *on("cuda", SMALL + LARGE)])
def test_within_one_percent(case, where):
    check(case, where)


def test_other_calls_are_far_off(device):
    case = PLAIN.but(precise=False)
    inputs = make_inputs(case, device)
    error, of_unfused = errors(case, inputs, run(case, inputs))
    assert error > 0.2
    assert of_unfused > 2


def check_two_equal_keys(device):
    """They take nearly all of the weight, so their terms of dq cancel. No mean of all keys, or of
    all values, stands for them."""
    case = offset("two-keys", dense(128), offset=0.0, causal=False)
    inputs = make_inputs(case, device)
    inputs.k[3] = inputs.k[70] = 1.5 * inputs.k[0]
    inputs.q = 0.3 * inputs.q + inputs.k[0].repeat_interleave(2, 0)
    inputs.k[0] = 0
    inputs.v[[3, 70]] = 0.3 * inputs.v[[3, 70]] - 3
    _, of_unfused = errors(case, inputs, run(case, inputs))
    assert of_unfused < 0.5


def test_two_equal_keys(device):
    check_two_equal_keys(device)


WAYS = [
    (PLAIN, 3, "p2p", "zigzag"),
    (SINKS, 2, "all_gather", "striped"),
    (WIDE, 2, "p2p", "contiguous"),
    (LATENT.but(heads=(2, 1)), 2, "p2p", "zigzag"),
    (SPANS, 3, "p2p", "zigzag"),
    (SCORES, 2, "p2p", "balanced"),
    (SINKS, 2, "a2a", "zigzag"),
    (IN_KEYS, 2, "p2p", "zigzag"),
]


@pytest.mark.parametrize(
    ("ring_cases", "ranks", "strategy", "layout"),
    [pytest.param([case], *way, id=f"{case.name}-{way[1]}") for case, *way in WAYS],
)
def test_across_ranks(ring_cases, ranks, strategy, layout, device):
    check_across(*ring_cases, device, ranks, strategy=strategy, layout=layout)


@pytest.mark.parametrize("adapter", ["flash_attn", "sdpa"])
def test_the_process_wide_switch_reaches_an_adapter(adapter, monkeypatch):
    def attend(q, k, v):
        if adapter == "flash_attn":
            return flash_attn_func(q, k, v)
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    inputs = make_inputs(offset("switch", dense(1, 40), heads=(2, 2)), "cpu")
    q = inputs.q.requires_grad_()

    def dq(function, **options):
        return torch.autograd.grad(function(q, inputs.k, inputs.v, **options), q, inputs.dout)[0]

    expected = dq(attention, precise=True)
    assert not torch.equal(dq(attend), expected)
    monkeypatch.setattr(_arguments, "ALWAYS_PRECISE", True)
    assert torch.equal(dq(attend), expected)


def test_beside_invariant(device):
    length = 300 if device == "cpu" else 9000
    case = offset("invariant", dense(length), invariant=True, sink=3)
    assert_invariant(Document(case, "spans"), device, range(0, 12, 2))


def test_the_benchmark_runs(monkeypatch, tmp_path, capsys):
    tiny = Workload("tiny", (40, 9), True, 2, 1, 8, 8)
    monkeypatch.setattr(benchmark, "SUITES", dict.fromkeys(("cpu", "models"), lambda: [tiny]))
    benchmark.main(["--rounds", "1", "--tokens", "16", "--chart", str(tmp_path / "chart.svg")])
    assert "| tiny " in capsys.readouterr().out
    assert "precise=True" in (tmp_path / "chart.svg").read_text()
