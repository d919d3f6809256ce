"""C-Flat Turbo and its relatives, as Optax gradient transformations.

The optimizers load only JAX and Optax, and not before one is named. The Flax helpers are in
`cflat_jax.linen` and `cflat_jax.nnx`, the continual-learning experiments in `cflat_jax.experiment`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cflat_jax.optim.ae_sam import ae_sam
    from cflat_jax.optim.cflat import cflat
    from cflat_jax.optim.cflat_pp import cflat_pp
    from cflat_jax.optim.gam import gam
    from cflat_jax.optim.gsam import gsam
    from cflat_jax.optim.looksam import looksam
    from cflat_jax.optim.msam import msam
    from cflat_jax.optim.sam import sam
    from cflat_jax.optim.ss_sam import ss_sam
    from cflat_jax.optim.turbo import TurboRecord, TurboState
    from cflat_jax.optim.turbo_settings import cflat_turbo, steady
    from cflat_jax.optim.value_and_grad import value_and_grad
    from cflat_jax.trial import compare_optimizers

__version__ = "0.1.0"

__all__ = [
    "TurboRecord",
    "TurboState",
    "ae_sam",
    "cflat",
    "cflat_pp",
    "cflat_turbo",
    "compare_optimizers",
    "gam",
    "gsam",
    "looksam",
    "msam",
    "sam",
    "ss_sam",
    "steady",
    "value_and_grad",
]
_HOMES = {
    "TurboRecord": "optim.turbo",
    "TurboState": "optim.turbo",
    "cflat_turbo": "optim.turbo_settings",
    "compare_optimizers": "trial",
    "steady": "optim.turbo_settings",
}


def __getattr__(name: str) -> Any:
    """JAX takes a second to import, during which the command could not yet answer Ctrl-C."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, f"optim.{name}")
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
