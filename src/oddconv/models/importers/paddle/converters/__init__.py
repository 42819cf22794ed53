"""One small function for each Paddle op. Importing a module adds its functions to the table.

`@converts` names the Paddle ops that a function serves (`table.converts` has the notation). A function with no
docstring computes just what that op's name says. Where Paddle differs from ONNX or NumPy, the docstring says how.
"""

from oddconv.models.importers.paddle.converters import (  # noqa: F401
    activations,
    arithmetic,
    boxes,
    control,
    convolution,
    creation,
    indexing,
    nms,
    normalization,
    pooling,
    products,
    proposals,
    recurrent,
    reductions,
    resize,
    sampling,
    scatters,
    shapes,
    sparse,
    views,
)
