"""GAM."""

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.step import CounterState, Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.vector import orthogonal, unit
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation


def gam(
    rho: ScalarOrSchedule = 0.2,
    alpha: float = 0.6,
    beta: float = 0.5,
    gamma: float = 0.03,
    *,
    rho_probe: ScalarOrSchedule | None = 0.02,
    mask: Mask = None,
) -> Optimizer:
    """GAM: penalises the steepest slope nearby, at four gradients a step.

    This is the accelerated form, as its authors' code has it, with their settings for CIFAR-100.
    Use it as you would `cflat_turbo`.

    Args:
        rho: Distance to the proxy point, where the slope is steepest.
        alpha: Share of the gradient probed from θ; the rest is that probed from the proxy point.
        beta: What is projected out holds 1 − beta of the proxy's gradient. Unrelated to Turbo's.
        gamma: Weight of that projection.
        rho_probe: Radius of both probes; `rho` if None.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, params = cflat_jax.gam(), jnp.array([1.0, 2.0])
        >>> grad_fn = jax.grad(lambda w: (w[0] ** 2 + 3 * w[1] ** 2) / 2)
        >>> updates, _ = tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)
        >>> print(f"{updates[0]:.3f} {updates[1]:.3f}")
        1.007 6.299

    References:
        Zhang et al., "Gradient Norm Aware Minimization Seeks First-Order Flatness and Improves
        Generalization", CVPR 2023, Algorithm 2.
    """
    probe_radius = rho if rho_probe is None else rho_probe
    validation.radius(rho=rho, rho_probe=probe_radius)
    validation.fraction(alpha=alpha, beta=beta)
    validation.non_negative(gamma=gamma)

    def rule(step: Step, state: CounterState) -> Outcome:
        step, taken = step.prepared()
        g_s = step.sam_gradient(probe_radius)
        to_proxy = step.perturbation(rho, unit(g_s - step.g))
        g_0 = step.gradient_at(to_proxy)
        g_1 = step.gradient_at(step.perturbation(probe_radius, unit(g_0), after=to_proxy))
        probed = alpha * g_s + (1 - alpha) * g_1
        across = orthogonal(step.g + (1 - beta) * g_0, probed)
        return Outcome(probed - gamma * across, state, 3 + taken)

    return transformation(rule, mask, subtracts="always")
