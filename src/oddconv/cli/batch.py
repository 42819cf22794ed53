"""Running a model on many files, with progress, and resuming where an earlier run stopped."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import oddconv
from oddconv.cli.cluster import run_on_ray
from oddconv.cli.flags import InputOptions
from oddconv.cli.inputs import Source, parse_source, refuse_idle_flags, suffixes_for
from oddconv.cli.jobs import Outcome, Task, find_files, make_jobs, run_job
from oddconv.cli.results import stamp_of
from oddconv.cli.terminal import say
from oddconv.io.files import discard_abandoned

_LOG_SECONDS = 5.0


def run_batch(
    path: Path,
    arguments: Sequence[str],
    output: Path,
    options: InputOptions,
    *,
    threads: int | None,
    overwrite: bool,
    ray: str | None,
) -> bool:
    """Make one `.npz` file per input, and tell whether all succeeded. NAME=FILE arguments go to every run."""
    with oddconv.options(threads=threads):
        model = oddconv.load(path)
    sources = [parse_source(model, argument) for argument in arguments]
    task = Task(path, tuple(source for source in sources if source.name), options, threads)
    if missing := [str(source.path) for source in task.shared if not source.path.is_file()]:
        raise ValueError(f"NAME=FILE needs a file that every run shares, but there is none at {', '.join(missing)}")
    suffixes = suffixes_for(model)
    places, others = find_files([source.path for source in sources if not source.name], suffixes, output)
    if not places:
        raise ValueError(
            f"found no file to run in {', '.join(arguments)}; this model takes {' '.join(sorted(suffixes))}"
        )
    refuse_idle_flags(model, [*task.shared, *map(Source, places)], options)
    jobs = make_jobs(task, places, output)
    if output.exists() and not output.is_dir():
        raise ValueError(f"-o {output} is a file, but many inputs need a folder")
    output.mkdir(parents=True, exist_ok=True)

    due = [job for job in jobs if overwrite or stamp_of(job.target) != job.stamp]
    outcomes = run_on_ray(ray, task, due) if ray and due else (run_job(model, task, job) for job in due)
    failed = 0
    with contextlib.closing(outcomes):
        for job, error, warnings in _with_progress(outcomes, len(jobs) - len(due), len(jobs)):
            for warning in warnings:
                say(f"warning: {job.source}: {warning}")
            if error is not None:
                failed += 1
                say(f"failed: {job.source}: {error}")
    for folder in {job.target.parent for job in jobs}:
        discard_abandoned(folder)
    ignored = f", {others:,} of other kinds ignored" if others else ""
    print(f"{output}: {len(due) - failed:,} written, {len(jobs) - len(due):,} up to date, {failed:,} failed{ignored}")
    return not failed


def _with_progress(outcomes: Iterable[Outcome], done: int, total: int) -> Iterator[Outcome]:
    """A bar on a terminal; in a log, a line now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
            yield from bar.track(outcomes, total, completed=done, description="Running")
        return
    next_line = 0.0
    for count, outcome in enumerate(outcomes, done + 1):
        yield outcome
        if count == total or time.monotonic() >= next_line:
            say(f"{count:,}/{total:,} files")
            next_line = time.monotonic() + _LOG_SECONDS
