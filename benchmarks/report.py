"""Writing a run into the manual: a page of tables and a chart for its instruction set, and its column of headlines."""

import re
from pathlib import Path

from benchmarks.tables import Facts, Table, markdown

_DOCS = Path(__file__).parents[1] / "docs"
_START = "<!-- make bench writes from here -->"
_END = "<!-- to here -->"
_HEADLINES = {  # the tables that docs/performance.md sums up, and their peers
    "Deformable forward and backward": "torchvision",
    "Deformable forward, NCHW function call": "torchvision",
    "Deformable forward, one-node model, trained activations": "onnxruntime, OpenVINO",
    "Deformable forward, one-node model, no zeros": "onnxruntime, OpenVINO",
    "Attention, encoder, forward": "grid_sample",
    "Sparse network, trained activations": "spconv",
    "Sparse network, random weights": "spconv",
    "Sparse network, no zeros": "spconv",
    "MinkUNet-34, against MinkowskiEngine": "MinkowskiEngine",
    "Points, on one thread": "fpsample, pykdtree, SciPy",
    "Transposed forward and backward": "PyTorch",
    "Transposed forward": "onnxruntime, OpenVINO, PyTorch",
    "Detector in PyTorch, after install()": "torchvision",
    "Detector as ONNX": "onnxruntime, OpenVINO",
    "Built library, against the converted graph": "onnxruntime",
}


def write(instructions: str, setting: str, results: list[Table | Facts], tables: list[Table]) -> None:
    """Put a whole run into docs/. `setting` names the machine, and `tables` are the races among `results`."""
    stem = f"benchmarks-{instructions.lower()}"
    paragraphs = [
        f"# Benchmark tables: {instructions}",
        setting,
        "`make bench` writes this page. See [the workloads](benchmarks.md) and [the method](performance.md#method).",
        f"![Speed-up over the best peer, by workload]({stem}.png)",
        *map(str, results),
    ]
    (_DOCS / f"{stem}.md").write_text("\n\n".join(paragraphs) + "\n")
    _chart([table for table in tables if table.target and table.mean and not table.ceiling], _DOCS / f"{stem}.png")
    write_headlines()


def write_headlines() -> None:
    """Fill docs/performance.md from the summary on each instruction set's page."""
    columns: dict[str, dict[str, str]] = {}
    settings = []
    for page in sorted(_DOCS.glob("benchmarks-*.md"), reverse=True):
        title, setting, text = page.read_text().split("\n\n", 2)
        name = title.rpartition(" ")[2]
        columns[name] = dict(re.findall(r"^\| ([^|]+) \| ([\d.]+x) \|", text, re.M))
        settings.append(f"- [{name}]({page.name}): {setting}")
    rows = [
        [title, peers, *(means.get(title, "not measured") for means in columns.values())]
        for title, peers in _HEADLINES.items()
    ]
    page = _DOCS / "performance.md"
    before, rest = page.read_text().split(_START)
    figures = markdown(["Workload", "Peers", *columns], rows), "\n".join(settings)
    page.write_text("\n\n".join([before + _START, *figures, _END + rest.split(_END)[1]]))


def _chart(tables: list[Table], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 1 + 0.28 * len(tables)), layout="constrained")
    axes = figure.subplots()
    titles = [table.title for table in tables]
    axes.barh(titles, [(table.mean or 1) - 1 for table in tables], left=1, color="#42a0f5", label="measured")
    for place, table in enumerate(tables):
        axes.text(1.06 * max(table.mean or 1, table.target or 1), place, f"{table.mean:.2f}x", va="center")
    axes.scatter([table.target or 1 for table in tables], titles, marker="|", s=300, color="black", label="target")
    axes.set_xscale("log")
    axes.margins(x=0.1)  # room for the longest bar's label
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set_xlabel("speed-up over the best peer (geometric mean over shapes)")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100, metadata={"Software": None})
