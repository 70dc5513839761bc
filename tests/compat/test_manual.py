"""The manual's switches run, and reach Foveal. Those that need a stack are in tests/stacks."""

import re
from pathlib import Path

import numpy as np
import pytest

from harness.calls import counted_calls

DOCS = Path(__file__).parents[2] / "docs"


def run(page, heading, **names):
    """The names that the first snippet under the heading defines."""
    section = (DOCS / page).read_text().partition(f"# {heading}\n")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize(
    ("heading", "shape"), [("flash-attn", (2, 256, 8, 64)), ("Transformer Engine", (256, 2, 512))]
)
def test_pytorch_stand_ins(heading, shape):
    with counted_calls() as calls:
        out = run("switching.md", heading)["out"]
    assert (len(calls), out.shape) == (1, shape)
    assert out.isfinite().all()


def test_transformers(tmp_path):
    pytest.importorskip("transformers")
    from hugging_face.models import SHARED, build, tokens

    build("llama", "eager").save_pretrained(tmp_path)
    model = run("transformers.md", "Hugging Face transformers", name=tmp_path)["model"]
    with counted_calls() as calls:
        model(tokens())
    assert len(calls) == SHARED["num_hidden_layers"]


def reaches_foveal(function, *arguments):
    import jax

    return (
        "foveal_forward"
        in jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    )


@pytest.mark.jax
def test_flax():
    linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
    rngs, x = nnx.Rngs(0), np.ones((1, 4, 512), np.float32)
    names = run("jax.md", "In Flax's attention layers", linen=linen, nnx=nnx, rngs=rngs)
    assert reaches_foveal(lambda x: names["in_nnx"](x), x)
    assert reaches_foveal(names["in_linen"].init_with_output, rngs(), x)


@pytest.mark.jax
def test_transformer_engine_for_jax():
    pytest.importorskip("flax")
    import jax

    layer = run("jax.md", "In place of Transformer Engine's JAX API")["layer"]
    qkv = np.ones((3, 1, 4, 8, 64), np.float32)
    assert reaches_foveal(layer.init_with_output, jax.random.key(0), *qkv)
