"""Running the shipped U-Net, which `examples/train_ground.py` trained."""

from pathlib import Path

import numpy as np

import oddconv
from oddconv.cli.demo.layers import LayerTiming, print_layers, title
from oddconv.cli.demo.picture import COLOURS, LABELS, draw
from oddconv.io import Cloud, VoxelSettings
from oddconv.io.files import whole_file
from oddconv.io.formats import write_ply
from oddconv.io.names import XYZ

MODEL = Path(__file__).with_name("ground.onnx")


def label_ground(cloud: Cloud, labels_path: Path, picture_path: Path) -> None:
    """Label each point as ground or obstacle, print the layers' times, and write the labelled cloud and its picture."""
    model = oddconv.load(MODEL)
    features, indices, voxel_of_point = VoxelSettings.from_metadata(model.metadata).apply(cloud)
    if model.grid and (indices[:, 1:] >= model.grid[1:]).any():
        span = " x ".join(f"{side:,.0f}" for side in np.ptp(cloud.points[:, :3], axis=0))
        raise ValueError(f"the scan spans {span} m, more than the demo's grid; convert it to metres, or crop it")
    print(f"A sparse U-Net, trained on simulated scans only, on {len(indices):,} voxels", flush=True)
    inputs = {"features": features.astype(np.float32), "indices": indices}
    labels = (model.run(inputs)["obstacle"] > 0).astype(np.uint8)[voxel_of_point[cloud.kept]]

    layers = []
    others = 0.0
    for step in model.profile(inputs):  # a second run, so that no compilation is timed
        if step.choice is None:
            others += step.seconds
        else:
            voxels = step.shapes[0][1 if step.op == "Rulebook" else 0]
            layers.append(LayerTiming(title(step.choice), voxels, step.kernel, step.seconds))
    print_layers([*layers, LayerTiming("standard ONNX nodes", None, "onnxruntime", others)])

    columns = zip((*XYZ, "red", "green", "blue"), (*cloud.points.T[:3], *COLOURS[labels].T), strict=True)
    with whole_file(labels_path) as ply, whole_file(picture_path) as png:
        write_ply(ply, {**dict(columns), "label": labels})
        draw(png, cloud.points, labels)
    counts = " and ".join(f"{(labels == label).sum():,} {name}" for label, name in enumerate(LABELS))
    print(f"\n{counts} points. Wrote {labels_path} and {picture_path}")
