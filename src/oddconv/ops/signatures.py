"""The signature table: an operator and its inputs' layouts choose a kernel. The names are PaddlePaddle's."""

import functools
from typing import NamedTuple

ALIASES = {"deformable_conv_v1": "deformable_conv", "deformable_conv_v1_grad": "deformable_conv_grad"}
_ARRAY_LAYOUTS = {"dense", "strided"}  # a NumPy array is both


class Signature(NamedTuple):
    """One row of the table. `layouts` follows `inputs`; a `_grad` row's last input, the gradient, has none."""

    op: str
    kernel: str
    inputs: tuple[str, ...]
    attrs: tuple[str, ...]
    outputs: tuple[str, ...]
    layouts: tuple[str, ...]
    optional: tuple[str, ...]

    @property
    def layout(self) -> str:
        """The layout under which this row's kernels are registered."""
        return self.layouts[0]


def _rows(op: str, kernels: dict[str, str], inputs: str, attrs: str, outputs: str, grads: str) -> list[Signature]:
    """An operator's rows and those of its gradient.

    `kernels` maps the layouts of the leading inputs to a kernel; later inputs are dense. An input in brackets
    is optional, and `grads` lists the inputs that have a gradient.
    """
    names = tuple(name.strip("[]") for name in inputs.split())
    optional = tuple(name.strip("[]") for name in inputs.split() if name.startswith("["))
    results = tuple(outputs.split())
    settings = tuple(attrs.split())
    suffix = "@GRAD" if results[0] == "Output" else "_grad"
    backward = (*names, results[0] + suffix), settings, tuple(name + suffix for name in grads.split())
    rows = []
    for leading, kernel in kernels.items():
        layouts = (*leading.split(), *["dense"] * len(names))[: len(names)]
        rows.append(Signature(op, kernel, names, settings, results, layouts, optional))
        rows.append(Signature(f"{op}_grad", f"{kernel}_grad", *backward, layouts, optional))
    return rows


def _unary(op: str, attrs: str = "", **kernels: str) -> list[Signature]:
    return _rows(op, kernels, "x", attrs, "out", "x")


def _view(op: str, attrs: str) -> list[Signature]:
    return _rows(op, {"strided": op}, "input", attrs, "out", "input")


TABLE = (
    *_rows(
        "deformable_conv",
        {"dense": "deformable_conv"},
        inputs="Input Offset Filter [Mask]",
        attrs="strides paddings dilations deformable_groups groups im2col_step",
        outputs="Output",
        grads="Input Offset Filter Mask",
    ),
    *_rows(
        "depthwise_conv2d_transpose",
        {"dense": "depthwise_conv2d_transpose"},
        inputs="Input Filter [Bias]",
        attrs="strides paddings output_padding dilations",
        outputs="Output",
        grads="Input Filter Bias",
    ),
    *_view("view_shape", "dims"),
    *_view("view_dtype", "dtype"),
    *_view("as_strided", "dims stride offset"),
    *_rows(
        "sparse_sparse_coo_tensor",
        {"dense": "sparse_coo_tensor"},
        inputs="values indices",
        attrs="dense_shape",
        outputs="out",
        grads="values",
    ),
    *_rows(
        "sparse_sparse_csr_tensor",
        {"dense": "sparse_csr_tensor"},
        inputs="values crows cols",
        attrs="dense_shape",
        outputs="out",
        grads="values",
    ),
    *_unary("sparse_values", coo="values_coo", csr="values_csr"),
    *_unary("sparse_indices", coo="indices_coo"),
    *_unary("sparse_to_dense", coo="coo_to_dense", csr="csr_to_dense"),
    *_unary("sparse_to_sparse_coo", "sparse_dim", dense="dense_to_coo", csr="csr_to_coo"),
    *_unary("sparse_to_sparse_csr", dense="dense_to_csr", coo="coo_to_csr"),
    *_unary("sparse_coalesce", coo="coalesce_coo", csr="coalesce_csr"),
    *_unary("sparse_relu", coo="relu_coo", csr="relu_csr"),
    *_rows(
        "sparse_add",
        {
            "coo coo": "add_coo_coo",
            "coo dense": "add_coo_dense",
            "csr csr": "add_csr_csr",
            "csr dense": "add_csr_dense",
        },
        inputs="x y",
        attrs="",
        outputs="out",
        grads="x y",
    ),
    *_rows(
        "sparse_batch_norm",
        {"coo": "batch_norm_coo"},
        inputs="x scale bias mean variance",
        attrs="momentum epsilon data_layout is_test use_global_stats trainable_statistics fuse_with_relu",
        outputs="y mean_out variance_out saved_mean saved_variance reserve_space",
        grads="x scale bias",
    ),
    *_rows(
        "sparse_conv3d",
        {"coo": "conv3d_coo"},
        inputs="x kernel",
        attrs="paddings dilations strides groups subm key",
        outputs="out rulebook counter",
        grads="x kernel",
    ),
    *_rows(
        "sparse_maxpool",
        {"coo": "pool_coo"},
        inputs="x",
        attrs="kernel_sizes paddings dilations strides",
        outputs="out rulebook counter",
        grads="x",
    ),
)


def rows_of(op: str) -> list[Signature]:
    """Every row of an operator, which may be named by an alias."""
    rows = [row for row in TABLE if row.op == ALIASES.get(op, op)]
    if not rows:
        known = ", ".join(dict.fromkeys(row.op for row in TABLE if not row.op.endswith("_grad")))
        raise ValueError(f"op {op!r} is not an operator; choose from {known}, each also with _grad")
    return rows


@functools.cache
def signature(op: str, /, **layouts: str) -> Signature:
    """Look an operator up in the signature table: its kernel, and the names of its inputs, attributes and outputs.

    Keywords give the inputs' layouts: "dense", "strided", "coo" or "csr". Where inputs are left out, the first row
    that fits the others is taken.

    >>> import oddconv
    >>> row = oddconv.signature("sparse_add", x="coo", y="dense")
    >>> row.kernel, row.inputs, row.outputs
    ('add_coo_dense', ('x', 'y'), ('out',))
    """
    rows = rows_of(op)
    if unknown := [name for name in layouts if name not in rows[0].inputs]:
        raise ValueError(f"{op} has no input named {unknown[0]!r}; its inputs are {', '.join(rows[0].inputs)}")
    for row in rows:
        pairs = ({layouts.get(name, layout), layout} for name, layout in zip(row.inputs, row.layouts, strict=False))
        if all(len(pair) == 1 or pair == _ARRAY_LAYOUTS for pair in pairs):
            return row
    registered = "; ".join(f"{_spelled(dict(zip(r.inputs, r.layouts, strict=False)))} ({r.kernel})" for r in rows)
    raise ValueError(f"{op} has no kernel for {_spelled(layouts)}. The registered layouts are: {registered}")


def _spelled(layouts: dict[str, str]) -> str:
    return ", ".join(f"{name}={layout}" for name, layout in layouts.items())
