"""Swaps each convolution of a jaxpr for a primitive of the same meaning.

On the CPU that lowers to the fast layout between transposes, and anywhere else to the original
convolution. The choice is made at lowering, so it is right for programs exported to another
platform too. Importing this module registers the primitive with JAX.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p
from jax.interpreters import ad, batching, mlir

from cflat_jax.optim.core.rewriting import evaluate_changed


def evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    """Runs `jaxpr` with all its convolutions replaced, however deeply they are nested."""
    return evaluate_changed(_replaced, jaxpr, *args)


def try_out() -> None:
    """Raises if this JAX cannot lower the replacement, which would otherwise show too late."""
    x = jax.ShapeDtypeStruct((1, 1, 1), jnp.float32)
    jaxpr = jax.make_jaxpr(lambda x: lax.conv(x, x, (1,), "SAME"))(x)
    jax.jit(functools.partial(evaluate, jaxpr)).trace(x).lower(lowering_platforms=("cpu",))


def _replaced(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive is conv_general_dilated_p:
        return equation.replace(primitive=_convolution_p)
    return equation


def _in_fast_layout(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    # Each spec lists the batch (or output-feature) axis, the feature axis, then spatial axes.
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    lhs = lax.transpose(lhs, (lhs_spec[0], *lhs_spec[2:], lhs_spec[1]))
    rhs = lax.transpose(rhs, (*rhs_spec[2:], rhs_spec[1], rhs_spec[0]))
    last = lhs.ndim - 1

    groups = params["batch_group_count"]
    if groups > 1:
        # The kernel gradient of a grouped convolution. XLA would expand its batch groups into yet
        # another slow layout, so make them feature groups: (G·N, …, C) → (N, …, G·C).
        lhs = jnp.moveaxis(lhs.reshape(groups, -1, *lhs.shape[1:]), 0, -2)
        lhs = lhs.reshape(*lhs.shape[:-2], -1)
        params |= {"batch_group_count": 1, "feature_group_count": groups}

    channels_last = (0, last, *range(1, last))
    kernel = (last, last - 1, *range(last - 1))
    params["dimension_numbers"] = lax.ConvDimensionNumbers(channels_last, kernel, channels_last)
    has_larger_kernel = math.prod(rhs.shape[:-2]) > math.prod(lhs.shape[1:-1])
    is_empty = 0 in jax.eval_shape(_original(**params), lhs, rhs).shape + lhs.shape
    if has_larger_kernel and params["feature_group_count"] == 1 and not is_empty:
        out = _with_roles_swapped(lhs, rhs, **params)
    else:
        out = conv_general_dilated_p.bind(lhs, rhs, **params)
    return jnp.moveaxis(out, channels_last, out_spec)


def _with_roles_swapped(image: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array:
    """Slides the image over a kernel that is larger than it, and mirrors the result.

    Such kernels arise in the gradient of a transposed convolution, and on tiny feature maps. XLA
    would make this swap itself, but into a slow layout.
    """
    spatial = range(1, image.ndim - 1)
    padding = []
    for axis, (low, high) in enumerate(params["padding"]):
        image_span = (image.shape[axis + 1] - 1) * params["lhs_dilation"][axis]
        overhang = (kernel.shape[axis] - 1) * params["rhs_dilation"][axis] - image_span
        stride = params["window_strides"][axis]
        last_offset = (low + high - overhang) // stride * stride
        padding.append((last_offset - low, low - overhang))
    params |= {
        "padding": tuple(padding),
        "lhs_dilation": params["rhs_dilation"],
        "rhs_dilation": params["lhs_dilation"],
    }
    out = conv_general_dilated_p.bind(
        jnp.moveaxis(kernel, -1, 0), jnp.moveaxis(image, 0, -1), **params
    )
    return jnp.swapaxes(lax.rev(out, spatial), 0, -1)


def _original(**params: Any) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return functools.partial(conv_general_dilated_p.bind, **params)


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    jaxpr = jax.make_jaxpr(jax.vmap(_original(**params), tuple(axes)))(*operands)
    return evaluate(jaxpr, *operands)[0], 0


def _differentiate(primals: Any, tangents: Any, **params: Any) -> Any:
    tangents = tuple(ad.instantiate_zeros(tangent) for tangent in tangents)
    return jax.jvp(_original(**params), tuple(primals), tangents)


_convolution_p = core.Primitive("layout_safe_convolution")
_convolution_p.def_impl(conv_general_dilated_p.bind)
_convolution_p.def_effectful_abstract_eval(conv_general_dilated_p.abstract_eval)
mlir.register_lowering(
    _convolution_p, mlir.lower_fun(_in_fast_layout, multiple_results=False), platform="cpu"
)
mlir.register_lowering(
    _convolution_p, mlir.lower_fun(conv_general_dilated_p.bind, multiple_results=False)
)
batching.primitive_batchers[_convolution_p] = _batch
# Differentiating through an optimizer is rare: it is correct, at the original convolution's speed.
ad.primitive_jvps[_convolution_p] = _differentiate
