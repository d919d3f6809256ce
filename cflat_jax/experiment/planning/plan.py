"""Everything that is settled and checked before a run trains."""

import dataclasses
import functools
import hashlib
import math
from typing import Any

import numpy as np

from cflat_jax.backends import Backend
from cflat_jax.config.choosing import Choices
from cflat_jax.config.presets import Preset
from cflat_jax.config.schema import Config, as_json
from cflat_jax.data.changes import Changes
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.editing import Edit
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.online import taught_tasks
from cflat_jax.data.reading import Reading
from cflat_jax.data.stream import TaskStream
from cflat_jax.data.table import Table
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.feeding import FeedChoice
from cflat_jax.experiment.planning.start import Start
from cflat_jax.methods import METHODS, Method
from cflat_jax.methods.core.abilities import Trains, its
from cflat_jax.methods.core.bank import WithBank
from cflat_jax.models.backbones import BackboneSource, describe_backbone
from cflat_jax.storage.manifest import Manifest, data_checksum
from cflat_jax.storage.old_formats.rules import OldRules
from cflat_jax.storage.results import Suspect
from cflat_jax.training.features import Rows
from cflat_jax.training.optimizers import OptimizerOptions
from cflat_jax.training.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Plan:
    given: dict[str, Any]
    """The options that the caller passed."""
    preset: Preset
    config: Config
    dataset: Dataset
    stream: TaskStream
    reading: Reading
    backbone: BackboneSource
    backend: Backend
    method: Method
    feed: FeedChoice
    start: Start
    earlier: Earlier | None
    """The run that this one continues."""
    edit: Edit | None
    chosen: Choices
    features: dict[str, Rows]
    """Those that runs of the same planner have read, by their `network`."""
    doubles: list[Suspect]
    """The images that are filed twice."""
    is_alone: bool
    """Whether the run is no part of a comparison."""
    old_rules: OldRules

    @property
    def data_checksum(self) -> int:
        before = [self.earlier.checksum] if self.earlier else []
        # Work that took such images for new ones cannot go on with them understood.
        changes = self.edit.changes if self.edit else Changes()
        before += [1] if changes.renamed or changes.relabelled or changes.copies else []
        if self.edit and changes.deleted:
            before += self.edit.removed.fingerprints.tolist()
        return data_checksum(self.stream.class_names, self.reading.checksums + before)

    @property
    def table_before(self) -> Table:
        return self.edit.table if self.edit else Table.empty()

    def network(self, method: Method) -> str | None:
        """Returns a digest that runs share if they read the same features of an image."""
        pipeline = self.config.pipeline
        architecture = self.manifest.architecture
        is_plain = isinstance(method, WithBank) and method.has_plain_features
        if not (is_plain and architecture and isinstance(pipeline, Pipeline)):
            return None
        weights = self.manifest.weights_sha256 or self.config.recipe.seed
        view = pipeline.model_dump(exclude={"augment", "min_crop_area", "test_crop_share"})
        parts = weights, architecture, view, pipeline.shorter_side, self.feed.name
        return hashlib.sha256(ascii((parts, self.config.backbone.precision)).encode()).hexdigest()[
            :16
        ]

    @property
    def ending(self) -> str | None:
        """Equal for runs that take no steps and are bound to end alike. None for any other."""
        method = self.method
        if self.steps or type(method) not in METHODS.values() or not isinstance(method, WithBank):
            return None
        manifest = self.manifest
        if manifest.architecture is None:
            return None
        unread = {*OptimizerOptions.model_fields, *Recipe.model_fields}
        if self.config.stream.online:
            unread -= {"seed", "batch_size"}
        if method.draws_at_random or self.backbone.is_random:
            unread -= {"seed"}
        read = {name: value for name, value in manifest.binding().items() if name not in unread}
        return ascii((read, manifest.weights_sha256, manifest.feed, manifest.data_checksum))

    @property
    def paper_figures(self) -> dict[str, list[float]]:
        return self.preset.figures if self.preset.is_kept(self.given, self.dataset) else {}

    @property
    def steps(self) -> int:
        """Exact for the built-in methods. One of the user's own says so itself, in `phases`."""
        recipe = self.config.recipe
        counts = np.bincount(self.stream.train.labels, minlength=len(self.stream.classes))
        return sum(
            math.ceil(images / recipe.batch_size) * len(recipe.learning_rates(task.number, epochs))
            for task in taught_tasks(self.stream.tasks, self.config.stream)
            for images, epochs in its(self.method, Trains).phases(task, counts)
        )

    @functools.cached_property
    def manifest(self) -> Manifest:
        stream = self.stream
        pretrained = self.backbone.pretrained
        earlier_places = self.earlier.places if self.earlier else []
        new_place = [self.config.source.place()] if self.dataset.train else []
        return Manifest(
            config=self.config.flat(),
            options=as_json(self.given),
            preset=self.preset.name or None,
            data_checksum=self.data_checksum,
            pixel_ranges=self.reading.scale.ranges,
            **dict(self.old_rules),
            weights_sha256=pretrained.sha256 if pretrained else None,
            architecture=describe_backbone(self.backbone.module),
            tasks=list(stream.tasks),
            label_names=stream.label_names,
            forgotten=self.earlier.forgotten if self.earlier else [],
            rows_repeat=stream.rows_repeat,
            columns=self.earlier.run.manifest.columns if self.earlier else self.dataset.columns,
            feed=self.feed.name,
            domains=list(stream.domains),
            places=[*earlier_places, *new_place],
            continues=self.earlier.continuation if self.earlier else None,
        )
