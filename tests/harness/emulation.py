"""A process in which the machine of tests/emulation stands in for the GPUs' runtimes and compilers.

All of Foveal runs there as it would on those GPUs, but over the memory of CPU tensors.
"""

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from foveal import _core

COMPILER = "clang++-19"
HIP_HEADER = Path("/usr/include/hip/hip_runtime_api.h")
GPUS = {
    **{name: _core.FIRST_ROCM_DEVICE + n for n, name in enumerate(["gfx1100", "gfx942", "gfx90a"])},
    **{name: n for n, name in enumerate(["sm_80", "sm_89", "sm_75", "second sm_80"])},
}

_ROOT = Path(__file__).parents[2]
_SOURCES = _ROOT / "tests" / "emulation"
# NVRTC takes its older name, so that PyTorch can still load its own.
_NAMES = ("libamdhip64.so.7", "libhiprtc.so.7", "libcuda.so.1", "libnvrtc.so.12")
_AS_IN_HIPRTC = "Version GetErrorString CreateProgram DestroyProgram CompileProgram GetProgramLog"
_NVRTC = {name: name for name in [*_AS_IN_HIPRTC.split(), "GetProgramLogSize"]}
_NVRTC |= {"GetCUBIN": "GetCode", "GetCUBINSize": "GetCodeSize"}


def build(folder):
    """This also checks Foveal's declarations of HIP against its headers."""
    flags = [COMPILER, "-std=c++20", "-fPIC", f"-I{_ROOT / 'src'}"]
    flags += [f'-DEMULATION_COMPILER="{COMPILER}"', f'-DEMULATION_SOURCES="{_SOURCES}"']
    subprocess.run([*flags, "-O2", "-c", _SOURCES / "machine.cpp"], cwd=folder, check=True)
    rest = [_SOURCES / name for name in ("cuda.cpp", "hip.cpp", "program.cpp")]
    aliases = [f"-Wl,--defsym=nvrtc{name}=hiprtc{same}" for name, same in _NVRTC.items()]
    command = [*flags, "-shared", "machine.o", *rest, *aliases, "-o", "emulation.so"]
    subprocess.run(command, cwd=folder, check=True)
    for name in _NAMES:
        (folder / name).symlink_to("emulation.so")


def _load(folder):
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["FOVEAL_LOG"] = "1"
    ctypes.CDLL(str(folder / "emulation.so"))
    assert _core.compiler_version() == "NVRTC 12.99"  # Before PyTorch loads the real one.


@contextlib.contextmanager
def process(folder):
    """Its standard error goes to a file of that name in the folder, which build() has filled."""
    environment = {"LD_LIBRARY_PATH": str(folder), "FOVEAL_CACHE_DIR": str(folder / "cache")}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load, (folder,)) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(int).result()
        yield pool


def moved(value, device):
    """Arguments of the C++ library, with each tensor described as if it were on that device."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(moved(x, device) for x in value)
    if isinstance(value, dict):
        return {name: moved(x, device) for name, x in value.items()}
    if not hasattr(value, "data_ptr"):
        return value
    dtype = _core.DType[str(value.dtype).removeprefix("torch.")]
    return value.data_ptr(), dtype, device, value.shape, value.stride()


def _library_on(device):
    def moving(function):
        return lambda *arguments: function(*moved(arguments, device))

    class Problem(_core.Problem):
        __init__ = moving(_core.Problem.__init__)
        forward = moving(_core.Problem.forward)
        backward = moving(_core.Problem.backward)

    functions = "addressable", "indexer_workspace_bytes", "run_indexer"
    return SimpleNamespace(
        Problem=Problem, DType=_core.DType, **{x: moving(getattr(_core, x)) for x in functions}
    )


def on_gpu(gpu, function, *arguments):
    """Within that process: calls a function for which all CPU tensors are on the GPU."""
    import pytest

    from foveal.torch._operator import indexer, launch

    device = GPUS[gpu]
    with (
        mock.patch.multiple(launch, _core=_library_on(device), _device_number=lambda _: device),
        mock.patch.object(indexer, "_core", launch._core),
    ):
        try:
            function(*arguments)
        except pytest.fail.Exception as failure:  # It cannot be pickled.
            raise AssertionError(str(failure)) from None
