"""Tunes each optimizer on validation images, and then scores its choice once on the test images."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

from benchmarks.study.arms import ARMS, SGD
from benchmarks.study.images import Purpose
from benchmarks.study.scores import Arms, Score, Tested
from benchmarks.study.settings import Setting
from benchmarks.study.tuning import Point, climb
from cflat_jax.data.dataset import Dataset
from cflat_jax.experiment import Results, compare
from cflat_jax.experiment.grid.axes import Variant
from cflat_jax.training.loop import Diverged

_FIRST_TUNING_SEED = 1000


@dataclasses.dataclass(frozen=True)
class Study:
    """One setting's runs. It goes on with those that `out` holds."""

    setting: Setting
    dataset: Dataset
    out: Path
    executor: concurrent.futures.Executor | None = None

    def further_arms(self, known: Arms) -> Iterator[tuple[str, Tested]]:
        """Yields each arm that is not `known`, once it is tested."""
        of_sgd = known[SGD].options if SGD in known else self._tuned(SGD, {}, ("lr",))
        for arm in self.setting.arms:
            if arm == SGD and arm not in known:
                yield arm, self._tested(arm, of_sgd)
            elif arm not in known:
                yield arm, self._tested(arm, self._tuned(arm, of_sgd, ARMS[arm].tunes))

    def _tuned(self, arm: str, inherited: Point, names: tuple[str, ...]) -> Point:
        setting = self.setting
        ladders = {name: setting.ladders[name] for name in names if name in setting.ladders}
        start = {name: ladder.start for name, ladder in ladders.items()} | inherited

        def score(point: Point) -> float:
            runs = self._runs("validation", arm, point)
            if len(runs) < setting.tuning_seeds:
                return -math.inf
            return sum(one.avg for one in runs)

        return climb(start, ladders, score)

    def _tested(self, arm: str, point: Point) -> Tested:
        by_seed = {one.config["seed"]: Score.of(one) for one in self._runs("test", arm, point)}
        scores = [by_seed.get(seed, Score()) for seed in range(self.setting.seeds)]
        return Tested(self._options(arm, point), scores)

    def _options(self, arm: str, point: Point) -> Point:
        """Puts the ladders' values into this arm's terms."""
        options = dict(point)
        if "rho" in point:
            options["rho"] = round(ARMS[arm].radius_scale * point["rho"], 6)
        return options

    def _runs(self, purpose: Purpose, arm: str, point: Point) -> list[Results]:
        """Leaves out the runs that fail."""
        setting = self.setting
        optimizer, fixed = Variant.of(ARMS[arm].optimizer)
        variant = Variant(optimizer, fixed | self._options(arm, point))
        is_test = purpose == "test"
        try:
            comparison = compare(
                out=self.out / purpose / variant.folder,
                resume=True,
                checkpoints=False,
                executor=self.executor,
                data=setting.images.of(self.dataset, purpose, setting.options["increment"]),
                class_order="sorted",
                defaults="published",
                optimizers=[variant],
                seed=0 if is_test else _FIRST_TUNING_SEED,
                seeds=setting.seeds if is_test else setting.tuning_seeds,
                **setting.options,
            )
        except Diverged:
            return []
        return comparison.runs[variant.label]
