"""The Python for 64-bit Arm that `make test-arm` makes, as a fixture that calls the functions of `inside` there."""

import os
import pickle
import platform
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from oddconv.kernels.cpu.compiler import tasks
from oddconv.native.objects import compile_for
from oddconv.native.targets import TARGETS
from tests.arm import inside

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-arm" / "python"
EMULATED = platform.machine() != "aarch64"


@contextmanager
def arm_python(**environment):
    """Gives `call(function, *arguments)`."""
    if not PYTHON.exists():
        pytest.fail(f"there is no {PYTHON}; run make test-arm")
    command = [PYTHON, "-X", "faulthandler", "-c", "from tests.arm.inside import serve; serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes) as process:

        def exchange(message):
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            if not process.stdout.peek(1):
                pytest.fail(f"the Arm Python ended with status {process.wait()}")
            return pickle.load(process.stdout)

        def call(function, *arguments):
            kind, value = exchange((function, arguments))
            while kind == "compile":
                kind, value = exchange(compile_for(tasks.source(value), TARGETS["aarch64"]).symbol)
            if kind == "error":
                pytest.fail(f"in the Arm Python:\n{value}", pytrace=False)
            return value

        yield call


@pytest.fixture(scope="session")
def arm():
    with arm_python() as call:
        if EMULATED:
            call(inside.borrow_compiler)
        yield call
