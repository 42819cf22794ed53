"""The work of a batch: which file becomes which, whether it is already done, and doing it."""

import collections
import hashlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import oddconv
from oddconv.cli.flags import InputOptions
from oddconv.cli.inputs import Source, read_sources
from oddconv.cli.results import save_results
from oddconv.cli.terminal import describe

if TYPE_CHECKING:
    from oddconv.models import Model

_WEIGHT_SUFFIXES = (".pdiparams", ".data", ".onnx_data")


class Task(NamedTuple):
    """What all the files of a batch share."""

    model: Path
    shared: tuple[Source, ...]  # the NAME=FILE arguments
    options: InputOptions
    threads: int | None


class Job(NamedTuple):
    source: Path
    target: Path
    stamp: str  # changes with the model, the flags and the input files


class Outcome(NamedTuple):
    job: Job
    error: str | None = None
    warnings: tuple[str, ...] = ()


def find_files(paths: Sequence[Path], suffixes: Collection[str], output: Path) -> tuple[dict[Path, Path], int]:
    """Each input file with its place under the output folder, and the number of files of other kinds."""
    places, others = {}, 0
    for path in paths:
        if not path.exists():
            raise ValueError(f"the input {path} does not exist")
        if not path.is_dir():
            places[path] = Path(path.name)
            continue
        if path.resolve() == output.resolve():
            raise ValueError(f"-o {output} is the folder of inputs; choose another, such as {output / 'out'}/")
        for file in _walk(path, {output.resolve()}):
            if file.suffix.lower() in suffixes:
                places[file] = (Path(path.resolve().name) if len(paths) > 1 else Path()) / file.relative_to(path)
            else:
                others += 1
    return places, others


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files under a folder, in order, without hidden ones. No folder is entered twice, even through a link."""
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:
            yield from _walk(entry, seen)


def make_jobs(task: Task, places: dict[Path, Path], output: Path) -> list[Job]:
    """`a.bin` becomes `a.npz`, or `a.bin.npz` if another input has the same stem."""
    stems = collections.Counter(str(place.with_suffix("")).lower() for place in places.values())
    common = _model_digest(task.model), task.options, [(s.name, _file_state(s.path)) for s in task.shared]
    inputs = {path.resolve() for path in (*places, *(source.path for source in task.shared))}
    jobs: dict[Path, Job] = {}
    for source, place in places.items():
        stem = place.with_suffix("")
        target = output / f"{stem if stems[str(stem).lower()] == 1 else place}.npz"
        if target in jobs:
            raise ValueError(f"{jobs[target].source} and {source} would both become {target}; rename one")
        if target.resolve() in inputs:
            raise ValueError(f"the output {target} is also an input; choose another folder with -o")
        stamp = hashlib.sha256(repr((common, source.name, _file_state(source))).encode()).hexdigest()
        jobs[target] = Job(source, target, f"oddconv {stamp}")
    return list(jobs.values())


def _file_state(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:  # reported when its turn comes
        return None
    return status.st_size, status.st_mtime_ns


def _model_digest(model: Path) -> list[str]:
    """The content of a model and of the weight files that are named after it."""
    if model.is_dir():
        files = [file for file in model.iterdir() if file.suffix in (".onnx", ".pdmodel", ".json", *_WEIGHT_SUFFIXES)]
    else:
        beside = [file for file in model.parent.iterdir() if file.name.startswith(model.stem)]
        files = [model, *(file for file in beside if file.suffix in _WEIGHT_SUFFIXES)]
    digests = []
    for file in sorted(filter(Path.is_file, files)):
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digests


def run_job(model: "Model", task: Task, job: Job) -> Outcome:
    with warnings.catch_warnings(record=True) as caught, oddconv.options(threads=task.threads):
        try:
            feed = read_sources(model, [*task.shared, Source(job.source)], task.options)
            outputs = model.run(feed.arrays)
            job.target.parent.mkdir(parents=True, exist_ok=True)
            save_results(job.target, feed.extras | outputs, stamp=job.stamp)
        except Exception as error:  # whatever one file causes, the others still run
            return Outcome(job, describe(error))
    dropped = [f"dropped {feed.dropped:,} points with NaN or infinite coordinates"] * bool(feed.dropped)
    return Outcome(job, None, (*dropped, *(str(warning.message) for warning in caught)))
