"""`--help` shows the options that most people need, and `--help TOPIC` the rest."""

import argparse
import sys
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
_COMMON = {"data", "increment", "method", "memory", "backbone", "epochs", "batch_size", "lr"}
_COMMON |= {"seed", "optimizer", "rho", "resume", "workers", "dry_run"}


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


class Help(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: Any, topic: Any, *__: Any) -> None:
        topics = _topics()
        actions = [a for a in parser._actions if a is not self]
        on_request = {name for names in topics.values() for name in names} - _COMMON
        offered = {action.dest for action in actions}
        if "epochs" in offered:  # The commands that do not train have few options.
            shown = topics.get(topic, offered if topic == "all" else offered - on_request)
            named = [
                t for t in topics if t not in (*METHODS, *OPTIMIZERS) and offered & {*topics[t]}
            ]
            self.help = (
                f"Show the options of a topic: {', '.join(named)}, "
                "the name of a method or an optimizer, or all."
            )
            for action in actions:
                action.help = action.help if action.dest in shown else argparse.SUPPRESS
        if topic in METHODS:
            parser.description = method_description(topic)
        parser.print_help()
        parser.exit()
