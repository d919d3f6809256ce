"""Makes the tasks with which new data continues an earlier run."""

import dataclasses
from typing import NamedTuple

import numpy as np

from cflat_jax.config.schema import Values
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.later import continued
from cflat_jax.data.reading import Reading
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.stream import StreamOptions, TaskStream, build_stream, default_increment
from cflat_jax.errors import ExperimentError, some_of
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.old_tests import old_tests
from cflat_jax.options import describe, pick
from cflat_jax.paths import user_path


class Tasks(NamedTuple):
    """A data set, divided into tasks."""

    values: Values
    """The options so far, with those that the tasks have settled."""
    dataset: Dataset
    stream: TaskStream
    reading: Reading | None = None
    """Set if the images had to be read to divide them."""


def later_tasks(earlier: Earlier, values: Values, given: Values, dataset: Dataset) -> Tasks:
    """`values` are the earlier run's options under those `given`."""
    values = dict(values)
    source = pick(SourceOptions, values)
    by_domain = values["setting"] == "dil"
    if by_domain and dataset.domains is None:
        dataset = dataset.as_one_domain(_domain_name(source, earlier))

    undivided = pick(StreamOptions, values | {"increment": 1, "base_classes": 0})
    new = build_stream(dataset, undivided)
    reading = earlier.read([new.train, new.test], source, given.get("pixel_range"))
    new = dataclasses.replace(new, train=reading.splits[0], test=reading.splits[1])

    known = earlier.known
    base_classes = values.get("base_classes", 0)
    if "increment" not in given:
        added = sum(known.spelling(name) not in known.names for name in new.class_names)
        last_increment = np.ravel(values.get("increment", 0))[-1].item()
        values["increment"] = default_increment(max(added, 1), base_classes, last_increment)
    protocol = None if by_domain else (base_classes, values["increment"])
    tests = old_tests(earlier, undivided.test_per_class)
    stream = continued(known, new, earlier.learned.exemplars, tests, protocol)
    _refuse_known_classes(earlier, stream)

    values |= earlier.run.method.room_for(len(stream.tasks), values)
    return Tasks(values, dataset, stream, reading)


def _domain_name(source: SourceOptions, earlier: Earlier) -> str:
    """Data without domains is a single one, which is named after its folder."""
    name = user_path(source.data).resolve().name if isinstance(source.data, str) else None
    return name or f"domain {len(earlier.run.seen) + 1}"


def _refuse_known_classes(earlier: Earlier, stream: TaskStream) -> None:
    run = earlier.run
    labels = np.unique(stream.train.labels[stream.revisited])
    names = some_of([earlier.known.names[label] for label in labels])
    if names and run.method.learns_later != "any classes":
        raise ExperimentError(
            f"{describe(run.manifest.config['method'])} cannot add images to classes that it "
            f"knows: {names}. Take them out of --data."
        )
    if not all(stream.earlier_counts.get(label) for label in labels):
        raise ExperimentError(
            f"{run.folder} does not say how many images it has seen of {names}. Take them out of "
            "--data; or give the first run its own data as --old-data."
        )
