"""run.json and compare.json: what a folder's work is, so that it can be resumed and used."""

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import pydantic

from cflat_jax.data.feeds import FeedName
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.images.pixels import FORMAT_1, Depth, Range, Scale, settle
from cflat_jax.errors import ExperimentError, trusting
from cflat_jax.options import flag
from cflat_jax.storage.records import Record, Saved
from cflat_jax.storage import folder

# Where things are does not matter: checksums say whether they are the same. The feed is settled
# apart from its option.
_FREE = {"data", "data_dir", "image_cache", "feed"}
_AS_IN_FORMAT_1: dict[str, Any] = {
    "pixel_range": FORMAT_1,
    "layout": "classes",
    "defaults": "published",
}
_AS_IN_FORMAT_1 |= {"class_order": None, "first_lr": None, "untouched_subspace": 0}
_AS_IN_FORMAT_1 |= {"accumulate": 1, "shards": 1, "adaptive": False}
_AS_IN_FORMAT_1 |= {"milestone_factor": 0.1, "test_crop_share": 224 / 256}


def changed(out: Path | None, change: str) -> ExperimentError:
    return ExperimentError(
        f"The work in {out} was started {change}. Resume it as it was, or choose another --out."
    )


def data_checksum(class_names: Sequence[str], checksums: Sequence[int]) -> int:
    return zlib.crc32(ascii((class_names, *checksums)).encode())


class Continuation(Record):
    """What `learn` was given besides options."""

    run: str
    old_data: str | None
    chosen: list[str]
    """The options that were given to the runs before, rather than left to their defaults."""


class Description(Saved):
    format_version: int = 2

    preset: str | None
    options: dict[str, Any]
    """Those that were given, with which `--resume` alone starts the work again."""
    saving: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Those about checkpoints and TensorBoard."""

    def defaults(self) -> dict[str, Any]:
        """What the work goes on with, whatever the defaults have become."""
        raise NotImplementedError


class Manifest(Description):
    """Of a run. With a checkpoint, it is all that the model needs."""

    file_name = folder.MANIFEST_NAME

    config: dict[str, Any]
    data_checksum: int
    """Of the class names, and the labels and pixels of the images in use."""
    pixel_ranges: dict[Depth, Range] = pydantic.Field(default_factory=dict)
    """The values of black and white, for each depth of image that the data had."""
    weights_sha256: str | None
    architecture: dict[str, Any] | None
    """None for a user's own backbone."""
    tasks: list[tuple[int, int, int]]
    """Each one's number, and its labels from and before."""
    label_names: list[str]
    feed: FeedName = "host"
    """The one that `--feed` came to."""
    domains: list[str] = pydantic.Field(default_factory=list)
    """Each task's, if tasks are domains."""
    places: list[dict[str, Any]] = pydantic.Field(default_factory=list)
    """Where the data was of this run and of those that it continues, for their test images."""
    continues: Continuation | None = None

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        for name in {"method", "backbone", "precision", "batch_size"} - self.config.keys():
            raise ValueError(f"its config has no {name}")
        edges = [0, *(stop for _, _, stop in self.tasks)]
        in_a_row = [(n, *edges[n : n + 2]) for n in range(len(self.tasks))]
        if self.tasks != in_a_row or edges != sorted(edges) or edges[-1] != len(self.label_names):
            raise ValueError("its tasks do not share out its label_names")
        if self.config.get("optimizer") not in ("vanilla", "msam"):
            self.config.setdefault("share", 1.0)  # Runs from before that option took it all.
        if self.format_version == 1:  # It tested at its training batch size.
            implied = {"eval_batch_size": self.config["batch_size"], "compensate": False}
            self.config.update(_AS_IN_FORMAT_1 | implied | self.config)
        return self

    def defaults(self) -> dict[str, Any]:
        return self.config

    @property
    def pipeline(self) -> Pipeline:
        with trusting("the config in run.json"):
            return Pipeline(**{n: self.config[n] for n in Pipeline.model_fields})

    @property
    def scale(self) -> Scale:
        if (stated := self.config.get("pixel_range")) == FORMAT_1:
            return settle([], FORMAT_1)
        return Scale(self.pixel_ranges, is_stated=stated is not None)

    @property
    def chosen(self) -> list[str]:
        """The options that were not left to their defaults. A preset may have set any."""
        earlier = self.continues.chosen if self.continues else []
        return sorted({*earlier, *(self.config if self.preset else self.options)})

    def binding(self) -> dict[str, Any]:
        """The options that a resumed run cannot change."""
        free = _FREE | ({"backbone"} if self.weights_sha256 else set())
        free |= set() if self.config.get("prompt_choice") == "batch" else {"eval_batch_size"}
        return {name: value for name, value in self.config.items() if name not in free}

    def refuse_options(self, new: Mapping[str, Any], out: Path | None) -> None:
        for name, old in self.binding().items():
            if new.get(name, old) != old:
                raise changed(out, f"with {flag(name)} {old}, not {new[name]}")

    def refuse_changes(self, new: "Manifest", out: Path) -> None:
        self.refuse_options(new.config, out)
        if new.weights_sha256 != self.weights_sha256:
            raise changed(out, "from other pretrained weights")
        if new.data_checksum != self.data_checksum:
            raise changed(out, "on other data: an image, a label or a class has changed")


class Request(Description):
    """Of a comparison. Its options include the comparison's own."""

    file_name = folder.REQUEST_NAME

    settled: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The defaults with which it began, where they have changed since."""
    named: list[str] = pydantic.Field(default_factory=list)
    """Which of method and order its folders have named from the start. Otherwise only those that
    were added later are named, so that no run has to move."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        if (request := super().load(path)).format_version > 1:
            return request
        runs = folder.runs_in(Path(path))
        config = Manifest.load(runs[0]).config if runs else {}
        names = ["increment", "setting", *["batch_size"] * (config.get("method") == "finetune")]
        kept = {name: config[name] for name in names if name in config}  # Their defaults changed.
        return request.model_copy(update={"settled": _AS_IN_FORMAT_1 | kept})

    def defaults(self) -> dict[str, Any]:
        return self.settled
