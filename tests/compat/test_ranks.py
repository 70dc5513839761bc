"""The stand-ins for Transformer Engine and Megatron-Core on several ranks. The tests shard by
Transformer Engine's rule, without Foveal's planner."""

import dataclasses
import enum
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from foveal.compat.transformer_engine import DotProductAttention
from foveal.torch import attention
from harness.bias import Bias
from harness.case import Side
from harness.megatron_front import MaskType, build, differentiate_slot, packed_seq_params
from harness.ranks import run_ranks
from harness.reference import solve
from harness.tables.transformer_engine import CONTEXT_PARALLEL, Config
from harness.te_front import differentiate, inputs_for, judge, module_for, offsets_for

RANKS = 4
TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")
SMALL = Config("small", 3, 32, 4, 16, groups=2, mask="causal", softmax="learnable", format="sbhd")


@functools.cache
def grid():
    """This rank's pair of neighbours, and the ranks in its place in every pair."""
    return [dist.new_subgroups_by_enumeration(x)[0] for x in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])]


def group_for(comm_type):
    return grid() if comm_type == "a2a+p2p" else dist.group.WORLD


def own_rows(side, group):
    """Pieces `r` and `2P - 1 - r` of each slot, then a share of any rows after the last."""
    rank, ranks, total = group.rank(), group.size(), side.shape[-1]
    offsets, rows = side.cu_seqlens or [0, total], []
    for start, end in itertools.pairwise(offsets):
        pieces = torch.arange(start, end).view(2 * ranks, (end - start) // (2 * ranks))
        rows += [pieces[rank], pieces[-1 - rank]]
    return torch.cat([*rows, torch.arange(offsets[-1], total)[rank::ranks]])


def one_piece(side, group):
    return torch.arange(side.shape[-1]).chunk(group.size())[group.rank()]


def across(case, inputs, run, group=None, deal=own_rows):
    """The results of `run` on each rank's shard of the inputs, put together."""
    group = group or dist.group.WORLD
    rows, axis = deal(case.queries, group).to(inputs.q.device), len(case.queries.shape) - 1
    axes = dict.fromkeys(["q", "k", "v", "dout"], axis)
    if inputs.bias is not None and inputs.bias.shape[2] > 1:
        axes["bias"] = 2
    shards = {name: getattr(inputs, name).index_select(at, rows) for name, at in axes.items()}
    results = run(dataclasses.replace(inputs, **shards))
    for name, at in axes.items():
        result = "out" if name == "dout" else "d" + name
        if result in results:  # A bias that stands for a mask has no gradient.
            whole = torch.zeros_like(getattr(inputs, name))
            results[result] = whole.index_copy_(at, rows, results[result])
    shares = [x for name, x in results.items() if name != "max_logit"]
    sums = torch.cat([x.flatten().float() for x in shares])
    dist.all_reduce(sums, group=group)
    for x, total in zip(shares, sums.split([x.numel() for x in shares]), strict=True):
        x.copy_(total.view(x.shape))
    return results


def check_types(config, case, types, device="cpu", **settings):
    """One module takes the types in turn. The last rank judges, against one reference."""
    inputs = inputs_for(config, case, device)
    module, offsets = module_for(config, inputs, **settings), offsets_for(case, device)
    run = functools.partial(differentiate, config, module=module, **offsets)
    results = []
    for comm_type in types:
        ranks = list(range(dist.get_world_size()))
        module.set_context_parallel_group(group_for(comm_type), ranks, None, comm_type)
        results.append(across(case, inputs, run))
    if dist.get_rank() == dist.get_world_size() - 1:
        with mock.patch("harness.accuracy.solve", return_value=solve(case, inputs)):
            for comm_type, own in zip(types, results, strict=True):
                judge(config, case.but(name=f"{config} under {comm_type}"), inputs, own)


def in_turn(configs):
    """The formats take turns. A pack takes no bias."""
    for index, config in enumerate(configs):
        if index % 2 and not config.bias:
            yield config.packed(gaps=index % 4 == 3)
        else:
            yield config.but(format="sbhd" if index % 4 < 2 else "bshd")


def its_own_configurations_at_a_128th_of_the_length():
    for config in in_turn(CONTEXT_PARALLEL):
        config = config.shrunk(128)
        check_types(config, config.case(2 * RANKS), TYPES)


def an_arbitrary_mask_holds_this_ranks_queries():
    def run(own):
        return differentiate(config, own, module, attention_mask=own.bias.isinf())

    config = SMALL.but(mask="arbitrary")
    case = config.case().but(bias=Bias("b1qk", gradient=False, holes=0.4))
    inputs = inputs_for(config, case)
    inputs.bias.masked_fill_(inputs.bias.isfinite(), 0)
    module = module_for(config, inputs)
    for comm_type in TYPES:
        module.set_context_parallel_group(group_for(comm_type), [*range(RANKS)], None, comm_type)
        judge(config, case, inputs, across(case, inputs, run))


def padding_in_a_batch_and_after_a_pack():
    batch = SMALL.but(mask="padding_causal")
    check_types(batch, batch.case(), TYPES)
    pack = SMALL.packed(gaps=True)
    side = Side((56 + 3 * RANKS,), [0, 16, 16, 24, 56], [13, 0, 1, 32])
    check_types(pack, pack.case().but(queries=side), TYPES)


def layers_share_one_read_until_the_offsets_change():
    config = SMALL.packed(gaps=False)
    case = config.case().but(queries=Side((48,), [0, 8, 48]))
    inputs, offsets = inputs_for(config, case), offsets_for(case)["cu_seqlens_q"]
    arguments = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    offsets.tolist = mock.Mock(wraps=offsets.tolist)

    def reads_of_a_new_layer(case):
        module = module_for(config, inputs, cp_group=dist.group.WORLD)
        run = functools.partial(differentiate, config, module=module, **arguments)
        offsets.tolist.reset_mock()
        judge(config, case, inputs, across(case, inputs, run))
        return offsets.tolist.call_count

    assert [reads_of_a_new_layer(case) for _ in range(2)] == [1, 0]
    offsets[1] = 32
    assert reads_of_a_new_layer(case.but(queries=Side((48,), [0, 32, 48]))) == 1
    offsets.data[1] = 16
    with pytest.raises(RuntimeError, match="cu_seqlens changed unseen"):
        reads_of_a_new_layer(case)


def megatron_finds_its_groups():
    config = SMALL.packed(gaps=True)
    case = config.case(2 * RANKS)
    inputs, world, pair = inputs_for(config, case), dist.group.WORLD, grid()[0]

    def check(module, group, **fields):
        params = packed_seq_params(**offsets_for(case), **fields)
        run = functools.partial(
            differentiate_slot, config, module=module, mask_type="causal", params=params
        )
        judge(config, case, inputs, across(case, inputs, run, group) if group else run(inputs))

    settings, groups = {"context_parallel_size": RANKS}, {"cp": world, "hcp": grid()}
    module = build(config, settings, groups, cp_comm_type="a2a+p2p")
    check(module, None, cp_group=dist.new_subgroups(1)[0], local_cp_size=1)
    with pytest.raises(ValueError, match="expects a pair"):
        check(module, pair, cp_group=pair, local_cp_size=2)
    check(module, world)
    check(build(config, groups=groups), None)  # As in an encoder beside a parallel decoder.
    module = build(config, settings, groups)
    check(module, pair, cp_group=pair, local_cp_size=2)
    check(module, None, local_cp_size=1)
    check(module, world)
    with pytest.raises(ValueError, match="local_cp_size is 4; expected 2"):
        check(module, pair, cp_group=pair, local_cp_size=4)


def contiguous_shards():
    """Neither a rank's rows nor the documents need divide."""
    batch, pack, world = SMALL.but(tokens=28), SMALL.packed(gaps=True), dist.group.WORLD
    side = Side((28,), [0, 5, 5, 23], [3, 0, 18])
    settings = {"context_parallel_size": RANKS, "attention_cp_layout": "contiguous"}
    balancing = enum.Enum("CPLoadBalancingStrategy", {"NO_LOAD_BALANCE": "no_load_balance"})
    for config, case in [(batch, batch.case()), (pack, pack.case().but(queries=side))]:
        inputs, offsets = inputs_for(config, case), offsets_for(case)
        module = module_for(config, inputs)
        for comm_type in TYPES:
            group = group_for(comm_type)
            module.set_context_parallel_group(group, None, None, comm_type, *balancing)
            run = functools.partial(differentiate, config, module=module, **offsets)
            judge(config, case, inputs, across(case, inputs, run, deal=one_piece))

        module = build(config, settings, {"cp": world}, cp_comm_type="all_gather")
        params = packed_seq_params(**offsets) if offsets else None
        run = functools.partial(
            differentiate_slot, config, module=module, mask_type="causal", params=params
        )
        judge(config, case, inputs, across(case, inputs, run, deal=one_piece))
        module.set_context_parallel_group(grid()[0], None, None)
        judge(config, case, inputs, across(case, inputs, run, grid()[0], one_piece))
    with pytest.raises(ValueError, match="attn_mask_type is 'arbitrary'"):
        module(inputs.q, inputs.k, inputs.v, None, MaskType.arbitrary)


def tensor_parallel_ranks_drop_as_one_device_does():
    q = inputs_for(SMALL, SMALL.case()).q
    torch.manual_seed(0)
    whole = attention(q, q, q, causal=True, dropout=0.5)
    module = DotProductAttention(4, 16, None, 0.5, "bshd", tp_group=dist.group.WORLD)
    own = q[:, :, dist.get_rank(), None]
    torch.manual_seed(0)
    assert torch.equal(module(own, own, own), whole[:, :, dist.get_rank()])


def refusals():
    module = DotProductAttention(4, 8, attn_mask_type="padding", cp_group=dist.group.WORLD)
    batch, pack = torch.zeros(4, 1, 4, 8), torch.zeros(4, 4, 8)

    def packed(queries, keys=None):
        offsets = torch.tensor(queries), torch.tensor(keys or queries)
        return module(pack, pack, pack, None, "thd", *offsets)

    for call, message in [
        (lambda: module(batch, batch, batch), "cannot use attention_mask"),
        (lambda: module(*[batch[:3]] * 3, attn_mask_type="causal"), "query_layer has 3 tokens"),
        (lambda: module(batch[:2], batch, batch, attn_mask_type="causal"), "key_layer has 4"),
        (lambda: packed([0, 4, 16]), "expected multiples of 8"),
        (lambda: packed([0, 24]), "at most 16"),
        (lambda: packed([0, 8, 16], [0, 16, 16]), r"cu_seqlens_kv is \[0, 16, 16\]"),
        (lambda: module.set_context_parallel_group(None, None, None, "p2p", "even"), "is 'even'"),
        (lambda: module.set_tensor_parallel_group(grid()[0]), "tp_group has 2 ranks"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


# context_parallel/test_ranks.py runs these too, since processes are slower to start than these.
ON_GLOO = [
    its_own_configurations_at_a_128th_of_the_length,
    padding_in_a_batch_and_after_a_pack,
    an_arbitrary_mask_holds_this_ranks_queries,
    layers_share_one_read_until_the_offsets_change,
    megatron_finds_its_groups,
    contiguous_shards,
    tensor_parallel_ranks_drop_as_one_device_does,
    refusals,
]


def at_full_length(names):
    for config in in_turn(CONTEXT_PARALLEL):
        if names is None or config.name in names:
            check_types(config, config.case(4), TYPES[:3], "cuda")
            torch.cuda.empty_cache()


def three_configurations():
    at_full_length(["fused_cp_1_0", "fused_cp_4_1", "fused_cp_4_2"])


def every_configuration():
    at_full_length(None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scenario", [three_configurations, pytest.param(every_configuration, marks=pytest.mark.heavy)]
)
def test_on_nccl(tmp_path, scenario):
    run_ranks(2, "nccl", tmp_path, [scenario])
