"""Brings the content of older JSON files into today's form."""

import json
from pathlib import Path
from typing import Any, TypeAlias

Content: TypeAlias = dict[str, Any]

_IMPLIED_IN_FORMAT_1 = {
    "layout": "classes",
    "defaults": "published",
    "class_order": None,
    "first_lr": None,
    "untouched_subspace": 0,
    "accumulate": 1,
    "shards": 1,
    "adaptive": False,
    "milestone_factor": 0.1,
    "test_crop_share": 224 / 256,
}
"""Options that came later, with the values that give the behaviour from before them."""
_IMPLIED_BEFORE_FORMAT_4 = {
    "exact_names": True,
    "keep_copies": True,
    "predict_by": "classifier",
    "stretch": False,
    "test_crop_share": 224 / 256,
    "interpolation": "bicubic",
    "online": False,
    "shots": None,
}
_DEFAULTS_BEFORE_FORMAT_5 = {"refresh": "age", "by_task": True}
"""Of a comparison, whose runs that have yet to begin must match the others."""
_RULE_AS_OPTION = ("pixel_range", "format-1")
"""How format 2 said that work which began in format 1 scales each image by itself."""


def upgraded(file_name: str, content: Content, folder: Path) -> Content:
    """`content` is that of a file in `folder`, whose format is older than today's."""
    if file_name == "run.json":
        return _run(content, folder)
    if file_name == "checkpoint.json":
        return _checkpoint(content)
    if file_name == "index.json":
        return _table(content)
    if file_name == "compare.json":
        return _request(content, folder)
    if file_name == "comparison.json":
        return _comparison(content)
    return content


def _run(content: Content, folder: Path) -> Content:
    if content["format_version"] < 4:
        content = _run_in_format_4(content)
    config = content["config"]
    if config["method"] in ("ranpac", "anacp"):
        config = {"by_task": True} | config
    forgotten = _forgotten(content, folder)
    return content | {"began_before_format_5": True, "config": config, "forgotten": forgotten}


def _forgotten(run: Content, folder: Path) -> list[str]:
    """Only the results of `forget` itself, which is given no data, named the classes."""
    results = folder / "results.json"
    if not run.get("continues") or "data" in run["options"] or not results.is_file():
        return []
    return json.loads(results.read_bytes())["changes"]["forgotten"]


def _checkpoint(content: Content) -> Content:
    """The better way to predict was that with the higher accuracy on all images together."""
    history = content["history"]
    if not history.get("nearest_mean_stages"):
        return content
    classifier, nearest = (history[n][-1]["pooled"] for n in ("stages", "nearest_mean_stages"))
    is_nearest = None not in (classifier, nearest) and nearest > classifier
    return (
        content | {"history": history | {"better_way": "nearest-mean"}} if is_nearest else content
    )


def _table(content: Content) -> Content:
    """The fingerprints were listed by side and label. In format 1, each is only a CRC-32."""
    rows = [
        (mark, label, side == "tested")
        for side in ("trained", "tested")
        for label, marks in enumerate(content[side])
        for mark in marks
    ]
    names = "fingerprints", "labels", "is_test"
    columns = {name: [row[at] for row in rows] for at, name in enumerate(names)}
    return content | columns | {"origins": [None] * len(rows), "exemplar_fingerprints": None}


def _run_in_format_4(content: Content) -> Content:
    config = _IMPLIED_BEFORE_FORMAT_4 | content["config"]
    added: Content = {"always_on_white": True}
    if config.get("optimizer") not in ("vanilla", "msam"):
        config.setdefault("share", 1.0)
    if content["format_version"] == 1:
        implied = {"eval_batch_size": config["batch_size"], "compensate": False}
        config = _IMPLIED_IN_FORMAT_1 | implied | config
        # An empty place is the one that the config names.
        added |= {"scales_by_image": True, "has_learned_file": False, "places": [{}]}
    elif _RULE_AS_OPTION in config.items():
        added |= {"scales_by_image": True}
    options = _without_pixel_rule(content["options"])
    return content | added | {"config": _without_pixel_rule(config), "options": options}


def _without_pixel_rule(options: Content) -> Content:
    return {name: value for name, value in options.items() if (name, value) != _RULE_AS_OPTION}


def _request(content: Content, folder: Path) -> Content:
    runs = content["runs"] if "runs" in content else _runs_in(folder)
    settled = _without_pixel_rule(content.get("settled", {}))
    if content["format_version"] == 1:
        settled = dict(_IMPLIED_IN_FORMAT_1)
        if runs:
            settled |= _changed_defaults(folder / runs[0])
    if content["format_version"] < 4:
        settled = _IMPLIED_BEFORE_FORMAT_4 | settled
    return content | {"runs": runs, "settled": _DEFAULTS_BEFORE_FORMAT_5 | settled}


def _runs_in(folder: Path) -> list[str]:
    """Before format 3, a comparison's runs were known only by the shape of their paths."""
    runs = []
    for arm in ("*", "*/*", "trials/*/*", "controls/*/*"):
        for repeat in ("seed-*", "order-*-seed-*"):
            files = sorted(folder.glob(f"{arm}/{repeat}/run.json"))
            runs += [file.parent.relative_to(folder).as_posix() for file in files]
    return runs


def _changed_defaults(run: Path) -> Content:
    """Returns a run's values of the options whose defaults have changed since format 1."""
    config = json.loads((run / "run.json").read_bytes())["config"]
    names = ["increment", "setting"]
    if config.get("method") == "finetune":
        names.append("batch_size")
    return {name: config[name] for name in names if name in config}


def _comparison(content: Content) -> Content:
    """Format 1 had only optimizers and seeds, and did not list its arms."""
    arms = {}
    for optimizer, runs in content["runs"].items():
        folders = [f"{optimizer}/seed-{run['config']['seed']}" for run in runs]
        arms[optimizer] = {"method": "", "optimizer": optimizer, "folders": folders}
    return content | {"arms": arms}
