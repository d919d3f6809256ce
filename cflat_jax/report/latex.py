"""Writes tables and figures for a paper. Users' text stays text."""

from cflat_jax.report.cells import Number, Table, is_best, printed

PREVIEW = r"""% Shows this report's tables and figures. Compile it with pdflatex.
\documentclass{article}
\usepackage[margin=20mm]{geometry}
\usepackage{booktabs}
\usepackage{graphicx}
\begin{document}
\input{tables}
\twocolumn
\input{figures}
\end{document}
"""
_MOST_ROWS = 40
"""A floating table cannot be longer than a page."""
_FITTING_WIDTH = r"\ifdim\width>\linewidth\linewidth\else\width\fi"
_SYMBOLS = {"±": "pm", "×": "times", "÷": "div", "ρ": "rho", "λ": "lambda"}
_SYMBOLS |= {"α": "alpha", "β": "beta", "γ": "gamma"}
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"$\\{command}$" for character, command in _SYMBOLS.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": "$<$",
        ">": "$>$",
        "[": "{[}",
        "−": "$-$",
        "|": r"\textbar{}",
        "*": "{*}",
        "`": r"\textasciigrave{}",
    }
)


def _plain(text: str) -> str:
    one_line = " ".join(printed(text).split())
    return one_line.translate(_ESCAPES).replace("--", "-{}-")


def _cell(text: str) -> str:
    shown = _plain(text)
    if isinstance(text, Number):
        shown = shown.replace("-", "$-$")
    return rf"\textbf{{{shown}}}" if is_best(text) else shown


def _row(cells: list[str]) -> str:
    return " & ".join(map(_cell, cells)) + r" \\"


def comment(text: str) -> str:
    return "% " + " ".join(text.split())


def table(whole: Table) -> str:
    """It needs the booktabs package. With graphicx too, a wide table shrinks to fit."""
    remarks = [comment(remark) for remark in whole.remarks]
    floats = []
    for first in range(0, len(whole.rows), _MOST_ROWS):
        if first:
            heading = [rf"\caption{{{_plain(whole.title)}, continued.}}"]
        else:
            caption = " ".join([f"{printed(whole.title)}.", *whole.caption])
            heading = [rf"\caption{{{_plain(caption)}}}", rf"\label{{tab:{whole.name}}}"]
        floats += [
            r"\begin{table}[htbp]",
            r"\centering",
            *heading,
            r"\smallskip",
            r"\providecommand{\resizebox}[3]{#3}",
            rf"\resizebox{{{_FITTING_WIDTH}}}{{!}}{{%",
            rf"\begin{{tabular}}{{l{'r' * (len(whole.head) - 1)}}}",
            r"\toprule",
            _row(whole.head),
            r"\midrule",
            *map(_row, whole.rows[first : first + _MOST_ROWS]),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join([*remarks, *floats]) + "\n"


def figure(name: str, caption: str) -> str:
    """It needs the graphicx package, and the PDF file of that name."""
    lines = [
        r"\begin{figure}[htbp]",
        r"\centering",
        rf"\resizebox{{{_FITTING_WIDTH}}}{{!}}{{\includegraphics{{{name}.pdf}}}}",
        rf"\caption{{{_plain(caption)}}}",
        rf"\label{{fig:{name}}}",
        r"\end{figure}",
    ]
    return "\n".join(lines) + "\n"
