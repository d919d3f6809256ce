"""`--help` shows the options that most people need, and `--help TOPIC` the rest."""

import argparse
import re
import sys
import textwrap
import typing
from collections.abc import Collection, Mapping
from typing import Any

from pydantic.fields import FieldInfo

from cflat_jax.backends.hosts import ClusterOptions
from cflat_jax.config import schema
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.methods import METHODS
from cflat_jax.options import Options
from cflat_jax.training.optimizers import (
    OPTIMIZERS,
    OptimizerOptions,
    describe_defaults,
    optimizer_defaults,
)

SECTIONS: dict[str, tuple[type[Options], ...]] = {
    **schema.SECTIONS,
    "saving": (schema.SavingOptions,),
    "hosts": (ClusterOptions,),
}
_COMMON = {
    "data": "A folder with a folder of images for each class, or a data set.",
    "preset": "Start from a published experiment. `cflat presets` lists them.",
    "method": "How to learn, such as probe, icarl or ease.",
    "optimizer": "How to seek flat minima, such as turbo, cflat or vanilla.",
    "rho": "The radius of its perturbations, or auto.",
    "backbone": "The network, such as resnet18 or a Hugging Face name.",
    "increment": "The number of classes in each task.",
    "memory": "The number of old images to keep.",
    "epochs": "The number of epochs in each task.",
    "batch_size": "The number of images in a step.",
    "lr": "The learning rate.",
    "seed": "The seed of the weights, batches and augmentation.",
    "workers": "Make this many runs at once.",
    "out": "The folder for the results.",
    "resume": "Continue what that folder holds.",
    "dry_run": "Only say what it would do, and write nothing.",
}
"""What the first screen of a command that trains says of the options that it shares."""
_WIDTH = 80


def _topics() -> Mapping[str, Collection[str]]:
    """Returns the options of each topic."""
    sections = SECTIONS | {"workers": (WorkerOptions,)}
    topics = {t: [n for g in groups for n in g.model_fields] for t, groups in sections.items()}
    topics |= {name: ["method", *kind.options_type.model_fields] for name, kind in METHODS.items()}
    return topics | {name: ["optimizer", *optimizer_defaults(name)] for name in OPTIMIZERS}


def method_description(name: str) -> str:
    """A method's file begins with what it does, and where it departs from its paper."""
    return sys.modules[METHODS[name].__module__].__doc__ or ""


def explanation(option: str, field: FieldInfo) -> str:
    """Says what the option does, with its default and its choices."""
    sentences = [" ".join((field.description or "").split())]
    owners = [name for name, kind in METHODS.items() if option in kind.options_type.model_fields]
    if 0 < len(owners) <= 3:
        sentences.insert(0, f"For {', '.join(owners)}.")
    if "Default" not in sentences[-1] and field.annotation is not bool:
        if field is OptimizerOptions.model_fields.get(option):
            sentences.append(describe_defaults(option))
        elif not field.is_required() and field.default not in (None, ()):
            sentences.append(f"Default: {field.default}.")
    if typing.get_origin(field.annotation) is typing.Literal:
        sentences.append(f"One of: {', '.join(typing.get_args(field.annotation))}.")
    return " ".join(sentences)


def _overview(parser: argparse.ArgumentParser, actions: list[argparse.Action]) -> str:
    """Gives the common options and the command's own a sentence each."""
    topics = _topics()
    offered = {action.dest: action for action in actions}
    on_request = {name for names in topics.values() for name in names} | {"quiet"}
    own = [name for name in offered if name not in on_request and name not in _COMMON]
    rows = {}
    for name in (*own, *(name for name in _COMMON if name in offered)):
        action = offered[name]
        typed = action.option_strings[0] if action.option_strings else str(action.metavar)
        rows[typed] = _COMMON.get(name) or re.split(r"(?<=\.) ", action.help or "")[0]
    indent = max(map(len, rows)) + 4
    lines = [
        textwrap.fill(
            text, _WIDTH, initial_indent=f"  {typed}".ljust(indent), subsequent_indent=" " * indent
        )
        for typed, text in rows.items()
    ]
    named = [
        t
        for t in topics
        if t not in (*METHODS, *OPTIMIZERS) and {*offered} & {*topics[t]} - {"dry_run"}
    ]
    more = (
        f"{parser.epilog or ''} For defaults and further options, give --help a topic: "
        f"{', '.join(named)}, the name of a method or an optimizer, or all."
    )
    opening = parser.format_usage() + textwrap.fill(parser.description or "", _WIDTH)
    return "\n\n".join([opening, "\n".join(lines), textwrap.fill(more.strip(), _WIDTH)])


class Help(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, topic: Any, *__: object) -> None:
        actions = [action for action in parser._actions if action is not self]
        trains = any(action.dest == "epochs" for action in actions)  # Others have few options.
        shown = _topics().get(topic)
        if trains and shown is None and topic != "all":
            print(_overview(parser, actions))
            parser.exit()
        if trains and shown:
            for action in parser._actions:
                if action.dest not in shown:
                    action.help = argparse.SUPPRESS
        if topic in METHODS:
            parser.description = method_description(topic)
        parser.print_help()
        parser.exit()
