"""Compiled models, and what a training step builds and reads."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from foveal.compat.transformers import attach_qk_clip
from hugging_face.models import (
    PACKINGS,
    PADDING,
    Watch,
    assert_near,
    build,
    padding,
    positions,
    tokens,
)


@pytest.mark.parametrize(
    ("extra", "reads"),
    [({}, 0), (PACKINGS["offsets"], 0), *(({"attention_mask": padding(s)}, 1) for s in PADDING)],
)
def test_training_builds_no_square_mask_and_reads_only_a_padding_mask_once(extra, reads):
    model = build("mistral")
    clip = attach_qk_clip(model)
    with Watch() as watch:
        model(tokens(), position_ids=positions(), labels=tokens(), **extra).loss.backward()
        clip.step()
    assert watch.reads == reads
    assert (13, 13) not in watch.shapes


def test_a_compiled_model_records_for_the_clip_and_builds_no_square_mask():
    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        shapes.update(x.shape[-2:] for x in values if isinstance(x, torch.Tensor))
        calls.append(
            sum("attention" in str(node.target) for node in graph.graph.nodes if node.args)
        )
        return graph

    model, shapes, calls = build("mistral"), set(), []
    clip = attach_qk_clip(model, math.inf)
    batch = {"input_ids": tokens(), "position_ids": positions(), "use_cache": False}
    expected, peaks = model(**batch).logits, clip.step()
    assert_near({"": torch.compile(model, backend=backend)(**batch).logits}, {"": expected})
    assert_near(clip.step(), peaks)
    assert (13, 13) not in shapes
    assert max(calls) == 2, "both layers are in one graph"

    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    for packing in ({}, PACKINGS["offsets"]):
        assert_near({"": model(**batch, **packing).logits}, {"": expected})


def test_layers_that_share_a_compilation_record_their_own_logits():
    torch.compiler.reset()
    model, counter = build("llama", num_hidden_layers=10), CompileCounter()
    clip = attach_qk_clip(model, math.inf)
    model(tokens(), use_cache=False)
    peaks = clip.step()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=counter)
    for current in (clip, None):
        current = current or attach_qk_clip(model, math.inf)
        model(tokens(), use_cache=False)
        assert_near(current.step(), peaks)
    assert counter.frame_count == 1
