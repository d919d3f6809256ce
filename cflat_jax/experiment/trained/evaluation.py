"""Tests a saved model on labelled images."""

import os
from typing import Any

import numpy as np

from cflat_jax.config.checking import check_group
from cflat_jax.config.presets import recognised
from cflat_jax.data.dataset import Dataset, Split, place_of
from cflat_jax.data.inputs import test_view
from cflat_jax.data.names import Spellings
from cflat_jax.data.reading import each_image, read_through
from cflat_jax.data.sources import SourceOptions, open_dataset
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.calibration import calibration_error
from cflat_jax.experiment.metrics import percent
from cflat_jax.experiment.trained.decisions import Predictions, strictness_of
from cflat_jax.experiment.trained.model import Model
from cflat_jax.paths import user_path
from cflat_jax.report import formats, plots
from cflat_jax.report.cells import Number, Table
from cflat_jax.report.style import png
from cflat_jax.report.tables import evaluation_table
from cflat_jax.storage import learned, products
from cflat_jax.storage.results import By, Evaluation, Suspect
from cflat_jax.wording import some_of

CONFUSION_NAME = "confusion.png"
IMAGES_NAME = "images.csv"
_UNKNOWN = -1


def evaluate(
    model: Model,
    data: Any,
    *,
    by: By | None = None,
    reject: bool | float = True,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Evaluation:
    """Measures accuracy and calibration on the test split, or without one on all the data.

    Images that the run trained on are left out.

    Args:
        model: What `load` returns.
        data: As for `run`. Classes are matched by name. Those that the model lacks only show how
            well it tells unknown images.
        by: The classifier or the nearest mean. By default, the model's own way.
        reject: The strictness with which it tells unknown images, as for `Model.predict`.
        out: A folder for `evaluation.json`, `classes.csv`, `confusion.png`, and `images.csv`, which
            has a row for each image.
        **options: `data_dir`, `layout`, `pixel_range` and `skip_unreadable`, as for `run`.
    """
    for name in options:
        if name not in ("data_dir", "layout", "pixel_range", "skip_unreadable"):
            raise ExperimentError(f"evaluate has no option {name!r}.")
    decider = model._decider
    way = decider.way(by)
    strictness = strictness_of(reject)
    if not isinstance(reject, bool):
        decider.require_threshold(way, strictness)
    manifest = model._run.manifest
    has_twins = Spellings(model.class_names).has_twins
    source = check_group(SourceOptions, options | {"data": data, "exact_names": has_twins})
    dataset = recognised(open_dataset(source, model._progress, by_domain=bool(manifest.domains)))
    dataset = manifest.fitting(dataset)
    can_reject = decider.thresholds(way, strictness) is not None and decider.tasks is None
    split, names, notes = _test_images(model, dataset, source, can_reject)

    inputs = manifest.pipeline
    views = each_image(lambda index: test_view(split.image(index), inputs), len(split))
    allowed = np.ones(len(model.class_names), bool)
    if decider.tasks is not None:
        allowed = decider.tasks[split.labels, None] == decider.tasks
        notes.append("Each image is scored within its own task, as in the run.")
    predictions = model._decided(views, way, allowed, strictness)
    evaluation = Evaluation(
        by=way,
        class_names=model.class_names,
        notes=[*notes, *dataset.notes],
        mistakes=_mistakes(model, split, predictions),
        **_accuracy(predictions, split.labels),
        **_trust(predictions, split.labels),
    )
    if out is not None:
        images = _each_image(model, split, names, predictions)
        products.write(user_path(out), "evaluation", _files(evaluation, images))
    return evaluation


def _confidence(predictions: Predictions) -> list[float | None]:
    if predictions.probabilities is None:
        return [None] * len(predictions.scores)
    return predictions.probabilities.max(1).round(4).tolist()


def _mistakes(model: Model, split: Split, predictions: Predictions) -> list[Suspect]:
    assert split.fingerprints is not None
    predicted = predictions.scores.argmax(1)
    confidence = _confidence(predictions)
    mistakes = [
        Suspect(
            path=place_of(split.origins[row]),
            filed_as=model.class_names[split.labels[row]],
            other_class=model.class_names[predicted[row]],
            probability=confidence[row],
            fingerprint=int(split.fingerprints[row]),
        )
        for row in np.flatnonzero((split.labels != _UNKNOWN) & (split.labels != predicted))
    ]
    return sorted(mistakes, key=lambda mistake: -(mistake.probability or 0))


def _each_image(model: Model, split: Split, names: list[str], predictions: Predictions) -> Table:
    """`names` are the images' classes, as the data spells them."""
    predicted = predictions.scores.argmax(1)
    is_known = predictions.is_known
    rows = [
        [
            place_of(split.origins[row]),
            names[row],
            model.class_names[predicted[row]],
            Number(probability, ".4f"),
            str(predicted[row] == split.labels[row]).lower(),
            "" if is_known is None else str(not is_known[row]).lower(),
        ]
        for row, probability in enumerate(_confidence(predictions))
    ]
    head = ["path", "class", "predicted", "probability", "is_correct", "is_unknown"]
    return Table("images", "Each image", head, rows)


def _accuracy(predictions: Predictions, labels: np.ndarray) -> dict[str, Any]:
    predicted = predictions.scores.argmax(1)[labels != _UNKNOWN]
    labels = labels[labels != _UNKNOWN]
    classes = range(predictions.scores.shape[1])
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (labels, predicted), 1)
    return {
        "accuracy": percent(labels == predicted),
        "class_accuracy": [percent(predicted[labels == c] == c) for c in classes],
        "confusion": confusion.tolist(),
    }


def _trust(predictions: Predictions, labels: np.ndarray) -> dict[str, Any]:
    """Returns those figures about probabilities and unknown images that the model allows."""
    figures = {}
    known = labels != _UNKNOWN
    if predictions.probabilities is not None:
        confidence = predictions.probabilities.max(1)[known]
        is_correct = (predictions.scores.argmax(1) == labels)[known]
        figures["confidence"] = percent(confidence)
        figures["calibration_error"] = calibration_error(confidence, is_correct)
    if predictions.is_known is not None:
        figures["known_rejected"] = percent(~predictions.is_known[known])
        if not known.all():
            figures["unknown_rejected"] = percent(~predictions.is_known[~known])
    return figures


def _test_images(
    model: Model, dataset: Dataset, source: SourceOptions, can_reject: bool
) -> tuple[Split, list[str], list[str]]:
    """Returns the images to score, labelled by the model's columns; their classes' names; and
    notes on the other images."""
    notes = []
    spellings = Spellings(model.class_names)
    columns = {name: column for column, name in enumerate(model.class_names)}
    targets = np.array([columns.get(spellings.of(name), _UNKNOWN) for name in dataset.class_names])
    unknown = [name for name, at in zip(dataset.class_names, targets, strict=True) if at < 0]
    if unknown:
        notes.append(f"The model lacks these classes, so accuracy omits them: {some_of(unknown)}.")

    split = dataset.test or dataset.train
    split = split.where((targets[split.labels] != _UNKNOWN) | can_reject)
    scale = model._run.manifest.scale
    reading = read_through([split], source.cache_bytes, model._progress, source.pixel_range, scale)
    split = _without_trained(model, dataset, reading.splits[0], notes)
    names = [dataset.class_names[label] for label in split.labels]
    split = split.subset(np.arange(len(split)), targets[split.labels])
    if (split.labels == _UNKNOWN).all():
        raise ExperimentError(" ".join(["No image of --data is left to test on.", *notes]))
    return split, names, notes


def _without_trained(model: Model, dataset: Dataset, split: Split, notes: list[str]) -> Split:
    """Adds to the notes."""
    run = model._run
    if not run.keeps_images:
        notes.append(
            f"No {learned.FILE_NAME} lists the run's images, so any that it trained on count too."
        )
        return split
    assert split.fingerprints is not None
    trained = learned.load(run.folder).trained
    was_trained = trained.holds(split.fingerprints)
    # A table's rows may repeat, so only one that is all known has to be the training data.
    if dataset.rows_repeat and not (was_trained.all() and len(split) == len(trained)):
        return split
    is_benchmark = dataset.is_published and bool(dataset.test)
    if count := int(was_trained.sum()):
        fate = "count, since a published split is kept" if is_benchmark else "are left out"
        notes.append(f"{count:,} images that the run trained on {fate}.")
    return split if is_benchmark else split.where(~was_trained)


def _files(evaluation: Evaluation, images: Table) -> dict[str, bytes]:
    return {
        Evaluation.file_name: evaluation.to_json(),
        "classes.csv": formats.comma_separated(evaluation_table(evaluation)).encode(),
        IMAGES_NAME: formats.comma_separated(images).encode(),
        CONFUSION_NAME: png(plots.confusion_figure(evaluation)),
    }
