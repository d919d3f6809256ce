"""Takes one method with one optimizer through a task stream."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from cflat_jax.backends.devices import host_memory, is_first_host, on_all_hosts
from cflat_jax.data.feeds import FEEDS, FeedName
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.scoring import Evaluator
from cflat_jax.experiment.planning.feeding import choose_feed
from cflat_jax.experiment.outcome import results_of
from cflat_jax.experiment.output import Output
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.methods import Method, method_type
from cflat_jax.methods.simplecil import SimpleCIL
from cflat_jax.options import Options
from cflat_jax.progress import Progress
from cflat_jax.report.cells import Number
from cflat_jax.storage.results import Results
from cflat_jax.storage import folder
from cflat_jax.storage.checkpoints import Checkpoint, History, leaf_names
from cflat_jax.storage.learned import Learned
from cflat_jax.storage.manifest import Manifest
from cflat_jax.storage.run_journal import STATE, RunJournal
from cflat_jax.training.inference import Reader
from cflat_jax.training.phases import Cost
from cflat_jax.training.trainer import Trainer


def execute(plan: Plan, output: Output, progress: Progress) -> Results:
    """Into a claimed folder."""
    with plan.backend.active():
        if finished := _finished(plan, output):
            progress.note(f"{output.folder} is finished already")
            return finished

        feed = choose_feed(plan, _feed_so_far(output), progress)
        config, began, count = plan.config, time.monotonic(), plan.backend.devices.count
        backbone_key, method_key, key = jax.random.split(jax.random.key(config.recipe.seed), 3)
        backbone, variables = plan.backbone.build(backbone_key, config.pipeline.image_size)
        method = method_type(config.method)(backbone, plan.stream.tasks, config.method_options)
        names, spread = plan.manifest.config, f", {count} devices" if count > 1 else ""
        progress.note(
            f"{names['method']} on {names['backbone']} with {names['optimizer']}, seed "
            f"{names['seed']}: {len(plan.stream.train):,} training images, {feed} feed{spread}"
        )
        first_state = method.init(variables, method_key)
        with _journal(plan, feed, output, method, first_state, began, progress) as journal:
            trainer_for, evaluate = _stage(plan, feed, method, journal, progress)
            _learn(plan, method, first_state, key, trainer_for, evaluate, journal, progress)
            size = optax.tree.size(method.model_parameters(journal.state))
            results = results_of(plan, feed, journal.history, size)
            if _is_cheap_to_compare(plan, results):
                floor = _class_means_last(method, variables, trainer_for, evaluate)
                results = results.model_copy(update={"class_means_last": floor})
            _keep_images(plan, output, method.kept_images(journal.state))
            output.save(results)
            journal.drop_spare()
        return results


def check_start(plan: Plan, output: Output) -> Results | None:
    """Raises what `execute` would before it trains. Returns the results if it is finished."""
    if not (finished := _finished(plan, output)):
        choose_feed(plan, _feed_so_far(output), None)
    return finished


def _finished(plan: Plan, output: Output) -> Results | None:
    """Refuses to resume something else. Returns the results if nothing is left to do."""
    finished = output.saved(Results)
    if output.folder and (finished or _feed_so_far(output)):
        Manifest.load(output.folder).refuse_changes(plan.manifest, output.folder)
    return finished


def _feed_so_far(output: Output) -> FeedName | None:
    """None unless there is a checkpoint to go on from."""
    if output.folder and output.options.resume and folder.checkpoints_in(output.folder):
        return Manifest.load(output.folder).feed
    return None


@contextlib.contextmanager
def _journal(
    plan: Plan,
    feed: FeedName,
    output: Output,
    method: Method,
    first_state: Any,
    began: float,
    progress: Progress,
) -> Iterator[RunJournal]:
    out, state, history, resumed = output.folder, first_state, History(), None
    if out is not None and output.options.resume:
        resumed = Checkpoint.newest(out, progress)
    position = int(resumed.path.name) if resumed else 0
    if len(set(on_all_hosts(position))) > 1 or len(set(on_all_hosts(plan.data_checksum))) > 1:
        raise ExperimentError("The hosts see different data or checkpoints. Share both folders.")
    if resumed:
        done, steps = len(resumed.history.stages), sum(p.cost.steps for p in resumed.history.phases)
        state = resumed.restore(STATE, method.layout(first_state, done))
        progress.note(f"  resuming after {done} task(s) and {steps} step(s)")
        history = resumed.history
    elif plan.earlier:
        run = plan.earlier.run
        state = method.grown(run.state, method.layout(first_state, len(run.seen)))
        stages: Any = {
            name: getattr(run.history, name) for name in ("stages", "nearest_mean_stages")
        }
        history = History(**stages)
    output.begin(plan.manifest.model_copy(update={"feed": feed}))
    own = out if is_first_host() else None
    journal = RunJournal(
        own, output.options, output.takeover, resumed, state, history, plan.backend, began
    )
    journal.callback = output.callback if is_first_host() else None
    del resumed, state  # The journal lets go of them after the next task.
    with contextlib.closing(journal):
        yield journal


def _check_layout(method: Method, first_state: Any, state: Any, tasks_done: int) -> None:
    """Found now, a wrong layout costs one task. Found on resuming, it would cost the run."""
    if leaf_names(state, STATE) != leaf_names(method.layout(first_state, tasks_done), STATE):
        raise ExperimentError(
            f"The state of {type(method).__name__} has changed its tree structure, so no "
            "checkpoint could be loaded into it. Describe that in the method's `layout`."
        )


def _stage(
    plan: Plan, feed: FeedName, method: Method, journal: RunJournal, progress: Progress
) -> tuple[Callable[[Task], Trainer], Evaluator]:
    """Places the images. Returns what gives each task its trainer, and what tests after it."""
    config, stream, backend = plan.config, plan.stream, plan.backend
    # A batch larger than the data would be all padding beyond it.
    most = max(len(stream.train), len(stream.test))
    recipe = config.recipe.model_copy(update={"batch_size": min(config.recipe.batch_size, most)})
    feeds = (FEEDS[feed](s, config.pipeline, backend.devices) for s in (stream.train, stream.test))
    train, test = (Reader(f, min(config.feeding.eval_batch_size, most), progress) for f in feeds)
    evaluate = Evaluator(method, stream, test, config.stream.setting == "til", host_memory() // 4)
    shared = train, recipe, config.optimizer, backend, progress, journal, config.diagnostics
    with progress.bar("  placing images", None):
        jax.block_until_ready((train.feed.stored, test.feed.stored))

    def trainer_for(task: Task) -> Trainer:
        trainer = Trainer(task, len(stream.tasks), *shared)
        if plan.earlier and task.number == stream.earlier_tasks:
            trainer.revisited = stream.revisited
            trainer.earlier_counts = dict(enumerate(map(len, plan.earlier.learned.trained)))
        return trainer

    return trainer_for, evaluate


def _learn(
    plan: Plan,
    method: Method,
    first_state: Any,
    key: jax.Array,
    trainer_for: Callable[[Task], Trainer],
    evaluate: Evaluator,
    journal: RunJournal,
    progress: Progress,
) -> None:
    """Trains and tests on each task that the journal lacks."""
    stream, backend = plan.stream, plan.backend

    def placed(state: Any) -> Any:
        """NumPy arrays stay on the host."""
        return jax.tree.map(
            lambda x: backend.devices.replicate(x) if isinstance(x, jax.Array) else x, state
        )

    for task in stream.tasks[len(journal.history.stages) :]:
        trainer = trainer_for(task)
        state = method.learn(placed(journal.state), trainer, jax.random.fold_in(key, task.number))
        state, began = jax.block_until_ready(placed(state)), time.perf_counter()
        stage, nearest_mean = evaluate(state, task)
        journal.end_task(state, Cost(eval_seconds=time.perf_counter() - began), stage, nearest_mean)
        found = f"{stage.pooled:.2f}% on {len(set(stream.classes[: task.stop]))} classes"
        if plan.earlier:
            found = f"new {Number(stage.new, suffix='%')}, old {Number(stage.old, suffix='%')}"
        progress.note(f"  task {task.number + 1}/{len(stream.tasks)}: {found}")
        _check_layout(method, first_state, state, task.number + 1)


def _is_cheap_to_compare(plan: Plan, results: Results) -> bool:
    """A pass without gradients costs a third of one with, so this is a ninth of the training."""
    images = len(plan.stream.train) + len(plan.stream.test)
    return bool(plan.backbone.pretrained) and not plan.earlier and 3 * images <= results.images


def _class_means_last(
    method: Method, variables: Any, trainer_for: Callable[[Task], Trainer], evaluate: Evaluator
) -> float:
    simple, key = SimpleCIL(method.backbone, method.tasks, Options()), jax.random.key(0)
    state = evaluate.reader.feed.devices.replicate(simple.init(variables, key))
    for task in simple.tasks:
        state = simple.learn(state, trainer_for(task), key)
    return dataclasses.replace(evaluate, method=simple)(state, simple.tasks[-1])[0].pooled


def _keep_images(plan: Plan, output: Output, exemplars: np.ndarray) -> None:
    if output.folder and output.options.checkpoints and is_first_host():
        stream, earlier = plan.stream, plan.earlier.learned if plan.earlier else None
        learned = Learned.of(stream.train, stream.test, len(stream.classes), exemplars, earlier)
        learned.save(output.folder, plan.config.pipeline.image_size)
