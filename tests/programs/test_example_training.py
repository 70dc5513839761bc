"""The training example, for a few steps of a tiny model."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import indexer
import plot
import train
from corpus import pack
from harness.ranks import LOOPBACK, share_one_gpu
from model import Model
from optimizer import KeepFloat32

TINY = ["--width", "64", "--layers", "2", "--tokens", "256"]
PNG = b"\x89PNG"


def run(folder, name, *flags):
    data, log = folder / "squares.txt", folder / f"{name}.jsonl"
    data.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(1000)))
    outputs = ["--log", str(log), "--plot", str(folder / f"{name}.png")]
    try:
        train.main([*TINY, "--device", "cpu", "--data", str(data), *outputs, *flags])
    finally:
        torch.set_deterministic_debug_mode("default")  # Undoes --deterministic.
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_command_line_with_the_default_corpus_and_device(tmp_path):
    command = [sys.executable, train.__file__, *TINY, "--steps", "3"]
    outputs = ["--log", str(tmp_path / "new" / "log"), "--plot", str(tmp_path / "plot.png")]
    result = subprocess.run(command + outputs, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert (train.why_not_gpu() or "in bf16") in result.stdout
    assert "tokens/s" in result.stderr
    records = [json.loads(line) for line in (tmp_path / "new" / "log").read_text().splitlines()]
    assert [list(record) for record in records] == [["step", "loss", "max_logit", "threshold"]] * 3
    assert [record["step"] for record in records] == [1, 2, 3]
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


def test_clip_holds_the_max_logit_while_the_model_learns(tmp_path, capsys):
    flags = ["--steps", "60", "--lr", "0.03", "--threshold", "4"]
    free, clipped = run(tmp_path, "free", *flags, "--no-clip"), run(tmp_path, "clipped", *flags)
    assert free[0] == clipped[0] | {"threshold": None}  # the same weights and data
    assert free[-1]["max_logit"] > 12
    assert 3 < clipped[-1]["max_logit"] < 6
    assert clipped[-1]["loss"] < 0.6 * clipped[0]["loss"]

    both = tmp_path / "both.png"
    capsys.readouterr()
    plot.main([str(tmp_path / "free.jsonl"), str(tmp_path / "clipped.jsonl"), "--plot", str(both)])
    mean = sum(record["loss"] for record in clipped[-6:]) / 6
    assert f"QK-Clip at 4): final loss {mean:.4f}" in capsys.readouterr().out
    assert both.read_bytes().startswith(PNG)


def test_fp8_changes_the_loss_a_little(tmp_path):
    plain, fp8 = (run(tmp_path, "run", "--steps", "10", *flag)[-1] for flag in ([], ["--fp8"]))
    assert 0 < abs(fp8["loss"] / plain["loss"] - 1) < 0.01


def test_sparse_is_dense_until_the_indexer_has_warmed_up(tmp_path, monkeypatch):
    monkeypatch.setattr(indexer, "KEPT_KEYS", 4)
    monkeypatch.setattr(indexer, "WARM_UP", 0.5)
    flags = ["--steps", "2", "--tokens", "64"]
    dense, sparse = (run(tmp_path, "run", *flags, *flag) for flag in ([], ["--sparse"]))
    assert sparse[0] == dense[0]
    assert 1e-4 < abs(sparse[1]["loss"] / dense[1]["loss"] - 1) < 0.05


def test_the_indexer_learns_which_keys_attention_weighs(monkeypatch):
    torch.manual_seed(0)
    attention = Model(64, 2).blocks[1].attention
    attention.qkv.weight.data *= 3  # Sharper weights.
    attention.sink.data.fill_(-100)
    layer, x = indexer.SparseAttention(attention, 64), torch.randn(24, 64)
    optimizer = torch.optim.Adam(layer.parameters(), 0.03)
    noted, weigh = [], indexer.selected_weights
    monkeypatch.setattr(
        indexer, "selected_weights", lambda *x, **y: noted.append(weigh(*x, **y)) or noted[-1]
    )
    monkeypatch.setattr(indexer, "LONGEST_DOCUMENT", 24)
    losses = []
    for _ in range(15):
        layer(x, window=None, fp8=False, positions=torch.arange(24), causal=True)
        optimizer.zero_grad()
        layer.indexer_loss.backward()
        optimizer.step()
        losses.append(layer.indexer_loss.item())
    assert all(parameter.grad is None for parameter in attention.parameters())
    assert_close(noted[0].sum(-1), torch.full((24, 1), 2.0))  # Of the attention's own q and k.
    entropy = torch.special.entr(noted[0] / 2).sum().item()
    assert losses[-1] - entropy < 0.2 * (losses[0] - entropy)


def test_a_deterministic_run_repeats(tmp_path, monkeypatch, device):
    def noting_the_switch(*arguments, loss_of=train.loss_of):
        switches.append(torch.are_deterministic_algorithms_enabled())
        return loss_of(*arguments)

    switches, flags = [], ["--steps", "3", "--tokens", "1001", "--device", device]
    monkeypatch.setattr(train, "loss_of", noting_the_switch)
    assert run(tmp_path, "a", *flags, "--deterministic") == run(
        tmp_path, "b", *flags, "--deterministic"
    )
    assert switches == [True] * 6


def launch(processes, *flags):
    """As torchrun does, but with a store that listens on loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())
    settings = os.environ | {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(processes),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "OMP_NUM_THREADS": "1",
    }
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in map(str, range(processes)):
            command, own = (
                [sys.executable, train.__file__, *flags],
                {"RANK": rank, "LOCAL_RANK": rank},
            )
            share_one_gpu(rank, own)
            worker = subprocess.Popen(
                command, env=settings | own, stdout=subprocess.PIPE, text=True
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        printed = [worker.communicate(timeout=300)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0] * processes
    return printed


def test_context_parallel_processes_follow_one_process(tmp_path):
    flags = ["--steps", "12", "--tokens", "301", "--threshold", "2"]
    alone, log = run(tmp_path, "alone", *flags), tmp_path / "shared.jsonl"
    files = ["--data", tmp_path / "squares.txt", "--log", log, "--plot", tmp_path / "shared.png"]
    first, second = launch(2, *TINY, *flags, *files, "--device", "cpu", "--cp", "2")
    assert "Saved" in first
    assert second == ""
    shared = [json.loads(line) for line in log.read_text().splitlines()]
    assert shared == [pytest.approx(record, rel=1e-3) for record in alone]
    assert max(record["max_logit"] for record in alone) > 2


@pytest.mark.gpu
@pytest.mark.parametrize("tp", [1, 2])
def test_context_parallel_processes_follow_one_process_in_bf16(tmp_path, monkeypatch, tp):
    """At the default rate, training amplifies rounding until it hides a lost gradient. At this one
    it stays below the tolerance, which losing the keys' gradients from the other rank passes.
    The order of atomic additions alone would move the loss about as much, hence --deterministic."""
    flags = ["--steps", "30", "--tokens", "1001", "--lr", "0.01", "--threshold", "2"]
    flags += ["--device", "cuda", "--width", str(64 * tp), "--deterministic"]
    monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    alone, log = run(tmp_path, "alone", *flags), tmp_path / "shared.jsonl"
    files = ["--data", tmp_path / "squares.txt", "--log", log, "--plot", tmp_path / "shared.png"]
    launch(2 * tp, *TINY, *flags, *files, "--cp", "2", "--tp", str(tp))
    losses = [json.loads(line)["loss"] for line in log.read_text().splitlines()]
    assert losses == pytest.approx([record["loss"] for record in alone], rel=2.5e-3)
    assert losses[-1] < 0.8 * losses[0]


def test_documents_in_a_pack_do_not_see_each_other_or_the_future():
    torch.manual_seed(0)
    model = Model(64, 2)
    batch = next(pack([b"first document", b"the second one"], 26, seed=0))
    changed = batch.tokens.clone()
    changed[5] += 1
    documents = {"positions": batch.positions, "cu_seqlens": batch.cu_seqlens}
    before, after = (model(tokens, **documents) for tokens in (batch.tokens, changed))
    assert (before != after).any(1).nonzero().flatten().tolist() == list(range(5, 13))


def test_fp32_muon_takes_the_same_steps():
    torch.manual_seed(0)
    gradient = torch.randn(16, 48)
    weights = [torch.zeros_like(gradient, requires_grad=True) for _ in range(2)]
    for weight in weights:
        weight.grad = gradient.clone()
    torch.optim.Muon(weights[:1], lr=1).step()
    with KeepFloat32():
        torch.optim.Muon(weights[1:], lr=1).step()
    assert_close(weights[1], weights[0], rtol=0, atol=0.02)
    assert not torch.equal(weights[1], weights[1].bfloat16().float())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", "0"], "--steps: must be a positive integer, got 0"),
        (["--threshold", "nan"], "--threshold: must be a positive number, got nan"),
        (["--width", "100"], "--width: must be a multiple of 64, got 100"),
        (["--encoding", "klingon"], "--encoding: must be .* got klingon"),
        (["--plot", "curve.txt"], "--plot: must end in .png"),
        (["--data", "no such file"], "no such file does not exist"),
        (["--cp", "2"], "--cp 2 needs 2 process.* torchrun --nproc-per-node 2"),
        (["--cp", "2", "--tp", "2"], "--cp 2 with --tp 2 needs 4 process"),
        (["--sparse", "--layers", "1"], "--sparse needs --tp 1, and --layers 2 or more"),
        (["--log", "."], "cannot write --log"),
        (["--lr", "1e18", "--steps", "20"], "diverged at step"),
    ],
)
def test_bad_flags(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        run(tmp_path, "bad", *flags)
    assert re.search(message, "".join(capsys.readouterr()) + str(stop.value))


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "the 1 key head"), (["--width", "128", "--tokens", "301"], "the 301 tokens, got 2")],
)
def test_tensor_parallel_ranks_must_divide(tmp_path, monkeypatch, flags, message):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match=f"--tp must divide {message}"):
        run(tmp_path, "bad", "--tp", "2", *flags)


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ('{"step": 1}', "line 1 of")])
def test_bad_log(tmp_path, text, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(SystemExit, match=message):
        plot.main([str(tmp_path / "log")])


@pytest.mark.parametrize("in_a_folder", [False, True])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("flag", ["--log", "--plot"])
def test_no_output_overwrites_the_corpus(tmp_path, flag, link, in_a_folder):
    (tmp_path / "data").mkdir()
    output = corpus = tmp_path / "data" / "text.svg"
    corpus.write_text("Some words to learn.")
    if link:
        link(corpus, output := tmp_path / "other.svg")
    data = corpus.parent if in_a_folder else corpus
    with pytest.raises(SystemExit, match=f"{flag} would overwrite"):
        run(tmp_path, "bad", "--steps", "1", "--data", str(data), flag, str(output))
    assert corpus.read_text() == "Some words to learn."


def test_no_plot_overwrites_a_log(tmp_path):
    log = str(tmp_path / "log.svg")
    with pytest.raises(SystemExit, match="--plot would overwrite"):
        run(tmp_path, "bad", "--steps", "1", "--log", log, "--plot", log)
    with pytest.raises(SystemExit, match="--plot would overwrite"):
        plot.main([log, "--plot", log])


@pytest.mark.parametrize(
    ("architecture", "chosen"),
    [("gfx1100", "cpu"), ("gfx908:sramecc+:xnack-", "cpu"), ("gfx942:sramecc+:xnack-", "cuda")],
)
def test_an_amd_gpu_is_chosen_only_if_foveal_runs_on_it(monkeypatch, architecture, chosen):
    properties = SimpleNamespace(name="AMD", major=9, minor=0, gcnArchName=architecture)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert train.choose_device(None) == chosen
