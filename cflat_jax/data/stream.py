"""A data set as a sequence of tasks: of new classes, or of new domains."""

import dataclasses
import itertools
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pydantic

from cflat_jax.data.dataset import Dataset, Split, hold_out
from cflat_jax.data.order import SORTED, ClassOrder, ordered_labels
from cflat_jax.errors import ExperimentError
from cflat_jax.options import Count, Index, Names, NonNegative, Options, Trait, split_commas


def _sizes(value: Any) -> Any:
    sizes = split_commas(value)
    return sizes[0] if isinstance(sizes, list | tuple) and len(sizes) == 1 else sizes


class StreamOptions(Options):
    setting: Annotated[Literal["cil", "til", "dil"], Trait.OF_THE_MODEL] = "cil"
    """What a task is. In cil, each brings new classes. til is the same, but the task of a test
    image is known. In dil, each brings a new domain. Default: dil for data with domains, and
    otherwise cil."""
    domains: Annotated[Names | None, Trait.OF_THE_DATA] = None
    """For dil, the domains to learn, in order. Default: all of them, sorted by name."""
    increment: Annotated[
        Count | tuple[Count, ...] | Literal["all"], pydantic.BeforeValidator(_sizes)
    ]
    """The number of classes in each task. Any that are left over form a smaller last task. You can
    also give each task's size, as in 3,1,2, or all for a single task. Default: all if the method is
    chosen for you, and otherwise about a tenth of the classes."""
    base_classes: Annotated[Index, Trait.OF_THE_DATA] = 0
    """The number of classes in the first task. With 0, it has as many as the others."""
    max_classes: Annotated[Count | None, Trait.OF_THE_DATA] = None
    """Use only this many classes, from the start of the class order."""
    train_per_class: Count | None = None
    """Use only this many training images of each class, the first by name."""
    test_per_class: Count | None = None
    """Use only this many test images of each class, the first by name."""
    order_seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 1993
    """The seed that shuffles the classes."""
    class_order: Annotated[ClassOrder | None, Trait.OF_THE_DATA] = None
    """The classes to learn, in order. Give their names with commas, or a file with a name on each
    line. sorted takes all classes in the data's own order. Default: shuffled by --order-seed."""
    validation: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0
    """Hold out this share of the training images, and test on them instead of the test split.
    Default: none, but 0.1 while a --sweep chooses its values."""
    keep_copies: Annotated[bool, Trait.OF_THE_DATA] = False
    """Score test images even if they are copies of training images. Default: only for a published
    benchmark."""
    shots: Annotated[Count | None, Trait.OF_THE_DATA] = None
    """Few-shot learning: after the first task, a class has only this many training images."""
    online: Annotated[bool, Trait.OF_THE_DATA] = False
    """Online learning: show each training image once, and test within tasks too. Default: off,
    unless one of the next three options is given."""
    tests_per_task: Annotated[Count, Trait.OF_THE_DATA] = 5
    """How many tests an online run makes in each task, at even intervals."""
    hide_tasks: Annotated[bool, Trait.OF_THE_DATA] = False
    """Do not tell the method or the optimizer where the tasks of an online run begin. Default: off,
    unless there is --blur."""
    blur: Annotated[NonNegative, Trait.OF_THE_DATA] = 0
    """Let the tasks of an online run overlap. Each image arrives early or late by a random time,
    whose standard deviation is this many tasks."""


class Task(NamedTuple):
    """A task's `number` from 0, and its labels from `start` to before `stop`. Inside an objective
    they are traced arrays."""

    number: int
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class TaskStream:
    """Both splits, relabelled in the order of learning and sorted by label."""

    class_order: tuple[int, ...]
    """The data set's own labels, in the order of learning."""
    class_names: tuple[str, ...]
    tasks: tuple[Task, ...]
    train: Split
    test: Split
    classes: np.ndarray
    """Each label's index in `class_order`. With domains, a class has one label in each.
    The label of a forgotten class has -1."""
    borrowed: int = 0
    """Test images moved to training, because their domain had no other of their class."""
    domains: tuple[str, ...] = ()
    """Each task's, if tasks are domains."""
    earlier_tasks: int = 0
    """Those that an earlier run has learned. Training then begins with its exemplars, unsorted."""
    revisited: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    """Further training images of earlier classes, which the first later task takes in."""
    earlier_counts: dict[int, int] = dataclasses.field(default_factory=dict)
    """How many images of each label the earlier run has learned, and still keeps."""
    copies: int = 0
    """Test images that were found to be training images too."""
    is_cross_validated: bool = False
    """Whether the method measures its accuracy on the training images, rather than on `test`."""
    is_few_shot: bool = False
    rows_repeat: bool = False
    """Whether two examples may be equal by chance, so that equal ones are no copies."""

    @classmethod
    def empty(cls) -> Self:
        return cls((), (), (), Split.empty(), Split.empty(), np.zeros(0, int))

    @property
    def label_names(self) -> list[str | None]:
        return [self.class_names[index] if index >= 0 else None for index in self.classes]

    @property
    def new_tasks(self) -> tuple[Task, ...]:
        return self.tasks[self.earlier_tasks :]

    @property
    def label_domains(self) -> list[str]:
        names = self.domains or [""] * len(self.tasks)
        return [names[task.number] for task in self.tasks for _ in range(task.start, task.stop)]

    @property
    def untested(self) -> np.ndarray:
        """Earlier labels whose test images were not found. A domain may lack those of a class."""
        labels: list[int] = []
        for task in () if self.is_cross_validated else self.tasks[: self.earlier_tasks]:
            # A class of a single image never had any.
            testable = [
                label for label in self._living(task) if self.earlier_counts.get(label) != 1
            ]
            lacking = np.setdiff1d(testable, self.test.labels).tolist()
            labels += lacking if not self.domains or len(lacking) == len(testable) else []
        return np.array(labels, int)

    @property
    def lacks_tests(self) -> bool:
        """Whether the test split would leave a task or an earlier class unmeasured."""
        tasks = filter(self._living, self.tasks)
        is_tested = (len(self.test.between(task.start, task.stop)) for task in tasks)
        return len(self.untested) > 0 or not all(is_tested)

    def _living(self, task: Task) -> list[int]:
        return [label for label in range(task.start, task.stop) if self.classes[label] >= 0]

    def with_copies_counted(self, keep: bool) -> Self:
        """Leaves copies of training images out of the test split, unless it is to `keep` them."""
        is_copy = self.test.is_among(self.train) & (not self.rows_repeat)
        test = self.test if keep else self.test.where(~is_copy)
        return dataclasses.replace(self, test=test, copies=int(is_copy.sum()))


def split_into_tasks(
    num_classes: int, base_classes: int, increment: int | tuple[int, ...] | Literal["all"]
) -> tuple[Task, ...]:
    """Puts `base_classes` in the first task, and `increment` in each later one or in turn."""
    if increment == "all":
        increment = num_classes
    if isinstance(increment, tuple):
        edges = sorted({0, *itertools.accumulate(increment, initial=base_classes)})
        if edges[-1] != num_classes:
            other_way = f", or give --max-classes {edges[-1]}" if edges[-1] < num_classes else ""
            raise ExperimentError(
                f"The tasks of --increment hold {edges[-1]} classes, but {num_classes} are in use. "
                f"Change it{other_way}."
            )
    else:
        name = "--base-classes" if base_classes else "--increment"
        first = base_classes or increment
        if first > num_classes:
            raise ExperimentError(
                f"{name} {first} is more than the {num_classes} classes in use. "
                f"Choose {num_classes} or fewer."
            )
        edges = [0, *range(first, num_classes, increment), num_classes]
    return tuple(Task(number, *span) for number, span in enumerate(itertools.pairwise(edges)))


def default_increment(num_classes: int, base_classes: int, least: int | None = None) -> int:
    """Returns the smallest increment from `least` up that leaves no last task of one class."""
    rest = num_classes - base_classes
    increment = least or max(2, num_classes // 10)
    while increment <= rest and rest % increment == 1:
        increment += 1
    return min(num_classes, increment)


def build_stream(dataset: Dataset, options: StreamOptions) -> TaskStream:
    stream = dataclasses.replace(_whole_stream(dataset, options), rows_repeat=dataset.rows_repeat)
    if options.validation:
        stream = _with_validation_split(stream, options.validation)
    if options.shots:  # Only now, so that validation takes none of the few images.
        stream = _with_few_shots(stream, options.shots)
    return stream


def _with_few_shots(stream: TaskStream, shots: int) -> TaskStream:
    if len(stream.tasks) < 2:
        raise ExperimentError(
            "--shots is for the tasks after the first, and there are none. Give --base-classes and "
            "--increment."
        )
    labels = stream.train.labels
    rank_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
    is_kept = (labels < stream.tasks[0].stop) | (rank_in_class < shots)
    return dataclasses.replace(stream, train=stream.train.where(is_kept), is_few_shot=True)


def _with_validation_split(stream: TaskStream, share: float) -> TaskStream:
    labels = stream.train.labels
    sides = hold_out(labels, share, seed=0)
    train, held = (stream.train.subset(side, labels[side]) for side in sides)
    if not all(len(held.between(task.start, task.stop)) for task in stream.tasks):
        raise ExperimentError("A validation split needs two training images of a class. Add some.")
    return dataclasses.replace(stream, train=train, test=held)


def _whole_stream(dataset: Dataset, options: StreamOptions) -> TaskStream:
    assert dataset.test is not None
    wanted = SORTED if options.setting == "dil" else options.class_order
    order = ordered_labels(dataset.class_names, wanted, options.order_seed)
    if options.max_classes is not None and options.max_classes > len(order):
        raise ExperimentError(
            f"--max-classes {options.max_classes} is more than the {len(order)} classes there are. "
            f"Choose {len(order)} or fewer."
        )
    if options.setting == "dil":
        return _domain_stream(dataset, options)
    order = order[: options.max_classes]
    absent = np.setdiff1d(order, dataset.train.labels)
    if len(absent):
        name = dataset.class_names[absent[0]]
        raise ExperimentError(f"Class {name!r} has no training image. Add one.")
    return TaskStream(
        class_order=tuple(order.tolist()),
        class_names=tuple(dataset.class_names[label] for label in order),
        tasks=split_into_tasks(len(order), options.base_classes, options.increment),
        train=_relabel(
            dataset.train, [dataset.train.between(c, c + 1) for c in order], options.train_per_class
        ),
        test=_relabel(
            dataset.test, [dataset.test.between(c, c + 1) for c in order], options.test_per_class
        ),
        classes=np.arange(len(order)),
    )


def _domain_stream(dataset: Dataset, options: StreamOptions) -> TaskStream:
    """Makes a task of each domain, with a label of its own for each class that occurs in it."""
    assert dataset.test is not None
    domains = dataset.domains
    if domains is None:
        raise ExperimentError(
            "--setting dil needs data with domains: DIR/<domain>/<class>/<image>, with or without "
            "train and test folders, or the list files DIR/<domain>_{train,test}.txt."
        )
    names = options.domains or domains.names
    if not set(names) <= set(domains.names) or len(set(names)) < len(names):
        raise ExperimentError(f"--domains must be some of {','.join(domains.names)}, once each.")
    order = range(len(dataset.class_names))[: options.max_classes]

    # Both splits as one, so that an image can change sides.
    both = Split.join(dataset.train, dataset.test)
    offset = len(dataset.train)
    train = []
    test = []
    classes: list[int] = []
    tasks = []
    borrowed = 0
    for number, name in enumerate(names):
        domain = domains.names.index(name)
        start = len(classes)
        in_train = domains.train == domain
        in_test = domains.test == domain
        for label in order:
            kept = np.flatnonzero(in_train & (dataset.train.labels == label))
            held = offset + np.flatnonzero(in_test & (dataset.test.labels == label))
            # As DUCT's authors do for DomainNet's painted t-shirts.
            if len(held) and not len(kept):
                kept = held[:1]
                held = held[1:]
                borrowed = borrowed + 1
            if len(kept):
                train.append(kept)
                test.append(held)
                classes.append(label)
        if dataset.test and not sum(map(len, test[start:])):
            raise ExperimentError(f"Domain {name!r} has no test image. Leave it out of --domains.")
        tasks.append(Task(number, start, len(classes)))
    return TaskStream(
        class_order=tuple(order),
        class_names=dataset.class_names[: len(order)],
        tasks=tuple(tasks),
        train=_relabel(both, train, options.train_per_class),
        test=_relabel(both, test, options.test_per_class),
        classes=np.array(classes),
        borrowed=borrowed,
        domains=names,
    )


def _relabel(split: Split, members: list[np.ndarray], per_class: int | None) -> Split:
    """Gives the i-th group of examples label i."""
    members = [indices[:per_class] for indices in members]
    labels = np.repeat(np.arange(len(members)), [len(indices) for indices in members])
    return split.subset(np.concatenate(members), labels)
