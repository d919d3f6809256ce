"""A table, whatever it is written in."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self


class Number(str):
    """A cell as it is shown, which keeps its bare digits for a spreadsheet."""

    digits: str
    margin: str

    def __new__(
        cls,
        value: float | None,
        style: str = ".2f",
        margin: float | None = None,
        absent: str = "not measured",
        suffix: str = "",
    ) -> Self:
        digits, spread = (
            "" if v is None or math.isnan(v) else f"{v:{s}}"
            for v, s in ((value, style), (margin, style.lstrip("+")))
        )
        figure = f"{digits} ± {spread}" if spread else digits
        text = figure + suffix if digits else absent
        cell = super().__new__(cls, text)
        cell.digits = digits.replace(",", "").lstrip("+")
        cell.margin = spread
        return cell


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
