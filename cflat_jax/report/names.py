"""Methods, optimizers and backbones by the names that their papers give them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PureWindowsPath

from cflat_jax.options import OWN_PREFIX
from cflat_jax.report.cells import Name, printed
from cflat_jax.storage.results import Arm, Comparison, Results

METHOD_NAMES = {
    "finetune": "Fine-tuning",
    "joint": "Joint training",
    "lwf": "LwF",
    "ewc": "EWC",
    "replay": "Replay",
    "icarl": "iCaRL",
    "wa": "WA",
    "derpp": "DER++",
    "er-ace": "ER-ACE",
    "der": "DER",
    "foster": "FOSTER",
    "memo": "MEMO",
    "simplecil": "SimpleCIL",
    "probe": "Linear discriminant",
    "fecam": "FeCAM",
    "anacp": "AnaCP",
    "l2p": "L2P",
    "dualprompt": "DualPrompt",
    "coda-prompt": "CODA-Prompt",
    "ranpac": "RanPAC",
    "ease": "EASE",
    "slca": "SLCA",
    "duct": "DUCT",
}
OPTIMIZER_NAMES = {
    "vanilla": "Base optimizer",
    "sam": "SAM",
    "looksam": "LookSAM",
    "ae-sam": "AE-SAM",
    "ss-sam": "SS-SAM",
    "gsam": "GSAM",
    "msam": "Momentum-SAM",
    "gam": "GAM",
    "cflat": "C-Flat",
    "cflat-pp": "C-Flat++",
    "turbo": "C-Flat Turbo",
    "steady": "Steady Turbo",
}
_BASE_NAMES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
_DATA_NAMES = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "cub": "CUB-200",
    "digits": "UCI digits",
    "domainnet": "DomainNet",
    "imagenet-r": "ImageNet-R",
    "objectnet": "ObjectNet",
}
_SYMBOLS = {"rho": "ρ", "lam": "λ", "beta": "β", "alpha": "α", "gamma": "γ"}


def split_label(label: str) -> tuple[str, dict[str, str]]:
    """Takes "turbo:k=9" apart into "turbo" and {"k": "9"}."""
    choice, *options = re.split(r":(?=[\w-]+=)", label)
    parts = (option.partition("=") for option in options)
    return choice, {name: value for name, _, value in parts}


def option_name(name: str) -> str:
    return _SYMBOLS.get(name, name.replace("_", " "))


def data_name(typed: str) -> str:
    """Of a path it has only the last part. Arrays from Python have no name."""
    if typed.startswith(OWN_PREFIX):
        return ""
    name = PureWindowsPath(typed.removeprefix("tfds:")).name.removesuffix(".npz")
    return Name(name, _DATA_NAMES.get(name.lower(), name))


def _name(label: str, names: Mapping[str, str]) -> Name:
    """Prints "turbo:beta=auto:k=9" as "C-Flat Turbo (β = auto, k = 9)"."""
    choice, options = split_label(label)
    text = names.get(choice, choice.removeprefix(OWN_PREFIX))
    pairs = options.items()
    settings = [f"{option_name(name)} = {value}" for name, value in pairs]
    return Name(label, f"{text} ({', '.join(settings)})" if settings else text)


def method_name(label: str) -> Name:
    return _name(label, METHOD_NAMES)


def optimizer_name(label: str, runs: Iterable[Results] = ()) -> Name:
    """Vanilla goes by the name of its base optimizer, if those of `runs` that train agree on it."""
    bases = {run.config.get("base_optimizer") for run in runs if run.steps} - {None}
    names = {"vanilla": printed(_name(str(*bases), _BASE_NAMES))} if len(bases) == 1 else {}
    return _name(label, OPTIMIZER_NAMES | names)


def short_name(label: str) -> str:
    """Prints an optimizer for a sentence, in which "C-Flat Turbo" would blur with "C-Flat"."""
    return printed(_name(label, OPTIMIZER_NAMES | {"turbo": "Turbo"}))


def backbone_name(typed: str) -> Name:
    text = re.sub(r"^resnet(?=\d+$)", "ResNet-", typed.removeprefix(OWN_PREFIX))
    return Name(typed, re.sub(r"^vit(?=-[a-z]+$)", "ViT", text))


def _arm_name(label: str, arm: Arm, runs: list[Results]) -> Name:
    """A method with the base optimizer alone goes by its own name."""
    optimizer = printed(optimizer_name(arm.optimizer, runs))
    if not arm.method:
        return Name(label, optimizer)
    method = printed(method_name(arm.method))
    return Name(label, method if arm.optimizer == "vanilla" else f"{method} + {optimizer}")


def named_runs(comparison: Comparison) -> dict[str, list[Results]]:
    """Returns `comparison.runs`, with keys that know how they are printed."""
    return {
        _arm_name(label, comparison.arms[label], runs): runs
        for label, runs in comparison.runs.items()
    }
