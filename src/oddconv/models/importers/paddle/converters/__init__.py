"""One small function for each Paddle op. Importing a module adds its functions to the table."""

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
