"""Samples of one image whose values and slopes can be worked out on paper."""

from math import inf, nan

IMAGE = [[[[10, 20, 40], [100, 200, 400], [1000, 2000, 4000]]]]
SAMPLES = [  # (y, x), the value there, and its slope
    ((0, 1), 20, (180, 20)),
    ((1, 1), 200, (1800, 200)),
    ((2, 1), 2000, (-2000, 2000)),
    ((2, 2), 4000, (-4000, -4000)),
    ((-0.5, 1), 10, (20, 10)),
    ((2.5, 1), 1000, (-2000, 1000)),
    ((-1.5, 1), 0, (0, 0)),
    ((3, 1), 0, (0, 0)),
    ((-1, 1), 0, (20, 0)),
    ((1, -1), 0, (0, 100)),
    ((-1, -1), 0, (0, 0)),
    *((position, 0, (0, 0)) for far in (1e10, -1e10, inf, -inf, nan) for position in ((far, 1), (1, far))),
]
