"""`--help` shows the options that most people need, and `--help TOPIC` the rest."""

import argparse
import sys
from collections.abc import Collection, Mapping
from typing import Any

from cflat_jax.backends.hosts import ClusterOptions
from cflat_jax.config import schema
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.methods import METHODS
from cflat_jax.options import Options
from cflat_jax.training.optimizers import OPTIMIZERS, optimizer_defaults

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


def owners(option: str) -> str:
    """Returns what begins the help of an option that only a few methods have."""
    names = [name for name, kind in METHODS.items() if option in kind.options_type.model_fields]
    return f"For {', '.join(names)}. " if 0 < len(names) <= 3 else ""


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
            self.help = f"More on {', '.join(named)}, a method or optimizer by name, or all."
            for action in actions:
                action.help = action.help if action.dest in shown else argparse.SUPPRESS
        if topic in METHODS:
            parser.description = sys.modules[METHODS[topic].__module__].__doc__
        parser.print_help()
        parser.exit()
