"""The published speed-ups follow from the published times, and a benchmark run is written to both pages."""

import re
import shutil
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.tables import OURS, Table, summary

DOCS = Path(__file__).parents[2] / "docs"


def cells(text):
    """The rows of the Markdown table in a text, headers included."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|(?! ---).*", text, re.M)]


def published():
    sections = re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", (DOCS / "benchmarks.md").read_text(), re.M)
    return {title: cells(table) for title, table in sections}


def test_every_speed_up_is_over_the_best_peer():
    races = {title: rows for title, (header, *rows) in published().items() if header[-1] == "speed-up"}
    assert races
    for title, rows in races.items():
        for label, *times, speed_up in (row for row in rows if row[-1]):
            ours, *peers = (float(time.replace(",", "")) for time in times if time != "cannot run")
            # Times have three digits, and a speed-up two decimals.
            assert float(speed_up) == pytest.approx(min(peers) / ours, rel=0.02), (title, label)


def test_headlines_are_the_summarys():
    means = {title: mean for title, mean, *_ in published()["Summary"]}
    _, *headlines = cells((DOCS / "performance.md").read_text())
    assert headlines
    assert [(title, mean) for title, _, mean in headlines] == [(title, means[title]) for title, *_ in headlines]


def test_a_run_replaces_only_the_figures(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    for name in ("performance.md", "benchmarks.md"):
        shutil.copy(DOCS / name, tmp_path)
    monkeypatch.setattr(report, "_DOCS", tmp_path)
    table = Table("Detector as ONNX", 1.4).add("a model", {OURS: 2.0, "slow": 4.0, "quick": 1.0})

    report.write("Measured here.", [summary([table]), table], [table])

    headlines = (tmp_path / "performance.md").read_text()
    assert cells(headlines)[1:] == [["Detector as ONNX", "slow, quick", "0.50x"]]
    assert "## Method" in headlines
    tables = (tmp_path / "benchmarks.md").read_text()
    assert cells(tables)[-1] == ["a model", "2,000", "4,000", "1,000", "0.50"]
    assert "## Workloads" in tables
    assert (tmp_path / "performance.png").exists()
