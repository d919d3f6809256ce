"""Replay: cross-entropy over all seen classes, on the new images and the exemplars."""

from cflat_jax.methods.core.classifier import SeenClassesObjective
from cflat_jax.methods.core.rehearsal import Rehearsal


class Replay(Rehearsal):
    objective_type = SeenClassesObjective
