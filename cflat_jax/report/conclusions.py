"""Says in a plain sentence how Turbo did against C-Flat, in gradients, speed and accuracy."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from cflat_jax.report.baselines import cflat_row_for
from cflat_jax.report.cells import printed
from cflat_jax.report.differences import Estimate, order_of, pairs
from cflat_jax.report.names import method_name, short_name
from cflat_jax.report.tables import has_collapsed, has_only_idled
from cflat_jax.storage.results import Comparison, Results
from cflat_jax.wording import counted


class _Side(NamedTuple):
    name: str
    runs: Sequence[Results]
    """Only those that have a partner, in the order of the other side's."""


def conclusions(comparison: Comparison, by: str = "classifier") -> list[str]:
    """Returns a sentence for each row of Turbo that has a row of C-Flat.

    A mean over methods or variants would hide one with which Turbo does badly.
    """
    if comparison.reproduces:  # Its rows stand beside the paper's figures, and are not paired.
        return []
    partners = {row: cflat_row_for(comparison, row) for row in comparison.runs}
    return [_sentence(comparison, turbo, cflat, by) for turbo, cflat in partners.items() if cflat]


def _sentence(comparison: Comparison, turbo_row: str, cflat_row: str, by: str) -> str:
    rows = turbo_row, cflat_row
    paired = pairs(comparison.runs[turbo_row], comparison.runs[cflat_row])
    turbo = _Side(short_name(comparison.arms[turbo_row].optimizer), [run for run, _ in paired])
    cflat = _Side(short_name(comparison.arms[cflat_row].optimizer), [run for _, run in paired])
    opening = _opening(comparison, rows)

    cannot = f"{opening}{turbo.name} cannot be compared with {cflat.name}, because"
    if not paired:
        return f"{cannot} no seed has a finished run of both."
    untrained = [side.name for side in (turbo, cflat) if not any(run.steps for run in side.runs)]
    if untrained:
        return f"{cannot} {' and '.join(untrained)} took no gradient steps."

    gradients = _gradients(turbo, cflat)
    speed = _speed(turbo, cflat)
    accuracy = _accuracy(turbo, cflat, Estimate.of_gap(paired, "avg"), by)
    left_out = _left_out(comparison, rows, len(paired))
    return f"{opening}{gradients}, {speed}, and {accuracy}{left_out}."


def _opening(comparison: Comparison, rows: Sequence[str]) -> str:
    method = printed(method_name(comparison.arms[rows[0]].method))
    is_tuned = any(trial.optimizer in rows for trial in comparison.trials)
    circumstances = [method, "the settings that the sweep chose" if is_tuned else ""]
    listed = " and ".join(filter(None, circumstances))
    return f"With {listed}, " if listed else ""


def _gradients(turbo: _Side, cflat: _Side) -> str:
    ours = round(statistics.mean(run.grad_evals_per_step for run in turbo.runs), 2)
    theirs = round(statistics.mean(run.grad_evals_per_step for run in cflat.runs), 2)
    noun = "gradient" if ours == 1 else "gradients"
    idling = "corrected no step, so it " if all(map(has_only_idled, turbo.runs)) else ""
    return f"{turbo.name} {idling}took {ours:g} {noun} a step where {cflat.name} took {theirs:g}"


def _speed(turbo: _Side, cflat: _Side) -> str:
    ours, theirs = ([(run.device, run.num_devices) for run in side.runs] for side in (turbo, cflat))
    if ours != theirs:
        return "cannot be compared in speed because it ran on other devices"
    turbo_speed = statistics.mean(run.images_per_second for run in turbo.runs)
    cflat_speed = statistics.mean(run.images_per_second for run in cflat.runs)
    ratio = turbo_speed / cflat_speed
    if round(ratio, 1) == 1:
        return "trained about as fast"
    if ratio > 1:
        return f"trained {ratio:.1f} times as fast"
    return f"trained {1 - ratio:.0%} more slowly"


def _accuracy(turbo: _Side, cflat: _Side, gap: Estimate, by: str) -> str:
    subject = "its average accuracy" + ("" if by == "classifier" else " by the nearest mean")
    if math.isnan(gap.mean):
        return f"{subject} could not be measured"
    judgement = _collapses(turbo, cflat) or _noise(gap, turbo)
    return f"{subject} was {_points(gap.mean)}, {judgement}"


def _points(gap: float) -> str:
    if round(gap, 2) == 0:
        return "the same"
    decimals = 1 if round(gap, 1) else 2
    return f"{abs(gap):.{decimals}f} points {'higher' if gap > 0 else 'lower'}"


def _noise(gap: Estimate, side: _Side) -> str:
    if gap.margin is None:
        return "though one seed cannot show whether that is chance"
    orders = len(set(map(order_of, side.runs)))
    samples = counted(orders, "class order") if orders > 1 else counted(len(side.runs), "seed")
    return f"which is {'within' if gap.is_noise else 'beyond'} the noise of {samples}"


def _collapses(*sides: _Side) -> str:
    """Collapsed runs scatter so widely that an interval would take them for noise."""
    counts = [
        f"{count} of {counted(len(side.runs), 'run')} of {side.name}"
        for side in sides
        if (count := sum(map(has_collapsed, side.runs)))
    ]
    return f"but training collapsed in {' and '.join(counts)}" if counts else ""


def _left_out(comparison: Comparison, rows: Sequence[str], pair_count: int) -> str:
    failed = sum(failure.arm in rows for failure in comparison.failures)
    unpaired = sum(len(comparison.runs[row]) - pair_count for row in rows)
    counts = []
    if failed:
        counts.append(counted(failed, "failed run"))
    if unpaired:
        counts.append(f"{counted(unpaired, 'run')} without a partner")
    return f"; this leaves out {' and '.join(counts)}" if counts else ""
