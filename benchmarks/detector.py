"""A whole detector: CenterNet on DLA-34, at 512x512."""

from collections.abc import Iterator
from typing import Any

import torch
import torchvision

import oddconv.compat
from benchmarks import runtimes
from benchmarks.networks import CenterNet, calibrated
from benchmarks.tables import OURS, Table
from benchmarks.timing import check, race

_TOLERANCE = 1e-3  # sixteen deformable layers in a row, each moving the next one's samples


def run() -> Iterator[Table]:
    torch.manual_seed(0)
    image = torch.randn(1, 3, 512, 512)
    model = calibrated(CenterNet(torchvision.ops), image).requires_grad_(False)
    expected = model(image)

    def installed(function: Any, *arguments: Any, **keywords: Any) -> Any:
        oddconv.compat.install()
        try:
            return function(*arguments, **keywords)
        finally:
            oddconv.compat.uninstall()

    check(installed(model, image), expected, _TOLERANCE)
    times = race({OURS: lambda: installed(model, image), "torchvision": lambda: model(image)})
    yield Table("Detector in PyTorch, after install()", 4.5).add("CenterNet DLA-34", times)

    program = installed(torch.onnx.export, model, (image,), input_names=["image"], verbose=False)
    times = race(runtimes.contenders(program.model_proto, {"image": image.numpy()}, _TOLERANCE))
    yield Table("Detector as ONNX", 1.15).add("CenterNet DLA-34", times)
