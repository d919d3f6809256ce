"""The optimizers that the study compares."""

from typing import NamedTuple

SGD = "SGD"
SHORTER = "SGD, fewer epochs"
AVERAGED = "SGD, averaged weights"
CFLAT = "C-Flat"
STEERED = "SAM on a quarter, ρ auto"
QUARTER = "SAM on a quarter"
EIGHTH = "SAM on an eighth"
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
    AVERAGED: Arm("vanilla", tunes=("averaged_steps", "schedule")),
    CFLAT: Arm("cflat"),
    STEERED: Arm("sam:share=0.25:rho=auto", tunes=()),
    QUARTER: Arm("sam:share=0.25"),
    EIGHTH: Arm("sam:share=0.125"),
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
