"""Times every optimizer through the real training step, beside optax.contrib.sam and PyTorch.

Each kind of step is timed on its own, in turns with all others, and weighted by how often a real
run takes it. It uses one device: a GPU or TPU if there is one.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks.speed.measure import KINDS, TRIGGERED, measure, rates
from benchmarks.speed.tables import tables
from benchmarks.speed.workloads import STAND_INS, WORKLOADS, Workload
from cflat_jax.backends.cpu import keep_scratch_memory


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--data", default="cifar100", help="As for cflat run.")
    add("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--options", type=json.loads, default={}, help='For all models: {"batch_size": 64}.')
    add("--rounds", type=int, default=3)
    add("--rate-steps", type=int, default=200, help="Length of the runs that give the rates.")
    add("--rates", type=Path, help="Take the rates from this earlier --out file.")
    add("--main-three", action="store_true", help="Only vanilla, C-Flat and Turbo.")
    add("--pytorch", nargs="?", const=sys.executable, help="A Python with torch and infty.")
    add("--pytorch-compiled", action="store_true", help="With CUDA graphs on a GPU.")
    add("--cached", action="store_true", help="Reuse compiled programs, rather than time that.")
    add("--out", type=Path, help="Saves all samples. Models that it holds are not timed again.")
    args = parser.parse_args()

    keep_scratch_memory()
    jax.config.update("jax_enable_compilation_cache", args.cached)
    jax.config.update("jax_default_device", jax.devices()[0])
    report: dict[str, Any] = {"jax": jax.__version__, "device": jax.devices()[0].device_kind}
    saved = json.loads(args.out.read_text()) if args.out and args.out.exists() else report
    if any(saved[key] != value for key, value in report.items()):
        parser.error(f"{args.out} is from another JAX or device")
    models = report["models"] = saved.get("models", {})
    earlier = json.loads(args.rates.read_text())["models"] if args.rates else {}
    optimizers = ["vanilla", "turbo", "cflat"] if args.main_three else list(KINDS)

    for name in (name for name in args.models if name not in models):
        options = WORKLOADS[name] | args.options
        source = STAND_INS[name] if jax.default_backend() == "cpu" else WORKLOADS[name]
        source = source | args.options
        known = (m["rates"] for m in (earlier | models).values() if m["rates_from"] == source)
        if (counted := next(known, None)) is None:
            work = Workload(args.data, source)
            with work.backend.active():
                counted = {o: rates(work, o, args.rate_steps) for o in TRIGGERED if o in optimizers}
        with (work := Workload(args.data, options)).backend.active():
            measured = measure(work, optimizers, args.rounds, args.pytorch, args.pytorch_compiled)
        models[name] = measured | {"rates": counted, "rates_from": source}
        if args.out:
            args.out.write_text(json.dumps(report) + "\n")
    print(tables(report))


main()
