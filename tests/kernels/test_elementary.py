"""The kernels' own sine and cosine."""

import math
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.options import team
from oddconv.kernels.cpu.compiler.native import Floats
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.simd.elementary import cos_and_sin
from oddconv.kernels.cpu.simd.reals import in_float64


class Job(NamedTuple):
    angles: Floats
    cos: Floats
    sin: Floats


def turn(v, job, index):
    job.cos[index], job.sin[index] = cos_and_sin(job.angles[index])


def test_they_are_within_an_ulp_of_the_c_librarys_at_any_size():
    rng = np.random.default_rng(0)
    quarters = np.arange(-64, 65) * (np.pi / 4)
    every_exponent = np.ldexp(rng.uniform(-1, 1, (3, 2098)), np.arange(-1073, 1025)).ravel()
    finite = [rng.uniform(-7, 7, 20000), quarters, np.nextafter(quarters, 9), np.float32(quarters), every_exponent]
    angles = np.concatenate([*finite, [np.finfo(float).max, np.inf, -np.inf, np.nan]])
    job = Job(angles, np.empty_like(angles), np.empty_like(angles))
    plan = Plan()
    plan.launch(turn, in_float64(), job, tasks=len(angles), work=0)
    Executor(plan)(team(None))
    for found, function in ((job.cos, math.cos), (job.sin, math.sin)):
        np.testing.assert_array_max_ulp(found[:-3], np.array([function(angle) for angle in angles[:-3]]), 1)
        assert np.isnan(found[-3:]).all()
