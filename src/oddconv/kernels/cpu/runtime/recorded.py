"""Running on NumPy arrays a function that records a plan, so that the runner and the native library share it."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.frame import ARRAYS, Frame
from oddconv.dispatch.options import team
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View


def readable(array: Array, order: str = "C") -> Array:
    """The array, or a copy if it is misaligned, byte-swapped or, with the order "C", not row-major."""
    flags = array.flags
    if flags.aligned and array.dtype.isnative and (order != "C" or flags.c_contiguous):
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


class Recorded:
    """`record(plan, *views, **settings)`, which returns outputs of the plan, as a function of arrays.

    A plan is recorded once for each dtype and number of axes of the arrays, and each value of the settings. Every size
    is free, so the caller checks that the shapes agree. Threads may share it.
    """

    def __init__(self, record: Callable[..., Sequence[View]]) -> None:
        self._record = record
        self._plans: dict[Hashable, tuple[Executor, list[str]]] = {}

    def __call__(self, *arrays: Array, frame: Frame = ARRAYS, **settings: Hashable) -> list[Array]:
        dense = [readable(array) for array in arrays]
        key = (*[(array.dtype, array.ndim) for array in dense], *settings.items())
        if key not in self._plans:
            self._plans[key] = self._planned(dense, settings)
        executor, names = self._plans[key]
        arguments: dict[str, int | Array] = {}
        for number, array in enumerate(dense):
            arguments[str(number)] = array
            for axis, size in enumerate(array.shape):
                arguments[f"{number}.{axis}"] = size
        outputs = executor(team(frame.threads()), frame, **arguments)
        return [outputs[name] for name in names]

    def _planned(self, arrays: Sequence[Array], settings: dict[str, Hashable]) -> tuple[Executor, list[str]]:
        """The plan's executor, and the names of its results."""
        plan = Plan()
        views = []
        for number, array in enumerate(arrays):
            shape = tuple(plan.argument(f"{number}.{axis}") for axis in range(array.ndim))
            views.append(View.dense(plan.argument(str(number)), shape, array.dtype.name))
        results = self._record(plan, *views, **settings)
        return Executor(plan), [repr(view.start) for view in results]
