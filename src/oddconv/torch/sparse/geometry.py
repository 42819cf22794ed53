"""What a layer asks of the sites. This is the one place that reads that from spconv's attributes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from oddconv.ops.sites import Geometry as Geometry  # pickled tensors name it here
from oddconv.ops.sites import submanifold
from oddconv.torch.engine import private

VOXEL_COUNT = "max_num_voxels_during_training"


class Windowed(Protocol):
    """A convolution or pooling module of ours, of spconv or of mmcv. It may lack the other attributes that we read."""

    ndim: int
    subm: bool

    @property
    def kernel_size(self) -> Sequence[int]: ...
    @property
    def stride(self) -> Sequence[int]: ...
    @property
    def padding(self) -> Sequence[int]: ...
    @property
    def dilation(self) -> Sequence[int]: ...


class LayerSettings(NamedTuple):
    """A convolution's or pooling layer's settings, parsed from spconv's attributes."""

    title: str
    geometry: Geometry
    key: Hashable
    most_voxels: Tensor | None  # where it records its largest output


def settings_of(module: Windowed) -> LayerSettings:
    """Parse a module's settings."""
    state = module.__dict__  # a missing attribute of a module takes microseconds to miss
    if module.subm:
        geometry = submanifold(module.kernel_size, module.dilation)
    else:
        transposed = state.get("transposed", False)
        geometry = Geometry(
            kind="transposed" if transposed else "inverse" if state.get("inverse") else "strided",
            kernel_size=tuple(module.kernel_size),
            stride=tuple(module.stride),
            padding=tuple(module.padding),
            dilation=tuple(module.dilation),
            output_padding=tuple(state["output_padding"]) if transposed else (0,) * module.ndim,
        )
    counter = private.buffers(module).get(VOXEL_COUNT)  # type: ignore[arg-type]
    return LayerSettings(type(module).__name__, geometry, state.get("indice_key"), counter)
