"""One kernel with its job laid out, to be run any number of times."""

import array
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from oddconv.base.memory import address_of
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import Variant
from oddconv.kernels.cpu.compiler.tasks import HEADER, JOB, SCRATCH, ZERO, compiled, element
from oddconv.kernels.cpu.runtime import threads
from oddconv.kernels.cpu.runtime.views import Slot, View

Task = Callable[..., None]
Fields = tuple[Any, ...]  # a NamedTuple


class Launch:
    """A compiled task with its job encoded as 64-bit words.

    A field of `job` is a number, None for a null pointer, an array, a `Slot` or a `View`, or a NamedTuple of those.

    `scratch` is the task's own NamedTuple, with the number of elements in place of each pointer. Every part starts
    on a cache line.
    """

    def __init__(self, task: Task, v: Variant, job: Fields, scratch: Fields | None = None) -> None:
        self._job = job  # which keeps its arrays alive
        words: list[int] = []
        halves: list[tuple[int, str]] = []
        _encode(job, words, halves)
        self.function = compiled(task, v, type(job), None if scratch is None else type(scratch), tuple(halves))
        self.scratch_bytes = 0 if scratch is None else _lay_out(v, scratch, words, 0)
        self._words = array.array("q", words)
        self.job_address = self._words.buffer_info()[0]

    def run(self, team: Team, *, tasks: int, work: int) -> None:
        """Run tasks 0 to `tasks` now. The job must hold real arrays and numbers, and no `Slot` or `View`."""
        block = array.array("q", bytes(8 * HEADER))
        block[JOB] = self.job_address
        threads.share(self.function, block, tasks, work, self.scratch_bytes, team)


def _encode(fields: Fields, words: list[int], halves: list[tuple[int, str]]) -> None:
    for field in fields:
        if type(field) is int:
            words += ZERO, field
        elif isinstance(field, np.ndarray):
            words += ZERO, address_of(field)
        elif isinstance(field, tuple):
            _encode(field, words, halves)
        elif isinstance(field, Slot):
            words += field.place, field.offset
        elif isinstance(field, View):
            if field.itemsize == 2:
                halves.append((len(words) // 2, field.dtype))
            words += field.start.place, field.start.offset
        elif isinstance(field, float):
            words += ZERO, *struct.unpack("q", struct.pack("d", field))
        else:
            words += ZERO, 0 if field is None else int(field)


def _lay_out(v: Variant, fields: Fields, words: list[int], size: int) -> int:
    """Place the parts from `size` bytes on, and return where they end."""
    for field, hint in zip(fields, type(fields).__annotations__.values(), strict=True):
        if isinstance(field, tuple):
            size = _lay_out(v, field, words, size)
        elif dtype := element(v, hint):
            words += SCRATCH, size
            size += field * np.dtype(dtype).itemsize + 63 & -64
        else:
            words += ZERO, field
    return size
