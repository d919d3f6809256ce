"""The command's flags and help, generated from the groups of options."""

import argparse
import re
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

import cflat_jax
from cflat_jax.backends.devices import ClusterOptions
from cflat_jax.errors import ExperimentError, did_you_mean
from cflat_jax.experiment.config import SECTIONS, ComparisonOptions
from cflat_jax.options import Options, flag
from cflat_jax.storage.folder import OutputOptions

_SECTIONS: dict[str, tuple[type[Options], ...]] = {
    "saving": (OutputOptions,),
    **SECTIONS,
    "several hosts": (ClusterOptions,),
}
FIELDS = {n: f for groups in _SECTIONS.values() for g in groups for n, f in g.model_fields.items()}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break as soon as a longer flag is added.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **kwargs)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -1,1 is a value, not a flag.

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


def _add_common(command: argparse.ArgumentParser, *without: str) -> None:
    if "preset" not in without:
        command.add_argument(
            "--preset", help="Start from a name in `cflat presets`, or a TOML file."
        )
    command.add_argument("--out", help="Folder for the results. Default: a new one under runs/.")
    command.add_argument("--quiet", action="store_true", help="Show no progress.")
    for title, groups in _SECTIONS.items():
        section = command.add_argument_group(title)
        for name in dict.fromkeys(name for group in groups for name in group.model_fields):
            if name not in without:
                _add_option(section, name, FIELDS[name])


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cflat", description="Continual learning with C-Flat Turbo.")
    parser.add_argument("--version", action="version", version=cflat_jax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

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
    _add_common(comparing, "optimizer")

    def on_a_run(name: str, summary: str, usage: str) -> argparse.ArgumentParser:
        command = add_command(name, summary)
        command.usage = f"%(prog)s RUN {usage}[options]"
        command.add_argument("run", metavar="RUN", help="The --out folder of a run.")
        if name != "learn":
            command.add_argument(
                "--by", metavar="{classifier,nearest-mean}", help="Default: classifier."
            )
        return command

    learning = on_a_run(
        "learn", "Take a finished run through new data, as a new run.", "--data NEW "
    )
    learning.epilog = "An option that is not given is as in RUN, rather than at its default."
    learning.add_argument(
        "--old-data",
        metavar="DATA",
        help="RUN's data, if it has moved; or test images of its classes.",
    )
    _add_common(learning, "preset")
    predicting = on_a_run(
        "predict", "Print each image's path and, after a tab, its class.", "IMAGE [IMAGE ...] "
    )
    predicting.add_argument("images", metavar="IMAGE", nargs="+", help="Files, or folders of them.")
    predicting.add_argument("--top", metavar="N", help="The N best classes, each with its score.")
    forms = predicting.add_mutually_exclusive_group()
    for form in ("json", "csv"):
        forms.add_argument(
            f"--{form}",
            dest="form",
            action="store_const",
            const=form,
            help=f"Print {form.upper()}.",
        )
    evaluating = on_a_run(
        "evaluate", "Test a model: accuracy by class, and a confusion matrix.", "--data DIR "
    )
    evaluating.add_argument("--data", required=True, help="Labelled images, as for `cflat run`.")
    evaluating.add_argument("--out", help="Folder for the files. Default: RUN/evaluation.")
    for name in ("data_dir", "layout"):
        _add_option(evaluating, name, FIELDS[name])
    for command in (predicting, evaluating):
        command.add_argument(
            "--pixel-range",
            metavar="LOW,HIGH",
            help="The images' black and white. Default: as in training.",
        )
    exporting = on_a_run("export", "Write a model as a program that needs only JAX.", "")
    exporting.add_argument("--out", help="Folder for the files. Default: RUN/export.")
    reporting = add_command("report", "Write an HTML page, and Markdown, CSV and LaTeX tables.")
    reporting.usage = "%(prog)s DIR"
    reporting.add_argument("run", metavar="DIR", help="The --out folder of a run or a comparison.")
    listing = add_command("presets", "List the paper's experiments, or show one's options.")
    listing.usage = "%(prog)s [NAME]"
    listing.add_argument("name", nargs="?", default=None, help="A preset or a TOML file.")
    return parser


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the options that were given, as text."""
    parser = build_parser()
    namespace, unknown = parser.parse_known_args(argv)
    options = vars(namespace)
    command = options.pop("command")
    if unknown:
        word = unknown[0].split("=")[0]
        known = subparsers(parser)[command]._option_string_actions
        hint = did_you_mean(word, known) or f" See `cflat {command} --help`."
        raise ExperimentError(f"`cflat {command}` has no option {word}.{hint}")
    if "sweep" in options:
        options["sweep"] = " ".join(options["sweep"])
    return command, options


def subparsers(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return commands.choices
