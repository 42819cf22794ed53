"""One input file of a batch run: whether its output is up to date, and running the model on it."""

import contextlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import oddconv
from oddconv.cli.flags import InputOptions
from oddconv.cli.inputs import Source, read_sources
from oddconv.cli.results import save_results
from oddconv.cli.stamps import Stamp, file_digest, stamp_for, stamp_of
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
    resumes_older: bool = False  # some outputs are up to date, but their stamps name no folder


class Job(NamedTuple):
    """One input file and the `.npz` file to write for it."""

    source: Path
    target: Path
    former: Path | None  # the other of `a.npz` and `a.bin.npz`, which an earlier run may have used; None if taken


class Outcome(NamedTuple):
    """The result of a job. `error` is None if it succeeded."""

    job: Job
    error: str | None = None
    warnings: tuple[str, ...] = ()


def recipe_of(model_digests: list[str], shared: Iterable[Source], options: InputOptions) -> str:
    """A text that identifies the model, the shared files and the flags. It is hashed into each output's stamp."""
    files = sorted((source.name, source.path.name, file_digest(source.path)) for source in shared)
    flags = sorted((name, value) for name, value in vars(options).items() if value is not None)
    return ascii((model_digests, files, flags))


def stamp_if_done(task: Task, job: Job) -> Stamp | None:
    """The stamp of the job's output, if that is up to date, whichever folder it was made from."""
    found = None if task.overwrite else stamp_of(job.target)
    try:
        due = found and stamp_for(task.recipe, job.source, job.target)
    except OSError:  # reported when its turn comes
        return None
    return found if found and due and (found.digest, found.name) == (due.digest, due.name) else None


def run_job(model: "Model", task: Task, job: Job) -> Outcome:
    """Read one input, run the model and write the output. An error is returned in the outcome, not raised."""
    with warnings.catch_warnings(record=True) as caught, oddconv.options(threads=task.threads):
        try:
            stamp = stamp_for(task.recipe, job.source, job.target)  # first: a file that changes meanwhile is redone
            _check_replaceable(task, job.target, stamp)
            feed = read_sources(model, [*task.shared, Source(job.source)], task.options)
            outputs = model.run(feed.arrays)
            job.target.parent.mkdir(parents=True, exist_ok=True)
            _check_replaceable(task, job.target, stamp)  # a run can be long
            save_results(job.target, feed.extras | outputs, stamp=stamp)
        except Exception as error:  # whatever one file causes, the others still run
            return Outcome(job, describe(error))
    dropped = [f"dropped {feed.dropped:,} points with NaN or infinite coordinates"] * bool(feed.dropped)
    return Outcome(job, None, (*dropped, *(str(warning.message) for warning in caught)))


def _check_replaceable(task: Task, target: Path, due: Stamp) -> None:
    """Raise ValueError if `target` exists and is not this input's own earlier output, unless overwriting."""
    if not task.overwrite and os.path.lexists(target) and (owner := _other_owner(task, stamp_of(target), due)):
        raise ValueError(f"{target} exists, and {owner}; choose another folder with -o, or replace it with --overwrite")


def _other_owner(task: Task, found: Stamp | None, due: Stamp) -> str | None:
    """Why a file with the stamp `found` is not this input's own output. None if it is."""
    if found is None:
        return "no batch wrote it"
    if not found.name:  # cut short, or stamped by the first release
        return None
    if found.name != due.name:
        return f"was made from {found.name}"
    if found.digest == due.digest:
        return None
    if not found.folder:
        return None if task.resumes_older else "an earlier release made it, perhaps from another folder"
    return None if found.folder == due.folder else f"was made from the {found.name} of another folder"


def remove_former(task: Task, job: Job) -> None:
    """Delete the output that an earlier batch made of this input under the name `job.former`."""
    if job.former and (found := stamp_of(job.former)):
        with contextlib.suppress(FileNotFoundError):
            if not _other_owner(task, found, stamp_for(task.recipe, job.source, job.former)):
                job.former.unlink()
