"""What one image costs a loaded model, beside its bare forward pass.

python benchmarks/latency.py RUN IMAGE
"""

import argparse
import statistics
import timeit

import jax

from cflat_jax import experiment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("image")
    args = parser.parse_args()
    model = experiment.load(args.run)
    forward, squares = jax.jit(model.apply), model.preprocess(args.image)
    calls = {
        "predict": lambda: model.predict(args.image),
        "forward pass": lambda: forward(model.params, squares).block_until_ready(),
    }
    rounds = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(50)]
    for name, seconds in zip(calls, zip(*rounds[1:], strict=True), strict=True):
        print(f"{name}: {1000 * statistics.median(seconds):.1f} ms")


if __name__ == "__main__":
    main()
