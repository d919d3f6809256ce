"""All problems, by name."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.forecaster import forecasting
from benchmarks.radius import development, held_out
from benchmarks.radius.problem import Problem


class Entry(NamedTuple):
    make: Callable[..., Problem]
    is_error: bool = False
    """Otherwise the score is a percentage, and higher is better."""
    needs: str | None = None
    """The flag that gives `make` the place of its data."""
    seeds: int = 5


def _at_a_lower_rate(make: Callable[[], Problem]) -> Callable[[], Problem]:
    return lambda: dataclasses.replace(make(), rate=1e-3)


HELD_OUT = {
    "rare-sandals": Entry(functools.partial(held_out.rare_clothes, label=5), needs="fashion"),
    "rare-shirts": Entry(functools.partial(held_out.rare_clothes, label=6), needs="fashion"),
    "wrong-clothes": Entry(held_out.wrong_clothes, needs="fashion"),
    "small-resnet": Entry(held_out.small_resnet, needs="cifar", seeds=3),
    "pretrained-resnet": Entry(held_out.pretrained_resnet, needs="cifar", seeds=3),
    "diabetes": Entry(held_out.diabetes, is_error=True),
    "friedman": Entry(held_out.friedman, is_error=True),
    "characters": Entry(held_out.characters, is_error=True),
    "forecast-720": Entry(functools.partial(forecasting, horizon=720), True, "ett", seeds=3),
}
DEVELOPMENT = {
    "digits": Entry(development.clean_digits),
    "wrong-digits": Entry(_at_a_lower_rate(development.wrong_digits)),
    "rare-digit": Entry(_at_a_lower_rate(lambda: development.rare_digit(8, kept=0.5))),
    "contrastive": Entry(development.digit_halves),
    "policy": Entry(development.digit_policy),
    "teacher": Entry(development.teacher),
    "waves-0.01": Entry(lambda: development.waves(0.01, noise=0), is_error=True),
    "waves-1": Entry(lambda: development.waves(1, noise=0), is_error=True),
    "waves-30": Entry(lambda: development.waves(30, noise=0), is_error=True),
    "noisy-waves": Entry(lambda: development.waves(1, noise=0.5), is_error=True),
    "forecast-96": Entry(functools.partial(forecasting, horizon=96), True, "ett", seeds=3),
}
PROBLEMS = HELD_OUT | DEVELOPMENT
