"""One file of a batch: whether it is already done, and doing it."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import oddconv
from oddconv.cli.flags import InputOptions
from oddconv.cli.inputs import Source, read_sources
from oddconv.cli.results import save_results
from oddconv.cli.stamps import file_digest, stamp_for, stamp_of
from oddconv.cli.terminal import describe

if TYPE_CHECKING:
    from oddconv.models import Model


class Task(NamedTuple):
    """What all the files of a batch share."""

    model: Path
    shared: tuple[Source, ...]  # the NAME=FILE arguments
    options: InputOptions
    threads: int | None
    overwrite: bool
    recipe: str  # all that decides an output, besides its own input


class Job(NamedTuple):
    source: Path
    target: Path
    former: Path | None  # the output's other name, which it has beside other neighbours; None if that is in use


class Outcome(NamedTuple):
    job: Job
    error: str | None = None
    warnings: tuple[str, ...] = ()


def recipe_of(model_digests: list[str], shared: Iterable[Source], options: InputOptions) -> str:
    files = sorted((source.name, source.path.name, file_digest(source.path)) for source in shared)
    flags = sorted((name, value) for name, value in vars(options).items() if value is not None)
    return ascii((model_digests, files, flags))


def is_done(task: Task, job: Job) -> bool:
    stamp = None if task.overwrite else stamp_of(job.target)
    try:
        return stamp is not None and stamp == stamp_for(task.recipe, job.source)
    except OSError:  # reported when its turn comes
        return False


def run_job(model: "Model", task: Task, job: Job) -> Outcome:
    with warnings.catch_warnings(record=True) as caught, oddconv.options(threads=task.threads):
        try:
            _check_replaceable(task, job.target)
            stamp = stamp_for(task.recipe, job.source)  # first, so that a file that changes meanwhile is redone
            feed = read_sources(model, [*task.shared, Source(job.source)], task.options)
            outputs = model.run(feed.arrays)
            job.target.parent.mkdir(parents=True, exist_ok=True)
            _check_replaceable(task, job.target)  # a run can be long
            save_results(job.target, feed.extras | outputs, stamp=stamp)
        except Exception as error:  # whatever one file causes, the others still run
            return Outcome(job, describe(error))
    dropped = [f"dropped {feed.dropped:,} points with NaN or infinite coordinates"] * bool(feed.dropped)
    return Outcome(job, None, (*dropped, *(str(warning.message) for warning in caught)))


def _check_replaceable(task: Task, target: Path) -> None:
    if not task.overwrite and os.path.lexists(target) and stamp_of(target) is None:
        raise ValueError(f"{target} exists, and no batch wrote it; move it, or replace it with --overwrite")


def remove_former(job: Job) -> None:
    """Remove what a batch made of this input under the output's other name."""
    if job.former and (stamp := stamp_of(job.former)) and stamp.name in ("", job.source.name):
        job.former.unlink(missing_ok=True)
