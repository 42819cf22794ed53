"""What the command prints: results on standard output, everything else on standard error."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence

USER_ERRORS = (ValueError, TypeError, OSError, ImportError, MemoryError)


def say(message: str) -> None:
    """Print a line to standard error."""
    print(message, file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    """An error as one line."""
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError):
        return f"out of memory{': ' * bool(text)}{text}; use a smaller input"
    return text if isinstance(error, USER_ERRORS) else f"{type(error).__name__}: {text}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> None:
    """Print aligned columns; those named in `right` are flush right. No cell is ever cut or wrapped."""
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(headings, line, widths, strict=True)
        print("  ".join(cell.rjust(n) if name in right else cell.ljust(n) for name, cell, n in cells).rstrip())


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextlib.contextmanager
def notices() -> Iterator[None]:
    """Show each compilation and each warning as one line."""
    logger = logging.getLogger("oddconv.compile")
    handler = _Say()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"warning: {' '.join(str(message).split())}")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
