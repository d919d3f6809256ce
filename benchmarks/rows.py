"""Results that are kept as CSV files, with a named tuple of numbers and text for each row."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

Row = TypeVar("Row", bound=tuple[Any, ...])


def read_rows(file: Path, kind: type[Row]) -> list[Row]:
    """A file that is not there yet has none."""
    lines = file.read_text("utf-8").splitlines() if file.exists() else []
    types = kind.__annotations__.values()
    return [
        kind(*(convert(cell) for convert, cell in zip(types, cells, strict=True)))
        for cells in csv.reader(lines[1:])
    ]


def write_rows(file: Path, kind: type[Row], rows: Iterable[Row]) -> None:
    with file.open("w", newline="", encoding="utf-8") as lines:
        csv.writer(lines, lineterminator="\n").writerows([list(kind.__annotations__), *rows])
