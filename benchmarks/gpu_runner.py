"""Running the GPU rows in worker processes, since a fault on the device spoils its process for good.

All cores first run each row once, which leaves its kernels in Triton's cache on disk. Then one worker times them.
"""

import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator

from benchmarks import gpu
from benchmarks.tables import Facts, Table, milliseconds

# In seconds. A run ends within eight minutes, whatever hangs.
_COMPILING, _ONE_ROW, _ALL = 180, 60, 420
_MOST_WORKERS = 16  # each holds a CUDA context and a row's tensors


def _compile(rows: list[gpu.Row]) -> None:
    """A row that fails here is reported when its turn to be timed comes."""
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, _MOST_WORKERS)) as workers:
        jobs, end = [workers.apply_async(gpu.warm, (row,)) for row in rows], time.monotonic() + _COMPILING
        for row, job in zip(rows, jobs, strict=True):
            job.wait(max(end - time.monotonic(), 0))
            print(f"{'prepared' if job.ready() else 'still cold'}: {row}", file=sys.stderr, flush=True)


def run(rows: list[gpu.Row]) -> Iterator[Table | Facts]:
    end, spawn = time.monotonic() + _ALL, multiprocessing.get_context("spawn")
    _compile(rows)
    memory = Facts("Peak memory, forward and backward", ["", "over torchvision's (at most 0.33)"])
    failures, worker = Facts("Rows that failed", ["", "cause"]), spawn.Pool(1)
    try:
        for _, same_table in itertools.groupby(rows, lambda row: row.table.title):
            for row in same_table:
                try:
                    if (left := end - time.monotonic()) <= 0:
                        failures.rows.append([str(row), "the run was out of time"])
                        continue
                    times, share = worker.apply_async(gpu.measure, (row,)).get(min(_ONE_ROW, left))
                except Exception as error:  # ours or a peer's, a wrong answer or a timeout: the other rows go on
                    failures.rows.append([str(row), " ".join(f"{type(error).__name__}: {error}".split())[:300]])
                    print(f"FAILED: {': '.join(failures.rows[-1])}", file=sys.stderr, flush=True)
                    worker.terminate()
                    worker = spawn.Pool(1)
                    continue
                row.table.add(row.label, times)
                if share is not None:
                    memory.rows.append([str(row), f"{share:.2f}"])
                figures = ", ".join(f"{name} {milliseconds(seconds)} ms" for name, seconds in times.items())
                print(f"{row}: {figures}", file=sys.stderr, flush=True)
            if row.table.rows:
                yield row.table
    finally:
        worker.terminate()
    yield from (facts for facts in (memory, failures) if facts.rows)
