"""Everything that is settled and checked before a run trains."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from cflat_jax.backends import Backend
from cflat_jax.config.presets import Preset
from cflat_jax.config.schema import Config, as_json
from cflat_jax.data.changes import Changes
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.online import taught_tasks
from cflat_jax.data.reading import Reading
from cflat_jax.data.stream import TaskStream
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.feeding import FeedChoice
from cflat_jax.experiment.planning.revision import Revision
from cflat_jax.experiment.planning.start import Start
from cflat_jax.methods import Method
from cflat_jax.models.backbones import BackboneSource, describe_backbone
from cflat_jax.storage.learned import Learned
from cflat_jax.storage.manifest import Manifest, data_checksum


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
    revision: Revision | None
    chosen: dict[str, Any]
    """The options that were chosen for a user's own data."""
    began_before_format_5: bool = False
    """Whether this run did, or one that it is to match."""

    @property
    def data_checksum(self) -> int:
        before = [self.earlier.checksum] if self.earlier else []
        # Work that took such images for new ones cannot go on with them understood.
        changes = self.revision.changes if self.revision else Changes()
        before += [1] if changes.renamed or changes.relabelled or changes.copies else []
        return data_checksum(self.stream.class_names, self.reading.checksums + before)

    @property
    def learned_before(self) -> Learned:
        return self.revision.learned if self.revision else Learned.nothing()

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
            for images, epochs in self.method.phases(task, counts)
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
            scales_by_image=self.reading.scale.is_by_image,
            always_on_white=self.reading.scale.is_always_on_white,
            began_before_format_5=self.began_before_format_5,
            weights_sha256=pretrained.sha256 if pretrained else None,
            architecture=describe_backbone(self.backbone.module),
            tasks=list(stream.tasks),
            label_names=stream.label_names,
            feed=self.feed.name,
            domains=list(stream.domains),
            places=[*earlier_places, *new_place],
            continues=self.earlier.continuation if self.earlier else None,
        )
