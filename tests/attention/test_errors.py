"""Bad arguments and bad document boundaries."""

import contextlib
import ctypes
import gc
import math
import re
import weakref

import numpy as np
import pytest
import torch

from foveal import _core
from foveal._arguments import Options
from foveal.torch import attention
from foveal.torch._operator.inputs import Inputs
from harness.bias import Bias
from harness.case import Case, dense, make_inputs, packed
from harness.torch_front import check, differentiate, poisoned


def zeros(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def ints(*values):
    return torch.tensor(values)


PACK = {"q": zeros(6, 4, 8), "k": zeros(6, 2, 8), "v": zeros(6, 2, 8)}
BATCH = {"q": zeros(2, 6, 4, 8), "k": zeros(2, 6, 2, 8), "v": zeros(2, 6, 2, 8)}
OFFSETS = ints(0, 2, 6)
IDS = ints(1, 1, 2, 2, 2, 2)

BAD_VALUES = [
    ({"q": zeros(6, 8)}, "q has shape [6, 8]; expected [batch, tokens, heads, head size]"),
    ({"q": zeros(1, 1, 6, 4, 8)}, "q has 5 axes; expected at most 4"),
    ({"k": BATCH["k"]}, "k has shape [2, 6, 2, 8]; expected 3 axes"),
    (BATCH | {"v": zeros(3, 6, 2, 8)}, "v has batch size 3; expected q's, 2"),
    ({"k": zeros(6, 2, 7)}, "k has head size 7; expected q's, 8"),
    ({"k": zeros(6, 3, 8)}, "k has 3 heads (shape [6, 3, 8]); expected a divisor of q's 4"),
    ({"k": zeros(6, 0, 8)}, "k has 0 heads"),
    ({"v": zeros(5, 2, 8)}, "v has shape [5, 2, 8]; expected k's shape, [6, 2, 8]"),
    ({"v": zeros(6, 1, 8)}, "v has shape [6, 1, 8]; expected k's shape"),
    ({"q": zeros(6, 4, 577)}, "q has head size 577 (shape [6, 4, 577]); expected 1 to 576"),
    ({"v": zeros(6, 2, 513)}, "v has head size 513 (shape [6, 2, 513]); expected 1 to 512"),
    ({"v": zeros(6, 2, 0)}, "v has head size 0"),
    ({"q": zeros(2**31, 4, 8)}, "q has shape [2147483648, 4, 8]; expected at most 2147418112"),
    ({"q": zeros(2**16, 2**15, 4, 8)}, "expected at most 2147418112 tokens"),
    ({"q": zeros(6, 4, 8, dtype=torch.int32)}, "q has dtype int32; expected bfloat16"),
    ({"q": zeros(6, 4, 8, dtype=torch.complex64)}, "q has dtype torch.complex64; expected"),
    (
        {"v": zeros(6, 2, 8, dtype=torch.float16)},
        "v has dtype float16; expected q's dtype, float32",
    ),
    ({"k": PACK["k"].to("meta")}, "k is on meta; expected q's"),
    ({"k": zeros(6, 2, 8, dtype=torch.float8_e5m2)}, "k has dtype torch.float8_e5m2; expected"),
    (BATCH | {"cu_seqlens": OFFSETS}, "cu_seqlens is given with batched queries"),
    ({"cu_seqlens": OFFSETS.float()}, "cu_seqlens has dtype float32; expected int32 or int64"),
    ({"cu_seqlens": OFFSETS.short()}, "cu_seqlens has dtype torch.int16; expected int32 or int64"),
    ({"cu_seqlens": OFFSETS[:0]}, "cu_seqlens has shape [0] for the queries; expected [N + 1]"),
    ({"cu_seqlens": OFFSETS[None]}, "cu_seqlens has shape [1, 3]"),
    ({"cu_seqlens": (OFFSETS, None)}, "cu_seqlens is given for the queries only"),
    ({"cu_seqlens": (OFFSETS, ints(0, 6))}, "3 offsets for the queries and 2 for the keys"),
    ({"seqlens": ints(2, 4)}, "seqlens is given alone with packed input; expected cu_seqlens"),
    ({"cu_seqlens": OFFSETS, "seqlens": ints(1)}, "seqlens has shape [1] for the queries"),
    (BATCH | {"seqlens": (None, ints(1, 2, 3))}, "shape [3] for the keys; expected [2]"),
    ({"segment_ids": IDS, "cu_seqlens": OFFSETS}, "segment_ids is given beside cu_seqlens"),
    ({"segment_ids": IDS, "seqlens": (None, ints(6))}, "segment_ids is given beside seqlens"),
    ({"segment_ids": (None, IDS)}, "segment_ids is given for the keys only"),
    ({"segment_ids": IDS.float()}, "segment_ids has dtype float32; expected int32 or int64"),
    (BATCH | {"segment_ids": IDS}, "segment_ids has shape [6] for the queries; expected [2, 6]"),
    ({"q": zeros(5, 4, 8), "segment_ids": IDS[:5]}, "shape [5] for the keys; expected [6]"),
    ({"window": (-2, 0)}, "window is (-2, 0); expected each side to be 0 or more, or -1"),
    ({"window": (None, -5)}, "window is (-1, -5)"),
    ({"chunk": 0}, "chunk is 0; expected 1 or more"),
    ({"keep_first": -1}, "keep_first is -1; expected 0 or more"),
    ({"align": "left"}, 'align is "left"; expected "end" or "start"'),
    *[({name: -(10**400)}, f"{name} is -inf") for name in ("scale", "softcap", "dropout")],
    *[
        ({"scale": scale}, f"scale is {scale:g}; expected a number positive and finite")
        for scale in (0, -1.0, math.inf, math.nan, 1e39, 3e38, 1e-50)
    ],
    *[
        ({"softcap": cap}, f"softcap is {cap:g}; expected 1e-06 to 1e+06, or none")
        for cap in (0, -1.0, 1e-7, 2e6, math.inf, math.nan)
    ],
    (
        {"bias": zeros(2, 6, 6)},
        "bias has shape [2, 6, 6]; expected one that broadcasts to [4, 6, 6]",
    ),
    ({"bias": zeros(1, 4, 6, 6)}, "broadcasts to [4, 6, 6]: [heads, queries, keys]"),
    (BATCH | {"bias": zeros(2, 6)}, "broadcasts to [2, 4, 6, 6]: [batch, heads, queries, keys]"),
    ({"bias": zeros(0)}, "bias has shape [0]; expected one that broadcasts"),
    ({"bias": zeros(1, 1, 1, 1, 1)}, "bias has 5 axes; expected at most 4"),
    ({"bias": zeros(6, dtype=torch.float16)}, "bias has dtype float16; expected float32 or q's"),
    ({"bias": IDS > 0}, "bias has dtype bool; expected float32 or q's dtype, float32. Pass boo"),
    ({"alibi": zeros(2, 4)}, "alibi has shape [2, 4]; expected [4]"),
    ({"alibi": ints(0, 0, 0, 0)}, "alibi has dtype torch.int64; expected a floating-point dtype"),
    *[
        ({"dropout": rate}, f"dropout is {rate:g}; expected at least 0 and less than 1")
        for rate in (-0.1, 1, math.nan)
    ],
    ({"batch_offset": -1}, "batch_offset is -1; expected 0 or more"),
    ({"head_offset": -2}, "head_offset is -2; expected 0 or more"),
    ({"sink": zeros(2)}, "sink has shape [2]; expected [4]"),
    ({"sink": zeros()}, "sink has shape []; expected [4]"),
    ({"sink": ints(0, 0, 0, 0)}, "sink has dtype torch.int64; expected a floating-point dtype"),
    ({"backend": "hopper"}, 'backend is "hopper" with q on cpu'),
    ({"backend": "flash"}, 'backend is "flash"; expected None, "cpu", "hopper" or "portable"'),
    ({"backend": "portable"}, 'backend is "portable" with q on cpu; expected None, or GPU tensors'),
]

BAD_TYPES = [
    ({"k": None}, "k is None (NoneType); expected a tensor"),
    ({"cu_seqlens": [0, 6]}, "cu_seqlens is [0, 6] (list); expected a tensor"),
    ({"segment_ids": (IDS,)}, "expected a tensor, or a (queries, keys) tuple"),
    ({"causal": "no"}, "causal is 'no' (str); expected True or False"),
    ({"deterministic": 1}, "deterministic is 1 (int); expected True or False"),
    ({"chunk": np.True_}, "expected an integer"),
    ({"causal": np.int64(1)}, "(int64); expected True or False"),
    ({"raw_max_logit": None}, "raw_max_logit is None"),
    ({"return_stats": None}, "return_stats is None"),
    ({"window": 128}, "window is 128 (int); expected (left, right)"),
    ({"window": (1.5, 0)}, "window[0] is 1.5 (float); expected an integer"),
    ({"chunk": True}, "chunk is True (bool); expected an integer"),
    ({"keep_first": None}, "keep_first is None (NoneType); expected an integer"),
    ({"align": None}, 'align is None (NoneType); expected "end" or "start"'),
    ({"scale": torch.tensor(0.5)}, "scale is a tensor; expected a number"),
    ({"softcap": "30"}, "softcap is '30' (str); expected a number"),
    ({"bias": 0.0}, "bias is 0.0 (float); expected a tensor or None"),
    ({"alibi": True}, "alibi is True (bool); expected a tensor with one value per query head"),
    ({"dropout": None}, "dropout is None (NoneType); expected a number"),
    ({"seed": 1.0}, "seed is 1.0 (float); expected an integer or None"),
    ({"seed": torch.tensor(1)}, "seed is a tensor; expected an integer or None"),
    ({"head_offset": None}, "head_offset is None (NoneType); expected an integer"),
    ({"sink": 0.0}, "sink is 0.0 (float); expected a tensor"),
    ({"backend": 0}, "backend is 0 (int)"),
]


@pytest.mark.parametrize(
    ("error", "arguments", "message"),
    [pytest.param(ValueError, *row, id=row[1]) for row in BAD_VALUES]
    + [pytest.param(TypeError, *row, id=row[1]) for row in BAD_TYPES],
)
def test_a_bad_argument_is_named(error, arguments, message):
    with pytest.raises(error, match=re.escape(message)):
        attention(**(PACK | arguments))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": PACK["k"].half()}, "k is on cpu; expected q's device, cuda:0"),
        ({"cu_seqlens": OFFSETS}, "cu_seqlens is on cpu; expected q's device, cuda:0"),
        ({"sink": zeros(4)}, "sink is on cpu; expected q's device, cuda:0"),
        ({"backend": "cpu"}, 'backend is "cpu" with q on cuda:0'),
    ],
    ids=["k", "cu_seqlens", "sink", "backend"],
)
def test_devices_may_not_be_mixed(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        attention(**({name: x.half().cuda() for name, x in PACK.items()} | arguments))


def core_call(device, **changes):
    """A backward call of the C++ API without workspace, so that it can never reach a kernel."""
    half, single = _core.DType.float16, _core.DType.float32
    tensors = dict.fromkeys(("q", "k", "v", "out", "dout", "dq", "dk", "dv"), (half, (6, 2, 8)))
    tensors |= dict.fromkeys(("lse", "dlse"), (single, (6, 2)))
    tensors |= dict.fromkeys(("sink", "dsink"), (single, (2,)))
    tensors |= dict.fromkeys(("bias", "dbias"), (half, (6, 6)))
    tensors |= {"alibi": (single, (2,)), "device_seed": (_core.DType.int64, ())}
    described = {}
    for name, (dtype, shape) in tensors.items():
        fields = {"address": 256, "dtype": dtype, "device": device, "shape": shape}
        fields["strides"] = torch.empty(shape).stride()
        change = changes.get(name, {})
        described[name] = None if change is None else tuple((fields | change).values())
    inputs = Inputs(**{name: described.pop(name, None) for name in Inputs._fields})
    problem = _core.Problem(inputs, Options())
    problem.backward(**described, resources=(0, 0, 0, 0))


CPU, GPU = -1, 0
BAD_CORE_CALLS = [
    (CPU, {}, "workspace_bytes is 0; expected at least"),
    (CPU, {"k": {"strides": (-16, 8, 1)}}, "k has strides [-16, 8, 1]; expected no negative"),
    (CPU, {"v": {"address": 0}}, "v has a null address"),
    (CPU, {"lse": {"address": 258}}, "lse has address 0x102; expected a multiple of its element"),
    (CPU, {"dk": {"strides": (8, 0, 1)}}, "dk has strides [8, 0, 1]; expected no zero stride"),
    (CPU, {"dq": {"shape": (5, 2, 8)}}, "dq has shape [5, 2, 8]; expected [6, 2, 8]"),
    (CPU, {"dlse": {"dtype": _core.DType.float16}}, "dlse has dtype float16; expected float32"),
    (CPU, {"dout": {"device": GPU}}, "dout is on cuda:0; expected q's device, cpu"),
    (CPU, {"sink": {"strides": (2,)}}, "sink has strides [2]; expected a contiguous tensor"),
    (CPU, {"alibi": {"strides": (2,)}}, "alibi has strides [2]; expected a contiguous tensor"),
    (CPU, {"device_seed": {"address": 0}}, "device_seed has a null address"),
    (CPU, {"device_seed": {"dtype": _core.DType.int32}}, "device_seed has dtype int32; expected"),
    (GPU, {"device_seed": {"device": CPU}}, "device_seed is on cpu; expected q's device, cuda:0"),
    (GPU, {"alibi": {"device": CPU}}, "alibi is on cpu; expected q's device, cuda:0"),
    (CPU, {"bias": None}, "dbias is given alone; expected a bias"),
    (CPU, {"bias": {"strides": (6, -1)}}, "bias has strides [6, -1]; expected no negative"),
    (CPU, {"dbias": {"strides": (0, 1)}}, "dbias has strides [0, 1]; expected no zero stride"),
    (CPU, {"dbias": {"shape": (1, 6)}}, "dbias has shape [1, 6]; expected [6, 6]"),
    (CPU, {"dbias": {"dtype": _core.DType.float32}}, "dbias has dtype float32; expected float16"),
    (GPU, {"bias": {"device": CPU}}, "bias is on cpu; expected q's device, cuda:0"),
    (CPU, {"sink": None}, "dsink is given alone; expected a sink"),
    (GPU, {"k": {"device": 1}}, "k is on cuda:1; expected q's device, cuda:0"),
    (
        GPU,
        {"q": {"dtype": _core.DType.float32}},
        "q has dtype float32; on a GPU, expected bfloat16",
    ),
    (GPU, {"q": {"address": 264}}, "q has shape [6, 2, 8], strides [16, 8, 1] and address 0x108"),
    *[
        (GPU, {name: {"strides": (20, 8, 1)}}, f"{name} has shape [6, 2, 8], strides [20, 8, 1]")
        for name in ("k", "v", "out", "dout", "dq", "dk", "dv")
    ],
]


@pytest.mark.parametrize(
    ("on", "changes", "message"), [pytest.param(*row, id=row[2]) for row in BAD_CORE_CALLS]
)
def test_the_cpp_api_checks_memory_that_the_front_end_gets_right(on, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        core_call(on, **changes)


OFFSET_RANGE = "cu_seqlens holds an offset that is negative or past the last row"
OFFSET_ORDER = "cu_seqlens is not ascending"
LENGTH_RANGE = "seqlens holds a length that is negative or longer than its slot"
REPEATED_ID = "segment_ids repeats an id in two separate runs of one row"
GOOD_OFFSETS, GOOD_IDS = ints(0, 100, 200, 300), torch.ones(300, dtype=torch.int64)


def runs(*ids):
    return ints(*ids).repeat_interleave(300 // len(ids))


BAD_BOUNDARIES = {
    "past-the-end": ((300,), {"cu_seqlens": ints(0, 100, 301)}, OFFSET_RANGE),
    "past-32-bits": ((300,), {"cu_seqlens": ints(0, 2**32 + 100)}, OFFSET_RANGE),
    "negative-offset": ((300,), {"cu_seqlens": ints(-1, 100, 300)}, OFFSET_RANGE),
    "descending": ((300,), {"cu_seqlens": ints(0, 200, 100, 300)}, OFFSET_ORDER),
    "overlapping-often": ((300,), {"cu_seqlens": ints(*[0, 300] * 2000)}, OFFSET_ORDER),
    "descending-keys": ((300,), {"cu_seqlens": (GOOD_OFFSETS, ints(0, 9, 8, 300))}, OFFSET_ORDER),
    "too-long": ((300,), {"cu_seqlens": GOOD_OFFSETS, "seqlens": ints(1, 101, 1)}, LENGTH_RANGE),
    "negative-length": ((2, 300), {"seqlens": ints(300, -1)}, LENGTH_RANGE),
    "too-many-keys": ((2, 300), {"seqlens": (None, ints(2**40, 5))}, LENGTH_RANGE),
    "long-rows": ((2, 2100), {"seqlens": ints(2100, 2101)}, LENGTH_RANGE),
    "repeated-id": ((300,), {"segment_ids": runs(1, 2, 1)}, REPEATED_ID),
    "alternating-ids": ((300,), {"segment_ids": runs(*[1, 2] * 150)}, REPEATED_ID),
    "id-split-by-padding": ((300,), {"segment_ids": runs(5, 0, 5)}, REPEATED_ID),
    "repeated-query-id": ((300,), {"segment_ids": (runs(3, 1, 3), GOOD_IDS)}, REPEATED_ID),
    "repeated-key-id": ((300,), {"segment_ids": (GOOD_IDS, runs(3, 1, 3))}, REPEATED_ID),
    "mask-with-a-hole": ((300,), {"segment_ids": runs(1, 0, 1) > 0}, REPEATED_ID),
    "second-row": ((2, 300), {"segment_ids": torch.stack([GOOD_IDS, runs(1, 2, 1)])}, REPEATED_ID),
}
SANITIZED = {"past-the-end", "overlapping-often", "too-many-keys", "alternating-ids"}
BIASES = {"past-the-end": Bias("qk"), "too-many-keys": Bias("b11k"), "too-long": Bias("hq1")}
bad_boundaries = pytest.mark.parametrize(
    ("shape", "documents", "cause"),
    [pytest.param(*row, id=name) for name, row in BAD_BOUNDARIES.items()],
)


@bad_boundaries
def test_bad_boundaries_raise_on_a_cpu(shape, documents, cause):
    q = zeros(*shape, 1, 8)
    with pytest.raises(ValueError, match=re.escape(cause)):
        attention(q, q, q, **documents)


def on_gpu(array):
    if isinstance(array, tuple):
        return tuple(map(on_gpu, array))
    return None if array is None else array.cuda()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.sanitize] if name in SANITIZED else [])
        for name in BAD_BOUNDARIES
    ],
)
def test_bad_boundaries_give_nan_and_one_line_on_a_gpu(name, capfd):
    def printed():
        torch.cuda.synchronize()
        ctypes.CDLL(None).fflush(None)  # The driver prints through C's buffered stdout.
        return capfd.readouterr().out.splitlines()

    def forward(*args, **kwargs):
        results = attention(*args, **kwargs)
        lines = printed()
        assert [cause in line for line in lines] == [True], lines[:3]
        return results

    shape, documents, cause = BAD_BOUNDARIES[name]
    case = Case(name, dense(*shape), causal=True, sink=1, bias=BIASES.get(name))
    inputs = make_inputs(case, "cuda")
    inputs.documents = {argument: on_gpu(array) for argument, array in documents.items()}
    printed()
    with poisoned(0.0):
        results = differentiate(case, inputs, forward)
    assert len(printed()) <= 1
    assert [result for result, x in results.items() if not x.isnan().all()] == []

    check(Case("after-a-fault", packed([100, 30]), causal=True, sink=1), "cuda")
    assert printed() == []


def test_a_sparse_tensor_is_named():
    with pytest.raises(ValueError, match=r"k has layout torch\.sparse_coo; expected a dense"):
        attention(PACK["q"], PACK["k"].contiguous().to_sparse(), PACK["v"])


def test_a_wrong_rank_is_named_while_tracing_with_dynamic_shapes():
    q = torch.ones(6, 8)
    with pytest.raises(RuntimeError, match=r"q has shape \[6, 8\]; expected"):
        torch.compile(attention, dynamic=True, backend="eager")(q, q, q)


def test_a_refused_call_keeps_no_tensor_alive():
    q = torch.ones(6, 2, 8)
    alive = weakref.ref(q)
    gc.disable()
    try:
        with contextlib.suppress(ValueError):
            attention(q, q.to(torch.int8), q)
        del q
        assert alive() is None
    finally:
        gc.enable()
