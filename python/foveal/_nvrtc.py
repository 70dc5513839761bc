"""Tells the C++ library where NVIDIA's wheels, which the frameworks depend on, put NVRTC."""

import sys
from pathlib import Path

from foveal import _core


def register_wheels() -> None:
    for entry in sys.path:
        for package in ("cu13", "cuda_nvrtc"):
            folder = Path(entry, "nvidia", package, "lib")
            if folder.is_dir():
                _core.add_compiler_folder(str(folder))
