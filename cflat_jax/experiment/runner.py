"""Takes one method with one optimizer through a task stream."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import cflat_jax
from cflat_jax.cache import reuse_compiled_programs
from cflat_jax.cpu_tuning.process import keep_scratch_memory
from cflat_jax.data.batches import Loader
from cflat_jax.data.stream import Task
from cflat_jax.diagnostics.reuse import from_tallies
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.metrics import best_labels, score_stage, summarise
from cflat_jax.experiment.output import Output
from cflat_jax.experiment.plan import Plan, Planner, note_unused
from cflat_jax.methods import Method, method_type
from cflat_jax.progress import Progress
from cflat_jax.results import PaperFigures, Results
from cflat_jax.storage import folder
from cflat_jax.storage.checkpoints import Checkpoint, History, Stage, leaf_names
from cflat_jax.storage.manifest import Manifest
from cflat_jax.storage.run_journal import STATE, RunJournal
from cflat_jax.training.devices import Devices, is_first_host, on_all_hosts
from cflat_jax.training.trainer import Trainer, each_batch

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "pillow")


def run(
    *,
    preset: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Results:
    """Trains and evaluates one method with one optimizer, task by task.

    Args:
        preset: The name of one of the paper's experiments, or a TOML file. `options` override it.
        out: The run's folder. With None, nothing is written.
        progress: Whether to show progress on standard error.
        **options: The flags of `cflat run`, with underscores: `method="icarl", resume=True`.
            `data`, `method`, `backbone` and `base_optimizer` also take objects of your own.

    Raises:
        ExperimentError: For a wrong option or unusable data, before any training; or when
            training diverges or cannot be saved.
    """
    keep_scratch_memory()
    display = Progress(progress and is_first_host())
    output, options = Output.take(out, options)
    if not options and preset is None and (saved := output.saved(Manifest)):
        options, preset = saved.options, saved.preset
    plan = Planner(preset, display).plan(options)
    note_unused([plan], display)
    return execute(plan, output, display)


def execute(plan: Plan, output: Output, progress: Progress) -> Results:
    config, stream, devices = plan.config, plan.stream, Devices.all()
    with output.claimed():
        if finished := check_resumed(plan, output):
            progress.note(f"{output.folder} is finished already")
            return finished

        reuse_compiled_programs()
        backbone_key, method_key, key = jax.random.split(jax.random.key(config.recipe.seed), 3)
        backbone, variables = plan.backbone.build(backbone_key, config.pipeline.image_size)
        method = method_type(config.method)(backbone, stream.tasks, config.method_options)
        names = plan.manifest.config
        spread = f", {devices.count} devices" if devices.count > 1 else ""
        progress.note(
            f"{names['method']} on {names['backbone']} with {names['optimizer']}, "
            f"seed {names['seed']}: {len(stream.train):,} training images{spread}"
        )
        first_state = method.init(variables, method_key)
        with _journal(plan, output, method, first_state, progress) as journal:
            for task in stream.tasks[len(journal.history.stages) :]:
                task_key = jax.random.fold_in(key, task.number)
                _learn(plan, method, task, task_key, devices, journal, progress)
                _check_layout(method, first_state, journal.state, task.number + 1)
            results = _results(plan, journal.history, journal.rows, devices)
            output.save(results)
            journal.drop_spare()
        return results


def check_resumed(plan: Plan, output: Output) -> Results | None:
    """Refuses to resume something else. Returns the results if nothing is left to do."""
    if output.folder is None or not output.options.resume:
        return None
    finished = output.saved(Results)
    if finished or folder.checkpoints_in(output.folder):
        Manifest.load(output.folder).refuse_changes(plan.manifest, output.folder)
    return finished


@contextlib.contextmanager
def _journal(
    plan: Plan, output: Output, method: Method, first_state: Any, progress: Progress
) -> Iterator[RunJournal]:
    out, state, resumed = output.folder, first_state, None
    if out is not None and output.options.resume:
        resumed = Checkpoint.newest(out, progress)
    position = int(resumed.path.name) if resumed else 0
    if len(set(on_all_hosts(position))) > 1 or len(set(on_all_hosts(plan.data_checksum))) > 1:
        raise ExperimentError("The hosts see different data or checkpoints. Share both folders.")
    if resumed and resumed.history.phases and resumed.history.platform != jax.default_backend():
        progress.warn("The task under way starts again, as it was on another kind of device.")
        resumed = resumed.at_start_of_task()
    if resumed:
        done, steps = len(resumed.history.stages), sum(p.cost.steps for p in resumed.history.phases)
        state = resumed.restore(STATE, method.layout(first_state, done))
        progress.note(f"  resuming after {done} task(s) and {steps} step(s)")
    else:
        output.begin(plan.manifest)
    journal = RunJournal(out if is_first_host() else None, output.options, resumed, state)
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


def _learn(
    plan: Plan,
    method: Method,
    task: Task,
    key: jax.Array,
    devices: Devices,
    journal: RunJournal,
    progress: Progress,
) -> None:
    config, stream = plan.config, plan.stream
    # A batch larger than the data would be all padding beyond it.
    batch_size = min(config.recipe.batch_size, max(len(stream.train), len(stream.test)))
    train, test = (
        devices.loader(s, config.pipeline, batch_size) for s in (stream.train, stream.test)
    )
    trainer = Trainer(
        task,
        len(stream.tasks),
        train,
        config.recipe,
        config.optimizer,
        progress,
        devices,
        journal,
        config.diagnostics.diagnose,
    )

    def placed(state: Any) -> Any:
        """NumPy arrays stay on the host."""
        return jax.tree.map(
            lambda x: devices.replicate(x) if isinstance(x, jax.Array) else x, state
        )

    state = placed(method.learn(placed(journal.state), trainer, key))
    stage, nearest_mean = _evaluate(plan, method, state, task, test, devices, progress)
    journal.end_task(state, trainer.cost, stage, nearest_mean)
    progress.note(
        f"  task {task.number + 1}/{len(stream.tasks)}: "
        f"{stage.pooled:.2f}% on {len(set(stream.classes[: task.stop]))} classes"
    )


def _evaluate(
    plan: Plan,
    method: Method,
    state: Any,
    task: Task,
    test: Loader,
    devices: Devices,
    progress: Progress,
) -> tuple[Stage, Stage | None]:
    """The classifier's accuracy, and the nearest mean's."""
    stream, task_is_known = plan.stream, plan.config.stream.setting == "til"
    indices, seen = stream.test.between(0, task.stop), stream.tasks[: task.number + 1]
    labels, batches = stream.test.labels, []
    predict = functools.partial(method.predict, state, task=task)
    for chunk, scores in each_batch(predict, test, indices, devices, progress):
        known = labels[chunk] if task_is_known else None
        batches.append([best_labels(s, seen, known) for s in scores if s is not None])
    stages = [score_stage(p, labels[indices], seen, stream.classes) for p in np.hstack(batches)]
    return stages[0], stages[1] if len(stages) > 1 else None


def _results(plan: Plan, history: History, rows: list[dict[str, Any]], devices: Devices) -> Results:
    stream, cost, nearest = plan.stream, history.cost, history.nearest_mean_stages
    tallies = [row["reuse"] for row in rows if "reuse" in row]
    figures = plan.preset.figures_for(plan.given, len(stream.class_order))
    paper = figures.get(plan.config.optimizer.optimizer)
    return Results(
        **dict(summarise(history.stages)),
        nearest_mean=summarise(nearest) if nearest else None,
        class_order=list(stream.class_order),
        class_names=list(stream.class_names),
        task_sizes=[task.stop - task.start for task in stream.tasks],
        final_loss=list({row["task"]: row["loss"] for row in rows if "loss" in row}.values()),
        grad_evals_per_step=cost.grad_evals / cost.steps if cost.steps else 0.0,
        images_per_second=cost.images / cost.train_seconds if cost.steps else 0.0,
        **dataclasses.asdict(cost),
        reuse=from_tallies(tallies) if tallies else None,
        curvature=[{"task": row["task"]} | row["curvature"] for row in rows if "curvature" in row],
        config=plan.manifest.config,
        preset=plan.manifest.preset,
        paper=PaperFigures(avg=paper[0], last=paper[1]) if paper else None,
        weights_sha256=plan.manifest.weights_sha256,
        versions={"cflat_jax": cflat_jax.__version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        device=jax.devices()[0].device_kind,
        num_devices=devices.count,
    )
