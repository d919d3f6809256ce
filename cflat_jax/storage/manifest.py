"""run.json and compare.json: what a folder's work is, so that it can be resumed and used."""

import dataclasses
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, Self

import pydantic

from cflat_jax.config.schema import Values, free_options
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.feeds import FeedName
from cflat_jax.data.images.pixels import Depth, Range, Scale
from cflat_jax.data.inputs import Inputs, inputs_of, refuse_other_kind
from cflat_jax.data.sources.columns import with_columns
from cflat_jax.errors import ExperimentError, trusting
from cflat_jax.options import flag
from cflat_jax.storage.old_formats.rules import OldRules
from cflat_jax.storage.records import Record, Saved
from cflat_jax.wording import some_of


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
    sync: bool = False
    relearn: list[str] = pydantic.Field(default_factory=list)


class Description(Saved):
    format_version: int = 5

    preset: str | None
    options: dict[str, Any]
    """Those that were given, with which `--resume` alone starts the work again."""
    saving: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Those about checkpoints and TensorBoard."""


class Manifest(Description, OldRules):
    """Describes a run. With a checkpoint, it is all that the model needs."""

    file_name = "run.json"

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
    label_names: list[str | None]
    """None for a class that has been forgotten."""
    forgotten: list[str] = pydantic.Field(default_factory=list)
    """The classes that `forget` has removed, which `learn` leaves out."""
    rows_repeat: bool | None = None
    """Whether its data is a table whose rows may be equal by chance. None if that is not known."""
    columns: tuple[str, ...] = ()
    """The names of that table's columns, if it had any."""
    feed: FeedName = "host"
    """The one that `--feed` came to."""
    domains: list[str] = pydantic.Field(default_factory=list)
    """Each task's, if tasks are domains."""
    places: list[dict[str, Any]] = pydantic.Field(default_factory=list)
    """Where the data was of this run and of those that it continues, for their test images."""
    continues: Continuation | None = None
    has_learned_file: bool = pydantic.Field(default=True, exclude=True)
    """Whether the release that finished the run would have written learned.zip."""

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        for name in ("method", "backbone", "precision", "batch_size", "predict_by"):
            if name not in self.config:
                raise ValueError(f"its config has no {name}")
        edges = [0, *(stop for _, _, stop in self.tasks)]
        in_a_row = [(n, *edges[n : n + 2]) for n in range(len(self.tasks))]
        if self.tasks != in_a_row or edges != sorted(edges) or edges[-1] != len(self.label_names):
            raise ValueError("its tasks do not share out its label_names")
        return self

    @property
    def pipeline(self) -> Inputs:
        with trusting("the config in run.json"):
            return inputs_of(self.config)

    @property
    def scale(self) -> Scale:
        return self.scale_with(self.pixel_ranges, self.config.get("pixel_range") is not None)

    @property
    def chosen(self) -> list[str]:
        """The options that were not left to their defaults. A preset may have set any."""
        earlier = self.continues.chosen if self.continues else []
        return sorted({*earlier, *(self.config if self.preset else self.options)})

    def fitting(self, dataset: Dataset) -> Dataset:
        """Refuses data of another kind than the run's, and puts a table's columns in its order."""
        dataset = with_columns(dataset, self.columns)
        refuse_other_kind(self.config.get("vector_size"), dataset.vector_size)
        repeats = dataset.rows_repeat if self.rows_repeat is None else self.rows_repeat
        return dataclasses.replace(dataset, rows_repeat=repeats)

    def binding(self) -> dict[str, Any]:
        """Returns the options that a resumed run cannot change."""
        free = free_options(self.config)
        if self.weights_sha256:  # Weights may move, since their checksum tells them.
            free.add("backbone")
        return {name: value for name, value in self.config.items() if name not in free}

    def refuse_options(self, new: Values, out: Path | None) -> None:
        for name, old in self.binding().items():
            if new.get(name, old) != old:
                raise changed(out, f"with {flag(name)} {old}, not {new[name]}")

    def refuse_changes(self, new: "Manifest", out: Path | None) -> None:
        self.refuse_options(new.config, out)
        if new.weights_sha256 != self.weights_sha256:
            raise changed(out, "from other pretrained weights")
        if new.data_checksum != self.data_checksum:
            raise changed(out, f"on other data: {self._change_in_data(new)}")

    def _change_in_data(self, new: "Manifest") -> str:
        added = sorted(filter(None, {*new.label_names} - {*self.label_names}))
        gone = sorted(filter(None, {*self.label_names} - {*new.label_names}))
        if added:
            return f"it lacked the class(es) {some_of(added)}"
        if gone:
            return f"it had the class(es) {some_of(gone)}"
        if self.continues:
            return "an image, a label or the run that it continues has changed"
        return "an image or a label has changed"


class Request(Description):
    """Describes a comparison. Its options include the comparison's own."""

    file_name = "compare.json"
    format_version: int = 5

    settled: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The defaults with which it began, where they have changed since."""
    named: list[str] = pydantic.Field(default_factory=list)
    """Which of method and order its folders have named from the start. Otherwise only those that
    were added later are named, so that no run has to move."""
    runs: list[str] = pydantic.Field(default_factory=list)
    """The folders of all runs that it has begun or is about to, trials and controls included."""

    @pydantic.model_validator(mode="after")
    def _runs_lie_within(self) -> Self:
        for run in map(PurePath, self.runs):
            if run.anchor or ".." in run.parts or not run.parts:
                raise ValueError(f"its run {run} lies outside its folder")
        return self
