"""Gives a run what it trains and tests with: its images on the devices, and shared features."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import jax

from cflat_jax.backends.hosts import host_memory
from cflat_jax.data.feeds import make_feed
from cflat_jax.data.online import taught_tasks
from cflat_jax.experiment.execution.scoring import Scorer
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.methods import Method
from cflat_jax.methods.core.abilities import is_swayed
from cflat_jax.progress import Progress
from cflat_jax.storage.feature_folder import FeatureFolder
from cflat_jax.training.features import Features
from cflat_jax.training.inference import Reader
from cflat_jax.training.trainer import Setup, Trainer


class Tools(NamedTuple):
    """What makes a run's readers and trainers. A dry run has its own."""

    reader: Callable[..., Reader] = Reader
    trainer: Callable[..., Trainer] = Trainer


@dataclasses.dataclass(frozen=True)
class Equipment:
    plan: Plan
    setup: Setup
    """What the tasks train with."""
    scorer: Scorer
    scratch: Path | None
    """Where the runs of a comparison leave the features that they share."""

    def for_method(self, method: Method) -> Self:
        """Runs with the same network share their features: in memory, and in `scratch` if any."""
        features = Features()
        if network := self.plan.network(method):
            # Several hosts have to agree on which images are still to be read.
            folder = self.scratch if jax.process_count() == 1 else None
            store = FeatureFolder(folder, network) if folder else None
            features = Features(self.plan.features.setdefault(network, {}), store)
        setup = dataclasses.replace(self.setup, features=features)
        scorer = dataclasses.replace(self.scorer, method=method, features=features)
        return dataclasses.replace(self, setup=setup, scorer=scorer)


def equip(
    plan: Plan,
    progress: Progress,
    scratch: Path | None = None,
    reader: Callable[..., Reader] = Reader,
) -> Equipment:
    """Places the images."""
    config = plan.config
    stream = plan.stream
    # A batch larger than the data would be all padding beyond it.
    most = max(len(stream.train), len(stream.test), 1)
    recipe = config.recipe.model_copy(update={"batch_size": min(config.recipe.batch_size, most)})
    read_size = min(config.feeding.eval_batch_size, most)
    if not is_swayed(type(plan.method), config.flat()):
        read_size = plan.backend.reading_size(read_size, config.pipeline.shape)
    train, test = (
        reader(
            make_feed(plan.feed.name, split, config.pipeline, plan.backend.devices),
            read_size,
            progress,
        )
        for split in (stream.train, stream.test)
    )
    with progress.bar("  placing images", None):
        jax.block_until_ready((train.feed.stored, test.feed.stored))

    setup = Setup(
        num_tasks=len(taught_tasks(stream.tasks, config.stream)),
        reader=train,
        recipe=recipe,
        optimizer=config.optimizer,
        backend=plan.backend,
        progress=progress,
        diagnostics=config.diagnostics,
    )
    task_is_known = config.stream.setting == "til"
    scorer = Scorer(plan.method, stream, test, setup.features, task_is_known, host_memory() // 4)
    return Equipment(plan, setup, scorer, scratch).for_method(plan.method)
