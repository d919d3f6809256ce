"""What a run and a comparison measured."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import pydantic

from cflat_jax.data.changes import Changes
from cflat_jax.diagnostics.reuse import ReuseSummary
from cflat_jax.errors import ExperimentError
from cflat_jax.storage.records import Record, Saved

Percent = Annotated[float, pydantic.BeforeValidator(lambda v: math.nan if v is None else v)]
"""NaN, and null in a file, for what could not be measured."""


By = Literal["classifier", "nearest-mean"]


def checked_by(by: str) -> str:
    if by not in ("classifier", "nearest-mean"):
        raise ExperimentError(f"--by cannot be {by!r}: it should be classifier or nearest-mean.")
    return by


class Calibration(Record):
    """What a model's scores mean, as held-out images have shown."""

    temperature: float
    """Scores divided by it are the logits of the probabilities."""
    threshold: float | None
    """The best score of 19 in 20 known images reaches it. None if there were too few to tell."""
    images: int


class Stage(Record):
    """Accuracy after one task, on the test images of all seen classes."""

    pooled: Percent
    by_task: list[Percent]
    by_class: list[Percent] = []
    top5: Percent = math.nan
    next_task: Percent = math.nan
    """On the next domain, before it is learned."""
    prompt_use: list[float] = []
    old: Percent = math.nan
    """On what there is of an earlier run's classes."""
    new: Percent = math.nan
    calibration: Calibration | None = None


class Accuracy(Record):
    """One way of predicting, followed through the tasks. All in percent."""

    avg: Percent
    """The mean of `stage_accuracy`."""
    last: Percent
    forgetting: Percent
    """How far earlier tasks end below their best accuracy, on average."""
    stage_accuracy: list[Percent]
    """After each task, on the test images of all classes seen by then."""
    accuracy_matrix: list[list[Percent]]
    """[t][i]: after task t, on the test images of task i ≤ t."""
    old_accuracy: float | None = None
    """In the end, on the test images that there are of the tasks before `learn`."""
    new_accuracy: float | None = None
    """And on those of the tasks that it added."""
    top5: float | None = None
    """In the end, how often the right class is among the best five."""
    class_accuracy: list[Percent] = []
    """In the end, for each class in the order of learning."""
    forward_transfer: float | None = None
    """How far above chance a domain is just before it is learned, on average."""

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def task_mean(self) -> Percent:
        """The mean of the tasks' final accuracies. Unlike in `last`, each task counts alike."""
        return self._mean_over_tasks(lambda first, final: final, len(self.accuracy_matrix))

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def backward_transfer(self) -> Percent:
        """How far earlier tasks end above their accuracy just after learning, on average."""
        return self._mean_over_tasks(lambda first, final: final - first, -1)

    def _mean_over_tasks(self, term: Callable[[float, float], float], stop: int) -> float:
        matrix = self.accuracy_matrix
        ends = [(row[task], matrix[-1][task]) for task, row in enumerate(matrix[:stop])]
        # A task that only added images to known classes was never tested.
        terms = [term(first, final) for first, final in ends if not math.isnan(first)]
        return round(sum(terms) / len(terms), 2) if terms else math.nan


class PaperFigures(Record):
    """What is published for the same experiment, or NaN. We did not measure these."""

    avg: Percent
    last: Percent


class Results(Accuracy, Saved):
    """One run. The accuracies at the top level are the classifier's."""

    file_name = "results.json"
    format_version: int = 2

    nearest_mean: Accuracy | None
    """By the nearest mean of the exemplars' features, for methods that keep exemplars."""
    predicts_by: By = "classifier"
    """Which of the two the saved model uses, unless it is told otherwise."""
    is_cross_validated: bool = False
    """Whether the accuracies come from the training images, each scored by a model without it."""
    class_order: list[int]
    """The data set's labels, in the order of learning."""
    class_names: list[str]
    """Their names, in the same order."""
    task_sizes: list[int]
    earlier_tasks: int = 0
    """Those of the run that `learn` continued. Costs and losses are of the later ones alone."""
    changes: Changes | None = None
    """What `learn` found in its data, or what `forget` removed."""
    untested_classes: list[str] = []
    """Earlier ones whose test images were not found."""
    class_means_last: float | None = None
    """What the untouched pretrained backbone's class means score, if that was cheap to know."""
    final_loss: list[float] = []
    """For each task that took steps, the mean training loss of its last epoch."""
    grad_evals_per_step: float
    images_per_second: float
    """`images` / `train_seconds`."""
    images: int
    steps: int
    grad_evals: int
    train_seconds: float
    """In the training loop, with loading and augmentation; without compilation and evaluation."""
    compile_seconds: float
    """Compiling the training step. A later run in the same process may reuse it."""
    eval_seconds: float | None = None
    """Testing after each task. This and the next five are None in files that predate them."""
    wall_seconds: float | None = None
    """From building the network to the last test, over all parts of a resumed run."""
    peak_device_bytes: int | None = None
    """The most that the process has held on one device, earlier runs in it included."""
    step_bytes: int | None = None
    """What XLA reserves on a device for this run's largest training program."""
    total_parameters: int | None = None
    """Of the final model."""
    trained_parameters: int | None = None
    """The most that the optimizer trained at once."""
    correction: float | None = None
    """The correction's length as a multiple of the gradient's, in the median epoch."""
    reuse: ReuseSummary | None = None
    """For Turbo."""
    curvature: list[dict[str, Any]] = []
    """After each task, if asked for."""
    prompt_use: list[float] | None = None
    """For each prompt of a pool, the percentage of test images that choose it in the end."""
    data_checksum: int | None = None
    config: dict[str, Any]
    preset: str | None = None
    paper: PaperFigures | None = None
    """Set when the preset has figures for this optimizer, and nothing was overridden."""
    weights_sha256: str | None = None
    """Of a pretrained backbone's file."""
    versions: dict[str, str]
    device: str
    num_devices: int = 1
    feed: str = "host"


class Evaluation(Saved):
    """A saved model on labelled images, in percent."""

    file_name = "evaluation.json"

    by: str
    accuracy: Percent
    class_names: list[str]
    class_accuracy: list[Percent]
    confusion: list[list[int]]
    """[i][j]: the images of class i that were taken for class j."""
    confidence: float | None = None
    """The mean probability of the predicted class. This and the rest need a calibrated model."""
    calibration_error: float | None = None
    """The mean gap between that probability and the accuracy, in ten bins."""
    known_rejected: float | None = None
    """The images of the model's classes that it takes for unknown."""
    unknown_rejected: float | None = None
    """And those of other classes, if the data has any."""
    notes: list[str]


class Trial(Record):
    """One setting of a sweep, on the validation split."""

    optimizer: str
    """Its arm."""
    setting: dict[str, Any]
    runs: list[Results]
    """One for each order and seed, or none if it diverged."""

    @property
    def mean_avg(self) -> float:
        return sum(run.avg for run in self.runs) / len(self.runs) if self.runs else -1

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.setting.items())


class Arm(Record):
    """A method with an optimizer, each with any options of its own."""

    method: str
    """Empty if the comparison has only one."""
    optimizer: str
    folders: list[str]
    """Of its finished runs."""


class Failure(Record):
    arm: str
    run: str
    message: str


class Planned(Record):
    run: str
    steps: int
    is_finished: bool


class Reproduction(Record):
    """What sets a comparison beside a table of the paper."""

    title: str
    measures: Literal["accuracy", "memory"]
    paper: dict[str, list[Percent]]
    """For an arm, the paper's figures. We did not measure these."""
    departures: list[str]
    """The arms whose data or options are not the paper's."""
    notes: list[str]


class Comparison(Saved):
    """Runs of several methods or optimizers, with the same class orders and seeds."""

    file_name = "comparison.json"
    format_version: int = 2

    runs: dict[str, list[Results]]
    """For each arm, its finished runs by order and seed. An arm is called like its optimizer, or
    "method/optimizer" if there are several methods."""
    arms: dict[str, Arm] = {}
    trials: list[Trial] = []
    controls: dict[str, list[Results]] = {}
    """For an arm, vanilla's runs with about as many gradients."""
    failures: list[Failure] = []
    reproduces: Reproduction | None = None
    planned: list[Planned] = pydantic.Field(default=[], exclude=True)
    """All that a dry run gives."""
