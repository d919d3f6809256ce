"""Tests a saved model on labelled images."""

import os
from typing import Any

import numpy as np

from cflat_jax.config.checking import check_group
from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.images.views import centre_on_host
from cflat_jax.data.later import Known
from cflat_jax.data.reading import each_image, read_through
from cflat_jax.data.sources import SourceOptions, open_dataset
from cflat_jax.errors import ExperimentError, some_of
from cflat_jax.experiment.metrics import percent
from cflat_jax.experiment.trained.model import Model
from cflat_jax.paths import user_path
from cflat_jax.report import formats, plots
from cflat_jax.report.tables import evaluation_table
from cflat_jax.storage import learned, products
from cflat_jax.storage.results import By, Evaluation, checked_by

CONFUSION_NAME = "confusion.png"


def evaluate(
    model: Model,
    data: Any,
    *,
    by: By = "classifier",
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Evaluation:
    """Measures accuracy on the test split; without one, on the images that were not trained on.

    Args:
        model: What `load` returns.
        data: As for `run`. Classes are matched by name, and those that the model lacks left out.
        by: The classifier, or the nearest mean of the exemplars.
        out: A folder for `evaluation.json`, `classes.csv` and `confusion.png`.
        **options: `data_dir`, `layout` and `pixel_range`, as for `run`.
    """
    for name in options:
        if name not in ("data_dir", "layout", "pixel_range"):
            raise ExperimentError(f"evaluate has no option {name!r}.")
    output = checked_by(by)
    manifest = model._run.manifest
    source = check_group(SourceOptions, options | {"data": data})
    dataset = open_dataset(source, model._progress, by_domain=bool(manifest.domains))
    split, notes = _test_images(model, dataset, source)

    pipeline = manifest.pipeline
    squares = each_image(lambda index: centre_on_host(split.image(index), pipeline), len(split))
    predicted = model._rows(output, squares).argmax(1)
    classes = range(len(model.class_names))
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (split.labels, predicted), 1)
    evaluation = Evaluation(
        by=by,
        accuracy=percent(split.labels == predicted),
        class_names=model.class_names,
        class_accuracy=[percent(predicted[split.labels == c] == c) for c in classes],
        confusion=confusion.tolist(),
        notes=[*notes, *dataset.notes],
    )
    if out is not None:
        products.write(user_path(out), "evaluation", _files(evaluation))
    return evaluation


def _test_images(model: Model, dataset: Dataset, source: SourceOptions) -> tuple[Split, list[str]]:
    """Returns the images to score, labelled by the model's columns, and notes on the others."""
    run = model._run
    notes = []
    trained = []
    if not dataset.test and run.keeps_images:
        trained = learned.Learned.load(run.folder).trained
    known = Known((), run.manifest.label_names, [], trained, [])
    columns = {name: column for column, name in enumerate(model.class_names)}
    targets = np.array([columns.get(known.spelling(name), -1) for name in dataset.class_names])
    unknown = [name for name, at in zip(dataset.class_names, targets, strict=True) if at < 0]
    if unknown:
        notes.append(f"The model lacks these classes, so they are left out: {some_of(unknown)}.")

    split = dataset.test or dataset.train
    rows = np.flatnonzero(targets[split.labels] >= 0)
    split = split.subset(rows, targets[split.labels[rows]])
    (split,) = read_through(
        [split], source.cache_bytes, model._progress, source.pixel_range, run.manifest.scale
    ).splits
    rows = np.flatnonzero(~known.among(known.trained, split, model.class_names))
    if len(rows) < len(split):
        notes.append(f"{len(split) - len(rows):,} images that the run trained on are left out.")
    if not (dataset.test or trained):
        notes.append(
            f"The data has no test split, and no {learned.FILE_NAME} of the run lists its images, "
            "so any that were trained on count too."
        )
    if not len(rows):
        raise ExperimentError(" ".join(["No image of --data is left to test on.", *notes]))
    return split.subset(rows, split.labels[rows]), notes


def _files(evaluation: Evaluation) -> dict[str, bytes]:
    return {
        Evaluation.file_name: evaluation.to_json(),
        "classes.csv": formats.comma_separated(evaluation_table(evaluation)).encode(),
        CONFUSION_NAME: plots.png(plots.confusion_figure(evaluation)),
    }
