"""Train the network of `oddconv demo`: a small sparse U-Net that tells ground from obstacles in a LiDAR scan.

    python examples/train_ground.py ground.onnx

It learns from simulated scans alone, on a CPU, in a few minutes. To carry over to real sensors it sees neither
coordinates nor intensity: only which voxels are filled, and how high each is above the lowest one near it.
"""

import argparse
import itertools
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

import oddconv
import oddconv.torch.sparse as spconv
from oddconv.io import VoxelSettings, simulate_scan

SETTINGS = VoxelSettings(voxel_size=(0.2, 0.2, 0.15), features=("1", "height:0.3", "height:1", "height:3", "height:8"))
GRID = (8192, 65536, 65536)  # z, y, x: 1.2 km high and 13 km wide. Empty cells cost nothing.
HELD_OUT = 1_000_000  # the first seed of the scans that training never sees
SENSORS = [  # beams, azimuths, the lowest and highest elevation
    (16, 1800, (-15, 15)),
    (32, 1100, (-30.7, 10.7)),
    (32, 1800, (-25, 15)),
    (64, 1400, (-24.5, 2.5)),
    (64, 1024, (-22.5, 22.5)),
    (128, 700, (-25, 15)),
]


def unit(convolution: spconv.conv.SparseConvolution) -> nn.Module:
    return spconv.SparseSequential(convolution, nn.BatchNorm1d(convolution.out_channels), nn.ReLU())


class Level(nn.Module):
    """One resolution of the U-Net, with all the coarser ones inside it."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        width, *coarser = widths
        sites, step = f"sites{len(widths)}", f"step{len(widths)}"
        self.head = unit(spconv.SubMConv3d(channels, width, 3, bias=False, indice_key=sites))
        self.inner = Level(coarser[0], coarser) if coarser else None
        if coarser:
            self.down = unit(spconv.SparseConv3d(width, coarser[0], 2, 2, bias=False, indice_key=step))
            self.up = unit(spconv.SparseInverseConv3d(coarser[0], width, 2, indice_key=step, bias=False))
            self.tail = unit(spconv.SubMConv3d(width, width, 3, bias=False, indice_key=sites))

    def forward(self, x: spconv.SparseConvTensor) -> spconv.SparseConvTensor:
        x = self.head(x)
        if self.inner is None:
            return x
        context = self.up(self.inner(self.down(x)))
        return self.tail(x.replace_feature(x.features + context.features))


class GroundNet(nn.Module):
    """Gives each voxel a logit: positive for an obstacle, negative for ground."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = Level(len(SETTINGS.features), (16, 16, 32, 32))
        self.classify = nn.Linear(16, 1)

    def forward(self, features: Tensor, indices: Tensor) -> Tensor:
        squashed = features / (features + 0.5)  # centimetres matter near the ground, and metres little above it
        return self.classify(self.unet(spconv.SparseConvTensor(squashed, indices, GRID, 1)).features)[:, 0]


def labelled_scan(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Points, and whether each is an obstacle, from a random sensor with the flaws of a real one."""
    rng = np.random.default_rng([seed, 1])
    beams, azimuths, elevation = SENSORS[seed % len(SENSORS)]
    height = rng.uniform(0.7, 2.6)
    points, ground = simulate_scan(seed, beams=beams, azimuths=azimuths, elevation=elevation, sensor_height=height)
    points = points[:, :3]
    mirrored = rng.choice(np.flatnonzero(ground), rng.integers(25))  # by puddles and paintwork, to below the road
    points[mirrored] *= rng.uniform(1.1, 2, (len(mirrored), 1))
    roof = rng.uniform((-1.5, -0.7, -0.4), (1, 0.7, -0.3), (rng.choice([0, 1000]), 3))  # of the sensor's own vehicle
    points, ground = np.concatenate([points, roof]), np.concatenate([ground, np.zeros(len(roof), bool)])
    yaw = rng.uniform(0, 2 * np.pi) if rng.random() < 0.7 else 0
    points[:, :2] = points[:, :2] @ [[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]]
    return points.astype(np.float32), ~ground


def sample(seed: int) -> tuple[Tensor, ...]:
    """A scan's features and indices, and the share of obstacle points in each voxel."""
    points, obstacle = labelled_scan(seed)
    features, indices, voxel_of_point = SETTINGS.apply(points)
    share = np.bincount(voxel_of_point, obstacle) / np.bincount(voxel_of_point)
    return torch.from_numpy(features), torch.from_numpy(indices), torch.from_numpy(share).float()


def train(samples: Sequence[tuple[Tensor, ...]], steps: int) -> GroundNet:
    net = GroundNet()
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps + 20, pct_start=0.1)
    shuffled = (samples[i] for _ in itertools.count() for i in torch.randperm(len(samples)))
    losses = []
    for step, (features, indices, share) in enumerate(itertools.islice(shuffled, steps), 1):
        if step == steps * 2 // 3:  # a batch is one scan, so settle on the running statistics that inference uses
            for module in net.modules():
                if isinstance(module, nn.BatchNorm1d):
                    module.eval()
        loss = nn.functional.binary_cross_entropy_with_logits(net(features, indices), share)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        if step % 100 == 0 or step == steps:
            print(f"step {step}: loss {np.mean(losses[-100:]):.4f}", flush=True)
    return net.eval()


def export(net: GroundNet, example: tuple[Tensor, ...], path: str) -> None:
    program = torch.onnx.export(
        net, example, input_names=["features", "indices"], output_names=["obstacle"], dynamo=True, verbose=False
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(SETTINGS.as_metadata())
    program.save(path, external_data=False)


def evaluate(path: str, scans: int) -> None:
    """Print the saved model's IoU over the points of held-out scans, beside that of a plain rule."""
    model = oddconv.load(path)
    truth, network, rule = [], [], []
    for seed in range(HELD_OUT, HELD_OUT + scans):
        points, obstacle = labelled_scan(seed)
        features, indices, voxel_of_point = SETTINGS.apply(points)
        truth.append(obstacle)
        network.append(model.run({"features": features, "indices": indices})["obstacle"][voxel_of_point] > 0)
        rule.append(features[voxel_of_point, SETTINGS.features.index("height:1")] > 0.2)
    truth = np.concatenate(truth)
    for name, guess in (("network", np.concatenate(network)), ("rule height:1 > 0.2", np.concatenate(rule))):
        ground, obstacle = ((a & b).sum() / (a | b).sum() for a, b in ((~guess, ~truth), (guess, truth)))
        print(f"IoU on {scans} held-out simulated scans, {name}: ground {ground:.3f}, obstacle {obstacle:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ground.onnx", help="the ONNX file to write")
    parser.add_argument("--scans", type=int, default=240, help="scans to train on")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--held-out", type=int, default=48, help="scans to evaluate on")
    parser.add_argument("--evaluate", action="store_true", help="only evaluate an existing model")
    arguments = parser.parse_args()
    if min(arguments.scans, arguments.steps, arguments.held_out) < 1:
        parser.error("--scans, --steps and --held-out must be positive")
    if not arguments.evaluate:
        torch.manual_seed(0)
        print(f"simulating {arguments.scans} scans", flush=True)
        samples = [sample(seed) for seed in range(1, arguments.scans + 1)]  # the demo shows seed 0
        export(train(samples, arguments.steps), samples[0][:2], arguments.model)
        print(f"wrote {arguments.model} after {time.process_time():.0f} CPU seconds")
    evaluate(arguments.model, arguments.held_out)


if __name__ == "__main__":
    main()
