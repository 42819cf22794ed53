"""Train a sparse network on several processes, on CPUs or GPUs, with PyTorch's DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/train_ddp.py

Each process takes its own simulated scans. Batch norm covers the voxels of all of them, so a step is the one that
a single process would take on the whole batch.
"""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import oddconv.torch.sparse as spconv
from oddconv.io import VoxelSettings, simulate_scan

SETTINGS = VoxelSettings(voxel_size=(0.4, 0.4, 0.2), features=("1", "height:1", "height:3"))
GRID = (1024, 1024, 1024)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = spconv.SparseSequential(
            spconv.SubMConv3d(len(SETTINGS.features), 16, 3, bias=False),
            nn.BatchNorm1d(16),
            nn.ReLU(),
            spconv.SubMConv3d(16, 1, 3),
        )

    def forward(self, features: Tensor, indices: Tensor) -> Tensor:
        return self.layers(spconv.SparseConvTensor(features, indices, GRID, 1)).features[:, 0]


def sample(seed: int) -> list[Tensor]:
    """A scan's features and indices, and the share of ground points in each voxel."""
    points, ground = simulate_scan(seed, beams=16, azimuths=512)
    features, indices, voxel_of_point = SETTINGS.apply(points)
    share = np.bincount(voxel_of_point, ground) / np.bincount(voxel_of_point)
    return [torch.from_numpy(features), torch.from_numpy(indices), torch.from_numpy(share).float()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    net = nn.parallel.DistributedDataParallel(spconv.SparseSyncBatchNorm.convert_sync_batchnorm(Net()).to(device))
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for step in range(steps):
        features, indices, share = (x.to(device) for x in sample(step * processes + rank))
        loss = nn.functional.binary_cross_entropy_with_logits(net(features, indices), share, reduction="sum")
        totals = torch.stack([loss.detach(), loss.new_tensor(len(share))])
        dist.all_reduce(totals)
        optimiser.zero_grad()
        (loss * processes / totals[1]).backward()  # DDP averages over processes; we want the mean over voxels
        optimiser.step()
        if rank == 0 and (step % 10 == 0 or step == steps - 1):
            print(f"step {step}: loss {totals[0] / totals[1]:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
