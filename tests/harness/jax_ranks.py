"""Runs a scenario in several JAX processes, which share one GPU and meet over loopback."""

import socket

import jax
import torch

from harness.ranks import share_one_gpu


def _run_rank(rank, ranks, address, scenario):
    share_one_gpu(rank)
    jax.distributed.initialize(address, ranks, rank, [0], coordinator_bind_address=address)
    assert jax.default_backend() == "gpu"
    scenario()


def run_jax_ranks(ranks, scenario):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    torch.multiprocessing.spawn(_run_rank, (ranks, address, scenario), nprocs=ranks)
