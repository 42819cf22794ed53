"""Writing a run into the manual: its headline figures, all its tables, and a chart."""

from pathlib import Path

from benchmarks.tables import Facts, Table, markdown

_DOCS = Path(__file__).parents[1] / "docs"
_START = "<!-- make bench writes from here -->"
_END = "<!-- to here -->"
_HEADLINES = (  # the titles of the tables that docs/performance.md sums up
    "Deformable forward and backward",
    "Deformable forward, NCHW function call",
    "Deformable forward, one-node model",
    "Attention, encoder, forward",
    "Sparse network, inference",
    "MinkUNet-34, against MinkowskiEngine",
    "Transposed forward and backward",
    "Transposed forward",
    "Detector in PyTorch, after install()",
    "Detector as ONNX",
)


def write(setting: str, results: list[Table | Facts], tables: list[Table]) -> None:
    """Put a whole run into docs/. `setting` names the machine, and `tables` are the races among `results`."""
    picture = "![Speed-up over the best peer, by workload](performance.png)"
    _replace_figures("benchmarks.md", [setting, picture, *map(str, results)])
    _replace_figures("performance.md", [_headlines(tables), setting])
    _chart([table for table in tables if table.target and table.mean and not table.ceiling])


def _replace_figures(name: str, paragraphs: list[str]) -> None:
    page = _DOCS / name
    before, rest = page.read_text().split(_START)
    page.write_text("\n\n".join([before + _START, *paragraphs, _END + rest.split(_END)[1]]))


def _headlines(tables: list[Table]) -> str:
    """A row for each headline workload on which some peer ran."""
    raced = {table.title: table for table in tables if table.mean}
    chosen = [raced[title] for title in _HEADLINES if title in raced]
    rows = [[table.title, ", ".join(table.peers), f"{table.mean:.2f}x"] for table in chosen]
    return markdown(["Workload", "Peers", "Speed-up"], rows)


def _chart(tables: list[Table]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 4.2), layout="constrained")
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
    figure.savefig(_DOCS / "performance.png", dpi=100, metadata={"Software": None})
