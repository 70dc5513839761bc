"""These tests run in the environments of `make test-stacks`, without tests/conftest.py."""

import atexit
import gc
import os

# Nothing may leave this machine: no hub, telemetry or experiment tracker, and ranks on loopback.
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "OTEL_SDK_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
gc.set_threshold(50_000)  # Imports and tracing make many objects.


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would visit every object of the frameworks.
    atexit.register(gc.unfreeze)  # nanobind would report them as leaks.
