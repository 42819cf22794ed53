"""`oddconv demo`: a trained network that labels a LiDAR scan, or a detector's backbone to time."""

from pathlib import Path
from typing import Annotated

import typer

import oddconv
from oddconv.cli.demo.backbone import time_backbone
from oddconv.cli.demo.ground import label_ground
from oddconv.cli.flags import Columns, Decimal, Dtype, Fields, InputOptions, Threads
from oddconv.cli.inputs import describe_cloud, format_flags, open_cloud
from oddconv.io import Cloud, simulate_scan
from oddconv.io.cloud import named_columns
from oddconv.io.files import check_output


def demo(
    scan: Annotated[
        Path | None, typer.Argument(metavar="[SCAN]", help="A point cloud in metres, z up. By default a simulated one.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="labels.ply", help="The labelled cloud. The picture goes beside it."),
    ] = None,
    backbone: Annotated[
        bool, typer.Option("--backbone", help="Time a SECOND backbone with random weights instead.")
    ] = False,
    threads: Threads = None,
    columns: Columns = None,
    dtype: Dtype = None,
    fields: Fields = None,
    decimal: Decimal = None,
) -> None:
    """Separate ground from obstacles in a LiDAR scan, and draw the result."""
    reading = InputOptions(columns=columns, dtype=dtype, fields=fields, decimal=decimal)
    for name, value in vars(reading).items():
        if value is not None and (scan is None or name not in format_flags(scan)):
            raise ValueError(f"--{name} would have no effect on this scan; leave it out")
    if backbone and output is not None:
        raise ValueError("--backbone has random weights and writes nothing; leave out -o")
    labels = output or Path("labels.ply")
    if labels.suffix.lower() != ".ply":
        raise ValueError(f"-o needs a name that ends in .ply, got {str(labels)!r}")
    picture = labels.with_suffix(".png")
    for path in () if backbone else (labels, picture):
        check_output(path, [scan] if scan else [])

    cloud = open_cloud(scan, reading) if scan else Cloud.of(named_columns(simulate_scan().points))
    if not len(cloud.points):
        raise ValueError(f"{scan} holds no point with a position")
    print(f"{scan or 'A simulated 64-beam scan'}: {describe_cloud(cloud)}")
    with oddconv.options(threads=threads):
        if backbone:
            time_backbone(cloud)
        else:
            label_ground(cloud, labels, picture)
