"""Training curves, as JSON Lines and for TensorBoard."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cflat_jax.errors import ExperimentError
from cflat_jax.storage import files
from cflat_jax.training.phases import Row
from cflat_jax.wording import extra

Callback = Callable[[Row], object]
FILE_NAME = "curves.jsonl"
_FORMAT_VERSION = 1
_NOT_PLOTTED = ("phase", "epoch", "steps")
_BOARD_FOLDER = "tensorboard"
_BOARD_SUFFIX = ".cflat"
"""It tells our event files from others in that folder."""


def tensorboard_writer() -> Any:
    try:
        import tensorboardX
    except ImportError:
        raise ExperimentError(f"For --tensorboard, {extra('tensorboard')}.") from None
    return tensorboardX.SummaryWriter


def remove_events(out: Path) -> None:
    """Removes what we have written for TensorBoard."""
    for file in out.glob(f"{_BOARD_FOLDER}/events.out.tfevents.*{_BOARD_SUFFIX}"):
        file.unlink()


class Curves:
    def __init__(self, out: Path, rows: Sequence[Row], tensorboard: bool) -> None:
        """Starts over from `rows`, which drops what a killed run wrote after its checkpoint."""
        self._file = out / FILE_NAME
        self._board = None
        files.write(self._file, "".join(map(_line, rows)).encode())
        if tensorboard:
            remove_events(out)
            self._board = tensorboard_writer()(
                str(out / _BOARD_FOLDER), flush_secs=10, filename_suffix=_BOARD_SUFFIX
            )
            for row in rows:
                self._plot(row)

    def add(self, row: Row) -> None:
        with files.explaining_failure(self._file), self._file.open("a") as file:
            file.write(_line(row))
        self._plot(row)

    def _plot(self, row: Row) -> None:
        for name, value in row.items():
            if self._board and name not in _NOT_PLOTTED and isinstance(value, int | float):
                self._board.add_scalar(name, value, row["steps"] or row["task"])

    def close(self) -> None:
        if self._board:
            self._board.close()


def read(out: Path) -> list[Row]:
    """Returns no rows if the results were copied without their curves."""
    file = out / FILE_NAME
    try:
        lines = file.read_text("utf-8-sig").splitlines() if file.exists() else []
        rows = [json.loads(line) for line in lines if line.strip()]
        if all(row["format_version"] <= _FORMAT_VERSION for row in rows):
            return rows
        reason = "its format is newer than this cflat_jax"
    except (ValueError, KeyError, TypeError) as error:
        reason = f"a line is damaged: {error}"
    raise ExperimentError(f"Cannot read {file}: {reason}. Upgrade, or remove the file.")


def _line(row: Row) -> str:
    return json.dumps({"format_version": _FORMAT_VERSION} | row) + "\n"
