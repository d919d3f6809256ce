"""GSAM."""

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.step import CounterState, Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.vector import orthogonal
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation


def gsam(rho: ScalarOrSchedule = 0.1, alpha: float = 0.2, *, mask: Mask = None) -> Optimizer:
    """GSAM: `sam`, which also narrows the gap between the perturbed and the plain loss.

    It takes two gradients a step. Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. Its paper lets it fall with the learning rate.
        alpha: How far to ascend the plain loss, across SAM's gradient. With 0, this is `sam`.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, params = cflat_jax.gsam(), jnp.array([1.0, 2.0])
        >>> grad_fn = jax.grad(lambda w: (w[0] ** 2 + 3 * w[1] ** 2) / 2)
        >>> updates, _ = tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)
        >>> print(f"{updates[0]:.3f} {updates[1]:.3f}")
        1.010 6.297

    References:
        Zhuang et al., "Surrogate Gap Minimization Improves Sharpness-Aware Training", ICLR 2022.
    """
    validation.radius(rho=rho)
    validation.non_negative(alpha=alpha)

    def rule(step: Step, state: CounterState) -> Outcome:
        step, taken = step.prepared()
        g_s = step.sam_gradient(rho)
        return Outcome(g_s - alpha * orthogonal(step.g, g_s), state, 1 + taken)

    return transformation(rule, mask, subtracts="always")
