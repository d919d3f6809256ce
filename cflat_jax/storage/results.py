"""What a run and a comparison measured."""

import dataclasses
import math
import statistics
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
    images: int
    threshold: float | None = None
    """Older releases had this one for all classes, in place of the next three fields."""
    centres: list[float] = []
    """For each class, the usual score that its own images get for it."""
    spreads: list[float] = []
    """And how far those scores are expected to stray."""
    shortfalls: list[tuple[float, float]] = []
    """Shares of the known images, each with the deviation that they fall below, in spreads."""
    lengths: tuple[float, float] | None = None
    """A vector that is shorter or longer than these is unknown."""


class Suspect(Record):
    """An image that may be in the wrong class."""

    path: str
    """Its file, or its row in an array."""
    filed_as: str
    """The class that the data gives it."""
    other_class: str
    """The class that the model takes it for, or under which it is filed as well."""
    probability: float | None = None
    """The model's probability for that class."""
    other_path: str | None = None
    """Where it is filed as well."""
    fingerprint: int
    """It tells whether the file is still the same image."""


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
    """One way of predicting, followed through the tasks. Accuracies are in percent."""

    avg: Percent
    """The mean of `stage_accuracy`. Tables call it Avg."""
    last: Percent
    """The accuracy after the last task. Tables call it Last."""
    forgetting: Percent
    """How far a task ends below its best accuracy, averaged over all tasks but the last."""
    stage_accuracy: list[Percent]
    """The accuracy after each task, on the test images of all classes so far."""
    accuracy_matrix: list[list[Percent]]
    """Row t has the accuracy after task t on the test images of each task so far."""
    anytime: float | None = None
    """The mean accuracy over all the tests of an online run."""
    online_tests: list[tuple[int, Percent]] = []
    """For each test of an online run, how many images had arrived, and the accuracy."""
    old_accuracy: float | None = None
    """The final accuracy on the first task of a few-shot run, or on the tasks before `learn`. It is
    null if one of those classes has no test images."""
    new_accuracy: float | None = None
    """The final accuracy on the tasks after those."""
    top5: float | None = None
    """How often the right class is among the best five, after the last task."""
    class_accuracy: list[Percent] = []
    """The final accuracy on each class, in the order of `class_names`."""
    forward_transfer: float | None = None
    """How far above chance a domain is just before it is learned, averaged over all domains but the
    first. It is null for new classes, which have no outputs until they are learned."""

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def task_mean(self) -> Percent:
        """The mean of the tasks' final accuracies. Unlike in `last`, each task counts alike."""
        return self._mean_over_tasks(lambda first, final: final, len(self.accuracy_matrix))

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def backward_transfer(self) -> Percent:
        """How far a task ends above its accuracy just after it was learned, averaged over all tasks
        but the last.
        """
        return self._mean_over_tasks(lambda first, final: final - first, -1)

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def performance_drop(self) -> Percent:
        """The accuracy after the first task minus that after the last, as few-shot papers give."""
        return round(self.stage_accuracy[0] - self.last, 2)

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def harmonic_mean(self) -> float | None:
        """The harmonic mean of `old_accuracy` and `new_accuracy`. It is low if either is."""
        if self.old_accuracy is None or self.new_accuracy is None:
            return None
        return round(statistics.harmonic_mean([self.old_accuracy, self.new_accuracy]), 2)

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
    """The same accuracies when an image gets the class whose mean feature is nearest. It is null
    unless the method keeps exemplars, or is `probe`."""
    predicts_by: By = "classifier"
    """Whether the saved model uses the classifier or the nearest mean, unless told otherwise."""
    is_cross_validated: bool = False
    """Whether the accuracies come from the training images, each scored by a model without it."""
    near_copies: int = 0
    """How many training images are near copies of others, as the shots of one scene are."""
    doubts: list[Suspect] = []
    """The training images whose label is in doubt, with the most doubtful first. Each has its
    `path`, the class that it is `filed_as`, and the `other_class` with its `probability`."""
    doubles: list[Suspect] = []
    """The images that are filed twice. Each has its `path` and the class that it is `filed_as`, and
    likewise an `other_path` and an `other_class`."""
    class_order: list[int]
    """The data set's labels, in the order of learning. After `learn`, they simply count up."""
    class_names: list[str]
    """The names of the classes, in the same order."""
    task_sizes: list[int]
    """The number of classes in each task."""
    earlier_tasks: int = 0
    """How many tasks came before `learn`. Costs and losses are those of the later tasks alone."""
    changes: Changes | None = None
    """What `learn` found in its data, or what `forget` removed."""
    untested_classes: list[str] = []
    """The earlier classes for which `learn` found no test images."""
    class_means_last: float | None = None
    """The last accuracy of SimpleCIL with the same pretrained weights. It is measured only if that
    adds at most a ninth to the work of training."""
    final_loss: list[float] = []
    """For each task that took steps, the mean training loss of its last epoch."""
    grad_evals_per_step: float
    """`grad_evals` divided by `steps`. It is 0 for a method that takes no steps."""
    images_per_second: float
    """`images` divided by `train_seconds`."""
    images: int
    """The images that training went through, without padding and without those that are replayed
    from a reservoir."""
    steps: int
    """The number of training steps."""
    grad_evals: int
    """The number of gradients that those steps took. EWC's measuring pass is not counted."""
    train_seconds: float
    """The time in the training loop. It includes loading and augmentation, but not compilation,
    checkpoints, herding or tests."""
    compile_seconds: float
    """The time spent compiling the training step."""
    eval_seconds: float | None = None
    """The time spent on tests."""
    wall_seconds: float | None = None
    """The time from building the network to the last test, over all parts of a resumed run."""
    peak_device_bytes: int | None = None
    """The most memory that the process has held on one device. It includes earlier runs in the same
    process, so compare optimizers by `step_bytes`."""
    step_bytes: int | None = None
    """The memory that XLA reserves on a device for the run's largest training program."""
    total_parameters: int | None = None
    """The number of parameters in the final model."""
    trained_parameters: int | None = None
    """The most parameters that the optimizer trained at once."""
    correction: float | None = None
    """How long the optimizer's correction is, as a multiple of the gradient, in the median epoch.
    It is estimated from a sample of the weights, and is null for `vanilla` and `msam`."""
    reuse: ReuseSummary | None = None
    """For Turbo, how often it reused its caches, and how good they were."""
    curvature: list[dict[str, Any]] = []
    """With `--diagnose curvature`, an entry for each `task`. It has `sharpness`, `flatness`,
    `top_eigenvalue`, `hessian_trace`, `hessian_trace_error`, and the `landscape` at 11 offsets from
    −0.5 to 0.5."""
    prompt_use: list[float] | None = None
    """For L2P and DualPrompt, the percentage of test images that choose each prompt in the end."""
    data_checksum: int | None = None
    """A checksum of the images in use, in their order."""
    config: dict[str, Any]
    """Every option that had an effect, with defaults filled in. `run(**config)` repeats the run."""
    preset: str | None = None
    """The name of the preset, if there was one."""
    paper: PaperFigures | None = None
    """The published `avg` and `last`, if the run is a preset's experiment unchanged."""
    weights_sha256: str | None = None
    """The checksum of the pretrained weights."""
    versions: dict[str, str]
    """The versions of Python and of the libraries."""
    device: str
    """The kind of device that trained."""
    num_devices: int = 1
    """How many devices trained."""
    feed: str = "host"
    """Whether the images stayed on the `device`, or were streamed by the `host`."""


class Evaluation(Saved):
    """A saved model on labelled images, in percent."""

    file_name = "evaluation.json"

    by: str
    """Whether the classifier or the nearest mean predicted."""
    accuracy: Percent
    """The accuracy on all images. Those of classes that the model lacks do not count."""
    class_names: list[str]
    """The model's classes."""
    class_accuracy: list[Percent]
    """The accuracy on each of them."""
    confusion: list[list[int]]
    """Row i counts the images of class i that were taken for each class."""
    confidence: float | None = None
    """The mean probability of the predicted class, which should be near the accuracy."""
    calibration_error: float | None = None
    """The mean gap between that probability and the accuracy, in ten bins of probability."""
    known_rejected: float | None = None
    """How many images of the model's classes `--reject` takes for unknown."""
    unknown_rejected: float | None = None
    """How many images of other classes it takes for unknown, if the data has any."""
    mistakes: list[Suspect] = []
    """The images that the model takes for another class, with its surest first. Each has its
    `path`, the class that it is `filed_as`, and the `other_class` with its `probability`."""
    notes: list[str]
    """Remarks, such as which images were left out."""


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


@dataclasses.dataclass(frozen=True)
class Planned:
    """What a dry run expects of one run, on this device."""

    run: str
    """Its folder within a comparison."""
    optimizer: str
    """The name of its optimizer."""
    steps: int
    """The number of its training steps."""
    is_finished: bool = False
    """Whether it is being resumed, and has nothing left to do."""
    seconds: float = 0
    """The time that is left, with compilation, features and tests, but without saving."""
    memory_bytes: int = 0
    """The most memory that it takes on one device. On a CPU, that is the whole process's."""
    disk_bytes: int = 0
    """The size of its folder in the end."""
    peak_disk_bytes: int = 0
    """The most that its checkpoints take on the way."""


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
    """The finished runs of each row of the table, by class order and seed. A row is named like its
    optimizer, or "method/optimizer" if there are several methods."""
    arms: dict[str, Arm] = {}
    """For each row, its `method`, its `optimizer`, and the `folders` of its runs."""
    trials: list[Trial] = []
    """For each try of a sweep, its row as `optimizer`, its `setting`, and its `runs`. One that
    diverged has no runs."""
    controls: dict[str, list[Results]] = {}
    """With `--control`, the runs of the base optimizer that take as many gradients as a row."""
    failures: list[Failure] = []
    """For each run that failed, its row as `arm`, its folder as `run`, and the `message`."""
    reproduces: Reproduction | None = None
    """After `cflat reproduce`, the table's `title`, the `paper`'s figures, and the rows that are
    `departures` from the paper."""
    planned: list[Planned] = pydantic.Field(default=[], exclude=True)
    """After a dry run, each `run` with its `steps` and whether it `is_finished`. It is not
    saved."""
