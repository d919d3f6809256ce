"""Takes a finished run through further tasks."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cflat_jax.backends.devices import is_first_host
from cflat_jax.data.later import continued
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.data.stream import StreamOptions, TaskStream, build_stream, default_increment
from cflat_jax.errors import ExperimentError, some_of
from cflat_jax.config.schema import check_options, pick
from cflat_jax.config.defaults import resolve
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.notes import announce
from cflat_jax.experiment.planning.plan import Plan, on_backend, refuse_lone_classes
from cflat_jax.config.presets import Preset, override
from cflat_jax.experiment.resuming import Asked, merge
from cflat_jax.experiment.runner import execute
from cflat_jax.experiment.trained.saved_run import SavedRun, blank_variables
from cflat_jax.methods import is_method
from cflat_jax.models.backbones import BackboneSource, Pretrained
from cflat_jax.models.own import is_own
from cflat_jax.options import describe
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage.results import Results
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.manifest import Manifest


def learn(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    old_data: Any = None,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Results:
    """Takes a finished run through the classes or domains of new data, as a new run.

    Args:
        run: The finished run's folder, which is only read.
        out: The new run's folder. Once finished, it needs neither `run` nor any image.
        old_data: The earlier data, if it has moved; or any test images of the known classes.
        progress: Whether to show progress on standard error.
        callback: Gets each row of the curves as a dictionary, after an epoch or a task.
        **options: `data`, and any other options of `run`, which replace the finished run's. A
            method, backbone or optimizer of your own has to be passed again.
    """
    if out is not None and user_path(out).resolve().is_relative_to(user_path(run).resolve()):
        raise ExperimentError(f"{run} is to stay as it is. Choose an --out outside it.")
    asked = merge(Manifest, out, options.pop("preset", None), options, callback)
    if asked.settled and (saved := asked.output.saved(Manifest)) and saved.continues is None:
        raise ExperimentError(f"{out} holds a run that continues no other. Choose another --out.")
    return go_on(run, old_data, asked, Progress(progress and is_first_host()))


def go_on(run: str | os.PathLike[str], old_data: Any, asked: Asked, progress: Progress) -> Results:
    output, options = asked.output, asked.options
    if finished := output.saved(Results):
        progress.note(f"{output.folder} is finished already")
        return finished
    if asked.preset is not None:
        raise ExperimentError("Later tasks take their run's options, and flags; not a --preset.")
    if "data" not in options:
        raise ExperimentError("Give the new images as --data.")
    if old_data is None and (saved := output.saved(Manifest)) and saved.continues:
        old_data = saved.continues.old_data
    method, backbone = options.get("method"), options.get("backbone")
    own = method if is_method(method) else None, backbone if is_own(backbone) else None
    earlier = Earlier(SavedRun.open(run, *own, progress), old_data, progress)
    plan = _plan(earlier, check_options(options), asked.settled)
    with output.claimed():
        announce([plan], progress)
        return execute(plan, output, progress)


def _plan(earlier: Earlier, given: dict[str, Any], settled: Mapping[str, Any]) -> Plan:
    run = earlier.run
    values = check_options(override(earlier.inherited(given), given) | dict(settled) | given)
    source, by_domain = pick(SourceOptions, values), values["setting"] == "dil"
    dataset = load_dataset(source, earlier.progress, by_domain)
    if by_domain and dataset.domains is None:
        name = user_path(source.data).resolve().name if isinstance(source.data, str) else None
        dataset = dataset.as_one_domain(name or f"domain {len(run.seen) + 1}")
    whole = pick(StreamOptions, values | {"increment": 1, "base_classes": 0})
    new = build_stream(dataset, whole)
    reading = earlier.read(new.train, new.test, source=source, pixel_range=given.get("pixel_range"))
    new = dataclasses.replace(new, train=reading.splits[0], test=reading.splits[1])

    known, base = earlier.known, values.get("base_classes", 0)
    added = sum(known.spelling(name) not in known.names for name in new.class_names)
    if "increment" not in given:
        least = np.ravel(values.get("increment", 0))[-1].item()
        values["increment"] = default_increment(max(added, 1), base, least)
    protocol = None if by_domain else (base, values["increment"])
    old_tests = list(earlier.old_tests(whole.test_per_class))
    stream = continued(known, new, earlier.learned.exemplars, old_tests, protocol)
    _refuse_known_classes(earlier, stream)

    values |= run.method.room_for(len(stream.tasks), values)
    config, backbone = resolve(values, dataset, stream, lambda _: _its_backbone(run))
    backbone, backend, method = on_backend(config, stream, backbone)
    refuse_lone_classes(method, config, stream)
    return Plan(given, Preset(""), config, dataset, stream, reading, backbone, backend, earlier)


def _its_backbone(run: SavedRun) -> BackboneSource:
    """The weights are in the state, so these only have to have their shapes."""
    manifest = run.manifest
    if manifest.weights_sha256 is None:
        return BackboneSource(run.method.backbone)
    variables = blank_variables(run.method, manifest.pipeline.image_size)
    return BackboneSource(run.method.backbone, Pretrained(variables, manifest.weights_sha256))


def _refuse_known_classes(earlier: Earlier, stream: TaskStream) -> None:
    method, labels = earlier.run.method, np.unique(stream.train.labels[stream.revisited])
    names = some_of([earlier.known.names[label] for label in labels])
    if names and method.learns_later != "any classes":
        raise ExperimentError(
            f"{describe(earlier.run.manifest.config['method'])} cannot add images to classes that "
            f"it knows: {names}. Take them out of --data."
        )
    counts = dict(enumerate(map(len, earlier.known.trained)))
    if not all(counts.get(label) for label in labels):
        raise ExperimentError(
            f"{earlier.run.folder} does not say how many images it has seen of {names}. Take them "
            "out of --data; or, for a run of format 1, give its data as --old-data."
        )
