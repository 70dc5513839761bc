"""Five steps of real MaxText on packed rows, against `attention=dot_product` in float32."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny_maxtext import MODELS, arguments, run

MLP = {"embed_mlp", "mlp_embed"}
OUT = {"heads_kv_embed_attn"}
QKV = {"embed_attn_q_heads_kv", "embed_attn_kv_heads_kv_head_dim"}
LATENT = {"q_lora_q_heads_kv", "kv_lora_kv_heads_kv_head_dim"}
# By their kernels' axes. All of gpt-oss's MLPs are routed experts.
OVERLAPPED = {
    "llama": {"disabled": set(), "mlp": MLP, "full": MLP | QKV | OUT},
    "gpt-oss": {"disabled": set(), "mlp": set(), "full": QKV | OUT},
    "kimi": {"disabled": set(), "mlp": MLP, "full": MLP | LATENT | OUT},
}
SEQUENCE_PARALLEL = {"ici_tensor_sequence_parallelism": 2}
USP = {
    "context_parallel_strategy": "usp",
    "ici_context_parallelism": 2,
    "ici_context_usp_ulysses_parallelism": 2,
}


def matching(model, both=None, **keys):
    """The compiled step, once its losses, gradient norms and max logits are the reference's."""
    actual = run(model, attention="foveal", **both or {}, **keys)
    expected = run(model, **both or {})
    assert "foveal_backward" in actual.program
    assert "foveal_backward" not in expected.program
    assert actual.metrics.keys() == expected.metrics.keys()
    for name, values in expected.metrics.items():
        print(model, keys, name, f"differs by {abs(actual.metrics[name] - values).max():.1e}")
        np.testing.assert_allclose(actual.metrics[name], values, rtol=0, atol=1e-5, err_msg=name)
    return actual.program


def operations(program, kind):
    """The source scope of each instruction of this kind."""
    return re.findall(rf' {kind}(?:-start)?\(.*op_name="([^"]*)"', program)


def overlapped(program):
    """The projections that have `ppermute`s. Each has them in both passes."""
    forward, backward = set(), set()
    for scope in operations(program, "collective-permute"):
        if scope.endswith("/ppermute"):
            projection = re.search(r"foveal_(\w+)", scope)
            (backward if "transpose(" in scope else forward).add(projection and projection[1])
    if forward & QKV:  # They all-gather the same input, and XLA merges those transfers.
        forward |= QKV
    assert forward == backward
    return forward


def forward_launches(program):
    return program.count('custom_call_target="foveal_forward"')


@pytest.mark.parametrize("model", MODELS)
def test_plain(model):
    matching(model)


def test_qk_clip_acts_on_foveals_max_logits():
    peaks = run("kimi", attention="foveal").metrics["learning/max_logits"]
    assert peaks[0] > 1.2 * peaks[1]


@pytest.mark.parametrize(
    ("model", "strategy", "keys", "collective"),
    [
        ("llama", "ring", {"context_parallel_reorder_strategy": "striped"}, "collective-permute"),
        ("llama", "ulysses", {"context_parallel_load_balance": False}, "all-to-all"),
        ("llama", "ring", {"shard_mode": "explicit"}, "collective-permute"),
        ("kimi", "all_gather", {}, "collective-permute"),
        ("gpt-oss", "usp", {"ici_context_usp_ulysses_parallelism": 2}, "all-to-all"),
    ],
)
def test_context_parallelism(model, strategy, keys, collective):
    devices = 2 if strategy == "usp" else 4
    program = matching(
        model, context_parallel_strategy=strategy, ici_context_parallelism=devices, **keys
    )
    assert any("attend_across_devices" in scope for scope in operations(program, collective))


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("kimi", {}),
        ("gpt-oss", {"context_parallel_strategy": "ring", "ici_context_parallelism": 4}),
        ("llama", USP),
        ("llama", {"ici_context_parallelism": 4, "shard_mode": "explicit"}),
    ],
    ids=["kimi", "gpt-oss-ring", "llama-usp", "llama-explicit"],
)
def test_the_pad_id_inside_a_text(model, keys):
    matching(model, {"packing": False, "holes": True}, **keys)


@pytest.mark.parametrize("mode", ["disabled", "mlp", "full"])
@pytest.mark.parametrize("model", MODELS)
def test_overlap(model, mode):
    program = matching(model, foveal_overlap=mode, **SEQUENCE_PARALLEL)
    assert overlapped(program) == OVERLAPPED[model][mode]


def test_remat_keeps_the_context_beside_context_parallelism_and_overlap():
    keys = {"foveal_overlap": "full", "ici_context_parallelism": 2, **SEQUENCE_PARALLEL}
    keys |= {"context_parallel_strategy": "ulysses", "remat_policy": "minimal_with_context"}
    assert forward_launches(matching("llama", **keys)) == 1
    assert forward_launches(run("llama", attention="foveal").program) == 2


def test_pipeline_stages_with_fused_projections():
    both = {"ici_pipeline_parallelism": 2, "num_pipeline_microbatches": 2, **SEQUENCE_PARALLEL}
    program = matching(
        "llama", both | {"fused_mlp": True, "fused_qkv": True}, foveal_overlap="full"
    )
    fused = {"embed_num_activations_mlp", "embed_attn_heads_kv"}
    assert overlapped(program) == fused | OUT | {"mlp_embed", None}  # None: between the stages.


def test_qwix_quantises_the_overlapped_projections():
    keys = {"quantization": "int8", "use_qwix_quantization": True, **SEQUENCE_PARALLEL}
    actual = run("llama", attention="foveal", foveal_overlap="full", **keys)
    assert overlapped(actual.program) == OVERLAPPED["llama"]["full"]
    gemms = [line for line in actual.program.splitlines() if " dot(" in line]
    own = [line for line in gemms if re.search(r"foveal_(embed|mlp|heads)", line)]
    assert any("transpose(" in line for line in own)
    assert all(" = s32[" in line for line in own)
    # Each device scales its own shards, so only the size of the rounding errors is comparable.
    for name, values in run("llama").metrics.items():
        np.testing.assert_allclose(actual.metrics[name], values, rtol=0.02, err_msg=name)


def test_the_manuals_command(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/maxtext.md").read_text()
    command = re.search(r"^python (-m foveal run .*) \S+\.yml (.*)$", manual, re.MULTILINE)
    metrics = tmp_path / "metrics.json"
    settings = arguments("llama", metrics_file=metrics, prng_impl="threefry2x32")
    words = [*command[1].split(), *settings, *command[2].split()]
    subprocess.run([sys.executable, *words], check=True, cwd=tmp_path, timeout=600)
    losses = [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]
    np.testing.assert_allclose(losses, run("llama").metrics["learning/loss"], rtol=0, atol=1e-5)


def test_ahead_of_time_compilation(tmp_path):
    """For a GPU's topology, MaxText compiles for the devices that it finds."""
    keys = {"compile_topology": "a3", "compile_topology_num_slices": 1}
    settings = arguments("llama", attention="foveal", compiled_trainstep_file="step", **keys)
    command = "-m", "foveal", "run", "-m", "maxtext.trainers.pre_train.train_compile"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run(
        [sys.executable, *command, *settings],
        check=True,
        cwd=tmp_path,
        env=environment,
        timeout=600,
    )
    assert b"foveal_backward" in (tmp_path / "step").read_bytes()
