"""Deformable convolution with narrow groups, as in ResNeXt, forward and backward.

weight [M, C / groups, *kernel] -> block-diagonal [M, C / merged groups, *kernel] -> the `Tiled` kernels.

Neighbouring groups are merged into one with a block-diagonal weight, until they fill a vector. The zeros take
lanes that would have been idle, and each sample is located and blended once for all of them. Zero times
infinity would carry NaN into the other groups, so a result that is not finite is computed again, group by group.
"""

import functools
from dataclasses import replace

import numpy as np

from oddconv.base.bundles import bundle_size
from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.dispatch.frame import ARRAYS
from oddconv.dispatch.kernel import Constants, Declined, Score
from oddconv.kernels.cpu.deform import backward, forward, sampling
from oddconv.ops.deform import DEFORM, DeformProblem
from oddconv.ops.images import ImageSpec

_WIDTH = 16  # channels


def _merged(p: DeformProblem) -> DeformProblem:
    size = bundle_size(p.groups, p.channels // p.groups, p.out_channels // p.groups, _WIDTH)
    return replace(p, groups=p.groups // size)


def _diagonal(p: DeformProblem, merged_weight: Array) -> Array:
    """The view [bundles, groups in each, outputs, inputs and taps] of the blocks that are not zero."""
    size = merged_weight.shape[1] * p.groups // p.channels
    blocks = merged_weight.reshape(p.groups // size, size, p.out_channels // p.groups, size, -1)
    view: Array = np.einsum("bgogi->bgoi", blocks)
    return view


class Bundled(Bound[DeformProblem]):
    name = "bundled"
    plain: type[Bound[DeformProblem]] = forward.Tiled

    @staticmethod
    def score(spec: ImageSpec, target: None) -> float | Declined:
        if _merged(spec.layer).groups == spec.layer.groups:
            return Declined(f"needs groups of at most {_WIDTH // 2} channels, that can be merged evenly")
        return sampling.too_large(spec) or Score.TUNED + 10

    def __init__(self, spec: ImageSpec, target: None) -> None:
        p = spec.layer
        merged = _merged(spec.layer)
        self._layer = p
        self._weight_shape = (p.out_channels, p.channels // merged.groups, *p.window.kernel)
        self._merged, self._apart = self.plain(spec._replace(layer=merged), target), self.plain(spec, target)

    def _merge(self, weight: Array) -> Array:
        merged = np.zeros(self._weight_shape, np.promote_types(self._layer.dtype, np.float32))
        blocks = _diagonal(self._layer, merged)
        blocks[...] = weight.reshape(blocks.shape)
        return merged

    def reshape(self, call: Call[DeformProblem]) -> Run:
        frame = call.frame
        constants = None
        if call.constants is not None and "weight" in call.constants:
            weight = call.constants["weight"]
            constants = call.constants.derived(Bundled, lambda: Constants(weight=self._merge(weight)))
        example = self._merge(np.zeros(call.layouts["weight"].shape))
        layouts = {**call.layouts, "weight": ARRAYS.layout(example)}
        merged = self._merged.reshape(
            call._replace(problem=_merged(call.problem), layouts=layouts, constants=constants)
        )
        apart = functools.cache(lambda: self._apart.reshape(call._replace(constants=None)))

        def run(operands: Operands) -> Array | dict[str, Array]:
            weight = constants["weight"] if constants else self._merge(frame.native(operands["weight"]))
            result: Array | dict[str, Array] = merged({**operands, "weight": frame.own(weight)})
            if isinstance(result, dict) and "weight" in result:
                blocks = np.ascontiguousarray(_diagonal(self._layer, result["weight"]))
                result["weight"] = blocks.reshape(call.layouts["weight"].shape)
            parts = result.values() if isinstance(result, dict) else [result]
            finite = all(np.isfinite(frame.native(frame.own(part))).all() for part in parts)
            return result if finite else apart()(operands)

        return run


class BundledGrad(Bundled):
    plain = backward.Tiled


serve(DEFORM, Bundled)
serve(DEFORM.gradient, BundledGrad)
