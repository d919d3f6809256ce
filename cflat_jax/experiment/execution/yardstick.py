"""Measures what the untouched backbone scores, which a method that trains it ought to beat."""

import jax

from cflat_jax.experiment.execution.beginning import Origin
from cflat_jax.experiment.execution.equipment import Equipment
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.methods.simplecil import SimpleCIL
from cflat_jax.options import Options
from cflat_jax.training.trainer import Trainer


def _is_cheap_to_compare(plan: Plan, trained_images: int) -> bool:
    """A pass without gradients costs a third of one with, so this is a ninth of the training."""
    has_first_weights = bool(plan.backbone.pretrained) and not plan.stream.earlier_tasks
    images = len(plan.stream.train) + len(plan.stream.test)
    return has_first_weights and bool(plan.stream.test) and 3 * images <= trained_images


def class_means_last(equipment: Equipment, trained_images: int) -> float | None:
    """Returns the last accuracy of SimpleCIL with the same pretrained weights, if that is cheap."""
    plan = equipment.plan
    if not _is_cheap_to_compare(plan, trained_images):
        return None
    simple = SimpleCIL(plan.method.backbone, plan.method.tasks, Options())
    equipment = equipment.for_method(simple)
    key = jax.random.key(0)
    state = simple.init(Origin.of(plan).variables, key)
    for task in simple.tasks:
        state = simple.learn(state, Trainer(task, equipment.setup), key)
    stage, _ = equipment.scorer(state, simple.tasks[-1])
    return stage.pooled
