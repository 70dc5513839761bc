"""`select` under PyTorch's tracing, transforms, checkpointing and CUDA graphs, and in the layer."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from attention.test_operator import Calls
from foveal import _core
from foveal.torch import Selection, SelfAttention, attention
from harness.accuracy import assert_accurate
from harness.case import Case, dense, make_inputs, packed
from harness.selection import Select, make_selection
from harness.torch_front import attend_as_nested, differentiate, run

pytestmark = pytest.mark.select

CASE = Case(
    "selected", dense(2, 70), dims=(128, 128), sink=2, select=Select(7, 4, 2, per_head=True)
)


class Model(torch.nn.Module):
    def forward(self, q, select):
        return attention(q, q[..., :2, :], q[..., 2:, :], select=select)


@pytest.mark.heavy
def test_one_compiled_graph_serves_every_selection(device):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attention, backend=counter, fullgraph=True, dynamic=True)
    for length, count in ((70, 7), (131, 9)):
        case = CASE.but(queries=dense(5, length), heads=(6, 3), select=Select(count, 4, 2))
        inputs = make_inputs(case, device)
        assert_accurate(case, inputs, differentiate(case, inputs, compiled))
    assert counter.frame_count == 1


@pytest.mark.heavy
def test_a_selection_can_be_made_in_a_graph_and_be_the_input_of_a_saved_one():
    inputs = make_inputs(CASE, "cpu")
    q, select = inputs.q, inputs.select
    torch._dynamo.reset()
    made = torch.compile(lambda x: Model()(q, Selection(x, 4, 2)), backend="eager", fullgraph=True)
    assert torch.equal(made(select.indices), Model()(q, select))

    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (q, select)), file)
    other = Selection(select.indices.flip(1), 4, 2)
    assert torch.equal(torch.export.load(file).module()(q, other), Model()(q, other))


def test_a_selection_survives_checkpointing_autocast_and_the_dispatcher(device):
    def function(q, k, v, **options):
        with torch.autocast(device, torch.bfloat16), Calls():
            return checkpoint(attention, q.float(), k.float(), v, use_reentrant=False, **options)

    inputs = make_inputs(CASE, device)
    assert_accurate(CASE, inputs, differentiate(CASE, inputs, function))


def test_indices_that_change_before_the_backward_pass_are_refused():
    inputs = make_inputs(CASE, "cpu")
    out = Model()(inputs.q.requires_grad_(), inputs.select)
    inputs.select.indices.fill_(-1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("rows", [(2, 21), (21,)], ids=["batch", "pack"])
@pytest.mark.parametrize("dim", [0, None], ids=["own-lists", "shared-lists"])
def test_per_sample_gradients_under_a_selection(rows, dim):
    def loss(q, select):
        return Model()(q, select).sin().sum()

    case = CASE.but(queries=dense(*rows), dims=(8, 8), dtype=torch.float64)
    cases = [case.but(name=str(n)) for n in range(3)]
    qs = [make_inputs(each, "cpu").q.requires_grad_() for each in cases]
    own = [make_selection(each if dim == 0 else case, "cpu") for each in cases]
    select = tree_map(lambda *x: torch.stack(x), *own) if dim == 0 else own[0]
    expected = [torch.autograd.grad(loss(q, x), q)[0] for q, x in zip(qs, own, strict=True)]
    assert_close(vmap(grad(loss), (0, dim))(torch.stack(qs), select), torch.stack(expected))


def test_nested_tensors_take_the_selection_of_their_pack(device):
    case = CASE.but(queries=packed([41, 3, 90]))
    inputs = make_inputs(case, device)
    assert_accurate(case, inputs, differentiate(case, inputs, attend_as_nested))


def test_the_layer_takes_a_selection():
    torch.manual_seed(0)
    layer = SelfAttention(16, 4, kv_heads=2, use_sink=True, dtype=torch.float64)
    x = torch.randn(12, 16, dtype=torch.float64)
    last_three = Selection(torch.arange(12)[:, None, None] - torch.arange(3))
    assert_close(layer(x, select=last_three), layer(x, window=(2, 0)))


@pytest.mark.gpu
@pytest.mark.parametrize("select", [Select(90), Select(4, 64, per_head=True)], ids=str)
def test_a_cuda_graph_follows_new_indices_and_nothing_compiles(select):
    """A wait for the GPU would break the capture."""
    case = CASE.but(queries=dense(1, 900), causal=True, select=select)
    inputs = make_inputs(case, "cuda")
    run(case, inputs)  # Loads the kernels.
    before, graph = _core.compilations(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(case, inputs)
    for name in ("second", "third"):
        inputs.select.indices.copy_(make_selection(case.but(name=name), "cuda").indices)
        graph.replay()
        assert_accurate(case, inputs, results)
    assert _core.compilations() == before
