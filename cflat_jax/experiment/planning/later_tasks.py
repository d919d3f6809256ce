"""Makes the tasks with which new data continues an earlier run."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from cflat_jax.config.protocols import is_online
from cflat_jax.config.schema import Values
from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.editing import Edit, Rules, edited
from cflat_jax.data.later import continued
from cflat_jax.data.names import Spellings
from cflat_jax.data.reading import Reading
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.stream import (
    StreamOptions,
    TaskStream,
    build_stream,
    default_increment,
    split_into_tasks,
)
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.old_tests import old_tests
from cflat_jax.methods import Method
from cflat_jax.methods.core.abilities import Forgets, LearnsLater, its
from cflat_jax.methods.core.bank import WithBank, bank_of
from cflat_jax.options import OWN_PREFIX, pick
from cflat_jax.paths import user_path
from cflat_jax.storage.old_formats.images import with_exemplars_traced
from cflat_jax.wording import some_of


class Tasks(NamedTuple):
    """A data set, divided into tasks."""

    values: Values
    """The options so far, with those that the tasks have settled."""
    dataset: Dataset
    stream: TaskStream
    reading: Reading | None = None
    """Set if the images had to be read to divide them."""
    edit: Edit | None = None
    """What the data changes in an earlier run."""


def later_tasks(earlier: Earlier, values: Values, given: Values, dataset: Dataset) -> Tasks:
    """`values` are the earlier run's options under those `given`. To forget, no data is given."""
    if is_online(given) or given.get("shots"):
        raise ExperimentError(
            "--online and --shots are protocols of a single run. For few images of each later "
            "class, give --train-per-class."
        )
    values = {
        "keep_copies": dataset.is_published,
        "data": earlier.run.manifest.config["data"],
        **values,
    }
    source = pick(SourceOptions, values)
    by_domain = values["setting"] == "dil"
    if by_domain and dataset.domains is None:
        dataset = dataset.as_one_domain(_domain_name(source, earlier))

    manifest = earlier.run.manifest
    undivided = pick(StreamOptions, values | {"increment": 1, "base_classes": 0})
    new = dataclasses.replace(TaskStream.empty(), rows_repeat=bool(manifest.rows_repeat))
    if dataset.train:
        dataset = manifest.fitting(dataset)
        new = build_stream(dataset, undivided)
    new, left_out = _without(new, earlier.forgotten)
    reading = earlier.read([new.train, new.test], source, given.get("pixel_range"))
    new = dataclasses.replace(new, train=reading.splits[0], test=reading.splits[1])
    holds_out = bool(undivided.validation) or (dataset.was_split and bool(dataset.test))
    edit = _edited(earlier, new, holds_out, left_out)

    if "increment" not in given:
        values["increment"] = _next_increment(values, len(edit.changes.new_classes))
    method = earlier.run.method
    sizes = None if by_domain else functools.partial(_task_sizes, values, method)
    has_old_tests = earlier.old_data is not None or not earlier.sync
    tests = old_tests(earlier, edit.table, undivided.test_per_class) if has_old_tests else []
    stream = continued(edit, method.tasks, new, tests, sizes)
    if edit.changes.forgotten and len(stream.class_names) < 2:
        raise ExperimentError("Fewer than two classes would be left. Keep two at least.")
    if stream.new_tasks or len(stream.revisited):
        _refuse_what_it_cannot_learn(earlier, stream)

    values |= its(method, LearnsLater).room_for(len(stream.tasks), values)
    return Tasks(values, dataset, stream, reading, edit)


def _without(stream: TaskStream, names: list[str]) -> tuple[TaskStream, list[str]]:
    """Leaves out the images of these classes, and returns those that it had."""
    spelled = [*map(Spellings(names).of, map(str, stream.label_names))]
    is_kept = ~np.isin(spelled, names)
    train, test = (split.where(is_kept[split.labels]) for split in (stream.train, stream.test))
    return dataclasses.replace(stream, train=train, test=test), sorted({*spelled} & {*names})


def _edited(earlier: Earlier, new: TaskStream, holds_out: bool, left_out: list[str]) -> Edit:
    """`holds_out` says that we have chosen the test images, rather than the user."""
    run = earlier.run
    images = Split.join(new.train, new.test)
    table = with_exemplars_traced(earlier.table, images, run.manifest.pipeline.shape)
    forgetting = its(run.method, Forgets)
    is_exact = [forgetting.forgets_exactly(run.state, label) for label in range(len(table.names))]
    unlearns = np.array(is_exact) & (
        isinstance(run.method, WithBank) and bank_of(run.state).is_whole
    )
    # An image may change sides only if the model then knows nothing of it.
    may_change_sides = new.rows_repeat or (earlier.sync and bool(unlearns.all()))
    rules = Rules(
        forget=earlier.names_to_forget,
        sync=earlier.sync,
        follows_sides=may_change_sides and not holds_out,
        rows_repeat=new.rows_repeat,
    )
    is_test = np.arange(len(images)) >= len(new.train)
    edit = edited(table, images, [*map(str, new.label_names)], is_test, rules)

    is_forgotten = np.array([name in edit.changes.forgotten for name in table.names])
    traces = itertools.compress(table.names, is_forgotten & ~np.array(is_exact))
    labels = edit.removed.trained.labels
    changes = dataclasses.replace(
        edit.changes,
        still_in_weights=[*dict.fromkeys(filter(None, traces))],
        not_unlearned=int((~unlearns[labels] & ~is_forgotten[labels]).sum()),
        stays_forgotten=left_out,
    )
    return edit._replace(changes=changes)


def _domain_name(source: SourceOptions, earlier: Earlier) -> str:
    """Data without domains is a single one, which is named after its folder."""
    name = user_path(source.data).resolve().name if isinstance(source.data, str) else None
    return name or f"domain {len(earlier.run.seen) + 1}"


def _next_increment(values: Values, new_classes: int) -> Any:
    last = np.ravel(values.get("increment", 0))[-1].item()
    if last == "all" or (last and not new_classes):
        return last
    return default_increment(max(new_classes, 1), values.get("base_classes", 0), last)


def _task_sizes(values: Values, method: Method, new_classes: int) -> list[int]:
    if not new_classes:  # A method with a bank is fitted again in any case.
        return [] if isinstance(method, WithBank) else [0]
    tasks = split_into_tasks(new_classes, values.get("base_classes", 0), values["increment"])
    return [task.stop - task.start for task in tasks]


def _refuse_what_it_cannot_learn(earlier: Earlier, stream: TaskStream) -> None:
    run = earlier.run
    method = run.manifest.config["method"].removeprefix(OWN_PREFIX)
    learns = its(run.method, LearnsLater).learns_later
    if learns is None:
        raise ExperimentError(f"{method} cannot learn later, unless it sets `learns_later`.")
    labels = np.unique(stream.train.labels[stream.revisited])
    names = some_of([str(stream.label_names[label]) for label in labels])
    if names and learns != "any classes":
        raise ExperimentError(
            f"{method} cannot add images to classes that it knows: {names}. Take them out of "
            "--data."
        )
    if not np.isin(labels, earlier.table.trained.labels).all():
        raise ExperimentError(
            f"{run.folder} does not say how many images it has seen of {names}. Take them out of "
            "--data; or give the first run its own data as --old-data."
        )
