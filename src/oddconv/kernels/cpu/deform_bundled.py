"""Deformable convolution with narrow groups, as in ResNeXt, forward and backward.

Neighbouring groups are merged into one with a block-diagonal weight, until they fill a vector. The zeros take
lanes that would have been idle, and each sample is located and blended once for all of them. Zero times
infinity would carry NaN into the other groups, so a result that is not finite is computed again, group by group.
"""

import dataclasses
from typing import Any

import numpy as np

from oddconv.dispatch.kernel import Constants, Declined, Kernel, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.cpu import deform_backward, deform_forward, sampling
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.deform import DeformProblem

_WIDTH = 16  # channels


def _merged(p: DeformProblem) -> DeformProblem:
    most = min(_WIDTH * p.groups // max(p.channels, p.out_channels), p.groups)
    return dataclasses.replace(p, groups=p.groups // next((n for n in range(most, 1, -1) if p.groups % n == 0), 1))


def _diagonal(p: DeformProblem, merged_weight: Array) -> Array:
    """The view [bundles, groups in each, outputs, inputs and taps] of the blocks that are not zero."""
    size = merged_weight.shape[1] * p.groups // p.channels
    blocks = merged_weight.reshape(p.groups // size, size, p.out_channels // p.groups, size, -1)
    view: Array = np.einsum("bgogi->bgoi", blocks)
    return view


def _merged_weight(p: DeformProblem, weight: Array) -> Array:
    merged = np.zeros((p.out_channels, p.channels // _merged(p).groups, *weight.shape[2:]), weight.dtype)
    blocks = _diagonal(p, merged)
    blocks[...] = weight.reshape(blocks.shape)
    return merged


class _Bundled(Kernel):
    name = "bundled"

    def score(self, problem: DeformProblem) -> float | Declined:
        if _merged(problem).groups == problem.groups:
            return Declined(f"needs groups of at most {_WIDTH // 2} channels, that can be merged evenly")
        return sampling.too_large(problem) or Score.TUNED + 10


class Bundled(_Bundled):
    _plain = deform_forward.Tiled()

    def prepare(self, problem: DeformProblem, constants: Constants) -> Any:
        if "weight" not in constants:
            return None
        return constants.derived(self, lambda: Constants(weight=_merged_weight(problem, constants["weight"])))

    def run(self, p: DeformProblem, state: Any, /, weight: Array, **operands: Any) -> Array:
        merged, constants = _merged(p), state or Constants(weight=_merged_weight(p, weight))
        out = self._plain.run(merged, self._plain.prepare(merged, constants), **constants, **operands)
        if np.isfinite(out).all():
            return out
        return self._plain.run(p, self._plain.prepare(p, Constants()), weight=weight, **operands)


class BundledGrad(_Bundled):
    _plain = deform_backward.Tiled()

    def run(self, p: DeformProblem, state: None, /, weight: Array, **operands: Any) -> dict[str, Array]:
        grads = self._plain.run(_merged(p), None, weight=_merged_weight(p, weight), **operands)
        if "weight" in grads:
            grads["weight"] = np.ascontiguousarray(_diagonal(p, grads["weight"])).reshape(weight.shape)
        if all(np.isfinite(grad).all() for grad in grads.values()):
            return grads
        return self._plain.run(p, None, weight=weight, **operands)


register_kernel(keys.DEFORM.op, Bundled(), dtypes=FLOATS)
register_kernel(keys.DEFORM_GRAD.op, BundledGrad(), dtypes=FLOATS)
