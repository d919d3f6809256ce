"""One HTML page that needs no other file, and the same tables for papers and spreadsheets."""

import base64
import html
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from cflat_jax.errors import ExperimentError, some_of, trusting
from cflat_jax.paths import user_path
from cflat_jax.report import formats, plots
from cflat_jax.report.cells import Table
from cflat_jax.report.comparisons import comparison_tables, title_of
from cflat_jax.report.merging import Merged, merge
from cflat_jax.report.tables import run_tables
from cflat_jax.report.training_plots import training_figures
from cflat_jax.storage import curves, products
from cflat_jax.storage.results import Comparison, Results, checked_by

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Part: TypeAlias = "Table | Figure"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c1c1c; background: #fff }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .75rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
img { display: block; max-width: 100%; margin: 2rem auto }
"""


def report(
    run: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    by: str = "classifier",
) -> Path:
    """Writes an HTML page, and its tables as Markdown, LaTeX and CSV. Returns the page's path.

    Args:
        run: The folder of a run or a comparison, or one that has such folders below it.
        *more: Further ones to merge with it. Runs are averaged only if they differ in nothing but
            class order and seed, and each protocol gets tables of its own.
        out: Where to write. By default `report` within `run`; or, with `more`, in this directory.
        by: Whose accuracies a comparison shows: "classifier" or "nearest-mean".
    """
    roots = [user_path(place) for place in (run, *more)]
    with trusting(f"the results and curves in {some_of([*map(str, roots)])}"):
        parts = _parts(roots, checked_by(by))
        tables = [part for part in parts if isinstance(part, Table) and part.name]
        files = {
            "index.html": _page(tables[0].title, parts),
            "tables.md": "\n".join(map(formats.markdown, tables)),
            "tables.tex": "\n".join(map(formats.latex, tables)),
        } | {f"{table.name}.csv": formats.comma_separated(table) for table in tables}
    default = Path("report") if more else roots[0] / "report"
    target = user_path(out) if out else default
    products.write(target, "report", {name: text.encode() for name, text in files.items()})
    return target / "index.html"


def _parts(roots: list[Path], by: str) -> list[Part]:
    """Returns the report's tables and figures. A table without a name is only for the page."""
    root = roots[0] if len(roots) == 1 else None
    if root and (root / Results.file_name).exists():
        (comparison,) = merge(roots).comparisons
        tables = run_tables(Results.load(root), in_full=True)
        return [*tables, *_illustrations(_scored(comparison, by), Path(), by)]
    if root and (root / Comparison.file_name).exists():
        comparisons, notes = Merged([Comparison.load(root)], notes=[])
    else:
        comparisons, notes = merge(roots)
        root = Path()
    parts: list[Part] = []
    for number, comparison in enumerate((_scored(each, by) for each in comparisons), 1):
        tables = comparison_tables(comparison, by, in_full=True)
        tables[0] = tables[0]._replace(notes=[*notes, *tables[0].notes])
        if len(comparisons) > 1:
            tables = [
                t._replace(name=f"{t.name}-{number}", subject=f"Protocol {number}: {t.subject}")
                for t in tables
            ]
        parts += tables + ([] if comparison.reproduces else _illustrations(comparison, root, by))
    return parts


def _scored(comparison: Comparison, by: str) -> Comparison:
    """By the nearest mean, it has only the arms that keep exemplars."""
    if by == "classifier":
        return comparison

    def swapped(arms: dict[str, list[Results]]) -> dict[str, list[Results]]:
        others = {"paper": None, "class_means_last": None}  # These go with the classifier.
        found = {
            name: [
                r.model_copy(update=dict(r.nearest_mean) | others) for r in runs if r.nearest_mean
            ]
            for name, runs in arms.items()
        }
        return {name: runs for name, runs in found.items() if runs}

    runs = swapped(comparison.runs)
    if not runs:
        raise ExperimentError(f"{title_of(comparison)}: no method here has a nearest mean.")
    controls = swapped(comparison.controls)
    return comparison.model_copy(update={"runs": runs, "controls": controls, "trials": []})


def _illustrations(comparison: Comparison, root: Path, by: str) -> list[Part]:
    figures = [plots.comparison_figure(comparison, by), plots.matrix_figure(comparison, by)]
    figures += [plots.sweep_figure(comparison)] if comparison.trials else []
    firsts = {n: comparison.arms[n].folders[0] for n, runs in comparison.runs.items() if runs}
    figures += training_figures({name: curves.read(root / run) for name, run in firsts.items()})
    return [*figures, _settings(comparison)]


def _settings(comparison: Comparison) -> Table:
    firsts = {name: runs[0] for name, runs in comparison.runs.items() if runs}
    facts = [run.config | run.versions | {"device": run.device} for run in firsts.values()]
    names = dict.fromkeys(name for of_arm in facts for name in of_arm)
    rows = [[name, *(str(of_arm.get(name, "")) for of_arm in facts)] for name in names]
    return Table(
        "",
        "Settings",
        ["", *firsts],
        rows,
        ["These and the training curves are of each arm's first run."],
    )


def _image(figure: "Figure") -> str:
    data = base64.b64encode(plots.png(figure)).decode()
    title = html.escape(figure.get_suptitle())
    width = round(90 * figure.get_figwidth())
    return f'<img alt="{title}" width="{width}" src="data:image/png;base64,{data}">'


def _page(title: str, parts: list[Part]) -> str:
    body = (formats.hypertext(part) if isinstance(part, Table) else _image(part) for part in parts)
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>\n"
        "<h1>cflat report</h1>\n" + "\n".join(body) + "\n</html>\n"
    )
