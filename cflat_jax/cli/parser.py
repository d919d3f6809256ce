"""The command's flags and help, generated from the groups of options."""

import argparse
import itertools
import re
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

import cflat_jax
from cflat_jax.cli.help import SECTIONS, Help, explanation
from cflat_jax.cli.own import with_objects
from cflat_jax.config.checking import fields_for
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import embedding
from cflat_jax.experiment.calibration import STRICTNESS
from cflat_jax.experiment.grid.axes import ComparisonOptions
from cflat_jax.experiment.grid.reproduction import ReproductionOptions
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.options import flag, without
from cflat_jax.paths import user_path
from cflat_jax.wording import did_you_mean

FIELDS = {n: f for groups in SECTIONS.values() for g in groups for n, f in g.model_fields.items()}
_NUMBER = re.compile(r"[-\d.,e]+%?")
_ABOUT = "Train image classifiers that learn new classes over time, and compare ways of doing so."
_WHERE_TO_BEGIN = (
    "To begin, put your images in a folder for each class, and type `cflat run --data FOLDER`. "
    "`cflat COMMAND --help` describes a command."
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break as soon as a longer flag is added.
        kwargs |= {"allow_abbrev": False, "add_help": False}
        super().__init__(argument_default=argparse.SUPPRESS, **kwargs)
        self.add_argument(
            "-h", "--help", action=Help, nargs="?", metavar="TOPIC", help="Show this help."
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -1,1 is a value, not a flag.

    def error(self, message: str) -> NoReturn:
        raise ExperimentError(f"{message}. See `{self.prog} --help`.")


def _add_option(section: argparse._ActionsContainer, name: str, field: FieldInfo) -> None:
    text = explanation(name, field).replace("%", "%%")
    if field.annotation in (bool, bool | None):
        section.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
    elif name == "sweep":
        section.add_argument(flag(name), action="extend", nargs="+", metavar="NAME=A,B", help=text)
    elif typing.get_origin(field.annotation) is typing.Literal:
        section.add_argument(flag(name), metavar="NAME", help=text)
    else:
        section.add_argument(
            flag(name), metavar="N" if "_per_" in name else name.split("_")[-1].upper(), help=text
        )


def _add_out(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", help="Folder for the results. Default: a new one under runs/.")
    command.add_argument("--quiet", action="store_true", help="Show no progress.")


def _add_common(command: argparse.ArgumentParser, *without: str) -> None:
    if "preset" not in without:
        command.add_argument(
            "--preset", help="Start from a name in `cflat presets`, a TOML file or PILOT's JSON."
        )
    _add_out(command)
    for title, groups in SECTIONS.items():
        section = command.add_argument_group(title)
        for name in dict.fromkeys(name for group in groups for name in group.model_fields):
            if name not in without:
                _add_option(section, name, FIELDS[name])


def _add_by(command: argparse.ArgumentParser, default: str) -> None:
    text = f"Whether the classifier or the nearest class mean predicts. Default: {default}."
    command.add_argument("--by", metavar="{classifier,nearest-mean}", help=text)


def _add_reject(command: argparse.ArgumentParser, purpose: str) -> None:
    text = (
        f"{purpose} The strictness is the share of each class's own images that may be taken for "
        f"unknown, from 0.001 to 0.5. Default: {STRICTNESS}."
    )
    command.add_argument("--reject", metavar="STRICTNESS", nargs="?", help=text)


def _with_strictness(argv: Sequence[str]) -> list[str]:
    """A bare --reject must not take the file that follows it for its value."""
    words = list(argv)
    for at, (word, following) in enumerate(itertools.pairwise([*argv, ""])):
        if word == "--reject" and (
            user_path(following).exists() or not _NUMBER.fullmatch(following)
        ):
            words[at] = f"--reject={STRICTNESS}"
    return words


def _add_own(command: argparse.ArgumentParser, kind: str) -> None:
    text = f"The run's {kind.replace('_', ' ')}, if it was your own."
    command.add_argument(flag(kind), metavar="FILE.py:NAME", help=text)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cflat", description=_ABOUT, epilog=_WHERE_TO_BEGIN)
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

    running = add_command("run", "Train a model on your images, or run one experiment.")
    _add_option(running, "dry_run", WorkerOptions.model_fields["dry_run"])
    _add_common(running)
    comparing = add_command(
        "compare", "Compare methods and optimizers over several class orders and seeds."
    )
    reproducing = add_command(
        "reproduce", "Run a published table, and show its figures beside ours."
    )
    reproducing.usage = "%(prog)s TABLE [options]"
    reproducing.epilog = "Further options override the presets. It goes on with what --out holds."
    reproducing.add_argument(
        "table", metavar="TABLE", help="One of table1 to table11, cflat, cflat-5 and cflat-20."
    )
    reproducing.add_argument(
        "--data",
        action="extend",
        nargs="+",
        metavar="NAME=DIR",
        help="Where a data set is. Default: NAME in --data-dir or ./data; cifar100 is downloaded.",
    )
    for command, grid in ((comparing, ComparisonOptions), (reproducing, ReproductionOptions)):
        for name, field in (grid.model_fields | WorkerOptions.model_fields).items():
            _add_option(command, name, field)
    _add_common(comparing, "optimizer")
    _add_common(reproducing, "optimizer", "method", "preset", "data", "overwrite")

    def on_a_run(name: str, summary: str, usage: str) -> argparse.ArgumentParser:
        command = add_command(name, summary)
        command.usage = f"%(prog)s RUN {usage}[options]"
        command.add_argument("run", metavar="RUN", help="The --out folder of a run.")
        if name not in ("learn", "forget", "strip"):
            _add_by(command, "as the run's --predict-by says")
        if name != "learn":
            for kind in ("method", "backbone"):
                _add_own(command, kind)
        return command

    learning = on_a_run(
        "learn",
        "Teach a finished run new or changed data, and save that as a new run.",
        "--data NEW ",
    )
    learning.epilog = "An option that is not given is as in RUN, rather than at its default."
    learning.add_argument("--dry-run", action="store_true", help="Only show what has changed.")
    learning.add_argument(
        "--sync", action="store_true", help="Also remove the images and classes that NEW lacks."
    )
    learning.add_argument(
        "--in-place", action="store_true", help="Replace RUN itself, once the new run is whole."
    )
    learning.add_argument(
        "--relearn", metavar="CLASS", nargs="+", help="Learn these forgotten classes again."
    )
    forgetting = on_a_run(
        "forget",
        "Remove classes from a finished run, and save that as a new run.",
        "CLASS [CLASS ...] ",
    )
    forgetting.add_argument("classes", metavar="CLASS", nargs="+", help="The classes to remove.")
    for kind in ("optimizer", "base_optimizer"):
        _add_own(forgetting, kind)
    _add_out(forgetting)
    _add_option(forgetting, "overwrite", FIELDS["overwrite"])
    for command in (learning, forgetting):
        command.add_argument(
            "--old-data",
            metavar="DATA",
            help="RUN's data if it has moved, or any test images of its classes.",
        )
    _add_common(learning, "preset")
    predicting = on_a_run(
        "predict", "Print each image's path, class and probability.", "IMAGE [IMAGE ...] "
    )
    predicting.add_argument(
        "images",
        metavar="IMAGE",
        nargs="+",
        help="Files, folders of them, or arrays as .npy or .npz.",
    )
    predicting.add_argument("--top", metavar="N", help="Print the N best classes.")
    _add_reject(predicting, "Print unknown for an image of none of the classes.")
    predicting.add_argument(
        "--task", metavar="N", help="After --setting til, the images' task from 1, or all."
    )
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
    _add_reject(evaluating, "Count the unknown images at this strictness.")
    for name in ("data_dir", "layout", "skip_unreadable"):
        _add_option(evaluating, name, FIELDS[name])
    for command in (predicting, evaluating):
        command.add_argument(
            "--pixel-range",
            metavar="LOW,HIGH",
            help="The images' black and white. Default: as in training.",
        )
    exporting = on_a_run("export", "Write a model as a program for JAX or ONNX Runtime.", "")
    exporting.add_argument(
        "--format", metavar="{jax,onnx}", help="The kind of program. Default: jax."
    )
    exporting.add_argument("--out", help="Folder for the files. Default: RUN/export.")
    _add_reject(exporting, "Write the thresholds for unknown images at this strictness.")
    stripping = on_a_run(
        "strip", "Copy a run without its images and paths, to pass it on.", "--out DIR "
    )
    stripping.add_argument("--out", required=True, help="A new folder for the copy.")
    embedder = add_command("embed", "Save a backbone's features of some images, to use as --data.")
    embedder.usage = "%(prog)s --data DIR --out FILE [options]"
    embedder.epilog = "The same command goes on after a kill, and adds any images that are new."
    embedder.add_argument("--out", required=True, metavar="FILE", help="The .npz file.")
    embedder.add_argument("--preset", help="Prepare the images as this preset does.")
    embedder.add_argument("--quiet", action="store_true", help="Show no progress.")
    for name in embedding.OPTIONS:
        _add_option(embedder, name, FIELDS[name])
    reporting = add_command("report", "Write an HTML page, with tables and figures for a paper.")
    reporting.usage = "%(prog)s DIR [DIR ...] [options]"
    reporting.add_argument(
        "run", metavar="DIR", nargs="+", help="Folders of finished work, to merge."
    )
    reporting.add_argument(
        "--out", help="Folder for the files. Default: DIR/report, or ./report for several."
    )
    _add_by(reporting, "classifier")
    reporting.add_argument(
        "--baseline",
        metavar="NAME",
        help="The optimizer or method against which the paired differences are taken, as the "
        "tables name it. Default: the comparison's.",
    )
    listing = add_command("presets", "List the published experiments, or show one's options.")
    listing.usage = "%(prog)s [NAME]"
    listing.add_argument("name", nargs="?", default=None, help="A preset, or a file of one.")
    return parser


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Returns the command and its options: as text, or as the objects that the text names."""
    argv = _with_strictness(argv)
    parser = build_parser()
    typed = vars(parser.parse_known_args(argv)[0])
    command = typed["command"]
    subparser = subparsers(parser)[command]
    known = subparser._option_string_actions
    # A table's --methods and --optimizers only narrow it, and a report's --baseline is a label.
    may_name_code = {"reproduce": without(typed, ReproductionOptions), "report": {}}
    named = with_objects(may_name_code.get(command, typed))
    for kind in ("method", "optimizer"):
        for choice in (named.get(kind), *(variant.choice for variant in named.get(f"{kind}s", ()))):
            for name, field in fields_for({kind: choice}).items():
                if name not in FIELDS and flag(name) not in known:
                    _add_option(subparser, name, field)
    namespace, unknown = parser.parse_known_args(argv)
    options = {name: value for name, value in vars(namespace).items() if name != "command"}
    options |= {name: v for name, v in named.items() if name not in typed or v is not typed[name]}
    if unknown:
        word = unknown[0].split("=")[0]
        hint = did_you_mean(word, known) or f" See `cflat {command} --help`."
        raise ExperimentError(f"`cflat {command}` has no option {word}.{hint}")
    if "sweep" in options:
        options["sweep"] = " ".join(options["sweep"])
    if command == "reproduce" and "data" in options:
        options["data"] = _places(options["data"])
    return command, options


def _places(words: list[str]) -> str | dict[str, str]:
    matches = [re.fullmatch(r"([\w-]+)=(.*)", word, re.DOTALL) for word in words]
    if not all(matches) and len(words) > 1:
        raise ExperimentError("Give each of several data sets as --data NAME=DIR.")
    return {match[1]: match[2] for match in matches if match} or words[0]


def subparsers(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return commands.choices
