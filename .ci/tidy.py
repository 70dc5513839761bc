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

from foveal import _core

KERNELS = Path("src/gpu")
EVERY_OPTION = "-softcap-alibi-dropout-bias32"
# Of each pass: on Hopper the plainest variant and one with every option, and a portable one.
VARIANTS = {
    "sm_90a": (
        r"plan(-ring|-mask|-select)?|(forward|dk_dv)-64x64-bf16-mask"
        r"|[a-z]+-bf16(-bias|-fp8)?|[a-z_]+-64x64-bf16|dbias-64x64-bf16-bias"
        r"|(forward|dq|dk|dv|precise_dq)-512x512-bf16|forward-576x512-bf16-latent"
        r"|forward-64x64-bf16-strips"
        rf"|forward-128x128-bf16-fp8|forward-256x256-bf16{EVERY_OPTION}-ring-raw"
        rf"|(dq|dk_dv|dbias)-256x256-bf16{EVERY_OPTION}-ring-decoded"
        r"|(top_keys|key_lists)-bf16-select|dk_dv-64x64-bf16-select"
        r"|(dq|dk)-512x512-bf16-select-latent|(stored_dq|dk_dv)-128x128-bf16"
        rf"|dk_dv-192x128-bf16{EVERY_OPTION}-ring-decoded"
    ),
    "sm_80": rf"(forward-64x64-bf16{EVERY_OPTION}-decoded-raw|dq_dk_dv-64x64-bf16{EVERY_OPTION}"
    rf"|(dq|dk_dv|dbias)-64x64-bf16{EVERY_OPTION}-decoded-mask"
    r"|(forward|precise_dq|dk_dv)-64x64-bf16-select)",
}

DEVICE_FLAGS = [
    # In CUDA mode this check objects to constructors that the compiler itself generated.
    *("--checks=-modernize-use-equals-default", "--"),
    # Clang does not read inline PTX, so an architecture that its older versions know will do.
    *("-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_80", "-nocudainc", "-nocudalib"),
    *("-std=c++20", "-Wall", "-Wextra", "-Wno-unknown-cuda-version", "-Wno-missing-braces"),
    *("-include", ".ci/cuda_builtins.h", f"-I{Path('src').resolve()}"),
]
# tests/harness/emulation.py builds these files.
EMULATION_FLAGS = (
    *("-std=c++20", "-Isrc", "-iquotetests/emulation"),
    *('-DEMULATION_COMPILER=""', '-DEMULATION_SOURCES=""'),
)


def host_groups(build: str) -> dict[tuple[str, ...], list[Path]]:
    """The files of each folder that share their flags. All of src/gpu counts as one folder."""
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
        folder = KERNELS if path.is_relative_to(KERNELS) else path.parent
        flags = *words[1 : words.index("-o")], f"-iquote{folder.resolve()}"
        groups.setdefault(flags, []).append(path)
    return groups


def joined(paths: list[Path]) -> str:
    """As one file. Most of clang-tidy's time goes to the headers, which it then reads once."""
    lines: list[str] = []
    for path in paths:
        included = {line for line in lines if line.startswith("#include")}
        lines += (line for line in path.read_text().splitlines() if line not in included)
    return "\n".join(lines)


def device_jobs() -> list[list[str]]:
    jobs = []
    for target, pattern in VARIANTS.items():
        for variant in filter(re.compile(pattern).fullmatch, _core.variants(target)):
            file, options = _core.program(variant, target)
            defines = [option for option in options if option.startswith("-D")]
            jobs.append([f"src/{file}", *DEVICE_FLAGS, *defines])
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
            print(f"clang-tidy: checking {paths[0]} to {paths[-1]} in halves", flush=True)
            half = len(paths) // 2
            return each_passes(flags, paths[:half]) + each_passes(flags, paths[half:])
        return [passes([str(paths[0]), "--", *flags])]

    groups = host_groups(build)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        host = pool.map(each_passes, groups, groups.values())
        device = pool.map(passes, device_jobs())
        results = [*(result for group in host for result in group), *device]
    print(f"clang-tidy: {sum(results)} of {len(results)} translation units are clean")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
