"""The tables that benchmarks print."""

from collections.abc import Iterable
from typing import Any


def row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(rows: Iterable[Iterable[Any]]) -> str:
    head, *body = map(row, rows)
    return "\n".join([head, "|---" * (head.count("|") - 1) + "|", *body])
