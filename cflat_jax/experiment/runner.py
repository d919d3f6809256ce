"""Takes one method with one optimizer through the tasks of its plan."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

from cflat_jax.backends.hosts import host_memory, is_first_host, on_all_hosts
from cflat_jax.data.feeds import make_feed
from cflat_jax.data.online import taught_tasks
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.learning import Run
from cflat_jax.experiment.log import Log
from cflat_jax.experiment.outcome import results_of
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.start import Position
from cflat_jax.experiment.scoring import Scorer
from cflat_jax.experiment.suspects import findings
from cflat_jax.methods import Method
from cflat_jax.methods.core.bank import WithBank
from cflat_jax.methods.probe import Probe
from cflat_jax.methods.simplecil import SimpleCIL
from cflat_jax.models.backbones import Variables
from cflat_jax.options import Options
from cflat_jax.progress import Progress
from cflat_jax.storage.checkpoints import leaf_names
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.feature_folder import FeatureFolder
from cflat_jax.storage.results import Results
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.training.features import Features
from cflat_jax.training.inference import Reader
from cflat_jax.training.trainer import Setup, Trainer


class Tools(NamedTuple):
    """What makes a run's readers and trainers. A dry run has its own."""

    reader: Callable[..., Reader] = Reader
    trainer: Callable[..., Trainer] = Trainer


def execute(
    plan: Plan, folder: RunFolder, progress: Progress, callback: Callback | None = None
) -> Results:
    """Carries out a plan that was made for this folder, which has to be claimed."""
    if folder.results:
        progress.note(f"{folder.path} is finished already")
        return folder.results
    with plan.backend.active(), contextlib.closing(folder):
        return go_through(plan, folder, progress, callback, Tools())


def go_through(
    plan: Plan, folder: RunFolder, progress: Progress, callback: Callback | None, tools: Tools
) -> Results:
    began = time.monotonic()
    method = plan.method
    shape = plan.config.pipeline.shape
    backbone_key, method_key, key = first_keys(plan)
    if plan.stream.new_tasks:
        progress.note(_introduction(plan))
    variables = plan.backend.devices.place(plan.backbone.first_variables(backbone_key, shape))
    first_state = method.init(variables, method_key)

    position = plan.start.position(method, first_state, progress)
    _refuse_disagreeing_hosts(position, plan)
    folder.begin(plan.manifest, position.history.curves)
    listeners: list[Callback] = [folder.add_row]
    if callback and is_first_host():
        listeners.append(callback)
    log = Log(position.history, listeners, plan.backend, began)
    features = features_for(plan, method, folder.scratch)
    setup, scorer = place_images(plan, progress, features, tools.reader)

    run = Run(plan, folder, log, setup, scorer, tools.trainer, position.state, position.phases)
    del position  # The checkpoint's arrays are let go after the next task.
    for task in plan.stream.tasks[len(log.history().stages) :]:
        if plan.config.stream.online:
            run.learn_online(task, first_state, key)
        else:
            run.learn(task, key)
        _check_layout(method, first_state, run.state, task.number + 1)
    state = run.state

    results = results_of(plan, log.history(), optax.tree.size(method.model_parameters(state)))
    if _is_cheap_to_compare(plan, results):
        floor = _class_means_last(plan, folder, variables, setup, scorer)
        results = results.model_copy(update={"class_means_last": floor})
    table = plan.table_before.after(plan.stream, method.kept_images(state))
    is_experiment = not plan.is_alone or (plan.dataset.is_published and type(method) is not Probe)
    if isinstance(method, WithBank) and not is_experiment:
        results = results.model_copy(update=findings(method, state.bank, table))
    folder.finish(results, table, shape)
    return results


def first_keys(plan: Plan) -> jax.Array:
    """Returns those of the backbone's weights, of the method's first state, and of the tasks."""
    return jax.random.split(jax.random.key(plan.config.recipe.seed), 3)


def _introduction(plan: Plan) -> str:
    config = plan.manifest.config
    count = plan.backend.devices.count
    devices = f", {count} devices" if count > 1 else ""
    devices += " with split weights" if plan.backend.devices.splits_weights else ""
    training = f" with {config['optimizer']}, seed {config['seed']}" if plan.steps else ""
    return (
        f"{config['method']} on {config['backbone']}{training}: "
        f"{len(plan.stream.train):,} training images, {plan.feed.name} "
        f"feed{devices}"
    )


def _refuse_disagreeing_hosts(position: Position, plan: Plan) -> None:
    for number in (position.checkpoint_number, plan.data_checksum):
        if len(set(on_all_hosts(number))) > 1:
            raise ExperimentError(
                "The hosts see different data or checkpoints. Share both folders."
            )


def features_for(plan: Plan, method: Method, folder: Path | None) -> Features:
    """Runs with the same network share their features: in memory, and in the folder if any."""
    network = plan.network(method)
    if network is None:
        return Features()
    # Several hosts have to agree on which images are still to be read.
    store = FeatureFolder(folder, network) if folder and jax.process_count() == 1 else None
    return Features(plan.features.setdefault(network, {}), store)


def place_images(
    plan: Plan, progress: Progress, features: Features, reader: Callable[..., Reader] = Reader
) -> tuple[Setup, Scorer]:
    """Returns what the tasks train with, and what tests after each."""
    config = plan.config
    stream = plan.stream
    # A batch larger than the data would be all padding beyond it.
    most = max(len(stream.train), len(stream.test), 1)
    recipe = config.recipe.model_copy(update={"batch_size": min(config.recipe.batch_size, most)})
    read_size = min(config.feeding.eval_batch_size, most)
    if not plan.method.depends_on_batch(config.flat()):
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
        features=features,
    )
    task_is_known = config.stream.setting == "til"
    return setup, Scorer(plan.method, stream, test, features, task_is_known, host_memory() // 4)


def _check_layout(method: Method, first_state: Any, state: Any, tasks_done: int) -> None:
    """Found now, a wrong layout costs one task. Found on resuming, it would cost the run."""
    if leaf_names(state) != leaf_names(method.layout(first_state, tasks_done)):
        raise ExperimentError(
            f"The state of {type(method).__name__} has changed its tree structure, so no "
            "checkpoint could be loaded into it. Describe that in the method's `layout`."
        )


def _is_cheap_to_compare(plan: Plan, results: Results) -> bool:
    """A pass without gradients costs a third of one with, so this is a ninth of the training."""
    has_first_weights = bool(plan.backbone.pretrained) and not plan.stream.earlier_tasks
    images = len(plan.stream.train) + len(plan.stream.test)
    return has_first_weights and bool(plan.stream.test) and 3 * images <= results.images


def _class_means_last(
    plan: Plan, folder: RunFolder, variables: Variables, setup: Setup, scorer: Scorer
) -> float:
    """Returns the last accuracy of SimpleCIL with the same pretrained weights."""
    simple = SimpleCIL(plan.method.backbone, plan.method.tasks, Options())
    features = features_for(plan, simple, folder.scratch)
    setup = dataclasses.replace(setup, features=features)
    key = jax.random.key(0)
    state = simple.init(variables, key)
    for task in simple.tasks:
        state = simple.learn(state, Trainer(task, setup), key)
    scorer = dataclasses.replace(scorer, method=simple, features=features)
    stage, _ = scorer(state, simple.tasks[-1])
    return stage.pooled
