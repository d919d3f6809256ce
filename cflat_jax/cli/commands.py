"""What each command does and prints."""

import contextlib
import functools
import shlex
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rich.console

from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.backends.hosts import ClusterOptions, connect, is_first_host
from cflat_jax.cli.parser import parse
from cflat_jax.cli.predictions import print_predictions
from cflat_jax.config.checking import check_group
from cflat_jax.config.presets import built_in_presets, load_preset
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import (
    Changes,
    Model,
    compare,
    embed,
    evaluate,
    export,
    forget,
    learn,
    load,
    report,
    reproduce,
    run,
    strip,
)
from cflat_jax.experiment.grid.reproduction import workers_for
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.experiment.trained.evaluation import CONFUSION_NAME, IMAGES_NAME
from cflat_jax.options import flag, without
from cflat_jax.paths import readable, user_path
from cflat_jax.report.cells import Table
from cflat_jax.report.comparisons import comparison_tables
from cflat_jax.report.conclusions import conclusions
from cflat_jax.report.costs import cost_table
from cflat_jax.report.formats import terminal
from cflat_jax.report.tables import evaluation_table, published, run_tables
from cflat_jax.storage.comparison_folder import saved_baseline
from cflat_jax.storage.manifest import Manifest, Request
from cflat_jax.storage.results import Comparison, Planned, Results
from cflat_jax.wording import counted


def _presets(name: str | None) -> str:
    if name is None:
        lines = [f"{preset.name:<39}{preset.description}" for preset in built_in_presets()]
        return "\n".join([*lines, "", "`cflat presets NAME` shows where each value comes from."])
    preset = load_preset(name)
    lines = [preset.description or preset.name, ""]
    for option, value in sorted(preset.options.items()):
        text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        lines.append(f"{preset.origins[option]:<10} {flag(option)} {text}")
    lines += [published(optimizer, *figures) for optimizer, figures in preset.figures.items()]
    return "\n".join([*lines, *(f"Not honoured: {key}" for key in preset.unhonoured)])


def _show(*tables: Table) -> None:
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # A file has no edge at which to fold a table.
        console.width = 160
    console.print(*map(terminal, tables))


def _show_outcome(found: Results | Comparison | Planned, out: str, is_saved: bool) -> None:
    if isinstance(found, Comparison):
        _show(*comparison_tables(found, baseline=saved_baseline(user_path(out))))
    elif isinstance(found, Planned):
        _show(cost_table([found]))
    else:
        _show(*run_tables(found))
    if is_saved:
        print(f"Saved in {readable(out)}")
    if isinstance(found, Comparison) and (sentences := conclusions(found)):
        print("", *sentences, sep="\n")


def _evaluate(run: str, model: Model, out: str | None = None, **options: Any) -> None:
    target = user_path(out or Path(run, "evaluation"))
    _show(evaluation_table(evaluate(model, out=target, **options)))
    print(f"Each image: {readable(str(target / IMAGES_NAME))}")
    print(f"Confusion matrix: {readable(str(target / CONFUSION_NAME))}")


def _export(run: str, model: Model, out: str | None = None, **options: Any) -> None:
    print(readable(str(export(model, out or Path(run, "export"), **options))))


def _embed(quiet: bool = False, **options: Any) -> None:
    keep_scratch_memory()
    try:
        print(readable(str(embed(progress=not quiet, **options))))
    except KeyboardInterrupt:
        raise KeyboardInterrupt(". To go on, give the same command again.") from None


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Lets a command clear up when it is told to end."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _written_at(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_ino, file.stat().st_mtime_ns) if file.is_file() else None


def _default_out(command: str, options: dict[str, Any]) -> str:
    if command == "reproduce":  # The same command then goes on with the same table.
        suffix = "-small" if options.get("scale") == "small" else ""
        return f"runs/{options['table']}{suffix}"
    return time.strftime(f"runs/{command}-%Y%m%d-%H%M%S")


def _train(command: str, options: dict[str, Any], argv: list[str]) -> None:
    if options.get("resume") and not options.get("out") and command != "reproduce":
        raise ExperimentError("--resume needs --out, the folder to continue.")
    out = options.pop("out", None)
    in_place = options.get("in_place")
    if not (out or in_place):
        out = _default_out(command, options)
        argv = [*argv, "--out", out]
    folder = options["run"] if in_place else out
    description = user_path(folder) / (Request if command == "compare" else Manifest).file_name
    before = _written_at(description)
    progress = not options.pop("quiet", False)
    train: Any = {f.__name__: f for f in (run, learn, forget, compare, reproduce)}[command]
    try:
        connect(check_group(ClusterOptions, options))
        # Whether JAX may reserve the GPUs' memory is settled before it starts.
        if command == "reproduce":
            workers_for(options["table"], options)
        else:
            check_group(WorkerOptions, options).prepare(None)
        keep_scratch_memory()
        options = without(options, ClusterOptions)
        found = train(out=out, progress=progress, **options)
    except KeyboardInterrupt:
        # Until then the folder holds nothing of this experiment, and perhaps another.
        if command != "forget" and not in_place and _written_at(description) != before:
            argv = [*(word for word in argv if word not in ("--overwrite", "--resume")), "--resume"]
        raise KeyboardInterrupt(f". To go on: cflat {shlex.join(argv)}") from None
    if isinstance(found, Changes):
        print(
            *found.lines(),
            "Nothing is new." if found.is_empty else "Nothing was written.",
            sep="\n",
        )
        return
    if is_first_host():
        _show_outcome(found, folder, is_saved=not options.get("dry_run"))
    if isinstance(found, Comparison) and found.failures:
        raise ExperimentError(
            f"{counted(len(found.failures), 'run')} failed. The others are saved."
        )


def execute(argv: list[str]) -> None:
    command, options = parse(argv)
    if command == "presets":
        print(_presets(**options))
    elif command == "report":
        print(readable(str(report(*options.pop("run"), **options))))
    elif command == "strip":
        with _interrupted_by_sigterm():
            print(readable(str(strip(**options))))
    elif command == "embed":
        _embed(**options)
    elif command in ("predict", "evaluate", "export"):
        users_objects = {
            kind: options.pop(kind) for kind in ("method", "backbone") if kind in options
        }
        opener = functools.partial(load, options["run"], progress=True, **users_objects)
        if command == "predict":
            print_predictions(opener, **{k: v for k, v in options.items() if k != "run"})
        elif command == "evaluate":
            _evaluate(model=opener(), **options)
        else:
            _export(model=opener(), **options)
    else:
        _train(command, options, argv)
