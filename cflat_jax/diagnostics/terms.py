"""C-Flat's exact terms, and how they change from step to step: the paper's Figures 3, 4 and 7."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from cflat_jax.optim.core.vector import Vector, orthogonal, unit

RATIO_EDGES = np.linspace(-12, 12, 49)
_FOLLOWED = ("g", "g_0", "v_s", "v_f")


def cflat_terms(
    grad_fn: Callable[[Any], Any], params: Any, rho: float = 0.05
) -> dict[str, jax.Array]:
    """Returns the flat vectors g, g_s, g_0, g_f, v_s and v_f, at four gradients.

    It works under `jit`.
    """
    weights, unravel = ravel_pytree(params)

    def gradient_at(point: Vector) -> Vector:
        return Vector((ravel_pytree(grad_fn(unravel(*point.pieces)))[0],))

    theta = Vector((weights,))
    g = gradient_at(theta)
    g_s = gradient_at(theta + rho * unit(g))
    theta_p = theta + rho * unit(g_s - g)
    g_0 = gradient_at(theta_p)
    g_f = gradient_at(theta_p + rho * unit(g_0)) - g_0
    terms = {"g": g, "g_s": g_s, "g_0": g_0, "g_f": g_f}
    terms |= {"v_s": orthogonal(g_s - g, g), "v_f": orthogonal(g_f, g_0)}
    return {name: vector.pieces[0] for name, vector in terms.items()}


class TermHistory:
    """Compares each step's `cflat_terms` with those of `lag` steps before."""

    def __init__(self, lag: int = 5) -> None:
        self._past: collections.deque[dict[str, np.ndarray]] = collections.deque(maxlen=lag)

    def add(self, terms: dict[str, Any]) -> dict[str, Any]:
        """Takes one step's terms, and returns measurements of them by name.

        Each of g, g_0, v_s and v_f has a `_norm`, and a `_distance` and `_cosine` to its earlier
        value. Those two are None at first. A short vector moves little however it turns, so read
        both. `sharpness_ratios` and `flatness_ratios` count the entries of log|(g_s − g)/g| and
        log|g_f/g_s| in 48 bins from −12 to 12.
        """
        now = {name: np.asarray(vector) for name, vector in terms.items()}
        then = self._past[0] if len(self._past) == self._past.maxlen else None
        row: dict[str, Any] = {}
        for name in _FOLLOWED:
            row[f"{name}_norm"] = length = float(np.linalg.norm(now[name]))
            row[f"{name}_distance"] = then and float(np.linalg.norm(now[name] - then[name]))
            scale = then and length * float(np.linalg.norm(then[name]))
            row[f"{name}_cosine"] = (
                float(now[name] @ then[name]) / scale if then and scale else None
            )
        row["sharpness_ratios"] = _ratio_counts(now["g_s"] - now["g"], now["g"])
        row["flatness_ratios"] = _ratio_counts(now["g_f"], now["g_s"])
        self._past.append({name: now[name] for name in _FOLLOWED})
        return row


def _ratio_counts(correction: np.ndarray, reference: np.ndarray) -> list[int]:
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.log(np.abs(correction / (reference + 1e-12)))
    return np.histogram(ratios[np.isfinite(ratios)], RATIO_EDGES)[0].tolist()
