"""TRL's supervised fine-tuning of a small gpt-oss takes the step that eager attention takes."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer
from trl.trainer.async_grpo_trainer import TreeRow, unpad_tree

from harness.calls import counted_calls
from harness.ranks import run_ranks
from harness.trainer import SETTINGS, context_parallel_ranks
from hugging_face.models import (
    SHARED,
    VOCABULARY,
    assert_near,
    assert_same_training,
    build,
    documents,
    tokens,
)

MANUAL = Path(__file__).parents[3] / "docs/transformers.md"
LAYERS = SHARED["num_hidden_layers"]
TEXTS = [{"input_ids": ids[0].tolist()} for ids in documents(tokens(), [[5, 8], [9, 4]])]
# A router's loss depends on how the tokens are spread over rows and ranks.
SFT = SETTINGS | {"router_aux_loss_coef": 0.0, "max_length": 16}


def tokenizer():
    words = models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0")
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), pad_token="w0", eos_token="w1"
    )


def step_of(model):
    before = dict(build("gpt_oss").named_parameters())
    return {name: (x - before[name]).detach() for name, x in model.named_parameters()}


def train(implementation, **settings):
    model = build("gpt_oss", implementation)
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(folder, **SFT | settings)
        data = Dataset.from_list(TEXTS)
        trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer())
        loss = trainer.train().training_loss
    return step_of(model), loss


def assert_same(actual, expected):
    assert_near(actual[0], expected[0])
    assert actual[1] == pytest.approx(expected[1], rel=1e-5)


@pytest.fixture(scope="module")
def eager():
    return train("eager")


@pytest.mark.parametrize("settings", [{}, {"padding_free": True}, {"packing": True}], ids=str)
def test_padded_and_packed_batches(eager, settings):
    settings = settings | ({"max_length": None} if "padding_free" in settings else {})
    with counted_calls() as calls:
        assert_same(train("foveal", gradient_checkpointing=True, **settings), eager)
    assert len(calls) == 2 * LAYERS


def test_selective_checkpointing_keeps_attention(eager):
    selective = {"gradient_checkpointing_kwargs": {"selective": True}}
    with counted_calls() as calls:
        assert_same(train("foveal", gradient_checkpointing=True, **selective), eager)
    assert len(calls) == LAYERS


def test_a_row_that_grpo_packs_as_a_tree():
    prompt, turn = [5, 6, 7, 8, 9, 10], [11, 12, 13]
    samples = [[*prompt, 20, 21], [*prompt, *turn, 22, 23], [*prompt, *turn, 24], [30, 31, 32]]
    row = TreeRow()
    for ids in samples:
        zeros = np.zeros(len(ids), np.int64)
        row.add(
            {"input_ids": np.array(ids), "completion_mask": zeros + 1, "old_log_probs": zeros}
            | {"sampling_mask": zeros[:0], "sampling_mask_counts": zeros, "advantage": 1.0}
            | dict.fromkeys(("sampler_ids", "sampler_log_probs"), np.zeros((len(ids), 0)))
            | {"group_id": 0}
        )
    packed = {name: x[None] for name, x in row.pack().items()}
    assert packed["input_ids"].numel() < sum(map(len, samples))
    ours, eager = build("gpt_oss"), build("gpt_oss", "eager")
    logits = ours(packed["input_ids"], None, packed["position_ids"], **unpad_tree(packed)).logits
    expected = torch.cat([eager(torch.tensor([ids])).logits[0, :-1] for ids in samples])
    assert_same_training(ours, logits[0, packed["token_index"][0]], eager, expected)


def test_the_manuals_launcher(eager, tmp_path):
    build("gpt_oss", "eager").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("\n".join(map(json.dumps, TEXTS)))
    line = re.search(r"^python (-m foveal run -m trl.*) \.\.\.$", MANUAL.read_text(), re.MULTILINE)
    flags = SFT | {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "trained"}
    flags |= {"report_to": "none", "dtype": "float32"}
    flags["model_init_kwargs"] = json.dumps({"experts_implementation": "eager"})
    command = [*shlex.split(line[1]), *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True)
    assert_near(step_of(AutoModelForCausalLM.from_pretrained(tmp_path / "trained")), eager[0])


SCRIPT = """
import argparse, os, torch
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--attn_implementation")
settings = vars(parser.parse_args()) | {"experts_implementation": "eager"}
model = AutoModelForCausalLM.from_pretrained("model", **settings)
logits = model(torch.load("tokens.pt")).logits.detach()
torch.save((model.config._attn_implementation, logits), os.environ["RANK"] + ".pt")
"""


def test_the_manuals_launcher_under_torchrun(tmp_path):
    model = build("gpt_oss", "eager")
    model.save_pretrained(tmp_path / "model")
    torch.save(tokens(), tmp_path / "tokens.pt")
    (tmp_path / "train.py").write_text(SCRIPT)
    line = re.search(r"^torchrun (.* -m foveal run .*) \.\.\.$", MANUAL.read_text(), re.MULTILINE)
    # A rendezvous through a file, since torchrun's own store listens on every interface.
    settings = os.environ | {
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_CONF": "store_type=file",
        "PET_RDZV_ENDPOINT": str(tmp_path / "store"),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    command = [Path(sys.executable).with_name("torchrun"), *line[1].replace("8", "2").split()]
    subprocess.run(command, cwd=tmp_path, env=settings, check=True, timeout=600)
    for rank in range(2):
        implementation, logits = torch.load(tmp_path / f"{rank}.pt")
        assert implementation == "foveal"
        torch.testing.assert_close(logits, model(tokens()).logits)


def context_parallelism():
    expected = train("eager")
    for settings in ({}, {"padding_free": True, "max_length": None}):
        with context_parallel_ranks("alltoall") as parallelism:
            assert_same(train("foveal", parallelism_config=parallelism, **settings), expected)


def test_context_parallelism(tmp_path):
    run_ranks(2, "gloo", tmp_path, [context_parallelism])
