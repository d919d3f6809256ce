"""Writes a table for the terminal, or as Markdown, CSV, LaTeX or HTML. Users' text stays text."""

import csv
import html
import io
import re

import rich.box
import rich.console
import rich.table
from rich.text import Text

from cflat_jax.report.cells import Number, Table

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "[": "{[}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "÷": r"$\div$",
    "−": "$-$",
    "|": r"\textbar{}",
    "*": "{*}",
    "\n": " ",
}


def terminal(table: Table) -> rich.console.Group:
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for position, header in enumerate(table.head):
        grid.add_column(header, justify="right" if position else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    return rich.console.Group("", Text(table.title, style="bold"), grid, *map(Text, table.notes))


def markdown(table: Table) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))

    head, *rows = (f"| {' | '.join(map(plain, row))} |" for row in [table.head, *table.rows])
    grid = "\n".join([head, "|---" + "|--:" * (len(table.head) - 1) + "|", *rows])
    return "\n\n".join([f"### {plain(table.title)}", grid, *map(plain, table.notes)]) + "\n"


def inert(text: str) -> str:
    """Escapes text, so that a spreadsheet does not run it as a formula."""
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@") else text


def comma_separated(table: Table) -> str:
    """A number is bare, or empty if there is none. Its deviation or interval has own columns."""
    columns = []
    for header, *cells in zip(table.head, *table.rows, strict=True):
        values = [cell.digits if isinstance(cell, Number) else inert(cell) for cell in cells]
        columns.append([inert(header), *values])
        companions = [cell.companions if isinstance(cell, Number) else {} for cell in cells]
        for name in dict.fromkeys(name for of_cell in companions for name in of_cell):
            digits = [of_cell.get(name, "") for of_cell in companions]
            columns.append([inert(f"{header} {name}"), *digits])
    columns += [["By", *[table.by] * len(table.rows)]] if table.by else []
    text = io.StringIO()
    csv.writer(text).writerows(zip(*columns, strict=True))
    return text.getvalue()


def latex(table: Table) -> str:
    """It needs the booktabs package."""

    def plain(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    head, *rows = (" & ".join(map(plain, row)) + r" \\" for row in [table.head, *table.rows])
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{plain(' '.join([f'{table.title}.', *table.notes]))}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(table.head) - 1)}}}",
        *(r"\toprule", head, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def hypertext(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "\n".join([row(table.head, "th"), *(row(cells, "td") for cells in table.rows)])
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in table.notes)
    return f"<h2>{html.escape(table.title)}</h2>\n<div><table>\n{rows}\n</table></div>\n{notes}"
