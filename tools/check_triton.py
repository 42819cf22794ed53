"""For several versions of Triton, launch the kernels on stubs of some cards and run them in the interpreter.

Each version is installed once, into a folder of its own inside the environment that runs this.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
# The first card of each version gets all of tests/stub, and the others only what depends on the card.
CARDS = {
    "3.4.0": ["sm_80", "sm_75", "sm_90"],
    "3.6.0": ["sm_90", "gfx90a"],
    "3.9.0": ["sm_120", "sm_86", "sm_100", "gfx942"],
}
USUAL = "3.6.0"  # the one version that runs the slow tests. The versions on either side compile every branch.
# Between recent NVIDIA cards, Triton differs in how it compiles products, and the widest tiles have all of those.
LIKE_THE_FIRST = ("sm_80", "sm_86", "sm_90", "sm_100", "sm_120")


class Length(IntEnum):
    """Jobs start in this order, so that no core is left with a long one at the end."""

    LONG = 0
    MIDDLING = 1
    SHORT = 2


class Job(NamedTuple):
    """A run of pytest."""

    version: str
    name: str
    length: Length
    arguments: list[str]
    card: str | None = None
    every_branch: bool = False


def folder_of(version: str) -> Path:
    return Path(sys.prefix) / "tritons" / version


def install(version: str) -> None:
    folder = folder_of(version)
    if not (folder / "installed").exists():
        packages = [f"triton=={version}"]
        if tuple(map(int, version.split(".")[:2])) < (3, 8):  # its interpreter needs a conversion that NumPy dropped
            packages.append("numpy<2.4")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
        subprocess.run([*pip, "--target", str(folder), *packages], check=True)
        (folder / "installed").touch()


def passes(job: Job) -> bool:
    """Run a job on one core, and print its verdict."""
    path = os.pathsep.join([str(folder_of(job.version)), str(ROOT / "src")])
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    if job.card:
        environment["ODDCONV_TEST_CARD"] = job.card
    if job.every_branch:
        environment["ODDCONV_TEST_EVERY_BRANCH"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", *job.arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    verdict = "FAILED" if done.returncode else done.stdout.splitlines()[-1]
    print(f"Triton {job.version}, {job.name}: {verdict}", flush=True)
    return done.returncode == 0


def jobs_of(version: str, cards: list[str]) -> list[Job]:
    first, *others = cards
    if version == USUAL:
        slow = ["-m", "triton_check"]
        apart = ["tests/gpu/test_against_reference.py", "tests/gpu/test_checking.py", "tests/gpu/test_coverage.py"]
        jobs = [Job(version, first, Length.LONG, ["tests/stub"], first)]
        jobs += [Job(version, Path(file).stem, Length.MIDDLING, [file, *slow]) for file in apart]
        jobs += [Job(version, "networks", Length.MIDDLING, ["tests/gpu", *slow, *(f"--ignore={f}" for f in apart)])]
    else:
        stub = ["tests/stub", "--ignore=tests/stub/test_main_job.py"]
        interpreted = ["tests/gpu/test_against_reference.py", "-k", "test_float32 and triton"]
        jobs = [
            Job(version, first, Length.LONG, stub, first, every_branch=True),
            Job(version, "interpreter", Length.MIDDLING, interpreted),
        ]
    for card in others:
        alike = first in LIKE_THE_FIRST and card in LIKE_THE_FIRST
        arguments = ["tests/stub/test_compiled_code.py", *(["-k", "widest"] if alike else [])]
        jobs.append(Job(version, card, Length.SHORT, arguments, card))
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", metavar="VERSION:CARD", help="instead of the usual ones, as in 3.7.0:sm_86")
    chosen: dict[str, list[str]] = {}
    for version, _, card in (pair.partition(":") for pair in parser.parse_args().pairs):
        chosen.setdefault(version, []).append(card)
    chosen = chosen or CARDS
    jobs = [job for version, cards in chosen.items() for job in jobs_of(version, cards)]
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        list(workers.map(install, chosen))
        results = list(workers.map(passes, sorted(jobs, key=lambda job: job.length)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
