"""Small models of each family with random weights, and the batches that they are tested on."""

import itertools

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import foveal.compat.transformers  # noqa: F401

VOCABULARY = 50
SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # Scores of about 1, so that one wrong key shows.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
UNGROUPED = {"num_key_value_heads": 4}
WINDOW = {"sliding_window": 4}
CHUNKS = {"attention_chunk_size": 4, "no_rope_layer_interval": 2}
FAMILIES = {
    "gpt_oss": GROUPED | WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "llama": GROUPED,
    "mistral": GROUPED | WINDOW,
    "qwen2": GROUPED | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": GROUPED,
    "gemma2": GROUPED | WINDOW | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "llama4_text": GROUPED | CHUNKS | {"moe_layers": [], "intermediate_size_mlp": 32},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
    },
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
}
ENCODERS = ("bert", "modernbert")
DECODERS = [family for family in FAMILIES if family not in ENCODERS]

LENGTHS = [[5, 1, 7], [9, 4]]  # The documents of a packed batch.
PADDING = {
    "right": ["1111111111111", "1111111100000"],
    "left": ["0000011111111", "0111111111111"],
    "holes": ["1110011111011", "0011111011100"],
}


def build(family, implementation="foveal", **settings):
    config = transformers.AutoConfig.for_model(
        family, **SHARED | FAMILIES.get(family, UNGROUPED) | settings
    )
    torch.manual_seed(0)
    kind = AutoModelForMaskedLM if family in ENCODERS else AutoModelForCausalLM
    model = kind.from_config(
        config, attn_implementation=implementation, experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        # A sink near zero, or a bias of zero, would hide mistakes.
        if name.endswith(("sinks", "bias")):
            torch.nn.init.normal_(parameter, std=2.0 if name.endswith("sinks") else 0.2)
    return model


def tokens():
    return torch.randint(1, VOCABULARY, (2, 13), generator=torch.Generator().manual_seed(1))


def padding(name):
    return torch.tensor([[int(flag) for flag in row] for row in PADDING[name]])


def positions(lengths=LENGTHS):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])


def documents(x, lengths=LENGTHS):
    """Each document of a `[B, S]` tensor, as a batch of its own."""
    rows = zip(x, lengths, strict=True)
    return [part[None] for row, sizes in rows for part in row[: sum(sizes)].split(sizes)]


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reads, self.shapes = 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.reads += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero")
        self.shapes.add(getattr(result, "shape", ())[-2:])
        return result


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def assert_near(actual, expected):
    """Within fp32's rounding of the largest value; one wrong key is a thousand times as much."""
    largest = max(x.abs().max().item() for x in expected.values())
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * largest)


attend = transformers.AttentionInterface()["foveal"]

OFFSETS = torch.tensor([0, *itertools.accumulate(itertools.chain(*LENGTHS))], dtype=torch.int32)
ALL_ONES = torch.ones(2, 13, dtype=torch.int64)
PACKINGS = {
    "positions": {"use_cache": False},
    "positions and a cache": {"use_cache": True},
    "positions and an all-ones mask": {"attention_mask": ALL_ONES},
    "offsets": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
}


def differentiate(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    return {"logits": logits}, gradients(model, (logits * weights.to(logits.device)).sum())


def assert_same_training(ours, logits, eager, expected):
    results = differentiate(ours, logits), differentiate(eager, expected)
    for actual, wanted in zip(*results, strict=True):
        assert_near(actual, wanted)


def one_by_one(model, lengths=LENGTHS):
    return torch.cat([model(ids).logits[0] for ids in documents(tokens(), lengths)])
