"""What a finished run brings to later tasks: its options, exemplars and old test images."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.later import Known
from cflat_jax.data.images.pixels import settle
from cflat_jax.data.reading import Reading, read_through
from cflat_jax.data.sources import SourceOptions, load_dataset, open_dataset
from cflat_jax.data.stream import StreamOptions, build_stream
from cflat_jax.data.sources.tree import readable
from cflat_jax.errors import ExperimentError
from cflat_jax.config.schema import as_json, check_group, fields_for
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.options import OWN_PREFIX, flag, within
from cflat_jax.progress import Progress
from cflat_jax.storage.learned import Learned
from cflat_jax.storage.manifest import Continuation, data_checksum
from cflat_jax.training.optimizers import OptimizerOptions

_OF_THE_DATA = {
    "data",
    "data_dir",
    "layout",
    "domains",
    "class_order",
    "base_classes",
    "max_classes",
}
_FIXED = ("method", "backbone", "stem", "image_size", "mean", "std", "setting")
_NO_IMAGES = Split.of(np.zeros((0, 1, 1, 3), np.uint8), np.zeros(0))


@dataclasses.dataclass(frozen=True)
class Earlier:
    run: SavedRun
    old_data: Any
    """Where the user says that its data, or test images of its classes, now are."""
    progress: Progress

    def __post_init__(self) -> None:
        run, name = self.run, self.run.manifest.config["method"].removeprefix(OWN_PREFIX)
        if len(run.seen) < len(run.method.tasks):
            raise ExperimentError(
                f"{run.folder} is not finished. Let it go on with --resume first."
            )
        if run.method.learns_later is None:
            raise ExperimentError(f"{name} cannot learn later, unless it sets `learns_later`.")

    def inherited(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The run's options, where they are not about its data. `given` ones have been checked."""
        manifest, stated = self.run.manifest, as_json(given)
        for name in (*_FIXED, *self.run.method.fixed_options):
            if stated.get(name, old := manifest.config.get(name)) != old:
                raise ExperimentError(
                    f"{self.run.folder} has {flag(name)} {old}, which later tasks cannot change."
                )
        # A memory that nobody has chosen grows with the classes.
        dropped = _OF_THE_DATA | (set() if "memory" in manifest.chosen else {"memory"})
        if "optimizer" in given:  # The earlier one may have had options of its own.
            dropped |= manifest.config.keys() - fields_for(given).keys()
        if within(given, OptimizerOptions):  # Their defaults depend on each other.
            dropped |= OptimizerOptions.model_fields.keys() - {"optimizer", *manifest.chosen}
        return {name: value for name, value in manifest.config.items() if name not in dropped}

    @property
    def checksum(self) -> int:
        """It tells this run from others on the same data, short of reading all its arrays."""
        rows = self.run.history.model_dump_json(include={"curves"})
        return zlib.crc32(rows.encode(), self.run.manifest.data_checksum)

    @property
    def places(self) -> list[dict[str, Any]]:
        places = (source.place() for source in self._sources())
        return list({repr(place): place for place in places}.values())

    @property
    def continuation(self) -> Continuation:
        old = None if self.old_data is None else self._given.place()["data"]
        return Continuation(
            run=readable(str(self.run.folder.absolute())),
            old_data=None if str(old).startswith(OWN_PREFIX) else old,
            chosen=self.run.manifest.chosen,
        )

    def read(self, *splits: Split, source: SourceOptions, pixel_range: Any = None) -> Reading:
        scale = self.run.manifest.scale
        scale_for = functools.partial(settle, given=pixel_range, earlier=scale)
        return read_through(splits, scale_for, source.image_cache * 2**20, self.progress)

    @functools.cached_property
    def learned(self) -> Learned:
        """With exemplars that have been read."""
        if (learned := Learned.load(self.run.folder)) is None:
            return self._from_its_data()
        cache_bytes = self._sources()[-1].image_cache * 2**20
        (exemplars,) = read_through([learned.exemplars], settle, cache_bytes, self.progress).splits
        return dataclasses.replace(learned, exemplars=exemplars)

    @functools.cached_property
    def known(self) -> Known:
        manifest, tasks = self.run.manifest, self.run.method.tasks
        by_task = manifest.domains or self._first_domains()
        domains = [by_task[task.number] for task in tasks for _ in range(task.start, task.stop)]
        return Known(
            tasks, manifest.label_names, domains, self.learned.trained, self.learned.tested
        )

    def old_tests(self, per_class: int | None) -> Iterator[Split]:
        """From each of the run's data sets that is still there, and from `old_data`."""
        for source in self._sources():
            is_given = self.old_data is not None and source.data is self._given.data
            with contextlib.suppress(*() if is_given else (ExperimentError, OSError)):
                dataset = open_dataset(source, self.progress, any(self.known.domains))
                tests = self._tests_in(dataset, source, per_class, is_given)
                if is_given and not len(tests):
                    raise ExperimentError("--old-data has no test image of a known class.")
                yield tests

    @functools.cached_property
    def _given(self) -> SourceOptions:
        return check_group(SourceOptions, self.run.manifest.config | {"data": self.old_data})

    def _sources(self) -> list[SourceOptions]:
        manifest = self.run.manifest
        recorded = [manifest.config | place for place in manifest.places or [{}]]
        given = [] if self.old_data is None else [self._given]
        return given + [check_group(SourceOptions, options) for options in recorded]

    def _tests_in(
        self, dataset: Dataset, source: SourceOptions, per_class: int | None, is_given: bool
    ) -> Split:
        known, domains = self.known, dataset.domains
        # Without a test split, or where the run kept away from it: what was not trained on.
        sifts = dataset.test is None or bool(self.run.manifest.config.get("validation"))
        if sifts and not (known.trained or is_given):
            return self.read(_NO_IMAGES, source=source).splits[0]
        split = dataset.train if sifts or dataset.test is None else dataset.test
        places = np.zeros(len(split), int)
        if by_domain := domains if any(known.domains) else None:
            places = by_domain.train if sifts else by_domain.test
        alone = known.domains[0] if len(set(known.domains)) == 1 else ""
        table = [
            [known.label(name, domain) for name in dataset.class_names]
            for domain in (by_domain.names if by_domain else [alone])
        ]
        labels = np.array(table)[places, split.labels]
        rows = _firsts(labels, labels >= 0, None if sifts else per_class)
        (split,) = self.read(split.subset(rows, labels[rows]), source=source).splits
        usable = np.ones(len(split), bool)
        if sifts:
            usable = ~known.among(known.trained, split, known.names)
            usable &= is_given or known.among(known.tested, split, known.names)
        rows = _firsts(split.labels, usable, per_class)
        return split.subset(rows, split.labels[rows])

    @functools.cached_property
    def _its_stream(self) -> Any:
        """That of a run of format 1, which kept nothing of its images. None if they are gone."""
        manifest = self.run.manifest
        options = check_group(StreamOptions, {"increment": 1} | manifest.config)
        for source in self._sources():
            with contextlib.suppress(ExperimentError, OSError):
                dataset = load_dataset(source, self.progress, options.setting == "dil")
                stream = build_stream(dataset, options)
                reading = self.read(stream.train, stream.test, source=source)
                if data_checksum(stream.class_names, reading.checksums) == manifest.data_checksum:
                    return dataclasses.replace(
                        stream, train=reading.splits[0], test=reading.splits[1]
                    )
        return None

    def _first_domains(self) -> list[str]:
        config, tasks = self.run.manifest.config, self.run.method.tasks
        if config.get("setting") != "dil":
            return [""] * len(tasks)
        named = self._its_stream.domains if self._its_stream else config.get("domains")
        return list(named or (f"domain {task.number + 1}" for task in tasks))

    def _from_its_data(self) -> Learned:
        kept = self.run.method.kept_images(self.run.state)
        if stream := self._its_stream:
            return Learned.of(stream.train, stream.test, len(stream.classes), kept, None)
        if len(kept):
            raise ExperimentError(
                f"{self.run.folder} has only the indices of its exemplars, and the data that it "
                f"was trained on is not at {self._sources()[0].data!r:.200}, or has changed. Give "
                "it this once, as --old-data."
            )
        return Learned(self.read(_NO_IMAGES, source=self._sources()[0]).splits[0], [], [])


def _firsts(labels: np.ndarray, usable: np.ndarray, per_class: int | None) -> np.ndarray:
    groups = (np.flatnonzero(usable & (labels == label)) for label in np.unique(labels))
    return np.concatenate([np.zeros(0, int), *(rows[:per_class] for rows in groups)])
