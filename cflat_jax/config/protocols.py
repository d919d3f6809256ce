"""The defaults of the online protocol, and what does not go with it."""

from typing import Any

from cflat_jax.config.schema import Values, value_of
from cflat_jax.errors import ExperimentError
from cflat_jax.methods import METHODS, Method
from cflat_jax.methods.core.abilities import LearnsOnline, its
from cflat_jax.models.backbones import BackboneSource
from cflat_jax.models.vit import ViT
from cflat_jax.options import describe, flag

IMPLYING_ONLINE = ("hide_tasks", "blur", "tests_per_task")
_ONE_PASS = {"epochs": 1, "first_epochs": 1, "head_init": "random"}
"""A head that starts from the class means would read a task's images before they arrive."""


def is_online(values: Values) -> bool:
    return values.get("online", any(values.get(name) for name in IMPLYING_ONLINE))


def training_defaults(values: Values, backbone: BackboneSource) -> dict[str, Any]:
    """For a network from scratch, these are the settings of ER-ACE's paper."""
    if not values.get("online"):
        return {}
    defaults = _ONE_PASS | {"batch_size": 10}
    takes_sgd = not (backbone.pretrained or isinstance(backbone.module, ViT))
    if takes_sgd and value_of("base_optimizer", values) == "sgd":
        defaults |= {"lr": 0.1, "momentum": 0, "weight_decay": 0}
    return defaults


def refuse_conflicts(values: Values, method: type[Method]) -> None:
    """Takes the options with all their defaults."""
    if not values.get("online"):
        if values.get("hide_tasks") or values.get("blur"):
            raise ExperimentError("--hide-tasks and --blur are for --online. Leave them out.")
        return
    for name, needed in _ONE_PASS.items():
        if values[name] != needed:
            raise ExperimentError(
                f"--online shows each image once, so {flag(name)} cannot be {values[name]}."
            )
    if values.get("blur") and not values.get("hide_tasks"):
        raise ExperimentError("With --blur there are no tasks to tell. Leave out --no-hide-tasks.")
    if values.get("hide_tasks") and values["setting"] != "cil":
        raise ExperimentError(f"--setting {values['setting']} needs the tasks, which are hidden.")
    if values.get("hide_tasks") and values.get("plain_first_task"):
        raise ExperimentError("--plain-first-task needs the tasks, which are hidden.")

    ways = ["without tasks"] if values.get("hide_tasks") else ["with tasks", "without tasks"]
    if _way(method) not in ways:
        able = ", ".join(name for name, kind in METHODS.items() if _way(kind) in ways)
        how = "without being told the tasks" if _way(method) else "in one pass"
        raise ExperimentError(
            f"{describe(values['method'])} cannot learn {how}. Choose one of {able}."
        )


def _way(method: type[Method]) -> str | None:
    return its(method, LearnsOnline).learns_online
