"""One expression for each rule of each converter. An argument's name picks its input from `inputs`."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor, nn, sparse
from paddle.nn import functional as F
from paddle.vision import ops

from tools.paddle_fixtures import stages
from tools.paddle_fixtures.detectors import multiclass_nms


@dataclass(frozen=True)
class Case:
    label: str
    function: Callable[..., object]
    dtypes: tuple[str, ...]
    since: tuple[int, int]  # earlier releases lack the function, or give garbage for it


CASES: list[Case] = []
_SOURCE = Path(__file__).read_text()
_BODIES = {node.lineno: node.body for node in ast.walk(ast.parse(_SOURCE)) if isinstance(node, ast.Lambda)}


def add(dtypes: str, *functions: Callable[..., object], since: tuple[int, int] = (2, 6)) -> None:
    """A case is called by its own source, so no two may start on one line."""
    for function in functions:
        label = " ".join(ast.get_source_segment(_SOURCE, _BODIES[function.__code__.co_firstlineno]).split())
        CASES.append(Case(label, function, tuple(dtypes.split()), since))


def weights(like: Tensor, *shape: int, low: int = -4) -> Tensor:
    return paddle.assign((np.random.default_rng(0).integers(low, 5, shape) / 4).astype(np.float32)).astype(like.dtype)


def ints(*values: object, dtype: str = "int64") -> Tensor:
    return paddle.assign(np.array(values, dtype))


def size(x: Tensor, axis: int) -> Tensor:
    return paddle.shape(x)[axis]


def last(x: Tensor) -> Tensor:
    return x.transpose([0, *range(2, x.ndim), 1])


def written(x: Tensor, index: object, value: object) -> Tensor:
    return paddle.static.setitem(x.clone(), index, value)


def evaluating(layer: nn.Layer) -> nn.Layer:
    layer.eval()
    return layer


def regions(x: Tensor, extent: object, *settings: object) -> Tensor:
    """Boxes inside the image, across its edges, outside it, and thin. The last image has two."""
    corners = [[0, 0, 4, 3], [0.5, 1.25, 2, 2.5], [-3, -2, 9, 8], [11, 12, 15, 14], [1, 1, 1.01, 1.01], [3, 2, 9, 2.5]]
    counts = ints(4, 0, 2, dtype="int32")
    images = paddle.concat([x[:1], x[:1] * 0, x[-1:] * 2])
    return ops.roi_align(images, paddle.assign(np.float32(corners)).astype(x.dtype), counts, extent, *settings)


def appended(op_type: str, *unused: str, **arguments: object) -> Tensor:
    """The result of an op that has no public function. `unused` names its other outputs."""
    helper = paddle.base.layer_helper.LayerHelper(op_type)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, paddle.static.Variable)}
    outputs = {name: helper.create_variable_for_type_inference("float32") for name in ("Out", *unused)}
    attributes = {name: value for name, value in arguments.items() if name not in tensors}
    helper.append_op(type=op_type, inputs=tensors, outputs=outputs, attrs=attributes)
    return outputs["Out"]


def candidates(features: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes that repeat, touch and have no area, with scores for two classes. Paddle leaves the order of ties open."""
    corners = features.clip(-1, 1)
    scores = F.sigmoid(corners + paddle.ones_like(corners).cumsum().reshape([-1, 2]) / 99)
    return paddle.concat([corners, corners + corners.flip(0).abs() * 4], 1)[None], scores.t()[None]


def suppressed(boxes: Tensor, scores: Tensor, normalized: bool, keep_top_k: int) -> list[Tensor]:
    return multiclass_nms(
        boxes, scores, score_threshold=0.2, nms_top_k=-1, keep_top_k=keep_top_k, nms_threshold=0.25,
        normalized=normalized, nms_eta=1.0, background_label=-1,
    )  # fmt: skip


def coo(sites: Tensor, features: Tensor) -> Tensor:
    return sparse.sparse_coo_tensor(sites, features, [2, 3, 3, 4, 2])


def kernel(like: Tensor, side: int) -> Tensor:
    return weights(like, side, side, side, 2, 2)


def submanifold(x: Tensor, taps: tuple[int, ...], **settings: object) -> Tensor:
    return sparse.nn.functional.subm_conv3d(x, weights(x, *taps, 2, 2), **settings)


def strided(x: Tensor, **settings: object) -> Tensor:
    return sparse.nn.functional.conv3d(x, kernel(x, 3), **settings)


def keyed(x: Tensor, first: tuple[int, ...], second: tuple[int, ...]) -> Tensor:
    """Two layers under one key. A layer ahead of them sorts the sites, without which Paddle's reuse is wrong."""
    return submanifold(submanifold(submanifold(x, (1, 1, 1)), first, key="a"), second, key="a")


def parts(x: Tensor) -> list[Tensor]:
    return [x.indices(), x.values(), x.to_dense()]


# Functions of one tensor
add(
    "float32 int64",
    lambda v: v.abs(),
    lambda v: v.sign(),
    lambda v: v.square(),
    lambda v: v.exp(),
    lambda v: v.expm1(),
    lambda v: v.log(),
    lambda v: v.log2(),
    lambda v: v.log10(),
    lambda v: v.log1p(),
    lambda v: v.sqrt(),
    lambda v: v.rsqrt(),
    lambda v: v.reciprocal(),
    lambda v: v.floor(),
    lambda v: v.ceil(),
    lambda v: v.round(),
    lambda v: v.trunc(),
    lambda v: [v.sin(), v.cos(), v.tan()],
    lambda v: [v.asin(), v.acos(), v.atan()],
    lambda v: [v.sinh(), v.cosh(), v.tanh()],
    lambda v: [v.asinh(), v.acosh(), v.atanh()],
    lambda v: v.erf(),
    lambda v: F.sigmoid(v),
    lambda v: F.relu(v),
    lambda v: [v.isnan(), v.isinf(), v.isfinite()],
    lambda v: [v.clip(-1, 2), v.clip(min=0), v.clip(max=0), v.clip(-0.5, 1.5)],
    lambda v: v.clip(v[3], v[-5]),
    lambda v: [v**2, v**3, v**0, v**1],
    lambda v: [v**0.5, v**-0.5, v**2.5],
    lambda v: [v * 2 + 1, -v, 3 - v, v * 0.5, (v + 0.5) * 2, v / 2],
    lambda v: [paddle.scale(v, 2.5, 1.5), paddle.scale(v, 2.5, 1.5, bias_after_scale=False)],
    lambda v: paddle.increment(v[:1].clone(), 2.0) * 2,
    lambda v: [v.astype("bool"), v.astype("float64")],
    lambda v: [v.clip(-100, 100).astype(kind) for kind in ("int8", "int16", "int32", "int64")],
    lambda v: paddle.logical_not(v),
)
add("float32 int64", lambda v: [v.round(1), (v * 5).round(-1)], since=(3, 0))
add("float32 int64", lambda v: [v**-1, paddle.pow(v, v * 0 - 2), paddle.pow(v * 0 - 1, -v.abs())], since=(3, 1))
add("float32", lambda v: [(v / 1e6).expm1() * 1e6, (v / 1e6).log1p() * 1e6])
add("float16", lambda v: [v.isinf(), v.isfinite(), v.astype("float32")])
add("uint8", lambda v: [-v, 3 - v, v * 3])
add(
    "float32",
    lambda v: [F.relu6(v), F.hardtanh(v, -1.0, 2.0)],
    lambda v: [F.leaky_relu(v, 0.2), F.leaky_relu(v, 3.0), F.leaky_relu(v, -0.5)],
    lambda v: [F.elu(v, 0.7), F.elu(v, -0.7), F.selu(v)],
    lambda v: F.celu(v, 0.7),
    lambda v: [F.gelu(v), F.gelu(v, True)],
    lambda v: [F.silu(v), F.swish(v)],
    lambda v: F.mish(v),
    lambda v: [F.hardswish(v), F.hardsigmoid(v), F.hardsigmoid(v, 0.2, 0.4)],
    lambda v: [F.softplus(v), F.softplus(v, 2, 3), F.softplus(v, -1, 3)],
    lambda v: F.softsign(v),
    lambda v: F.log_sigmoid(v),
    lambda v: [F.hardshrink(v), F.softshrink(v), F.tanhshrink(v), F.thresholded_relu(v)],
    lambda x: [F.prelu(x, weights(x, 1)), F.prelu(x, weights(x, 2)), F.prelu(last(x), weights(x, 2), "NHWC")],
    lambda x: [F.softmax(x), F.softmax(x, 1)],
    lambda x: [F.log_softmax(x), F.log_softmax(x, 1)],
    lambda m: F.log_softmax(m * 40),
    lambda m: F.softmax(m * 40),
    lambda one: [F.softmax(one.tanh()), F.log_softmax(one.tanh())],
)

# Arithmetic between tensors
add(
    "float32 int64",
    lambda a, b: [a + b, a - b],
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: paddle.divide(a, b),
    lambda a, b: a // b,
    lambda a, b: a % b,
    lambda v: [v // 2, v // -3, v % 2, v % -3],
    lambda a, b: [a ** b.abs(), (a * 2 + 1) ** b],
    lambda a, b: [paddle.maximum(a, b), paddle.minimum(a, b)],
    lambda a, b: [paddle.fmax(a, b), paddle.fmin(a, b)],
    lambda x, y: paddle.atan2(x, y),
    lambda a, b: [a < b, a <= b, a > b, a >= b],
    lambda a, b: [a == b, a != b],
    lambda v: [v == v + 1e-9, v != v + 1e-9],
    lambda a, b: [paddle.logical_and(a, b), paddle.logical_or(a, b), paddle.logical_xor(a, b)],
    lambda a, b: paddle.where(a > b, a, b),
    lambda m: paddle.masked_fill(m, m > 0, -2),
    lambda x, y: paddle.add_n([x, y, x]),
    lambda x, one: [x + one, one - x, one * one],
    lambda m: [m.astype("float64") + m, m.astype("float16") * m.astype("float32")],
    lambda m, row: [paddle.matmul(m, row), paddle.matmul(row, row), paddle.matmul(row, m, transpose_y=True)],
    lambda x, m: [paddle.matmul(x, m, transpose_y=True), paddle.matmul(m, x, transpose_x=True)],
    lambda steps: paddle.bmm(steps, steps.transpose([0, 2, 1])),
    lambda steps: [F.linear(steps, weights(steps, 3, 2), weights(steps, 2)), F.linear(steps, weights(steps, 3, 2))],
    lambda m, row: [paddle.dot(row, row), paddle.dot(m, m)],
    lambda m, row: paddle.mv(m, row),
    lambda m: paddle.addmm(m[:, :1], m, m.t(), 0.5, 2.0),
    lambda x, y: paddle.einsum("nchw,nchv->ncwv", x, y),
    lambda x, m, row: paddle.einsum("...hw,hw,w->...h", x, m, row),
    lambda m, row: [
        paddle.einsum("ba", m),
        paddle.einsum("ii->i", m @ m.t()),
        paddle.einsum("ij->", m),
        paddle.einsum("i,j", row, row),
    ],
    lambda x, m: paddle.einsum("nchw,hw->wn", x[:, :, :1], m),
)
add(
    "int32 bool",
    lambda a, b: [a & b, a | b, a ^ b, ~a],
    lambda a, b: paddle.add(a, b),
    lambda a, b: paddle.multiply(a, b),
    lambda a, b: [paddle.less_than(a, b), paddle.greater_equal(a, b), paddle.equal(a, b)],
)
add(
    "int64",
    lambda a, b: [(a * 2**30 * 2**29 + 1) // b, (a * 2**30 * 2**29 + 1) % b],
    lambda a, b: [paddle.maximum(a * 2**30, b * 2**30), paddle.minimum(a * 2**30, b), (a * 2**30).clip(-5, 5)],
    lambda m: [(m * 2**30 * 2**28 + 1).sum(1), (m * 2**30 + 1).max(1), (m * 2**30 + 1).min(), (m * 2**30).sign()],
    lambda row: [(row * 2**30 * 2**28 + 1).cumsum(0), (row + 2**30).astype("int32").sum()],
)

# Reductions and sorting
add(
    "float32 int32",
    lambda x: [x.sum(), x.sum([1, -1]), x.sum(0, keepdim=True), x.sum([]), x.sum(1, "float64")],
    lambda x: [x.mean(), x.mean([2, 3], keepdim=True), x.mean(-1)],
    lambda x: [x.max(), x.max(-1), x.min([0, 2], keepdim=True)],
    lambda x: [x.amax(1), x.amin([2, 3])],
    lambda m: [m.prod(1), m.prod(0, keepdim=True)],
    lambda one: [one.sum(), one.max(), one.prod(), one.sum(0), one.max(-1, keepdim=True)],
    lambda x: [x.any(1), x.all([0, 3]), x.any()],
    lambda x: [x.argmax(), x.argmax(-1), x.argmin(2, keepdim=True), x.argmin(keepdim=True), x.argmax(1, dtype="int32")],
    lambda one: [one.argmax(), one.argmin(0), one.argsort(), one.cumsum(), one.cumsum(0), *one.topk(1)],
    lambda x: [x.cumsum(), x.cumsum(-1), x.cumsum(0, "float64")],
    lambda m: [m.argsort(), m.argsort(0, descending=True), m.sort(), m.sort(0, descending=True)],
    lambda m: [m.topk(1)[0], m.topk(size(m, 0), 0)[0], m.topk(1, 0, largest=False)[0]],
    lambda v: [*v.topk(3), *v.topk(2, 0, largest=False)],
    lambda m: [paddle.norm(m, order, 1) for order in (1, 2, 3, 0.5, 0, -1)],
    lambda m: [paddle.norm(m, np.inf, 0), paddle.norm(m, -np.inf, 1, keepdim=True)],
    lambda x: [paddle.norm(x), paddle.norm(x, "fro", [2, 3]), F.normalize(x)],
    lambda x: [x.logsumexp(), x.logsumexp([1, 3], keepdim=True)],
    lambda x: [x.var(1), x.std([1, 3], unbiased=False)],
    lambda m: [*paddle.unique(m, True, True, True), paddle.unique(m.sign(), axis=0)],
    lambda m: [m.masked_select(m > 9).sum(), (m.masked_select(m > 9) > 0).any(), (m.masked_select(m > 9) > 0).all()],
)

add("bool", lambda m: [m.sum(1), m.tril(), paddle.concat([m, m]).flip(0)])
add("bool", lambda m: [paddle.where(m, m, ~m), m.mean(1)], since=(3, 3))

# Shapes
add(
    "float32",
    lambda x: [paddle.shape(x), paddle.numel(x)],
    lambda one: [paddle.shape(one), paddle.numel(one), one.reshape([1, -1]), one.flatten(), one.squeeze()],
    lambda x: [x.reshape([0, -1]), x.reshape([size(x, 3), 2, -1]), x.reshape(paddle.shape(x).flip(0))],
    lambda x: [x.flatten(), x.flatten(1, -2), x.flatten(2, 2), x.transpose([3, 0, 2, 1])],
    lambda x: x.squeeze(),
    lambda x: x.squeeze(0),
    lambda x: x.squeeze([1, -1, 3]),
    lambda x: x.mean([2, 3], keepdim=True).squeeze() * 2 + 1,
    lambda x: F.softmax(x.mean([2, 3], keepdim=True).squeeze([2, 3])),
    lambda x: x[: size(x, 0) // size(x, 0)].squeeze(0).transpose([2, 0, 1]),
    lambda x: x.squeeze().reshape([2, -1]).t(),
    lambda x: x.squeeze().transpose([3, 2, 1, 0]),
    lambda x: x.squeeze(0).sum(-1).sum(),
    lambda m: [m.unsqueeze([0, -1]), m.unsqueeze([2, 0]), m.unsqueeze([-1, -1]), m.unsqueeze(ints(1))],
    lambda m: [paddle.concat([m, m[:, :1]], -1), paddle.concat([m[:0], m]), paddle.stack([m, m], -1)],
    lambda x: [*x.split(2, 1), *x.split([1, -1], -1), *x.split([size(x, 2) - 1, -1], 2)],
    lambda x: [*x.unbind(1), *paddle.unstack(x, -3), *x.chunk(2, 1)],
    lambda m: [m[:1].expand([2, 3, -1]), m[:, :1].expand(paddle.shape(m)), m[:1].expand_as(m)],
    lambda one, m: [one.expand([2, 1]), one.expand_as(m), one.tile([2]), paddle.stack([one, one])],
    lambda m: [m.tile([2]), m.tile([2, 1, 2]), m.tile([size(m, 0), 1])],
    lambda m, row: paddle.meshgrid(row, m[:, 0]),
    lambda m, row: paddle.broadcast_tensors([m[:, :1], row]),
    lambda m: [m.flip(-1), m.flip([0, 1]), m.roll(7), m.roll([-9, 2], [0, -1]), m.roll([1, 1], [0, 0])],
    lambda m: [m.repeat_interleave(2, 1), m.repeat_interleave(3)],
    lambda x: [x.tril(), x.tril(-1), x.triu(), x.triu(2), x.tril(9)],
    lambda m: F.pad(m, [1, 0, 2, 1], value=-2.5),
    lambda x: [F.pad(x, [1, 0, 2, 1], value=1.5), F.pad(last(x), [1, 0, 2, 1], data_format="NHWC")],
    lambda x: F.pad(x, [2, 1, 0, 2], "reflect"),
    lambda x: F.pad(x, [2, 1, 0, 2], "replicate"),
    lambda x: F.pad(x, [2, 6, 5, 1], "circular"),
    lambda x: F.pad(x, [-1, 1, 1, -1]),
    lambda steps: F.pad(steps, ints(1, 2, dtype="int32"), "replicate", data_format="NCL"),
    lambda x: [
        F.pixel_shuffle(x.tile([1, 4, 1, 1]), 2),
        F.pixel_shuffle(last(x.tile([1, 4, 1, 1]).cumsum(1)), 2, "NHWC"),
    ],
    lambda x: [F.pixel_unshuffle(x.tile([1, 1, 2, 2]), 2), F.pixel_unshuffle(last(x.tile([1, 1, 2, 2])), 2, "NHWC")],
    lambda x, y: F.channel_shuffle(paddle.concat([x, y, -x], 1), 2),
    lambda x: F.unfold(x, [2, 3], [1, 2], [1, 2, 0, 1], [2, 1]),
)

# Indexing
add(
    "float32",
    lambda m: [m[-1], m[:, 0], m[0, -1], m[-9:9], m[1:-1, -2:], m[None, ..., None]],
    lambda m: [m[3:1], m[9:], m[:, :-9]],
    lambda m: [m[::2], m[:, 1::3], m[-9:9:2]],
    lambda m: [m[::-1], m[:, ::-2], m[2::-1], m[:, 9:0:-2]],
    lambda m: m[:-9:-1],
    lambda m: m[2:-1:-1],
    lambda m: m[:, -1:-3:-1],
    lambda m: m[:, -9::-1],
    lambda m: paddle.strided_slice(m, [1], [3], [-1], [-1]),
    lambda m: paddle.strided_slice(m, [1], [-2], [-1], [-1]),
    lambda m: [m[size(m, 0) - 1], m[:, : size(m, 1) - 2], m[size(m, 0) // -2 :]],
    lambda m: m[size(m, 0) * 0 - 1],
    lambda m: paddle.slice(m, [-1], [-2], [9]),
    lambda m: [m[ints(0, -1, 0)], m[:, ints(0, 0)], m[ints(0, -1), ints(-1, 0)]],
    lambda m: m[m > 0],
    lambda m: [written(m, np.s_[1:, ::2], 7), written(m, -1, m[0]), written(m, np.s_[:, -1], m[:, 0])],
    lambda m: [written(m, np.s_[::-1], m), written(m, np.s_[None, ..., 0], -np.inf)],
    lambda m: written(m, np.s_[3:1], 1),
    lambda m: written(m, np.s_[:-9:-1], 1),
    lambda m: written(m, np.s_[:, 2:-1:-1], 9),
    lambda m: written(m, np.s_[0], m[-1:]),
    lambda m: written(m, m > 0, 9),
    lambda m: written(m, (ints(0, -1), ints(-1, 0)), m[0, 0]),
    lambda m, picks: [m.gather(picks[0]), m.gather(picks.reshape([-1, 1]), 1), m.gather(picks[0, 0], 1)],
    lambda m, picks: m.index_select(picks[0], -1),
    lambda m, picks: [m.gather_nd(picks[..., None]), m.gather_nd(paddle.stack([picks, picks], -1).astype("int32"))],
    lambda m, picks: paddle.index_sample(m, picks),
    lambda m, picks: [m.take_along_axis(picks, 0), m.take_along_axis(picks[:1], -1)],
    lambda m, picks: paddle.put_along_axis(m, picks, m.flip(0), 1),
    lambda m, picks: paddle.put_along_axis(m, picks[:1], 9.0, 0),
    lambda m, picks: paddle.put_along_axis(m, picks[:2, :2], m, 1, broadcast=False),
    lambda m, picks: [paddle.put_along_axis(m, picks, m.flip(0), 1, how) for how in ("add", "mul", "multiply")],
    lambda m, picks: [paddle.put_along_axis(m, picks, m.flip(0), 0, how) for how in ("amax", "amin", "mean")],
    lambda m, picks: [paddle.put_along_axis(m, picks, m.flip(0), 1, how, False) for how in ("add", "mul", "assign")],
    lambda m, picks: [paddle.put_along_axis(m, picks, m.flip(0), 1, how, False) for how in ("amax", "amin", "mean")],
    lambda m, picks: [
        m.scatter(picks[:, 0], m.flip(1)),
        m.scatter(picks[:, 0].unsqueeze(1), m.flip(1), overwrite=False),
    ],
    lambda m, picks: m.scatter(picks[0, 0], m[-1]),
    lambda m, picks: m.scatter(picks[:1, 0], m.flip(1)),
    lambda m, picks: [
        m.scatter_nd_add(picks[:, 0].unsqueeze(1), m),
        m.scatter_nd_add(paddle.stack([picks, picks], -1), m),
    ],
    lambda m, picks: paddle.index_add(m, picks[0], 1, m.flip(0)),
    lambda x: [x.nonzero(), x[0, 0, 0].nonzero(), (x > 9).nonzero()],
    lambda m, row: [m.masked_select(m > 0), m.masked_select(row > 0)],
    lambda picks: [F.one_hot(picks, 5), F.one_hot(picks[:, :1].astype("int32"), 5)],
    lambda picks, m: [F.embedding(picks, m), F.embedding(picks[:, :1].astype("int32"), m)],
    lambda picks, a: [F.embedding(picks, a, 1), F.embedding(picks + 7, a, -2)],
)
add(
    "float32",
    lambda m, picks: [m.index_select(-1 - picks[0]), m.gather_nd(-1 - picks[:, :1]), m.gather(-1 - picks[0], -1)],
    lambda m, picks: [m.take_along_axis(-1 - picks, 1), paddle.put_along_axis(m, -1 - picks, m.flip(0), -1)],
    lambda m, picks: [m.scatter(-1 - picks[:, 0], m.flip(1)), m.scatter_nd_add(-1 - picks[:, 0].unsqueeze(1), m)],
    since=(3, 0),
)

add("int64", lambda m, picks: paddle.put_along_axis(m, picks, m.flip(0), 0, "mean"))

# Tensors from numbers
add(
    "float32 int64",
    lambda m: [
        paddle.full([size(m, 0), 2], -2.5, m.dtype),
        paddle.full([], 3, m.dtype),
        paddle.full([2], m[0, 0], m.dtype),
    ],
    lambda m: [paddle.full_like(m, -2.5), paddle.zeros_like(m, "bool"), paddle.ones(paddle.shape(m), m.dtype)],
    lambda m: m + paddle.full([1], 2**40 + 1, m.dtype),
    lambda m: [paddle.full([1], 0.1, m.dtype), paddle.full_like(m, 0.1), paddle.full_like(m, 2**24 + 1)],
    lambda m: [paddle.arange(size(m, 1), dtype=m.dtype), paddle.arange(size(m, 0), -3, -2, m.dtype)],
    lambda m: [size(m, 0), paddle.arange(0, 1, 0.1, "float32"), paddle.arange(1, 1.3, 0.1, "float64")],
    lambda m: [size(m, 0), paddle.arange(0.5, 4.6, 1.5, m.dtype)],
    lambda m: [size(m, 0), paddle.arange(0, 300, 0.1, "float32")[-3:]],
    lambda m: [paddle.linspace(-7, 4, size(m, 1).astype("int32"), m.dtype), paddle.linspace(2.5, -9, 6, m.dtype)],
    lambda m: [paddle.eye(3, dtype=m.dtype), m[0, 0] * paddle.eye(2, 3, m.dtype)],
)

# Layers
add(
    "float32",
    lambda x: F.conv2d(x, weights(x, 3, 2, 3, 2), weights(x, 3), [2, 1], [2, 1], [1, 2]),
    lambda x: [F.conv2d(x, weights(x, 2, 1, 2, 3), None, 2, "SAME", dilation, 2) for dilation in (1, 2)],
    lambda x: F.conv2d(x, weights(x, 1, 2, 1, 1), None, 3, "SAME"),
    lambda x: F.conv2d(last(x), weights(x, 4, 1, 2, 2), None, 1, [0, 1, 2, 0], groups=2, data_format="NHWC"),
    lambda steps: F.conv1d(steps, weights(steps, 2, 3, 3), weights(steps, 2), 2, 1, data_format="NLC"),
    lambda volume: F.conv3d(volume, weights(volume, 1, 2, 2, 3, 3), None, [1, 2, 1], "SAME"),
    lambda x: F.conv2d_transpose(x, weights(x, 2, 1, 3, 3), weights(x, 1), 2, 1, 1),
    lambda x: [F.conv2d_transpose(x, weights(x, 2, 1, 3, 2), None, 2, "SAME", groups=groups) for groups in (1, 2)],
    lambda x: F.conv2d_transpose(x, weights(x, 2, 1, 2, 2), None, 3, [0, 1, 1, 0], groups=2, dilation=2),
    lambda x: F.conv2d_transpose(x, weights(x, 2, 1, 3, 3), None, 2, 1, output_size=[8, 9]),
    lambda x: F.conv2d_transpose(last(x), weights(x, 2, 1, 2, 2), None, 2, groups=2, data_format="NHWC"),
    lambda volume: F.conv3d_transpose(volume, weights(volume, 2, 1, 2, 1, 3), None, [1, 2, 1], [0, 0, 1]),
    lambda x, grid: ops.deform_conv2d(x, grid.transpose([0, 3, 1, 2]), weights(x, 3, 2, 1, 1), mask=x[:, :1].tanh()),
    lambda x: [F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, [1, 2], 1, [0, 0, 1, 0])],
    lambda x: F.max_pool2d(x, 2, 2, ceil_mode=True),
    lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    lambda x: F.max_pool2d(x, 2, 2),
    lambda x: [F.max_pool2d(x.tanh() - np.inf, 3, 2, 1), F.adaptive_max_pool2d(x.tanh() - np.inf, 1)],
    lambda x: F.max_pool2d(x, 3, 2, 1, return_mask=True),
    lambda x: [F.max_pool2d(x, 3, 2, "SAME"), F.avg_pool2d(x, 2, 1, "SAME"), F.avg_pool2d(x, 3, 2, "SAME")],
    lambda x: F.avg_pool2d(x, 2, 3, "SAME"),
    lambda x: [F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, exclusive=False)],
    lambda x: [F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, exclusive=False)],
    lambda x: [F.avg_pool2d(x, 2, 2, 0, True), F.avg_pool2d(x, 2, 2, 0, True, exclusive=False)],
    lambda x: F.avg_pool2d(x, 2, 1, [0, 1, 1, 0], exclusive=False),
    lambda x: F.avg_pool2d(last(x), 3, 1, 1, divisor_override=2, data_format="NHWC"),
    lambda steps: [F.max_pool1d(steps, 2, 1, 1), F.avg_pool1d(steps, 2, 1, 1), F.adaptive_avg_pool1d(steps, 2)],
    lambda volume: [F.max_pool3d(volume, 3, 2, 1), F.avg_pool3d(volume, 3, 2, 1, exclusive=False)],
    lambda x: [F.adaptive_avg_pool2d(x, extent) for extent in (1, [2, 3], [5, 7])],
    lambda x: [F.adaptive_max_pool2d(x, extent) for extent in (1, [2, 3], [5, 7])],
    lambda x: F.adaptive_avg_pool2d(x, [None, 1]),
    lambda x: F.adaptive_avg_pool2d(x, [size(x, 3), size(x, 2)]),
    lambda volume: F.adaptive_avg_pool3d(last(volume), [2, 1, 3], "NDHWC"),
    lambda volume: F.adaptive_max_pool3d(volume, [2, 1, 3]),
    lambda x: F.batch_norm(x, weights(x, 2), weights(x, 2, low=1), weights(x, 2) + 1, weights(x, 2)),
    lambda x: F.batch_norm(last(x), weights(x, 2), weights(x, 2, low=1), None, None, data_format="NHWC"),
    lambda x: evaluating(nn.BatchNorm2D(2, use_global_stats=False))(paddle.concat([x, -x])),
    lambda x: [nn.GroupNorm(1, 2)(x), nn.GroupNorm(2, 2, epsilon=0.1, data_format="NHWC")(last(x))],
    lambda x: [F.instance_norm(x), F.instance_norm(x, weight=weights(x, 2), bias=weights(x, 2), eps=0.1)],
    lambda steps: [F.layer_norm(steps, 3), F.layer_norm(steps, 3, weights(steps, 3), weights(steps, 3), 0.001)],
    lambda x: regions(x, (2, 3)),
    lambda x: regions(x, 2, 0.5, 2, False),
    lambda x: regions(x, 1, 1.5, -1, False),
    lambda x: regions(x, 2, 1.0, 3, True),
    lambda steps: evaluating(nn.LSTM(3, 2))(steps),
    lambda steps: evaluating(nn.LSTM(3, 2, 2, "bidirectional", dropout=0.5))(steps),
    lambda steps: evaluating(nn.GRU(3, 2, 2, time_major=True))(steps),
    lambda steps: evaluating(nn.SimpleRNN(3, 2, 1, "bidirectional"))(steps),
    lambda steps: evaluating(nn.SimpleRNN(3, 2, 2, activation="relu"))(steps),
    lambda steps: evaluating(nn.GRU(3, 3))(steps, steps[:, -1].unsqueeze(0)),
    lambda steps, lengths: evaluating(nn.LSTM(3, 2, 2, "bidirectional"))(steps, None, lengths),
    lambda steps, lengths: evaluating(nn.GRU(3, 3))(steps, steps[:, -1].unsqueeze(0), lengths - 1),
)

# Resampling
_SIZES = ([1, 1], [4, 5], [4, 1], [3, 8], [7, 5])
_BORDERS = ("zeros", "border", "reflection")
_SCALES = (1.0, 2.0, 1.1, [0.5, 1.5], [1.1, 2.6], 0.3)
add(
    "float32",
    lambda x: [F.interpolate(x, extent) for extent in _SIZES],
    lambda x: [F.interpolate(x, extent, mode="bilinear") for extent in _SIZES],
    lambda x: [F.interpolate(x, extent, mode="bilinear", align_mode=1) for extent in _SIZES],
    lambda x: [F.interpolate(x, extent, mode="bilinear", align_corners=True) for extent in _SIZES],
    lambda x: [F.interpolate(x, extent, mode="bicubic") for extent in _SIZES],
    lambda x: [F.interpolate(x, extent, mode="bicubic", align_corners=True) for extent in _SIZES],
    lambda x: [F.interpolate(x, None, scale) for scale in _SCALES],
    lambda x: [F.interpolate(x, None, scale, "bilinear") for scale in _SCALES],
    lambda x: [F.interpolate(x, None, scale, "bilinear", align_mode=1) for scale in _SCALES],
    lambda x: [F.interpolate(x, None, scale, "bilinear", True) for scale in _SCALES],
    lambda x: [F.interpolate(x, None, scale, "bicubic") for scale in _SCALES],
    lambda x: [F.interpolate(x, None, scale, "bicubic", True) for scale in _SCALES],
    lambda x: [F.interpolate(x, None, [1.2, 1.1], mode) for mode in ("nearest", "bilinear", "bicubic")],
    lambda x: [F.interpolate(x, None, 1.7, mode) for mode in ("nearest", "bilinear", "bicubic")],
    lambda x: [F.interpolate(x, [size(x, 3), 3], mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
    lambda x: F.interpolate(last(x), None, paddle.assign(np.float32([1.5, 2])), "bilinear", data_format="NHWC"),
    lambda steps: [F.interpolate(steps, [n], mode="linear", data_format="NCW") for n in (1, 3, 7)],
    lambda volume: F.interpolate(volume, [2, 1, 7], mode="trilinear", data_format="NCDHW"),
    lambda volume: F.interpolate(volume, None, [2, 1, 1.5], "nearest", data_format="NCDHW"),
    lambda x, grid: [F.grid_sample(x, grid, "bilinear", "zeros", corners) for corners in (False, True)],
    lambda x, grid: [F.grid_sample(x.tanh(), grid, "bilinear", "border", corners) for corners in (False, True)],
    lambda x, grid: [F.grid_sample(x.tanh(), grid, "bilinear", "reflection", corners) for corners in (False, True)],
    lambda x, grid: [F.grid_sample(x, grid, "nearest", "zeros", corners) for corners in (False, True)],
    lambda x, grid: [F.grid_sample(x, grid, "nearest", "border", corners) for corners in (False, True)],
    lambda x, grid: [F.grid_sample(x, grid, "nearest", "reflection", corners) for corners in (False, True)],
    lambda x: [F.affine_grid(weights(x, 2, 2, 3), paddle.shape(x.tile([2, 1, 2, 2])[:2]), on) for on in (False, True)],
    lambda x: F.affine_grid(x.flatten()[:12].reshape([1, 3, 4]), [1, 1, 2, 3, 2], False),
    lambda volume: [F.grid_sample(volume[:1], weights(volume, 1, 2, 2, 3, 3) * 1.2, padding_mode=p) for p in _BORDERS],
)
add(
    "float64",
    lambda x, grid: [F.grid_sample(x, grid, "bilinear", border, False) for border in _BORDERS],
    lambda x: [F.interpolate(x, [3, 1], mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
)
add("float32", lambda x: F.grid_sample(x[:1, None], weights(x, 1, 2, 3, 3, 3), "nearest"), since=(3, 2))

# Ops that only Paddle 2 can write, and which its earlier releases wrote often
add(
    "float32",
    lambda x, y: [appended("elementwise_sub", X=x, Y=y[0, :, :, 0], axis=1), appended("mean", X=x)],
    lambda m: [appended("matmul", X=m, Y=m, transpose_X=True, alpha=0.5), appended("top_k", "Indices", X=m, k=1)],
    lambda x: appended("affine_channel", X=x, Scale=weights(x, 2), Bias=weights(x, 2) - 1, data_layout="NCHW"),
    lambda x: appended("nearest_interp_v2", X=x, out_h=3, out_w=9, interp_method="nearest", align_corners=True),
    lambda m: appended("fill_constant_batch_size_like", Input=m, shape=[-1, 2], value=-1.5, dtype=5),
    lambda m: appended("cumsum", X=m.tanh(), axis=0, exclusive=True, reverse=True),
    lambda x: appended("pool2d", X=x, pooling_type="max", ksize=[9, 9], global_pooling=True),
)

# Detection
add(
    "float32",
    lambda x: ops.yolo_box(x[:1].tile([1, 3, 1, 1]).cumsum(1), ints([30, 20], dtype="int32"), [3, 2], 1, 0.5, 2),
    lambda features: ops.matrix_nms(*candidates(features), 0.1, 0.1, -1, 5, background_label=-1, return_index=True),
    lambda features: ops.matrix_nms(*candidates(features), 0.5, 0.0, 3, -1, True, normalized=False)[:2],
    lambda features: suppressed(*candidates(features), normalized=True, keep_top_k=-1),
    lambda features: suppressed(*candidates(features), normalized=False, keep_top_k=3),
)

# Sparse tensors
add(
    "float32",
    lambda sites, features: parts(coo(sites, features)),
    lambda sites, features: parts(sparse.nn.functional.relu(coo(sites, features))),
    lambda sites, features: parts(sparse.nn.functional.conv3d(coo(sites, features), kernel(features, 2), None, 2, 1)),
    lambda sites, features: parts(sparse.nn.functional.subm_conv3d(coo(sites, features), kernel(features, 3))),
    lambda sites, features: sparse.nn.functional.subm_conv3d(coo(sites, features), kernel(features, 2)).values(),
    lambda sites, features: parts(sparse.add(coo(sites, features), coo(sites, features * features))),
    lambda sites, features: parts(paddle._C_ops.sparse_maxpool(coo(sites, features), *[[n] * 3 for n in (3, 1, 1, 2)])),
    lambda sites, features: parts(paddle._C_ops.sparse_coalesce(coo(sites, features))),
)
add(
    "float32",
    lambda sites, features: parts(strided(coo(sites, features), padding=[0, 1, 2, 0, 1, 1])),
    lambda sites, features: submanifold(coo(sites, features), (3, 3, 3), dilation=[1, 1, 2]).values(),
    lambda sites, features: parts(submanifold(coo(sites, features), (1, 3, 3), dilation=[2, 1, 1])),
    lambda sites, features: parts(keyed(coo(sites, features), (1, 3, 3), (1, 3, 3))),
    lambda sites, features: keyed(coo(sites, features), (1, 3, 3), (3, 1, 3)).values(),
)

# Products that a float64 would round
add("int64", lambda m: [(m.abs() + 99991).prod(axes, keep) for axes, keep in ((0, False), (-1, True), (None, False))])

# Two-stage detectors
add(
    "float32 float64",
    lambda x: stages.proposals(x),
    lambda x: stages.proposals(x, pixel_offset=True),
    lambda x: stages.proposals(x, nms_thresh=0.9, eta=0.8, pre_nms_top_n=0, post_nms_top_n=0),
)
add(
    "float32",
    lambda x: stages.proposals(x, pre_nms_top_n=11, post_nms_top_n=3),
    lambda x: stages.proposals(x, pre_nms_top_n=11, post_nms_top_n=3, pixel_offset=True),
    lambda x: stages.proposals(x, nms_thresh=0.0, post_nms_top_n=2),
    lambda x: stages.proposals(x, nms_thresh=0.01, pixel_offset=True),
    lambda x: stages.proposals(x, min_size=6.0),
    lambda x: stages.proposals(x, min_size=99.0),
    lambda x: stages.proposals(x, min_size=99.0, pixel_offset=True),
    lambda x: stages.scaled_proposals(x),
    lambda features: stages.distributed(features, 2, 5, 4, 8),
    lambda features: stages.distributed(features, 2, 5, 3, 2, pixel_offset=True),
    lambda features: stages.distributed(features, 1, 7, 4, 224),
    lambda features: stages.at_level_edges(features),
    lambda features: stages.collected(features, 9),
    lambda features: stages.collected(features, 99),
    lambda features: stages.second_stage(features, keep_top_k=-1, nms_top_k=-1, background_label=1),
    lambda features: stages.second_stage(features, keep_top_k=4, nms_top_k=5, normalized=False),
    lambda features: stages.second_stage(features, nms_threshold=0.9, nms_eta=0.5),
    lambda features: stages.second_stage(features, score_threshold=2.0),
    lambda features: stages.coded(features, "encode_center_size"),
    lambda features: stages.coded(features, "decode_center_size"),
    lambda features: stages.coded(features, "decode_center_size", axis=1),
)
