"""Momentum-SAM."""

from typing import NamedTuple

import jax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.trained import PyTree, TrainedLeaves
from cflat_jax.optim.core.vector import unit
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation


class MSAMState(NamedTuple):
    """The counters of `CounterState`, and a momentum of its own."""

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array
    velocity: PyTree
    """v. Shaped like the parameters, with None for frozen leaves."""


def msam(rho: ScalarOrSchedule = 0.3, momentum: float = 0.9, *, mask: Mask = None) -> Optimizer:
    """Momentum-SAM: the gradient at `rho` ahead on the path of descent, in place of g.

    It never reads g, so under one `jit` with the caller's gradient the compiler drops that, and a
    step costs the one gradient that it counts. Keeping the loss adds a forward pass; using g
    itself, or leaving out `jit`, makes it two gradients.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. It wants several times SAM's.
        momentum: That of the base optimizer, whose own buffer a first link cannot see.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, params = cflat_jax.msam(rho=0.25), jnp.array(1.0)
        >>> grad_fn, state = jax.grad(lambda w: w**2), tx.init(params)
        >>> for _ in range(2):  # At first there is no path, and then it leads to 0.75.
        ...     updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        ...     print(updates)
        2.0
        1.5

    References:
        Becker et al., "Momentum-SAM", arXiv 2401.12033.
    """
    validation.radius(rho=rho)
    validation.decay(momentum=momentum)

    def initial_state(trained: TrainedLeaves) -> MSAMState:
        return MSAMState(*zero_counters(), trained.zeros())

    def rule(step: Step, state: MSAMState) -> Outcome:
        velocity = (step.index > 0) * step.stored(state.velocity)
        ahead = step.gradient_at(-step.value_of(rho) * unit(velocity))
        new_velocity = step.trained.put(ahead + momentum * velocity, state.velocity)
        return Outcome(ahead, state._replace(velocity=new_velocity))

    return transformation(rule, mask, initial_state, reads_gradient=False)
