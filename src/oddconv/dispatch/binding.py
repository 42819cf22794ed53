"""From a chosen kernel to a function of operands, in XNNPACK's three steps: create, reshape, run.

A built-in kernel is *bound* once for each spec, which is a problem without its sizes. It is *reshaped* for each
arrangement of its operands in memory, and the function that this gives passes on only pointers and row counts.
Any other kernel gets the whole problem in `prepare` and `run`.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeAlias, cast

from typing_extensions import NamedTuple, TypeVar

from oddconv.dispatch import registry
from oddconv.dispatch.frame import ARRAYS, Frame, Layout
from oddconv.dispatch.kernel import Builtin, Constants, Declined, Kernel, Score
from oddconv.dispatch.options import Team, team
from oddconv.ops.epilogue import NORM, FusedProblem, finish
from oddconv.ops.indices import Indices, bare
from oddconv.ops.operator import Operator, P, P_co, Problem, Role, changed

P_contra = TypeVar("P_contra", bound=Problem, default=Problem, contravariant=True)

Operands: TypeAlias = dict[str, Any]  # by name; one that is left out is None or absent
Run: TypeAlias = Callable[[Operands], Any]


class Call(NamedTuple, Generic[P_co]):
    """A description of a call, for a kernel to plan from: everything but the operands' addresses and row counts."""

    operator: Operator
    problem: P_co
    layouts: Mapping[str, Layout]  # of the operands that are given
    wrt: frozenset[str] | None  # the gradients wanted, if the operator is one
    frame: Frame
    team: Team
    constants: Constants | None  # the operands that will never change, which only a loaded model has

    @property
    def wanted(self) -> frozenset[str]:
        return self.wrt or frozenset()

    def native(self, operand: Any) -> Any:
        """`Frame.native` for any operand, even None. An `Indices` stays one, and shares its cache with the original."""
        if not isinstance(operand, Indices):
            return None if operand is None else self.frame.native(operand)
        array = self.frame.native(operand.array)
        return operand if array is operand.array else Indices(array, operand.known)

    @staticmethod
    def of(
        operator: Operator,
        problem: P,
        operands: Operands,
        wrt: frozenset[str] | None,
        frame: Frame,
        constants: Constants | None = None,
    ) -> "Call[P]":
        given = {operand.name: bare(operands.get(operand.name)) for operand in operator.operands}
        layouts = {name: frame.layout(x) for name, x in given.items() if x is not None}
        return Call(operator, problem, layouts, wrt, frame, team(frame.threads()), constants)


class Bound(ABC, Generic[P_contra]):
    """A built-in kernel for one class of problem, with one spec and target.

    Its constructor chooses tiles. Threads may share it.
    """

    name: ClassVar[str]

    @staticmethod
    def score(spec: Any, target: Any) -> float | Declined:
        return Score.TUNED

    @abstractmethod
    def __init__(self, spec: Any, target: Any) -> None: ...

    @abstractmethod
    def reshape(self, call: Call[P_contra]) -> Run: ...


class Bindable(Builtin):
    """The registry's entry for a `Bound` class. It creates one instance for each spec and target, and caches it."""

    def __init__(
        self, operator: Operator, name: str, load: Callable[[], type[Bound]], frame: Callable[[Operands], Frame]
    ) -> None:
        """`load` gives the class, and `frame` the frame of operands that are in the device's own form."""
        self.operator = operator
        self.name = name
        self._load = load
        self._frame = frame
        self._bound: registry.Cache[Bound] = registry.cache()

    def score_spec(self, spec: Hashable, target: Any) -> float | Declined:
        return self._load().score(spec, target)

    def bound(self, spec: Hashable, target: Hashable) -> Bound:
        if (bound := self._bound.get((spec, target))) is None:
            bound = registry.remember(self._bound, (spec, target), self._load()(spec, target))
        return bound

    def reshape(self, call: Call) -> Run:
        return self.bound(call.problem.spec, call.frame.target).reshape(call)

    def run(self, problem: Problem, state: None, /, wrt: frozenset[str] | None = None, **operands: Any) -> Any:
        """Create, reshape and run in one go, for a user's kernel that delegates to this one."""
        operands = held(self.operator, operands)
        return self.reshape(Call.of(self.operator, problem, operands, wrt, self._frame(operands)))(operands)


def serve(operator: Operator[P], kind: type[Bound[P]], dtypes: Iterable[str] | None = None) -> None:
    """Register a class of bound CPU kernels."""
    kernel = Bindable(operator, kind.name, lambda: cast(type[Bound], kind), lambda operands: ARRAYS)
    registry.register_kernel(operator.name, kernel, layout=operator.layout, dtypes=dtypes)


def held(operator: Operator, operands: Operands) -> Operands:
    """The operands, with each plain index array wrapped in the `Indices` class that the operator declares for it."""
    holders = {operand.name: operand.holder for operand in operator.operands if operand.holder}
    return {
        name: holders[name](x) if name in holders and x is not None and not isinstance(x, Indices) else x
        for name, x in operands.items()
    }


class Unbound:
    """Adapts a kernel with `prepare` and `run`, such as a user's or a reference, to a function of the operands.

    With constants, it keeps the prepared state for as long as it lives.
    """

    def __init__(self, kernel: Kernel, call: Call) -> None:
        self._foreign = not isinstance(kernel, Builtin)
        self._problem = call.problem
        self._normalises = self._foreign and any(name in call.layouts for name in NORM)
        if self._normalises:  # a user's kernel knows only the bias, the residual and ReLU, which come in another order
            self._problem = changed(call.problem, relu=False)
        self.kernel = kernel
        self.call = call
        if call.constants is not None:
            self._state = kernel.prepare(self._problem, call.constants)
            weakref.finalize(self, kernel.release, self._state)

    def __call__(self, operands: Operands) -> Any:
        call = self.call
        fused = self.call.operator.named(Role.FUSED)
        arguments = {operand.name: call.native(operands.get(operand.name)) for operand in call.operator.operands}
        if self._foreign:
            arguments = {name: bare(x) for name, x in arguments.items()}
        arguments = {name: x for name, x in arguments.items() if x is not None or name not in fused}
        afterwards = {name: arguments.pop(name) for name in fused if self._normalises and name in arguments}
        if call.wrt is not None:
            arguments["wrt"] = call.wrt
        result = self._run(arguments)
        if afterwards:
            problem = cast(FusedProblem, call.problem)
            result[...] = finish(result, problem.relu, problem.eps, **afterwards)
        return result

    def _run(self, arguments: Operands) -> Any:
        if self.call.constants is not None:
            return self.kernel.run(self._problem, self._state, **arguments)
        return run_once(self.kernel, self._problem, arguments)


def run_once(kernel: Kernel, problem: Problem, operands: Operands) -> Any:
    """Prepare a kernel, run it and release its state."""
    state = kernel.prepare(problem, Constants())
    try:
        return kernel.run(problem, state, **operands)
    finally:
        kernel.release(state)
