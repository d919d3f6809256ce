"""Times each kind of step in turns, and counts how often a real run takes each."""

import collections
import contextlib
import functools
import itertools
import sys
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.speed.pytorch import pytorch_beside
from benchmarks.speed.workloads import Stepper, Workload, optax_sam
from cflat_jax.models.resnet import ResNet

_ALWAYS, _NEVER, _LONG = -1e9, 1e9, 10**6
KINDS: dict[str, dict[int, dict[str, float]]] = {
    "vanilla": {1: {}},
    "turbo": {
        4: {"trigger": _ALWAYS, "k": 1, "k_growth": 0},
        2: {"trigger": _ALWAYS, "k": _LONG},
        1: {"trigger": _NEVER},
    },
    "cflat": {4: {}},
    "sam": {2: {}},
    "looksam": {2: {"k": 1}, 1: {"k": _LONG}},
    "ae-sam": {2: {"trigger": _ALWAYS}, 1: {"trigger": _NEVER}},
    "ss-sam": {2: {"probability": 1}, 1: {"probability": 0}},
}
"""For each optimizer and number of gradients, the settings that force such a step."""
TRIGGERED = ("turbo", "ae-sam")
FIXED_RATES = {"looksam": {1: 0.8, 2: 0.2}, "ss-sam": {1: 0.5, 2: 0.5}}
_SETTLING_STEPS = 30
# The steps of one timed chunk, and of one timed run, by whether they are on a CPU.
_CHUNK_STEPS, _LOOP_STEPS = {True: 1, False: 16}, {True: 3, False: 128}
_MATRIX_SIDE = {True: 1024, False: 8192}


def rates(work: Workload, optimizer: str, steps: int) -> dict[int, float]:
    """The share of steps with each number of gradients, once the trigger has settled."""
    taken = Stepper(work, optimizer).train(work, _SETTLING_STEPS + steps)
    counts = collections.Counter(taken[_SETTLING_STEPS:])
    return {gradients: counts[gradients] / steps for gradients in sorted(counts)}


def _matrix_product(side: int) -> Callable[[], float]:
    """Returns a function that times one. The fastest stands for the machine's peak."""
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    product = jax.jit(jax.numpy.matmul)
    return lambda: min(timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1))


def measure(
    work: Workload, optimizers: Sequence[str], rounds: int, pytorch: str | None, compiled: bool
) -> dict[str, Any]:
    steppers = {optimizer: Stepper(work, optimizer) for optimizer in optimizers}
    is_on_cpu = work.backend.devices.platform == "cpu"
    chunks = work.chunks(_CHUNK_STEPS[is_on_cpu])

    def timed(optimizer: str, gradients: int) -> float:
        seconds, taken = steppers[optimizer].take(next(chunks), **KINDS[optimizer][gradients])
        if set(taken) != {gradients}:
            raise SystemExit(f"{optimizer} took {taken} gradients instead of {gradients}.")
        return seconds

    timers: dict[str, Callable[[], float]] = {
        f"{optimizer} {gradients}": functools.partial(timed, optimizer, gradients)
        for optimizer in optimizers
        for gradients in KINDS[optimizer]
    }
    if "sam" in optimizers:
        timers["optax.contrib.sam"] = optax_sam(work)
    timers["cflat run"] = functools.partial(work.whole_loop, _LOOP_STEPS[is_on_cpu])
    timers["matrix product"] = _matrix_product(_MATRIX_SIDE[is_on_cpu])
    # The targets are finest for these, so they take more turns, side by side.
    close = ["vanilla 1", "turbo 1"]

    with contextlib.ExitStack() as stack:
        if pytorch:
            ask = stack.enter_context(pytorch_beside(pytorch, work, _CHUNK_STEPS[is_on_cpu]))
            layouts = ["contiguous"] + ["channels-last"] * isinstance(work.backbone, ResNet)
            requests = map(" ".join, itertools.product(("vanilla", "cflat"), layouts))
            for request in [*requests] + ["vanilla compiled"] * compiled:
                timers[f"pytorch {request}"] = functools.partial(ask, request)
            close += [key for key in timers if key.startswith("pytorch vanilla")]
        for optimizer, stepper in steppers.items():  # A warm-up, which fills the caches too.
            stepper.take(next(chunks), **KINDS[optimizer][max(KINDS[optimizer])])
        for key in (key for key in timers if not key[-1].isdigit()):
            timers[key]()
        others, seconds = [key for key in timers if key not in close], collections.defaultdict(list)
        for number in range(rounds):
            print(f"{work.config.backbone.backbone}: round {number + 1}/{rounds}", file=sys.stderr)
            for key in itertools.chain(*(close + others[part::3] for part in range(3))):
                seconds[key].append(round(timers[key](), 7))

    peak = 2 * _MATRIX_SIDE[is_on_cpu] ** 3 / min(seconds.pop("matrix product"))
    gradient_flops = steppers["cflat"].flops - steppers["vanilla"].flops
    return {
        "batch_size": work.batch_size,
        "seconds": seconds,
        "peak_flops": peak,
        "compile_seconds": {name: round(s.compile_seconds, 2) for name, s in steppers.items()},
        "peak_bytes": {optimizer: stepper.peak_bytes for optimizer, stepper in steppers.items()},
        "flops": {"vanilla": steppers["vanilla"].flops, "further gradient": gradient_flops / 3},
    }
