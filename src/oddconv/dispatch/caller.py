"""The one path from operands to a kernel, for functions, modules and loaded models.

The operands' *fingerprint* is the dtype, shape and strides of each, row counts left out. The first call with a
fingerprint, attributes and options is validated, and its kernel chosen, bound and reshaped. Later ones look
the resulting function up and run it.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Generic

from typing_extensions import TypeVar

from oddconv.base.checks import ITEMSIZE, Array, AttributeValues
from oddconv.base.memory import check_fits
from oddconv.dispatch import registry
from oddconv.dispatch.binding import Bindable, Call, Operands, Run, Unbound, held
from oddconv.dispatch.explain import report, watchers
from oddconv.dispatch.frame import ARRAYS, Frame
from oddconv.dispatch.kernel import Constants, Withdrawn
from oddconv.dispatch.options import current, thread_count
from oddconv.dispatch.registry import Choice, Key
from oddconv.ops.indices import Indices, bare
from oddconv.ops.operator import Operand, Operator, Problem, Role

R = TypeVar("R", default=Array)

_INDEX_TYPES = ("int32", "int64")
_SLOW_WORK = 10**8
_warned: set[str] = set()


class Caller(Generic[R]):
    """Calls one operator on NumPy arrays. Threads may share it.

    `R` is the result's type: an array, a tuple if there are several outputs, or a dict of gradients.

    `constants` are those of the operands that the owner promises never to write to, so that a kernel may pack them.
    """

    threads: Callable[[], int] = staticmethod(thread_count)

    def __init__(self, operator: Operator, constants: Mapping[str, Array] | None = None) -> None:
        self.operator = operator
        self._constants = None if constants is None else Constants(constants)
        self._runs: registry.Cache[Callable[[Operands], R]] = registry.cache()
        self._latest: Unbound | None = None
        counted = [operand for operand in operator.operands if operand.rows]
        self._counted = bool(counted)
        self._operands = {operand.name: operand for operand in (operator.forward or operator).operands}
        self._operands |= {operand.name: operand for operand in operator.operands}
        self._static = {name: _static_axes(operand) for name, operand in self._operands.items()}
        firsts = {operand.rows: operand for operand in reversed(counted)}
        tied = [(operand, firsts[operand.rows]) for operand in counted if operand is not firsts[operand.rows]]
        self._tied = [(operand.name, first.name, first.rows_axis) for operand, first in tied]

    def __call__(
        self,
        operands: Operands,
        attributes: AttributeValues,
        wrt: frozenset[str] | None = None,
        fingerprint: Hashable = None,
    ) -> R:
        """The attributes' values must be hashable. `fingerprint` is that of the operands, if it is already known."""
        key = (fingerprint or self.fingerprint(operands), self.threads(), current(), wrt, *attributes.items())
        run = self._runs.get(key)
        for name, first, axis in self._tied:
            if run and operands.get(name) is not None and operands[name].shape[0] != bare(operands[first]).shape[axis]:
                run = None  # so that it is refused
        try:
            return self._examine(key, operands, attributes, wrt) if run is None or watchers() else run(operands)
        except Withdrawn:  # no kernel writes to an operand, so the call can start again
            registry.forget()
        return self._examine(key, operands, attributes, wrt)

    def remembered(self, operands: Operands, attributes: AttributeValues) -> Run | None:
        """The cached function for a forward call with such operands and attributes, or None."""
        return self._runs.get((self.fingerprint(operands), self.threads(), current(), None, *attributes.items()))

    def fingerprint(self, operands: Operands) -> Hashable:
        """The operands' part of the cache key: their dtypes, shapes without row counts, and strides.

        The strides of an `Indices` are left out, since kernels look at those in each call.
        """
        marks: list[Hashable] = []
        for name, x in operands.items():
            if isinstance(x, Indices):
                marks += name, x.array.dtype, x.array.shape[self._static[name]]
            elif x is not None:
                marks += name, x.dtype, x.shape[self._static[name]], x.strides, x.flags.aligned
        return tuple(marks)

    def frame(self, operands: Operands) -> Frame:
        return ARRAYS

    def adapted(self, run: Run, call: Call, operands: Operands) -> Run:
        """A kernel's function, as one that takes and gives the framework's arrays."""
        return run

    def problem(self, operands: Operands, attributes: AttributeValues, frame: Frame, traced: bool = False) -> Problem:
        """Validate a call."""
        arrays = {name: bare(operands.get(name)) for name in self._operands}
        floats = {name: x for name, x in arrays.items() if self._operands[name].role is not Role.INDEX}
        for name, x in arrays.items():
            if name not in floats and x is not None and frame.dtype_name(x) not in _INDEX_TYPES:
                raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
        first = next(iter(arrays.values()))
        dtype = frame.dtype(floats) if floats else frame.dtype_name(first)
        shapes = {name: None if x is None else tuple(x.shape) for name, x in arrays.items()}
        return self.operator.problem(shapes, attributes, dtype, frame.is_channels_last(first), traced)

    def _examine(
        self, key: tuple[Hashable, ...], operands: Operands, attributes: AttributeValues, wrt: frozenset[str] | None
    ) -> R:
        """The slow path: validate the call, choose and prepare a kernel, cache its function, and run it."""
        operator = self.operator
        frame = self.frame(operands)
        given = operands
        operands = held(operator, operands)
        problem = self.problem(operands, attributes, frame)
        choice = registry.choose(Key(operator.name, frame.device, operator.layout), problem, frame.target)
        run = self._runs.get(key)
        if run is None:
            run = self._prepared(choice, Call.of(operator, problem, operands, wrt, frame, self._constants), operands)
            reusable = isinstance(choice.kernel, Bindable) and (choice.by_spec or not self._counted)
            if reusable and key[0] and all(given[name] is operands[name] for name in given):
                registry.remember(self._runs, key, run)
        result = run(operands)
        report(choice)  # only now, since the kernel might have withdrawn
        return result

    def _prepared(self, choice: Choice, call: Call, operands: Operands) -> Run:
        if call.frame.device == "cpu" and hasattr(call.problem, "out_shape"):
            check_fits("the output", call.problem.out_shape, ITEMSIZE[call.problem.dtype])
        if isinstance(choice.kernel, Bindable):
            return self.adapted(choice.kernel.reshape(call), call, operands)
        _warn_if_slow(choice)
        return self.adapted(self._unbound(choice, call), call, operands)

    def _unbound(self, choice: Choice, call: Call) -> Unbound:
        """Wrap a kernel that is not `Bindable`. A loaded model keeps the result until the problem changes."""
        latest = self._latest
        if latest is None or latest.kernel is not choice.kernel or latest.call.problem != call.problem:
            latest = Unbound(choice.kernel, call)
            self._latest = None if self._constants is None else latest
        return latest


def _static_axes(operand: Operand) -> slice:
    """The axes of an operand that are not its row count, which is the first axis or the last."""
    if operand.rows is None:
        return slice(None)
    return slice(-1) if operand.rows_axis else slice(1, None)


def _warn_if_slow(choice: Choice) -> None:
    op = choice.key.op
    unasked = current().requested is None
    if choice.kernel.name == "reference" and choice.problem.work > _SLOW_WORK and unasked and op not in _warned:
        _warned.add(op)
        warnings.warn(f"a large problem runs on the slow reference kernel:\n{choice}", RuntimeWarning, 2)
