"""Makes the tasks with which new data continues an earlier run."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from cflat_jax.config.protocols import is_online
from cflat_jax.config.schema import Values
from cflat_jax.data.changes import survey
from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.inputs import refuse_other_kind
from cflat_jax.data.later import continued
from cflat_jax.data.reading import Reading
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.stream import (
    StreamOptions,
    TaskStream,
    build_stream,
    default_increment,
    split_into_tasks,
)
from cflat_jax.errors import ExperimentError, some_of
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.old_tests import old_tests
from cflat_jax.experiment.planning.revision import Revision, revised
from cflat_jax.options import OWN_PREFIX, pick
from cflat_jax.paths import user_path


class Tasks(NamedTuple):
    """A data set, divided into tasks."""

    values: Values
    """The options so far, with those that the tasks have settled."""
    dataset: Dataset
    stream: TaskStream
    reading: Reading | None = None
    """Set if the images had to be read to divide them."""
    revision: Revision | None = None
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

    undivided = pick(StreamOptions, values | {"increment": 1, "base_classes": 0})
    new = TaskStream.empty()
    if dataset.train:
        refuse_other_kind(earlier.run.manifest.config.get("vector_size"), dataset.vector_size)
        new = build_stream(dataset, undivided)
    reading = earlier.read([new.train, new.test], source, given.get("pixel_range"))
    new = dataclasses.replace(new, train=reading.splits[0], test=reading.splits[1])

    images = Split.join(new.train, new.test)
    names = [new.class_names[index] for index in new.classes]
    known = earlier.known.without(earlier.names_to_forget)
    found = survey(known, images, names, is_test=np.arange(len(images)) >= len(new.train))
    revision = revised(earlier, found, images)

    if "increment" not in given:
        values["increment"] = _next_increment(values, len(found.changes.new_classes))
    sizes = None if by_domain else functools.partial(_task_sizes, values)
    tests = old_tests(earlier, found.known, undivided.test_per_class)
    stream = continued(found, new, revision.learned.exemplars, tests, sizes)
    if stream.new_tasks:
        _refuse_what_it_cannot_learn(earlier, stream)

    values |= earlier.run.method.room_for(len(stream.tasks), values)
    return Tasks(values, dataset, stream, reading, revision)


def _domain_name(source: SourceOptions, earlier: Earlier) -> str:
    """Data without domains is a single one, which is named after its folder."""
    name = user_path(source.data).resolve().name if isinstance(source.data, str) else None
    return name or f"domain {len(earlier.run.seen) + 1}"


def _next_increment(values: Values, new_classes: int) -> Any:
    last = np.ravel(values.get("increment", 0))[-1].item()
    if last == "all" or (last and not new_classes):
        return last
    return default_increment(max(new_classes, 1), values.get("base_classes", 0), last)


def _task_sizes(values: Values, new_classes: int) -> list[int]:
    tasks = split_into_tasks(new_classes, values.get("base_classes", 0), values["increment"])
    return [task.stop - task.start for task in tasks]


def _refuse_what_it_cannot_learn(earlier: Earlier, stream: TaskStream) -> None:
    run = earlier.run
    method = run.manifest.config["method"].removeprefix(OWN_PREFIX)
    if run.method.learns_later is None:
        raise ExperimentError(f"{method} cannot learn later, unless it sets `learns_later`.")
    labels = np.unique(stream.train.labels[stream.revisited])
    names = some_of([str(stream.label_names[label]) for label in labels])
    if names and run.method.learns_later != "any classes":
        raise ExperimentError(
            f"{method} cannot add images to classes that it knows: {names}. Take them out of "
            "--data."
        )
    counts = dict(enumerate(map(len, earlier.known.trained)))
    if not all(counts.get(label) for label in labels):
        raise ExperimentError(
            f"{run.folder} does not say how many images it has seen of {names}. Take them out of "
            "--data; or give the first run its own data as --old-data."
        )
