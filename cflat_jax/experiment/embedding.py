"""Writes a backbone's features of a data set to a file, which serves as data in its place."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cflat_jax.config.checking import check_options
from cflat_jax.config.choosing import backbone_for
from cflat_jax.data.dataset import Split
from cflat_jax.data.feeds import FeedOptions
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.sources.npz import EMBEDDINGS_FORMAT
from cflat_jax.errors import ExperimentError, reading_file
from cflat_jax.experiment.execution.beginning import Origin
from cflat_jax.experiment.execution.equipment import equip
from cflat_jax.experiment.planning.notes import announce_data
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.models.backbones import BackboneOptions, features_of
from cflat_jax.paths import printable, user_path
from cflat_jax.progress import Progress
from cflat_jax.storage import files
from cflat_jax.storage.feature_folder import FeatureFolder
from cflat_jax.training.features import Features, Rows

OPTIONS = [
    name
    for group in (SourceOptions, BackboneOptions, Pipeline, FeedOptions)
    for name in group.model_fields
    if name not in ("test_fraction", "split_seed", "min_crop_area")
]
_EVERY_IMAGE = {
    "method": "simplecil",
    "class_order": "sorted",
    "base_classes": 0,
    "increment": "all",
    "test_fraction": 0,
    "keep_copies": True,
}
_SIDES = ("train", "test")


def embed(
    *,
    out: str | os.PathLike[str],
    preset: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Saves each image's features with its label and split, and returns the file's path.

    Called again, it reads only the images that it has not read yet: after a kill, or once the data
    has grown.

    Args:
        out: The `.npz` file. Until it is whole, the features lie in a folder beside it.
        preset: As for `run`. Only its data, backbone and preparation of images count.
        progress: Whether to show progress on standard error.
        **options: `data`, `backbone`, and the options of `run` about reading and preparing images.
    """
    target = user_path(out)
    if target.suffix.lower() != ".npz":
        raise ExperimentError(f"--out {target} should be a file whose name ends in .npz.")
    for name in options.keys() - OPTIONS:
        raise ExperimentError(f"embed has no option {name!r}.")
    display = Progress(progress)
    planner = Planner(preset, display)
    if "data" not in {**planner.preset.options, **options}:
        raise ExperimentError("Give the images as --data.")
    if "backbone" not in planner.preset.options:
        options = {"backbone": backbone_for(check_options(options))} | options
    plan = planner.plan(_EVERY_IMAGE | options)
    network = plan.network(plan.method)
    if network is None:
        raise ExperimentError(
            "embed takes images, and a backbone that is not a module of your own."
        )
    announce_data(plan, display)

    unfinished = target.with_name(f"{target.name}.unfinished")
    features = Features(_rows_in(target, network), FeatureFolder(unfinished, network))
    try:
        with plan.backend.active():
            arrays = _arrays(plan, features, display)
        with files.replacing(target) as file:
            np.savez(file, format_version=EMBEDDINGS_FORMAT, network=network, **arrays)
    except files.NoRoom as error:
        raise ExperimentError(f"{error} Then give the same command again.") from None
    shutil.rmtree(unfinished, ignore_errors=True)
    return target


def _rows_in(file: Path, network: str) -> Rows:
    """Returns the features of a file that is to be replaced. Any other file is refused."""
    rows: Rows = {}
    if not os.path.lexists(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        return rows
    saved: dict[str, np.ndarray] = {}
    with contextlib.suppress(ExperimentError), reading_file(file, ""), np.load(file) as content:
        saved = dict(content)
    if not {"format_version", "network"} <= saved.keys():
        raise files.not_ours(file)
    if saved["network"] != network:
        raise ExperimentError(
            f"{file} has the features of another backbone, or of images that were prepared in "
            "another way. Choose another --out."
        )
    for side in _SIDES:
        marks = saved.get(f"{side}_fingerprints", np.zeros(0)).tolist()
        rows.update(zip(marks, saved.get(f"{side}_embeddings", ()), strict=True))
    return rows


def _arrays(plan: Plan, features: Features, progress: Progress) -> dict[str, Any]:
    stream = plan.stream
    variables = Origin.of(plan).variables
    equipment = equip(plan, progress)

    def network(batch: Any) -> jax.Array:
        return features_of(plan.method.backbone, variables, batch.images)

    arrays: dict[str, Any] = {"class_names": stream.class_names}
    for side, reader in zip(_SIDES, (equipment.setup.reader, equipment.scorer.reader), strict=True):
        split: Split = reader.feed.split
        if not split:
            continue
        arrays[f"{side}_embeddings"] = features.of(reader, network, np.arange(len(split)))
        arrays[f"{side}_labels"] = stream.classes[split.labels]
        arrays[f"{side}_fingerprints"] = split.fingerprints
        if isinstance(split.origins[0], str):
            arrays[f"{side}_paths"] = [printable(path) for path in split.origins]
        if stream.domains:
            arrays[f"{side}_domains"] = np.array(stream.label_domains)[split.labels]
    return arrays
