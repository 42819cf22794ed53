"""Writing a run into docs/performance.md, with its chart."""

from pathlib import Path

from benchmarks.tables import Facts, Table

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_START, _END = "<!-- make bench writes from here -->", "<!-- to here -->"


def write(setting: str, results: list[Table | Facts], tables: list[Table]) -> None:
    before, rest = _PAGE.read_text().split(_START)
    picture = "![Speed-up over the best peer, by workload](performance.png)"
    _PAGE.write_text("\n\n".join([before + _START, setting, picture, *map(str, results), _END + rest.split(_END)[1]]))
    _chart([table for table in tables if table.target and table.mean and not table.ceiling])


def _chart(tables: list[Table]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 4.2), layout="constrained")
    axes, titles = figure.subplots(), [table.title for table in tables]
    axes.barh(titles, [(table.mean or 1) - 1 for table in tables], left=1, color="#42a0f5", label="measured")
    for place, table in enumerate(tables):
        axes.text(1.06 * max(table.mean or 1, table.target or 1), place, f"{table.mean:.2f}x", va="center")
    axes.scatter([table.target or 1 for table in tables], titles, marker="|", s=300, color="black", label="target")
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set_xlabel("speed-up over the best peer (geometric mean over shapes)")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(_PAGE.with_suffix(".png"), dpi=100, metadata={"Software": None})
