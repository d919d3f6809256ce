"""From a saved model's scores to its answers: a class, its probability, or unknown."""

import dataclasses
from typing import Annotated, NamedTuple, Self

import numpy as np
import pydantic

from cflat_jax.config.checking import convert
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import calibration
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.options import Count
from cflat_jax.storage.results import By, Calibration, checked_by
from cflat_jax.wording import some_of

ALL_TASKS = "all"
TaskChoice = int | str | None
"""A task's number from 1, or "all"."""
_NOT_CALIBRATED = (
    "That needs {} held-out images, and after `learn` some of each earlier class. A run of an "
    "older release has none, or one strictness. Train again with more images, or give `learn` "
    "--old-data."
)


def strictness_of(reject: bool | float | str) -> float:
    """Returns the share of known images that `reject` is prepared to lose."""
    if isinstance(reject, bool):
        return calibration.STRICTNESS
    return convert("reject", reject, Annotated[float, pydantic.Field(ge=0.001, le=0.5)])


class Predictions(NamedTuple):
    """Each field has a row for each image. Columns are in the order of the model's classes."""

    scores: np.ndarray
    """The logits or similarities, of which the highest wins."""
    probabilities: np.ndarray | None
    """The probability of each class, or None if the model is not calibrated."""
    is_known: np.ndarray | None
    """False for an image of none of the classes. None if the model has no threshold for that."""


@dataclasses.dataclass(frozen=True)
class Decider:
    class_names: list[str]
    classes: np.ndarray
    """Each label's column, or -1 if its class is forgotten."""
    tasks: np.ndarray | None
    """Each column's task from 1, if the run tested within tasks."""
    by: By
    """How it predicts, unless it is told otherwise."""
    calibrations: dict[str, Calibration | None]

    @classmethod
    def of(cls, run: SavedRun) -> Self:
        names = run.manifest.label_names[: run.seen[-1].stop]
        class_names = [name for name in dict.fromkeys(names) if name is not None]
        columns: dict[str | None, int] = {name: at for at, name in enumerate(class_names)}
        classes = np.array([columns.get(name, -1) for name in names])
        tasks = None
        if run.manifest.config.get("setting") == "til" and len(run.seen) > 1:
            sizes = [task.stop - task.start for task in run.seen]
            tasks = np.repeat(1 + np.arange(len(sizes)), sizes)[classes >= 0]
        history = run.history
        stages = {"classifier": history.stages, "nearest-mean": history.nearest_mean_stages}
        calibrations = {by: of_way[-1].calibration for by, of_way in stages.items() if of_way}
        by = history.way(run.manifest.config["predict_by"])
        return cls(class_names, classes, tasks, by, calibrations)

    def way(self, by: str | None) -> str:
        return checked_by(by or self.by)

    def allowed(self, task: TaskChoice) -> np.ndarray:
        """Says which classes an image of that task may have."""
        if task == ALL_TASKS or (self.tasks is None and task in (None, 1, "1")):
            return np.ones(len(self.class_names), bool)
        if self.tasks is None:
            raise ExperimentError("--task is for a run with --setting til and several tasks.")
        allowed = self.tasks == (task and convert("task", task, Count))
        if not allowed.any():
            raise ExperimentError(
                "This run was tested within tasks, so give --task: one of "
                f"{some_of(self._task_titles(), 10)}; or {ALL_TASKS}."
            )
        return allowed

    def _task_titles(self) -> list[str]:
        assert self.tasks is not None
        names = np.array(self.class_names)
        return [
            f"{n} ({some_of(names[self.tasks == n].tolist(), 2)})" for n in np.unique(self.tasks)
        ]

    def decided(
        self,
        scores: np.ndarray,
        by: str,
        allowed: np.ndarray,
        strictness: float,
        lengths: np.ndarray,
    ) -> Predictions:
        """`allowed` is by class, or by image and class. `lengths` are those of any vectors."""
        scores = np.where(allowed, scores, -np.inf)
        fitted = self.calibrations.get(by)
        if fitted is None:
            return Predictions(scores, None, None)
        thresholds = calibration.thresholds(fitted, strictness)
        is_known = None if thresholds is None else np.asarray((scores >= thresholds).any(1))
        if is_known is not None and fitted.lengths:
            shortest, longest = fitted.lengths
            is_known &= (shortest <= lengths) & (lengths <= longest)
        return Predictions(scores, calibration.probabilities(scores, fitted), is_known)

    def thresholds(self, by: str, strictness: float) -> np.ndarray | None:
        return calibration.thresholds(self.calibrations.get(by), strictness)

    def require_probabilities(self, by: str) -> None:
        if self.calibrations.get(by) is None:
            raise ExperimentError(f"The model has no probabilities. {_NOT_CALIBRATED.format(2)}")

    def require_threshold(self, by: str, strictness: float) -> None:
        if self.thresholds(by, strictness) is None:
            reason = _NOT_CALIBRATED.format(calibration.least_images(strictness))
            raise ExperimentError(
                f"The model cannot tell unknown images at a strictness of {strictness:g}. {reason}"
            )
