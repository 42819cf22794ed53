"""`MinkowskiFunctional`: `torch.nn.functional` on the features [n, C] of a `SparseTensor` or a `TensorField`.

Each function takes such a tensor first, and then the arguments of PyTorch's function of the same name. It gives a
tensor on the same coordinates, except that a loss gives a plain one.

>>> import torch
>>> from oddconv.torch import minkowski as ME
>>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
>>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
>>> scores = ME.MinkowskiFunctional.softmax(x, dim=1)
>>> scores.F[0].tolist()
[0.25, 0.25, 0.25, 0.25]
>>> ME.MinkowskiFunctional.l1_loss(scores, torch.zeros(3, 4))
tensor(0.2500)
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from oddconv.torch.minkowski.base import Same, Tensor

_DOCSTRING = """`torch.nn.functional.{name}` on a tensor's features [n, C].

Args:
    input: A `SparseTensor` or a `TensorField`.
    *args: PyTorch's other arguments, as are `kwargs`. Any tensors among them are plain.

Returns:
    {result}

>>> import torch
>>> from oddconv.torch import minkowski as ME
>>> x = ME.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0], [0, 1]], dtype=torch.int32))
>>> ME.MinkowskiFunctional.{name}({arguments}).shape
torch.Size({shape})
"""


def _checked(name: str, input: Same) -> Same:
    if not isinstance(input, Tensor):
        raise TypeError(f"{name} takes a SparseTensor or a TensorField, got {type(input).__name__}")
    return input


def _wrapping(name: str, example: str = "x", channels: int = 4, is_loss: bool = False) -> Callable[..., Any]:
    """PyTorch's function for our tensors. Its docstring calls it on `example`, for a result of this many `channels`."""
    function: Callable[..., torch.Tensor] = getattr(functional, name)

    def wrapper(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | torch.Tensor:
        out = function(_checked(name, input).features, *args, **kwargs)
        return out if is_loss else input._with(out)

    wrapper.__name__ = wrapper.__qualname__ = name
    result = "The loss, as a plain tensor." if is_loss else "A tensor on the same coordinates, with the new features."
    shape = [] if is_loss else [2, channels]
    wrapper.__doc__ = _DOCSTRING.format(name=name, result=result, arguments=example, shape=shape)
    return wrapper


def relu(input: Same, inplace: bool = False) -> Same:
    """`torch.nn.functional.relu` on a tensor's features [n, C]. With `inplace`, it also changes those of `input`.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> x = ME.SparseTensor(torch.tensor([[-1.0, 2.0]]), torch.tensor([[0, 0]], dtype=torch.int32))
    >>> ME.MinkowskiFunctional.relu(x).F.tolist()
    [[0.0, 2.0]]
    """
    features = _checked("relu", input)._features
    return input._like(features.relu_() if inplace else features.relu())


alpha_dropout = _wrapping("alpha_dropout")
batch_norm = _wrapping("batch_norm", "x, torch.zeros(4), torch.ones(4)")
celu = _wrapping("celu")
dropout = _wrapping("dropout")
elu = _wrapping("elu")
gelu = _wrapping("gelu")
glu = _wrapping("glu", channels=2)
gumbel_softmax = _wrapping("gumbel_softmax")
hardshrink = _wrapping("hardshrink")
hardsigmoid = _wrapping("hardsigmoid")
hardswish = _wrapping("hardswish")
hardtanh = _wrapping("hardtanh")
leaky_relu = _wrapping("leaky_relu")
linear = _wrapping("linear", "x, torch.ones(8, 4)", channels=8)
log_softmax = _wrapping("log_softmax", "x, dim=1")
logsigmoid = _wrapping("logsigmoid")
normalize = _wrapping("normalize")
prelu = _wrapping("prelu", "x, torch.tensor([0.25])")
relu6 = _wrapping("relu6")
rrelu = _wrapping("rrelu")
selu = _wrapping("selu")
sigmoid = _wrapping("sigmoid")
silu = _wrapping("silu")
softmax = _wrapping("softmax", "x, dim=1")
softmin = _wrapping("softmin", "x, dim=1")
softplus = _wrapping("softplus")
softshrink = _wrapping("softshrink")
softsign = _wrapping("softsign")
tanh = _wrapping("tanh")
tanhshrink = _wrapping("tanhshrink")
threshold = _wrapping("threshold", "x, 0.5, 0.0")

binary_cross_entropy = _wrapping("binary_cross_entropy", "x, torch.ones(2, 4)", is_loss=True)
binary_cross_entropy_with_logits = _wrapping("binary_cross_entropy_with_logits", "x, torch.ones(2, 4)", is_loss=True)
cross_entropy = _wrapping("cross_entropy", "x, torch.tensor([0, 3])", is_loss=True)
hinge_embedding_loss = _wrapping("hinge_embedding_loss", "x, torch.ones(2, 4)", is_loss=True)
kl_div = _wrapping("kl_div", "x, x.F, reduction='sum'", is_loss=True)
l1_loss = _wrapping("l1_loss", "x, torch.ones(2, 4)", is_loss=True)
mse_loss = _wrapping("mse_loss", "x, torch.ones(2, 4)", is_loss=True)
multi_margin_loss = _wrapping("multi_margin_loss", "x, torch.tensor([0, 3])", is_loss=True)
multilabel_margin_loss = _wrapping("multilabel_margin_loss", "x, torch.full((2, 4), -1)", is_loss=True)
multilabel_soft_margin_loss = _wrapping("multilabel_soft_margin_loss", "x, torch.ones(2, 4)", is_loss=True)
nll_loss = _wrapping("nll_loss", "x, torch.tensor([0, 3])", is_loss=True)
poisson_nll_loss = _wrapping("poisson_nll_loss", "x, torch.ones(2, 4)", is_loss=True)
smooth_l1_loss = _wrapping("smooth_l1_loss", "x, torch.ones(2, 4)", is_loss=True)
soft_margin_loss = _wrapping("soft_margin_loss", "x, torch.ones(2, 4)", is_loss=True)
