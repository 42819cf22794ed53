"""Deformable attention on a CPU, against `grid_sample` for each level; and a whole Hugging Face model."""

import copy
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import oddconv.torch
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race

_HEADS, _CHANNELS, _POINTS, _DECODER_QUERIES = 8, 32, 4, 900
_SHAPES = [(100, 152), (50, 76), (25, 38), (13, 19)]


def _operands(encoder: bool) -> list[Tensor]:
    """Each point is within a few pixels of its query."""
    torch.manual_seed(0)
    centres = torch.rand(_DECODER_QUERIES, 2)
    if encoder:
        grids = [torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in shape)) for shape in _SHAPES]
        centres = torch.cat(grids).flip(1)
    samples, pixels = (1, len(centres), _HEADS, len(_SHAPES), _POINTS), sum(map(math.prod, _SHAPES))
    locations = centres[:, None, None, None] + 2 * torch.randn(*samples, 2) / torch.tensor(_SHAPES).flip(1)[:, None]
    return [torch.randn(1, pixels, _HEADS, _CHANNELS), locations, torch.rand(samples)]


def _ours(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return oddconv.torch.deform_attention(value, _SHAPES, locations, weights)


def _grid_sample(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    sums, grids = [], 2 * locations[0].transpose(0, 1) - 1
    for level, pixels in enumerate(value[0].split(list(map(math.prod, _SHAPES)))):
        image = pixels.permute(1, 2, 0).contiguous().unflatten(2, _SHAPES[level])
        samples = functional.grid_sample(image, grids[:, :, level], align_corners=False)
        sums.append((samples * weights[0, :, :, level].transpose(0, 1)[:, None]).sum(3))
    return torch.stack(sums).sum(0).flatten(0, 1).T[None].contiguous()


def contenders(encoder: bool, backward: bool, device: str = "cpu") -> dict[str, Call]:
    leaves = [x.to(device).requires_grad_(backward) for x in _operands(encoder)]
    grad = torch.randn_like(_ours(*leaves))

    def step(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        """A location's gradient jumps at a pixel, so it is timed but not compared."""
        out = function(*leaves)
        return torch.autograd.grad(out, leaves, grad)[::2] if backward else (out,)

    check(step(_ours), step(_grid_sample))
    return {OURS: partial(step, _ours), "grid_sample": partial(step, _grid_sample)}


def _whole_model() -> Table:
    table = Table("Hugging Face's Deformable DETR, after accelerate()")
    if importlib.util.find_spec("transformers") is None:
        return table.add("needs transformers", {})
    transformers = importlib.import_module("transformers")
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    model = transformers.DeformableDetrModel(transformers.DeformableDetrConfig(backbone_config=backbone)).eval()
    models, image = {OURS: oddconv.torch.accelerate(copy.deepcopy(model)), "before": model}, torch.randn(1, 3, 608, 800)
    with torch.no_grad():
        check(*(each(image).last_hidden_state for each in models.values()), 1e-3)
        times = race({name: partial(each, image) for name, each in models.items()})
    return table.add("ResNet-50 at 608x800, random weights", times)


def run() -> Iterator[Table]:
    decoder = Table("Attention, decoder")
    for passes, backward, target in (("forward", False, 25), ("forward and backward", True, 15)):
        yield Table(f"Attention, encoder, {passes}", target).add("20,197 queries", race(contenders(True, backward)))
        decoder.add(f"{_DECODER_QUERIES} queries, {passes}", race(contenders(False, backward)))
    yield decoder
    yield _whole_model()
