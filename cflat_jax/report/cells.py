"""A table, whatever it is written in."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self


class Number(str):
    """A cell as it is shown, which keeps its bare digits for a spreadsheet.

    ± always stands for a standard deviation, and brackets for an interval.
    """

    digits: str
    companions: dict[str, str]
    """The digits of its deviation or interval, by what their columns are called."""

    def __new__(
        cls,
        value: float | None,
        style: str = ".2f",
        deviation: float | None = None,
        absent: str = "not measured",
        suffix: str = "",
        interval: tuple[float, float] | None = None,
    ) -> Self:
        text = figure = _formatted(value, style)
        companions = {}
        if spread := _formatted(deviation, style.lstrip("+")):
            text += f" ± {spread}"
            companions["±"] = spread
        if interval:
            low, high = (_formatted(end, style) for end in interval)
            text += f" [{low}, {high}]"
            companions |= {"low": low, "high": high}
        cell = super().__new__(cls, text + suffix if figure else absent)
        cell.digits = _bare(figure)
        cell.companions = {name: _bare(shown) for name, shown in companions.items()}
        return cell


def _formatted(value: float | None, style: str) -> str:
    return "" if value is None or math.isnan(value) else f"{value:{style}}"


def _bare(figure: str) -> str:
    return figure.replace(",", "").lstrip("+")


class Table(NamedTuple):
    name: str
    subject: str
    head: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    by: str | None = None
    """What made the predictions, if it has accuracies and its columns do not say."""

    @property
    def title(self) -> str:
        return f"{self.subject}, by the {self.by.replace('-', ' ')}" if self.by else self.subject

    def without_empty_columns(self) -> Self:
        if not self.rows:
            return self
        kept = [at for at in range(len(self.head)) if any(row[at] for row in self.rows)]
        head, *rows = ([row[at] for at in kept] for row in [self.head, *self.rows])
        return self._replace(head=head, rows=rows)
