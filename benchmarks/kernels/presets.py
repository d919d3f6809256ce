"""Compiles the training step and the prediction of every preset, for cards that are not there.

Each is compiled at its real size, for one card and for eight, in each precision. That takes hours,
so the command adds to the saved rows, and goes on where it stopped. It ends with a summary.
"""

import argparse
import functools
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax

from benchmarks.kernels.card import CARDS, find_the_compiler
from benchmarks.kernels.counting import Program
from benchmarks.kernels.programs import PREDICTION, Programs, Setting
from benchmarks.markdown import table
from benchmarks.rows import read_rows, write_rows
from cflat_jax.backends import Precision
from cflat_jax.backends.base import reserved_bytes
from cflat_jax.config.presets import Preset, built_in_presets
from cflat_jax.errors import reason_for

_SHAPING = ("method", "backbone", "stem", "batch_size", "base_optimizer", "adapter_size")
"""Presets that agree in these differ only in numbers, and in the size of the head."""
_USUAL = Setting("T4", 1, "pytorch")
SETTINGS = [Setting(*each) for each in itertools.product(CARDS, (1, 8), get_args(Precision))]


class Row(NamedTuple):
    preset: str
    card: str
    cards: int
    precision: str
    program: str
    mib: int
    """On each card, without cuDNN's workspace or a device feed's images."""
    idle_kernels: int
    most_kernels: int
    exchanges: int
    """In an idle step, as are the next."""
    norm_exchanges: int
    digest: str
    """Of the program before it is compiled. A precision may change nothing in it."""
    error: str


def alike_presets() -> dict[str, list[Preset]]:
    """Returns the presets that share their programs, by the one with the most classes."""
    groups: dict[tuple[Any, ...], list[Preset]] = {}
    for preset in built_in_presets():
        groups.setdefault(tuple(map(preset.options.get, _SHAPING)), []).append(preset)
    return {max(group, key=_classes).name: group for group in groups.values()}


def _classes(preset: Preset) -> int:
    assert preset.data
    return preset.data.classes


def read(folder: Path) -> list[Row]:
    return [row for file in sorted(folder.glob("*.csv")) for row in read_rows(file, Row)]


def _figures(lowered: jax.stages.Lowered, is_step: bool) -> tuple[int, ...]:
    compiled = lowered.compile()
    ways = sorted(Program(compiled.as_text() or "").ways(is_step), key=lambda way: way["kernels"])
    idle = ways[0]
    counts = idle["kernels"], ways[-1]["kernels"], idle["exchanges"], idle["norm_exchanges"]
    return reserved_bytes(compiled) >> 20, *counts


def _rows(preset: str, programs: Programs, setting: Setting, known: list[Row]) -> Iterator[Row]:
    # A T4 has no TF32, so it computes in float32 whatever is asked.
    is_plain = CARDS[setting.card].capability < (8, 0) and setting.precision != "bfloat16"
    computed = setting._replace(precision=_USUAL.precision) if is_plain else setting
    for name in programs.names:
        lowered = programs.lowered(name, computed)
        text = f"{setting.card} {lowered.as_text()}"
        digest = hashlib.sha256(text.encode()).hexdigest()[:10]
        found: Any = next((row[5:] for row in known if row.digest == digest), None)
        try:
            found = found or (*_figures(lowered, name != PREDICTION), digest, "")
        except jax.errors.JaxRuntimeError as error:
            found = 0, 0, 0, 0, 0, digest, reason_for(error)
        yield Row(preset, *setting, name, *found)


def _in_turns(names: list[str]) -> list[tuple[str, Setting]]:
    """Each round gives every preset other settings, so that an early stop has tried them all."""
    rounds = [(name, _USUAL) for name in names]
    for turn, (place, name) in itertools.product(range(len(SETTINGS)), enumerate(names)):
        rounds.append((name, SETTINGS[(7 * turn + 5 * place) % len(SETTINGS)]))
    return list(dict.fromkeys(rounds))


def complete(names: list[str], folder: Path) -> None:
    presets = {preset.name: preset for preset in built_in_presets()}

    @functools.lru_cache(1)
    def programs_of(name: str) -> Programs:
        jax.clear_caches()
        # Turbo's program holds the most, so what suits it suits the other optimizers too.
        return Programs.of(presets[name].options | {"optimizer": "turbo"}, _classes(presets[name]))

    for name, setting in _in_turns(names):
        known = read(folder)
        own = [row for row in known if row.preset == name]
        if setting not in {row[1:4] for row in own}:
            print(name, *setting, flush=True)
            own += _rows(name, programs_of(name), setting, known)
            write_rows(folder / f"{name}.csv", Row, sorted(own))


def cards_needed(rows: list[Row]) -> str:
    """Returns a table of the memory on one card, in the default precision."""
    lines = [["Presets", "Batch", "GiB", "The smallest card"]]
    for name, group in alike_presets().items():
        needs = [row.mib << 20 for row in rows if row[:4] == (name, *_USUAL)]
        if not needs:
            continue
        card = next((n for n, card in CARDS.items() if card.usable_bytes >= max(needs)), "None")
        names = [f"`{preset.name}`" for preset in group]
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        batch = str(group[0].options.get("batch_size", ""))
        lines.append([listed, batch, f"{max(needs) / 2**30:.1f}", card])
    return table(lines)


def summary(rows: list[Row]) -> str:
    done = {row[:4] for row in rows}
    lines = [f"{len(done)} of {len(alike_presets()) * len(SETTINGS)} settings are compiled."]
    for row in rows:
        place = f"{row.preset}, {row.program}, {row.cards} × {row.card}, {row.precision}"
        if row.error:
            lines.append(f"{place} fails: {row.error}")
        elif row.mib << 20 > CARDS[row.card].usable_bytes:
            lines.append(f"{place} does not fit: {row.mib:,} MiB")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels.presets", description=__doc__)
    names = list(alike_presets())
    add = parser.add_argument
    add("--presets", nargs="*", choices=names, default=names, metavar="NAME", help="Only these.")
    add("--results", type=Path, default=Path(__file__).with_name("results"))
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    if args.presets:
        find_the_compiler()
        complete(args.presets, args.results)
    rows = read(args.results)
    print(cards_needed(rows), summary(rows), sep="\n\n")


if __name__ == "__main__":
    main()
