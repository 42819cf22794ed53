"""`install` and `python -m oddconv.compat`, each in a new process."""

import subprocess
import sys

import pytest

CLIENT = """
import multiprocessing, sys
import spconv.pytorch as spconv

def origin():
    return spconv.SubMConv3d.__module__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as child:
        print(sys.argv[1:], origin(), child.apply(origin))
    sys.exit(3)
"""


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize("target", [["client.py"], ["-m", "client"]])
def test_an_unchanged_script_and_its_spawned_workers(target, tmp_path):
    (tmp_path / "client.py").write_text(CLIENT)
    done = python("-m", "oddconv.compat", *target, "--cfg", "a b", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "['--cfg', 'a b']" + " oddconv.torch.sparse.conv" * 2 + "\n")


def test_a_missing_script():
    done = python("-m", "oddconv.compat", "absent.py")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "absent.py" in done.stderr


def test_install_imports_nothing_and_can_be_undone():
    done = python(
        "-c",
        "import sys, oddconv.compat as c; before = list(sys.meta_path); c.install(); c.install()\n"
        "print('torch' in sys.modules); c.uninstall(); print(sys.meta_path == before)",
    )
    assert (done.stdout, done.stderr) == ("False\nTrue\n", "")


def test_install_says_when_it_comes_too_late():
    done = python("-c", "from torchvision.ops import deform_conv2d; import oddconv.compat; oddconv.compat.install()")
    assert "too late" in done.stderr
    assert "__main__.deform_conv2d" in done.stderr
