"""One HTML page that needs no other file, and its tables and figures as files of their own."""

import base64
import html
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from cflat_jax.errors import ExperimentError, trusting
from cflat_jax.paths import user_path
from cflat_jax.report import formats, latex, plots, style
from cflat_jax.report.baselines import check_baseline, possible_baselines
from cflat_jax.report.cells import Name, Table, printed
from cflat_jax.report.comparisons import comparison_tables, title_of
from cflat_jax.report.conclusions import conclusions
from cflat_jax.report.merging import Merged, merge
from cflat_jax.report.names import named_runs
from cflat_jax.report.sweep_plot import sweep_figure
from cflat_jax.report.tables import run_tables
from cflat_jax.report.thumbnails import Gallery, galleries
from cflat_jax.report.training_plots import training_figures
from cflat_jax.storage import curves, products
from cflat_jax.storage.comparison_folder import saved_baseline
from cflat_jax.storage.results import Comparison, Results, checked_by
from cflat_jax.wording import some_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Element: TypeAlias = "Table | Figure | Gallery | str"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c1c1c; background: #fff }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .75rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; padding-left: 0; min-width: 8rem }
.number { white-space: nowrap }
p { margin: .5rem 0; color: #444; font-size: .9rem }
p.conclusion { margin-top: 2rem; color: inherit; font-size: 1rem; font-weight: 600 }
figure { margin: 2.5rem 0; text-align: center }
img { max-width: 100% }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(10rem, 1fr)); gap: 1rem }
.gallery figure { margin: 0; font-size: .75rem; overflow-wrap: anywhere }
.gallery img { width: 128px; height: 128px; object-fit: contain }
"""


def report(
    run: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    by: str = "classifier",
    baseline: str | None = None,
) -> Path:
    """Writes a report on finished work, and returns the path of its HTML page.

    Beside the page are its tables as LaTeX, Markdown and CSV, and its figures as PDF and SVG.

    Args:
        run: The folder of a run or a comparison, or one that has such folders below it.
        *more: Further ones to merge with it. Runs are averaged only if they differ in nothing but
            class order and seed, and each protocol gets tables of its own.
        out: Where to write. By default `report` within `run`; or, with `more`, in this directory.
        by: Whose accuracies a comparison shows: "classifier" or "nearest-mean".
        baseline: The optimizer or method that paired differences are taken against, as the tables
            name it. By default that which the comparison was given, or else vanilla.
    """
    roots = [user_path(place) for place in (run, *more)]
    with trusting(f"the results and curves in {some_of([*map(str, roots)])}"), style.in_print():
        files = _files(_parts(roots, checked_by(by), baseline))
    default = Path("report") if more else roots[0] / "report"
    target = user_path(out) if out else default
    products.write(target, "report", files)
    return target / "index.html"


class _Picture(NamedTuple):
    name: str
    caption: str
    pdf: bytes
    svg: bytes


def _picture(figure: "Figure", name: str) -> _Picture:
    """Takes the title out of the figure, since a paper has it as a caption."""
    caption = f"{figure.get_suptitle()}."
    figure.suptitle("").set_visible(False)
    pdf, svg = style.vector(figure, "pdf"), style.vector(figure, "svg")
    return _Picture(name, caption, pdf, svg)


def _files(parts: list[Element]) -> dict[str, bytes]:
    tables = []
    pictures = []
    body = []
    markdown = []
    typeset = []
    counts: Counter[str] = Counter()
    for part in parts:
        if isinstance(part, Table):
            body.append(formats.hypertext(part))
            if part.name:
                tables.append(part)
                markdown.append(formats.markdown(part))
                typeset.append(latex.table(part))
        elif isinstance(part, Gallery):
            body.append(part.hypertext())
            tables.append(part.table())
        elif isinstance(part, str):
            body.append(f'<p class="conclusion">{html.escape(part)}</p>')
            markdown.append(formats.markdown_text(part) + "\n")
            typeset.append(latex.comment(part) + "\n")
        else:
            name = str(part.get_label())
            counts[name] += 1
            pictures.append(_picture(part, name if counts[name] == 1 else f"{name}-{counts[name]}"))
            body.append(_image(pictures[-1]))
    texts = {
        "index.html": _page(printed(tables[0].title), body),
        "tables.md": "\n".join(markdown),
        "tables.tex": "\n".join(typeset),
        "figures.tex": "\n".join(latex.figure(p.name, p.caption) for p in pictures),
        "preview.tex": latex.PREVIEW,
    } | {f"{table.name}.csv": formats.comma_separated(table) for table in tables}
    files = {name: text.encode() for name, text in texts.items()}
    for picture in pictures:
        files |= {f"{picture.name}.pdf": picture.pdf, f"{picture.name}.svg": picture.svg}
    return files


def _parts(roots: list[Path], by: str, baseline: str | None) -> list[Element]:
    """Returns the tables, sentences and figures. A table without a name is only for the page."""
    root = roots[0] if len(roots) == 1 else None
    if root and (root / Results.file_name).exists():
        _check_baseline(baseline, [])
        (comparison,) = merge(roots).comparisons
        results = Results.load(root)
        figures = _illustrations(_scored(comparison, by), Path(), by)
        return [*run_tables(results, in_full=True), *galleries(root, results), *figures]
    if root and (root / Comparison.file_name).exists():
        comparisons, notes = Merged([Comparison.load(root)], notes=[])
    else:
        comparisons, notes = merge(roots)
        root = Path()
    comparisons = [_scored(each, by) for each in comparisons]
    _check_baseline(baseline, comparisons)
    if baseline is None and len(roots) == 1:
        baseline = saved_baseline(roots[0])
    parts: list[Element] = []
    for number, comparison in enumerate(comparisons, 1):
        tables = comparison_tables(comparison, by, in_full=True, baseline=baseline)
        sentences = conclusions(comparison, by)
        tables[0] = tables[0]._replace(remarks=[*notes, *tables[0].remarks])
        if len(comparisons) > 1:
            tables = [
                t._replace(
                    name=f"{t.name}-{number}",
                    subject=Name.joined(f"Protocol {number}: ", t.subject),
                )
                for t in tables
            ]
            sentences = [f"Protocol {number}: {sentence}" for sentence in sentences]
        parts += [*tables, *sentences]
        parts += [] if comparison.reproduces else _illustrations(comparison, root, by)
    return parts


def _check_baseline(baseline: str | None, comparisons: list[Comparison]) -> None:
    names = [
        name for each in comparisons if not each.reproduces for name in possible_baselines(each)
    ]
    if baseline is not None and not names:
        raise ExperimentError(
            "A single run or a reproduced table has no paired differences. Leave out --baseline."
        )
    check_baseline(baseline, names)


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


def _illustrations(comparison: Comparison, root: Path, by: str) -> list[Element]:
    arms = {name: runs for name, runs in named_runs(comparison).items() if runs}
    figures = [plots.accuracy_figure(comparison, by), plots.matrix_figure(comparison, by)]
    if sum(runs[0].steps > 0 for runs in arms.values()) > 1:
        figures.append(plots.cost_figure(comparison, by))
    if any(trial.runs for trial in comparison.trials):
        figures.append(sweep_figure(comparison))
    rows = {name: curves.read(root / comparison.arms[name].folders[0]) for name in arms}
    for figure in training_figures(rows, style.looks(comparison.arms)):
        figure.suptitle(f"{printed(title_of(comparison))}: {figure.get_suptitle()}")
        figures.append(figure)
    return [*figures, _settings(comparison)]


def _settings(comparison: Comparison) -> Table:
    firsts = {name: runs[0] for name, runs in named_runs(comparison).items() if runs}
    facts = [run.config | run.versions | {"device": run.device} for run in firsts.values()]
    names = dict.fromkeys(name for of_arm in facts for name in of_arm)
    rows = [[name, *(str(of_arm.get(name, "")) for of_arm in facts)] for name in names]
    return Table(
        "",
        "Settings",
        ["", *firsts],
        rows,
        ["These and the training curves are those of each column's first run."],
    )


def _image(picture: _Picture) -> str:
    source = "data:image/svg+xml;base64," + base64.b64encode(picture.svg).decode()
    caption = html.escape(picture.caption)
    image = f'<img alt="{caption}" width="500" src="{source}">'
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"


def _page(title: str, body: list[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>\n"
        "<h1>cflat report</h1>\n" + "\n".join(body) + "\n</html>\n"
    )
