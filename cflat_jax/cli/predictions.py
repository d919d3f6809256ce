"""`cflat predict`: finds the images, and prints their classes as text, JSON or CSV."""

import csv
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cflat_jax.config.checking import convert
from cflat_jax.data.sources.tree import Tree
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import Model
from cflat_jax.options import Count
from cflat_jax.paths import readable, user_path
from cflat_jax.progress import Progress
from cflat_jax.report.formats import inert


def _files(places: list[str]) -> list[str]:
    files = []
    for place in places:
        if not user_path(place).is_dir():
            files.append(place)
            continue
        tree = Tree.of(user_path(place))
        if not tree.images:
            raise ExperimentError("; ".join([f"{place} has no images", *tree.notes()]) + ".")
        for note in tree.notes():
            Progress().note(f"note: {note}")
        files += [path for _, path in tree.images]
    return files


def print_predictions(
    load: Callable[[], Model],
    images: list[str],
    top: str | None = None,
    form: str = "text",
    **options: Any,
) -> None:
    count = convert("top", top or 1, Count)
    files = _files(images)
    failures: dict[int, str] = {}

    def report(index: int, error: ExperimentError) -> None:
        is_named = files[index] in str(error)
        failures[index] = readable(str(error) if is_named else f"{files[index]}: {error}")
        Progress().warn(failures[index])

    model = load()
    records: list[dict[str, Any]] = []
    for index, scores in enumerate(model.scores(files, on_error=report, **options)):
        best = np.argsort(-scores, kind="stable")[:count]
        classes = [
            {"name": model.class_names[c], "score": round(float(scores[c]), 4)} for c in best
        ]
        outcome = {"error": failures[index]} if index in failures else {"classes": classes}
        records.append({"path": readable(files[index])} | outcome)

    classified = [record for record in records if "classes" in record]
    if form == "json":
        print(json.dumps(records, indent=2))
    elif form == "csv":
        writer = csv.writer(sys.stdout)
        writer.writerow(["path", "rank", "class", "score"])
        for record in classified:
            for rank, each in enumerate(record["classes"], 1):
                writer.writerow([inert(record["path"]), rank, inert(each["name"]), each["score"]])
    else:
        for record in classified:
            cells = [value for each in record["classes"] for value in each.values()]
            print(record["path"], *(cells if top else cells[:1]), sep="\t")
    if failures:
        raise ExperimentError(f"{len(failures):,} of {len(files):,} images could not be read.")
