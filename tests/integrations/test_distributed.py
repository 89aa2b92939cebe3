"""`foveal.distributed` under torchrun, over the loopback interface. sharded.py has the cases."""

import socket

import pytest
import torch
from support.machine import ROOT, start_python

import foveal


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    ("transport", "ranks", "cases"),
    [
        ("gloo", 2, "usual"),
        ("gloo", 4, "usual"),
        pytest.param("nccl", 1, "thorough", marks=pytest.mark.gpu),
        pytest.param("gloo", 3, "thorough", marks=pytest.mark.matrix),
    ],
)
def test_sharded_is_unsharded(transport, ranks, cases):
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    process = start_python(
        *launcher, *address, ROOT / "tests/support/sharded.py", transport, cases,
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1",
    )  # fmt: skip
    try:
        output, _ = process.communicate(timeout=500)
    finally:
        process.terminate()  # unlike a kill, it lets torchrun end its ranks
    assert process.returncode == 0 and output.count("is right") == ranks, output[-12000:]


def test_without_a_process_group():
    x = torch.zeros(1, 2, 1, 8)
    with pytest.raises(RuntimeError, match="there is no process group"):
        foveal.distributed.flash_attention(x, x, x, length=2)
