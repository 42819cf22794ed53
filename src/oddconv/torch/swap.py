"""Moving the layers of a built model onto our kernels.

A layer keeps its identity, and with it its parameters, hooks and place in an optimiser. Only its class changes,
to a subclass of the old one.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

from torch import nn
from torch.nn.utils import parametrize

from oddconv.torch.foreign import attention, mmcv, sparse, torchvision
from oddconv.torch.layers import DepthwiseConvTranspose2d

Model = TypeVar("Model", bound=nn.Module)

_FORWARDS: dict[str, Callable[..., object]] = {
    "torchvision.ops.deform_conv.DeformConv2d": torchvision.forward,
    "mmcv.ops.deform_conv.DeformConv2d": mmcv.mmcv_forward,
    "mmcv.ops.deform_conv.DeformConv2dPack": mmcv.mmcv_pack_forward,
    "mmcv.ops.modulated_deform_conv.ModulatedDeformConv2d": mmcv.mmcv_forward,
    "mmcv.ops.modulated_deform_conv.ModulatedDeformConv2dPack": mmcv.mmcv_modulated_pack_forward,
    "spconv.pytorch.conv.SparseConvolution": sparse.spconv_forward,
    "spconv.pytorch.pool.SparseMaxPool": sparse.pool_forward("max"),
    "spconv.pytorch.pool.SparseAvgPool": sparse.pool_forward("average"),
}


def accelerate(model: Model) -> Model:
    """Move the layers of a built model onto oddconv's kernels, in place.

    These layers are swapped: every depthwise `nn.ConvTranspose2d`, the deformable convolutions of torchvision and mmcv,
    spconv's convolutions and pooling, and the deformable attention of Hugging Face's models. Each stays an instance of
    its old class, with the same parameters, hooks and `state_dict`. Other layers are left alone.

    Args:
        model: Any module. It may itself be one of those layers.

    Returns:
        The same model.

    >>> from torch import nn
    >>> from oddconv.torch import accelerate
    >>> model = accelerate(nn.Sequential(nn.Conv2d(4, 8, 1), nn.ConvTranspose2d(8, 8, 4, stride=2, groups=8)))
    >>> [type(layer).__name__ for layer in model]
    ['Conv2d', 'DepthwiseConvTranspose2d']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for layer in model.modules():
        if not isinstance(layer, nn.ConvTranspose2d) or _is_depthwise(layer):
            _swap(layer)
    return model


def _is_depthwise(layer: nn.ConvTranspose2d) -> bool:
    return layer.groups == layer.in_channels and layer.weight.is_floating_point()


def _swap(layer: nn.Module) -> None:
    """Give a layer its accelerated class, if it has one."""
    if not parametrize.is_parametrized(layer):
        layer.__class__ = _accelerated(cast(type, type(layer)))
    else:  # its class is its own, and PyTorch expects the real one as that class's only base
        type(layer).__bases__ = (_accelerated(type(layer).__bases__[0]),)


@functools.cache
def _accelerated(cls: type) -> type:
    """The subclass of `cls` that runs our kernels, or `cls` itself if there is none.

    Our `forward` comes just before the library's in the method order, so a client's own still runs first.
    """
    if cls is nn.ConvTranspose2d:
        return DepthwiseConvTranspose2d
    for base in cls.__mro__:
        if base is DepthwiseConvTranspose2d or base.__module__ == __name__:
            return cls
        forward = _FORWARDS.get(f"{base.__module__}.{base.__name__}") or _for_transformers(base)
        if forward is None and base is not nn.ConvTranspose2d:
            continue
        members = {"__module__": __name__, "__reduce_ex__": lambda self, _: (_blank, (cls,), self.__getstate__())}
        if base is cls:
            return type(cls.__name__, (cls,), {**members, "forward": forward})
        return type(cls.__name__, (cls, _accelerated(base)), members)
    return cls


def _for_transformers(cls: type) -> Callable[..., object] | None:
    """Our `forward` for a class of Hugging Face's deformable attention, or None for any other class.

    Each of its models has a copy of the attention core: a module, or a function that `forward` calls.
    """
    forward = vars(cls).get("forward")
    function = "multi_scale_deformable_attention"
    if not cls.__module__.startswith("transformers.models.") or not isinstance(forward, FunctionType):
        return None
    if cls.__name__ == "MultiScaleDeformableAttention":
        return attention.transformers_attention_forward
    if function not in forward.__code__.co_names:
        return None
    names = {**forward.__globals__, function: attention.multi_scale_deformable_attention}
    ours = FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
    ours.__kwdefaults__ = forward.__kwdefaults__
    return ours


def _blank(cls: type) -> object:
    """An empty instance of the accelerated `cls`, for pickle to fill.

    Pickle cannot find a class made at run time, so stored models name this function. It must stay in this module.
    """
    return object.__new__(_accelerated(cls))
