"""Runs several optimizers from the same weights, on the same batches."""

import dataclasses
import itertools
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from cflat_jax.backends.devices import is_first_host
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.config import ComparisonOptions, as_json, check_group, check_options
from cflat_jax.experiment.notes import announce
from cflat_jax.experiment.output import Output
from cflat_jax.experiment.plan import Plan, Planner
from cflat_jax.experiment.resuming import merge
from cflat_jax.experiment.runner import check_start, execute
from cflat_jax.options import flag
from cflat_jax.progress import Progress
from cflat_jax.report.plots import comparison_figure, png
from cflat_jax.results import Comparison, Results, Trial
from cflat_jax.storage import folder
from cflat_jax.storage.manifest import Request
from cflat_jax.training.loop import Diverged

_VALIDATION = 0.1


def compare(
    *,
    preset: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Runs each optimizer with each seed. Runs of one seed share their first weights and batches.

    Exemplars are chosen by each run's own network, so from the second task on they may differ.

    Args:
        preset: As for `run`.
        out: The folder for `comparison.json`, `comparison.png` and a folder for each run. With
            None, nothing is written.
        progress: Whether to show progress on standard error.
        **options: The flags of `cflat compare`, with underscores: those of `run` without
            `optimizer`, and `optimizers=["vanilla", "turbo"], seeds=3, control=True,
            sweep={"rho": [0.02, 0.05]}`. A resumed comparison may add optimizers and seeds.
    """
    display = Progress(progress and is_first_host())
    output, preset, options, settled = merge(Request, out, preset, options)
    own = check_group(ComparisonOptions, options)
    shared = check_options(
        {k: v for k, v in options.items() if k not in ComparisonOptions.model_fields}
    )
    settings = _settings(own, shared)

    planner = Planner(preset, display, settled)
    arms = _Arms(planner, output, display, shared, own.seeds)
    candidates = {str(name): arms.distinct(name, settings) for name in own.optimizers}
    with output.claimed():
        arms.check(candidates)
        announce([arms.plans(name, s)[0] for name in candidates for s in candidates[name]], display)
        request = as_json(shared) | own.model_dump(mode="json", fallback=repr)
        output.begin(Request(preset=planner.preset.name or None, options=request, settled=settled))
        trials = [trial for name in candidates for trial in arms.trials(name, candidates[name])]
        chosen = {name: _best(name, candidates[name], trials) for name in candidates}
        runs = arms.run({name: arms.plans(name, setting) for name, setting in chosen.items()})
        comparison = Comparison(
            runs=runs,
            trials=trials,
            controls=arms.controls(chosen["vanilla"], runs) if own.control else {},
        )
        output.save(comparison)
        if output.folder is not None and is_first_host():
            folder.write(output.folder / folder.PLOT_NAME, png(comparison_figure(comparison)))
    return comparison


def _settings(own: ComparisonOptions, shared: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination of the swept values."""
    sweep = own.sweep or {}
    if not own.optimizers or len(set(own.optimizers)) < len(own.optimizers):
        raise ExperimentError("--optimizers must name each optimizer once: vanilla,cflat,turbo.")
    if "optimizer" in shared or "optimizer" in sweep:
        raise ExperimentError("A comparison takes --optimizers, not --optimizer.")
    if own.control and "vanilla" not in own.optimizers:
        raise ExperimentError("--control needs vanilla among the --optimizers.")
    for name, values in sweep.items():
        if name in ("seed", "order_seed", "split_seed", "validation"):
            remedy = "Use --seeds" if name == "seed" else "Run a comparison for each value"
            raise ExperimentError(f"Choosing the best {flag(name)} would pick luck. {remedy}.")
        if name in shared or not values:
            raise ExperimentError(f"Give {flag(name)} either one value, or some in --sweep.")
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def _best(
    optimizer: str, settings: list[dict[str, Any]], trials: Sequence[Trial]
) -> dict[str, Any]:
    if len(settings) == 1:
        return settings[0]
    scores = [trial.mean_avg for trial in trials if trial.optimizer == optimizer]
    if max(scores) < 0:
        raise ExperimentError(
            f"{optimizer} diverged with every swept setting. Lower --lr or --rho."
        )
    return settings[scores.index(max(scores))]


@dataclasses.dataclass(frozen=True)
class _Arms:
    """An arm is an optimizer and a setting, with a run for each seed."""

    planner: Planner
    output: Output
    progress: Progress
    shared: dict[str, Any]
    seeds: int

    def plans(self, optimizer: str, setting: Mapping[str, Any], **more: Any) -> list[Plan]:
        options = self.shared | dict(setting) | {"optimizer": optimizer}
        if setting:  # The sweep has used the validation split, so the chosen setting is tested.
            options.pop("validation", None)
        first = self.planner.plan(options | more)
        seeds = range(first.config.recipe.seed + 1, first.config.recipe.seed + self.seeds)
        return [first, *(self.planner.plan(options | more | {"seed": seed}) for seed in seeds)]

    def distinct(self, optimizer: str, settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Without those that differ only in options which this optimizer does not read."""
        found: dict[str, dict[str, Any]] = {}
        for setting in settings:
            config = self.plans(optimizer, setting)[0].manifest.config
            found.setdefault(
                repr((config, [v for k, v in setting.items() if k in config])), setting
            )
        return list(found.values())

    def _trial_arms(self, optimizer: str, settings: list[dict[str, Any]]) -> dict[str, list[Plan]]:
        """By their folders. A single setting needs no trial."""
        share = self.shared.get("validation") or _VALIDATION
        return {
            f"trials/{optimizer}-{number}": self.plans(optimizer, setting, validation=share)
            for number, setting in enumerate(settings if len(settings) > 1 else ())
        }

    def _place(self, name: str, plan: Plan) -> Output:
        return self.output.below(name, f"seed-{plan.config.recipe.seed}")

    def check(self, candidates: Mapping[str, list[dict[str, Any]]]) -> None:
        """Refuses a taken or changed folder before anything trains."""
        for name, settings in candidates.items():
            arms = self._trial_arms(name, settings) or {name: self.plans(name, settings[0])}
            for label, plans in arms.items():
                for plan in plans:
                    self._place(label, plan).refuse_if_taken()
                    check_start(plan, self._place(label, plan))

    def run(self, arms: Mapping[str, list[Plan]]) -> dict[str, list[Results]]:
        runs: dict[str, list[Results]] = {name: [] for name in arms}
        # Seed by seed, so that a drift in the machine's speed meets all arms alike.
        for offset, name in itertools.product(range(self.seeds), arms):
            plan = arms[name][offset]
            with (place := self._place(name, plan)).claimed():
                runs[name].append(execute(plan, place, self.progress))
        return runs

    def trials(self, optimizer: str, settings: list[dict[str, Any]]) -> list[Trial]:
        trials = []
        for label, plans in self._trial_arms(optimizer, settings).items():
            config = plans[0].manifest.config
            values = {name: config[name] for name in settings[0] if name in config}
            self.progress.note(f"trying {values} on the validation split")
            try:
                runs = self.run({label: plans})[label]
            except Diverged as error:
                self.progress.warn(f"{optimizer} with {values} is left out. {error}")
                runs = []
            trials.append(Trial(optimizer=optimizer, setting=values, runs=runs))
        return trials

    def controls(
        self, setting: Mapping[str, Any], runs: Mapping[str, list[Results]]
    ) -> dict[str, list[Results]]:
        recipe, arms = self.plans("vanilla", setting)[0].config.recipe, {}
        gradients = {name: statistics.mean(r.grad_evals for r in runs[name]) for name in runs}
        for name in runs.keys() - {"vanilla"} if gradients["vanilla"] else ():
            longer = recipe.stretched(gradients[name] / gradients["vanilla"])
            arms[name] = self.plans("vanilla", setting, **longer)
        recipes = {name: plans[0].config.recipe for name, plans in arms.items()}
        labels = {
            name: f"controls/epochs-{r.first_epochs}-{r.epochs}" for name, r in recipes.items()
        }
        done = self.run({labels[name]: arms[name] for name in runs if name in arms})
        return {name: done[labels[name]] for name in runs if name in arms}
