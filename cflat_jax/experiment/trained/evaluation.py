"""Tests a saved model on labelled images."""

import functools
import os
from typing import Any

import numpy as np

from cflat_jax.data.later import Known
from cflat_jax.data.images.pixels import settle
from cflat_jax.data.reading import each_image, read_through
from cflat_jax.data.sources import SourceOptions, open_dataset
from cflat_jax.data.images.views import centre_on_host
from cflat_jax.errors import ExperimentError, some_of
from cflat_jax.config.schema import check_group
from cflat_jax.experiment.metrics import percent
from cflat_jax.experiment.trained.model import Model
from cflat_jax.paths import user_path
from cflat_jax.report import formats, plots
from cflat_jax.report.tables import evaluation_table
from cflat_jax.storage.results import By, Evaluation, checked_by
from cflat_jax.storage import folder
from cflat_jax.storage.learned import Learned

CONFUSION_NAME = "confusion.png"


def evaluate(
    model: Model,
    data: Any,
    *,
    by: By = "classifier",
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Evaluation:
    """Accuracy overall and by class, on the test split; without one, on what was not trained on.

    Args:
        model: From `load`.
        data: As for `run`. Classes are matched by name, and those that the model lacks left out.
        by: The classifier, or the nearest mean of the exemplars.
        out: A folder for `evaluation.json`, `classes.csv` and `confusion.png`.
        **options: `data_dir`, `layout` and `pixel_range`, as for `run`.
    """
    for name in options.keys() - {"data_dir", "layout", "pixel_range"}:
        raise ExperimentError(f"evaluate has no option {name!r}.")
    manifest, progress, output = model._manifest, model._progress, checked_by(by)
    source = check_group(SourceOptions, options | {"data": data})
    dataset = open_dataset(source, progress, by_domain=bool(manifest.domains))
    learned = None if dataset.test else Learned.load(model._folder)
    known = Known((), manifest.label_names, [], learned.trained if learned else [], [])
    columns = {name: column for column, name in enumerate(model.class_names)}
    targets = np.array([columns.get(known.spelling(name), -1) for name in dataset.class_names])
    unknown = [name for name, at in zip(dataset.class_names, targets, strict=True) if at < 0]
    notes = [f"The model lacks these classes, so they are left out: {some_of(unknown)}."] * bool(
        unknown
    )

    split = dataset.test or dataset.train
    rows = np.flatnonzero(targets[split.labels] >= 0)
    scale_for = functools.partial(settle, given=source.pixel_range, earlier=manifest.scale)
    split = split.subset(rows, targets[split.labels[rows]])
    (split,) = read_through([split], scale_for, source.image_cache * 2**20, progress).splits
    rows = np.flatnonzero(~known.among(known.trained, split, model.class_names))
    if len(rows) < len(split):
        notes.append(f"{len(split) - len(rows):,} images that the run trained on are left out.")
    if not (dataset.test or learned):
        notes.append("The data has no test split, so any images that were trained on count too.")
    if not len(rows):
        raise ExperimentError(" ".join(["No image of --data is left to test on.", *notes]))

    pipeline = manifest.pipeline
    squares = each_image(lambda at: centre_on_host(split.image(rows[at]), pipeline), len(rows))
    labels, predicted = split.labels[rows], model._rows(output, squares).argmax(1)
    confusion = np.zeros((len(columns), len(columns)), int)
    np.add.at(confusion, (labels, predicted), 1)
    evaluation = Evaluation(
        by=by,
        accuracy=percent(labels == predicted),
        class_names=model.class_names,
        class_accuracy=[percent(predicted[labels == c] == c) for c in columns.values()],
        confusion=confusion.tolist(),
        notes=[*notes, *dataset.notes],
    )
    if out is not None:
        (target := user_path(out)).mkdir(parents=True, exist_ok=True)
        folder.save(target, evaluation)
        table = formats.comma_separated(evaluation_table(evaluation))
        folder.write(target / "classes.csv", table.encode())
        folder.write(target / CONFUSION_NAME, plots.png(plots.confusion_figure(evaluation)))
    return evaluation
