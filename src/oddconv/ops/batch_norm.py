"""Batch normalisation of a sparse tensor's rows, with PaddlePaddle's conventions.

Operands: features [n, C]; scale, bias, mean and variance [C].

    y = (features - m) / sqrt(v + epsilon) * scale + bias

m and v are the stored mean and variance, or the rows' own mean and biased variance. In the second case each
stored statistic becomes momentum * stored + (1 - momentum) * the rows' own.
"""

import math
from dataclasses import dataclass, replace
from numbers import Real

from oddconv.base.checks import Shape

_CHANNELS_LAST = ("NHWC", "NDHWC", "NLC", "NC")


@dataclass(frozen=True)
class BatchNormProblem:
    """The validated shape and attributes of one batch normalisation."""

    rows: int
    channels: int
    momentum: float
    epsilon: float
    stored_statistics: bool
    relu: bool
    dtype: str

    @classmethod
    def of(
        cls,
        features: Shape,
        *,
        momentum: float,
        epsilon: float,
        data_layout: str,
        is_test: bool,
        use_global_stats: bool,
        trainable_statistics: bool,
        fuse_with_relu: bool,
        dtype: str,
    ) -> "BatchNormProblem":
        if len(features) != 2:
            raise ValueError(f"x must have values of shape (sites, channels), got {features}")
        if data_layout not in _CHANNELS_LAST:
            raise ValueError(
                f"data_layout must be one of {_CHANNELS_LAST}, since a sparse tensor's channels come last, "
                f"got {data_layout!r}"
            )
        if not isinstance(momentum, Real) or not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be a number from 0 to 1, got {momentum!r}")
        if not isinstance(epsilon, Real) or not 0 <= epsilon < math.inf:
            raise ValueError(f"epsilon must be a finite number, 0 or more, got {epsilon!r}")
        stored = bool(use_global_stats or (is_test and not trainable_statistics))
        return cls(features[0], features[1], float(momentum), float(epsilon), stored, bool(fuse_with_relu), dtype)

    @property
    def work(self) -> int:
        return self.rows * self.channels

    @property
    def spec(self) -> "BatchNormProblem":
        return replace(self, rows=0)
