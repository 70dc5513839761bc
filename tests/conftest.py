import atexit
import gc
import importlib.util
import os
import runpy
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("harness")

# JAX shares the card with PyTorch and with other workers, and shards over CPU devices.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
if not torch.cuda.is_available():
    # Optimising XLA's machine code would take a third of the JAX tests' time.
    flags = "--xla_backend_optimization_level=0"
    if importlib.util.find_spec("jaxlib") and version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"  # Compiles in a third of the time.
    os.environ.setdefault("XLA_FLAGS", flags)
    gc.set_threshold(50_000)  # Imports and tracing make many objects. A GPU's memory cannot wait.

collect_ignore = ["stacks"]  # `make test-stacks` runs those.
collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["hugging_face"]


def pytest_addoption(parser):
    parser.addoption(
        "--compile-first",
        action="store_true",
        help="compile the kernels of the selected GPU tests in parallel, before any runs",
    )
    parser.addoption(
        "--portable", action="store_true", help='give every call on a GPU backend="portable"'
    )
    parser.addoption(
        "--initcheck",
        action="store_true",
        help="leave workspace unfilled, so that compute-sanitizer's initcheck can see its faults",
    )


def pytest_configure(config):
    if config.getoption("--portable"):
        folder = Path(__file__).with_name("portable_site")
        paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        runpy.run_path(str(folder / "sitecustomize.py"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(2, torch.get_num_threads() // workers))


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and not torch.cuda.is_available():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(tryfirst=True)  # pytest-xdist starts no test until every worker is past this.
def pytest_collection_finish(session):
    gc.freeze()  # Or each full collection would visit every object of the frameworks.
    atexit.register(gc.unfreeze)  # nanobind would report them as leaks.
    if session.config.getoption("--compile-first"):
        from harness import kernels

        on_gpu = [item for item in session.items if item.get_closest_marker("gpu")]
        given = [item.callspec.params for item in on_gpu if hasattr(item, "callspec")]
        kernels.compile_share(
            [params["case"] for params in given if "case" in params],
            [case for params in given for case in params.get("ring_cases", ())],
        )


def pytest_runtest_call(item):
    """A fault in a kernel fails every later CUDA call: tell those tests from the guilty one."""
    if item.get_closest_marker("gpu"):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            raise pytest.fail.Exception("an earlier test broke CUDA", pytrace=False) from None


def pytest_runtest_teardown(item):
    """Workers share the GPU, so none may keep the memory of its largest test."""
    if item.get_closest_marker("gpu") and torch.cuda.memory_reserved() > 2**32:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def unfilled_workspace(request):
    """initcheck does not see what TMA stores. So results stay filled, and so does the workspace of
    `select` with `v=None`, where Hopper stores its weights that way."""
    if not request.config.getoption("--initcheck"):
        return
    case = getattr(getattr(request.node, "callspec", None), "params", {}).get("case")
    if not (getattr(case, "select", None) and case.values_in_keys):
        monkeypatch = request.getfixturevalue("monkeypatch")
        monkeypatch.setattr("harness.torch_front.fills_workspace", False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
