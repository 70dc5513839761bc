"""`invariant`: results whose bits do not depend on what else the call holds."""

import os
import subprocess
import sys

import pytest
import torch

from foveal.torch import ContextParallel, Spans, attention
from harness.case import Case, dense, make_inputs, packed, padded
from harness.ranks import differentiate_across
from harness.tables.plain import RAGGED
from harness.threads import run_threads
from harness.torch_front import check, differentiate
from numerics.invariance import Document, assert_invariant, changed_bits


def document(name, length, pairs=None, **options):
    options = {"heads": (8, 2), "causal": True, "invariant": True} | options
    return Document(Case(name, dense(length), **options), pairs)


_D128 = {"dims": (128, 128)}
DOCUMENTS = [
    document("window-sink", 420, window=(127, 0), sink=8),
    document("scores", 300, window=(170, 0), softcap=20.0, alibi=0.1),
    document("tiny", 23, sink=3),
    document("kept", 610, window=(150, 0), keep_first=20, heads=(6, 2), **_D128),
    document("chunks", 450, chunk=170, heads=(3, 3)),
    document("both-ways", 300, causal=False, window=(140, 33), sink=5, **_D128),
    document("bias", 333, "bias", window=(200, 0)),
    document("spans", 520, "spans", sink=6),
    document("booleans", 350, "booleans", window=(220, 0), **_D128),
    document("latent", 400, window=(250, 0), values_in_keys=True, heads=(16, 2), **_D128),
]
# Long enough that other calls would split keys, or fuse the backward.
ON_GPU = [
    *DOCUMENTS,
    document("long", 4500, sink=9, **_D128),
    document("wide-window", 3000, window=(2100, 0), heads=(16, 2), dtype=torch.float16),
    document("sliding", 420, window=(127, 0), sink=8, heads=(16, 2)),
    document(
        "sliding-both-ways", 300, causal=False, window=(64, 50), heads=(7, 1), dims=(192, 128)
    ),
    document("widest-strips", 420, window=(128, 0), heads=(8, 1)),
    document("mla", 700, window=(300, 0), dims=(192, 128), heads=(2, 2)),
    document("d256", 700, window=(300, 0), dims=(256, 256)),
    document("d576", 700, window=(300, 0), dims=(576, 512), heads=(16, 1)),
    document("absorbed", 300, window=(170, 0), dims=(576, 512), values_in_keys=True, heads=(64, 1)),
]


def ids(documents):
    return [x.case.name for x in documents]


@pytest.mark.parametrize("each", DOCUMENTS, ids=ids(DOCUMENTS))
def test_rearrangements_on_a_cpu(each):
    """250 in all. Unrounded results hide no difference."""
    small = Document(each.case.but(dims=(8, 8), dtype=torch.float32), each.pairs)
    first = 25 * DOCUMENTS.index(each)
    assert_invariant(small, "cpu", range(first, first + 25))


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "pairs"), [(x.case, x.pairs) for x in ON_GPU], ids=ids(ON_GPU))
def test_rearrangements_on_a_gpu(case, pairs):
    seeds = 200 if case.name == "window-sink" else 30
    assert_invariant(Document(case, pairs), "cuda", range(seeds))


@pytest.mark.gpu
@pytest.mark.parametrize("first", [0, 100])
def test_rearrangements_on_the_portable_kernels(first):
    each = Document(DOCUMENTS[0].case, backend="portable")
    assert_invariant(each, "cuda", range(first, first + 100))


def test_coarser_tile_lists_keep_the_order_of_a_keys_sum(device):
    """One key sees two stretches of queries. With more rows in k, its list has less room."""
    rows, generator = 4500, torch.Generator().manual_seed(0)
    dout = torch.randn(rows, 1, 64, generator=generator)
    dout[rows - 300], dout[rows - 40] = 2.0**30, -(2.0**30)  # What is added between them is lost.
    spans = torch.tensor([0, 1]).repeat(rows, 1, 1)
    spans[10 : rows - 333] = 0
    found = []
    for keys in (1, rows):
        q, k, v = (torch.zeros(n, 1, 64, dtype=torch.bfloat16) for n in (rows, keys, keys))
        q, k, v = q.to(device), k.to(device), v.to(device).requires_grad_()
        offsets = tuple(torch.tensor([0, n], device=device) for n in (rows, 1))
        out = attention(q, k, v, cu_seqlens=offsets, mask=Spans(spans.to(device)), invariant=True)
        found.append(torch.autograd.grad(out, v, dout.to(out))[0][0])
    assert found[0].any()
    assert torch.equal(*found)


def test_other_calls_do_differ(device):
    assert changed_bits(Document(DOCUMENTS[0].case.but(invariant=False)), device, range(1, 12, 2))


_CROSS = {"keys": packed([700, 1, 90, 5, 400], gap=2), "sink": 4, "invariant": True}
ACCURATE = [
    Case("ragged", RAGGED, causal=True, window=(70, 0), keep_first=3, invariant=True),
    Case("prefill", packed([130, 60, 1, 0, 250]), causal=True, window=(127, 0), **_CROSS),
    Case("start", packed([130, 60, 1, 0, 250]), chunk=50, align="start", **_CROSS),
    Case("rows", padded(2, [2] * 40), padded(300, range(100, 300, 5)), invariant=True, **_D128),
]


@pytest.mark.parametrize("case", ACCURATE, ids=lambda case: case.name)
def test_against_the_reference(case, device):
    check(case, device)


def test_ulysses_gives_the_bits_of_one_device(device):
    case = ACCURATE[0].but(queries=packed([300, 7, 150]), heads=(8, 4), sink=3)
    expected = differentiate(case, make_inputs(case, device))
    _, found = run_threads(2, lambda: differentiate_across(case, None, device, strategy="a2a"))[0]
    for name in ("out", "lse", "dq", "dk", "dv"):
        assert torch.equal(found[name], expected[name]), name


@pytest.mark.parametrize(
    ("strategy", "kv_heads", "message"),
    [
        ("p2p", 2, 'invariant is given with the strategy "p2p"'),
        ("all_gather", 2, 'invariant is given with the strategy "all_gather"'),
        ("a2a", 1, "k has 1 heads; with invariant, a2a expects a multiple of its 2 ranks"),
    ],
)
def test_sums_across_ranks_are_refused(strategy, kv_heads, message):
    def one_rank():
        q, k = torch.ones(4, 2, 8), torch.ones(4, kv_heads, 8)
        with pytest.raises(ValueError, match=message):
            attention(q, k, k, invariant=True, cp=ContextParallel([8], strategy=strategy))

    run_threads(2, one_rank)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dropout": 0.5}, "dropout is 0.5 with invariant"), ({"fp8": True}, "fp8 .* with invariant")],
)
def test_what_spans_documents_is_refused(options, message):
    x = torch.ones(4, 2, 8)
    with pytest.raises(ValueError, match=message):
        attention(x, x, x, invariant=True, **options)


def test_the_environment_reaches_the_calls_of_an_adapter():
    program = """if True:
        import torch
        from foveal.compat.flash_attn import flash_attn_func
        flash_attn_func(*torch.ones(3, 1, 4, 2, 8), dropout_p=0.5)
    """
    environment = os.environ | {"FOVEAL_INVARIANT": "1"}
    command = [sys.executable, "-c", program]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "dropout is 0.5 with invariant" in run.stderr
