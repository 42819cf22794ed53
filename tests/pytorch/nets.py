"""Small networks and inputs. The sparse ones take the library whose layers they are built from."""

import pytest
import torch
from torch import nn

import oddconv.torch
from oddconv.torch import sparse

GRID = [9, 12, 11]
CAN_EXPORT = torch.__version__ >= (2, 8)
needs_onnx_export = pytest.mark.skipif(not CAN_EXPORT, reason="ONNX export needs PyTorch 2.8")


def cloud(count=150, channels=4, grid=GRID, batch=2, seed=0, dtype=torch.float32):
    """Features and distinct indices, in no order."""
    generator = torch.Generator().manual_seed(seed)
    cells = torch.ones(batch, *grid).nonzero().int()
    indices = cells[torch.randperm(len(cells), generator=generator)[:count]]
    return torch.randn(len(indices), channels, generator=generator, dtype=dtype), indices


def repeated_cloud(count=150):
    """The same with up to several rows at a site, and the sites close together."""
    features, indices = cloud(count)
    indices[:, 1:] //= 3
    indices[:, 1:] += 1
    return features, indices


def in_order(x):
    """Features and indices, sorted by site."""
    order = sorted(range(len(x.indices)), key=x.indices.tolist().__getitem__)
    return x.features[order], x.indices[order]


class UNet(nn.Module):
    """Every kind of step: submanifold, strided, pointwise, a residual sum, inverse, and a concatenation."""

    def __init__(self, spconv=sparse, norm=nn.BatchNorm1d):
        super().__init__()
        torch.manual_seed(0)

        def unit(convolution):
            return spconv.SparseSequential(convolution, norm(convolution.out_channels), nn.ReLU())

        self.tensor = spconv.SparseConvTensor
        self.head = unit(spconv.SubMConv3d(4, 8, 3, bias=False, indice_key="fine"))
        self.down = unit(spconv.SparseConv3d(8, 12, 3, 2, 1, bias=False, indice_key="step"))
        self.inner = unit(spconv.SubMConv3d(12, 12, 3, bias=False, indice_key="coarse"))
        self.mix = spconv.SubMConv3d(12, 12, 1, bias=False)
        self.up = unit(spconv.SparseInverseConv3d(12, 8, 3, indice_key="step", bias=False))
        self.tail = spconv.SubMConv3d(16, 3, 3, bias=False, indice_key="fine")
        for name, value in self.state_dict().items():
            if name.endswith(("running_mean", "running_var", "1.weight", "1.bias")):
                value.uniform_(0.2, 0.8)

    def forward(self, features, indices):
        fine = self.head(self.tensor(features, indices, GRID, 2))
        coarse = self.down(fine)
        coarse = coarse.replace_feature(coarse.features + self.mix(self.inner(coarse)).features)
        up = self.up(coarse)
        return self.tail(up.replace_feature(torch.cat([fine.features, up.features], 1))).features


class Repeating(nn.Module):
    """Every kind of layer, each on the caller's own sites."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.same = sparse.SparseSequential(sparse.SubMConv3d(4, 4, 3), nn.ReLU(), sparse.SubMConv3d(4, 4, (1, 2, 3)))
        self.down = sparse.SparseConv3d(4, 4, 3, 2, 1, indice_key="down")
        self.up = sparse.SparseInverseConv3d(4, 4, 3, "down")
        pools = sparse.SparseMaxPool3d(2), sparse.SparseAvgPool3d(2), sparse.pool.SparseAvgPool(3, subm=True)
        self.ends = nn.ModuleList([*pools, sparse.SparseConvTranspose3d(4, 4, 2, 2)])

    def forward(self, features, indices):
        x = self.same(sparse.SparseConvTensor(features, indices, GRID, 2))
        x = x + self.up(self.down(x))
        return torch.cat([end(x).features for end in self.ends])


def dense_net():
    """Each dense operator once, with offsets that are not zero."""
    torch.manual_seed(0)

    class Aggregate(oddconv.torch.DCNv3):
        def forward(self, x):
            return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    net = nn.Sequential(
        oddconv.torch.ModulatedDeformConv2dPack(4, 6, 3, padding=1, deform_groups=2),
        nn.ReLU(),
        nn.BatchNorm2d(6),  # straight after the convolution, it would leave the bias a gradient of mere rounding
        oddconv.torch.DepthwiseConvTranspose2d(6, 12, 4, 2, 1),
        oddconv.torch.DeformConv2dPack(12, 8, 3, stride=2, padding=1, groups=2),
        Aggregate(8, group=2),
    )
    for name, parameter in net.named_parameters():
        if "offset" in name or "mask" in name:
            nn.init.normal_(parameter, std=0.1)
    return net


def gradients(net, *inputs):
    """The output, and the gradients of the first input and of every parameter."""
    first = inputs[0].detach().requires_grad_()
    out = net(first, *inputs[1:])
    weights = torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape)
    return [out, *torch.autograd.grad((out * weights).sum(), [first, *net.parameters()])]


def assert_same(actual, expected, share=2e-5):
    """Each tensor to within a share of its own largest value, on which rounding in a long float32 sum depends."""
    if isinstance(actual, (list, tuple)):
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs, share)
    else:
        scale = float(expected.detach().abs().max()) if expected.numel() else 0
        torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=0, atol=share * scale)
