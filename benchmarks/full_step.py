"""What does a Turbo step with all four gradients cost, in plain steps, for a user's own convnet?

Every extra gradient runs inside `lax.cond`, where the CPU's convolutions are slow unless the
transformation lays them out itself. The ideal ratio is 4; the command fails above 5.2.

    python benchmarks/full_step.py
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import optax

import cflat_jax

_OF_THE_FIRST_CHECK = 2
LIMIT = 5.2
VARIANTS = ("plain", "jit", "remat", "scan", "grouped", "depthwise", "transposed", "1-d")


class Block(nn.Module):
    variant: str

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        window = (3,) * (x.ndim - 2)
        if self.variant == "transposed":
            x = nn.Conv(32, window, strides=2)(x)
            return nn.relu(nn.ConvTranspose(32, window, strides=(2, 2))(x)), None
        groups = {"grouped": 4, "depthwise": 32}.get(self.variant, 1)
        return nn.relu(nn.Conv(32, window, feature_group_count=groups)(x)), None


class ConvNet(nn.Module):
    """Two convolutions, the second strided, then four blocks and a linear head."""

    variant: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        window = (3,) * (x.ndim - 2)
        x = nn.relu(nn.Conv(16, window)(x))
        x = nn.relu(nn.Conv(32, window, strides=2)(x))
        if self.variant == "scan":
            stack = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=4)
            x, _ = stack(self.variant)(x, None)
        else:
            block = {"jit": nn.jit(Block), "remat": nn.remat(Block)}.get(self.variant, Block)
            for _ in range(4):
                x, _ = block(self.variant)(x)
        return nn.Dense(10)(x.mean(tuple(range(1, x.ndim - 1))))


def compiled_step(variant: str, tx: Any, batch_size: int) -> Callable[[], Any]:
    """A function that takes one more training step, waits for it and returns the state."""
    model = ConvNet(variant)
    shape = (batch_size, 1024, 3) if variant == "1-d" else (batch_size, 32, 32, 3)
    images = jax.random.normal(jax.random.key(0), shape)
    labels = jax.random.randint(jax.random.key(1), (batch_size,), 0, 10)
    params = model.init(jax.random.key(2), images[:1])
    carry = [params, tx.init(params)]

    @jax.jit
    def step(params: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            logits = model.apply(params, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        grad_fn = jax.grad(loss)
        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    def advance() -> Any:
        carry[:] = jax.block_until_ready(step(*carry, images, labels))
        return carry[1]

    advance()
    return advance


def measure(variant: str, batch_size: int, repeats: int) -> tuple[float, float]:
    """Median seconds of a plain and of a full step, timed in turns."""
    sgd = optax.sgd(0.01, momentum=0.9)
    # This trigger fires at every step, but unlike `trigger=None` it keeps every `cond` in place.
    turbo = optax.chain(cflat_jax.cflat_turbo(k=1, trigger=-1e6), sgd)
    steps = [compiled_step(variant, tx, batch_size) for tx in (optax.chain(sgd), turbo)]
    seconds: list[list[float]] = [[], []]
    for _ in range(repeats):
        for step, samples in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            state = step()
            samples.append(time.perf_counter() - start)
    if optax.tree.get(state, "grad_evals") != 4 * (repeats + 1) + _OF_THE_FIRST_CHECK:
        raise RuntimeError("Some of the timed Turbo steps did not take four gradients.")
    return statistics.median(seconds[0]), statistics.median(seconds[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--uncured", action="store_true", help="leave the layouts to XLA")
    args = parser.parse_args()

    uncured = mock.patch(
        "cflat_jax.optim.link.optimizer.with_fast_convolutions", lambda function: function
    )
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, batch {args.batch_size}")
    print(f"{'model':<12}{'plain ms':>10}{'full ms':>10}{'ratio':>8}")
    worst = 0.0
    for variant in args.variants:
        with uncured if args.uncured else contextlib.nullcontext():
            plain, full = measure(variant, args.batch_size, args.repeats)
        print(
            f"{variant:<12}{plain * 1e3:>10.0f}{full * 1e3:>10.0f}{full / plain:>8.2f}", flush=True
        )
        worst = max(worst, full / plain)
    return int(worst > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
