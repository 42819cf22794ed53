"""The published speed-ups follow from the published times, and a benchmark run is written to both pages."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import avx2, report
from benchmarks.tables import OURS, Table, summary
from oddconv.kernels.cpu.runtime import machine

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {name: DOCS / f"benchmarks-{name.lower()}.md" for name in ("AVX2", "AVX-512")}


def cells(text):
    """The rows of the Markdown table in a text, headers included."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|(?! ---).*", text, re.M)]


def headlines(folder):
    return cells((folder / "performance.md").read_text().partition("<!-- to here -->")[0])


def published(page):
    sections = re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", page.read_text(), re.M)
    return {title: cells(table) for title, table in sections}


@pytest.mark.parametrize("name", PAGES)
def test_every_speed_up_is_over_the_best_peer(name):
    races = {title: rows for title, (header, *rows) in published(PAGES[name]).items() if header[-1] == "speed-up"}
    assert races
    for title, rows in races.items():
        for label, *times, speed_up in (row for row in rows if row[-1]):
            ours, *peers = (float(time.replace(",", "")) for time in times if time != "cannot run")
            # Times have three digits, and a speed-up two decimals.
            assert float(speed_up) == pytest.approx(min(peers) / ours, rel=0.02), (title, label)


@pytest.mark.parametrize("name", PAGES)
def test_headlines_are_the_summarys(name):
    means = {title: mean for title, mean, *_ in published(PAGES[name])["Summary"] if mean != "no peer"}
    header, *rows = headlines(DOCS)
    assert rows
    assert [row[header.index(name)] for row in rows] == [means.get(row[0], "not measured") for row in rows]


def test_a_run_replaces_only_its_own_column(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    for page in (DOCS / "performance.md", *PAGES.values()):
        shutil.copy(page, tmp_path)
    monkeypatch.setattr(report, "_DOCS", tmp_path)
    table = Table("Detector as ONNX", 1.4).add("a model", {OURS: 2.0, "slow": 4.0, "quick": 1.0})

    report.write("AVX2", "Measured here.", [summary([table]), table], [table])

    rows = headlines(tmp_path)
    assert {row[0]: row[2] for row in rows[1:] if row[2] != "not measured"} == {"Detector as ONNX": "0.50x"}
    assert [row[3] for row in rows] == [row[3] for row in headlines(DOCS)]
    assert "## Method" in (tmp_path / "performance.md").read_text()
    assert cells((tmp_path / "benchmarks-avx2.md").read_text())[-1] == ["a model", "2,000", "4,000", "1,000", "0.50"]
    assert (tmp_path / "benchmarks-avx2.png").exists()


def test_the_settings_for_avx2_hold_us_and_pytorch():
    if machine.instruction_set() not in ("AVX2", "AVX-512"):
        pytest.skip("needs AVX2")
    code = "from benchmarks import avx2; assert avx2.is_held(); avx2.hold()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | avx2.SETTINGS, cwd=DOCS.parent, check=True)
