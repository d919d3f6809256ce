"""Compiles a small sample for GPUs, and fails if a step has grown. It is for CI."""

from typing import Any

from benchmarks.kernels.card import find_the_compiler
from benchmarks.kernels.counting import Launches, Program
from benchmarks.kernels.programs import Programs, Setting

_RESNET = {"method": "replay", "backbone": "resnet8", "batch_size": 32}
_VIT = {"method": "ease", "backbone": "vit-micro", "batch_size": 32}


def _idle(options: dict[str, Any], optimizer: str, setting: Setting) -> Launches:
    programs = Programs.of(options | {"optimizer": optimizer, "increment": 20}, classes=20)
    text = programs.lowered("step", setting).compile().as_text() or ""
    return min(Program(text).ways(inside_loop=True), key=lambda way: way["kernels"])


def main() -> None:
    find_the_compiler()
    plain, turbo = (_idle(_RESNET, o, Setting("H100", 1, "pytorch")) for o in ("vanilla", "turbo"))
    shared_out = _idle(_VIT, "turbo", Setting("T4", 8, "bfloat16"))
    limits = {
        "Kernels that Turbo's idle step adds": (turbo["kernels"] - plain["kernels"], 45),
        "The host's waits in that step": (turbo["conditionals"], 1),
        "Exchanges of an idle step on eight T4s": (shared_out["exchanges"], 1),
    }
    for name, (count, most) in limits.items():
        print(f"{name}: {count}, of at most {most}")
    if not all(0 < count <= most for count, most in limits.values()):
        raise SystemExit("A count is outside its limits.")


if __name__ == "__main__":
    main()
