"""The optimizers that the study compares."""

from typing import NamedTuple

SGD = "SGD"
SHORTER = "SGD, fewer epochs"
CFLAT = "C-Flat"
STEADY = "steady"
TURBO = "Turbo"
TUNED = "Turbo, β tuned"
FITTED = "Turbo, auto"
UNTRIGGERED = "Turbo, auto, no trigger"
MSAM = "MSAM"


class Arm(NamedTuple):
    optimizer: str
    """As `cflat compare --optimizers` takes it."""
    tunes: tuple[str, ...] = ("rho",)
    """The options that it tunes for itself. For the rest it takes SGD's."""
    radius_scale: float = 1
    """MSAM's radius lies along the momentum, and has to be larger than the others'."""


ARMS = {
    SGD: Arm("vanilla", tunes=()),
    SHORTER: Arm("vanilla", tunes=("epochs",)),
    CFLAT: Arm("cflat"),
    STEADY: Arm("steady"),
    TURBO: Arm("turbo"),
    TUNED: Arm("turbo", tunes=("rho", "beta")),
    FITTED: Arm("turbo:beta=auto"),
    UNTRIGGERED: Arm("turbo:beta=auto:trigger=none:refresh=age"),
    "SAM": Arm("sam"),
    "LookSAM": Arm("looksam:beta=0.7"),
    "AE-SAM": Arm("ae-sam"),
    "SS-SAM": Arm("ss-sam"),
    "GSAM": Arm("gsam"),
    MSAM: Arm("msam", radius_scale=10),
    "GAM": Arm("gam:rho_probe=none"),
    "C-Flat++": Arm("cflat-pp"),
}
