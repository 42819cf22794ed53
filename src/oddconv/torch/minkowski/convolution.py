"""Sparse convolutions, with the arguments and the checkpoints of MinkowskiEngine 0.5."""

import math
import warnings

import torch
from torch import nn

from oddconv.ops.table import Rulebook
from oddconv.torch.engine import private
from oddconv.torch.layers import check_groups
from oddconv.torch.minkowski.keys import CoordinateMapKey, Name
from oddconv.torch.minkowski.layer import Targets, WindowLayer
from oddconv.torch.minkowski.options import ConvolutionMode, member
from oddconv.torch.minkowski.patches import patches_of
from oddconv.torch.minkowski.regions import FEW_TAPS, KernelGenerator, PerAxis
from oddconv.torch.minkowski.store import Store
from oddconv.torch.minkowski.tensors import SparseTensor
from oddconv.torch.sparse_core.binding import Binding
from oddconv.torch.sparse_core.convolution import convolve
from oddconv.torch.sparse_core.fusion import may_fuse
from oddconv.torch.sparse_core.tilings import Patches

_KEEPS_SITES = "as in MinkowskiEngine, a layer of one tap and stride 1 keeps its input's sites, whatever it is given"


class Between:
    """The `Route` that `convolve` follows between two of a manager's sets of sites."""

    def __init__(self, store: Store, source: Name, out: Name, layer: WindowLayer, taps: int) -> None:
        self.store = store
        self.source = source
        self.out = out
        self.window = layer.kernel_generator
        self.transposed = layer.is_transpose
        self.may_tile = taps > FEW_TAPS

    def table(self) -> tuple[Rulebook, None]:
        return self.store.rulebook(self.source, self.out, self.window, self.transposed, pools=False), None

    def tiling(self) -> Patches | None:
        return patches_of(self.store, self.source, self.out, self.window, self.transposed)

    def out_rows(self) -> int:
        return self.store.size(self.out)


def _check_keeps_sites(x: SparseTensor, targets: Targets) -> None:
    """Warn if a 1x1x1 layer is asked for other sites. The original ignores them, and scripts count on that."""
    if isinstance(targets, CoordinateMapKey) and not targets.is_key_set():
        targets.set_key(*x._key.name)
    if isinstance(targets, torch.Tensor) or getattr(targets, "_key", targets) != x._key:
        warnings.warn(_KEEPS_SITES, stacklevel=1)


class Convolving(WindowLayer):
    """The base of the convolutions. `kernel` has a matrix for each tap, or a row if the layer is channelwise."""

    in_channels: int
    out_channels: int
    kernel: nn.Parameter
    bias: nn.Parameter | None
    use_mm = False
    _binding: Binding | None = None

    def _create(self, shape: tuple[int, ...], bias: bool) -> None:
        check_groups(self.in_channels, self.out_channels, 1)
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, self.out_channels)) if bias else None)
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        fan = (self.out_channels if is_transpose else self.in_channels) * self.kernel_generator.kernel_volume
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -1 / math.sqrt(fan), 1 / math.sqrt(fan))

    def _convolve(
        self,
        x: SparseTensor,
        targets: Targets,
        infers: bool,
        norm: nn.BatchNorm1d | None = None,
        relu: bool = False,
        residual: SparseTensor | None = None,
    ) -> SparseTensor:
        """`convolve` from one sparse tensor to another. `infers` is `may_fuse()`, which the last three need."""
        self._check(x)
        features = x._features
        if features.shape[1] != self.in_channels:
            raise ValueError(f"features of shape {tuple(features.shape)} must have in_channels={self.in_channels}")
        weight, bias = private.tensors(self, "kernel", "bias")
        if bias is not None:
            bias = bias.reshape(-1)
        source = name = x._key.name
        if not self.use_mm:
            if targets is not None or not self._keeps_sites():
                name = self._output(x, targets)
            if weight.dim() == 2:
                weight = weight[:, None]
        elif targets is not None:
            _check_keeps_sites(x, targets)
        if infers and self._binding is None:
            self._binding = Binding()
        # The result exists before its features do, so that a residual's key can be checked against it.
        out = x._like(features) if name == source else SparseTensor._at(x._manager, name, features)
        added = None if residual is None else out._aligned(residual, "+=")
        route = Between(x._manager._store, source, name, self, weight.shape[0])
        out._features = convolve(route, features, weight, bias, self._binding if infers else None, norm, relu, added)
        return out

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
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.convolution_mode = member("convolution_mode", convolution_mode, ConvolutionMode)
        taps = self.kernel_generator.kernel_volume
        self.use_mm = taps == 1 and self.kernel_generator.requires_strided_coordinates
        self._create((in_channels, out_channels) if self.use_mm else (taps, in_channels, out_channels), bias)

    def forward(self, input: SparseTensor, coordinates: Targets = None) -> SparseTensor:
        """Convolve `input`. `coordinates` may give the output's sites: a tensor's, a key's, or [m, 1 + D]."""
        return self._convolve(input, coordinates, may_fuse())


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
    """Sparse convolution: features [n, C] to [m, M], at the input's sites floored to the new tensor stride.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next two. An odd kernel is centred, and an even one
            starts at its site.
        stride: The factor by which the tensor stride grows. With 1, the output is on the input's sites.
        dilation: The distance between taps, in units of the input's tensor stride.
        bias: Whether to add a learnt `bias` [1, M].
        kernel_generator: A window to use in the place of `kernel_size`, `stride` and `dilation`.
        expand_coordinates: Whether to have an output wherever a tap reaches.
        convolution_mode: Has no effect.
        dimension: The number of spatial axes, 1 to 4.

    `kernel` is [taps, C, M], or [C, M] for one tap and stride 1.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> out = ME.MinkowskiConvolution(4, 8, kernel_size=2, stride=2, dimension=3)(x)
    >>> out.F.shape, out.C.tolist(), out.tensor_stride
    (torch.Size([2, 8]), [[0, -2, 2, 2], [0, 0, 0, 0]], [2, 2, 2])
    """

    _transposed = False


class MinkowskiConvolutionTranspose(_OneWay):
    """Transposed sparse convolution: features [m, C] to [n, M], at a tensor stride that is divided by `stride`.

    Its outputs are the sites that the input's cloud has at that tensor stride or, if it has none, every tap of every
    site. The arguments are those of `MinkowskiConvolution`.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> coarse = ME.MinkowskiConvolution(4, 8, 2, stride=2, dimension=3)(x)
    >>> torch.equal(ME.MinkowskiConvolutionTranspose(8, 4, 2, stride=2, dimension=3)(coarse).C, x.C)
    True
    """

    _transposed = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """Transposed sparse convolution onto new sites: features [m, C] to [n, M], at every tap of every site.

    The arguments are those of `MinkowskiConvolution`, but the tensor stride is divided by `stride`.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> coarse = ME.MinkowskiConvolution(4, 8, 2, stride=2, dimension=3)(x)
    >>> ME.MinkowskiGenerativeConvolutionTranspose(8, 4, 2, stride=2, dimension=3)(coarse).F.shape
    torch.Size([16, 4])
    """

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
    """Depthwise sparse convolution: features [n, C] to [m, C], with a `kernel` [taps, C].

    The arguments and the output's sites are those of `MinkowskiConvolution`.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiChannelwiseConvolution(4, kernel_size=3, dimension=3)(x).F.shape
    torch.Size([3, 4])
    """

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
        return self._convolve(input, coords, may_fuse())


class MinkowskiDepthwiseConvolution(MinkowskiChannelwiseConvolution):
    """`MinkowskiChannelwiseConvolution`, as ConvNeXt-V2's fork names it: features [n, C] to [m, C].

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiDepthwiseConvolution(4, kernel_size=3, dimension=3).kernel.shape
    torch.Size([27, 4])
    """
