"""For several versions of Triton, launch the kernels on stubs of some cards and run them in the interpreter.

Each version is installed once, into a folder of its own inside the environment that runs this.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
# The first card of each version also gets every branch of every kernel. The last version is the newest.
CARDS = {
    "3.4.0": ["sm_80", "sm_75", "sm_90"],
    "3.6.0": ["sm_90", "gfx90a"],
    "3.9.0": ["sm_120", "sm_86", "sm_100", "gfx942"],
}
USUAL = "3.6.0"  # the one version that runs the slow tests


class Job(NamedTuple):
    """A run of pytest."""

    arguments: list[str]
    environment: dict[str, str]


def install(version: str) -> Path:
    folder = Path(sys.prefix) / "tritons" / version
    if not (folder / "installed").exists():
        packages = [f"triton=={version}"]
        if tuple(map(int, version.split(".")[:2])) < (3, 8):  # its interpreter needs a conversion that NumPy dropped
            packages.append("numpy<2.4")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", str(folder)]
        subprocess.run(pip + packages, check=True)
        (folder / "installed").touch()
    return folder


def run(folder: Path, job: Job) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, **job.environment, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "src")])}
    command = [sys.executable, "-m", "pytest", "-q", *job.arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def jobs_of(version: str, cards: list[str]) -> dict[str, Job]:
    first, *others = cards
    main_job = [] if version == USUAL else ["--ignore", "tests/stub/test_main_job.py"]
    jobs = {first: Job(["tests/stub", *main_job], {"ODDCONV_TEST_CARD": first, "ODDCONV_TEST_EVERY_BRANCH": "1"})}
    for card in others:
        jobs[card] = Job(["tests/stub/test_compiled_code.py"], {"ODDCONV_TEST_CARD": card})
    jobs["interpreter"] = Job(["tests/gpu/test_against_reference.py", "-k", "test_float32 and triton"], {})
    if version == USUAL:
        jobs["slow tests"] = Job(["tests/gpu", "-m", "triton_check"], {})
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", metavar="VERSION:CARD", help="instead of the usual ones, as in 3.7.0:sm_86")
    chosen: dict[str, list[str]] = {}
    for version, _, card in (pair.partition(":") for pair in parser.parse_args().pairs):
        chosen.setdefault(version, []).append(card)
    failed = False
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        jobs = {}
        for version, cards in (chosen or CARDS).items():
            folder, wanted = install(version), jobs_of(version, cards)
            jobs[version] = {name: workers.submit(run, folder, job) for name, job in wanted.items()}
        for version, checks in jobs.items():
            verdicts = []
            for name, job in checks.items():
                done = job.result()
                if done.returncode:
                    failed = True
                    print(done.stdout, done.stderr, file=sys.stderr)
                verdicts.append(f"{name}: {'FAILED' if done.returncode else done.stdout.splitlines()[-1]}")
            print(f"Triton {version} | {' | '.join(verdicts)}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
