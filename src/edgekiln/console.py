"""Messages go to standard error, and results to standard output."""

import math
import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise

GAP = "  "


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Plain aligned columns that are never cut short, so that a name can be copied whole."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = _widths(cells)
    for row in cells:
        print(indent + GAP.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_wide_table(rows: Sequence[Sequence[str]], keys: int = 1) -> None:
    """Columns that a terminal has no room for go into a further table, which repeats the first `keys` columns."""
    widths = [width + len(GAP) for width in _widths(rows)]
    room = (shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf) + len(GAP) - sum(widths[:keys])
    starts = [keys]
    for column in range(keys + 1, len(widths)):
        if sum(widths[starts[-1] : column + 1]) > room:
            starts.append(column)
    for start, end in pairwise([*starts, len(widths)]):
        if any(any(row[start:end]) for row in rows):
            print(end="\n" * (start > keys))
            print_table([*row[:keys], *row[start:end]] for row in rows)


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def human_size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 1000:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.1f} TB"
