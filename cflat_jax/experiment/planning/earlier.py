"""What a finished run brings to later tasks: its options, its backbone and its table."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any

from cflat_jax.config.checking import check_group, fields_for
from cflat_jax.config.schema import Values, as_json, names_with
from cflat_jax.data.dataset import Split
from cflat_jax.data.images.pixels import Range
from cflat_jax.data.names import Spellings
from cflat_jax.data.reading import Reading, read_through
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.table import Table
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.trained.saved_run import SavedRun, blank_variables
from cflat_jax.methods.core.abilities import KeepsImages, LearnsLater, its
from cflat_jax.models.backbones import BackboneSource, Pretrained
from cflat_jax.options import OWN_PREFIX, Trait, flag, within
from cflat_jax.paths import readable
from cflat_jax.progress import Progress
from cflat_jax.storage.manifest import Continuation
from cflat_jax.storage.old_formats.images import recovered
from cflat_jax.training.optimizers import OptimizerOptions


@dataclasses.dataclass(frozen=True)
class Earlier:
    run: SavedRun
    old_data: object
    """Where the user says that its data, or test images of its classes, now are."""
    progress: Progress
    to_forget: Sequence[str] = ()
    """Classes, as the user has spelled them."""
    sync: bool = False
    relearn: Sequence[str] = ()
    """Forgotten classes that are to be learned again."""

    def __post_init__(self) -> None:
        self.run.refuse_unfinished()
        left = {*self.run.manifest.label_names} - {None, *self.names_to_forget}
        if self.to_forget and len(left) < 2:
            raise ExperimentError("Fewer than two classes would be left. Forget fewer.")

    @property
    def names_to_forget(self) -> list[str]:
        spellings = Spellings(self.run.manifest.label_names)
        return [spellings.existing(name, "forget", str(self.run.folder)) for name in self.to_forget]

    @property
    def forgotten(self) -> list[str]:
        """The classes that are to stay out of the data from now on."""
        before = self.run.manifest.forgotten
        spellings = Spellings(before)
        wanted = [spellings.of(name) for name in self.relearn]
        for name in wanted:
            if name not in before and not self.run.manifest.label_names.count(name):
                raise ExperimentError(f"--relearn names {name!r:.80}, which is not forgotten.")
        return sorted({*before, *self.names_to_forget} - {*wanted})

    def inherited(self, given: Values) -> dict[str, Any]:
        """Returns the run's options, but for those about its data. `given` ones are checked."""
        manifest = self.run.manifest
        stated = as_json(given)
        of_method = its(self.run.method, LearnsLater).fixed_options
        for name in (*sorted(names_with(Trait.OF_THE_MODEL)), *of_method):
            old = manifest.config.get(name)
            if stated.get(name, old) != old:
                raise ExperimentError(
                    f"{self.run.folder} has {flag(name)} {old}, which later tasks cannot change."
                )
        dropped = names_with(Trait.OF_THE_DATA)
        if "memory" not in manifest.chosen:  # A memory that nobody chose grows with the classes.
            dropped.add("memory")
        if not Spellings(manifest.label_names).has_twins and "exact_names" not in manifest.options:
            dropped.add("exact_names")
        if "optimizer" in given:  # The earlier one may have had options of its own.
            dropped |= manifest.config.keys() - fields_for(given).keys()
        if within(given, OptimizerOptions):  # Their defaults depend on each other.
            kept = {"optimizer"} if manifest.config["optimizer"] != "vanilla" else set()
            dropped |= OptimizerOptions.model_fields.keys() - {*kept, *manifest.chosen}
        return {name: value for name, value in manifest.config.items() if name not in dropped}

    def open_backbone(self, choice: object) -> BackboneSource:
        """The weights are in the run's state, so these only have to have their shapes."""
        manifest = self.run.manifest
        module = self.run.method.backbone
        if manifest.weights_sha256 is None:
            return BackboneSource(module)
        variables = blank_variables(self.run.method, manifest.pipeline.shape)
        return BackboneSource(module, Pretrained(variables, manifest.weights_sha256))

    @property
    def checksum(self) -> int:
        """It tells this run from others on the same data, short of reading all its arrays."""
        rows = self.run.history.model_dump_json(include={"curves"})
        return zlib.crc32(rows.encode(), self.run.manifest.data_checksum)

    @functools.cached_property
    def given_source(self) -> SourceOptions | None:
        if self.old_data is None:
            return None
        return check_group(SourceOptions, self.run.manifest.config | {"data": self.old_data})

    @functools.cached_property
    def sources(self) -> list[SourceOptions]:
        """Where its data may be: first where the user says, then where it was."""
        config = self.run.manifest.config
        recorded = [check_group(SourceOptions, config | p) for p in self.run.manifest.places]
        return [self.given_source, *recorded] if self.given_source else recorded

    @property
    def places(self) -> list[dict[str, Any]]:
        places = (source.place() for source in self.sources if not self.sync)
        return list({repr(place): place for place in places}.values())

    @property
    def continuation(self) -> Continuation:
        old_data = self.given_source.place()["data"] if self.given_source else None
        return Continuation(
            run=readable(str(self.run.folder.absolute())),
            old_data=None if str(old_data).startswith(OWN_PREFIX) else old_data,
            chosen=self.run.manifest.chosen,
            sync=self.sync,
            relearn=list(self.relearn),
        )

    def read(
        self, splits: Sequence[Split], source: SourceOptions, pixel_range: Range | None = None
    ) -> Reading:
        """Reads images as the run did, unless `pixel_range` says otherwise."""
        scale = self.run.manifest.scale
        return read_through(splits, source.cache_bytes, self.progress, pixel_range, scale)

    @functools.cached_property
    def table(self) -> Table:
        """With its names and domains, and with its exemplars read."""
        run = self.run
        kept = its(run.method, KeepsImages).kept_images(run.state)
        table = run.table()
        by_task = run.manifest.domains
        if table is None:
            table, by_task = recovered(run.folder, run.manifest, kept, self.sources, self.progress)
        elif len(table.exemplars) < len(kept):
            raise ExperimentError(
                f"{run.folder} was stripped of the images that its method rehearses. Use "
                "the run that it was made from."
            )
        else:
            table = dataclasses.replace(table, exemplars=self._read_exemplars(table.exemplars))
        tasks = run.method.tasks
        by_task = by_task or [""] * len(tasks)
        domains = [by_task[task.number] for task in tasks for _ in range(task.start, task.stop)]
        return dataclasses.replace(table, names=run.manifest.label_names, domains=domains)

    def _read_exemplars(self, stored: Split) -> Split:
        cache_bytes = check_group(SourceOptions, self.run.manifest.config).cache_bytes
        (exemplars,) = read_through([stored], cache_bytes, self.progress).splits
        if stored.fingerprints is None:
            return exemplars
        return dataclasses.replace(exemplars, fingerprints=stored.fingerprints)
