"""Models that each call one family of ops, and return every result."""

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional as F

Example = dict[str, np.ndarray]


def randomised(layer: nn.Layer) -> nn.Layer:
    """Norms start as the identity, which would hide a swapped operand."""
    for value in layer.state_dict().values():
        value.set_value(paddle.uniform(value.shape, min=0.3, max=1.2))
    return layer


class OnImage(nn.Layer):
    def example(self, rng: np.random.Generator, second: bool) -> Example:
        return {"x": rng.standard_normal((1, 4, 8, 6) if second else (2, 4, 5, 7), np.float32)}


class Activations(OnImage):
    def __init__(self) -> None:
        super().__init__()
        self.prelu = randomised(nn.PReLU(4))

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x[:, :, :2] * 3
        positive, small = x.abs() + 0.1, x.tanh() * 0.9
        return [
            F.relu6(x), F.leaky_relu(x, 0.2), F.elu(x, 0.7), F.selu(x), F.gelu(x), F.gelu(x, True), F.silu(x),
            F.swish(x), F.mish(x), F.hardswish(x), F.hardsigmoid(x, 0.2, 0.4), F.hardtanh(x, -1, 2),
            F.softplus(x, 2, 3), F.softsign(x), F.softmax(x, 1), F.log_softmax(x),
            F.dropout(x, 0.3, training=False, mode="downscale_in_infer"), self.prelu(x), x.exp(), x.erf(), x.floor(),
            x.ceil(), x.round(), x.sign(), x.square(), x.sin(), x.cos(), x.sinh(), x.cosh(), x.atan(), small.tan(),
            small.asin(), small.acos(), positive.log(), positive.log2(), positive.log10(), positive.sqrt(),
            positive.rsqrt(), positive.reciprocal(),
        ]  # fmt: skip


class Arithmetic(OnImage):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x[:, :, :3]
        y, whole = x[:, :1].abs() + 0.5, (x * 9).astype("int64")
        above, below = x > 0, x <= y
        return [
            x - y, x * y, x / y, y**x, x**2, 2 - x, paddle.maximum(x, y), paddle.minimum(x, y), x % y, whole % 4,
            whole // 4, whole * 2 + 1, paddle.add_n([x, x, x]), x.clip(-0.5, 1), x.clip(min=0), whole == 1,
            whole != 1, x >= y, x < y, paddle.logical_and(above, below), paddle.logical_or(above, below),
            paddle.logical_not(above), paddle.logical_xor(above, below), above & below, paddle.where(above, x, x * y),
            x.log().isnan(), x.log().isfinite(), paddle.matmul(x, x, transpose_y=True),
            paddle.bmm(x[0], x[0].transpose([0, 2, 1])), self.linear(x.transpose([0, 2, 3, 1])),
            paddle.scale(x, 2, 3, bias_after_scale=False),
        ]  # fmt: skip


class Reductions(OnImage):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [
            x.sum(), x.sum([1, 3]), x.mean(), x.mean([2, 3], keepdim=True), x.max(1), x.min(-1, keepdim=True),
            x.prod(1), (x > 1).any(1), (x > -1).all(2), (x > 0).sum(1), x.argmax(1), x.argmin(2, keepdim=True),
            x.argmax(), x.cumsum(2), x.argsort(1, descending=True), *x.topk(3), *x.topk(2, 1, largest=False),
            F.normalize(x), paddle.norm(x, 1, 2), paddle.numel(x),
        ]  # fmt: skip


class Shapes(OnImage):
    def forward(self, x: Tensor) -> list[Tensor]:
        shape = paddle.shape(x)
        height, width = shape[2], shape[3]
        rows, columns = paddle.meshgrid(paddle.arange(height), paddle.arange(0, width, 2))
        return [
            x.reshape([0, 2, -1]), x.reshape([shape[0], height * width, 4]), x.flatten(1, 2), x.unsqueeze([0, 3]),
            x[:, :1].squeeze(1), paddle.stack([x, x], -1), *paddle.split(x, [1, -1], 1), *paddle.split(x, 2, 1),
            *paddle.unbind(x, 1), paddle.unstack(x, 1)[2], x[:, :1].tile([1, 2, 1, 1]),
            x[:, :1].expand([-1, 2, -1, -1]), x[:, :1].expand_as(x), x.flip([1, 3]), x.roll([1, -2], [2, 3]),
            F.pixel_shuffle(x, 2), F.pad(x, [1, 0, 2, 1]), F.pad(x, [1, 2, 0, 1], "reflect"),
            F.pad(x, [1, 2, 0, 1], "replicate"), F.pad(x, [0, 0, 1, 0, 0, 0, 0, 2], value=3), rows, columns,
            paddle.full([height, 2], 1.5), paddle.ones_like(x, "int32"), paddle.linspace(0, 1, width),
            x + paddle.to_tensor([1.0, 2.0, 3.0, 4.0]).reshape([4, 1, 1]), paddle.concat([x, x[:, :, :1]], 2), shape,
        ]  # fmt: skip


class Indexing(OnImage):
    def forward(self, x: Tensor) -> list[Tensor]:
        flat, picks = x.flatten(1), paddle.to_tensor([3, 0, 2])
        best, written = flat.topk(4)[1], x.clone()
        written[:, 1:3, 0] = 7
        written[:, 0] = x[:, 3] * 2
        return [
            x[0], x[:, -1, 1:-1], x[:, ::2, :, 1::3], x[..., ::-1], x[:, None, 2], x[:, :, : paddle.shape(x)[2] - 2],
            paddle.gather(x, picks, 1), paddle.index_select(x, picks, 2), paddle.gather_nd(x, paddle.nonzero(x > 1)),
            paddle.index_sample(flat, best), paddle.take_along_axis(flat, best, 1), paddle.masked_select(x, x > 1),
            paddle.scatter(x[0], picks, x[0, :3] * 2), paddle.scatter_nd_add(x[0], picks.unsqueeze(1), x[0, :3]),
            F.one_hot(x.argmax(1), 4), written,
        ]  # fmt: skip


class Layers(OnImage):
    def __init__(self) -> None:
        super().__init__()
        norms = nn.BatchNorm2D(4), nn.GroupNorm(2, 4), nn.InstanceNorm2D(4)
        self.layers = nn.LayerList([
            *map(randomised, norms), nn.Conv2D(4, 2, 3, 2, "SAME"), nn.Conv2D(4, 4, 3, padding=[0, 1, 2, 1], groups=4),
            nn.Conv2DTranspose(4, 2, 2, 2), nn.Conv2DTranspose(4, 4, 4, 2, 1, groups=4),
            nn.Conv2DTranspose(4, 4, 3, 2, "SAME", groups=4), nn.Conv2DTranspose(4, 8, 3, 2, 1, 1, groups=4),
            nn.MaxPool2D(3, 2, 1), nn.MaxPool2D(2, 2, ceil_mode=True), nn.AvgPool2D(3, 2, 1), nn.AdaptiveAvgPool2D(1),
            nn.AvgPool2D(3, 1, 1, exclusive=False), nn.Upsample(scale_factor=2), nn.Upsample([4, 9], mode="bilinear"),
            nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), nn.Upsample([7, 5], mode="bicubic"),
            nn.Upsample(scale_factor=1.5, mode="bilinear", align_mode=1), nn.Upsample([7, 9], align_mode=1),
        ])  # fmt: skip
        self.layer_norm, self.volume = randomised(nn.LayerNorm(4)), nn.Conv3D(1, 2, 2)

    def forward(self, x: Tensor) -> list[Tensor]:
        last = x.transpose([0, 2, 3, 1])
        return [layer(x) for layer in self.layers] + [
            self.layer_norm(last),
            self.volume(x.unsqueeze(1)),
            F.grid_sample(x, last[..., :2], align_corners=False),
            F.interpolate(x[:, :, ::2], paddle.shape(x)[2:], mode="bilinear"),
            F.adaptive_avg_pool2d(x[:, :, :4, :6].reshape([0, 4, 4, 6]), [2, 3]),
        ]


class Control(OnImage):
    def forward(self, x: Tensor) -> list[Tensor]:
        if paddle.shape(x)[0] > 1:  # noqa: SIM108 (Paddle converts only the statement)
            y = x * 2
        else:
            y = x - 1
        total = x[0] * 0
        for i in range(paddle.shape(x)[0]):
            total = total * 3 + x[i]
        rows = paddle.tensor.create_array("float32")
        for i in range(paddle.shape(x)[2]):
            rows.append(x[:, :, i] * 2)
        return [y, total, paddle.concat(rows, 1), rows[0], paddle.stack(rows)]


def view(op_type: str, x: Tensor, **attributes: object) -> Tensor:
    """Paddle's public functions for views cannot be exported."""
    if paddle.in_dynamic_mode() or not paddle.__version__.startswith("2."):
        return getattr(paddle._C_ops, op_type)(x, *attributes.values())
    helper = paddle.base.layer_helper.LayerHelper(op_type)
    out = helper.create_variable_for_type_inference(x.dtype)
    helper.append_op(type=op_type, inputs={"input": x}, outputs={"out": out}, attrs=attributes)
    return out


class Views(nn.Layer):
    def example(self, rng: np.random.Generator, second: bool) -> Example:
        return {"x": rng.standard_normal((3, 4), np.float32)}

    def forward(self, x: Tensor) -> list[Tensor]:
        return [
            view("view_shape", x, dims=[2, 1, 6]),
            view("view_dtype", x, dtype=paddle.int32),
            view("as_strided", x, dims=[3, 2], stride=[2, 3], offset=4),
        ]


class Sparse(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        layers = paddle.sparse.nn
        self.first = layers.SubmConv3D(3, 4, 3, padding=1)
        self.norm, self.last = randomised(layers.BatchNorm(4)), layers.Conv3D(4, 2, 3, 2, 1)

    def example(self, rng: np.random.Generator, second: bool) -> Example:
        cells = np.sort(rng.choice(2 * 6**3, 90 if second else 40, replace=False))
        indices = np.stack(np.unravel_index(cells, (2, 6, 6, 6))).astype(np.int32)
        return {"indices": indices, "values": rng.standard_normal((len(cells), 3), np.float32)}

    def forward(self, indices: Tensor, values: Tensor) -> list[Tensor]:
        x = paddle.sparse.sparse_coo_tensor(indices, values, [2, 6, 6, 6, 3])
        y = self.norm(self.first(x))
        down = self.last(paddle.sparse.add(y, paddle.sparse.nn.functional.relu(y)))
        results = [y.values(), down.indices(), down.to_dense()]
        if not paddle.__version__.startswith("2."):  # Paddle 2 cannot export these
            others = [
                paddle.sparse.nn.functional.leaky_relu(y, 0.1),
                paddle._C_ops.sparse_maxpool(y, [2] * 3, [0] * 3, [1] * 3, [2] * 3),
                paddle._C_ops.sparse_coalesce(x),
            ]
            results += [other.to_dense() for other in others]
        return results


MODELS = {
    kind.__name__.lower(): kind
    for kind in (Activations, Arithmetic, Reductions, Shapes, Indexing, Layers, Control, Views, Sparse)
}
