"""Checkpoints of the libraries that came before spconv 2.3."""

import copy
from collections.abc import Hashable, MutableMapping
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from oddconv.torch.sparse.conv import SparseConvolution
from oddconv.torch.sparse.geometry import Geometry, settings_of

State = TypeVar("State", bound=MutableMapping[str, Any])


def convert_state_dict(
    model: nn.Module, state_dict: State, source: Literal["spconv1", "mmcv", "spconv2.1"] = "spconv1"
) -> State:
    """A copy of `state_dict` whose sparse weights `model` can load.

    spconv 1 and mmcv store [*kernel, in, out]; "spconv2.1" is the [*kernel, out, in] of early spconv 2. Shapes
    cannot tell these apart when the channel counts are equal, so the caller names the source.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> layer = sparse.SubMConv3d(4, 8, 3, bias=False)
    >>> convert_state_dict(layer, {"weight": torch.zeros(3, 3, 3, 4, 8)}, "spconv1")["weight"].shape
    torch.Size([8, 3, 3, 3, 4])
    """
    if source not in ("spconv1", "mmcv", "spconv2.1"):
        raise ValueError(f"source must be 'spconv1', 'mmcv' or 'spconv2.1', got {source!r}")
    if source != "spconv2.1":
        _check_keys(model, source)
    converted: Any = copy.copy(state_dict)
    # mmdetection3d converts again unless the metadata gives each layer's current version.
    if hasattr(converted, "__dict__"):
        converted._metadata = dict(getattr(state_dict, "_metadata", {}))
    for name, layer in model.named_modules(remove_duplicate=False):
        key = f"{name}.weight" if name else "weight"
        if isinstance(layer, SparseConvolution) and key in state_dict:
            converted[key] = _converted(layer, key, state_dict[key], source)
            getattr(converted, "_metadata", {})[name] = {"version": layer._version}
    return converted  # type: ignore[no-any-return]


def _check_keys(model: nn.Module, source: str) -> None:
    """Those libraries give all layers with a key the first one's pairs, so the weights were trained for its window."""
    windows: dict[Hashable, Geometry] = {}
    for module in model.modules():
        if isinstance(module, SparseConvolution) and module.subm and not module.conv1x1:
            _, window, key, _ = settings_of(module)
            if key is not None and (first := windows.setdefault(key, window)) != window:
                raise ValueError(
                    f"layers with the kernels {first.kernel_size} and {window.kernel_size}, dilated by "
                    f"{first.dilation} and {window.dilation}, share indice_key {key!r}. {source} ran both on one "
                    "window, and these layers would not; build the model from mmcv.ops, which loads the checkpoint as "
                    "it is, or give the layers different keys if they never shared a tensor"
                )


def _converted(layer: SparseConvolution, key: str, weight: Tensor, source: str) -> Tensor:
    out_channels, *kernel, in_channels = layer.weight.shape
    out_last = source != "spconv2.1"
    expected = (*kernel, in_channels, out_channels) if out_last else (*kernel, out_channels, in_channels)
    if weight.shape != expected:
        raise ValueError(
            f"{key} has shape {tuple(weight.shape)}, but {source} stores this layer as {expected}; "
            "name another source, or load a checkpoint of spconv 2.3 as it is"
        )
    if layer.conv1x1:  # every one of these libraries reads this weight's memory as (in, out)
        return weight.reshape(layer.weight.shape)
    return weight.movedim(-1 if out_last else -2, 0).contiguous()
