"""The stand-ins for PyTorch's attention functions, beside PyTorch's own, and routing to them."""

import inspect
import itertools
import math
import re
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as own_sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from foveal.torch import route_attention, scaled_dot_product_attention, varlen_attn
from harness.calls import counted_calls

L, S, D = 5, 7, 8


def random(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(*shape).to(device, dtype).requires_grad_()


def operands(q=(2, 4), k=(2, 4), v=None, lengths=(L, S), **kind):
    torch.manual_seed(0)
    shapes = (*q, lengths[0], D), (*k, lengths[1], D), (*(k if v is None else v), lengths[1], 2 * D)
    return [random(*shape, **kind) for shape in shapes]


def results(function, *arguments, **options):
    out = function(*arguments, **options)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return out, *torch.autograd.grad(out, [x for x in arguments if x.requires_grad], dout)


def unfused(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return own_sdpa(*arguments, **options)


def assert_same(*arguments, **options):
    ours = results(scaled_dot_product_attention, *arguments, **options)
    assert_close(ours, results(unfused, *arguments, **options))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "leading",
    [
        ((), ()),
        ((3,), (3,)),
        ((3,), ()),
        ((2, 4), (2, 4)),
        ((2, 4), (1, 1)),
        ((2, 1), (4,)),
        ((), (2, 4)),
        ((2, 4), (2, 1), (1, 4)),
        ((3, 2, 4), (3, 2, 4)),
        ((3, 1, 4), (2, 1)),
        ((0, 4), (0, 4)),
    ],
    ids=str,
)
def test_leading_axes_broadcast(leading, is_causal):
    assert_same(*operands(*leading), is_causal=is_causal)


@pytest.mark.parametrize("heads", [(6, 2, 2), (6, 2, 3), (6, 1, 6), (6, 6, 3)], ids=str)
@pytest.mark.parametrize("batch", [(), (2,), (3, 2)], ids=str)
def test_gqa(batch, heads):
    assert_same(*operands(*((*batch, count) for count in heads)), enable_gqa=True)


@pytest.mark.parametrize("lengths", [(7, 3), (1, 4), (0, 3), (3, 0)], ids=str)
def test_causal_is_aligned_at_the_start(lengths):
    assert_same(*operands(lengths=lengths), is_causal=True)
    assert_same(*operands(lengths=lengths), torch.randn(lengths))


@pytest.mark.parametrize(
    "options", [{"scale": 0.7}, {"scale": -0.7}, {"scale": 0.0}, {"dropout_p": 1.0}], ids=str
)
def test_numbers(options):
    assert_same(*operands(), **options)


@pytest.mark.parametrize("kind", ["boolean", "float", "learned"])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((), (L, S)),
        ((3,), (3, 1, S)),
        *(((2, 4), shape) for shape in [(S,), (L, 1), (4, L, S), (2, 1, 1, S), (2, 4, L, S)]),
        *(((3, 2, 4), shape) for shape in [(L, S), (2, 1, L, S), (3, 1, 1, 1, S), (1, 1, 4, L, S)]),
    ],
    ids=str,
)
def test_masks(leading, shape, kind):
    inputs = operands(leading, leading)
    mask = torch.rand(shape) < 0.6
    if len(shape) > 1:
        mask.view(-1, shape[-1])[1] = False  # A query that sees no key.
    if kind != "boolean":
        mask = torch.randn(shape).double().masked_fill(~mask, -math.inf)
    assert_same(*inputs, mask.requires_grad_(kind == "learned"))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_rows_that_a_finite_mask_hides_whole(hidden, is_causal):
    """Left padding. The output is PyTorch's, and those rows do not blow up the gradients."""
    inputs = operands(dtype=torch.float32)
    mask = torch.zeros(L, S)
    mask[:, :3] = hidden
    whole = mask.masked_fill(torch.ones(L, S).triu(1).bool(), -math.inf)
    given = mask if is_causal else whole
    ours = results(scaled_dot_product_attention, *inputs, given, is_causal=is_causal)
    expected = results(unfused, *inputs, whole)
    rounding = 1e-4 if hidden < -1e4 else 1e4 * 2**-21  # Of PyTorch's scores beside the mask.
    for index in (0, 1, 3):  # Where the scores are rounded away, Foveal gives the keys no gradient.
        assert_close(ours[index], expected[index], atol=rounding, rtol=0)
    assert ours[2].abs().max() <= 2 * expected[2].abs().max()


def test_a_boolean_mask_stays_boolean_and_may_change_before_the_backward_pass():
    def save(x):
        if x.shape[-2:] == (L, S):
            saved.append((x.dtype, x.numel()))
        return x

    (q, k, v), mask, saved = operands(), torch.rand(L, S) < 0.6, []
    expected = torch.autograd.grad(own_sdpa(q, k, v, mask).square().sum(), q)
    with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        out = scaled_dot_product_attention(q, k, v, mask.expand(2, 4, L, S))
    assert saved == [(torch.bool, L * S)]
    mask.logical_not_()
    assert_close(torch.autograd.grad(out.square().sum(), q), expected)


def test_a_boolean_mask_beside_is_causal():
    inputs, mask = operands(), torch.rand(L, S) < 0.6
    ours = results(scaled_dot_product_attention, *inputs, mask, is_causal=True)
    assert_close(ours, results(unfused, *inputs, mask.tril()))


@pytest.mark.parametrize(
    ("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, S - L)]
)
def test_causal_bias(bias, diagonal):
    inputs = operands()
    expected = results(unfused, *inputs, torch.ones(L, S).tril(diagonal).bool())
    assert_close(results(scaled_dot_product_attention, *inputs, attn_mask=bias(L, S)), expected)
    with route_attention(), counted_calls() as calls:
        assert_close(results(own_sdpa, *inputs, attn_mask=bias(L, S)), expected)
    assert len(calls) == 1


def test_the_output_is_laid_out_like_the_query():
    q, k, v = operands()
    assert scaled_dot_product_attention(q, k, v).is_contiguous()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert scaled_dot_product_attention(q, k, v).transpose(1, 2).is_contiguous()


def test_dropout_drops_that_share():
    q, v = torch.zeros(1, 1, 64, 64), torch.eye(64)
    weights = scaled_dot_product_attention(q, q, v, None, 0.25) * 64 * 0.75
    assert_close(weights.unique(), torch.tensor([0.0, 1.0]))
    assert weights.mean().item() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": None}, TypeError, "key"),
        ({"query": torch.ones(D)}, ValueError, r"query has shape \[8\]"),
        ({"key": torch.ones(2, 2, S, D)}, ValueError, "enable_gqa=True"),
        ({"key": torch.ones(2, 3, S, D), "enable_gqa": True}, ValueError, "divide"),
        ({"key": torch.ones(3, 4, S, D)}, ValueError, "broadcast"),
        ({"attn_mask": torch.ones(L, S).long()}, ValueError, "attn_mask is torch.int64"),
        ({"attn_mask": torch.ones(S, L)}, ValueError, r"broadcast to \[2, 4, 5, 7\]"),
        ({"attn_mask": torch.ones(3, 2, 4, L, S)}, ValueError, "attn_mask"),
        ({"attn_mask": [[True]]}, TypeError, "attn_mask"),
        ({"attn_mask": lambda: causal_lower_right(L, L)}, ValueError, "CausalBias of 5 by 5"),
        ({"is_causal": "yes"}, TypeError, "is_causal"),
        ({"dropout_p": 1.5}, ValueError, "dropout"),
    ],
)
def test_errors(change, error, message):
    change = {name: x() if callable(x) else x for name, x in change.items()}
    given = dict(zip(("query", "key", "value"), operands(), strict=True)) | change
    with pytest.raises(error, match=message):
        scaled_dot_product_attention(**given)


QUERIES, KEYS = [0, 3, 4, 9], [0, 5, 7, 12]


def pack(**kind):
    torch.manual_seed(0)
    inputs = random(9, 4, D, **kind), random(12, 2, D, **kind), random(12, 2, D, **kind)
    offsets = [torch.tensor(x, dtype=torch.int32, device=inputs[0].device) for x in (QUERIES, KEYS)]
    return inputs, (*offsets, 5, 5)


def one_document_at_a_time(q, k, v, window_size, used=(5, 2, 5)):
    left, right = (math.inf if side < 0 else side for side in window_size)
    outs, lses = [], []
    for (first, last), start, count in zip(itertools.pairwise(QUERIES), KEYS, used, strict=False):
        keys = slice(start, start + count)
        a, b, c = (x.transpose(0, 1) for x in (q[first:last], k[keys], v[keys]))
        ahead = torch.arange(count) - torch.arange(count - (last - first), count)[:, None]
        visible = (ahead >= -left) & (ahead <= right)
        outs.append(unfused(a, b, c, visible, scale=0.3, enable_gqa=True).transpose(0, 1))
        scores = 0.3 * a @ b.repeat_interleave(2, 0).mT
        lses.append(scores.masked_fill(~visible, -math.inf).logsumexp(-1))
    return torch.cat(outs), torch.cat(lses, 1)


def joined(pair):
    return torch.cat([x.flatten() for x in pair])


@pytest.mark.parametrize("used", [None, (4, 1, 5)])
@pytest.mark.parametrize("window_size", [(-1, -1), (-1, 0), (1, 0), (1, 2)], ids=str)
def test_varlen_attn(window_size, used):
    inputs, documents = pack()
    options = {"window_size": window_size, "scale": 0.3, "enable_gqa": True, "num_splits": 1}
    options["seqused_k"] = used and torch.tensor(used)
    ours = partial(varlen_attn, return_aux=varlen.AuxRequest(lse=True), **options)
    theirs = partial(one_document_at_a_time, window_size=window_size, used=used or (5, 2, 5))
    actual = results(lambda *x: joined(ours(*x, *documents)), *inputs)
    assert_close(actual, results(lambda *x: joined(theirs(*x)), *inputs))
    assert_close(varlen_attn(*inputs, *documents, **options), theirs(*inputs)[0])


def test_varlen_attn_has_pytorchs_parameters():
    ours, theirs = (inspect.signature(f).parameters for f in (varlen_attn, varlen.varlen_attn))
    for mine, other in zip(ours.values(), theirs.values(), strict=False):
        assert (mine.name, mine.kind, mine.default) == (other.name, other.kind, other.default)
    assert len(ours) >= len(theirs)


@pytest.mark.parametrize(
    "change", [{"block_table": torch.ones(1)}, {"num_splits": 2}, {"enable_gqa": False}]
)
def test_varlen_attn_refuses_by_name(change):
    inputs, documents = pack()
    with pytest.raises(ValueError, match=next(iter(change))):
        varlen_attn(*inputs, *documents, **{"enable_gqa": True} | change)


def pytorchs_varlen(*inputs, **options):
    if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
        options["enable_gqa"] = True
    return varlen.varlen_attn(*inputs, scale=0.3, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("window_size", [(-1, -1), (-1, 0), (1, 0)], ids=str)
def test_varlen_attn_beside_pytorchs_kernel(window_size):
    inputs, documents = pack(dtype=torch.bfloat16, device="cuda")

    def run():
        aux = varlen.AuxRequest(lse=True)
        _, lse = pytorchs_varlen(*inputs, *documents, window_size=window_size, return_aux=aux)
        attend = partial(pytorchs_varlen, window_size=window_size)
        return lse, *results(lambda *x: attend(*x, *documents), *inputs)

    with route_attention(), counted_calls() as calls:
        ours = run()
    assert len(calls) == 2
    assert_close(ours, run(), atol=0.06, rtol=0.02)  # Two bf16 kernels, on values up to about 4.


def test_routing_finds_imported_names_in_this_thread_only():
    inputs, (packed, documents) = operands(), pack()
    with counted_calls() as calls:
        with route_attention():
            assert_close(own_sdpa(*inputs, is_causal=True), unfused(*inputs, is_causal=True))
            out = pytorchs_varlen(*packed, *documents, window_size=(1, 0))
            assert len(calls) == 3
            other = threading.Thread(target=own_sdpa, args=inputs)
            other.start()
            other.join()
        own_sdpa(*inputs)
    assert len(calls) == 3
    assert_close(out, one_document_at_a_time(*packed, (1, 0))[0])


@pytest.mark.parametrize("training", [False, True])
def test_routing_finds_multi_head_attention(training):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True).train(training)
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[6], [4]])
    with torch.set_grad_enabled(training):
        expected = layer(x, src_key_padding_mask=padding)
        with route_attention(), counted_calls() as calls:
            assert_close(layer(x, src_key_padding_mask=padding), expected)
    assert len(calls) == 1


def with_dropout(q, k, v):
    return own_sdpa(q.sin(), k, v, dropout_p=0.5).sin()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_outside_the_block(device, reentrant, nested):
    """PyTorch's attention would draw another dropout mask."""

    def gradients(function):
        inputs = operands(dtype=torch.bfloat16, device=device)
        with route_attention():
            out = function(*inputs)
        out.sum().backward()
        return [x.grad for x in inputs]

    again = partial(checkpoint, with_dropout, use_reentrant=reentrant)
    again = partial(checkpoint, again, use_reentrant=reentrant) if nested else again
    assert_close(gradients(again), gradients(with_dropout))
    with counted_calls() as calls:
        again(*operands(dtype=torch.bfloat16, device=device)).sum().backward()
    assert not calls


def test_another_librarys_checkpointing_cannot_change_the_dropout_mask():
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(_, function, *inputs):
            return function(*inputs)

    with route_attention():
        with pytest.raises(ValueError, match="inside the checkpointed function"):
            Recomputed.apply(with_dropout, *operands())
        with counted_calls() as calls:
            Recomputed.apply(route_attention()(with_dropout), *operands())
            with torch.inference_mode():
                with_dropout(*operands())
    assert len(calls) == 2


@pytest.mark.parametrize("inside", [False, True])
def test_routing_under_compile(inside):
    torch.compiler.reset()
    layer = torch.nn.MultiheadAttention(D, 2, batch_first=True).double()
    mask, (packed, documents) = torch.randn(L, S).double(), pack()

    def model(q, k, v):
        out = checkpoint(own_sdpa, q, k, v, mask, use_reentrant=False)
        return out + layer(q[0], q[0], q[0], need_weights=False)[0].sum()

    def routed(q, k, v):
        with route_attention():
            return model(q, k, v)

    expected = results(model, *operands())
    compiled = torch.compile(routed if inside else model, backend="aot_eager", fullgraph=True)
    if not inside:
        with counted_calls() as calls:
            compiled(*operands())  # This graph must not serve the routed call.
        assert not calls
        compiled = route_attention()(compiled)
    with counted_calls() as calls:
        assert_close(results(compiled, *operands()), expected)
    assert len(calls) == 3  # One is the recomputation.

    attend = torch.compile(varlen.varlen_attn, backend="aot_eager", fullgraph=True)
    q, k, v = packed
    with route_attention():
        out = attend(q, *(x.repeat_interleave(2, 1) for x in (k, v)), *documents, scale=0.3)
    assert_close(out, one_document_at_a_time(*packed, (-1, -1))[0])


def test_one_graph_serves_every_length():
    torch.compiler.reset()
    attend = torch.compile(
        scaled_dot_product_attention, backend="aot_eager", fullgraph=True, dynamic=True
    )
    for stance, lengths in (("default", (5, 7)), ("fail_on_recompile", (9, 11))):
        inputs, mask = operands((3, 4), (3, 2), lengths=lengths), torch.rand(lengths) < 0.6
        with torch.compiler.set_stance(stance):
            out = attend(*inputs, mask, enable_gqa=True)
        assert_close(out, unfused(*inputs, mask, enable_gqa=True))


def test_the_manuals_snippets():
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    names = {}
    with counted_calls() as calls:
        for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(snippet, names)
    assert len(calls) == 2


def test_a_mask_that_changes_behind_pytorchs_back_is_read_anew():
    q, k, v = operands()
    mask = torch.zeros(L, S, dtype=q.dtype)
    before = scaled_dot_product_attention(q, k, v, mask)
    mask.numpy()[:, 3:] = -1e9
    assert_close(scaled_dot_product_attention(q, k, v, mask), own_sdpa(q, k, v, mask))
    assert_close(before, own_sdpa(q, k, v))
