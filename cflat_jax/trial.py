"""Tries our optimizers against the base optimizer, on a user's own problem."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.trained import PyTree, is_float_array
from cflat_jax.optim.sam import sam
from cflat_jax.optim.turbo_settings import cflat_turbo, steady
from cflat_jax.optim.value_and_grad import value_and_grad
from cflat_jax.report.differences import Estimate

_BASE = "base"
Batches: TypeAlias = Callable[[int], Iterable[PyTree]] | Sequence[PyTree]


class Trained(NamedTuple):
    params: PyTree
    gradients_per_step: float
    seconds: float
    """Without the first step, which compiles."""


@dataclasses.dataclass(frozen=True)
class Row:
    """How one optimizer did."""

    scores: tuple[float, ...]
    """The validation score of each seed."""
    gain: float
    """The mean improvement on the base optimizer, seed by seed. Positive means better."""
    margin: float | None
    """Half of the gain's 95% interval, or None if the seeds cannot tell."""
    verdict: str
    """One of "better", "worse", "within noise", "not finite" and "needs more seeds". It is empty
    for the base optimizer."""
    gradients_per_step: float
    """The mean over all steps and seeds."""
    seconds: float
    """The median time of a run, without its first step, which compiles."""


class Trial(dict[str, Row]):
    """A `Row` for each optimizer's name, after one for "base". It prints as a table."""

    def __str__(self) -> str:
        lines = [["Optimizer", "Score", "Gain", "95% interval", "Verdict", "Gradients", "Seconds"]]
        for name, row in self.items():
            gain = f"{row.gain:+.3g}" if row.verdict else ""
            interval = ""
            if row.margin is not None:
                interval = f"[{row.gain - row.margin:+.3g}, {row.gain + row.margin:+.3g}]"
            cost = f"{row.gradients_per_step:.2f}", f"{row.seconds:.2f}"
            lines.append([name, f"{np.mean(row.scores):.4g}", gain, interval, row.verdict, *cost])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    __repr__ = __str__


def compare_optimizers(
    loss_fn: Callable[[PyTree, PyTree], Any],
    params: PyTree | Callable[[jax.Array], PyTree],
    batches: Batches,
    score: Callable[[PyTree], Any],
    base: optax.GradientTransformation,
    *,
    higher_is_better: bool,
    optimizers: Mapping[str, optax.GradientTransformation] | None = None,
    seeds: int = 5,
    **options: Any,
) -> Trial:
    """Trains with `base` alone, and with each of `optimizers` before it, and says what gained.

    For one seed, all runs have the same first parameters and the same batches.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the loss. Put any random key into the batch.
        params: The first parameters, or a function that makes them from a random key.
        batches: A function from a seed (0, 1, …) to the batches of one whole run. Or a list of
            those batches, which each seed takes in an order of its own.
        score: `score(params)` returns one number, measured on data that was not trained on.
        base: Your Optax optimizer, with its schedule and its decay.
        higher_is_better: True for a score such as accuracy, and False for an error.
        optimizers: Our optimizers, by any names. The default is `cflat_turbo()`, and `steady` and
            `sam` with `rho="auto"`.
        seeds: The number of runs of each optimizer.
        **options: Further arguments of `value_and_grad` for our optimizers, such as `share`.

    Examples:
        >>> import cflat_jax, jax.numpy as jnp, optax
        >>> loss_fn = lambda w, x: jnp.mean((w - x) ** 2)
        >>> batches = [jnp.full(4, x) for x in (1.0, 2.0, 3.0)] * 5
        >>> trial = cflat_jax.compare_optimizers(
        ...     loss_fn,
        ...     jnp.zeros(()),
        ...     batches,
        ...     lambda w: abs(w - 2),
        ...     optax.sgd(0.1),
        ...     higher_is_better=False,
        ...     optimizers={"C-Flat": cflat_jax.cflat()},
        ... )
        >>> trial["C-Flat"].gradients_per_step
        4.0
    """
    validation.positive_integer(seeds=seeds)
    validation.one_of("higher_is_better", higher_is_better, (True, False))
    if not (callable(batches) or isinstance(batches, Sequence)):
        raise TypeError(
            "Every run needs the batches anew, so `batches` must be a list, or a function from a "
            f"seed to the batches. Got {batches!r:.80}."
        )
    if optimizers is None:
        optimizers = {
            "cflat_turbo()": cflat_turbo(),
            'steady(rho="auto")': steady(rho="auto"),
            'sam(rho="auto")': sam(rho="auto"),
        }
    if _BASE in optimizers:
        raise ValueError(f"The name {_BASE!r} is that of the base optimizer's row. Choose another.")

    trainers = {_BASE: trainer(loss_fn, base, None, **options)}
    trainers |= {name: trainer(loss_fn, base, ours, **options) for name, ours in optimizers.items()}
    runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in trainers}
    for seed in range(int(seeds)):
        # A model that is a tree of arrays may be callable too.
        is_maker = callable(params) and not any(map(is_float_array, jax.tree.leaves(params)))
        first = params(jax.random.key(seed)) if is_maker else params
        for name, train in trainers.items():
            trained, gradients, seconds = train(first, _batches_of(batches, seed))
            runs[name].append((float(score(trained)), gradients, seconds))

    of_base = [run[0] for run in runs[_BASE]]
    sign = 1 if higher_is_better else -1
    trial = Trial({name: _row(of_name, of_base, sign) for name, of_name in runs.items()})
    trial[_BASE] = dataclasses.replace(trial[_BASE], margin=None, verdict="")
    return trial


def _batches_of(batches: Batches, seed: int) -> Iterable[PyTree]:
    if callable(batches):
        return batches(seed)
    return (batches[index] for index in np.random.default_rng(seed).permutation(len(batches)))


def _row(runs: list[tuple[float, float, float]], of_base: list[float], sign: int) -> Row:
    scores, gradients, seconds = zip(*runs, strict=True)
    gains = [sign * (ours - theirs) for ours, theirs in zip(scores, of_base, strict=True)]
    if not all(map(math.isfinite, gains)):
        gain, verdict = Estimate(math.nan, None), "not finite"
    else:
        # Seeds that change nothing are one run, however many there are.
        are_alike = len(set(zip(scores, of_base, strict=True))) == 1
        gain = Estimate.of(gains[:1] if are_alike else gains)
        # The score may have any scale, so its gain is judged in units of the margin.
        verdict = (Estimate(gain.mean / gain.margin, 1) if gain.margin else gain).verdict
    cost = float(np.mean(gradients)), float(np.median(seconds))
    return Row(scores, gain.mean, gain.margin and float(gain.margin), verdict, *cost)


def trainer(
    loss_fn: Callable[[PyTree, PyTree], Any],
    base: optax.GradientTransformation,
    optimizer: optax.GradientTransformation | None,
    **options: Any,
) -> Callable[[PyTree, Iterable[PyTree]], Trained]:
    """Returns a function that trains first parameters on batches. All its runs share one step."""
    base = optax.with_extra_args_support(base)
    has_aux = options.get("has_aux", False)
    corrected = optimizer and value_and_grad(optimizer, loss_fn, **options)

    @jax.jit
    def step(params: PyTree, state: Any, base_state: Any, batch: PyTree) -> Any:
        if corrected:
            output, grads, state = corrected(state, params, batch)
        else:
            output, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, batch)
        loss = output[0] if has_aux else output
        updates, base_state = base.update(grads, base_state, params, value=loss)
        return optax.apply_updates(params, updates), state, base_state

    def train(params: PyTree, batches: Iterable[PyTree]) -> Trained:
        carry = params, optimizer and optimizer.init(params), base.init(params)
        steps, start = 0, 0.0
        for steps, batch in enumerate(batches, 1):
            carry = step(*carry, batch)
            if steps == 1:
                jax.block_until_ready(carry)
                start = time.perf_counter()
        if not steps:
            raise ValueError("`batches` gave no batch. It has to give them anew for every run.")
        params, state, _ = jax.block_until_ready(carry)
        seconds = time.perf_counter() - start
        gradients = int(optax.tree.get(state, "grad_evals")) if optimizer else steps
        return Trained(params, gradients / steps, seconds)

    return train
