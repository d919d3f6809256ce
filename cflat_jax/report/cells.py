"""A table, whatever it is written in."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self


class Number(str):
    """A cell as it is shown, which keeps its bare digits for a spreadsheet.

    ± always stands for a standard deviation, and brackets for an interval.
    """

    digits: str
    companions: dict[str, str]
    """The digits of its deviation or interval, by what their columns are called."""
    is_best = False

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


def mark_best(cells: Iterable[str], best: Callable[[Iterable[float]], float] = max) -> None:
    """Marks the best of several numbers, and any that tie with it as they are shown."""
    numbers = [cell for cell in cells if isinstance(cell, Number) and cell.digits]
    if len(numbers) > 1:
        winning = best(float(number.digits) for number in numbers)
        for number in numbers:
            number.is_best = float(number.digits) == winning


def is_best(cell: str) -> bool:
    return isinstance(cell, Number) and cell.is_best


class Name(str):
    """A name as it is typed, such as icarl, which keeps the way that a paper prints it."""

    in_print: str

    def __new__(cls, typed: str, in_print: str) -> Self:
        name = super().__new__(cls, typed)
        name.in_print = in_print
        return name

    @classmethod
    def joined(cls, *parts: str) -> Self:
        return cls("".join(parts), "".join(map(printed, parts)))


def printed(text: str) -> str:
    return text.in_print if isinstance(text, Name) else text


class Table(NamedTuple):
    name: str
    subject: str
    head: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    """What a reader needs to understand it. In a paper they go into the caption."""
    by: str | None = None
    """What made the predictions, if it has accuracies and its columns do not say."""
    remarks: Sequence[str] = ()
    """Warnings and advice for whoever ran it, which are no part of a caption."""
    bold_means: str = "The best in each column is in bold."

    @property
    def title(self) -> str:
        if not self.by:
            return self.subject
        return Name.joined(self.subject, f", by the {self.by.replace('-', ' ')}")

    @property
    def caption(self) -> list[str]:
        """Its notes, and what bold means, for the formats that have bold."""
        has_best = any(is_best(cell) for row in self.rows for cell in row)
        return [*self.notes, self.bold_means] if has_best else [*self.notes]

    def without_empty_columns(self) -> Self:
        if not self.rows:
            return self
        kept = [at for at in range(len(self.head)) if any(row[at] for row in self.rows)]
        head, *rows = ([row[at] for at in kept] for row in [self.head, *self.rows])
        return self._replace(head=head, rows=rows)
