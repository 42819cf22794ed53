"""Problems chosen for the GPU kernels: the smallest that span several tiles, end in a partial one and take each branch.

`test_coverage` holds them to that.
"""

import contextlib
import dataclasses
import importlib
import math
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from oddconv.kernels import gpu, keys
from oddconv.ops import rulebook as rulebooks
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DeformProblem
from oddconv.ops.rulebook import RulebookProblem
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.sparse_pool import SparsePoolProblem
from oddconv.ops.transposed import TransposedProblem
from oddconv.ops.window import Window


class Case(NamedTuple):
    key: keys.Key
    problem: Any
    operands: dict  # arrays, which `tensors` casts
    built_by: "Case | None" = None  # the rulebook that makes the table or the sites, whose structure is then known
    autocast: bool = False  # the weight stays float32
    deterministic: bool = False
    programs: int | None = None  # shares a weight's gradient among so few that each takes several parts of the work

    def backward(self, *wrt, **settings):
        """The same layer's gradients: all of them, or those named."""
        operands = {name: value for name, value in self.operands.items() if name not in ("bias", "residual", "norm")}
        operands["grad"] = floats(*self.problem.out_shape, seed=1)
        operands["wrt"] = frozenset(wrt or self.operands.keys() - {"table", "residual", "norm"})
        problem = dataclasses.replace(self.problem, relu=False) if hasattr(self.problem, "relu") else self.problem
        key = self.key._replace(op=f"{self.key.op}_grad")
        return self._replace(key=key, problem=problem, operands=operands, **settings)

    def problem_in(self, dtype):
        return self.problem if self.key == keys.RULEBOOK else dataclasses.replace(self.problem, dtype=dtype)

    def tensors(self, device, dtype="float32"):
        def convert(value, dtype):
            if isinstance(value, tuple):
                return tuple(convert(part, dtype) for part in value)
            if not isinstance(value, np.ndarray):
                return value
            tensor = torch.from_numpy(value.copy("K"))  # with the array's memory order, as far as a tensor can have it
            return tensor.to(device, getattr(torch, dtype) if tensor.is_floating_point() else None)

        wide = {"weight": "float32"} if self.autocast else {}
        return {name: convert(value, wide.get(name, dtype)) for name, value in self.operands.items()}

    def run(self, kernel, device, dtype="float32"):
        tensors = self.tensors(device, dtype)
        if self.built_by is not None:
            name = "coords" if self.key == keys.RULEBOOK else "table"
            tensors[name] = getattr(self.built_by.run(kernel, device), name)
        with contextlib.ExitStack() as stack:
            if self.programs is not None and kernel == "triton":
                folder = "deform" if self.key == keys.DEFORM_GRAD else "sparse_conv"
                module = importlib.import_module(f"{gpu.__name__}.{folder}.kernels")
                stack.enter_context(mock.patch.object(module, "_PROGRAMS", self.programs))
            if self.deterministic:
                torch.use_deterministic_algorithms(True)
                stack.callback(torch.use_deterministic_algorithms, False)
            return gpu.run(self.key, self.problem_in(dtype), kernel=kernel, **tensors)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _extras(names, out_shape):
    """The operands of an epilogue."""
    channels = out_shape[1]
    mean, variance, scale, shift = floats(4, channels)
    known = {
        "bias": floats(channels),
        "residual": floats(*out_shape, seed=2),
        "norm": (mean, np.abs(variance) + 0.5, scale, shift, 1e-3),
    }
    return {name: known[name] for name in names}


def deform(x, outputs, kernel, groups=1, offset_groups=1, masked=True, extras=(), **options):
    window = Window.of(2, kernel, options.get("stride", 1), options.get("padding", 0), options.get("dilation", 1))
    out, points, weight = window.output_size(x[2:]), offset_groups * window.taps, (outputs, x[1] // groups, *kernel)
    operands = {"x": floats(*x), "offset": 1.5 * floats(x[0], 2 * points, *out), "weight": floats(*weight)}
    if masked:
        operands["mask"] = floats(x[0], points, *out)
    problem = DeformProblem.of(x, operands["offset"].shape, weight, dtype="float32", **options)
    return Case(keys.DEFORM, problem, operands | _extras(extras, problem.out_shape))


def aggregate(x, groups, kernel, **options):
    window = Window.of(2, kernel, options.get("stride", 1), options.get("padding", 0), options.get("dilation", 1))
    out, points = window.output_size(x[2:]), groups * (window.taps - options.get("remove_center", False))
    offset, mask = floats(x[0], 2 * points, *out), floats(x[0], points, *out)
    problem = AggregateProblem.of(x, offset.shape, mask.shape, kernel_size=kernel, dtype="float32", **options)
    return Case(keys.AGGREGATE, problem, {"x": floats(*x), "offset": offset, "mask": mask})


def transposed(x, multiplier, kernel, extras=(), **options):
    weight = floats(x[1], multiplier, *kernel)
    problem = TransposedProblem.of(x, weight.shape, dtype="float32", **options)
    return Case(keys.TRANSPOSED, problem, {"x": floats(*x), "weight": weight} | _extras(extras, problem.out_shape))


def sites(count, size, repeats=False, dtype="int32"):
    """In two samples, and in no order."""
    chosen = np.random.default_rng(count).choice(2 * math.prod(size), count, replace=repeats)
    return np.stack(np.unravel_index(chosen, (2, *size)), 1).astype(dtype)


def rulebook(kind, count, size, kernel, repeats=False, dtype="int32", **window):
    """An inverse one restores `count` sites in a grid of `size`."""
    operands = {"coords": sites(count, size, repeats, dtype)}
    if kind == "inverse":
        partner = rulebook("strided", count, size, kernel, repeats, dtype, **window)
        operands = {"coords": rulebooks.build(partner.problem, **operands).coords, "targets": operands["coords"]}
        window["target_size"], size = size, partner.problem.out_size
    problem = RulebookProblem.of(
        kind, operands["coords"].shape, 2, size, kernel, dtype=dtype, lenient=repeats, **window
    )
    return Case(keys.RULEBOOK, problem, operands)


def after(first, kind, kernel):
    """A rulebook on the output sites of another."""
    coords = rulebooks.build(first.problem, **first.operands).coords
    problem = RulebookProblem.of(kind, coords.shape, 2, first.problem.out_size, kernel, dtype="int32")
    return Case(keys.RULEBOOK, problem, {"coords": coords}, built_by=first)


class Links(NamedTuple):
    rows: int
    table: np.ndarray
    built_by: Case | None = None


def any_table(rows, out_rows, taps, filled):
    """Several outputs may read one row through the same tap, as with duplicate sites."""
    rng = np.random.default_rng(out_rows)
    table = rng.integers(max(rows, 1), size=(taps, out_rows), dtype=np.int32)
    return Links(rows, np.where(rng.random(table.shape) < filled, table, np.int32(-1)))


def table_of(case):
    return Links(case.problem.rows, rulebooks.build(case.problem, **case.operands).table, case)


def sparse_conv(links, channels, outputs, groups=1, extras=(), relu=False):
    features = floats(links.rows, channels)
    weight = floats(outputs, len(links.table), channels // groups).transpose(1, 2, 0)  # in spconv's memory order
    problem = SparseConvProblem.of(features.shape, weight.shape, links.table.shape, dtype="float32", relu=relu)
    operands = {"features": features, "weight": weight, "table": links.table} | _extras(extras, problem.out_shape)
    return Case(keys.SPARSE_CONV, problem, operands, links.built_by)


def sparse_pool(links, channels, mode):
    features = (2 * floats(links.rows, channels)).round()  # rounding makes ties
    problem = SparsePoolProblem.of(mode, features.shape, links.table.shape, dtype="float32")
    return Case(keys.SPARSE_POOL, problem, {"features": features, "table": links.table}, links.built_by)


_EPILOGUE = {"extras": ("bias", "residual"), "relu": True}
_STRIDED = rulebook("strided", 90, (9, 14), (2, 2), stride=2, padding=1)
_LAYERS = {
    "deform-wide": deform((1, 35, 9, 9), 135, (1, 2), **_EPILOGUE),
    "deform-groups": deform(
        (2, 80, 5, 4), 6, (2, 1), 2, 10, False, stride=(2, 1), padding=(1, 0), dilation=(2, 1), channels_last=True
    ),
    "deform-depthwise": deform((2, 6, 4, 7), 12, (2, 3), 6, 2, stride=(1, 2), padding=(0, 1, 1, 2), dilation=(1, 2)),
    "deform-shared-offsets": deform((1, 40, 3, 4), 4, (1, 1), groups=2, extras=("bias",)),
    "deform-offsets-for-each-channel": deform((1, 3, 5, 8), 5, (1, 1), offset_groups=3),
    "deform-empty": deform((0, 3, 3, 3), 5, (2, 2)),
    "aggregate-wide": aggregate((2, 70, 6, 6), 1, (1, 2), padding=(0, 1), offset_scale=0.75),
    "aggregate-groups": aggregate((1, 40, 7, 5), 5, (3, 1), stride=2, dilation=2, remove_center=True),
    "aggregate-channels-last": aggregate((1, 6, 4, 5), 2, (3, 2), padding=1, dilation=(1, 2), channels_last=True),
    "transposed-planes": transposed((1, 2, 17, 33), 1, (3, 2), stride=2, padding=(1, 0), **_EPILOGUE),
    "transposed-dilated": transposed((2, 2, 3, 4), 2, (2, 2), stride=(1, 3), dilation=(3, 2), output_padding=1),
    "transposed-channels-last": transposed((2, 35, 9, 9), 1, (4, 3), stride=2, padding=1, channels_last=True),
    "transposed-multiplier": transposed((1, 5, 3, 2), 3, (2, 3), stride=(3, 1), channels_last=True, **_EPILOGUE),
    "transposed-empty": transposed((0, 2, 3, 3), 1, (2, 2), stride=2),
    "conv-wide": sparse_conv(any_table(70, 80, 2, 0.6), 67, 135, **_EPILOGUE),
    "conv-groups": sparse_conv(table_of(_STRIDED), 40, 36, groups=2, extras=("bias", "norm")),
    "conv-many-taps": sparse_conv(table_of(rulebook("submanifold", 20, (5, 6), (5, 7))), 6, 6, groups=3),
    "conv-many-rows": sparse_conv(any_table(300, 4200, 2, 0.03), 3, 5),
    "conv-autocast": sparse_conv(any_table(9, 9, 2, 0.7), 64, 64)._replace(autocast=True),
    "conv-no-inputs": sparse_conv(any_table(0, 3, 2, 0), 3, 5, extras=("bias",)),
    "conv-no-outputs": sparse_conv(any_table(5, 0, 2, 0), 3, 5),
    "pool-max": sparse_pool(any_table(20, 35, 3, 0.7), 70, "max"),
    "pool-average": sparse_pool(table_of(_STRIDED), 19, "average"),
    "pool-empty": sparse_pool(any_table(0, 3, 2, 0), 3, "max"),
}
CASES = {
    **_LAYERS,
    **{f"{name}-grad": case.backward() for name, case in _LAYERS.items()},
    "deform-grad-of-x": _LAYERS["deform-shared-offsets"].backward("x"),
    "deform-grad-of-offset": _LAYERS["deform-shared-offsets"].backward("offset"),
    "deform-grad-in-few-parts": _LAYERS["deform-offsets-for-each-channel"].backward("weight", programs=2),
    "deform-grad-deterministic": _LAYERS["deform-depthwise"].backward(deterministic=True),
    "aggregate-grad-deterministic": _LAYERS["aggregate-groups"].backward(deterministic=True),
    "transposed-grad-of-x": _LAYERS["transposed-multiplier"].backward("x"),
    "transposed-grad-of-weight": _LAYERS["transposed-multiplier"].backward("weight"),
    "conv-grad-in-few-parts": _LAYERS["conv-many-rows"].backward("weight", programs=4),
    "conv-grad-deterministic": sparse_conv(any_table(20, 30, 2, 0.8), 3, 5).backward(deterministic=True),
    "pool-grad-deterministic": sparse_pool(any_table(20, 30, 2, 0.8), 3, "average").backward(deterministic=True),
    "rulebook-submanifold": rulebook("submanifold", 300, (6, 7, 8), (3, 1, 2), dilation=(1, 1, 2)),
    "rulebook-repeats": rulebook("submanifold", 40, (20,), 3, repeats=True),
    "rulebook-strided": rulebook("strided", 300, (17, 19, 5), (3, 2, 1), stride=(2, 2, 1), padding=(1, 0, 0)),
    "rulebook-dilated": rulebook("strided", 30, (7, 6), (2, 3), dtype="int64", stride=(3, 2), dilation=2),
    "rulebook-transposed": rulebook("transposed", 30, (3, 4, 2, 3), (2, 1, 2, 1), stride=2, padding=(1, 0, 0, 0)),
    "rulebook-inverse": rulebook("inverse", 40, (7, 8), (3, 2), stride=2, padding=1),
    "rulebook-sorted": after(_STRIDED, "submanifold", (1, 3)),
    "rulebook-empty": rulebook("strided", 0, (5, 5), 2, stride=2),
}
# With the layers of `widest`, these launch every kernel.
ONE_OF_EACH = (
    "aggregate-groups",
    "aggregate-grad-deterministic",
    "conv-autocast",
    "transposed-channels-last",
    "transposed-planes-grad",
    "pool-max-grad",
    "rulebook-strided",
)


def widest(side):
    """Layers with the largest tiles that the kernels ever choose, which need the most shared memory."""
    submanifold = table_of(rulebook("submanifold", 2 * side, (side, side, 2), 3))
    layers = [
        deform((2, 256, side, side), 256, (3, 3), offset_groups=4, padding=1, extras=("bias",)),
        sparse_conv(submanifold, 128, 256, extras=("bias",)),
    ]
    return [*layers, *(layer.backward() for layer in layers)]
