"""One HTML page that needs no other file, and the same tables for papers and spreadsheets."""

import base64
import html
import os
from pathlib import Path
from typing import Any

from cflat_jax.errors import ExperimentError, trusting
from cflat_jax.paths import user_path
from cflat_jax.report import formats, plots
from cflat_jax.report.tables import Table, comparison_tables, run_tables
from cflat_jax.report.training_plots import training_figures
from cflat_jax.results import Comparison, Results
from cflat_jax.storage import curves, folder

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


def report(run: str | os.PathLike[str]) -> Path:
    """Writes `report/` into the folder of a finished run or comparison; returns the page's path."""
    root = user_path(run)
    with trusting(f"the results and curves in {root}"):
        files = _files(root)
    (target := root / "report").mkdir(exist_ok=True)
    for name, text in files.items():
        folder.write(target / name, text.encode())
    return target / "index.html"


def _files(root: Path) -> dict[str, str]:
    if (root / Comparison.file_name).exists():
        comparison = Comparison.load(root)
        tables = comparison_tables(comparison)
        arms = comparison.runs.items()
        folders = {name: root / name / f"seed-{runs[0].config['seed']}" for name, runs in arms}
    elif (root / Results.file_name).exists():
        results = Results.load(root)
        name, tables = results.config["optimizer"], run_tables(results)
        comparison, folders = Comparison(runs={name: [results]}), {name: root}
    else:
        raise ExperimentError(f"{root} holds no results. Give the --out folder of a finished run.")

    figures = [plots.comparison_figure(comparison), plots.matrix_figure(comparison)]
    figures += [plots.sweep_figure(comparison)] if comparison.trials else []
    figures += training_figures({name: curves.read(path) for name, path in folders.items()})
    return {
        "index.html": _page([*tables, *figures, _settings(comparison)], len(folders) > 1),
        "tables.md": "\n".join(map(formats.markdown, tables)),
        "tables.tex": "\n".join(map(formats.latex, tables)),
    } | {f"{table.name}.csv": formats.comma_separated(table) for table in tables}


def _settings(comparison: Comparison) -> Table:
    firsts = [runs[0] for runs in comparison.runs.values()]
    facts = [run.config | run.versions | {"device": run.device} for run in firsts]
    names = dict.fromkeys(name for own in facts for name in own)
    rows = [[name, *(str(own.get(name, "")) for own in facts)] for name in names]
    return Table("settings", "Settings", ["", *comparison.runs], rows)


def _image(figure: Any) -> str:
    data, title = base64.b64encode(plots.png(figure)).decode(), html.escape(figure.get_suptitle())
    width = round(90 * figure.get_figwidth())
    return f'<img alt="{title}" width="{width}" src="data:image/png;base64,{data}">'


def _page(parts: list[Any], is_comparison: bool) -> str:
    body = (formats.hypertext(part) if isinstance(part, Table) else _image(part) for part in parts)
    scope = "<p>Diagnostics and training curves are those of the first seed.</p>" * is_comparison
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(parts[0].title)}</title>\n<style>{_STYLE}</style>\n"
        f"<h1>cflat report</h1>\n{scope}\n" + "\n".join(body) + "\n</html>\n"
    )
