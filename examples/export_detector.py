"""Export a small LiDAR detector as one ONNX file: points in, boxes out.

    python examples/export_detector.py detector.onnx

It is the pattern to copy for your own detector: voxels, sparse layers, a head on the bird's-eye view, and rotated NMS
for each class. Nothing in `forward` asks in Python how many points, voxels or boxes there are, so the file takes any
scan. The weights are random, so the boxes mean nothing.
"""

import argparse

import torch
from torch import Tensor, nn

import oddconv.torch.sparse as spconv
from oddconv.io import simulate_scan
from oddconv.torch.boxes import nms
from oddconv.torch.sparse.utils import PointToVoxel

REACH = 25.6  # metres from the sensor, along x and y
VOXEL = 0.4
CELL = 2 * VOXEL  # of the bird's-eye view
SIZES = [(3.9, 1.6, 1.56), (0.8, 0.6, 1.73)]  # each class's usual dx, dy and dz: cars and people
CANDIDATES = 200
MIN_SCORE = 0.1
MAX_IOU = 0.1
MAX_BOXES = 100


class Detector(nn.Module):
    """Points (x, y, z, reflectance) [n, 4] to boxes (x, y, z, dx, dy, dz, heading) [k, 7], scores and labels [k]."""

    def __init__(self) -> None:
        super().__init__()
        self.to_voxels = PointToVoxel([VOXEL] * 3, [-REACH, -REACH, -2.4, REACH, REACH, 0.8], 4, 20_000, 5)
        self.encoder = spconv.SparseSequential(
            spconv.SubMConv3d(4, 8, 3, bias=False),
            nn.BatchNorm1d(8),
            nn.ReLU(),
            spconv.SparseConv3d(8, 8, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm1d(8),
            nn.ReLU(),
        )
        self.neck = nn.Sequential(nn.Conv2d(8 * 4, 16, 3, padding=1, bias=False), nn.ReLU())
        self.classify = nn.Conv2d(16, len(SIZES), 1)
        self.regress = nn.Conv2d(16, 7, 1)
        self.classify.weight.data *= 30  # spreads the scores, so that rounding does not decide their order
        nn.init.constant_(self.classify.bias, -2.5)  # empty space scores below MIN_SCORE

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        voxels, cells, counts = self.to_voxels(points)
        means = voxels.sum(1) / counts[:, None]
        indices = nn.functional.pad(cells, (1, 0))  # all in sample 0
        x = spconv.SparseConvTensor(means, indices, self.to_voxels.grid_size, batch_size=1)
        view = self.neck(self.encoder(x).dense().flatten(1, 2))
        boxes, scores, labels = self.candidates(view)

        # A mask takes the place of `if`, and NMS accepts no boxes at all.
        survivors = []
        for label in range(len(SIZES)):
            rows = ((labels == label) & (scores > MIN_SCORE)).nonzero()[:, 0]
            footprints = boxes[rows][:, [0, 1, 3, 4, 6]]
            survivors.append(rows[nms(footprints, scores[rows], MAX_IOU)])
        kept = torch.cat(survivors).sort().values[:MAX_BOXES]
        return boxes[kept], scores[kept], labels[kept]

    def candidates(self, view: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A fixed number of boxes, scores and labels from the bird's-eye view [1, C, H, W], by falling score."""
        height, width = view.shape[2:]
        logits, places = self.classify(view).flatten().topk(CANDIDATES)
        labels = places // (height * width)
        cells = places % (height * width)
        deltas = self.regress(view).reshape(7, -1).T[cells]
        centres = (torch.stack([cells % width, cells // width], 1) + deltas[:, :2]) * CELL - REACH
        sizes = view.new_tensor(SIZES)[labels] * deltas[:, 3:6].exp()
        return torch.cat([centres, deltas[:, 2:3], sizes, deltas[:, 6:]], 1), logits.sigmoid(), labels


def export(detector: nn.Module, points: Tensor, path: str) -> None:
    torch.onnx.export(
        detector.eval(),
        (points,),
        path,
        dynamo=True,
        dynamic_shapes=({0: "n"},),
        output_names=["boxes", "scores", "labels"],
        external_data=False,
        verbose=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the ONNX file to write")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    export(Detector(), torch.from_numpy(simulate_scan(beams=16).points), arguments.output)


if __name__ == "__main__":
    main()
