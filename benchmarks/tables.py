"""Results as Markdown tables, each judged against its target."""

import statistics
from dataclasses import dataclass, field

OURS = "oddconv"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "cannot run"
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


@dataclass
class Table:
    """Times of one workload. The ratio is the best peer's time over ours, or with `ceiling` ours over theirs."""

    title: str
    target: float | None = None
    ceiling: bool = False
    reported_only: tuple[str, ...] = ()  # columns that a `ceiling` leaves out; a speed-up counts every peer
    rows: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, label: str, times: dict[str, float]) -> "Table":
        self.rows[label] = times
        return self

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for times in self.rows.values() for name in times))

    @property
    def peers(self) -> list[str]:
        """The contenders that our time is compared with."""
        left_out = (OURS, *self.reported_only) if self.ceiling else (OURS,)
        return [name for name in self.contenders if name not in left_out]

    def ratio(self, label: str) -> float | None:
        times = self.rows[label]
        peers = [times[name] for name in self.peers if name in times]
        if not peers:
            return None
        return times[OURS] / min(peers) if self.ceiling else min(peers) / times[OURS]

    @property
    def ratios(self) -> list[float]:
        return [ratio for label in self.rows if (ratio := self.ratio(label)) is not None]

    @property
    def mean(self) -> float | None:
        return statistics.geometric_mean(self.ratios) if self.ratios else None

    def verdict(self) -> list[str]:
        """The measured ratio, the target, and whether it is met."""
        if self.mean is None:
            return ["no peer", "", ""]
        if self.ceiling:
            if self.target is None:
                return [f"{self.mean:.2f}x the time", "", ""]
            met = self.mean <= self.target
            return [f"{self.mean:.2f}x the time", f"at most {self.target:g}x", "met" if met else "missed"]
        met = self.mean >= (self.target or 1) and min(self.ratios) >= 1
        return [f"{self.mean:.2f}x", f"{self.target or 1:g}x", "met" if met else "missed"]

    def __str__(self) -> str:
        names = self.contenders
        rows = [
            [label, *(milliseconds(times.get(name)) for name in names), f"{r:.2f}" if (r := self.ratio(label)) else ""]
            for label, times in self.rows.items()
        ]
        header = ["ms", *names, "time ratio" if self.ceiling else "speed-up"]
        return f"### {self.title}\n\n{markdown(header, rows)}"


@dataclass
class Facts:
    """Figures that are no race."""

    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"### {self.title}\n\n{markdown(self.header, self.rows)}"


def summary(tables: list[Table]) -> Facts:
    header = ["Geometric mean over shapes", "measured", "target", ""]
    return Facts("Summary", header, [[table.title, *table.verdict()] for table in tables])
