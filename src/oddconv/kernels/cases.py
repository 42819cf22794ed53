"""A definition's samples as calls that any of its kernels can be given, for `doctor` and the tests."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oddconv.base.checks import Array, Attribute
from oddconv.base.drawing import Draw, Sample
from oddconv.dispatch import registry
from oddconv.dispatch.caller import Caller
from oddconv.dispatch.frame import ARRAYS
from oddconv.dispatch.kernel import Declined, Kernel
from oddconv.dispatch.options import requesting
from oddconv.ops.indices import bare
from oddconv.ops.operator import Operator, Problem, Role, definitions


class Case(NamedTuple):
    """One test call of an operator, which can be run on any of its kernels."""

    operator: Operator
    operands: dict[str, Any]
    attributes: dict[str, Attribute]
    wrt: frozenset[str] | None = None

    @staticmethod
    def of(operator: Operator, sample: Sample, draw: Draw, every_gradient: bool = False) -> "Case":
        """The test call for a sample.

        For a gradient operator the sample loses its epilogue, and gains the gradients of its outputs.
        """
        if operator.forward is None:
            return Case(operator, sample.operands, sample.attributes)
        fused = operator.forward.named(Role.FUSED)
        operands = {name: x for name, x in sample.operands.items() if name not in fused}
        attributes = {name: value for name, value in sample.attributes.items() if name not in ("relu", "eps")}
        problem = Case(operator.forward, operands, attributes).problem
        names = [name for name in operator.forward.named(Role.DIFFERENTIABLE) if operands.get(name) is not None]
        for name in operator.forward.named(Role.ADDEND):
            operands[name] = np.zeros(operator.outputs[0].known_shape(problem)[1], problem.dtype)
            names.append(name)
        for name, output in operator.output_grads.items():
            operands[name] = draw.floats(*output.known_shape(problem))
        some = names if every_gradient else draw.pick(names, draw.rng.choice(names, 2).tolist())
        return Case(operator, operands, attributes, frozenset(some))

    @property
    def problem(self) -> Problem:
        return Caller(self.operator).problem(self.operands, self.attributes, ARRAYS)

    def suits(self, kernel: Kernel) -> bool:
        return not isinstance(kernel.score(self.problem), Declined)

    def run(self, kernel: str | None, caller: Callable[[Operator], Caller[object]] = Caller) -> dict[str, Any]:
        """The outputs, or the wanted gradients, by name."""
        with requesting(self.operator.name, kernel):
            result = caller(self.operator)(self.operands, self.attributes, self.wrt)
        return {name: bare(part) for name, part in self.operator.by_name(result).items()}

    def answer(self) -> dict[str, Array]:
        """The reference's result. Floats with a gradient, and all computed from them, are in float64."""
        if not (self.operator.forward or self.operator).named(Role.DIFFERENTIABLE):
            return self.run("reference")
        wide = {name: x.astype(float) for name, x in self.operands.items() if x is not None and x.dtype.kind == "f"}
        return self._replace(operands=self.operands | wide).run("reference")


def usual_cases(operator: Operator, widths: Sequence[int]) -> Iterator[Case]:
    draw = Draw(seed=0)
    for width in widths:
        for sample in operator.usual(draw, width):
            yield Case.of(operator, sample, draw, every_gradient=True)


def tuned_kernels(device: str) -> Iterator[tuple[Operator, Kernel]]:
    """Every kernel of every operator on a device, but for the references."""
    for operator in definitions().values():
        for name, entry in registry.registered(registry.Key(operator.name, device, operator.layout)).items():
            if name != "reference":
                yield operator, entry.kernel
