"""Runs clang-tidy on all host and device C++: tidy.py CLANG_TIDY BUILD_DIRECTORY."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = Path("src/gpu/kernels")
FILE_OF_PASS = {"forward": "forward.cu", "dq": "query_gradient.cu", "dbias": "bias_gradient.cu"}
FILE_OF_OTHER_PASSES = "key_gradient.cu"

DEVICE_FLAGS = [
    # In CUDA mode this check objects to constructors that the compiler itself generated.
    *("--checks=-modernize-use-equals-default", "--"),
    # Clang does not read inline PTX, so an architecture that its older versions know will do.
    *("-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_80", "-nocudainc", "-nocudalib"),
    *("-std=c++20", "-Wall", "-Wextra", "-Wno-unknown-cuda-version"),
    *("-include", ".ci/cuda_builtins.h", f"-I{Path('src').resolve()}", "-DFOVEAL_FLOAT16=0"),
]


def host_jobs(build: str) -> list[list[str]]:
    sources = [path for root in ("tests", "src") for path in sorted(Path(root).rglob("*.cpp"))]
    example = ["examples/cpp/main.cpp", "--", "-std=c++20", "-Iinclude"]
    return [example, *([str(path), "-p", build] for path in sources)]


def device_jobs() -> list[list[str]]:
    """The helper kernels, and each pass's first tiling and its last, which takes every option."""
    jobs = [[str(path), *DEVICE_FLAGS] for path in sorted(KERNELS.glob("*.cu"))]
    rows = re.findall(r"Tiling\{Pass::(\w+),([^}]*)\}", Path("src/gpu/tilings.cpp").read_text())
    for tilings, with_options in ((dict(reversed(rows)), False), (dict(rows), True)):
        for name, fields in tilings.items():
            fields = fields.replace("kShared", "false").replace("kRegs", "true")
            path = KERNELS / "hopper" / FILE_OF_PASS.get(name, FILE_OF_OTHER_PASSES)
            options = "true,true,true,4" if with_options and name != "dq_dk_dv" else "0,0,0,0"
            options = "0,0,0,2" if name == "dbias" and not with_options else options
            variant = f"-DFOVEAL_TILING=Pass::{name},{fields}", f"-DFOVEAL_OPTIONS={options}"
            jobs.append([str(path), *DEVICE_FLAGS, *variant])
    if missed := {str(path) for path in KERNELS.rglob("*.cu")} - {job[0] for job in jobs}:
        sys.exit(f"{__file__} does not know how to compile {', '.join(sorted(missed))}")
    return jobs


def main() -> int:
    clang_tidy, build = sys.argv[1:]

    def passes(job: list[str]) -> bool:
        run = subprocess.run([clang_tidy, "--quiet", *job], capture_output=True, text=True)
        if run.returncode != 0:
            print(f"{' '.join(job)}\n{run.stdout}{run.stderr}", flush=True)
        return run.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, host_jobs(build) + device_jobs()))
    print(f"clang-tidy: {sum(results)} of {len(results)} translation units are clean")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
