"""The manual's `python` and `sh` blocks run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oddconv.cli import main
from oddconv.cli.demo.ground import MODEL
from oddconv.io import simulate_scan
from tests.models.graphs import floats, save

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name)


@pytest.fixture
def a_readers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """(float[1, 3, H, W] image) => (float[1, 4, H, W] y) {
        offset = Conv(image, predict)
        y = mmcv.MMCVDeformConv2d<padding = [1, 1]>(image, offset, w) }"""
    save(tmp_path, text, 13, floats(predict=(18, 3, 1, 1), w=(4, 3, 3, 3)))
    np.savez("inputs.npz", **floats(image=(1, 3, 8, 8)))
    Image.new("RGB", (20, 10), "teal").save("photo.png")
    shutil.copy(MODEL, "ground.onnx")
    Path("scans").mkdir()
    for path in ("scan.bin", "scans/0.bin"):
        simulate_scan(beams=16).points.tofile(path)
    with zipfile.ZipFile(ROOT / "tests/paddle/fixtures/text_pir.zip") as archive:
        archive.extractall("paddle_model")


@pages_with("python")
def test_python(page, a_readers_files):
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pages_with("sh")
def test_commands(page, a_readers_files):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        assert (program, main(words)) == ("oddconv", 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
