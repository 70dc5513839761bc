"""Runs clang-tidy on all host and device C++: tidy.py CLANG_TIDY BUILD_DIRECTORY."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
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
# tests/harness/emulation.py builds these files.
EMULATION_FLAGS = (
    *("-std=c++20", "-Isrc", "-iquotetests/emulation"),
    *('-DEMULATION_COMPILER=""', '-DEMULATION_SOURCES=""'),
)


def host_groups(build: str) -> dict[tuple[str, ...], list[Path]]:
    """The files of each folder that share their flags."""
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    by_file = {Path(entry["file"]).resolve(): entry["command"] for entry in reversed(commands)}
    groups = {("-std=c++20", "-Iinclude"): [Path("examples/cpp/main.cpp")]}
    groups[EMULATION_FLAGS] = sorted(Path("tests/emulation").glob("*.cpp"))
    for path in (
        path for root in ("tests/cpp", "src") for path in sorted(Path(root).rglob("*.cpp"))
    ):
        if path.resolve() not in by_file:
            sys.exit(f"{build} has no command that compiles {path}")
        words = shlex.split(by_file[path.resolve()])
        flags = *words[1 : words.index("-o")], f"-iquote{path.parent.resolve()}"
        groups.setdefault(flags, []).append(path)
    return groups


def joined(paths: list[Path]) -> str:
    """As one file. Most of clang-tidy's time goes to the headers, which it then reads once."""
    lines: list[str] = []
    for path in paths:
        included = {line for line in lines if line.startswith("#include")}
        lines += (line for line in path.read_text().splitlines() if line not in included)
    return "\n".join(lines)


def portable_jobs() -> list[list[str]]:
    """Each file in its first tiling, with every option."""
    table = Path("src/gpu/portable_tilings.cpp").read_text()
    rows = dict(reversed(re.findall(r"Tiling\{Pass::(\w+),([^}]*)\}", table)))
    files = FILE_OF_PASS | {"dk_dv": FILE_OF_OTHER_PASSES, "dq_dk_dv": "fused_gradient.cu"}
    jobs = []
    for name, file in files.items():
        fields = rows[name].replace("kShared", "false").replace("kRegs", "true")
        variant = (
            f"-DFOVEAL_TILING=Pass::{name},{fields}",
            "-DFOVEAL_OPTIONS=true,true,true,4,false,false,true",
        )
        jobs.append([str(KERNELS / "portable" / file), *DEVICE_FLAGS, *variant])
    return jobs


def device_jobs() -> list[list[str]]:
    """The helpers, FP8, and each pass's first tiling and its last, which takes every option."""
    jobs = [[str(path), *DEVICE_FLAGS] for path in sorted(KERNELS.glob("*.cu"))]
    jobs.append([str(KERNELS / "hopper/encode.cu"), *DEVICE_FLAGS])
    tables = Path("src/gpu/hopper_tilings.cpp").read_text()
    fp8 = re.findall(r"kFp8Tilings\{\s*Tiling\{([^}]*)\}", tables)[0].replace("kShared", "false")
    variant = f"-DFOVEAL_TILING={fp8}", "-DFOVEAL_OPTIONS=0,0,0,0,false,true,false"
    jobs.append([str(KERNELS / "hopper/forward.cu"), *DEVICE_FLAGS, *variant])
    rows = re.findall(r"Tiling\{Pass::(\w+),([^}]*)\}", tables)
    for tilings, with_options in ((dict(reversed(rows)), False), (dict(rows), True)):
        for name, fields in tilings.items():
            fields = fields.replace("kShared", "false").replace("kRegs", "true")
            path = KERNELS / "hopper" / FILE_OF_PASS.get(name, FILE_OF_OTHER_PASSES)
            options = "true,true,true,4" if with_options and name != "dq_dk_dv" else "0,0,0,0"
            options = "0,0,0,2" if name == "dbias" and not with_options else options
            options += ",true,false,true" if with_options else ",false,false,false"
            variant = f"-DFOVEAL_TILING=Pass::{name},{fields}", f"-DFOVEAL_OPTIONS={options}"
            jobs.append([str(path), *DEVICE_FLAGS, *variant])
    jobs += portable_jobs()
    if missed := {str(path) for path in KERNELS.rglob("*.cu")} - {job[0] for job in jobs}:
        sys.exit(f"{__file__} does not know how to compile {', '.join(sorted(missed))}")
    return jobs


def main() -> int:
    clang_tidy, build = sys.argv[1:]

    def passes(job: list[str], report: bool = True) -> bool:
        run = subprocess.run([clang_tidy, "--quiet", *job], capture_output=True, text=True)
        if run.returncode != 0 and report:
            print(f"{' '.join(job)}\n{run.stdout}{run.stderr}", flush=True)
        return run.returncode == 0

    def each_passes(flags: tuple[str, ...], paths: list[Path]) -> list[bool]:
        if len(paths) > 1:
            with tempfile.NamedTemporaryFile("w", suffix=".cpp") as whole:
                print(joined(paths), file=whole, flush=True)
                if passes(["--config-file=.clang-tidy", whole.name, "--", *flags], report=False):
                    return [True] * len(paths)
            # Names may clash only once they are joined, so each file has the last word.
            print(f"clang-tidy: checking the files of {paths[0].parent} one by one", flush=True)
        return [passes([str(path), "--", *flags]) for path in paths]

    groups = host_groups(build)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        host = pool.map(each_passes, groups, groups.values())
        device = pool.map(passes, device_jobs())
        results = [*(result for group in host for result in group), *device]
    print(f"clang-tidy: {sum(results)} of {len(results)} translation units are clean")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
