"""Says which rows of a comparison are paired with which."""

from collections.abc import Iterable

from cflat_jax.errors import ExperimentError
from cflat_jax.report.names import split_label
from cflat_jax.storage.results import Arm, Comparison


def check_baseline(baseline: str | None, names: Iterable[str]) -> None:
    offered = list(dict.fromkeys(names))
    if baseline is not None and baseline not in offered:
        raise ExperimentError(
            f"--baseline cannot be {baseline!r}, which is not among the optimizers and methods "
            f"that are compared. Choose one of {', '.join(offered)}."
        )


def possible_baselines(comparison: Comparison) -> list[str]:
    arms = _arms(comparison).values()
    return [arm.optimizer for arm in arms] + [arm.method for arm in arms if arm.method]


def partners_of(comparison: Comparison, row: str, baseline: str | None) -> list[str]:
    """Returns the rows that are subtracted from this one: its baseline, and for Turbo, C-Flat."""
    found = _baseline_row(comparison, row, baseline), cflat_row_for(comparison, row)
    return [partner for partner in dict.fromkeys(found) if partner and partner != row]


def cflat_row_for(comparison: Comparison, row: str) -> str | None:
    """For a row of Turbo, returns its method's row of C-Flat with the most similar options."""
    arm = comparison.arms[row]
    choice, options = split_label(arm.optimizer)
    if choice != "turbo":
        return None
    differences = {}
    for optimizer, other_row in _rows_by_optimizer(comparison, arm.method).items():
        other_choice, other_options = split_label(optimizer)
        if other_choice == "cflat":
            differences[other_row] = len(options.items() ^ other_options.items())
    return min(differences, key=differences.__getitem__, default=None)


def _baseline_row(comparison: Comparison, row: str, baseline: str | None) -> str | None:
    """The baseline takes the place of the row's optimizer or method, and the other one stays."""
    arm = comparison.arms[row]
    of_method = _rows_by_optimizer(comparison, arm.method)
    # Of the several protocols in one report, some may lack the baseline.
    if baseline is None or baseline not in possible_baselines(comparison):
        return of_method.get("vanilla") or next(iter(of_method.values()))
    if any(other.optimizer == baseline for other in _arms(comparison).values()):
        return of_method.get(baseline)
    return _rows_by_optimizer(comparison, baseline).get(arm.optimizer)


def _arms(comparison: Comparison) -> dict[str, Arm]:
    """By the nearest mean, `comparison.arms` also has rows that the tables leave out."""
    return {row: comparison.arms[row] for row in comparison.runs}


def _rows_by_optimizer(comparison: Comparison, method: str) -> dict[str, str]:
    return {arm.optimizer: row for row, arm in _arms(comparison).items() if arm.method == method}
