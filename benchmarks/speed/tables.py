"""Markdown tables of what was measured."""

from typing import Any

import numpy as np

from benchmarks.markdown import table
from benchmarks.speed.measure import FIXED_RATES, KINDS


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
        return table(rows + [[name, self.speed(name), *[""] * 4] for name in others])

    def _best(self, prefix: str) -> float:
        names = (name for name in self.measured["seconds"] if name.startswith(prefix))
        return min(map(self.seconds, names), default=np.nan)

    def ratios(self, is_on_cpu: bool) -> dict[tuple[str, str], float]:
        """By name and target."""
        time, vanilla, turbo = self.seconds, self.seconds("vanilla"), self.seconds("turbo")
        compiling, peak = self.measured["compile_seconds"], self.measured["peak_bytes"]
        idle, allowed = time("turbo 1"), self.gradients("turbo") * vanilla
        theirs, authors = self._best("pytorch vanilla"), self._best("pytorch cflat")
        rate, peak_rate = self.measured["flops"]["vanilla"] / vanilla, self.measured["peak_flops"]
        rows = [  # With the target on a CPU, and on an accelerator.
            ("Turbo's time ÷ (its gradients × vanilla's)", "≤ 1.05", "", turbo / allowed),
            ("Idle Turbo step's time ÷ vanilla's", "≤ 1.05", "", idle / vanilla),
            ("Turbo's speed ÷ our C-Flat's", "≥ 3.0", "", time("cflat") / turbo),
            ("Turbo's speed ÷ vanilla's", "≥ 0.75", "≥ 0.75", vanilla / turbo),
            ("Vanilla's speed ÷ PyTorch's best", "≥ 1.0", "≥ 1.0", theirs / vanilla),
            ("Vanilla's share of the matrix product's rate", "", "", rate / peak_rate),
            ("Turbo's speed ÷ the authors' C-Flat's", "≥ 3.2", "≥ 4.0", authors / turbo),
            (
                "`cflat run`'s speed ÷ the bare chunk's",
                "≥ 0.92",
                "≥ 0.9",
                vanilla / time("cflat run"),
            ),
            ("Turbo's peak memory ÷ C-Flat's", "≤ 1.10", "", peak["turbo"] / peak["cflat"]),
            (
                "Turbo's compilation ÷ vanilla's",
                "≤ 3",
                "",
                compiling["turbo"] / compiling["vanilla"],
            ),
        ]
        return {(name, cpu if is_on_cpu else other): value for name, cpu, other, value in rows}


def tables(report: dict[str, Any]) -> str:
    models = {name: Timings(measured) for name, measured in report["models"].items()}
    parts = [f"jax {report['jax']} on {report['device']}; medians, with quartiles."]
    for name, timings in models.items():
        size, peak = timings.measured["batch_size"], timings.measured["peak_flops"] / 1e9
        parts += [f"{name}, batch {size}, at a peak of {peak:.0f} GFLOP/s:", timings.table()]
    ratios = [timings.ratios(report["device"] == "cpu") for timings in models.values()]
    rows = ([*key, *(f"{r[key]:.2f}".replace("nan", "") for r in ratios)] for key in ratios[0])
    return "\n\n".join([*parts, table([["", "Target", *models], *rows])])
