"""Activations as a trained network has them, mostly zeros, and the share of a network's work that multiplies those."""

import copy
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import matplotlib.cbook
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

from benchmarks.networks import calibrated
from benchmarks.workloads import DEFORMABLE, Deformable
from oddconv.torch.sparse.conv import SparseConvolution

_RESNET = "microsoft/resnet-50"
_UNEVENNESS = 6  # the two parameters of the beta distribution add up to this


def share(x: Tensor) -> float:
    return float((x == 0).float().mean())


def with_zeros(network: Any, mean: float, *inputs: Any) -> Any:
    """Like `calibrated`, with biases at which this share of the norms' outputs is negative, unevenly by channel."""

    def shift(norm: nn.BatchNorm1d, _: Any, out: Tensor) -> Tensor:
        ordered = out.sort(0).values
        if mean:
            shares = torch.distributions.Beta(mean * _UNEVENNESS, (1 - mean) * _UNEVENNESS).sample(out.shape[1:])
            level = ordered.gather(0, (shares * (len(out) - 1)).long().to(out.device)[None])[0]
        else:
            level = ordered[0] - 1
        norm.bias -= level
        return out - level

    hooks = [norm.register_forward_hook(shift) for norm in network.modules() if isinstance(norm, nn.BatchNorm1d)]
    calibrated(network, *inputs)
    for hook in hooks:
        hook.remove()
    return network


@torch.no_grad()
def share_of_work(network: nn.Module, *inputs: Any) -> float:
    """The share of our sparse layers' multiply-adds whose feature is zero. A layer of ones counts them."""
    counts = torch.zeros(2, dtype=torch.float64)

    def count(layer: SparseConvolution, arguments: Any) -> None:
        x = arguments[0]
        counter = copy.deepcopy(layer)
        counter.weight.fill_(1)
        counter.bias = None
        for i, marked in enumerate((x.features == 0, torch.ones_like(x.features))):
            counts[i] += counter.forward(x.replace_feature(marked.float())).features.sum(dtype=torch.float64).cpu()

    watched = copy.deepcopy(network)
    for layer in watched.modules():
        if isinstance(layer, SparseConvolution):
            layer.register_forward_pre_hook(count)
    watched(*inputs)
    return float(counts[0] / counts[1])


@torch.no_grad()
def resnet_layers() -> Iterator[tuple[Deformable, list[Tensor]]]:
    """For each shape, `Deformable.tensors` with the input and the weight of a 3x3 layer of a pretrained ResNet-50.

    The picture is scaled to give that shape. Of the stage's layers at stride 1, it takes that with the median share of
    zeros, or the lower of the middle two.
    """
    try:
        model = importlib.import_module("transformers").ResNetModel.from_pretrained(_RESNET).eval()
    except (ImportError, OSError) as error:
        print(f"The trained deformable rows need transformers and {_RESNET}: {error}", file=sys.stderr)
        return
    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        picture = functional.to_tensor(Image.open(file))
    picture = functional.normalize(picture, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    for depth, shape in enumerate(DEFORMABLE):
        x = model.embedder(functional.resize(picture, [shape.height << depth + 2, shape.width << depth + 2])[None])
        for stage in model.encoder.stages[:depth]:
            x = stage(x)
        found = []
        for block in model.encoder.stages[depth].layers:
            if block.layer[1].convolution.stride == (1, 1):
                found.append((block.layer[0](x).contiguous(), block.layer[1].convolution.weight.detach()))
            x = block(x)
        x, weight = sorted(found, key=lambda pair: share(pair[0]))[(len(found) - 1) // 2]
        _, offset, _, bias, mask = shape.tensors()
        yield shape, [x, offset, weight, bias, mask]
