"""The benchmark's arithmetic, checks and reports. Nothing here depends on a measured time."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from benchmarks import __main__ as command
from benchmarks import chart, check, contenders, flex, measure, report, timing, workers, workloads
from benchmarks.workloads.problem import Attention, Problem, RefusedError, key_intervals
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask

from foveal import torch as front

PACK = workloads.Workload("pack", (300, 1, 90, 309), True, heads=6, kv_heads=3, dim=16, dim_v=16)
SMALL = {
    "pack": PACK,
    "pack-window": replace(PACK, window=37),
    "batch": replace(PACK, lengths=(384, 384), packed=False),
    "batch-window": replace(PACK, lengths=(520, 520), packed=False, window=256),
}
FULL = replace(SMALL["batch"], causal=False)
EVERYTHING = replace(PACK, window=37, dim_v=8, sink=True, max_logit=True, bias=True)
BIASED = replace(SMALL["batch-window"], sink=True, bias=True)
CROSS = replace(FULL, lengths=(70, 70, 70), key_length=200)
CAPPED = replace(BIASED, softcap=1.5, max_logit=True)
FORMS = {
    "pack-ids": replace(PACK, segment_ids=True),
    "batch-ids": replace(PACK, segment_ids=True, row_length=400, sink=True, max_logit=True),
    "padded": replace(PACK, row_length=320, causal=False),
    "cross": CROSS,
    "decode": replace(CROSS, lengths=(1, 1), forward_only=True, sink=True),
    "softcap": replace(PACK, softcap=1.5),
    "values-in-keys": replace(PACK, values_in_keys=True),
    "window": SMALL["batch-window"],
}


def visible(workload):
    queries, keys = (
        torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        for lengths in (workload.lengths, workload.key_lengths)
    )
    mask = queries[:, None] == keys
    if workload.causal:
        mask = mask.tril()
    return mask if workload.window is None else mask.triu(-workload.window)


def unfused(problem):
    workload = problem.workload

    def forward():
        q, k, v = (x.flatten(0, -3) for x in (problem.q, problem.k, problem.v))
        k, v = (x.repeat_interleave(workload.heads // workload.kv_heads, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * workload.dim**-0.5
        if workload.softcap:
            scores = workload.softcap * (scores / workload.softcap).tanh()
        if workload.bias:
            scores = scores + problem.bias.tile(2 * [workload.tokens // problem.bias.shape[-1]])
        scores = scores.masked_fill(~visible(workload), -torch.inf)
        sink = problem.sink if workload.sink else torch.full((workload.heads,), -torch.inf)
        sinks = sink[:, None, None].expand(-1, workload.tokens, 1)
        p = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        out = torch.einsum("hqk,khd->qhd", p, v).reshape(problem.dout.shape)
        return {"out": out, "max_logit": scores.detach().amax((1, 2))}

    return Attention(problem, forward, workload.sink)


def doubled(problem):
    right = unfused(problem)
    return replace(right, forward=lambda: {"out": 2 * right.forward()["out"]})


def raising(error):
    def prepare(problem):
        raise error

    return prepare


def test_the_deterministic_row_asks_for_it(monkeypatch):
    (row,) = (one for one in workloads.model_workloads() if one.deterministic)
    assert row.name == "llama-8k-deterministic"
    problem = Problem(replace(FULL, deterministic=True), "cpu")
    monkeypatch.setattr("foveal.torch.attention", lambda *_, **options: options["deterministic"])
    assert contenders.foveal(problem).forward() == {"out": True}
    for peer in (contenders.cudnn, contenders.fa2):
        with pytest.raises(RefusedError, match="no deterministic option"):
            peer(problem)


@pytest.mark.parametrize("name", ["pack", "batch"])
def test_dropout_is_checked_against_foveals_mask_and_a_peer_by_its_norms(name):
    problem = Problem(replace(SMALL[name], dropout=0.1), "cpu")
    peers = {
        "foveal": contenders.foveal,
        "foveal-without": unfused,
        "peer": partial(contenders._sdpa_with, backend=SDPBackend.MATH),
        "doubled": doubled,
        "flex": flex.flex,
    }
    statuses = [record["status"] for record in measure.compare(problem, peers, 1).values()]
    # Without a mask, the peer attends across a pack's documents.
    assert statuses == ["ok", "wrong", "wrong" if name == "pack" else "ok", "wrong", "refused"]


def test_the_dropout_and_bias_rows_ask_for_them():
    rows = [(x.name, x.dropout, x.bias) for x in workloads.model_workloads() if x.dropout or x.bias]
    assert rows == [("bias-window-sink", 0, True), ("dropout-2k", 0.1, False)]


def test_a_bias_is_applied_or_refused():
    peers = {name: contenders.GPU_CONTENDERS[name] for name in ("foveal", "fa4", "fa3", "fa2")}
    records = measure.compare(Problem(BIASED, "cpu"), peers | {"sdpa": contenders.sdpa}, 1)
    assert [record["status"] for record in records.values()] == ["ok", *["refused"] * 4]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_problem_is_timed_and_right(name):
    peers = {"foveal": contenders.foveal, "sdpa": contenders.sdpa, "ours": unfused, "bad": doubled}
    records = measure.compare(Problem(FORMS[name], "cpu"), peers, 1)
    statuses = [record["status"] for record in records.values()]
    assert statuses == ["ok", "refused" if name == "softcap" else "ok", "ok", "wrong"]
    assert records["foveal"]["without"] == []
    assert (records["foveal"]["backward_ms"] == 0) == (name == "decode")


@pytest.mark.parametrize(
    ("more", "documents"),
    [
        ({}, {"cu_seqlens": [0, 2, 3, 5]}),
        ({"segment_ids": True}, {"segment_ids": [1, 1, 2, 3, 3]}),
        ({"segment_ids": True, "row_length": 3}, {"segment_ids": [[1, 1, 2], [3, 3, 0]]}),
        ({"row_length": 3}, {"seqlens": [2, 1, 2]}),
    ],
)
def test_foveal_gets_the_form_of_boundaries_that_the_row_names(more, documents):
    _, given = Problem(replace(PACK, lengths=(2, 1, 2), **more), "cpu").in_foveals_form()
    assert {name: x.tolist() for name, x in given.items()} == documents


@pytest.mark.parametrize(
    "bad", [{"key_length": 9}, {"packed": False, "segment_ids": True}, {"row_length": 400}]
)
def test_a_workload_that_the_checker_cannot_follow_is_refused(bad):
    with pytest.raises(ValueError, match=list(bad)[-1]):
        replace(EVERYTHING, **bad)


def test_fa4_gets_every_option_or_refuses(monkeypatch):
    module = SimpleNamespace(
        flash_attn_func=None, flash_attn_varlen_func=lambda *_, **options: (options, "lse")
    )
    monkeypatch.setitem(sys.modules, "flash_attn.cute", module)
    monkeypatch.setattr(os, "environ", {})
    workload = replace(PACK, window=37, softcap=9.0, sink=True)
    problem = Problem(workload, "cpu")
    assert contenders.fa4(problem).forward()["out"] == {
        "learnable_sink": problem.sink,
        "causal": True,
        "deterministic": False,
        "window_size": (37, 0),
        "softcap": 9.0,
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), problem.cu_seqlens),
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), 309),
    }
    repeatable = Problem(replace(PACK, deterministic=True), "cpu")
    assert contenders.fa4(repeatable).forward()["out"]["deterministic"]
    with pytest.raises(RefusedError, match="deterministic window"):
        contenders.fa4(Problem(replace(workload, deterministic=True), "cpu"))
    with pytest.raises(RefusedError, match="one head size"):
        contenders.fa4(Problem(replace(workload, dim_v=8), "cpu"))
    with pytest.raises(RefusedError, match="no softcap"):
        contenders.fa2(problem)


def hanging(problem):
    signal.pause()


def test_a_worker_that_hangs_fails_only_its_own_job(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    jobs = {
        "hangs": (hanging, PACK, 1),
        "runs": (contenders.sdpa, PACK, 300),
        "refuses": (contenders.cudnn, PACK, 300),
        "errs": (len, PACK, 300),
    }
    with workers.compiling(jobs, "cpu", 1) as failures:
        pass
    assert failures == {
        "hangs": "it crashed or timed out in a worker process",
        "errs": "TypeError: object of type 'Problem' has no len()",
    }


@pytest.mark.parametrize("starved", [False, True])
def test_an_unbroken_round_alternates_the_passes_and_counts_its_second_half(monkeypatch, starved):
    durations = iter([9, 9, 9, 9, 1, 3, 2, 4])
    clock, order = [0], []

    class Event(SimpleNamespace):
        def record(self):
            self.at = clock[0]

        def query(self):
            return starved

        def synchronize(self):
            order.append("wait")

        def elapsed_time(self, later):
            return later.at - self.at

    def run(name, *_):
        order.append(name)
        clock[0] += next(durations)
        return {"out": None}

    monkeypatch.setattr(torch.cuda, "Event", Event)
    attention = Attention(Problem(PACK, "cpu"), partial(run, "forward"))
    attention.backward = partial(run, "backward")
    assert timing.Timer(attention).unbroken_round(4) == timing.Round(1.5, 3.5, starved)
    assert order == ["forward", "backward"] * 4 + ["wait"]


def test_random_shapes_repeat_and_cover_every_kind():
    rows = workloads.random_workloads(1, 200)
    assert rows[:20] == workloads.random_workloads(1, 20) != workloads.random_workloads(2, 20)
    sizes = Counter(one.dim for one in rows)
    assert [size for size, _ in sizes.most_common(2)] == [128, 64]
    assert len(sizes) > 15
    assert sizes.keys() <= {*range(16, 257, 8)}
    assert {one.heads // one.kv_heads for one in rows} >= {*range(1, 9)}
    assert len({(one.packed, one.segment_ids, bool(one.row_length)) for one in rows}) == 5
    assert len({(one.causal, one.window is None, one.deterministic) for one in rows}) == 6
    assert max(one.floor_ms() for one in rows) <= 1.2
    assert all(0 < n <= (one.row_length or n) for one in rows for n in one.lengths)


def test_floors():
    floors = {one.name: round(one.floor_ms(), 2) for one in workloads.model_workloads()}
    assert floors == {
        "dense-full-16k": 9.74,
        "llama-8k": 4.87,
        "dense-d64-8k": 2.44,
        "gemma-d256-8k": 4.87,
        "llama-web": 2.23,
        "llama-chat": 0.59,
        "gptoss-full-web": 2.23,
        "gptoss-window-web": 0.42,
        "kimi-mla-web": 5.73,
        "llama-8k-deterministic": 4.87,
        "bias-window-sink": 0.27,
        "dropout-2k": 0.61,
    }
    others = {one.name: one for x in ("breadth", "small") for one in workloads.SUITES[x]()}
    assert len(others) == 18 + 7
    assert round(others["dit-cross"].floor_ms(), 2) == 1.52
    assert round(others["decode-32k"].floor_ms(), 3) == 0.031
    assert others["llama-code-ids"].segment_ids
    assert others["softcap-4k"].softcap == 50


@pytest.mark.parametrize("workload", [*SMALL.values(), FULL, CROSS], ids=[*SMALL, "full", "cross"])
def test_pairs_and_intervals_match_the_mask(workload):
    first, end = key_intervals(workload)
    keys = torch.arange(sum(workload.key_lengths))
    assert torch.equal((keys >= first[:, None]) & (keys < end[:, None]), visible(workload))
    assert workload.visible_pairs() == visible(workload).sum()


@pytest.mark.parametrize(
    "workload", [*SMALL.values(), replace(PACK, causal=False)], ids=[*SMALL, "full-pack"]
)
def test_flex_gets_the_block_mask_that_pytorch_would_build(workload):
    ours = flex.block_mask(workload, "cpu")
    length = workload.token_shape[-1]
    mask = visible(workload)[:length, :length]
    rows = torch.arange(length)
    assert torch.equal(ours.mask_mod(0, 0, rows[:, None], rows), mask)
    theirs = create_block_mask(lambda b, h, q, k: mask[q, k], 1, 1, length, length, device="cpu")
    for mine, expected in zip(ours.as_tuple()[:-1], theirs.as_tuple()[:-1], strict=True):
        torch.testing.assert_close(mine, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "workload",
    [EVERYTHING, FULL, BIASED, CAPPED, CROSS],
    ids=["everything", "full", "bias", "softcap", "cross"],
)
def test_checker_accepts_right_results_and_notices_each_wrong_one(workload):
    problem = Problem(workload, "cpu")
    results = unfused(problem).run()
    checker = check.Checker(problem)
    assert checker.fault(results) is None
    for name, result in results.items():
        assert checker.fault(results | {name: result * 1.001}).startswith(f"{name} is off")
    results["dk"][..., 5, 1, 0] = torch.nan  # In a head that is not sampled.
    assert checker.fault(results) == "dk is not finite"


def test_checker_notices_one_wrong_row_under_bf16_rounding():
    problem = Problem(replace(PACK, lengths=(64,) * 256), "cpu")
    for name in ("q", "k", "v", "dout"):
        setattr(problem, name, getattr(problem, name).detach().bfloat16().requires_grad_())
    batch = (x.unflatten(0, (-1, 64)).transpose(1, 2) for x in (problem.q, problem.k, problem.v))
    out = torch.nn.functional.scaled_dot_product_attention(*batch, is_causal=True, enable_gqa=True)
    results = Attention(problem, lambda: {"out": out.transpose(1, 2).flatten(0, 1)}).run()
    checker = check.Checker(problem)
    assert checker.fault(results) is None
    results["dq"][1000, 0] = 0
    assert "in a run of 32 rows" in checker.fault(results)


def test_checker_takes_the_last_rows_of_a_long_problem(monkeypatch):
    monkeypatch.setattr(check, "_MAX_SCORES", 10_000)
    monkeypatch.setattr(check, "_CHUNK_SCORES", 30_000)
    problem = Problem(EVERYTHING, "cpu")
    results = unfused(problem).run()
    results["dv"][0] = 0
    checker = check.Checker(problem)
    assert checker.fault(results) is None
    results["dv"][-50] = 0
    assert checker.fault(results).startswith("dv is off")


def test_peers_that_refuse_fail_or_err_are_reported_beside_the_rest():
    peers = {
        "fa3": raising(RuntimeError("out of\nmemory")),
        "cudnn": raising(RefusedError("no packing")),
        "flex": doubled,
        "sdpa": contenders.sdpa,
        "foveal": unfused,
    }
    row = measure.comparison(Problem(replace(PACK, sink=True), "cpu"), peers, rounds=2)
    assert {name: record["status"] for name, record in row["contenders"].items()} == {
        "fa3": "failed",
        "cudnn": "refused",
        "flex": "wrong",
        "sdpa": "ok",
        "foveal": "ok",
    }
    assert row["contenders"]["fa3"]["reason"] == "RuntimeError: out of memory"
    assert row["contenders"]["sdpa"]["without"] == ["sink"]
    assert row["contenders"]["foveal"]["without"] == []
    assert len(row["contenders"]["foveal"]["rounds_ms"]) == 2


@pytest.mark.parametrize(
    ("foveal", "peer", "status"),
    [(unfused, doubled, 0), (doubled, unfused, 1), (raising(ValueError("no")), unfused, 1)],
    ids=["peer wrong", "wrong", "raises"],
)
def test_only_foveal_fails_the_command(monkeypatch, tmp_path, capsys, foveal, peer, status):
    rows = [replace(PACK, name=name) for name in ("pack", "later", "x")]
    monkeypatch.setitem(workloads.SUITES, "cpu", lambda: rows)
    monkeypatch.setattr(command, "CPU_CONTENDERS", {"foveal": foveal, "sdpa": peer})
    path = tmp_path / "results.json"
    arguments = ["cpu", "--rows", "p*,later", "--rounds", "1", "--json", str(path)]
    assert command.main(arguments) == status
    results = json.loads(path.read_text())
    assert [row["name"] for row in results["cpu"]["rows"]] == ["pack", "later"]
    output = capsys.readouterr().out
    assert output == report.tables(results) + "\n"


@pytest.mark.parametrize("bad", [["nine"], ["--rows", "nine"], ["--contenders", "nine"]])
def test_a_bad_argument_is_named(capsys, bad):
    with pytest.raises(SystemExit, match="2"):
        command.main(bad)
    assert "'nine'" in capsys.readouterr().err


@pytest.mark.parametrize("bad", ["--seed=1", "--count=0", "--unbroken", "--workers=-1"])
def test_a_flag_that_cannot_apply_is_named(capsys, bad):
    with pytest.raises(SystemExit, match="2"):
        command.main(["cpu", bad])
    assert bad.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_command_draws_from_its_seed_and_skips_what_failed_in_a_worker(monkeypatch, capsys):
    rows = workloads.random_workloads(7, 2)

    @contextmanager
    def compiling(jobs, device, count):
        assert list(jobs) == [("fa4", one) for one in rows]
        yield {("fa4", rows[1]): "it hung"}

    def comparison(problem, contenders, rounds, unbroken):
        assert unbroken
        return {"floor_ms": 1, "contenders": {"fa4": contenders["fa4"](problem)}}

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(command, "installed", lambda: ["fa4"])
    monkeypatch.setattr(command, "GPU_CONTENDERS", {"fa4": lambda _: timed(1, 2)})
    monkeypatch.setattr(command, "_environment", lambda _: {"machine": "A card", "software": ""})
    monkeypatch.setattr(command, "Problem", lambda row, _: SimpleNamespace(workload=row))
    monkeypatch.setattr(workers, "compiling", compiling)
    monkeypatch.setattr(measure, "comparison", comparison)
    command.main(["random", "--seed", "7", "--count", "2", "--unbroken"])
    text = capsys.readouterr().out
    assert "seed 7, under unbroken load" in text
    assert table_cells(text)[0][:2] == [rows[0].name, "1.000 + 2.000"]
    assert f"it hung ({rows[1].name})" in text


def test_the_portable_back_end_is_timed_against_fa2(monkeypatch, tmp_path, capsys):
    backends = set()

    def attention(q, k, v, backend, **options):
        backends.add(backend)
        return real(q, k, v, **options)

    real, measured, path = front.attention, command._measured, tmp_path / "results.json"
    monkeypatch.setattr(front, "attention", attention)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(command, "_environment", lambda _: {"machine": "A card", "software": ""})
    monkeypatch.setattr(command, "_measured", lambda row, _, how: measured(row, "cpu", how))
    monkeypatch.setitem(workloads.SUITES, "models", lambda: [PACK])
    flags = ["--portable", "--contenders", "foveal", "--rounds", "1", "--json", str(path)]
    assert command.main(["models", "--workers", "0", *flags]) == 0
    assert backends == {"portable"}
    (row,) = json.loads(path.read_text())["models"]["rows"]
    assert row["over"] == "fa2"
    with pytest.raises(SystemExit, match="2"):
        command.main(["cpu", *flags])
    assert "--portable takes only" in capsys.readouterr().err


def timed(forward_ms, backward_ms, without=()):
    times = {"forward_ms": forward_ms, "backward_ms": backward_ms, "includes_host_time": False}
    return {"status": "ok", "without": list(without), **times}


def suite(*rows):
    return {"machine": "A card", "software": "PyTorch 2", "rows": list(rows)}


def table_cells(text):
    lines = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line] for line in lines[2:]]


RECORDS = {
    "foveal": timed(1, 2),
    "cudnn": {"status": "refused", "reason": "no packing"},
    "flex": timed(1, 3.5),
    "fa2": timed(2, 4, ["sink"]),
}
COMPARISON = suite(
    {"name": "fastest", "floor_ms": 2.0, "contenders": RECORDS},
    {"name": "named", "floor_ms": 2.0, "contenders": RECORDS, "over": "fa2"},
    {"name": "slower", "floor_ms": 2.0, "contenders": RECORDS | {"fa2": timed(1, 0)}},
    {"name": "alone", "floor_ms": 2.0, "contenders": {"foveal": timed(1, 2)}},
)


def test_comparison_table():
    text = report.tables({"models": COMPARISON})
    times = ["1.000 + 2.000", "refused", "1.000 + 3.500"]
    assert table_cells(text) == [
        ["fastest", *times, "2.000 + 4.000 *", "2.00", "1.50", "1.50 over Flex"],
        ["named", *times, "2.000 + 4.000 *", "2.00", "1.50", "2.00 over FA2"],
        ["slower", *times, "1.000", "2.00", "1.50", "0.33 over FA2"],
        ["alone", "1.000 + 2.000", "", "", "", "2.00", "1.50", ""],
    ]
    assert "on A card" in text
    assert "`*` Timed without" in text
    assert "cuDNN refused: no packing (fastest, named, slower)." in text
    assert "on the 3 of 4 rows" in text
    assert "geometric mean 1.00, from 0.33 to 2.00, quartiles 0.92, 1.50, 1.75." in text
    assert "slower on 1. The worst rows: slower (0.33), fastest (1.50), named (2.00)." in text


def test_overheads_table():
    variants = {"foveal": timed(1, 3), "foveal+sink": timed(1, 3.2), "foveal+stats": timed(0.9, 3)}
    row = {
        "name": "row",
        "contenders": variants,
        "workspace_bytes": {"forward": 1e6, "backward": 6e6},
        "fp32_qkv_bytes": 8e6,
        "forward_host_us": [42.2, 50.8, 30],
    }
    assert table_cells(report.tables({"overheads": suite(row)})) == [
        ["row", "1.000 + 3.000", "+5.0%", "-2.5%", "1.0, 6.0", "0.75", "42, 51, 30"]
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "workload", [x for x in workloads.model_workloads() if not x.bias], ids=lambda x: x.name
)
def test_workspace_is_within_one_fp32_copy_of_the_inputs(workload):
    attention = contenders.foveal(Problem(workload, "cuda"))
    results, forward = measure.with_scratch_bytes(attention.forward)
    _, backward = measure.with_scratch_bytes(partial(attention.backward, results["out"]))
    assert min(forward, backward) > 0
    assert max(forward, backward) <= 4 * workload.qkv_elements


def test_chart_labels_each_bar(tmp_path):
    chart.draw(COMPARISON, tmp_path / "chart.svg")
    labels = [
        text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    ]
    assert [label for label in labels if " ms)" in label] == [
        "1.50 over Flex (3.00 against 4.50 ms)",
        "2.00 over FA2 * (3.00 against 6.00 ms)",
        "0.33 over FA2 (3.00 against 1.00 ms)",
    ]
