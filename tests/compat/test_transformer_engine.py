"""The stand-in for Transformer Engine's `DotProductAttention`, in one process."""

import contextlib
import dataclasses
import math
from unittest import mock

import pytest
import torch

from foveal.compat.transformer_engine import DotProductAttention, _module
from foveal.torch import attention
from harness.bias import Bias
from harness.case import segments
from harness.tables.transformer_engine import MAX_LOGIT, SOFTMAX, THD, TOO_WIDE, Config
from harness.te_front import check, differentiate, inputs_for, judge, module_for, offsets_for

ITS_OWN = [
    *(config.but(format=format_) for config in MAX_LOGIT for format_ in ("sbhd", "bshd")),
    *(config.packed(gaps=True) for config in MAX_LOGIT if not config.bias),
    *SOFTMAX,
    *(config.packed(gaps=True) for config in SOFTMAX if "padding" in config.mask),
    *(config.but(gaps=gaps) for config in THD for gaps in (False, True)),
]
SELF = Config("self", 2, 24, 6, 16, groups=2)
CROSS = SELF.but(name="cross", keys=35)


@pytest.mark.parametrize("config", ITS_OWN, ids=str)
def test_its_own_configurations_at_a_64th_of_the_length(config):
    config = config.shrunk(64)
    check(config, config.case())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "case"), [(c, c.case()) for c in ITS_OWN], ids=map(str, ITS_OWN)
)
def test_its_own_configurations_at_full_length(config, case):
    check(config, case, "cuda")


def test_its_widest_heads_are_refused():
    with pytest.raises(ValueError, match="kv_channels is 1024; expected 1 to 512"):
        DotProductAttention(TOO_WIDE.heads, TOO_WIDE.dim)


@pytest.mark.parametrize("diagonal", [None, False, True])
@pytest.mark.parametrize(
    ("mask", "corner"),
    [
        ("no_mask", None),
        ("padding", None),
        ("causal", "start"),
        ("padding_causal", "start"),
        ("causal_bottom_right", "end"),
        ("padding_causal_bottom_right", "end"),
    ],
)
def test_only_a_type_without_a_corner_follows_bottom_right_diagonal(mask, corner, diagonal):
    config = CROSS.but(mask=mask, window=(5, 3), format="sbhd")
    case = config.case().but(align=corner or ("start" if diagonal is False else "end"))
    check(config, case, settings={"bottom_right_diagonal": diagonal})
    check(config, case, bottom_right_diagonal=diagonal)


@pytest.mark.parametrize(
    ("mask", "spelling", "window"),
    [
        ("no_mask", "no_mask", None),
        ("no_mask", "no_mask", (2, 6)),
        ("padding_causal", "padding,causal", (4, 0)),
        ("padding_causal", "causal,padding", None),
    ],
)
def test_a_call_overrides_the_constructor(mask, spelling, window):
    config = CROSS.but(mask=mask, window=window)
    settings = {"attn_mask_type": "causal", "window_size": None, "qkv_format": "sbhd"}
    arguments = {"attn_mask_type": spelling, "window_size": window, "qkv_format": "bshd"}
    check(config, config.case(), settings=settings, **arguments)


@pytest.mark.parametrize("config", [SELF, CROSS], ids=str)
def test_a_mask_may_pad_either_end(config, device):
    config = config.but(mask="padding_causal", dim=64)
    queries = segments([(0, 5), (1, 19)], [(1, 11)])
    keys = config.keys and segments([(1, 20)], [(0, 2), (1, 33)])
    case = config.case().but(queries=queries, keys=keys)
    masks = [side.padding()[:, None, None].to(device) for side in (queries, keys) if side]
    check(config, case, device, attention_mask=tuple(masks) if keys else masks[0])


@pytest.mark.parametrize("bias", [None, "bhqk"])
def test_an_arbitrary_mask_hides_where_it_is_true(bias):
    config = CROSS.but(mask="arbitrary", bias=bias)
    case = config.case().but(bias=Bias(bias or "b1qk", gradient=bool(bias), holes=0.4))
    inputs = inputs_for(config, case)
    hidden = inputs.bias == -math.inf
    if not bias:
        inputs.bias.masked_fill_(~hidden, 0)
    given = dataclasses.replace(inputs, bias=inputs.bias.masked_fill(hidden, 9))
    results = differentiate(config, given, module_for(config, inputs), attention_mask=hidden)
    judge(config, case, inputs, results)


@pytest.mark.parametrize(
    ("built", "called", "softcap"), [(2, None, 2), (2, 0.5, 0.5), (2, 0, None)]
)
def test_softcap(built, called, softcap):
    check(SELF, SELF.case().but(softcap=softcap), settings={"softcap": built}, softcap=called)


def test_a_pre_scale_bias_is_scaled():
    config = CROSS.but(bias="1hqk")
    case = config.case().but(scale=0.125)
    inputs = inputs_for(config, case)
    given = dataclasses.replace(inputs, bias=inputs.bias * 8)
    module = module_for(config, inputs, softmax_scale=0.125)
    results = differentiate(config, given, module, core_attention_bias_type="pre_scale_bias")
    judge(config, case, inputs, results | {"dbias": results["dbias"] * 8})


@pytest.mark.parametrize("config", [CROSS, CROSS.but(mask="causal").packed(gaps=True)], ids=str)
@pytest.mark.parametrize("own", [False, True])
def test_alibi(config, own):
    case = config.case().but(alibi=0.7)
    inputs = inputs_for(config, case)
    if not own:
        inputs.alibi = 1 / torch.tensor([4, 16, 64, 256, 2, 8])
    arguments = {"core_attention_bias_type": "alibi", "alibi_slopes": inputs.alibi if own else None}
    results = differentiate(
        config, inputs, module_for(config, inputs), **arguments, **offsets_for(case)
    )
    judge(config, case, inputs, results)


@pytest.mark.parametrize("axis", [-3, -2])
@pytest.mark.parametrize("format_", ["sbhd", "thd"])
def test_fused_operands(format_, axis):
    config = SELF.but(groups=6, format=format_, mask="padding_causal")
    case = config.case()
    inputs = inputs_for(config, case)
    module = module_for(config, inputs)
    arguments = {"qkv_interleave_dim": axis, **offsets_for(case)}
    for call in (
        lambda q, k, v: module(qkv_layer=torch.stack([q, k, v], axis), **arguments),
        lambda q, k, v: module(q, kv_layer=torch.stack([k, v], axis), **arguments),
    ):
        judge(config, case, inputs, differentiate(config, inputs, module, call))


class Tracker:
    """Like Megatron's: a second state of the generator, which only a fork advances."""

    def __init__(self, seed):
        self.state = torch.Generator().manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.state)
            yield
            self.state = torch.get_rng_state()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(("sequence_parallel", "source"), [(False, 7), (True, 0)])
def test_dropout_draws_from_the_tracker_unless_the_caller_forked(
    sequence_parallel, source, checkpointed
):
    seed = int(torch.randint(2**63 - 1, (), generator=torch.Generator().manual_seed(source)))
    case, tracker = SELF.case().but(dropout=0.25, seed=seed), Tracker(7)
    settings = {
        "attention_dropout": 0.25,
        "get_rng_state_tracker": lambda: tracker,
        "sequence_parallel": sequence_parallel,
    }
    torch.manual_seed(0)
    check(SELF, case, settings=settings, checkpoint_core_attention=checkpointed)


def test_evaluation_drops_nothing_and_returns_one_tensor():
    q = inputs_for(SELF, SELF.case()).q
    module = DotProductAttention(6, 16, attention_dropout=0.5, qkv_format="bshd").eval()
    assert torch.equal(module(q, q, q), attention(q, q, q, causal=True).flatten(-2))


def test_checkpointing_runs_again_and_the_environment_asks_for_determinism(monkeypatch):
    spy = mock.Mock(wraps=attention)
    monkeypatch.setattr(_module, "attention", spy)
    monkeypatch.delenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", raising=False)
    check(SELF, SELF.case())
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    check(SELF, SELF.case(), checkpoint_core_attention=True)
    assert [call.kwargs["deterministic"] for call in spy.call_args_list] == [False, True, True]


def test_it_compiles_as_one_graph():
    config = SELF.but(softmax="learnable", mask="causal").packed(gaps=True)
    case = config.case()
    inputs = inputs_for(config, case)
    module = module_for(config, inputs)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    results = differentiate(config, inputs, module, compiled, **offsets_for(case))
    judge(config, case, inputs, results)


@pytest.mark.gpu
@pytest.mark.parametrize("format_", ["sbhd", "thd"])
def test_no_call_waits_for_the_gpu(format_):
    config = SELF.but(dim=64, mask="padding", softmax="off-by-one", format=format_, gaps=True)
    case = config.case()
    inputs = inputs_for(config, case, "cuda")
    module, arguments = module_for(config, inputs), offsets_for(case, "cuda")
    if format_ == "sbhd":
        arguments = {"attention_mask": case.queries.padding()[:, None, None].cuda()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = differentiate(config, inputs, module, **arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    judge(config, case, inputs, results)


@pytest.mark.parametrize("softmax", ["vanilla", "off-by-one", "learnable"])
def test_the_state_dict_is_transformer_engines(softmax):
    module = DotProductAttention(8, 16, tp_size=2, softmax_type=softmax).cpu()
    model = torch.nn.ModuleDict({"core": module})
    learned = {"core.softmax_offset": torch.zeros(4)} if softmax == "learnable" else {}
    saved = learned | {"core._extra_state": torch.empty(0, dtype=torch.uint8)}
    torch.testing.assert_close(dict(model.state_dict()), saved)

    scales = torch.ones(9, dtype=torch.uint8)
    for extra in ({}, {"core._extra_state": scales}, {"core.fused_attention._extra_state": scales}):
        learned = {name: x + 1 for name, x in learned.items()}
        model.load_state_dict(learned | extra)
        torch.testing.assert_close(dict(model.state_dict()), saved | learned)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*core\.weight"):
        model.load_state_dict(saved | {"core.weight": scales})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_gqa_groups": 3}, "num_attention_heads is 4; expected a positive multiple"),
        ({"tp_size": 3}, "num_gqa_groups is 4; expected a positive multiple of tp_size"),
        ({"attention_dropout": 1.0}, "attention_dropout is 1.0"),
        ({"qkv_format": "bhsd"}, "qkv_format is 'bhsd'"),
        ({"attn_mask_type": "local"}, "attn_mask_type is 'local'"),
        ({"window_size": 128}, "window_size is 128"),
        ({"softcap": -1.0}, "softcap is -1.0"),
        ({"softcap": True}, "softcap is True"),
        ({"attention_type": "both"}, "attention_type is 'both'"),
        ({"softmax_type": "sink"}, "softmax_type is 'sink'"),
        ({"cp_comm_type": "ring"}, "cp_comm_type is 'ring'"),
        ({"cp_group": "all"}, "cp_group is 'all'"),
        ({"cp_group": "all", "cp_comm_type": "a2a+p2p"}, "cp_group is 'all'.*expects a pair"),
    ],
)
def test_the_constructor_refuses_by_name(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DotProductAttention(4, 8, **settings)


Q, OFFSETS = torch.zeros(6, 1, 4, 8), torch.tensor([0, 6])
BIAS, HOLE = torch.zeros(1, 4, 6, 6), torch.arange(6).view(1, 1, 1, 6) == 2
PADDING = {"attn_mask_type": "padding"}
PACK = dict.fromkeys(["query_layer", "key_layer", "value_layer"], Q[:, 0]) | {"qkv_format": "thd"}
OFFSET_PACK = PACK | PADDING | {"cu_seqlens_q": OFFSETS, "cu_seqlens_kv": OFFSETS}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({name: True}, f"{name} is given")
            for name in ("inference_params", "fp8_output", "bf16_backward", "score_mod")
        ),
        ({"thd_attention_policies": [{}]}, "thd_attention_policies is given"),
        ({"thd_attention_policy_dispatch": "own"}, "thd_attention_policy_dispatch is 'own'"),
        ({"softcap": math.nan}, "softcap is nan"),
        ({"softcap": 2, "core_attention_bias_type": "pre_scale_bias"}, "softcap is 2.0 with a"),
        ({"num_splits": 4}, "num_splits is 4"),
        ({"qkv_layer": Q}, "query_layer is given"),
        ({"qkv_interleave_dim": 0}, "qkv_interleave_dim is 0"),
        ({"key_layer": None}, "key_layer is None"),
        ({"key_layer": Q[:, :, :2]}, "key_layer has 2 heads of 8; expected 4"),
        ({"value_layer": Q[..., :4]}, "value_layer has 4 heads of 4"),
        ({"qkv_format": "thd"}, r"query_layer has shape \[6, 1, 4, 8\]; expected \[T, H, D\]"),
        (PADDING, "attention_mask is None"),
        (PADDING | {"attention_mask": HOLE}, "attention_mask hides tokens between real ones"),
        (PADDING | {"attention_mask": HOLE.int()}, "attention_mask has dtype torch.int32"),
        (PADDING | {"attention_mask": BIAS > 0}, r"attention_mask has shape \[1, 4, 6, 6\]"),
        (PADDING | {"cu_seqlens_q": OFFSETS}, "cu_seqlens_kv is None"),
        ({"attn_mask_type": "arbitrary"}, "attention_mask is None"),
        (PACK, "attn_mask_type is 'causal'"),
        (PACK | PADDING, "cu_seqlens_q is None"),
        (OFFSET_PACK | {"cu_seqlens_q_padded": OFFSETS[:1]}, "cu_seqlens_q_padded has 1 entries"),
        (OFFSET_PACK | {"core_attention_bias_type": "post_scale_bias"}, '"thd" expects "no_bias"'),
        ({"core_attention_bias_type": "t5"}, "core_attention_bias_type is 't5'"),
        ({"core_attention_bias_type": "post_scale_bias"}, "core_attention_bias is None"),
        ({"core_attention_bias": BIAS}, "core_attention_bias is given"),
        ({"core_attention_bias": BIAS, "core_attention_bias_type": "alibi"}, "bias is given"),
        ({"alibi_slopes": torch.ones(4)}, "alibi_slopes is given"),
    ],
)
def test_a_call_refuses_by_name(arguments, message):
    operands = {"query_layer": Q, "key_layer": Q, "value_layer": Q}
    with pytest.raises((TypeError, ValueError), match=message):
        DotProductAttention(4, 8)(**operands | arguments)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("bias_type", ["post_scale_bias", "pre_scale_bias"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.float32, -1e9),
        (torch.bfloat16, -1e9),
        *((x, "min") for x in (torch.float32, torch.bfloat16, torch.float16)),
    ],
    ids=str,
)
def test_a_huge_finite_bias_hides_as_minus_infinity_does(fill, dtype, bias_type, learned):
    def run(value):
        torch.manual_seed(0)
        qkv = torch.randn(3, 9, 1, 2, 8, dtype=dtype, requires_grad=True)
        bias = torch.randn(9, dtype=dtype)
        bias[:4] = value  # Left padding: under the causal type, four queries have no other key.
        given = bias.requires_grad_(learned).expand(1, 2, 9, 9)
        out = DotProductAttention(2, 8)(
            *qkv, core_attention_bias_type=bias_type, core_attention_bias=given
        )
        return out, torch.autograd.grad(out.sum(), [qkv, bias][: 1 + learned])

    torch.testing.assert_close(
        run(torch.finfo(dtype).min if fill == "min" else fill), run(-math.inf)
    )


def test_numbers_may_be_tensors():
    q = torch.randn(9, 1, 2, 8)
    plain = DotProductAttention(2, 8, softmax_scale=0.5, softcap=2.0, window_size=(3, 0))
    module = DotProductAttention(2, 8, softmax_scale=torch.tensor(0.5), softcap=torch.tensor(2.0))
    assert torch.equal(module(q, q, q, window_size=torch.tensor([3, 0])), plain(q, q, q))
