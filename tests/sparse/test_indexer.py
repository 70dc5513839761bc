"""`top_keys` and `selected_weights` in PyTorch."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

from foveal.torch import ContextParallel, Selection, Spans, attention, selected_weights, top_keys
from harness.case import dense, packed, padded
from harness.ranks import run_ranks
from harness.tables.parallel import lengths_of
from sparse import indexer
from sparse.indexer import CASES, TARGETS, Case, check_selected_weights, check_top_keys


@pytest.mark.parametrize("each", CASES, ids=str)
def test_top_keys(each, device):
    check_top_keys(each, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_other_dtypes(dtype):
    check_top_keys(CASES[1].but(dtype=dtype), "cpu")
    check_selected_weights(CASES[1].but(dtype=dtype), "cpu")


@pytest.mark.parametrize(("each", "options"), TARGETS, ids=[str(each) for each, _ in TARGETS])
def test_selected_weights(each, options, device):
    check_selected_weights(each, device, **options)


def test_ties_go_to_the_first_keys(device):
    indexer.check_ties(device)


def test_nan_is_not_hidden(device):
    indexer.check_nan(device)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_long_pack(deterministic):
    each = Case("long", packed([1500, 3, 700]), heads=(32, 1), dim=128, count=512)
    check_top_keys(each.but(deterministic=deterministic), "cuda")


@pytest.mark.gpu
def test_scores_in_several_chunks():
    each = Case("chunks", dense(1, 70), dense(1, 800_000), heads=(1, 1), count=300)
    check_top_keys(each.but(dtype=torch.float16), "cuda")


def test_deterministic_gradients_repeat(device):
    q, k, weights, *_ = indexer.make_arrays(Case("repeat", dense(1, 600)), device)
    dscores = torch.randn(1, 600, 1, 64, device=device)
    run = partial(
        indexer.differentiate, q, k, weights, dscores, 64, key_block=1, deterministic=True
    )
    assert all(map(torch.equal, run(), run()))


def test_the_choice_feeds_attention_and_its_weights_sum_to_the_heads(device):
    q, k, weights, documents, _, seen = indexer.make_arrays(CASES[1], device)
    options = documents | {"causal": True}
    select, _ = top_keys(q, k, weights, 5, **options)
    _, stats = attention(q, k, k, select=select, return_stats=True, **options)
    sums = selected_weights(q, k, stats.lse, select, **options)
    torch.testing.assert_close(sums.sum((-2, -1)), 19.0 * seen.any(-1), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("queries", "keys", "count"), [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_empty_sizes(queries, keys, count, device):
    q, k = (torch.ones(2, n, 1, 8, dtype=torch.bfloat16, device=device) for n in (queries, keys))
    dscores = torch.ones(2, queries, 1, count, device=device)
    indices, _, *gradients = indexer.differentiate(q, k, q[..., 0], dscores, count, key_block=1)
    assert indices.shape == dscores.shape
    assert (indices == -1).all()
    assert not any(x.any() for x in gradients)
    assert not selected_weights(q, k, q[..., 0].float(), Selection(indices)).any()


def test_ids_keep_all_their_bits():
    q, ids = torch.ones(4, 1, 8), torch.tensor([1, 1, 2, 2]) << 32
    select, _ = top_keys(q, q, q[..., 0], 3, segment_ids=ids)
    assert select.indices.tolist() == [[[0, 1, -1]]] * 4


def test_both_compile_into_one_graph():
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    check_top_keys(CASES[2], "cpu", partial(indexer.differentiate, function=compiled(top_keys)))
    check_selected_weights(CASES[2], "cpu", compiled(selected_weights))


def test_per_sample_gradients():
    def loss(q, k, weights, ids):
        select, scores = top_keys(q, k, weights, 3, segment_ids=ids)
        return (selected_weights(q, k, weights, select, segment_ids=ids) * scores.exp()).sum()

    q, k, weights, *_ = indexer.make_arrays(CASES[0].but(dtype=torch.float64), "cpu")
    leaves = [(x.double() / 4).requires_grad_() for x in (q, k, weights)]
    ids = 1 + (torch.arange(40) >= torch.tensor([[2], [25]]))
    expected = torch.autograd.grad(loss(*leaves, ids), leaves)
    torch.testing.assert_close(vmap(grad(loss, (0, 1, 2)))(*leaves, ids), expected)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_other_derivatives_are_refused():
    def scores(q):
        return top_keys(q, q, q[..., 0], 2)[1]

    q = torch.ones(6, 2, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        jvp(scores, (q,), (q,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        scores(forward_ad.make_dual(q.detach(), q.detach()))
    (dq,) = torch.autograd.grad(scores(q).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no double backward"):
        dq.sum().backward()


def test_autocast_casts_q_and_k():
    q, k, weights, *_ = indexer.make_arrays(CASES[0].but(dtype=torch.float32), "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        _, scores = top_keys(q, k, weights, 3)
    assert torch.equal(scores, top_keys(q.bfloat16(), k.bfloat16(), weights, 3)[1])


Q = torch.ones(6, 2, 8)
IDS = torch.ones(6, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"count": -1}, "count is -1"),
        ({"key_block": 3}, "key_block is 3; expected a power of two"),
        ({"k": Q[:, 0]}, r"k has shape \[6, 8\]; expected 3 axes"),
        ({"weights": Q[:5, :, 0]}, r"weights has shape \[5, 2\]; expected \[6, 2\]"),
        ({"q": Q.to(torch.float8_e4m3fn)}, "expected floats of 16 bits or more"),
        ({"k": torch.nested.as_nested_tensor(Q[None], layout=torch.jagged)}, "k is a DTensor or"),
        ({"weights": IDS}, "weights has dtype torch.int32"),
        ({"segment_ids": IDS[:5]}, r"segment_ids.* has shape \[5\]"),
        ({"segment_ids": (IDS, IDS)}, "segment_ids is a pair"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        top_keys(**{"q": Q, "k": Q, "weights": Q[..., 0], "count": 2} | changes)


def test_bad_arguments_of_the_target_are_named():
    with pytest.raises(ValueError, match=r"lse has shape \[6\]; expected \[6, 2\]"):
        selected_weights(Q, Q, Q[:, 0, 0], Selection(IDS.view(6, 1, 1)))
    with pytest.raises(ValueError, match=r"select.indices has shape \[3, 1, 2\]"):
        selected_weights(Q, Q, Q[..., 0], Selection(IDS.view(3, 1, 2)))


def _across_ranks():
    for each, layout in (
        (CASES[2], "balanced"),
        (Case("rows", padded(21, [21, 8]), causal=False), "striped"),
    ):
        lengths, seqlens = lengths_of(each.queries)
        cp = ContextParallel(lengths, seqlens=seqlens, layout=layout)
        axis = len(each.queries.shape) - 1

        def whole(q, k, weights, count, key_block, causal, cp=cp, axis=axis, **_):
            own = (cp.shard(x, axis, fill=math.nan) for x in (q, k, weights))
            select, scores = top_keys(*own, count, key_block=key_block, causal=causal, cp=cp)
            return Selection(cp.unshard(select.indices, axis), key_block), cp.unshard(scores, axis)

        def run(q, k, weights, dscores, *rest, whole=whole, **options):
            results = indexer.differentiate(q, k, weights, dscores / 2, *rest, whole, **options)
            for gradient in results[2:]:
                torch.distributed.all_reduce(gradient)
            return results

        def sums(q, k, lse, select, causal, cp=cp, axis=axis, **_):
            *own, indices = (cp.shard(x, axis) for x in (q, k, lse, select.indices))
            select = Selection(indices, select.key_block)
            return cp.unshard(selected_weights(*own, select, causal=causal, cp=cp), axis)

        check_top_keys(each, "cpu", run)
        check_selected_weights(each, "cpu", sums)

    masked = ContextParallel([12], mask=Spans(key=torch.tensor([[0, 12]] * 12)))
    with pytest.raises(ValueError, match="cp has a mask"):
        top_keys(Q, Q, Q[..., 0], 2, cp=masked)
    with pytest.raises(ValueError, match="q has 5 tokens"):
        top_keys(Q[:5], Q, Q[:5, :, 0], 2, cp=masked.with_mask(None))


def test_under_context_parallelism(tmp_path):
    run_ranks(2, "gloo", tmp_path, [_across_ranks])
