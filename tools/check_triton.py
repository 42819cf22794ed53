"""For several versions of Triton, compile the kernels for some cards and run them in the interpreter.

Each version is installed once, into a folder of its own inside the environment that runs this.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The first card of each version also gets every branch of every kernel. The last version is the newest.
CARDS = {"3.4.0": ["sm_80", "sm_75"], "3.6.0": ["sm_90", "gfx90a"], "3.9.0": ["sm_120", "sm_86", "gfx942"]}
QUICK_TESTS = ["pytest", "-q", "tests/gpu/test_against_reference.py", "-k", "test_float32 and triton"]
SLOW_TESTS = ["pytest", "-q", "tests/gpu", "-m", "triton_check"]
USUAL = "3.6.0"  # the one version that runs those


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


def run(folder: Path, command: list[str]) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "src")])}
    return subprocess.run([sys.executable, "-m", *command], cwd=ROOT, env=environment, capture_output=True, text=True)


def commands(version: str, cards: list[str]) -> dict[str, list[str]]:
    compiling = {card: ["tests.gpu.ahead_of_time", card] for card in cards}
    compiling[cards[0]].append("--every-branch")
    return {**compiling, "interpreter": QUICK_TESTS} | ({"network": SLOW_TESTS} if version == USUAL else {})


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
            folder, wanted = install(version), commands(version, cards)
            jobs[version] = {name: workers.submit(run, folder, command) for name, command in wanted.items()}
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
