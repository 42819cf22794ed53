"""What the Triton kernels compile to, for three generations of GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from oddconv.kernels import gpu

pytest.importorskip("triton")

# The most shared memory that one block may have, from the table of compute capabilities in NVIDIA's CUDA guide.
SHARED_KIB = {80: 163, 86: 99, 90: 227}


@pytest.fixture(scope="module", params=SHARED_KIB, ids="sm_{}".format)
def report(request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", str(request.param)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return [{**row, "limit": SHARED_KIB[request.param] << 10} for row in json.loads(done.stdout)]


def test_every_kernel_compiles(report):
    declared = {
        f"{path.stem}.{name}"
        for path in (Path(gpu.__file__).parent / "jit").glob("*.py")
        for name in re.findall(r"^@kernel\(.*\ndef (\w+)", path.read_text(), re.MULTILINE)
    }
    assert {row["kernel"] for row in report} == declared


def test_products_use_tensor_cores_unless_full_precision_is_asked_for(report):
    products = [row for row in report if row["product"]]
    assert {row["dtype"] for row in products} == {"float16", "bfloat16", "tf32", "float32"}
    assert [row for row in products if row["tensor_cores"] == (row["dtype"] == "float32")] == []


def test_shared_memory_fits(report):
    assert [row for row in report if row["shared"] > row["limit"]] == []


def test_a_new_size_compiles_nothing(report):
    assert [row for row in report if row["for_a_new_size"]] == []


def test_only_the_gradient_of_a_sampled_image_uses_atomics(report):
    assert {row["kernel"] for row in report if row["atomics"]} == {"sampling_grad._sample_grads"}
