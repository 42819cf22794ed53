"""Timing contenders in turns, after checking that they agree."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import oddconv

Call = Callable[[], Any]

_ROUNDS = 7
_TURN = 0.1  # seconds of calls in one turn
_PAUSE = 0.1  # seconds in which the last contender's workers stop spinning
_PATIENCE = 6.0  # seconds after which a slow contender sits out the remaining rounds


def race(
    contenders: Mapping[str, Call],
    clock: Callable[[Call], float] | None = None,
    turn: float = _TURN,
    pause: float = _PAUSE,
) -> dict[str, float]:
    """Each contender's median time in seconds."""
    clock = clock or wall_clock
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        call()
    for _ in range(_ROUNDS):
        for name, call in contenders.items():
            if len(times[name]) >= 3 and sum(times[name]) > _PATIENCE:
                continue
            time.sleep(pause)
            end = time.perf_counter() + turn
            times[name].append(clock(call))
            while time.perf_counter() < end:
                times[name].append(clock(call))
    return {name: statistics.median(values) for name, values in times.items()}


def on_threads(count: int, call: Call) -> Call:
    """The call, with oddconv's kernels on that many threads."""
    return oddconv.options(threads=count)(call)


def wall_clock(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def check(ours: Any, theirs: Any, tolerance: float = 1e-4) -> None:
    """Refuse to time a wrong answer. The tolerance is a share of the largest value."""
    if isinstance(ours, (tuple, list)):
        for mine, other in zip(ours, theirs, strict=True):
            check(mine, other, tolerance)
        return
    ours, theirs = (x.detach().float().cpu().numpy() if hasattr(x, "detach") else x for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())
