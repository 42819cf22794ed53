"""The manual's `python` and `sh` blocks run, and its links lead to files and headings that exist."""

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
PAGES = [*(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^\s)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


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


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") or blocks(p, "sh")], ids=lambda p: p.name)
def test_examples(page, a_readers_files):
    """A page's Python is one program, and its commands may read the files that the program wrote."""
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        assert (program, main(words)) == ("oddconv", 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert list(broken_links(page)) == []


def test_links_to_a_missing_file_or_heading_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `x`, here\n```\n# code\n```\n[1](#the-x-here) [2](a.md#code) [3](#gone) [4](b.md) [5](a.md)")
    assert list(broken_links(page)) == ["a.md#code", "#gone", "b.md"]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
