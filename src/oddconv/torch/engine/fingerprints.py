"""A fingerprint of a call's tensors: the device, dtype, shape and strides of each, row counts left out.

Reading those from Python takes as long as a tiny layer does, so the latest fingerprints are kept with a guard that
recognises their tensors in one call.
"""

from collections.abc import Callable, Hashable, Mapping

from torch import Tensor

from oddconv.dispatch import registry
from oddconv.dispatch.binding import Operands
from oddconv.ops.indices import Indices, bare
from oddconv.torch.engine import private

_ALIKE = 4  # guards tried for tensors whose first two shapes agree


class Fingerprints:
    """One op's recent fingerprints. `static` gives each operand's axes that are no row count."""

    def __init__(self, static: Mapping[str, slice]) -> None:
        self._static = static
        self._latest: registry.Cache[list[tuple[Callable[..., bool], Hashable]]] = registry.cache()

    def of(self, operands: Operands) -> Hashable | None:
        """The operands' fingerprint, or None unless all are plain tensors."""
        names, tensors = [], []
        for name, x in operands.items():
            if x is not None:
                names.append(name)
                tensors.append(x.array if isinstance(x, Indices) else x)
        try:
            second = len(tensors) > 1
            hint = (*names, tensors[0].shape[-1], tensors[second].shape[self._static[names[second]]])
        except (AttributeError, IndexError, RuntimeError):  # one of the two is no tensor, or a scalar
            return self._read(operands) if private.are_plain(tensors) else None
        guarded = self._latest.get(hint, [])
        for guard, fingerprint in guarded:
            if guard(*tensors):
                return fingerprint
        if not private.are_plain(tensors):
            return None
        fingerprint = self._read(operands)
        if made := self.guard(operands):
            registry.remember(self._latest, hint, [(made, fingerprint), *guarded][:_ALIKE])
        return fingerprint

    def guard(self, operands: Operands) -> Callable[..., bool] | None:
        """A quick test of whether other tensors have these operands' fingerprint, if PyTorch offers one."""
        return private.guard([bare(x) for x in operands.values() if x is not None], *self._free(operands))

    def _read(self, operands: Operands) -> Hashable:
        """Compute a fingerprint, as a frozenset since that keeps its hash. Index arrays' strides are left out."""
        marks = []
        for name, x in operands.items():
            if x is not None:
                tensor: Tensor = x.array if isinstance(x, Indices) else x
                strides = tensor.stride() if tensor is x else None
                marks.append((name, tensor.device, tensor.dtype, tensor.shape[self._static[name]], strides))
        return frozenset(marks)

    def _free(self, operands: Operands) -> tuple[list[list[int | None]], list[list[int | None]]]:
        """Each tensor's sizes and strides, with None for those that the fingerprint leaves out."""
        sizes, strides = [], []
        for name, x in operands.items():
            if x is not None:
                tensor = x.array if isinstance(x, Indices) else x
                static = range(tensor.dim())[self._static[name]]
                sizes.append([size if axis in static else None for axis, size in enumerate(tensor.shape)])
                strides.append([stride if tensor is x else None for stride in tensor.stride()])
        return sizes, strides
