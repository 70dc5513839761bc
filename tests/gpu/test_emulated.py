"""The portable back end on GPUs that CI lacks: its kernels' source, the planner and the loaders of
HIP and CUDA, over the machine in tests/emulation."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from attention import test_mask
from context_parallel import test_steps as test_ring_steps
from foveal import _core
from foveal.torch import attention
from harness import emulation
from harness.bias import Bias
from harness.case import Case, dense, packed, padded, segments
from harness.fp8 import check_scales_between_bf16_values
from harness.selection import Select
from harness.tables import masks, schedules
from harness.tables.plain import RAGGED
from harness.tables.scores import EVERY_SCORE
from harness.torch_front import check
from harness.user_mask import Mask
from numerics import test_invariant, test_precise
from numerics.invariance import Document, assert_invariant
from sparse import indexer

pytestmark = pytest.mark.skipif(
    not (shutil.which(emulation.COMPILER) and emulation.HIP_HEADER.exists()),
    reason="needs clang-19 and HIP's headers (Debian: apt install clang-19 libamdhip64-dev)",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("emulation")


@pytest.fixture(scope="module")
def on_gpu(folder):
    emulation.build(folder)
    with emulation.process(folder) as pool:
        yield lambda *arguments: pool.submit(emulation.on_gpu, *arguments).result()


SMALL = {"heads": (2, 1), "sink": 3}
BIASED = SMALL | EVERY_SCORE | {"dtype": torch.float16}
SINKS = Case("sinks", dense(3, 70), causal=True, dlse=True, **SMALL)
WINDOW = Case(
    "bias-and-window",
    padded(140, [140, 67]),
    causal=True,
    window=(5, 0),
    bias=Bias("1hqk"),
    **BIASED,
)
PACK = packed([90, 1, 0, 50], gap=3, before=2, after=5)
ON_AMD = [
    SINKS,
    WINDOW,
    Case("bias-per-key", PACK, window=(30, 9), keep_first=3, bias=Bias("h1k"), **BIASED),
    Case(
        "ids",
        segments([(2, 40), (0, 3), (1, 75)]),
        segments([(1, 150), (2, 9)]),
        dims=(21, 13),
        **SMALL,
    ),
    Case("long-keys", dense(1, 20), dense(1, 400), deterministic=True, chunk=300, **SMALL),
    Case("fp8", dense(2, 40), fp8=True, **SMALL),
    Case("e4m3", dense(2, 40), fp8="head", heads=(4, 2), sink=3),
    Case("mx", PACK, fp8="block", dims=(40, 64), **SMALL),
    Case("d256", dense(1, 40), dims=(256, 256), causal=True, **SMALL),
]
FUSED = Case("fused", dense(1, 70), dense(1, 400), dims=(96, 128), causal=True, **SMALL)


@pytest.mark.parametrize("each", ON_AMD, ids=lambda case: case.name)
def test_on_64_lanes(on_gpu, each):
    on_gpu("gfx942", check, each, "cpu")


def test_gfx90a_keeps_weights_that_are_subnormal_in_float16(on_gpu):
    each = Case("sharp", dense(1, 20), dense(1, 150), heads=(1, 1), dtype=torch.float16, sink=10)
    on_gpu("gfx90a", check, each, "cpu")


@pytest.mark.parametrize("each", [SINKS, FUSED], ids=lambda case: case.name)
def test_on_32_lanes(on_gpu, each):
    on_gpu("sm_89", check, each, "cpu")


def test_the_widest_heads_in_the_shared_memory_of_an_a100(on_gpu):
    on_gpu("sm_80", check, FUSED.but(dims=(256, 256)), "cpu")


LONG = Case("long", padded(40, [37]), padded(400, [391]), causal=True, dlse=True, **SMALL)
SHORT = Case("short", packed([133, 1, 20], gap=3), window=(40, 9), deterministic=True, **SMALL)
# Options and the choice between fused and separate passes each select other tilings.
EACH_TILING = [
    LONG,
    SHORT,
    LONG.but(name="long-with-options", bias=Bias("1hqk"), **EVERY_SCORE),
    SHORT.but(name="short-with-options", bias=Bias("h1k"), **EVERY_SCORE),
]


@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("gpu", ["sm_80", "sm_89", "gfx942"])
def test_the_tilings_of_each_gpu(on_gpu, gpu, dims):
    for each in EACH_TILING[1::2] if gpu == "gfx942" else EACH_TILING:  # AMD's never fuse.
        on_gpu(gpu, check, each.but(dims=dims), "cpu")


WIDE = SHORT.but(queries=packed([70, 1, 20], gap=3), dims=(512, 512))


def test_waves_share_the_columns_of_wide_heads(on_gpu):
    on_gpu("sm_80", check, WIDE, "cpu")
    on_gpu("gfx942", check, WIDE.but(dims=(520, 264), bias=Bias("1hqk"), **EVERY_SCORE), "cpu")


@pytest.mark.parametrize("deterministic", [False, True])
def test_wide_values_in_keys_in_a_ring(on_gpu, deterministic):
    each = WIDE.but(queries=dense(48), values_in_keys=True, deterministic=deterministic)
    on_gpu("sm_80", partial(test_ring_steps.check, strategy="p2p", layout="zigzag"), each, "cpu", 2)


@pytest.mark.parametrize(
    ("gpu", "each"),
    [
        ("sm_89", FUSED.but(dims=(128, 96))),
        ("gfx942", SHORT.but(dims=(32, 12), heads=(6, 2))),
        ("gfx942", SINKS.but(dims=(21, 21), heads=(2, 2))),
        ("gfx942", SINKS.but(dims=(64, 32), fp8=True)),
        ("gfx942", SINKS.but(dims=(64, 32), fp8="head")),
    ],
    ids=["fused", "deterministic", "padded", "fp8", "e4m3"],
)
def test_values_in_keys(on_gpu, gpu, each):
    on_gpu(gpu, check, each.but(values_in_keys=True), "cpu")


def launched(folder, act):
    before = (folder / "stderr").read_text()
    act()
    return (folder / "stderr").read_text().removeprefix(before)


_FEW_QUERIES = [
    Case("batch", dense(2, 3), padded(1500, [1500, 70]), causal=True, **SMALL),
    Case("kept", packed([2, 0, 5], gap=1), packed([3300, 9, 40]), window=(700, 0), keep_first=500),
    Case("options", dense(1, 5), dense(1, 1100), bias=Bias("1hqk"), **BIASED),
]


@pytest.mark.parametrize("each", _FEW_QUERIES, ids=lambda case: case.name)
def test_few_queries_split_their_keys(on_gpu, folder, each):
    assert "foveal_merge_splits" in launched(folder, lambda: on_gpu("gfx942", check, each, "cpu"))


@pytest.mark.parametrize(
    "each",
    [x for x in schedules.TINY_DOCUMENTS if re.search("-d64|batch-options|transposed", x.name)],
    ids=lambda case: case.name,
)
def test_tiny_documents(on_gpu, each):
    on_gpu("gfx942", check, each.but(dtype=torch.float16) if each.bias else each, "cpu")


def test_a_deterministic_call_splits_a_group_of_heads(on_gpu, folder):
    each = Case("split", RAGGED, heads=(6, 2), causal=True, deterministic=True)
    assert "foveal_round_dk_dv" in launched(folder, lambda: on_gpu("gfx942", check, each, "cpu"))


@pytest.mark.parametrize(
    "each",
    [x for x in masks.SMALL if re.search("(both|bhqk)-d64|rule-kept$|tree-pack", x.name)],
    ids=lambda case: case.name,
)
def test_masks(on_gpu, each):
    on_gpu("gfx942", check, each, "cpu")


@pytest.mark.parametrize("form", ["query", "key", "booleans"])
def test_hidden_tiles_are_skipped(on_gpu, form):
    on_gpu("gfx942", test_mask.test_tiles_inside_a_masks_bounding_box_are_skipped, form, "cpu")


@pytest.mark.parametrize("pairs", [None, "spans"])
def test_invariant_results(on_gpu, pairs):
    each = Case("invariant", dense(290), causal=True, window=(70, 0), invariant=True, **SMALL)
    on_gpu("gfx942", assert_invariant, Document(each, pairs), "cpu", [0, 1, 3, 5])


def test_invariant_results_with_coarser_tile_lists(on_gpu):
    on_gpu("gfx942", test_invariant.test_coarser_tile_lists_keep_the_order_of_a_keys_sum, "cpu")


@pytest.mark.parametrize(
    ("gpu", "each"),
    [
        ("gfx942", test_precise.offset("aside", dense(2), dense(8400), heads=(1, 1), sink=-6)),
        ("sm_89", test_precise.WIDE.but(queries=dense(70), dlse=True, softcap=200.0)),
    ],
    ids=["aside", "slices"],
)
def test_precise_gradients(on_gpu, gpu, each):
    on_gpu(gpu, test_precise.check, each, "cpu")


def test_precise_gradients_in_a_ring(on_gpu):
    in_ring_steps = partial(test_precise.check_across, strategy="p2p", layout="zigzag")
    on_gpu("gfx942", in_ring_steps, test_precise.SINKS.but(queries=dense(150)), "cpu", 2)


SELECTED = Case("selected", PACK, causal=True, dlse=True, heads=(3, 1), sink=3)
_BY_HEAD = Select(2, 64, 16, per_head=True)
_KEPT = {"window": (30, 9), "keep_first": 3, "causal": False}
_EVERYTHING = SELECTED.but(bias=Bias("1hqk"), mask=Mask("both"), raw_max_logit=True, **EVERY_SCORE)
_LATENT = Case("latent", dense(5), dense(300), heads=(32, 1), dims=(576, 512), sink=3)
_TWO_BITMAPS = Case("two-bitmaps", dense(3), dense(140_000), heads=(1, 1), dims=(8, 8))
# Each with whether its pass of dk and dv scatters.
SELECTIONS = [
    ("gfx942", SELECTED.but(name="keys", select=Select(70)), False),
    ("gfx942", SELECTED.but(name="blocks", select=_BY_HEAD, heads=(2, 2)), False),
    ("gfx942", SELECTED.but(name="kept", select=Select(9, 4, 2), **_KEPT), False),
    ("gfx942", SELECTED.but(name="few", keys=packed([700, 3, 5, 200]), select=Select(2, 2)), True),
    ("gfx942", _TWO_BITMAPS.but(select=Select(90)), True),
    ("gfx942", _EVERYTHING.but(name="everything", select=Select(30, 2)), False),
    ("sm_80", _LATENT.but(select=Select(20), values_in_keys=True), True),
    ("sm_80", _LATENT.but(name="repeatable", select=Select(3, 4), deterministic=True), False),
]


@pytest.mark.parametrize(
    ("gpu", "each", "scatters"), SELECTIONS, ids=[each.name for _, each, _ in SELECTIONS]
)
def test_selections(on_gpu, folder, gpu, each, scatters):
    log = launched(folder, lambda: on_gpu(gpu, check, each, "cpu"))
    assert ("foveal_count_namers" not in log) == scatters


@pytest.mark.parametrize(
    ("layout", "select"), [("zigzag", Select(3, 16)), ("striped", Select(1, 2))], ids=str
)
def test_selections_in_a_ring(on_gpu, layout, select):
    in_ring_steps = partial(test_ring_steps.check, strategy="p2p", layout=layout)
    on_gpu("gfx942", in_ring_steps, SELECTED.but(queries=dense(170), select=select), "cpu", 2)


def test_more_elements_of_dbias_than_warps(on_gpu):
    on_gpu("gfx942", check, Case("many", dense(3, 100), bias=Bias("bh1k"), **SMALL), "cpu")


def printed_for_bad_offsets(path):
    with open(path, "w") as file:
        os.dup2(file.fileno(), 1)
    x, offsets = torch.ones(8, 1, 64, dtype=torch.bfloat16), torch.tensor([0, 9])
    assert attention(x, x, x, cu_seqlens=offsets).isnan().all()
    ctypes.CDLL(None).fflush(None)


@pytest.mark.parametrize(("gpu", "lines"), [("gfx942", 1), ("gfx90a", 0)])
def test_only_a_gpu_with_pcie_atomics_gets_a_kernel_that_prints(on_gpu, tmp_path, gpu, lines):
    on_gpu(gpu, printed_for_bad_offsets, tmp_path / "out")
    assert (tmp_path / "out").read_text().count("the results are NaN\n") == lines


def test_an_old_nvrtc_is_refused_by_name(on_gpu, folder):
    old = os.environ | {"LD_LIBRARY_PATH": str(folder), "EMULATION_MINOR_VERSION": "3"}
    load = f"import ctypes; ctypes.CDLL('{folder}/libnvrtc.so.12')"
    command = [sys.executable, "-c", f"{load}; from foveal import _core; _core.compiler_version()"]
    run = subprocess.run(command, env=old, capture_output=True, text=True, check=False)
    assert re.search(r"found NVRTC 12\.3 in .*; Foveal needs NVRTC 12\.4 or later", run.stderr)


def test_scales_that_bf16_lacks(on_gpu):
    on_gpu("gfx942", check_scales_between_bf16_values, "cpu")


def test_a_ring_of_two_ranks(on_gpu):
    in_ring_steps = partial(test_ring_steps.check, strategy="p2p", layout="zigzag")
    on_gpu("gfx942", in_ring_steps, WINDOW.but(window=(40, 0)), "cpu", 2)


def attend(backend=None):
    x = torch.ones(8, 1, 64, dtype=torch.bfloat16)
    assert (attention(x, x, x, backend=backend) == 1).all()


def compiles_without_a_cache(expected):
    before = _core.compilations()
    x = torch.ones(8, 1, 64, dtype=torch.float16)
    with mock.patch.dict(os.environ, FOVEAL_CACHE_DIR=os.devnull):
        attention(x, x, x, softcap=3.0, raw_max_logit=True, return_stats=True)
    assert (_core.compilations() > before) == expected


def test_gpus_of_one_kind_share_a_compilation(on_gpu):
    on_gpu("sm_80", compiles_without_a_cache, True)
    on_gpu("second sm_80", compiles_without_a_cache, False)


def test_the_log_names_each_kernel_and_its_tiles(on_gpu, folder):
    on_gpu("sm_89", attend)
    assert (folder / "stderr").read_text().splitlines()[-1] == (
        "foveal: launch forward-64x64-bf16 foveal_forward on sm_89: 4 x 128 threads, "
        "34944 bytes shared, 128 resident queries by tiles of 64"
    )


def attend_from_another_gpu():
    hip, device = ctypes.CDLL("libamdhip64.so.7"), ctypes.c_int()
    hip.hipSetDevice(0)
    attend("portable")
    hip.hipGetDevice(ctypes.byref(device))
    assert device.value == 0


def test_amd_gets_one_warning_and_keeps_its_current_gpu(on_gpu, folder):
    for _ in range(2):
        on_gpu("gfx942", attend_from_another_gpu)
    assert (folder / "stderr").read_text().count("have never run on hardware") == 1


@pytest.mark.parametrize(
    ("gpu", "backend", "message"),
    [
        ("gfx1100", None, r"rocm:0 \(Emulated gfx GPU, gfx1100\); expected .* gfx942 or gfx950"),
        ("sm_75", "portable", r"cuda:2 \(Emulated GPU, sm_75\); expected NVIDIA's sm_80 or later"),
        (
            "sm_80",
            "hopper",
            r'sm_80\); expected a Hopper GPU \(sm_90\), since backend is "hopper"',
        ),
        ("gfx90a", "hopper", 'backend is "hopper" with q on rocm:2'),
    ],
)
def test_a_gpu_without_the_back_end_is_named(on_gpu, gpu, backend, message):
    with pytest.raises(ValueError, match=message):
        on_gpu(gpu, attend, backend)


@pytest.mark.parametrize("gpu", ["sm_89", "gfx942"])
def test_the_indexer_and_its_target(on_gpu, gpu):
    for each in indexer.CASES[1:3] + indexer.CASES[5 : 7 if gpu == "gfx942" else 8]:
        on_gpu(gpu, indexer.check_top_keys, each, "cpu")
    for each, options in indexer.TARGETS[1:]:
        on_gpu(gpu, partial(indexer.check_selected_weights, **options), each, "cpu")
    on_gpu(gpu, indexer.check_ties, "cpu")
    on_gpu(gpu, indexer.check_nan, "cpu")
