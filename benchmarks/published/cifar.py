"""The experiments on CIFAR-100. Each is one command, whose results file is kept."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from cflat_jax.config.presets import load_preset
from cflat_jax.experiment import Results

IMAGES = "cifar100"
FEATURES = "features.npz"
_EMBED = f"embed --preset cifar100-simplecil --data {IMAGES} --out {FEATURES}"
_ONLINE_SOURCE = "pclucas14/AML"
_SIMPLECIL_SOURCE = "zhoudw-zdw/RevisitingCIL"


class Experiment(NamedTuple):
    title: str
    options: str
    """Those of `cflat run`."""
    seeds: int = 1
    source: str = ""
    figures: tuple[float, ...] = ()
    """The published Avg and Last. One that is missing is NaN."""

    @property
    def is_on_features(self) -> bool:
        return FEATURES in self.options


def _figures(preset: str) -> tuple[float, ...]:
    return tuple(load_preset(preset).figures["vanilla"])


def _online(title: str, name: str, optimizer: str = "") -> Experiment:
    preset = f"cifar100-online-{name}"
    options = f"--preset {preset} --data {IMAGES}"
    if optimizer:
        return Experiment(title, f"{options} --optimizer {optimizer}", 3)
    return Experiment(title, options, 3, _ONLINE_SOURCE, _figures(preset))


def _frozen(title: str, options: str, figures: tuple[float, ...] = ()) -> Experiment:
    source = _SIMPLECIL_SOURCE if figures else ""
    return Experiment(title, f"--data {FEATURES} --method {options}", 1, source, figures)


EXPERIMENTS = {
    "er-ace-10000": _online("Online ER-ACE, 10,000 slots", "er-ace-10000"),
    "er-ace-2000": _online("Online ER-ACE, 2,000 slots", "er-ace-2000"),
    "er-ace-2000-cflat": _online("The same with C-Flat", "er-ace-2000", "cflat"),
    "er-ace-2000-turbo": _online("The same with Turbo", "er-ace-2000", "turbo"),
    "replay-10000": _online("Online replay, 10,000 slots", "replay-10000"),
    "replay-2000": _online("Online replay, 2,000 slots", "replay-2000"),
    "simplecil-20": _frozen(
        "SimpleCIL, 20 tasks", "simplecil --increment 5", _figures("cifar100-simplecil")
    ),
    # As nothing is trained, every second test of the authors' log is one of ten tasks.
    "simplecil-10": _frozen("SimpleCIL, 10 tasks", "simplecil --increment 10", (87.13, 81.28)),
    "fecam": _frozen("FeCAM, 10 tasks", "fecam --increment 10"),
    "ranpac": _frozen(
        "RanPAC without adapters, 10 tasks", "ranpac --increment 10 --by-task --no-cosine-scores"
    ),
    "anacp": _frozen("AnaCP without adapters, 10 tasks", "anacp --increment 10 --by-task"),
    "probe": _frozen("`probe`, 10 tasks", "probe --increment 10"),
}


def _file(results: Path, name: str, seed: int) -> Path:
    return results / f"{name}-seed-{seed}.json"


def saved(results: Path, name: str) -> list[Results]:
    """Returns an experiment's runs, or none until all its seeds are there."""
    files = [_file(results, name, seed) for seed in range(EXPERIMENTS[name].seeds)]
    return list(map(Results.load, files)) if all(map(Path.exists, files)) else []


def complete(name: str, data: str, work: Path, results: Path) -> None:
    """Adds the seeds that `results` lacks. A run that was stopped goes on from `work`."""
    experiment = EXPERIMENTS[name]
    places = {IMAGES: data, FEATURES: str(work / FEATURES)}

    def cflat(words: str, *more: object) -> None:
        arguments = [places.get(word, word) for word in words.split()]
        subprocess.run([sys.executable, "-m", "cflat_jax", *arguments, *map(str, more)], check=True)

    for seed in range(experiment.seeds):
        file = _file(results, name, seed)
        if file.exists():
            continue
        if experiment.is_on_features and not (work / FEATURES).exists():
            cflat(_EMBED)
        cflat(f"run {experiment.options} --resume", "--seed", seed, "--out", work / file.stem)

        # What is kept names no path of this machine.
        content = json.loads(Results.load(work / file.stem).to_json())
        content["config"]["data"] = FEATURES if experiment.is_on_features else IMAGES
        content |= {"doubts": [], "doubles": []}
        file.write_text(json.dumps(content, separators=(",", ":")) + "\n", "utf-8")
