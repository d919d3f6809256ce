"""Markdown tables of what was measured."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.speed.measure import FIXED_RATES, KINDS


def _table(rows: Iterable[Iterable[Any]]) -> str:
    head, *body = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    return "\n".join([head, "|---" * (head.count("|") - 1) + "|", *body])


class Timings:
    """One model's."""

    def __init__(self, measured: dict[str, Any]) -> None:
        self.measured = measured

    def shares(self, name: str) -> dict[int, float]:
        counted = (FIXED_RATES | self.measured["rates"]).get(name) or dict.fromkeys(KINDS[name], 1)
        return {int(gradients): share for gradients, share in counted.items()}

    def gradients(self, name: str) -> float:
        return sum(gradients * share for gradients, share in self.shares(name).items())

    def _samples(self, name: str) -> np.ndarray:
        """Those that were timed right beside vanilla's are freed of the drift that both share."""
        seconds = self.measured["seconds"]
        own, vanilla = np.array(seconds.get(name, [np.nan])), seconds["vanilla 1"]
        is_paired = name != "vanilla 1" and len(own) == len(vanilla)
        return own / vanilla * np.median(vanilla) if is_paired else own

    def seconds(self, name: str, percentile: float = 50) -> float:
        """A step with three gradients is taken to lie halfway between those with two and four."""
        if name not in KINDS:
            return np.percentile(self._samples(name), percentile)
        kinds, shares = sorted(KINDS[name]), self.shares(name)
        times = [self.seconds(f"{name} {gradients}", percentile) for gradients in kinds]
        return sum(
            share * np.interp(gradients, kinds, times) for gradients, share in shares.items()
        )

    def speed(self, name: str) -> str:
        rates = (self.measured["batch_size"] / self.seconds(name, at) for at in (50, 75, 25))
        return "{:.3g} ({:.3g}–{:.3g})".format(*rates)

    def table(self) -> str:
        measured, flops = self.measured, self.measured["flops"]
        rows = [["", "Images/s", "Gradients a step", "GFLOP a step", "Compilation, s", "Peak MiB"]]
        for name, compiling in measured["compile_seconds"].items():
            gradients = self.gradients(name)
            work = flops["vanilla"] + (gradients - 1) * flops["further gradient"]
            costs = f"{work / 1e9:.0f}", f"{compiling:.1f}", str(measured["peak_bytes"][name] >> 20)
            rows.append([name, self.speed(name), f"{gradients:.2f}", *costs])
        others = (name for name in sorted(measured["seconds"]) if not name[-1].isdigit())
        return _table(rows + [[name, self.speed(name), *[""] * 4] for name in others])

    def ratios(self) -> dict[tuple[str, str], float]:
        time, vanilla, turbo = self.seconds, self.seconds("vanilla"), self.seconds("turbo")
        compiling, peak = self.measured["compile_seconds"], self.measured["peak_bytes"]
        return {
            ("Turbo's time ÷ (its gradients × vanilla's)", "≤ 1.05"): turbo
            / (self.gradients("turbo") * vanilla),
            ("Idle Turbo step's time ÷ vanilla's", "≤ 1.05"): time("turbo 1") / vanilla,
            ("Turbo's speed ÷ our C-Flat's", "≥ 3.0"): time("cflat") / turbo,
            ("Turbo's speed ÷ vanilla's", "≥ 0.75"): vanilla / turbo,
            ("Vanilla's speed ÷ PyTorch's", "≥ 1.0"): time("pytorch vanilla contiguous") / vanilla,
            ("… ÷ PyTorch's, channels-last", ""): time("pytorch vanilla channels-last") / vanilla,
            ("Turbo's speed ÷ the authors' C-Flat's", "≥ 3.2"): time("pytorch cflat contiguous")
            / turbo,
            ("`cflat run`'s speed ÷ the bare step's", "≥ 0.92"): vanilla / time("cflat run"),
            ("Turbo's peak memory ÷ C-Flat's", "≤ 1.10"): peak["turbo"] / peak["cflat"],
            ("Turbo's compilation ÷ vanilla's", "≤ 3"): compiling["turbo"] / compiling["vanilla"],
        }


def tables(report: dict[str, Any]) -> str:
    models = {name: Timings(measured) for name, measured in report["models"].items()}
    parts = [f"jax {report['jax']} on {report['device']}; medians, with quartiles."]
    for name, timings in models.items():
        parts += [f"{name}, batch {timings.measured['batch_size']}:", timings.table()]
    ratios = [timings.ratios() for timings in models.values()]
    rows = ([*key, *(f"{r[key]:.2f}".replace("nan", "") for r in ratios)] for key in ratios[0])
    return "\n\n".join([*parts, _table([["", "Target", *models], *rows])])
