"""`torch.nn.functional` on a tensor's features. A loss gives a plain tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from oddconv.torch.minkowski.base import Same, Tensor


def _checked(name: str, input: Same) -> Same:
    if not isinstance(input, Tensor):
        raise TypeError(f"{name} takes a SparseTensor or a TensorField, got {type(input).__name__}")
    return input


def _wrapping(name: str, is_loss: bool = False) -> Callable[..., Any]:
    function: Callable[..., torch.Tensor] = getattr(functional, name)

    def wrapper(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | torch.Tensor:
        out = function(_checked(name, input).features, *args, **kwargs)
        return out if is_loss else input._with(out)

    wrapper.__name__ = wrapper.__qualname__ = name
    return wrapper


def relu(input: Same, inplace: bool = False) -> Same:
    features = _checked("relu", input)._features
    return input._like(features.relu_() if inplace else features.relu())


alpha_dropout = _wrapping("alpha_dropout")
batch_norm = _wrapping("batch_norm")
celu = _wrapping("celu")
dropout = _wrapping("dropout")
elu = _wrapping("elu")
gelu = _wrapping("gelu")
glu = _wrapping("glu")
gumbel_softmax = _wrapping("gumbel_softmax")
hardshrink = _wrapping("hardshrink")
hardsigmoid = _wrapping("hardsigmoid")
hardswish = _wrapping("hardswish")
hardtanh = _wrapping("hardtanh")
leaky_relu = _wrapping("leaky_relu")
linear = _wrapping("linear")
log_softmax = _wrapping("log_softmax")
logsigmoid = _wrapping("logsigmoid")
normalize = _wrapping("normalize")
prelu = _wrapping("prelu")
relu6 = _wrapping("relu6")
rrelu = _wrapping("rrelu")
selu = _wrapping("selu")
sigmoid = _wrapping("sigmoid")
silu = _wrapping("silu")
softmax = _wrapping("softmax")
softmin = _wrapping("softmin")
softplus = _wrapping("softplus")
softshrink = _wrapping("softshrink")
softsign = _wrapping("softsign")
tanh = _wrapping("tanh")
tanhshrink = _wrapping("tanhshrink")
threshold = _wrapping("threshold")

binary_cross_entropy = _wrapping("binary_cross_entropy", is_loss=True)
binary_cross_entropy_with_logits = _wrapping("binary_cross_entropy_with_logits", is_loss=True)
cross_entropy = _wrapping("cross_entropy", is_loss=True)
hinge_embedding_loss = _wrapping("hinge_embedding_loss", is_loss=True)
kl_div = _wrapping("kl_div", is_loss=True)
l1_loss = _wrapping("l1_loss", is_loss=True)
mse_loss = _wrapping("mse_loss", is_loss=True)
multi_margin_loss = _wrapping("multi_margin_loss", is_loss=True)
multilabel_margin_loss = _wrapping("multilabel_margin_loss", is_loss=True)
multilabel_soft_margin_loss = _wrapping("multilabel_soft_margin_loss", is_loss=True)
nll_loss = _wrapping("nll_loss", is_loss=True)
poisson_nll_loss = _wrapping("poisson_nll_loss", is_loss=True)
smooth_l1_loss = _wrapping("smooth_l1_loss", is_loss=True)
soft_margin_loss = _wrapping("soft_margin_loss", is_loss=True)
