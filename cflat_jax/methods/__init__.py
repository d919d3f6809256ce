"""Continual-learning methods, one to a file, and the parts they share."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from cflat_jax.methods.anacp import AnaCP
from cflat_jax.methods.coda_prompt import CodaPrompt
from cflat_jax.methods.core.abilities import is_swayed
from cflat_jax.methods.core.base import Method
from cflat_jax.methods.der import Der
from cflat_jax.methods.derpp import DerPP
from cflat_jax.methods.dualprompt import DualPrompt
from cflat_jax.methods.duct import Duct
from cflat_jax.methods.ease import Ease
from cflat_jax.methods.er_ace import ErAce
from cflat_jax.methods.ewc import EWC
from cflat_jax.methods.fecam import FeCAM
from cflat_jax.methods.finetune import Finetune
from cflat_jax.methods.foster import Foster
from cflat_jax.methods.icarl import ICaRL
from cflat_jax.methods.joint import Joint
from cflat_jax.methods.l2p import L2P
from cflat_jax.methods.lwf import LwF
from cflat_jax.methods.memo import Memo
from cflat_jax.methods.probe import Probe
from cflat_jax.methods.ranpac import RanPac
from cflat_jax.methods.replay import Replay
from cflat_jax.methods.simplecil import SimpleCIL
from cflat_jax.methods.slca import Slca
from cflat_jax.methods.wa import WeightAlignment

METHODS: dict[str, type[Method]] = {
    "finetune": Finetune,
    "joint": Joint,
    "lwf": LwF,
    "ewc": EWC,
    "replay": Replay,
    "icarl": ICaRL,
    "wa": WeightAlignment,
    "derpp": DerPP,
    "er-ace": ErAce,
    "der": Der,
    "foster": Foster,
    "memo": Memo,
    "simplecil": SimpleCIL,
    "probe": Probe,
    "fecam": FeCAM,
    "anacp": AnaCP,
    "l2p": L2P,
    "dualprompt": DualPrompt,
    "coda-prompt": CodaPrompt,
    "ranpac": RanPac,
    "ease": Ease,
    "slca": Slca,
    "duct": Duct,
}


def is_method(value: object) -> TypeGuard[type[Method]]:
    return isinstance(value, type) and issubclass(value, Method)


def depends_on_batch(options: Mapping[str, Any]) -> bool:
    """Says whether the other images of a test batch sway a prediction, given a run's options."""
    choice = options.get("method")
    is_known = is_method(choice) or choice in METHODS
    return is_known and is_swayed(method_type(options["method"]), options)


def method_type(choice: str | type[Method]) -> type[Method]:
    return METHODS[choice] if isinstance(choice, str) else choice
