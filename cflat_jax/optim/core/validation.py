"""Checks of hyper-parameters.

Only concrete numbers can be checked: schedules, and the tracers that `optax.inject_hyperparams`
passes under `jit`, go through.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np


def _check(holds: Callable[[float], bool], expected: str, /, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, jax.core.Tracer):
            continue
        array = np.asarray(value)
        is_number = array.ndim == 0 and array.dtype.kind in "iufV"  # bfloat16 is of kind V.
        if not (is_number and holds(float(array))):
            message = f"`{name}` must be {expected}, but got {value!r}."
            if is_number and array.dtype.itemsize == 2:  # Where 0.999 has been rounded to 1.
                message += " Give `optax.inject_hyperparams` hyperparam_dtype=jnp.float32."
            raise ValueError(message)


non_negative = partial(_check, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
positive = partial(_check, lambda x: 0 < x < math.inf, "a finite number above 0")
positive_integer = partial(_check, lambda x: x >= 1 and x.is_integer(), "a whole number, 1 or more")
decay = partial(_check, lambda x: 0 <= x < 1, "at least 0 and below 1")
fraction = partial(_check, lambda x: 0 <= x <= 1, "between 0 and 1")
share = partial(_check, lambda x: 0 < x <= 1, "above 0 and at most 1")


def radius(**values: Any) -> None:
    if any(isinstance(value, str) and value == "auto" for value in values.values()):
        raise ValueError(
            'Only `rho` can be "auto", in `sam`, `cflat`, `cflat_turbo` and `steady`. Give this '
            "radius a number."
        )
    non_negative(**{name: value for name, value in values.items() if not callable(value)})


def beta(value: Any) -> None:
    if not (isinstance(value, str) and value == "auto"):
        _check(lambda x: 0 <= x < math.inf, 'a finite number, 0 or more, or "auto"', beta=value)


def trigger(value: Any) -> None:
    if value is not None and not callable(value):
        expected = "a number, a schedule, or None to fire at every step"
        _check(lambda x: not math.isnan(x), expected, trigger=value)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be {' or '.join(map(repr, choices))}, but got {value!r}.")
