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
from oddconv.cli.jobs import Job, Outcome, Task, recipe_of, remove_former, run_job, stamp_if_done
from oddconv.cli.listing import Listing, find_files, make_jobs
from oddconv.cli.stamps import file_digest, stamp_of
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
    from oddconv.models.importers.sources import model_files

    files = model_files(path)
    digests = list(map(file_digest, files))  # before loading, so that a model that changes meanwhile is noticed
    with oddconv.options(threads=threads):
        model = oddconv.load(path)
    sources = [parse_source(model, argument) for argument in arguments]
    shared = tuple(source for source in sources if source.name)
    if missing := [str(source.path) for source in shared if not source.path.is_file()]:
        raise ValueError(f"NAME=FILE needs a file that every run shares, but there is none at {', '.join(missing)}")
    suffixes = suffixes_for(model)
    listing = find_files([source.path for source in sources if not source.name], suffixes, output)
    if not listing.places and not listing.bad:
        raise ValueError(
            f"found no file to run in {', '.join(arguments)}; this model takes {' '.join(sorted(suffixes))}"
        )
    refuse_idle_flags(model, [*shared, *map(Source, [*listing.places, *listing.bad])], options)
    jobs = make_jobs(listing, output, [*files, *(source.path for source in shared)])
    if output.exists() and not output.is_dir():
        raise ValueError(f"-o {output} is a file, but many inputs need a folder")
    output.mkdir(parents=True, exist_ok=True)
    _tell_what_is_not_run(listing)

    task = Task(path, shared, options, threads, overwrite, recipe_of(digests, shared, options))
    stamps = {job: stamp_if_done(task, job) for job in jobs}
    task = task._replace(resumes_older=any(stamp and not stamp.folder for stamp in stamps.values()))
    due: list[Job] = []
    for job, stamp in stamps.items():
        if stamp:
            remove_former(task, job)
        else:
            due.append(job)
    outcomes = run_on_ray(ray, task, due) if ray and due else (run_job(model, task, job) for job in due)
    done = len(jobs) - len(due)
    written = 0
    with contextlib.closing(outcomes):
        for outcome in _with_progress(outcomes, done, len(jobs)):
            _tell(outcome)
            if outcome.error is None:
                written += 1
                remove_former(task, outcome.job)
    for folder in {job.target.parent for job in jobs}:
        discard_abandoned(folder)
    failed = len(due) - written + len(listing.bad)
    ignored = f", {listing.others:,} of other kinds ignored" if listing.others else ""
    print(f"{output}: {written:,} written, {done:,} up to date, {failed:,} failed{ignored}")
    return not failed


def _tell_what_is_not_run(listing: Listing) -> None:
    for path, fault in listing.bad.items():
        say(f"failed: {path}: {fault}")
    if passed := listing.passed_over:
        say(f"warning: files in the output folder are not run: {len(passed):,} such as {passed[0]}")


def _tell(outcome: Outcome) -> None:
    job = outcome.job
    for warning in outcome.warnings:
        say(f"warning: {job.source}: {warning}")
    if outcome.error is not None:
        say(f"failed: {job.source}: {outcome.error}")
        for earlier in filter(stamp_of, filter(None, (job.target, job.former))):
            say(f"warning: {earlier} is left from an earlier run")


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
