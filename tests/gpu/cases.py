"""Problems chosen for the GPU kernels: the smallest that span several tiles, end in a partial one and take each branch.

`test_coverage` holds them to that.
"""

import contextlib
import importlib
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from oddconv.base.window import Window
from oddconv.dispatch.options import requesting
from oddconv.kernels import cases, gpu
from oddconv.kernels.gpu.frames import DeviceFrame
from oddconv.ops.aggregate import AGGREGATE
from oddconv.ops.attention import ATTENTION
from oddconv.ops.boxes import CONTAIN, NMS, OVERLAP
from oddconv.ops.cells import CELLS
from oddconv.ops.deform import DEFORM
from oddconv.ops.epilogue import NORM
from oddconv.ops.indices import bare
from oddconv.ops.neighbours import NEIGHBOURS
from oddconv.ops.operator import Role
from oddconv.ops.points import FARTHEST, GATHER, NEAREST, WITHIN
from oddconv.ops.rulebook import RULEBOOK
from oddconv.ops.sparse_conv import SPARSE_CONV
from oddconv.ops.sparse_pool import SPARSE_POOL
from oddconv.ops.transposed import TRANSPOSED
from oddconv.torch.engine.bridge import TensorCaller


class DeviceCaller(TensorCaller):
    """Gives even CPU tensors to the GPU kernels."""

    def frame(self, operands):
        return DeviceFrame(next(bare(x).device for x in operands.values() if x is not None))


class Case(NamedTuple):
    call: cases.Case  # on arrays, which `on` casts
    built_by: "Case | None" = None  # the rulebook that makes the table or the sites, whose structure is then known
    autocast: bool = False  # the weight stays float32
    deterministic: bool = False
    programs: int | None = None  # shares a weight's gradient among so few that each takes several parts of the work

    @staticmethod
    def of(operator, operands, attributes, built_by=None):
        return Case(cases.Case(operator, operands, attributes), built_by)

    def backward(self, *wrt, **settings):
        """The same layer's gradients: all of them, or those named."""
        operator, operands, attributes, _ = self.call
        kept = {name: x for name, x in operands.items() if name not in operator.named(Role.FUSED)}
        call = cases.Case(
            operator.gradient,
            kept | {"grad": floats(*self.call.problem.out_shape, seed=1)},
            {name: value for name, value in attributes.items() if name not in ("relu", "eps")},
            frozenset(wrt or kept.keys() - set(operator.named(Role.INDEX))),
        )
        return self._replace(call=call, **settings)

    def on(self, device, dtype=None):
        """The call on tensors, which have the arrays' memory order as far as a tensor can."""

        def convert(name, array):
            tensor = torch.from_numpy(array.copy("K")).to(device)
            keeps = dtype is None or not tensor.is_floating_point() or (self.autocast and name == "weight")
            return tensor if keeps else tensor.to(getattr(torch, dtype))

        tensors = {name: convert(name, x) for name, x in self.call.operands.items() if x is not None}
        return self.call._replace(operands=tensors)

    def run(self, kernel, device, dtype=None):
        call = self.on(device, dtype)
        if self.built_by is not None:
            builder = self.built_by.on(device)
            with requesting(builder.operator.name, "torch"):
                built = DeviceCaller(builder.operator)(builder.operands, builder.attributes)
            if builder.operator is CELLS:
                call.operands["coords"] = built
            else:
                call.operands.update({"coords": built[0]} if call.operator is RULEBOOK else {"table": built[1]})
        with contextlib.ExitStack() as stack:
            if self.programs is not None and kernel == "triton":
                name = "channelwise" if getattr(self.call.problem, "is_channelwise", False) else "kernels"
                module = importlib.import_module(f"{gpu.__name__}.{call.operator.kernels}.{name}")
                stack.enter_context(mock.patch.object(module, "_PROGRAMS", self.programs))
            if self.deterministic:
                torch.use_deterministic_algorithms(True)
                stack.callback(torch.use_deterministic_algorithms, False)
            return call.run(kernel, DeviceCaller)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _with_epilogue(operator, operands, attributes, extras, built_by=None):
    out_shape = cases.Case(operator, operands, attributes).problem.out_shape
    known = dict(zip(("bias", *NORM), floats(5, out_shape[1]), strict=True), residual=floats(*out_shape, seed=2))
    known["variance"] = np.abs(known["variance"]) + 0.5
    eps = {"eps": 0.125} if "variance" in extras else {}
    return Case.of(operator, operands | {name: known[name] for name in extras}, attributes | eps, built_by)


def deform(x, outputs, kernel, groups=1, offset_groups=1, masked=True, extras=(), **options):
    window = Window.of(2, kernel, options.get("stride", 1), options.get("padding", 0), options.get("dilation", 1))
    out, points, weight = window.output_size(x[2:]), offset_groups * window.taps, (outputs, x[1] // groups, *kernel)
    operands = {"x": floats(*x), "offset": 1.5 * floats(x[0], 2 * points, *out), "weight": floats(*weight)}
    if masked:
        operands["mask"] = floats(x[0], points, *out)
    if "border" in options:
        operands["offset"][..., ::2] = operands["offset"][..., ::2].round()  # so that some positions are exactly -1
    return _with_epilogue(DEFORM, operands, options, extras)


def aggregate(x, groups, kernel, **options):
    window = Window.of(2, kernel, options.get("stride", 1), options.get("padding", 0), options.get("dilation", 1))
    out, points = window.output_size(x[2:]), groups * (window.taps - options.get("remove_center", False))
    offset, mask = floats(x[0], 2 * points, *out), floats(x[0], points, *out)
    if "border" in options:
        offset[..., ::2] = offset[..., ::2].round()
    return Case.of(AGGREGATE, {"x": floats(*x), "offset": offset, "mask": mask}, options | {"kernel_size": kernel})


def transposed(x, multiplier, kernel, extras=(), **options):
    return _with_epilogue(TRANSPOSED, {"x": floats(*x), "weight": floats(x[1], multiplier, *kernel)}, options, extras)


def sites(count, size, repeats=False, dtype="int32"):
    """In two samples, and in no order."""
    chosen = np.random.default_rng(count).choice(2 * math.prod(size), count, replace=repeats)
    return np.stack(np.unravel_index(chosen, (2, *size)), 1).astype(dtype)


def rulebook(kind, count, size, kernel, repeats=False, dtype="int32", **window):
    """An inverse one restores `count` sites in a grid of `size`, and one `onto` leads from them to any others."""
    operands = {"coords": sites(count, size, repeats, dtype)}
    attributes = {"kind": kind, "batch": 2, "size": size, "kernel_size": kernel, "lenient": repeats} | window
    if kind in ("inverse", "onto"):
        partner = rulebook("strided", count, size, kernel, repeats, dtype, **window).call
        coarse = partner.problem.out_size
        if kind == "inverse":
            operands = {"coords": partner.answer()["sites"], "targets": operands["coords"]}
            attributes |= {"size": coarse, "target_size": size}
        else:
            operands["targets"], attributes["target_size"] = sites(count // 2, coarse, repeats, dtype), coarse
    return Case.of(RULEBOOK, operands, attributes)


def after(first, kind, kernel):
    """A rulebook on the output sites of another."""
    attributes = {"kind": kind, "batch": 2, "size": first.call.problem.out_size, "kernel_size": kernel}
    return Case.of(RULEBOOK, {"coords": first.call.answer()["sites"]}, attributes, first)


def neighbours(count, size, offsets, targets=None, repeats=False):
    """Half of the positions are negative."""
    operands = {"coords": sites(count, size, repeats) - np.int32((0, *size)) // 2}
    if targets is not None:
        operands["targets"] = sites(targets, size, dtype="int64") - 2
    return Case.of(NEIGHBOURS, operands, {"offsets": offsets})


def on_cells(cell, offsets):
    """Look-ups among floored sites, which come with their index."""
    floored = Case.of(CELLS, {"coords": sites(40, (9, 8)) - 4}, {"cell": cell, "offsets": ()})
    return Case.of(NEIGHBOURS, {"coords": floored.call.answer()["sites"]}, {"offsets": offsets}, floored)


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
    return Links(case.call.problem.rows, case.call.answer()["table"], case)


def sparse_conv(links, channels, outputs, groups=1, extras=(), relu=False):
    features = floats(links.rows, channels)
    weight = floats(outputs, len(links.table), channels // groups).transpose(1, 2, 0)  # in spconv's memory order
    operands = {"features": features, "weight": weight, "table": links.table}
    return _with_epilogue(SPARSE_CONV, operands, {"relu": relu}, extras, links.built_by)


def sparse_pool(links, channels, mode):
    features = (2 * floats(links.rows, channels)).round()  # rounding makes ties
    return Case.of(SPARSE_POOL, {"features": features, "table": links.table}, {"mode": mode}, links.built_by)


def attention(shapes, queries, heads, channels, points):
    """Locations are multiples of 1/64, which every dtype holds."""
    samples = (*queries, heads, len(shapes), points)
    operands = {
        "value": floats(queries[0], sum(map(math.prod, shapes)), heads, channels),
        "shapes": np.array(shapes),
        "locations": (32 + 24 * floats(*samples, 2)).round() / 64,
        "weights": floats(*samples),
    }
    return Case.of(ATTENTION, operands, {})


def boxes(count, axes=2, seed=0):
    """The first is far from the others, and the second is empty."""
    numbers = floats(count, 2 * axes + 1, seed=seed)
    numbers[:, axes:-1] = 2 * abs(numbers[:, axes:-1])
    numbers[0, 0], numbers[1, axes] = 100, np.nan
    return numbers


def cloud(count, lattice=False, seed=0):
    """On a lattice, many points are equal or equally far apart. Of more than eight, some are not finite."""
    points = floats(count, 3, seed=seed)
    points = points.round() if lattice else points
    if count > 8:
        points[[0, 3, 5, 7], [0, 1, 2, 0]] = np.nan, np.inf, -np.inf, -np.nan
    return points


def _clouds(name, counts_name, counts, lattice, seed=0):
    """One number is a cloud with no counts."""
    given = {} if isinstance(counts, int) else {counts_name: np.array(counts, ("int32", "int64")[seed])}
    return {name: cloud(int(np.sum(counts)), lattice, seed), **given}


def farthest(counts, picks, lattice=False):
    return Case.of(FARTHEST, _clouds("points", "counts", counts, lattice), {"picks": picks})


def search(operator, counts, query_counts, lattice=False, **attributes):
    points = _clouds("points", "counts", counts, lattice)
    return Case.of(operator, points | _clouds("queries", "query_counts", query_counts, lattice, seed=1), attributes)


def gather(count, channels, shape, weighted=False, dtype="int64"):
    rows = np.random.default_rng(count).integers(-count // 4 - 1, count, shape).clip(-1).astype(dtype)
    weights = {"weights": floats(*shape)} if weighted else {}
    return Case.of(GATHER, {"features": floats(count, channels), "rows": rows} | weights, {})


_EPILOGUE = {"extras": ("bias", "residual"), "relu": True}
_STRIDED = rulebook("strided", 90, (9, 14), (2, 2), stride=2, padding=1)
_LAYERS = {
    "deform-wide": deform((1, 35, 9, 9), 135, (1, 2), **_EPILOGUE),
    "deform-groups": deform(
        (2, 80, 5, 4), 6, (2, 1), 2, 10, False, stride=(2, 1), padding=(1, 0), dilation=(2, 1), channels_last=True
    ),
    "deform-depthwise": deform((2, 6, 4, 7), 12, (2, 3), 6, 2, stride=(1, 2), padding=(0, 1, 1, 2), dilation=(1, 2)),
    "deform-shared-offsets": deform((1, 40, 3, 4), 4, (1, 1), groups=2, extras=("bias", *NORM)),
    "deform-offsets-for-each-channel": deform((1, 3, 5, 8), 5, (1, 1), offset_groups=3),
    "deform-open-border": deform((1, 3, 4, 4), 2, (2, 1), padding=1, border="open"),
    "deform-empty": deform((0, 3, 3, 3), 5, (2, 2)),
    "aggregate-wide": aggregate((2, 70, 6, 6), 1, (1, 2), padding=(0, 1), offset_scale=0.75),
    "aggregate-groups": aggregate((1, 40, 7, 5), 5, (3, 1), stride=2, dilation=2, remove_center=True),
    "aggregate-channels-last": aggregate((1, 6, 4, 5), 2, (3, 2), padding=1, dilation=(1, 2), channels_last=True),
    "aggregate-open-border": aggregate((1, 2, 4, 4), 1, (2, 1), padding=1, border="open"),
    "attention-wide": attention([(3, 4), (2, 1)], (2, 5), 2, 70, 1),
    "attention-narrow": attention([(4, 3)], (1, 3), 3, 5, 2),
    "attention-no-queries": attention([(2, 2)], (1, 0), 1, 3, 1),
    "transposed-planes": transposed((1, 2, 17, 33), 1, (3, 2), stride=2, padding=(1, 0), **_EPILOGUE),
    "transposed-dilated": transposed(
        (2, 2, 3, 4), 2, (2, 2), stride=(1, 3), dilation=(3, 2), output_padding=1, extras=NORM
    ),
    "transposed-channels-last": transposed((2, 35, 9, 9), 1, (4, 3), stride=2, padding=1, channels_last=True),
    "transposed-multiplier": transposed((1, 5, 3, 2), 3, (2, 3), stride=(3, 1), channels_last=True, **_EPILOGUE),
    "transposed-empty": transposed((0, 2, 3, 3), 1, (2, 2), stride=2),
    "conv-wide": sparse_conv(any_table(70, 80, 2, 0.6), 67, 135, **_EPILOGUE),
    "conv-groups": sparse_conv(table_of(_STRIDED), 40, 36, groups=2, extras=("bias", *NORM)),
    "conv-many-taps": sparse_conv(table_of(rulebook("submanifold", 20, (5, 6), (5, 7))), 6, 6, groups=3),
    "conv-many-rows": sparse_conv(any_table(300, 4200, 2, 0.03), 3, 5),
    "conv-autocast": sparse_conv(any_table(9, 9, 2, 0.7), 64, 64)._replace(autocast=True),
    "conv-int64-table": sparse_conv(Links(9, any_table(9, 9, 2, 0.7).table.astype(np.int64)), 3, 5),
    "conv-no-inputs": sparse_conv(any_table(0, 3, 2, 0), 3, 5, extras=("bias",)),
    "conv-no-outputs": sparse_conv(any_table(5, 0, 2, 0), 3, 5),
    "channelwise-wide": sparse_conv(any_table(20, 35, 2, 0.7), 70, 70, groups=70, **_EPILOGUE),
    "channelwise-mirrored": sparse_conv(
        table_of(rulebook("submanifold", 20, (5, 6), (1, 3))), 5, 5, groups=5, extras=("bias", *NORM)
    ),
    "channelwise-strided": sparse_conv(table_of(_STRIDED), 3, 3, groups=3),
    "channelwise-no-outputs": sparse_conv(any_table(5, 0, 2, 0), 3, 3, groups=3),
    "pool-sum": sparse_pool(any_table(9, 7, 3, 0.7), 3, "sum"),
    "pool-max": sparse_pool(any_table(20, 35, 3, 0.7), 70, "max"),
    "pool-average": sparse_pool(table_of(_STRIDED), 19, "average"),
    "pool-empty": sparse_pool(any_table(0, 3, 2, 0), 3, "max"),
    "gather-rows": gather(2, 3, (110, 3), dtype="int32"),
    "gather-weighted": gather(20, 70, (9, 3), weighted=True),
    "gather-no-features": gather(0, 3, (2, 2), weighted=True),
    "gather-no-queries": gather(5, 3, (0, 2)),
}
CASES = {
    **_LAYERS,
    **{f"{name}-grad": case.backward() for name, case in _LAYERS.items()},
    "deform-grad-of-x": _LAYERS["deform-shared-offsets"].backward("x"),
    "deform-grad-of-offset": _LAYERS["deform-shared-offsets"].backward("offset"),
    "deform-grad-in-few-parts": _LAYERS["deform-offsets-for-each-channel"].backward("weight", programs=2),
    "deform-grad-deterministic": _LAYERS["deform-depthwise"].backward(deterministic=True),
    "aggregate-grad-deterministic": _LAYERS["aggregate-groups"].backward(deterministic=True),
    "attention-grad-of-value": _LAYERS["attention-narrow"].backward("value"),
    "attention-grad-of-weights": _LAYERS["attention-narrow"].backward("weights"),
    "attention-grad-deterministic": _LAYERS["attention-narrow"].backward(deterministic=True),
    "overlap": Case.of(OVERLAP, {"a": boxes(3), "b": boxes(150, seed=1)}, {"paired": False}),
    "overlap-paired": Case.of(OVERLAP, {"a": boxes(20), "b": boxes(20, seed=1)}, {"paired": True}),
    "nms": Case.of(NMS, {"boxes": boxes(35)}, {"threshold": 0.1}),
    "contain": Case.of(CONTAIN, {"boxes": boxes(4, axes=3), "points": floats(1100, 3)}, {"margin": 0.01}),
    "farthest-long": farthest(9000, (6,)),
    "farthest-ties": farthest(4300, (6,), lattice=True),
    "farthest-samples": farthest((12, 0, 3, *[0] * 30, 20), (12, 1, 4, *[0] * 30, 3), lattice=True),
    "farthest-empty": farthest((0, 0), (2,)),
    "nearest-long": search(NEAREST, 300, 10, k=3),
    "nearest-ties": search(NEAREST, 140, 2, lattice=True, k=35),
    "nearest-samples": search(NEAREST, (12, 0, 3, *[0] * 30, 20), (6, 1, 2, *[0] * 30, 3), lattice=True, k=4),
    "nearest-no-points": search(NEAREST, 0, 2, k=2),
    "within-long": search(WITHIN, 700, 20, radius=0.4, k=2, hollow=0.0),
    "within-shell": search(WITHIN, (140, 0, 30), (6, 1, 5), lattice=True, radius=2.0, k=40, hollow=1.5),
    "within-any-radius": search(WITHIN, 300, 3, radius=math.inf, k=5, hollow=0.0),
    "within-no-queries": search(WITHIN, 5, 0, radius=1.0, k=2, hollow=0.0),
    "transposed-grad-of-x": _LAYERS["transposed-multiplier"].backward("x"),
    "transposed-grad-of-weight": _LAYERS["transposed-multiplier"].backward("weight"),
    "conv-grad-in-few-parts": _LAYERS["conv-many-rows"].backward("weight", programs=4),
    "conv-grad-deterministic": sparse_conv(any_table(20, 30, 2, 0.8), 3, 5).backward(deterministic=True),
    "channelwise-grad-in-few-parts": _LAYERS["channelwise-wide"].backward("weight", programs=8),
    "pool-grad-deterministic": sparse_pool(any_table(20, 30, 2, 0.8), 3, "average").backward(deterministic=True),
    "rulebook-submanifold": rulebook("submanifold", 300, (6, 7, 8), (3, 1, 2), dilation=(1, 1, 2)),
    "rulebook-repeats": rulebook("submanifold", 40, (20,), 3, repeats=True),
    "rulebook-strided": rulebook("strided", 300, (17, 19, 5), (3, 2, 1), stride=(2, 2, 1), padding=(1, 0, 0)),
    "rulebook-dilated": rulebook("strided", 30, (7, 6), (2, 3), dtype="int64", stride=(3, 2), dilation=2),
    "rulebook-transposed": rulebook("transposed", 30, (3, 4, 2, 3), (2, 1, 2, 1), stride=2, padding=(1, 0, 0, 0)),
    "rulebook-inverse": rulebook("inverse", 40, (7, 8), (3, 2), stride=2, padding=1),
    "rulebook-onto": rulebook("onto", 40, (7, 8), (3, 2), stride=2, padding=1),
    "rulebook-sorted": after(_STRIDED, "submanifold", (1, 3)),
    "rulebook-pages": rulebook("strided", 4, (150, 170), 2),
    "rulebook-huge-grid": rulebook("strided", 300, (2**20, 2**21), (3, 2), stride=(2, 1)),
    "rulebook-huge-transposed": rulebook("transposed", 9, (2**30,), 3, dtype="int64", stride=5),
    "rulebook-empty": rulebook("strided", 0, (5, 5), 2, stride=2),
    "neighbours-onto": neighbours(90, (6, 7, 8), (0, 0, 0, 1, -2, 0), targets=300),
    "neighbours-repeats": neighbours(40, (20,), (-1, 0, 1), repeats=True),
    "neighbours-sorted": on_cells((2, 3), (2, 0, 0, -3)),
    "neighbours-empty": neighbours(0, (5, 5), (0, 1), targets=3),
}
# With the layers of `widest`, these launch every kernel.
ONE_OF_EACH = (
    "aggregate-groups",
    "aggregate-grad-deterministic",
    "attention-wide",
    "attention-grad-deterministic",
    "overlap",
    "nms",
    "contain",
    "conv-autocast",
    "transposed-channels-last",
    "transposed-planes-grad",
    "pool-max-grad",
    "rulebook-strided",
    "rulebook-huge-grid",
    "channelwise-wide-grad",
    "neighbours-onto",
    "farthest-samples",
    "nearest-samples",
    "within-shell",
    "gather-rows",
    "gather-weighted-grad",
)


def widest(side):
    """Layers with the largest tiles that the kernels ever choose, which need the most shared memory."""
    submanifold = table_of(rulebook("submanifold", 2 * side, (side, side, 2), 3))
    layers = [
        deform((2, 256, side, side), 256, (3, 3), offset_groups=4, padding=1, extras=("bias",)),
        sparse_conv(submanifold, 128, 256, extras=("bias",)),
    ]
    return [*layers, *(layer.backward() for layer in layers)]
