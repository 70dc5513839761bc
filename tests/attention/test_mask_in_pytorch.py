"""`mask` under PyTorch's tracing, transforms, checkpointing and CUDA graphs, and in the layer."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from attention.test_operator import Calls
from foveal import _core
from foveal.torch import SelfAttention, Spans, attention, masks
from harness.accuracy import assert_accurate
from harness.case import Case, dense, make_inputs, packed
from harness.torch_front import attend_as_nested, differentiate, run
from harness.user_mask import Mask, make_mask

pytestmark = pytest.mark.mask

SPANS, BOOLEANS = Mask("both"), Mask("blocks", "bhqk", size=9)
CASE = Case("masked", dense(2, 70), sink=2, dlse=True)
both_forms = pytest.mark.parametrize(
    "case", [CASE.but(mask=SPANS), CASE.but(mask=BOOLEANS)], ids=["spans", "booleans"]
)


@pytest.mark.heavy
@both_forms
def test_one_compiled_graph_serves_every_mask(case, device):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attention, backend=counter, fullgraph=True, dynamic=True)
    for length in (70, 131):
        case = case.but(queries=dense(5, length), heads=(6, 3))
        inputs = make_inputs(case, device)
        assert_accurate(case, inputs, differentiate(case, inputs, compiled))
    assert counter.frame_count == 1


class Model(torch.nn.Module):
    def forward(self, q, mask):
        return attention(q, q, q, mask=mask)


@pytest.mark.heavy
def test_spans_can_be_made_in_a_graph_and_be_the_input_of_a_saved_one():
    inputs = make_inputs(CASE.but(mask=SPANS), "cpu")
    q, mask = inputs.q, inputs.mask
    torch._dynamo.reset()
    made = torch.compile(lambda key: Model()(q, Spans(key=key)), backend="eager", fullgraph=True)
    assert torch.equal(made(mask.key), Model()(q, Spans(key=mask.key)))

    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (q, mask)), file)
    other = Spans(*(x.flip(1) for x in mask))
    assert torch.equal(torch.export.load(file).module()(q, other), Model()(q, other))


@both_forms
def test_a_mask_survives_checkpointing_autocast_and_the_dispatcher(case, device):
    def function(q, k, v, **options):
        with torch.autocast(device, torch.bfloat16), Calls():
            return checkpoint(attention, q.float(), k.float(), v, use_reentrant=False, **options)

    inputs = make_inputs(case, device)
    assert_accurate(case, inputs, differentiate(case, inputs, function))


@both_forms
def test_a_mask_that_changes_before_the_backward_pass_is_refused(case):
    inputs = make_inputs(case, "cpu")
    out = Model()(inputs.q.requires_grad_(), inputs.mask)
    tree_leaves(inputs.mask)[-1].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@both_forms
@pytest.mark.parametrize("rows", [(2, 20), (20,)], ids=["batch", "pack"])
@pytest.mark.parametrize("mask_dim", [0, None], ids=["own-mask", "shared-mask"])
def test_per_sample_gradients_under_a_mask(case, rows, mask_dim):
    def loss(q, mask):
        return Model()(q, mask).sin().sum()

    cases = [case.but(name=str(n), queries=dense(*rows), dtype=torch.float64) for n in range(3)]
    qs = [make_inputs(each, "cpu").q.requires_grad_() for each in cases]
    own = [make_mask(each if mask_dim == 0 else cases[0], "cpu") for each in cases]
    mask = tree_map(lambda *x: torch.stack(x), *own) if mask_dim == 0 else own[0]
    expected = [torch.autograd.grad(loss(q, x), q)[0] for q, x in zip(qs, own, strict=True)]
    assert_close(vmap(grad(loss), (0, mask_dim))(torch.stack(qs), mask), torch.stack(expected))


@both_forms
def test_nested_tensors_take_the_mask_of_their_pack(case, device):
    case = case.but(queries=packed([40, 3, 90]))
    inputs = make_inputs(case, device)
    assert_accurate(case, inputs, differentiate(case, inputs, attend_as_nested))


def test_the_layer_takes_a_mask():
    """Two replies to one prompt get what each would get alone."""
    torch.manual_seed(0)
    layer = SelfAttention(16, 4, kv_heads=2, use_sink=True, dtype=torch.float64)
    x = torch.randn(12, 16, dtype=torch.float64)
    mask, positions = masks.tree(torch.tensor([5, 3, 4]), torch.tensor([-1, 0, 0]), 12)
    out = layer(x, positions, causal=True, mask=mask)
    for rows in ([*range(8)], [*range(5), *range(8, 12)]):
        assert_close(out[rows], layer(x[rows], causal=True))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [300, 4300])
@pytest.mark.parametrize(
    "replays",
    [
        [Mask(pattern, size=200) for pattern in ("both-bands", "all-spanned", "both")],
        [Mask(pattern, "hqk", size=200) for pattern in ("blocks", "all", "none", "random")],
    ],
    ids=["spans", "booleans"],
)
def test_a_cuda_graph_follows_a_new_mask(replays, rows):
    case = CASE.but(queries=dense(1, rows), causal=True, mask=replays[0])
    inputs = make_inputs(case, "cuda")
    run(case, inputs)  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(case, inputs)
    for mask in replays:
        tree_map(torch.Tensor.copy_, inputs.mask, make_mask(case.but(mask=mask), "cuda"))
        graph.replay()
        assert_accurate(case, inputs, results)


@pytest.mark.gpu
def test_a_new_mask_causes_no_wait_and_no_compilation():
    """Waits are PyTorch's own. One in the C++ library would break a graph's capture."""
    specs = [SPANS, BOOLEANS, Mask("tree"), Mask("diffusion"), Mask("all", "bhqk")]
    cases = [CASE.but(queries=dense(2, 700), mask=mask) for mask in specs]
    inputs = [make_inputs(case, "cuda") for case in cases]
    list(map(run, cases[:2], inputs))  # One of each form loads the kernels.
    before = _core.compilations()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = list(map(differentiate, cases, inputs))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert _core.compilations() == before
    for arguments in zip(cases, inputs, results, strict=True):
        assert_accurate(*arguments)
