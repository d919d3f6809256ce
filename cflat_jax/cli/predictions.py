"""`cflat predict`: finds the images, and prints their classes as text, JSON or CSV."""

import csv
import json
import sys
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from cflat_jax.config.checking import convert
from cflat_jax.data.sources.npz import unlabelled_rows
from cflat_jax.data.sources.tree import Tree
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import Model, Predictions
from cflat_jax.experiment.trained.decisions import strictness_of
from cflat_jax.options import Count
from cflat_jax.paths import readable, user_path
from cflat_jax.progress import Progress
from cflat_jax.report.formats import inert

_UNKNOWN = "unknown"
Record = dict[str, Any]


def _files(place: str) -> list[str]:
    if not user_path(place).is_dir():
        return [place]
    tree = Tree.of(user_path(place))
    if not tree.images:
        raise ExperimentError("; ".join([f"{place} has no images", *tree.notes()]) + ".")
    for note in tree.notes():
        Progress().note(f"note: {note}")
    return [file for _, file in tree.images]


def _examples(place: str, model: Model) -> list[tuple[str, Any]]:
    """Returns what to call each image or vector of a file, and its path or array."""
    path = user_path(place)
    if path.suffix.lower() in (".npy", ".npz"):
        rows = model._listed(unlabelled_rows(path))
        return [(f"{place}:{number}", row) for number, row in enumerate(rows)]
    return [(place, place)]


def print_predictions(
    load: Callable[[], Model],
    images: list[str],
    top: str | None = None,
    form: str = "text",
    reject: str | None = None,
    **options: Any,
) -> None:
    count = convert("top", top or 1, Count)
    places = [file for place in images for file in _files(place)]
    model = load()
    if reject is not None:
        options["reject"] = strictness_of(reject)
        model._decider.require_threshold(model._decider.way(options.get("by")), options["reject"])
    found = [example for place in places for example in _examples(place, model)]
    names = [name for name, _ in found]
    failures: dict[int, str] = {}

    def report(index: int, error: ExperimentError) -> None:
        is_named = names[index] in str(error)
        failures[index] = readable(str(error) if is_named else f"{names[index]}: {error}")
        Progress().warn(failures[index])

    predictions = model.classify([example for _, example in found], on_error=report, **options)
    records = []
    for index, name in enumerate(names):
        record: Record = {"path": readable(name)}
        if index in failures:
            record["error"] = failures[index]
        else:
            record["classes"] = _best(predictions, index, model.class_names, count)
            if reject and predictions.is_known is not None:
                record[_UNKNOWN] = not predictions.is_known[index]
        records.append(record)

    classified = [record for record in records if "classes" in record]
    if form == "json":
        print(json.dumps(records, indent=2))
    elif form == "csv":
        _print_csv(classified)
    else:
        _print_text(classified, shows_scores=top is not None)
    if failures:
        raise ExperimentError(f"{len(failures):,} of {len(names):,} images could not be read.")


def _best(predictions: Predictions, row: int, names: list[str], count: int) -> list[Record]:
    scores = predictions.scores[row]
    ranked = [column for column in np.argsort(-scores, kind="stable") if scores[column] > -np.inf]
    classes = []
    for column in ranked[:count]:
        each: Record = {"name": names[column], "score": round(float(scores[column]), 4)}
        if predictions.probabilities is not None:
            each["probability"] = round(float(predictions.probabilities[row, column]), 4)
        classes.append(each)
    return classes


def _print_csv(records: list[Record]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(["path", "rank", "class", "score", "probability"])
    for record in records:
        # A rejection has the rank 0, so that it differs from a class of that name.
        ranked = enumerate(record["classes"], 1)
        for rank, each in [(0, {"name": _UNKNOWN})] if record.get(_UNKNOWN) else ranked:
            figures = each.get("score"), each.get("probability")
            writer.writerow([inert(record["path"]), rank, inert(each["name"]), *figures])


def _cell(text: str) -> str:
    """Quotes, as JSON does, text that would pass for a rejection or would break the columns."""
    has_control = any(unicodedata.category(letter) in ("Cc", "Zl", "Zp") for letter in text)
    if text == _UNKNOWN or text.startswith('"') or has_control:
        return json.dumps(text)
    return text


def _print_text(records: list[Record], shows_scores: bool) -> None:
    """A score stands in only where there is no probability."""
    for record in records:
        cells = []
        for each in record["classes"]:
            cells.append(_cell(each["name"]))
            if "probability" in each or shows_scores:
                cells.append(each.get("probability", each["score"]))
        print(_cell(record["path"]), *([_UNKNOWN] if record.get(_UNKNOWN) else cells), sep="\t")
