"""Sparse convolutions, with the arguments and the checkpoints of MinkowskiEngine 0.5."""

import math
import warnings
import weakref

import torch
from torch import nn

from oddconv.torch.engine import bridge, private
from oddconv.torch.layers import check_groups
from oddconv.torch.minkowski.features import Features, Waiting, may_wait
from oddconv.torch.minkowski.keys import CoordinateMapKey
from oddconv.torch.minkowski.layer import Targets, WindowLayer
from oddconv.torch.minkowski.options import ConvolutionMode, member
from oddconv.torch.minkowski.patches import Patches
from oddconv.torch.minkowski.regions import FEW_TAPS, KernelGenerator, PerAxis
from oddconv.torch.minkowski.tensors import SparseTensor
from oddconv.torch.sparse import custom_ops, export

_KEEPS_SITES = "as in MinkowskiEngine, a layer of one tap and stride 1 keeps its input's sites, whatever it is given"
_FEW_WEIGHTS = 2**16  # whose copy takes no longer than a call of PyTorch's batch norm does
_newest: "weakref.ref[Convolving] | None" = None


def expect_epilogue(channels: int | None = None) -> None:
    """A batch norm or a ReLU that is built right after a convolution is taken for its epilogue, which it will wait for.

    This is only a guess at what is fastest. A layer with nothing behind it, such as a network's last, runs at once.
    """
    global _newest
    if _newest and (layer := _newest()) is not None and channels in (None, layer.out_channels):
        layer._expects_epilogue = True
    _newest = None


def _check_keeps_sites(x: SparseTensor, targets: Targets) -> None:
    """The original gives a plain product its input's sites whatever it is asked for, and scripts count on that."""
    if isinstance(targets, CoordinateMapKey) and not targets.is_key_set():
        targets.set_key(*x._key.name)
    if isinstance(targets, torch.Tensor) or getattr(targets, "_key", targets) != x._key:
        warnings.warn(_KEEPS_SITES, stacklevel=1)


class Convolving(WindowLayer):
    """`kernel` holds a matrix for each tap or, if the layer is channelwise, a row. `bias` is [1, out_channels]."""

    in_channels: int
    out_channels: int
    kernel: nn.Parameter
    bias: nn.Parameter | None
    use_mm = False
    _expects_epilogue = False

    def _create(self, shape: tuple[int, ...], bias: bool) -> None:
        global _newest
        check_groups(self.in_channels, self.out_channels, 1)
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, self.out_channels)) if bias else None)
        self.reset_parameters(self.is_transpose)
        _newest = weakref.ref(self)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        fan = (self.out_channels if is_transpose else self.in_channels) * self.kernel_generator.kernel_volume
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -1 / math.sqrt(fan), 1 / math.sqrt(fan))

    def _convolve(self, x: SparseTensor, targets: Targets, finishes_now: bool = False) -> SparseTensor:
        """With `finishes_now`, the caller starts the kernel before any client's code can write to a parameter."""
        self._check(x)
        features, (kernel, bias) = x._features.read(), private.tensors(self, "kernel", "bias")
        if features.shape[1] != self.in_channels:
            raise ValueError(f"features of shape {tuple(features.shape)} must have in_channels={self.in_channels}")
        bias = None if bias is None else bias.reshape(-1)
        if self.use_mm:
            if targets is not None:
                _check_keeps_sites(x, targets)
            # Our kernel is worth its table only on a CPU, and only for the epilogue.
            if not (may_wait() and bridge.on_host(features) and (finishes_now or self._should_wait(kernel, len(x)))):
                return x._like(Features(nn.functional.linear(features, kernel.t(), bias), own=True))
            name, weight = x._key.name, kernel[None]
        else:
            name, weight = self._output(x, targets), kernel[:, None] if kernel.dim() == 2 else kernel
        store, source, window = x._manager._store, x._key.name, self.kernel_generator
        if weight.shape[0] > FEW_TAPS and (patches := Patches.of(store, source, name, window, self.is_transpose)):
            return SparseTensor._at(x._manager, name, Features(patches.convolve(features, kernel, bias), own=True))
        table = store.rulebook(source, name, window, self.is_transpose, pools=False)
        operands, rows = {"features": features, "weight": weight, "table": table, "bias": bias}, table.array.shape[1]
        out: torch.Tensor | Waiting | None = None
        if export.active():
            out = export.sparse_conv(features, weight, table.array, bias, rows)
        elif may_wait() and (finishes_now or self._should_wait(weight, rows)):
            out = Waiting.of(x._features, operands, copies=not finishes_now)
        if out is None:
            out = custom_ops.sparse_conv(operands, {})
        return SparseTensor._at(x._manager, name, Features(out, own=True))

    def _should_wait(self, weight: torch.Tensor, rows: int) -> bool:
        """Waiting costs a copy of the weights, and saves two passes over the output."""
        cheap = weight.numel() <= max(2 * rows * self.out_channels, _FEW_WEIGHTS)
        return self._expects_epilogue and cheap and not self.training

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolutionBase(Convolving):
    """`kernel` is [taps, in, out], or [in, out] for one tap and stride 1. `convolution_mode` has no effect."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = -1,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, is_transpose, expand_coordinates, dimension)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.convolution_mode = member("convolution_mode", convolution_mode, ConvolutionMode)
        taps = self.kernel_generator.kernel_volume
        self.use_mm = taps == 1 and self.kernel_generator.requires_strided_coordinates
        self._create((in_channels, out_channels) if self.use_mm else (taps, in_channels, out_channels), bias)

    def forward(self, input: SparseTensor, coordinates: Targets = None) -> SparseTensor:
        return self._convolve(input, coordinates)


class _OneWay(MinkowskiConvolutionBase):
    _transposed: bool

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size=kernel_size,
            stride=stride,
            dilation=dilation,
            bias=bias,
            kernel_generator=kernel_generator,
            is_transpose=self._transposed,
            expand_coordinates=expand_coordinates,
            convolution_mode=convolution_mode,
            dimension=dimension,
        )


class MinkowskiConvolution(_OneWay):
    """Outputs at the input's sites, floored to the new tensor stride."""

    _transposed = False


class MinkowskiConvolutionTranspose(_OneWay):
    """Outputs at the unlabelled sites of the finer tensor stride or, if there are none, at every tap of every site."""

    _transposed = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """Outputs at every tap of every site."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size=kernel_size,
            stride=stride,
            dilation=dilation,
            bias=bias,
            kernel_generator=kernel_generator,
            is_transpose=True,
            expand_coordinates=True,
            convolution_mode=convolution_mode,
            dimension=dimension,
        )


class MinkowskiChannelwiseConvolution(Convolving):
    """`kernel` is [taps, channels]."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = -1,
    ) -> None:
        super().__init__(
            kernel_size,
            stride,
            dilation,
            kernel_generator,
            is_transpose=False,
            expand_coordinates=False,
            dimension=dimension,
        )
        self.in_channels = self.out_channels = in_channels
        self.kernel_shape = (self.kernel_generator.kernel_volume, in_channels)
        self._create(self.kernel_shape, bias)

    def forward(self, input: SparseTensor, coords: Targets = None) -> SparseTensor:
        return self._convolve(input, coords)


class MinkowskiDepthwiseConvolution(MinkowskiChannelwiseConvolution):
    """The same under the name that it has in ConvNeXt-V2's fork."""
