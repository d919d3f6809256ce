"""Keeps convolutions fast inside `cond` and loops on the CPU.

XLA's CPU back end has fast kernels for one layout only (NHWC input, HWIO kernel), and converts
other layouts to it only in a program's entry computation. The convolutions that `jax.grad` emits
are in other layouts, so inside `cond`, `scan` or `while` they run as scalar loops, some thirty
times slower (jax-ml/jax issue 12868).

The cure, in `layout`, rests on JAX's internals. It is loaded at its first use, and is
only about speed, so whatever goes wrong with it ends in a warning.
"""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax


def with_fast_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function with the values of `function`, on trees of arrays."""

    def replaced(*args: Any) -> Any:
        if not _has_cpu():
            return function(*args)
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        try:
            outputs = _cure()(jaxpr, *jax.tree.leaves(args))
        except Exception as error:  # Not the function's own: that has been traced already.
            warnings.warn(
                f"cflat_jax cannot rearrange convolutions with jax {jax.__version__} ({error!r}). "
                "Results are right, but convolutions may be far slower on a CPU.",
                stacklevel=2,
            )
            return function(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return replaced


def _has_cpu() -> bool:
    try:
        return bool(jax.devices("cpu"))
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return False


@functools.cache
def _cure() -> Callable[..., list[Any]]:
    from cflat_jax.optim.xla_cpu import layout

    with concurrent.futures.ThreadPoolExecutor(1) as outside_the_trace:
        outside_the_trace.submit(layout.try_out).result()
    return layout.evaluate
