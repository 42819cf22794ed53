"""A faster way to launch Triton kernels, by positional arguments, for sparse networks, which the host's time bounds."""

import operator
from collections.abc import Hashable

from torch import Tensor

from oddconv.dispatch import registry
from oddconv.kernels.gpu.device import ALIGNMENT
from oddconv.kernels.gpu.launching import Code, Configured


class Positional:
    """Takes the arguments that a kernel has not fixed, in its own order: tensors, and then sizes.

    With no constant among them, aligned tensors of the same dtypes always get the same code. So that code is kept, and
    `Configured.enqueue` sees only the first launches, and those with a tensor that is not aligned. The cache of
    `Configured` cannot serve here: its key names every argument, and making that key is the cost that this avoids.

    Tensors named in `steady` are not examined. Each must keep its dtype from call to call, and either be an allocation
    of our own, which is aligned, or be declared to the kernel as unaligned.
    """

    def __init__(self, configured: Configured, steady: tuple[str, ...]) -> None:
        parameters: list[str] = configured.kernel.jitted.arg_names
        self.configured = configured
        self._names = [name for name in parameters if name not in configured.fixed]
        skipped = {*steady, *configured.kernel.sizes}
        self._examined = [place for place, name in enumerate(self._names) if name not in skipped]
        self._fixed = tuple(configured.fixed.values())
        places = [*self._names, *configured.fixed]
        self._in_order = operator.itemgetter(*map(places.index, parameters))
        self._code: registry.Cache[Code] = registry.cache()

    def __call__(self, programs: int, tensors: tuple[Tensor, ...], sizes: tuple[int, ...]) -> None:
        """Run on the current stream."""
        key: tuple[Hashable, ...] = (tensors[0].get_device(),)
        addresses = 0
        for place in self._examined:
            tensor = tensors[place]
            key += (tensor.dtype,)
            addresses |= tensor.data_ptr()
        is_aligned = addresses % ALIGNMENT == 0
        code = self._code.get(key)
        if code is not None and is_aligned and programs:
            code[programs, 1, 1](*self._in_order(tensors + sizes + self._fixed))
            return
        code = self.configured.enqueue(programs, dict(zip(self._names, tensors + sizes, strict=True)))
        if code is not None and is_aligned:
            registry.remember(self._code, key, code)
