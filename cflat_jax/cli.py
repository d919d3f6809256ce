"""The `cflat` command: argument parsing and printing."""

import argparse
import shlex
import sys
import time
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import rich.console
from pydantic.fields import FieldInfo

import cflat_jax
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.backends.devices import ClusterOptions, connect, is_first_host
from cflat_jax.data.folder import images_in, readable
from cflat_jax.errors import ExperimentError, did_you_mean
from cflat_jax.experiment import compare, predict, report, run
from cflat_jax.experiment.comparison import ComparisonOptions
from cflat_jax.experiment.config import SECTIONS, check_group
from cflat_jax.experiment.presets import built_in_presets, load_preset
from cflat_jax.options import Options, flag
from cflat_jax.report.formats import terminal
from cflat_jax.report.tables import comparison_tables, run_tables
from cflat_jax.storage.folder import OutputOptions, checkpoints_in

_SECTIONS: dict[str, tuple[type[Options], ...]] = {
    "saving": (OutputOptions,),
    **SECTIONS,
    "several hosts": (ClusterOptions,),
}
_FIELDS = {n: f for groups in _SECTIONS.values() for g in groups for n, f in g.model_fields.items()}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: typing.Any) -> None:
        # An abbreviation that works today would break as soon as a longer flag is added.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise ExperimentError(f"{message}. See `{self.prog} --help`.")


def _add_option(section: argparse._ActionsContainer, name: str, field: FieldInfo) -> None:
    text = " ".join((field.description or "").split())
    if not field.is_required() and field.default not in (None, ()) and "Default" not in text:
        text += "" if field.annotation is bool else f" Default: {field.default}."
    text = text.replace("%", "%%")
    if field.annotation is bool:
        section.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
    elif name == "sweep":
        section.add_argument(flag(name), action="extend", nargs="+", metavar="NAME=A,B", help=text)
    elif typing.get_origin(field.annotation) is typing.Literal:
        choices = "{" + ",".join(typing.get_args(field.annotation)) + "}"
        section.add_argument(flag(name), metavar=choices, help=text)
    else:
        section.add_argument(
            flag(name), metavar="N" if "_per_" in name else name.split("_")[-1].upper(), help=text
        )


def _add_common(command: argparse.ArgumentParser, without: str = "") -> None:
    command.add_argument("--preset", help="Start from a name in `cflat presets`, or a TOML file.")
    command.add_argument("--out", help="Folder for the results. Default: a new one under runs/.")
    command.add_argument("--quiet", action="store_true", help="Show no progress.")
    for title, groups in _SECTIONS.items():
        section = command.add_argument_group(title)
        for name in dict.fromkeys(name for group in groups for name in group.model_fields):
            if name != without:
                _add_option(section, name, _FIELDS[name])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cflat", description="Continual learning with C-Flat Turbo.")
    parser.add_argument("--version", action="version", version=cflat_jax.__version__)
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="{run,compare,predict,report,presets}"
    )

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage="%(prog)s [options]",
            prog=f"cflat {name}",
        )

    _add_common(add_command("run", "Train one method with one optimizer through the tasks."))
    comparing = add_command("compare", "Run several optimizers on the same weights and batches.")
    for name, field in ComparisonOptions.model_fields.items():
        _add_option(comparing, name, field)
    _add_common(comparing, without="optimizer")
    predicting = add_command("predict", "Print each image's path and, after a tab, its class.")
    predicting.usage = "%(prog)s RUN IMAGE [IMAGE ...]"
    predicting.add_argument("run", metavar="RUN", help="The --out folder of a run.")
    predicting.add_argument("images", metavar="IMAGE", nargs="+", help="Files, or folders of them.")
    reporting = add_command("report", "Write an HTML page, and Markdown, CSV and LaTeX tables.")
    reporting.usage = "%(prog)s DIR"
    reporting.add_argument("run", metavar="DIR", help="The --out folder of a run or a comparison.")
    listing = add_command("presets", "List the paper's experiments, or show one's options.")
    listing.usage = "%(prog)s [NAME]"
    listing.add_argument("name", nargs="?", default=None, help="A preset or a TOML file.")
    return parser


def _presets(name: str | None) -> str:
    if name is None:
        lines = [f"{preset.name:<39}{preset.description}" for preset in built_in_presets()]
        return "\n".join([*lines, "", "`cflat presets NAME` shows where each value comes from."])
    preset = load_preset(name)
    lines = [preset.description or preset.name, ""]
    for option, value in sorted(preset.options.items()):
        text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        lines.append(f"{preset.origins[option]:<10} {flag(option)} {text}")
    for optimizer, (avg, last) in preset.figures.items():
        lines.append(f"The paper's figures for {optimizer}: Avg {avg:.2f}, Last {last:.2f}")
    return "\n".join(lines)


def _predictions(folder: str, places: list[str]) -> str:
    files = []
    for place in places:
        if not (found := images_in(place) if Path(place).is_dir() else [place]):
            raise ExperimentError(f"{place} has no images.")
        files += found
    names = predict(folder, files, progress=True)
    return "\n".join(f"{readable(file)}\t{name}" for file, name in zip(files, names, strict=True))


def _execute(argv: Sequence[str] | None) -> None:
    namespace, unknown = _parser().parse_known_args(argv)
    options = vars(namespace)
    command = options.pop("command")
    if unknown:
        word = unknown[0].split("=")[0]
        known = {*_FIELDS, "preset", "out", "quiet", *ComparisonOptions.model_fields}
        known -= {*ComparisonOptions.model_fields} if command == "run" else {"optimizer"}
        hint = did_you_mean(word, map(flag, known)) or f" See `cflat {command} --help`."
        raise ExperimentError(f"`cflat {command}` has no option {word}.{hint}")

    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if command == "presets":
        console.print(_presets(options["name"]), soft_wrap=True)
        return

    if command == "predict":
        print(_predictions(options["run"], options["images"]))
        return

    if command == "report":
        print(report(options["run"]))
        return

    if "sweep" in options:
        options["sweep"] = " ".join(options["sweep"])
    if options.get("resume") and not options.get("out"):
        raise ExperimentError("--resume needs --out, the folder to continue.")
    connect(check_group(ClusterOptions, options))
    keep_scratch_memory()
    options = {k: v for k, v in options.items() if k not in ClusterOptions.model_fields}
    out = Path(options.pop("out", None) or time.strftime(f"runs/{command}-%Y%m%d-%H%M%S"))
    progress = not options.pop("quiet", False)
    try:
        if command == "run":
            summary = run_tables(run(out=out, progress=progress, **options))
        else:
            summary = comparison_tables(compare(out=out, progress=progress, **options))
    except KeyboardInterrupt:
        if checkpoints_in(out) or command == "compare":
            raise KeyboardInterrupt(
                f". To go on: cflat {command} --resume --out {shlex.quote(str(out))}"
            ) from None
        raise
    if is_first_host():
        console.print(*map(terminal, summary))
        console.print(f"Saved in {out}", soft_wrap=True)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _execute(argv)
    except (ExperimentError, OSError) as error:
        print(f"cflat: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        print(f"cflat: interrupted{interruption}", file=sys.stderr)
        return 130
    return 0
