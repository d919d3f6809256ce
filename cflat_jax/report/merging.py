"""Sorts the runs of some folders by protocol, and within one into arms that can be averaged."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cflat_jax.config.schema import free_options, names_with
from cflat_jax.data.stream import StreamOptions
from cflat_jax.errors import ExperimentError
from cflat_jax.options import Trait
from cflat_jax.report.differences import repeat_of
from cflat_jax.storage.results import Arm, Comparison, Failure, Results
from cflat_jax.training.optimizers import OptimizerOptions

_REPEATS = {"seed", "order_seed", "class_order"}
_TOLD_BY_TASK_SIZES = {"increment", "base_classes", "max_classes"}
_PROTOCOL = {*StreamOptions.model_fields, "test_fraction", "split_seed"} - _REPEATS
_TOLD_BY_OTHERS = {"layout", "defaults", "exact_names"}
"""Their effect shows in the data's checksum, or in the options that they fill in."""


class Found(NamedTuple):
    run: Results
    folder: Path


class Merged(NamedTuple):
    comparisons: list[Comparison]
    """One for each protocol."""
    notes: list[str]


def runs_below(root: Path) -> Iterator[Found | Failure]:
    """A comparison's trials and controls are not among them."""
    if (root / Results.file_name).exists():
        yield Found(Results.load(root), root)
    elif (root / Comparison.file_name).exists():
        comparison = Comparison.load(root)
        for label, runs in comparison.runs.items():
            yield from map(Found, runs, (root / name for name in comparison.arms[label].folders))
        yield from (f.model_copy(update={"run": str(root / f.run)}) for f in comparison.failures)
    elif root.is_dir():
        skipped = ("trials", "controls") if (root / "compare.json").exists() else ()
        for child in sorted(root.iterdir()):
            if child.name not in skipped and not child.is_symlink():
                yield from runs_below(child)


def merge(roots: Sequence[Path]) -> Merged:
    protocols: list[list[Found]] = []
    failures = []
    for root in roots:
        items = list(runs_below(root))
        found = [item for item in items if isinstance(item, Found)]
        if not found:
            raise ExperimentError(
                f"{root} holds no results. Give the --out folder of finished work."
            )
        failures += [item for item in items if isinstance(item, Failure)]
        for each in found:
            home = next((members for members in protocols if _belongs(each.run, members)), None)
            if home is None:
                protocols.append([each])
            else:
                home.append(each)

    notes: list[str] = []
    comparisons = [_comparison(members, notes) for members in protocols]
    comparisons[-1] = comparisons[-1].model_copy(update={"failures": failures})
    if len(protocols) > 1:
        facts = [
            _protocol(members[0].run) | {"data": members[0].run.config["data"]}
            for members in protocols
        ]
        apart = [f"{n}: {label or 'other images'}" for n, label in enumerate(_apart(facts, " "), 1)]
        notes.insert(0, f"The runs have {len(facts)} protocols, kept apart. {'; '.join(apart)}.")
    return Merged(comparisons, notes)


def _protocol(run: Results) -> dict[str, Any]:
    facts = {name: run.config.get(name) for name in sorted(_PROTOCOL - _TOLD_BY_TASK_SIZES)}
    facts["keep_copies"] = run.config.get("keep_copies", True)  # As results from before it did.
    facts["online"] = run.config.get("online", False)
    return facts | {"task_sizes": run.task_sizes, "earlier_tasks": run.earlier_tasks}


def _belongs(run: Results, members: Sequence[Found]) -> bool:
    """A checksum tells only among runs of one class order. For the others, the path has to do."""
    others = [member.run for member in members]
    if _protocol(run) != _protocol(others[0]):
        return False
    sums = {other.data_checksum for other in others if other.class_names == run.class_names}
    if run.data_checksum is not None and sums - {None}:
        return run.data_checksum in sums
    return any(other.config["data"] == run.config["data"] for other in others)


def _settings(run: Results) -> dict[str, Any]:
    without_effect = free_options(run.config) | names_with(Trait.OBSERVING)
    ignored = _PROTOCOL | _REPEATS | _TOLD_BY_OTHERS | without_effect
    settings = {k: v for k, v in run.config.items() if k not in ignored}
    return settings | {"weights": run.weights_sha256 and run.weights_sha256[:8]}


def _apart(facts: Sequence[dict[str, Any]], separator: str = ":") -> list[str]:
    """Describes each by its values of those facts in which they differ."""
    names = dict.fromkeys(name for facts_of_run in facts for name in facts_of_run)
    differing = [
        n for n in names if any(facts_of_run.get(n) != facts[0].get(n) for facts_of_run in facts)
    ]
    return [
        separator.join(f"{n}={facts_of_run[n]}" for n in differing if n in facts_of_run)
        for facts_of_run in facts
    ]


def _comparison(members: Sequence[Found], notes: list[str]) -> Comparison:
    arms: dict[str, dict[Any, Found]] = {}
    for member in members:
        stated = {name: value for name, value in _settings(member.run).items() if value is not None}
        arm = arms.setdefault(json.dumps(stated, sort_keys=True), {})
        first = arm.setdefault(repeat_of(member.run), member)
        if first.folder != member.folder:
            notes.append(f"{member.folder} repeats {first.folder}, so it is left out.")
    groups = [list(arm.values()) for arm in arms.values()]
    labels = _labels([_settings(group[0].run) for group in groups])
    return Comparison(
        runs={
            "/".join(label): [m.run for m in group]
            for label, group in zip(labels, groups, strict=True)
        },
        arms={
            f"{method}/{optimizer}": Arm(
                method=method,
                optimizer=optimizer,
                folders=[str(m.folder.absolute()) for m in group],
            )
            for (method, optimizer), group in zip(labels, groups, strict=True)
        },
    )


def _labels(settings: Sequence[dict[str, Any]]) -> list[tuple[str, str]]:
    """Returns the method and the optimizer, each with what tells it from others of its name."""

    def label(settings_of_run: dict[str, Any], name: str, of_optimizer: bool) -> str:
        peers = [other for other in settings if other[name] == settings_of_run[name]]
        facts = [
            {k: v for k, v in other.items() if (k in OptimizerOptions.model_fields) == of_optimizer}
            for other in peers
        ]
        return ":".join(
            filter(None, [settings_of_run[name], _apart(facts)[peers.index(settings_of_run)]])
        )

    return [
        (label(settings_of_run, "method", False), label(settings_of_run, "optimizer", True))
        for settings_of_run in settings
    ]
