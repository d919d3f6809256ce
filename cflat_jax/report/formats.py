"""Writes a table for the terminal, or as Markdown, CSV or HTML. Users' text stays text."""

import csv
import html
import io
import re

import rich.box
import rich.console
import rich.table
from rich.text import Text

from cflat_jax.report.cells import Number, Table, is_best, printed


def terminal(table: Table) -> rich.console.Group:
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for position, header in enumerate(table.head):
        grid.add_column(header, justify="right" if position else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    below = map(Text, [*table.notes, *table.remarks])
    return rich.console.Group("", Text(table.title, style="bold"), grid, *below)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    def cell(text: str) -> str:
        return f"**{markdown_text(text)}**" if is_best(text) else markdown_text(text)

    head, *rows = (f"| {' | '.join(map(cell, row))} |" for row in [table.head, *table.rows])
    grid = "\n".join([head, "|---" + "|--:" * (len(table.head) - 1) + "|", *rows])
    below = map(markdown_text, [*table.caption, *table.remarks])
    return "\n\n".join([f"### {markdown_text(table.title)}", grid, *below]) + "\n"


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


def hypertext(table: Table) -> str:
    def cell(text: str, tag: str) -> str:
        shown = html.escape(printed(text))
        shown = f"<strong>{shown}</strong>" if is_best(text) else shown
        kind = ' class="number"' if isinstance(text, Number) else ""
        return f"<{tag}{kind}>{shown}</{tag}>"

    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(cell(text, tag) for text in cells) + "</tr>"

    title = html.escape(printed(table.title))
    rows = "\n".join([row(table.head, "th"), *(row(cells, "td") for cells in table.rows)])
    below = "".join(f"<p>{html.escape(note)}</p>" for note in [*table.caption, *table.remarks])
    return f"<h2>{title}</h2>\n<div><table>\n{rows}\n</table></div>\n{below}"
