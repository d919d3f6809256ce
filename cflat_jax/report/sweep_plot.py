"""Plots a sweep, with a row of panels for each option (the paper's Figures 5 and 6)."""

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cflat_jax.report.cells import printed
from cflat_jax.report.comparisons import title_of
from cflat_jax.report.names import named_runs, option_name
from cflat_jax.report.style import Look, add_legend, looks, new_figure, plain
from cflat_jax.storage.results import Comparison, Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MEASURES = {"avg": "Avg (%)", "images_per_second": "Images a second"}


def sweep_figure(comparison: Comparison) -> "Figure":
    trials = [trial for trial in comparison.trials if trial.runs]
    options = list(dict.fromkeys(name for trial in trials for name in trial.setting))
    title = f"{printed(title_of(comparison))}: the sweep, on the validation split. "
    if len(options) > 1:
        title += "Each option varies with the others as they were chosen. "
    if any(len(trial.runs) > 1 for trial in trials):
        title += "Bars show the standard deviation over the runs. "
    figure, panels = new_figure("sweep", f"{title}A ring marks the choice", len(options), 2, 1.35)
    arm_looks = looks(comparison.arms)
    for row, option in enumerate(options):
        values = _values(trials, option)
        pair = panels[2 * row : 2 * row + 2]
        for axes, (measure, label) in zip(pair, _MEASURES.items(), strict=True):
            for name in named_runs(comparison):
                of_arm = [t for t in trials if t.optimizer == name and option in t.setting]
                if of_arm:
                    look = arm_looks[name] | {"label": plain(name)}
                    _draw(axes, of_arm, option, values, measure, look)
            texts = [plain(f"{v:g}" if isinstance(v, float) else str(v)) for v in values]
            is_crowded = sum(len(text) + 1 for text in texts) > 18
            axes.set_xticks(range(len(values)), texts, rotation=90 if is_crowded else 0)
            axes.set(xlabel=plain(option_name(option)), ylabel=label)
            axes.margins(0.15)
        pair[1].set_ylim(bottom=0)
    add_legend(figure, panels)
    return figure


def _values(trials: Sequence[Trial], option: str) -> list[object]:
    values = [trial.setting[option] for trial in trials if option in trial.setting]
    distinct = [value for at, value in enumerate(values) if value not in values[:at]]
    return sorted(distinct) if all(isinstance(v, int | float) for v in distinct) else distinct


def _draw(
    axes: "Axes",
    trials: Sequence[Trial],
    option: str,
    values: list[object],
    measure: str,
    look: Look,
) -> None:
    chosen = max(trials, key=lambda trial: trial.mean_avg)
    points = []
    for trial in trials:
        if trial.setting | {option: None} == chosen.setting | {option: None}:
            samples = [getattr(run, measure) for run in trial.runs]
            spread = statistics.stdev(samples) if len(samples) > 1 else 0
            points.append((values.index(trial.setting[option]), statistics.mean(samples), spread))
            if trial is chosen:
                axes.plot(*points[-1][:2], "o", color=look["color"], fillstyle="none", markersize=9)
    axes.errorbar(*zip(*sorted(points), strict=True), elinewidth=0.7, **look)
