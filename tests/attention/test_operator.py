"""Attention as a PyTorch operator: autograd, tracing, streams, threads and CUDA graphs."""

import concurrent.futures
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from foveal import _core
from foveal._arguments import Options
from foveal.torch import Selection, attention
from foveal.torch._operator import dispatch, launch
from foveal.torch._operator.inputs import Inputs
from harness import kernels
from harness.accuracy import assert_accurate
from harness.bias import Bias
from harness.case import Case, Side, dense, make_inputs, packed, segments
from harness.tables.plain import RAGGED
from harness.tables.scores import EVERY_SCORE
from harness.torch_front import check, differentiate, run

CASE = Case("operator", RAGGED, causal=True, window=(70, 0), sink=2, dlse=True)
BIASED = CASE.but(name="bias", bias=Bias("hqk"))
LEAF_SHAPES = (5, 2, 3), (5, 1, 3), (5, 1, 2), (2,), (5, 5)


with_and_without_bias = pytest.mark.parametrize(
    "case", [CASE, pytest.param(BIASED, marks=pytest.mark.bias)], ids=["plain", "bias"]
)


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    options = {"generator": generator, "dtype": torch.float64, "requires_grad": True}
    return [torch.randn(shape, **options) for shape in shapes]


class Calls(TorchDispatchMode):
    """Records the arguments of each call of the public operator."""

    def __init__(self):
        super().__init__()
        self.arguments = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.foveal.attention.default:
            self.arguments.append(args)
        return operator(*args, **(kwargs or {}))


def test_python_and_cpp_declare_the_same_names():
    assert sorted(Inputs._fields) == sorted(_core.INPUT_NAMES)
    assert sorted(Options._fields) == sorted(_core.OPTION_NAMES)


@pytest.mark.parametrize("name", sorted({*Options._fields} - {"window_left", "window_right"}))
def test_each_keyword_reaches_its_own_option(name, monkeypatch):
    others = {"align": "start", "backend": "cpu", "chunk": 3, "value_dim": 3}
    default = Options._field_defaults[name]
    value = others.get(name, {bool: True, int: 3}.get(type(default), 0.5))
    asked, q = [], torch.ones(5, 2, 3)
    monkeypatch.setattr(dispatch, "attention", lambda *given: asked.append(given[-1]) or (q,) * 3)
    given = {name: value}
    attention(q, q, q, **{"select": Selection(q, **given)} if name.endswith("_block") else given)
    assert asked == [Options(**{name: value})]


def test_the_operator_takes_the_arguments_of_an_exported_program():
    """Such a program lists, by position, the options that existed when it was exported."""
    (q,) = leaves((5, 2, 3))
    released = True, 1, -1, None, 0, "end", False, 0.5, None, 0.0, 0, 0, 0, None, False
    out, _, _ = torch.ops.foveal.attention.default(False, q, q, q, *[None] * 13, *released)
    assert torch.equal(out, attention(q, q, q, causal=True, window=(1, None), scale=0.5))


def test_gradients_match_finite_differences():
    def function(q, k, v, sink, bias):
        options = {"cu_seqlens": torch.tensor([0, 2, 5]), "causal": True, "return_stats": True}
        out, stats = attention(q, k, v, sink=sink, bias=bias, **options)
        return out, stats.lse

    assert torch.autograd.gradcheck(function, leaves(*LEAF_SHAPES))


def test_a_gradient_through_lse_alone(device):
    inputs = make_inputs(CASE, device)
    inputs.dout.zero_()

    def without_gradient_of_out(*args, **kwargs):
        out, stats = attention(*args, **kwargs)
        return out.detach().requires_grad_(), stats

    assert_accurate(CASE, inputs, differentiate(CASE, inputs, without_gradient_of_out))


@pytest.mark.parametrize("index", range(5), ids=["q", "k", "v", "sink", "bias"])
def test_one_input_alone_may_need_a_gradient(index):
    def gradient(inputs):
        out = attention(*inputs[:3], sink=inputs[3], bias=inputs[4])
        return torch.autograd.grad(out.sum(), inputs[index])

    inputs = leaves(*LEAF_SHAPES)
    alone = [x.detach().requires_grad_(n == index) for n, x in enumerate(inputs)]
    torch.testing.assert_close(gradient(alone), gradient(inputs))


def test_double_backward_raises():
    (q,) = leaves((5, 2, 3))
    (dq,) = torch.autograd.grad(attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no double backward"):
        (dq.square().sum() + q.sum()).backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_raises_and_drops_no_tangent(mode):
    q = torch.ones(5, 2, 3)
    with mode(), torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(q, q)
        with pytest.raises(NotImplementedError, match="jvp"):
            attention(dual, q, q)


def test_changing_the_documents_before_the_backward_raises():
    (q,) = leaves((5, 2, 3))
    offsets = torch.tensor([0, 2, 5])
    out = attention(q, q, q, cu_seqlens=offsets)
    offsets[1] = 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(mode):
    (q,) = leaves((5, 2, 3))
    with mode():
        out = attention(q, q, q)
    assert not out.requires_grad
    assert torch.equal(out, attention(q, q, q))


def test_meta_tensors_give_shapes():
    q, k, v = (torch.empty(2, 9, *tail, device="meta") for tail in ((4, 8), (2, 8), (2, 5)))
    out, stats = attention(q, k, v, return_stats=True)
    assert [x.shape for x in (out, *stats)] == [(2, 9, 4, 5), (2, 9, 4), (4,)]
    with pytest.raises(ValueError, match="k has head size 5"):
        attention(q, v, v)


@with_and_without_bias
def test_the_operator_gives_what_a_plain_call_does(device, case):
    inputs = make_inputs(case, device)
    with Calls() as calls:
        results = run(case, inputs)
    assert len(calls.arguments) == 1
    assert_accurate(case, inputs, results)
    assert torch.equal(results["out"], run(case, inputs)["out"])


@pytest.mark.parametrize("autocast", [False, True])
def test_a_plain_call_skips_the_dispatcher(monkeypatch, autocast):
    (q,) = leaves((5, 2, 3))
    monkeypatch.delattr(dispatch, "_attention")
    with torch.autocast("cpu", enabled=autocast):
        assert attention(q, q, q).requires_grad


def test_subclasses_and_function_modes_see_the_operator():
    seen = []

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    q = torch.ones(5, 2, 3)
    attention(q, q, q.as_subclass(Subclass))
    with Mode():
        attention(q, q, q)
    assert seen.count(torch.ops.foveal.attention.default) == 2


def test_a_lazily_negated_view_is_resolved():
    (q,) = leaves((5, 2, 3))
    negated = torch.complex(q, q).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(attention(q, q, negated), attention(q, q, -q))


@pytest.mark.parametrize(("keep", "forwards"), [(False, 2), (True, 1)])
def test_selective_checkpointing_can_keep_the_results(keep, forwards, monkeypatch):
    allocations = []
    empty_results = launch._empty_results
    monkeypatch.setattr(
        launch, "_empty_results", lambda *args: allocations.append(1) or empty_results(*args)
    )
    kept = [torch.ops.foveal.attention.default] if keep else []
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
    function = functools.partial(
        checkpoint.checkpoint, attention, use_reentrant=False, context_fn=contexts
    )
    inputs = make_inputs(BIASED, "cpu")
    assert_accurate(BIASED, inputs, differentiate(BIASED, inputs, function))
    assert len(allocations) == forwards


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_changes_nothing(device, reentrant):
    inputs = make_inputs(CASE.but(dtype=torch.float32), device)

    def layer(q, k, v, sink):
        return attention(q, k, v, sink=sink, deterministic=True, **inputs.documents)

    def results(function):
        tensors = [x.clone().requires_grad_() for x in (inputs.q, inputs.k, inputs.v, inputs.sink)]
        with torch.autocast(device, torch.bfloat16):
            out = function(*tensors)
        out.backward(inputs.dout.bfloat16())
        return [out, *(x.grad for x in tensors)]

    found = results(functools.partial(checkpoint.checkpoint, layer, use_reentrant=reentrant))
    torch.testing.assert_close(found, results(layer), rtol=0, atol=0)


def through_the_operator(*args, **kwargs):
    with Calls():
        return attention(*args, **kwargs)


def compiled_afresh(*args, **kwargs):
    torch._dynamo.reset()
    return torch.compile(attention, backend="aot_eager", fullgraph=True)(*args, **kwargs)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (attention, torch.bfloat16),
        (attention, torch.float16),
        (through_the_operator, torch.bfloat16),
        (through_the_operator, torch.float16),
        pytest.param(compiled_afresh, torch.bfloat16, marks=pytest.mark.heavy),
    ],
)
def test_autocast_casts_q_k_and_v_alone(device, function, dtype):
    def mixed(q, k, v, **options):
        with torch.autocast(device, dtype):
            return function(q.float(), k.float(), v, **options)

    case = CASE.but(dtype=dtype, deterministic=True)
    inputs = make_inputs(case, device)
    inputs.sink += 2**-12  # Lost in either half dtype.
    torch.testing.assert_close(
        differentiate(case, inputs, mixed), run(case, inputs), rtol=0, atol=0
    )


@pytest.mark.parametrize("function", [attention, through_the_operator])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_a_bias_of_the_other_16_bit_dtype_alone(function, dtype):
    q, bias = (x.detach() for x in leaves((5, 2, 3), (5, 5)))
    q, bias = q.bfloat16(), bias.to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        found = function(q, q, q, bias=bias)
    expected = attention(q, q, q, bias=bias if dtype is torch.float32 else bias.bfloat16())
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(x.sum(), bias)[0] for x in (found, expected)))


@pytest.mark.parametrize("function", [attention, through_the_operator])
def test_autocast_leaves_float64_and_other_devices_alone(function):
    q = torch.ones(5, 2, 3)
    with torch.autocast("cpu"):
        assert function(q.double(), q.double(), q.double()).dtype is torch.float64
        assert function(*[q.to("meta")] * 3).dtype is torch.float32
    torch.set_autocast_enabled("cuda", True)  # torch.autocast would refuse without a GPU.
    try:
        assert function(q, q, q).dtype is torch.float32
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("return_stats", "scores"),
    [
        (False, {}),
        (True, {}),
        pytest.param(True, EVERY_SCORE | {"bias": Bias("hqk")}, marks=pytest.mark.bias),
    ],
)
def test_opcheck(device, return_stats, scores):
    # opcheck sums the results, so no lse may be -inf.
    case = Case("opcheck", packed([9, 20]), dims=(20, 12), causal=True, sink=1, seed=None, **scores)
    inputs = make_inputs(case, device)
    options = {"alibi": inputs.alibi, **inputs.documents, **case.options}
    q, k, v, sink = (x.requires_grad_() for x in (inputs.q, inputs.k, inputs.v, inputs.sink))
    if case.bias:
        options["bias"] = inputs.bias.nan_to_num().requires_grad_()
    with Calls() as calls:
        attention(q, k, v, sink=sink, return_stats=return_stats, **options)
    (arguments,) = calls.arguments
    report = torch.library.opcheck(torch.ops.foveal.attention.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("side", "bias"),
    [
        pytest.param(
            lambda n: dense(2, n),
            Bias("1hqk", layout="transposed"),
            id="batch-bias",
            marks=pytest.mark.bias,
        ),
        pytest.param(lambda n: packed([n - 50, 50], gap=1), None, id="pack"),
    ],
)
def test_one_compiled_graph_serves_every_length(device, side, bias):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attention, backend=counter, fullgraph=True, dynamic=True)
    for length in (196, 257):
        case = CASE.but(queries=side(length), heads=(6, 3), layout="bhsd", bias=bias)
        inputs = make_inputs(case, device)
        results = differentiate(case, inputs, compiled)
        assert_accurate(case, inputs, results)
        assert torch.equal(results["out"], run(case, inputs)["out"])
        assert not results["max_logit"].requires_grad
    assert counter.frame_count == 1


@with_and_without_bias
def test_threads_may_call_at_once(device, case):
    cases = [case.but(name=f"thread{n}") for n in range(4)]
    inputs = [make_inputs(case, device) for case in cases]
    with concurrent.futures.ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(differentiate, cases, inputs))
    for arguments in zip(cases, inputs, results, strict=True):
        assert_accurate(*arguments)


@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_cpu_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(CASE, "cpu")
    finally:
        torch.set_num_threads(before)


def test_a_backend_can_be_named(device):
    q = make_inputs(Case("named", dense(2, 9)), device).q
    on_gpu = "hopper" if kernels.target() == "sm_90a" else "portable"
    named = attention(q, q, q, backend="cpu" if device == "cpu" else on_gpu)
    assert torch.equal(named, attention(q, q, q))


@pytest.mark.gpu
@with_and_without_bias
def test_work_goes_to_the_current_stream(case):
    inputs, late = make_inputs(case, "cuda"), make_inputs(case.but(name="late"), "cuda")
    run(case, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        inputs.q.copy_(late.q)
        results = run(case, inputs)
    torch.cuda.synchronize()
    assert_accurate(case, inputs, results)


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu():
    """This sees PyTorch's own waits. One in the C++ library would break a graph's capture."""
    case = CASE.but(dims=(20, 20))
    inputs = make_inputs(case, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = differentiate(case, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_accurate(case, inputs, results)


REPLAYS = {
    "short": [
        Side((600,), [0, 100, 350, 600], [100, 250, 250]),
        Side((600,), [7, 7, 590, 595], [0, 570, 1]),
        Side((600,), [0, 300, 301, 400], [299, 1, 99]),
    ],
    "long": [Side((4300,), [0, 2150, 4300]), Side((4300,), [0, 30, 4200])],
    "ids": [segments([(1, 200), (2, 100)]), segments([(0, 9), (5, 31), (4, 1), (1, 259)])],
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sides", "bias"),
    [
        *(pytest.param(sides, None, id=name) for name, sides in REPLAYS.items()),
        *(
            pytest.param(REPLAYS["short"], Bias(axes), id=f"bias-{axes}", marks=pytest.mark.bias)
            for axes in ("hqk", "h1k")
        ),
    ],
)
def test_a_cuda_graph_follows_new_lengths(sides, bias):
    case = Case("captured", sides[0], causal=True, sink=3, dlse=True, bias=bias)
    static = make_inputs(case, "cuda")
    run(case, static)  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(case, static)
    for index, side in enumerate(sides):
        case = case.but(name=f"replay{index}", queries=side)
        inputs = make_inputs(case, "cuda")
        for name in ("q", "k", "v", "dout", "sink", "dlse", *(["bias"] if bias else [])):
            getattr(static, name).copy_(getattr(inputs, name))
        for name, array in inputs.documents.items():
            static.documents[name].copy_(array)
        graph.replay()
        assert_accurate(case, inputs, results)
