"""Compiles the GPU kernels of a list of cases. Left to the tests, every worker would compile the
same ones at the same time."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
from torch.profiler import ProfilerActivity, profile

from foveal import _core, _warm
from harness.tables.scores import SCORES

_FORMS = re.compile("-raw|-mask|-select|-narrow|-short|-tall|-strips|-latent")


def target(portable=False):
    """What the GPU tests' kernels are compiled for. Without a GPU, that is Hopper."""
    name = "sm_90"
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        name = (
            card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        )
    forced = portable or "portable_site" in os.environ.get("PYTHONPATH", "")
    return "sm_90a" if name == "sm_90" and not forced else name


def launched_by(call):
    """The names of its kernels."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        call()
        torch.cuda.synchronize()
    return {event.name for event in trace.events()}


def selects_portably(case, in_ring=False):
    """Whether it has a selection that Hopper's kernels do not serve."""
    others = (*SCORES, "bias", "mask", "fp8", "precise", "invariant", "keep_first")
    wide_values = max(case.dims) > 256 and not case.values_in_keys
    return bool(case.select) and (in_ring or wide_values or any(getattr(case, x) for x in others))


@cache
def _head_sizes(dims, fp8, portable, select):
    """Those of the kernels that run a call."""
    ending = r"\d-bf16-select(-latent)?$" if select else r"\d-bf16(-fp8)?$"
    plain = [name for name in _core.variants(target(portable)) if re.search(ending, name)]
    chosen = [name for name in _warm.for_head_sizes(plain, [dims]) if ("-fp8" in name) == fp8]
    return chosen[0].split("-")[1] if chosen else "none"


def _family(portable, case, fp8=False):
    """What the names of a case's kernel variants end in."""
    words = [
        _head_sizes(case.dims, fp8, portable, bool(case.select)),
        "fp16" if case.dtype == torch.float16 else "bf16",
    ]
    words += [name for name in SCORES if getattr(case, name)]
    if case.bias:
        words.append("bias32" if case.bias.float32 else "bias")
    return "-".join(words)


def _families(portable, cases, ring_cases):
    """Without the words "mask" and "select"."""
    family = partial(_family, portable)
    cases = [case.but(fp8=False) if case.fp8 == "block" else case for case in cases]
    families = {*map(family, [*cases, *ring_cases])}
    families |= {f"{family(case)}-ring" for case in ring_cases}
    # With fp8, the forward has variants of its own, and on e4m3 input so has the backward.
    families |= {f"{family(case, True)}-fp8" for case in [*cases, *ring_cases] if case.fp8}
    families |= {f"{family(case, True)}-ring-fp8" for case in ring_cases if case.fp8}
    encoded = [case for case in [*cases, *ring_cases] if isinstance(case.fp8, str)]
    families |= {f"{family(case)}-decoded" for case in encoded}
    families |= {f"{family(case)}-ring-decoded" for case in encoded if case in ring_cases}
    return families


def needed(cases, ring_cases=(), select=False, portable=False):
    """The variants of those with or without a selection, and those that serve every head size."""
    cases, ring_cases = (
        [x for x in some if (bool(x.select), selects_portably(x, in_ring)) == (select, portable)]
        for some, in_ring in ((cases, False), (ring_cases, True))
    )
    if select and not cases + ring_cases:
        return []

    @cache
    def families(raw, masked, precise):
        def fitting(some):
            some = [x for x in some if x.precise >= precise]
            return [x for x in some if x.raw_max_logit >= raw and bool(x.mask) == masked]

        return _families(portable, fitting(cases), fitting(ring_cases))

    return [
        name
        for name in _core.variants(target(portable))
        if not re.search(r"\dx\d", name)
        or (
            ("-select" in name) == select
            and _FORMS.sub("", name).partition("-")[2]
            in families("-raw" in name, "-mask" in name, name.startswith("precise"))
        )
    ]


def compile_share(cases, ring_cases):
    """Under pytest-xdist, each worker takes its own share."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    jobs = [
        (name, target(portable))
        for select, portable in ((False, False), (True, False), (True, True))
        for name in needed(cases, ring_cases, select, portable)
    ]
    jobs = list(dict.fromkeys(jobs))
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // workers)) as pool:
        list(pool.map(lambda job: _core.warm(*job), jobs[worker::workers]))
