"""How flat a loss is around given parameters.

Each function takes `loss_fn(params, *args)`. Data passed as `args` stays out of the compiled
program, so the same `loss_fn` is compiled once for all batches. Only the floating-point arrays of
`params` are moved, so it may also hold random keys and counters.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from cflat_jax.optim.core.trained import floats_of, with_floats
from cflat_jax.optim.xla_cpu.convolutions import with_fast_convolutions

LossFn = Callable[..., jax.Array]


@functools.partial(jax.jit, static_argnames="loss_fn")
def _expansion(loss_fn: LossFn, params: Any, args: Any, offset: Any, direction: Any) -> Any:
    """Gives the loss, its gradient, and the Hessian times `direction`, at `params` + `offset`."""
    origin, unravel = ravel_pytree(floats_of(params))
    evaluate = jax.value_and_grad(lambda point: loss_fn(with_floats(params, unravel(point)), *args))

    def expand(point: jax.Array, direction: jax.Array) -> Any:
        (value, gradient), (_, product) = jax.jvp(evaluate, (point,), (direction,))
        return value, gradient, product

    return with_fast_convolutions(expand)(origin + offset, direction)


@functools.partial(jax.jit, static_argnames="loss_fn")
def _value(loss_fn: LossFn, params: Any, args: Any) -> jax.Array:
    return loss_fn(params, *args)


class _Local:
    """The loss as a function of a flat offset, with the iterations around it in float64."""

    def __init__(self, loss_fn: LossFn, params: Any, args: Any) -> None:
        self._expand = functools.partial(_expansion, loss_fn, params, args)
        shape = jax.eval_shape(lambda: ravel_pytree(floats_of(params))[0])
        self.zero = np.zeros(shape.size)
        self._dtype = shape.dtype

    def __call__(self, offset: np.ndarray, direction: np.ndarray) -> list[np.ndarray]:
        outputs = self._expand(offset.astype(self._dtype), direction.astype(self._dtype))
        return [np.asarray(output, np.float64) for output in outputs]

    def uphill(self) -> np.ndarray:
        """Returns the gradient's direction, or a fixed random one at a stationary point."""
        gradient = self(self.zero, self.zero)[1]
        return _unit(
            gradient if gradient.any() else np.random.default_rng(0).normal(size=len(gradient))
        )


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)


def sharpness(
    loss_fn: LossFn, params: Any, *args: Any, rho: float = 0.05, steps: int = 10
) -> float:
    """Returns the zeroth-order sharpness: the largest rise of the loss within a radius `rho`.

    It climbs on the sphere from SAM's point for `steps` steps, so it is a lower bound.
    """
    local = _Local(loss_fn, params, args)
    base = local(local.zero, local.zero)[0]
    heading = local.uphill()
    rise = 0.0
    for _ in range(steps):
        value, gradient, _ = local(rho * heading, local.zero)
        heading = _unit(gradient)
        rise = max(rise, float(value - base))
    return rise


def flatness(loss_fn: LossFn, params: Any, *args: Any, rho: float = 0.05, steps: int = 10) -> float:
    """Returns the first-order flatness: `rho` times the largest gradient norm within that radius.

    It climbs along the gradient of the norm, H·g, so it is a lower bound too.
    """
    local = _Local(loss_fn, params, args)
    offset = local.zero
    steepest = 0.0
    for _ in range(steps + 1):
        gradient = local(offset, local.zero)[1]
        steepest = max(steepest, float(np.linalg.norm(gradient)))
        offset = rho * _unit(
            local(offset, _unit(gradient))[2] if gradient.any() else local.uphill()
        )
    return rho * steepest


def top_eigenvalue(loss_fn: LossFn, params: Any, *args: Any, steps: int = 20) -> float:
    """Returns the Hessian's largest eigenvalue, from `steps` Lanczos iterations."""
    local = _Local(loss_fn, params, args)
    previous = local.zero
    vector = _unit(np.random.default_rng(0).normal(size=len(local.zero)))
    diagonal = []
    beside = [0.0]
    for _ in range(min(steps, len(vector))):
        product = local(local.zero, vector)[2]
        diagonal.append(product @ vector)
        residual = product - diagonal[-1] * vector - beside[-1] * previous
        beside.append(float(np.linalg.norm(residual)))
        if beside[-1] <= 1e-6 * np.linalg.norm(product):  # The Hessian has no further directions.
            break
        previous = vector
        vector = residual / beside[-1]
    return float(np.linalg.eigvalsh(np.diag(diagonal) + np.diag(beside[1:-1], -1))[-1])


def hessian_trace(
    loss_fn: LossFn, params: Any, *args: Any, samples: int = 20, seed: int = 0
) -> tuple[float, float]:
    """Returns Hutchinson's estimate of the Hessian's trace, and its standard error."""
    local = _Local(loss_fn, params, args)
    rng = np.random.default_rng(seed)
    signs = (rng.choice([-1.0, 1.0], len(local.zero)) for _ in range(max(samples, 2)))
    estimates = [probe @ local(local.zero, probe)[2] for probe in signs]
    return float(np.mean(estimates)), float(np.std(estimates, ddof=1) / len(estimates) ** 0.5)


def landscape(
    loss_fn: LossFn,
    params: Any,
    *args: Any,
    offsets: Sequence[float],
    directions: Sequence[Any] | int = 1,
    seed: int = 0,
) -> np.ndarray:
    """Returns the loss on a line or a plane through `params`.

    The result has an axis for each direction, with a value for each of the `offsets`. `directions`
    is a list of trees like `params`, or the number of random ones to draw. A random one has the
    norm of the weights in each slice along a leaf's last axis, and leaves biases and scales alone.
    """
    origin = floats_of(params)
    if isinstance(directions, int):
        rng = np.random.default_rng(seed)
        draw = functools.partial(jax.tree.map, lambda leaf: _filter_normalised(leaf, rng), origin)
        directions = [draw() for _ in range(directions)]
    values = np.empty((len(offsets),) * len(directions))
    for index in np.ndindex(values.shape):
        point = origin
        for position, direction in zip(index, directions, strict=True):
            point = optax.tree.add_scale(point, offsets[position], floats_of(direction))
        values[index] = _value(loss_fn, with_floats(params, point), args)
    return values


def _filter_normalised(leaf: jax.Array, rng: np.random.Generator) -> jax.Array:
    weights = np.asarray(leaf, np.float64)
    noise = rng.normal(size=jnp.shape(leaf))
    if weights.ndim < 2:
        return jnp.zeros_like(leaf)
    within = tuple(range(weights.ndim - 1))
    ratio = np.sqrt(np.sum(weights**2, within) / np.sum(noise**2, within))
    return jnp.asarray(noise * ratio, leaf.dtype)
