"""Compiles the training step and the prediction of every preset, for cards that are not there.

Each is compiled at its real size, for one card and for eight, in each precision. That takes hours,
so the command adds to the saved rows, and goes on where it stopped. It ends with a summary.
"""

import argparse
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax

from benchmarks.kernels.card import CARDS, compiled_for, find_the_compiler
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
_RECOMPUTED = " recomputed"
SETTINGS = [
    Setting(card, count, precision)
    for count, precision, card in itertools.product((1, 8), get_args(Precision), CARDS)
    if CARDS[card].has_tf32 or precision in ("pytorch", "bfloat16")
]
"""A card without TF32 computes in float32 whether `pytorch`, `float32` or `tf32` is asked."""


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

    @property
    def fits(self) -> bool:
        return self.mib << 20 <= CARDS[self.card].usable_bytes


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


def _figures(compiled: jax.stages.Compiled, is_step: bool) -> tuple[int, ...]:
    ways = sorted(Program(compiled.as_text() or "").ways(is_step), key=lambda way: way["kernels"])
    idle = ways[0]
    counts = idle["kernels"], ways[-1]["kernels"], idle["exchanges"], idle["norm_exchanges"]
    return reserved_bytes(compiled) >> 20, *counts


def _row(place: tuple[Any, ...], lowered: jax.stages.Lowered, known: list[Row]) -> Row:
    """`place` has the row's fields up to `program`."""
    _, card, _, _, program = place
    digest = hashlib.sha256(f"{card} {lowered.as_text()}".encode()).hexdigest()[:10]
    if same := next((row for row in known if row.digest == digest), None):
        return Row._make((*place, *same[len(place) :]))
    try:
        figures = _figures(compiled_for(card, lowered), program != PREDICTION)
    except jax.errors.JaxRuntimeError as error:
        return Row._make((*place, 0, 0, 0, 0, 0, digest, reason_for(error)))
    return Row._make((*place, *figures, digest, ""))


def _rows(preset: str, programs: Programs, setting: Setting, known: list[Row]) -> Iterator[Row]:
    """A step that does not fit is followed by the one that a run then takes."""
    for name in programs.names:
        row = _row((preset, *setting, name), programs.lowered(name, setting), known)
        yield row
        if not row.fits and name != PREDICTION:
            lowered = programs.lowered(name, setting, recomputes=True)
            yield _row((preset, *setting, name + _RECOMPUTED), lowered, known)


def _taken(rows: list[Row]) -> list[Row]:
    """Leaves out the steps that have given way to a recomputed one."""
    places = {row[:5] for row in rows}
    return [row for row in rows if (*row[:4], row.program + _RECOMPUTED) not in places]


def complete(preset: Preset, folder: Path) -> None:
    own = [row for row in read(folder) if row.preset == preset.name]
    missing = [setting for setting in SETTINGS if setting not in {row[1:4] for row in own}]
    if not missing:
        return
    # Turbo's program holds the most, so what suits it suits the other optimizers too.
    programs = Programs.of(preset.options | {"optimizer": "turbo"}, _classes(preset))
    for setting in missing:
        print(preset.name, *setting, flush=True)
        own += _rows(preset.name, programs, setting, read(folder))
        write_rows(folder / f"{preset.name}.csv", Row, sorted(own))
    jax.clear_caches()


def _card_for(rows: list[Row]) -> str:
    """Names the smallest card that the rows fit, and the smallest that need not recompute."""
    names: list[str] = []
    for card in CARDS:
        own = [row for row in rows if row.card == card]
        if not own or not all(row.fits for row in _taken(own)):
            continue
        if all(row.fits for row in own):
            return ", or ".join([*names[:1], card])
        names.append(f"{card}, recomputing")
    return names[0] if names else "None"


def cards_needed(rows: list[Row]) -> str:
    """Returns a table of the memory on one card, in the default precision."""
    lines = [["Presets", "Batch", "GiB", "The smallest card"]]
    usual = [row for row in rows if (row.cards, row.precision) == (1, "pytorch")]
    for name, group in alike_presets().items():
        own = [row for row in usual if row.preset == name]
        needs = [row.mib for row in _taken(own) if row.card == "T4"]
        if not needs:
            continue
        names = [f"`{preset.name}`" for preset in group]
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        batch = str(group[0].options.get("batch_size", ""))
        lines.append([listed, batch, f"{max(needs) / 2**10:.1f}", _card_for(own)])
    return table(lines)


def summary(rows: list[Row]) -> str:
    done = {row[:4] for row in rows}
    lines = [f"{len(done)} of {len(alike_presets()) * len(SETTINGS)} settings are compiled."]
    for row in _taken(rows):
        place = f"{row.preset}, {row.program}, {row.cards} × {row.card}, {row.precision}"
        if row.error:
            lines.append(f"{place} fails: {row.error}")
        elif not row.fits:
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
    presets = {preset.name: preset for preset in built_in_presets()}
    for name in args.presets:
        find_the_compiler()
        complete(presets[name], args.results)
    rows = read(args.results)
    print(cards_needed(rows), summary(rows), sep="\n\n")


if __name__ == "__main__":
    main()
