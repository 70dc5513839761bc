"""The portable back end on a GPU. `pytest --portable` gives it all other GPU tests too."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from foveal import _core, _warm
from foveal.torch import attention
from harness import kernels
from harness.accuracy import assert_accurate
from harness.case import make_inputs
from harness.tables import bias as bias_tables
from harness.tables import plain as tables
from harness.torch_front import differentiate, poisoned


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("each", [*tables.SANITIZED, *bias_tables.SANITIZED], ids=lambda x: x.name)
def test_each_kernel(each):
    inputs = make_inputs(each, "cuda")
    with poisoned():
        results = differentiate(each, inputs, partial(attention, backend="portable"))
    assert_accurate(each, inputs, results)


_ONES = {"torch": "torch.ones(8, 1, 64).half().cuda()", "jax": "jax.numpy.ones((8, 1, 64), 'f2')"}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("front", ["torch", pytest.param("jax", marks=pytest.mark.jax)])
def test_a_call_uses_the_kernels_of_its_back_end(front, backend, tmp_path, monkeypatch):
    """With None, this also shows that --portable reaches other processes."""
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    script = f"import {front}; from foveal.{front} import attention; x = {_ONES[front]}; "
    script += f"assert (attention(x, x, x, backend={backend!r}) == 1).all()"
    subprocess.run([sys.executable, "-c", script], check=True)
    before = _core.compilations()
    target = kernels.target(portable=backend is not None)
    _core.warm("forward-64x64-fp16" + "-short" * (target == "sm_90a"), target)
    assert _core.compilations() == before


_TRACED = """
import torch
from foveal import _core
from foveal.torch import attention

backends = []
_core.Problem = lambda inputs, options, ring_step: backends.append(options.backend)
with torch._subclasses.FakeTensorMode():
    for device in ("cuda", "cpu", "meta"):
        x = torch.empty(8, 1, 64, dtype=torch.bfloat16, device=device)
        attention(x, x, x)
assert backends == ["portable", None, None], backends
"""


def test_the_option_reaches_traced_calls_on_a_gpu_alone():
    paths = [str(Path(__file__).parents[1] / "portable_site"), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-c", _TRACED], env=environment, check=True)


@pytest.mark.parametrize(
    "target", ["sm_80", "sm_89", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950"]
)
def test_every_call_has_kernels_that_fit(target):
    """A variant is listed only if it fits the target's shared memory."""
    plain = [name for name in _core.variants(target) if re.fullmatch(r"forward-\w+-bf16", name)]
    passes = {}
    for name in _core.variants(target):
        own, _, family = name.partition("-")
        passes.setdefault(family, set()).add(own)
    for name in _core.variants():
        own, _, family = name.partition("-")
        only_on_hopper = re.search("ring|fp8|narrow|short|tall|strips|latent|raw|select", name)
        if own == "forward" and not only_on_hopper:
            sizes = map(int, family.partition("-")[0].split("x"))  # Hopper has more of them.
            held = _warm.for_head_sizes(plain, [tuple(sizes)])[0].split("-")[1]
            family = f"{held}-{family.partition('-')[2]}"
            for found in (passes[family], passes[f"{family}-select"]):
                assert {"forward", "dq", "precise_dq"} <= found
                assert "dk_dv" in found or {"dk", "dv"} <= found
                assert ("dbias" in found) == ("bias" in family)


@pytest.mark.parametrize("target", ["sm_75", "sm_80a", "sm_080", "gfx1100", "80", ""])
def test_other_targets_are_refused(target):
    with pytest.raises(
        ValueError, match=f"the target is {target}; expected NVIDIA's sm_80 or later"
    ):
        _core.variants(target)
