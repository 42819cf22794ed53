"""Which files a batch takes, and which output each becomes."""

import collections
import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from oddconv.cli.jobs import Job
from oddconv.cli.stamps import stamp_of


@dataclasses.dataclass
class Listing:
    """The files found under a batch's input paths, sorted by what will happen to them."""

    places: dict[Path, Path] = dataclasses.field(default_factory=dict)  # each input's place under the output folder
    bad: dict[Path, str] = dataclasses.field(default_factory=dict)  # what is no readable file, and why
    passed_over: list[Path] = dataclasses.field(default_factory=list)  # inputs, but for lying in the output folder
    others: int = 0  # files of other kinds


def find_files(paths: Sequence[Path], suffixes: Collection[str], output: Path) -> Listing:
    """List the files in `paths`. Folders are searched recursively for `suffixes`, leaving out the folder `output`."""
    listing = Listing()
    real_output = _real(output)
    for path in paths:
        if not os.path.lexists(path):
            raise ValueError(f"the input {path} does not exist")
        folder = os.path.isdir(path)
        if folder and _real(path) == real_output:
            raise ValueError(f"-o {output} is the folder of inputs; choose another, such as {output / 'out'}/")
        prefix = Path(_real(path).name if len(paths) > 1 else "")
        for file, in_output in _walk(path, real_output) if folder else [(path, False)]:
            wanted = not folder or file.suffix.lower() in suffixes
            if in_output:
                if wanted and stamp_of(file) is None:
                    listing.passed_over.append(file)
            elif not os.path.isfile(file):
                listing.bad[file] = _fault(file)
            elif wanted:
                listing.places[file] = prefix / file.relative_to(path) if folder else Path(file.name)
            else:
                listing.others += 1
    return listing


def _real(path: Path) -> Path:
    """The path with its links resolved. Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def _walk(top: Path, output: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file or unreadable folder under `top`, in sorted order, and whether it lies inside `output`.

    Hidden entries are skipped, and no folder is entered twice, even through a link.
    """
    seen = set()
    waiting = [(top, False)]
    while waiting:
        path, in_output = waiting.pop()
        try:
            names = os.listdir(path)
        except OSError:
            yield path, in_output
            continue
        if (real := _real(path)) not in seen:
            seen.add(real)
            visible = sorted((name for name in names if not name.startswith(".")), reverse=True)
            waiting += [(path / name, in_output or real == output) for name in visible]


def _fault(path: Path) -> str:
    """Why a path that is not a regular file cannot be an input."""
    try:
        os.listdir(path)
    except NotADirectoryError:
        pass
    except OSError as error:
        return f"it cannot be opened: {error.strerror}"
    return "it is no regular file"


def make_jobs(listing: Listing, output: Path, shared: Iterable[Path]) -> list[Job]:
    """Name each input's output: `a.bin` becomes `a.npz`, or `a.bin.npz` if another input has the same stem.

    `shared` are the files that every job reads. No output may replace them, an input or another output.
    """
    stems = collections.Counter(str(place.with_suffix("")).lower() for place in listing.places.values())
    inputs = set(map(_real, (*listing.places, *listing.bad, *listing.passed_over, *shared)))
    jobs: dict[Path, Job] = {}
    for source, place in listing.places.items():
        stem = place.with_suffix("")
        short = output / f"{stem}.npz"
        long = output / f"{place}.npz"
        target, former = (short, long) if stems[str(stem).lower()] == 1 else (long, short)
        real = _real(target)
        if real in jobs:
            raise ValueError(f"{jobs[real].source} and {source} would both become {target}; rename one")
        if real in inputs:
            raise ValueError(f"the output {target} is also an input; choose another folder with -o")
        jobs[real] = Job(source, target, former)
    taken = inputs | jobs.keys()
    return [job._replace(former=None) if job.former and _real(job.former) in taken else job for job in jobs.values()]
