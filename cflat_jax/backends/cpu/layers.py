"""Layers with the values and variables of Flax's own.

XLA's CPU compiler fuses cheap operations into every consumer. In a residual network it thus
recomputes whole chains of norms, activations and shortcuts, inside transposes that read their
inputs out of order. The barriers here make it compute each tensor once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier as barrier

from cflat_jax.backends.layers import NORM_EPSILON, NORM_MOMENTUM, CompilerOptions, Layers

_HAS_SLOW_KERNEL_GRADIENT = jax.__version_info__ < (0, 12)


@functools.cache
def _compiler_options() -> CompilerOptions:
    """Keeps convolutions from XLA's library YNNPACK. Its older one, Eigen, is faster at them."""
    kinds = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    options: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": kinds}
    try:
        jax.jit(jnp.negative).lower(0.0).compile(options)
    except jax.errors.JaxRuntimeError:  # Another XLA may lack the option.
        return ()
    return tuple(options.items())


class CpuLayers(Layers):
    @property
    def compiler_options(self) -> CompilerOptions:
        return _compiler_options()

    def precisely(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function  # A CPU has only one precision for float32.

    def convolve(self, *arguments: Any, **options: Any) -> jax.Array:
        x, kernel, strides, _ = arguments
        is_three_by_three = kernel.shape[:2] == (3, 3)
        if is_three_by_three and x.shape[1] * x.shape[2] < 9:
            return _by_patches(x, kernel, strides[0])
        if is_three_by_three and _HAS_SLOW_KERNEL_GRADIENT and tuple(strides) == (1, 1):
            return _convolve(x, kernel)
        return super().convolve(*arguments, **options)

    def batch_norm(
        self, x: jax.Array, train: bool, valid: jax.Array | None, name: str
    ) -> jax.Array:
        return BatchNorm(NORM_MOMENTUM, NORM_EPSILON, name=name)(x, train, valid)

    def relu(self, x: jax.Array) -> jax.Array:
        return relu(x)

    def gelu(self, x: jax.Array) -> jax.Array:
        return gelu(x)

    def attention(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        """With the heads in front, the tokens × tokens weights are never transposed."""
        query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
        weights = jax.nn.softmax((query / math.sqrt(query.shape[-1])) @ key.mT)
        return (weights @ value).swapaxes(1, 2)

    def once(self, x: Any) -> Any:
        return once(x)


@jax.custom_vjp
def once(x: jax.Array) -> jax.Array:
    """Returns its argument. Both `x` and its gradient are computed once, and stored."""
    return barrier(x)


once.defvjp(lambda x: (barrier(x), None), lambda _, g: (barrier(g),))


@jax.custom_vjp
def gelu(x: jax.Array) -> jax.Array:
    """Goes through erf, which is quicker than JAX's erfc, and keeps only `x` for the gradient."""
    return x * _normal_cdf(x)


def _normal_cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5))


def _gelu_backward(x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
    x, g = barrier((x, g))
    return (g * (_normal_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),)


gelu.defvjp(lambda x: (x * _normal_cdf(x), x), _gelu_backward)


@jax.custom_vjp
def relu(x: jax.Array) -> jax.Array:
    return barrier(jnp.maximum(x, 0))


def _relu_forward(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y = barrier(jnp.maximum(x, 0))
    return y, y


relu.defvjp(_relu_forward, lambda y, g: (barrier(jnp.where(y > 0, g, 0)),))


def _plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _neighbours(x: jax.Array, axis: int) -> jax.Array:
    """Returns (pixels, 3·channels): each pixel between its two neighbours along `axis`."""
    padded = jnp.pad(x, [(1, 1) if a == axis else (0, 0) for a in range(4)])
    shifted = [lax.slice_in_dim(padded, at, at + x.shape[axis], axis=axis) for at in range(3)]
    return jnp.concatenate(shifted, -1).reshape(-1, 3 * x.shape[-1])


def _by_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """XLA would slide so small an image over the kernel instead, some ten times more slowly."""
    pixels = x.shape[:3]
    rows = _neighbours(x, 2).reshape(*pixels, -1)
    patches = _neighbours(rows, 1).reshape(*pixels, -1)[:, ::stride, ::stride]
    return patches @ kernel.reshape(-1, kernel.shape[-1])


def _convolve_backward(inputs: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Shifting x by columns and g by rows gives all nine taps in one matrix product."""
    x, kernel = inputs
    x, g = barrier((x, g))
    dx, _ = jax.vjp(_plain, x, kernel)[1](g)
    taps = _neighbours(x, 2).T @ _neighbours(g, 1)
    return dx, taps.reshape(3, x.shape[-1], 3, -1).transpose(2, 0, 1, 3)[::-1]


_convolve = jax.custom_vjp(_plain)
_convolve.defvjp(lambda *inputs: (_plain(*inputs), inputs), _convolve_backward)


def _normalise_forward(
    epsilon: float, x: jax.Array, weights: jax.Array, scale: jax.Array, bias: jax.Array
) -> Any:
    """`weights` (B,) is the share of the statistics that each pixel of an image has."""
    mean, square = (jnp.sum(weights[:, None] * v.sum((1, 2)), 0) for v in (x, x * x))
    variance = jnp.maximum(square - mean * mean, 0)
    precision = lax.rsqrt(variance + epsilon)
    gain, offset = barrier((scale * precision, bias - mean * scale * precision))
    return (x * gain + offset, mean, variance), (x, weights, mean, precision, gain)


def _normalise_backward(epsilon: float, saved: Any, cotangents: Any) -> Any:
    """Takes two passes over the activations. The statistics only feed running averages."""
    x, weights, mean, precision, gain = saved
    g = cotangents[0]
    dbias = g.sum((0, 1, 2))
    dscale = (jnp.sum(g * x, (0, 1, 2)) - mean * dbias) * precision
    slope = -gain * precision * dscale
    slope, offset = barrier(
        [weights[:, None, None, None] * v for v in (slope, -gain * dbias - slope * mean)]
    )
    return g * gain + x * slope + offset, None, dscale, dbias


_normalise = jax.custom_vjp(lambda *args: _normalise_forward(*args)[0], nondiff_argnums=(0,))
_normalise.defvjp(_normalise_forward, _normalise_backward)


class BatchNorm(nn.Module):
    momentum: float
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, valid: jax.Array | None) -> jax.Array:
        shape = x.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        variance = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        if not train:
            gain = barrier(scale * lax.rsqrt(variance.value + self.epsilon))
            return (x - mean.value) * gain + bias
        weights = jnp.ones(len(x), x.dtype) if valid is None else valid.astype(x.dtype)
        weights /= weights.sum() * x.shape[1] * x.shape[2]
        y, *statistics = _normalise(self.epsilon, x, weights, scale, bias)
        for running, new in zip((mean, variance), statistics, strict=True):
            running.value = self.momentum * running.value + (1 - self.momentum) * new
        return y
