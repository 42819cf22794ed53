"""Two processes on this machine's loopback, against one."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from oddconv.torch import minkowski, sparse
from tests.minkowski import nets as minkowski_nets
from tests.pytorch.nets import UNet, assert_same, cloud

ROOT = Path(__file__).parents[2]
# Each network, with what synchronises its batch norms.
NETS = {
    "spconv": (UNet, sparse.SparseSyncBatchNorm),
    "minkowski": (minkowski_nets.UNet, minkowski.MinkowskiSyncBatchNorm),
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def train(net, samples, processes):
    """Three steps on the chosen samples of each batch. In the second, sample 1 has no points."""
    optimiser = torch.optim.SGD(net.parameters(), 0.01)
    for step in range(3):
        features, indices = cloud(seed=step, dtype=torch.float64)
        kept = torch.isin(indices[:, 0], torch.tensor(samples)) & ((indices[:, 0] == 0) | (step != 1))
        optimiser.zero_grad()
        (processes * net(features[kept], indices[kept]).square().sum()).backward()
        optimiser.step()


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_take_the_steps_of_one(tmp_path):
    torchrun("-m", "tests.pytorch.test_distributed", str(tmp_path))
    for name, (make, _) in NETS.items():
        train(net := make().double(), [0, 1], 1)
        for rank in range(2):
            trained = torch.load(tmp_path / f"{name}{rank}.pt")
            assert_same(list(trained.values()), list(net.state_dict().values()), 1e-12)


def test_the_example_learns():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", torchrun("examples/train_ddp.py", "--steps=20"))]
    assert losses[-1] < 0.7 * losses[0]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, (make, norm) in NETS.items():
        model = norm.convert_sync_batchnorm(make().double())
        train(torch.nn.parallel.DistributedDataParallel(model), [dist.get_rank()], 2)
        torch.save(model.state_dict(), Path(sys.argv[1], f"{name}{dist.get_rank()}.pt"))
    dist.destroy_process_group()
