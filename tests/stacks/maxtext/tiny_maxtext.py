"""Tiny configurations of real models, trained by MaxText's own set-up and training step."""

import functools
import os
import tempfile
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.linen import logical_axis_rules
from maxtext.configs import pyconfig, types
from maxtext.trainers.pre_train import train
from maxtext.utils import sharding, train_utils
from maxtext.utils.globals import MAXTEXT_CONFIGS_DIR

import foveal.compat.maxtext  # noqa: F401

# It turns off checkpoints, profiling and all reporting to Google Cloud.
OFFLINE = os.path.join(MAXTEXT_CONFIGS_DIR, "decoupled_base_test.yml")
TINY = {
    "skip_jax_distributed_system": True,
    "enable_tensorboard": False,
    "hardware": "cpu",
    "dataset_type": "synthetic",
    "max_segments_per_seq": 3,
    "override_model_config": True,
    "dtype": "float32",
    "steps": 5,
    "learning_rate_schedule_steps": 5,
    "learning_rate": 3e-3,
    "warmup_steps_fraction": 0.0,
    "max_target_length": 32,
    "vocab_size": 64,
    "base_emb_dim": 32,
    "base_mlp_dim": 48,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "base_num_decoder_layers": 2,
    "sharding_tolerance": 1.0,
}
EXPERTS = {
    "base_moe_mlp_dim": 48,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "sparse_matmul": False,
}
MODELS = {
    "llama": {"model_name": "llama3.1-8b"},
    "gpt-oss": dict(model_name="gpt-oss-20b", sliding_window_size=6, **EXPERTS),
    "kimi": dict(
        model_name="kimi-k2-1t",
        base_num_kv_heads=4,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_nope_head_dim=8,
        qk_rope_head_dim=8,
        v_head_dim=8,
        use_qk_clip=True,
        qk_clip_threshold=2.0,
        **EXPERTS,
    ),
}
OUTPUT = tempfile.TemporaryDirectory()


class Run(NamedTuple):
    metrics: dict  # Each has a value for every step.
    program: str  # The compiled training step.


def arguments(model, **keys):
    keys = TINY | MODELS[model] | {"base_output_directory": OUTPUT.name} | keys
    return [OFFLINE, *(f"{name}={value}" for name, value in keys.items())]


def configure(model, config_class=types.MaxTextConfig, **keys):
    # `pyconfig.initialize` would write each error to /dev/termination-log.
    words = ["", *arguments(model, **keys)]
    if config_class is types.RLConfig:  # It lacks some of pre-training's keys, and is never run.
        known = [word for word in words[2:] if word.split("=")[0] in config_class.model_fields]
        words = ["", os.path.join(MAXTEXT_CONFIGS_DIR, "post_train/rl.yml"), *known]
    return pyconfig.HyperParameters(pyconfig._initialize_pydantic(words, config_class))


@functools.cache
def run(model, holes=False, **keys):
    """With `holes`, an eighth of the vocabulary counts as the pad id."""
    config = configure(model, **keys)
    jax.config.update(
        "jax_remove_size_one_mesh_axis_from_type", config.remove_size_one_mesh_axis_from_type
    )
    _, _, shardings, _, mesh, _, _, loader, _, _, state = train_utils.setup_train_loop(config, None)
    graph, state = nnx.split(state)
    parameters, shardings = sharding.maybe_update_params_sharding_with_opt(config, shardings)
    step, _ = train_utils.jit_train_and_eval_step(
        config, graph, mesh, state, shardings, train.train_step, params_shardings=parameters
    )
    history = []
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        batch = dict(loader.load_next_batch())
        if holes:
            batch["inputs_segmentation"] = np.int32(np.asarray(batch["inputs"]) % 8 != 0)
        batch = jax.device_put(batch, sharding.get_input_data_sharding(config, mesh))
        compiled = step.lower(state, batch).compile()
        for _ in range(config.steps):
            state, metrics = compiled(state, batch)
            history.append(jax.device_get(metrics["scalar"]))
    names = {"learning/loss", "learning/raw_grad_norm", "learning/max_logits"} & set(history[0])
    return Run({name: np.array([x[name] for x in history]) for name in names}, compiled.as_text())
