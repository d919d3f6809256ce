"""Training curves, as JSON Lines and for TensorBoard."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cflat_jax.errors import ExperimentError
from cflat_jax.storage import folder

Callback = Callable[[dict[str, Any]], object]
_FORMAT_VERSION = 1
_NOT_PLOTTED = ("phase", "epoch", "steps")


def tensorboard_writer() -> Any:
    try:
        import tensorboardX
    except ImportError:
        raise ExperimentError(
            "--tensorboard needs an extra: pip install '.[tensorboard]'."
        ) from None
    return tensorboardX.SummaryWriter


class Curves:
    def __init__(self, out: Path, rows: Iterable[dict[str, Any]], tensorboard: bool) -> None:
        """Starts over from `rows`, which drops what a killed run wrote after its checkpoint."""
        self._file, self._board = out / folder.CURVES_NAME, None
        folder.write(self._file, "".join(map(_line, rows)).encode())
        if tensorboard:
            for stale in out.glob("tensorboard/events.out.tfevents.*"):
                stale.unlink()
            self._board = tensorboard_writer()(str(out / "tensorboard"), flush_secs=10)
            for row in rows:
                self._plot(row)

    def add(self, row: dict[str, Any]) -> None:
        with folder.explaining_failure(self._file), self._file.open("a") as file:
            file.write(_line(row))
        self._plot(row)

    def _plot(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if self._board and name not in _NOT_PLOTTED and isinstance(value, int | float):
                self._board.add_scalar(name, value, row["steps"] or row["task"])

    def close(self) -> None:
        if self._board:
            self._board.close()


def read(out: Path) -> list[dict[str, Any]]:
    """Nothing, if the results were copied without their curves."""
    file = out / folder.CURVES_NAME
    try:
        lines = file.read_text("utf-8-sig").splitlines() if file.exists() else []
        rows = [json.loads(line) for line in lines if line.strip()]
        if all(row["format_version"] <= _FORMAT_VERSION for row in rows):
            return rows
        reason = "its format is newer than this cflat_jax"
    except (ValueError, KeyError, TypeError) as error:
        reason = f"a line is damaged: {error}"
    raise ExperimentError(f"Cannot read {file}: {reason}. Upgrade, or remove the file.")


def _line(row: dict[str, Any]) -> str:
    return json.dumps({"format_version": _FORMAT_VERSION} | row) + "\n"
