"""Context parallelism in JAX on a GPU: two processes share the card, and meet over loopback."""

import socket

import jax
import pytest
import torch
from jax.sharding import AxisType

import test_jax_parallel
from harness.parallel_tables import ON_GPU
from harness.ranks import share_one_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.jax]

RANKS = 2
WAYS = {
    "everything": ("p2p", "balanced"),
    "everything-batched": ("all_gather", "striped"),
    "odd-sizes": ("p2p", "zigzag"),
    "uneven": ("a2a", "contiguous"),
}


def one_rank(rank, address, cases):
    share_one_gpu(rank)
    jax.distributed.initialize(address, RANKS, rank, [0], coordinator_bind_address=address)
    mesh = jax.make_mesh((RANKS,), ("cp",), (AxisType.Auto,))
    assert mesh.devices[0].platform == "gpu"
    for case in cases:
        test_jax_parallel.check(case, RANKS, *WAYS[case.name], mesh=mesh)


@pytest.mark.parametrize("staged_cases", [[x for x in ON_GPU if x.name in WAYS]], ids=[""])
def test_on_nccl(staged_cases):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    torch.multiprocessing.spawn(one_rank, (address, staged_cases), nprocs=RANKS)
