"""Compiles a small sample for GPUs, and fails if a step has grown. It is for CI."""

from typing import Any

import jax

from benchmarks.kernels.card import compiled_for, find_the_compiler
from benchmarks.kernels.counting import Launches, Program
from benchmarks.kernels.programs import Programs, Setting
from cflat_jax.backends.base import reserved_bytes

_RESNET = {"method": "replay", "backbone": "resnet8"}
_VIT = {"method": "ease", "backbone": "vit-micro"}
_SPLIT = {"method": "finetune", "backbone": "vit-tiny", "image_size": 64, "split_weights": True}
_LONG = {"method": "finetune", "backbone": "vit-micro", "image_size": 128}
_CLASSES = 200
"""So many that the head is split too."""
_PYTORCHS = {("convolution", "high"), ("product", "highest")}
"""XLA's high is TF32."""


def _compiled(
    options: dict[str, Any], optimizer: str, setting: Setting, recomputes: bool = False
) -> jax.stages.Compiled:
    options = options | {"optimizer": optimizer, "increment": _CLASSES, "batch_size": 32}
    lowered = Programs.of(options, _CLASSES).lowered("step", setting, recomputes)
    return compiled_for(setting.card, lowered)


def _step(options: dict[str, Any], optimizer: str, setting: Setting) -> Program:
    return Program(_compiled(options, optimizer, setting).as_text() or "")


def _idle(step: Program) -> Launches:
    return min(step.ways(inside_loop=True), key=lambda way: way["kernels"])


def main() -> None:
    find_the_compiler()
    resnets = [_step(_RESNET, name, Setting("H100", 1, "pytorch")) for name in ("vanilla", "turbo")]
    for step in resnets:
        if step.precisions() != _PYTORCHS:
            raise SystemExit(f"The default precisions are not PyTorch's: {step.precisions()}")
    plain, turbo = map(_idle, resnets)
    shared_out = _idle(_step(_VIT, "turbo", Setting("T4", 8, "bfloat16")))
    split = _idle(_step(_SPLIT, "vanilla", Setting("T4", 8, "pytorch")))
    kept, recomputed = (
        reserved_bytes(_compiled(_LONG, "vanilla", Setting("T4", 1, "pytorch"), recomputes))
        for recomputes in (False, True)
    )
    limits = {
        "Kernels that Turbo's idle step adds": (turbo["kernels"] - plain["kernels"], 45),
        "The host's waits in that step": (turbo["conditionals"], 1),
        "Exchanges of an idle step on eight T4s": (shared_out["exchanges"], 1),
        "Exchanges of a plain step with split weights": (split["exchanges"], 8),
        "A recomputing step's memory, in percent": (100 * recomputed // kept, 60),
    }
    for name, (count, most) in limits.items():
        print(f"{name}: {count}, of at most {most}")
    if not all(0 < count <= most for count, most in limits.values()):
        raise SystemExit("A count is outside its limits.")


if __name__ == "__main__":
    main()
