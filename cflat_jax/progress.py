"""Progress bars and notes, on standard error."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import rich.console
import rich.progress


@dataclasses.dataclass(frozen=True)
class Progress:
    """Draws bars on a terminal. In a log file only the notes appear."""

    enabled: bool = True

    def _console(self) -> rich.console.Console:
        return rich.console.Console(stderr=True, quiet=not self.enabled, markup=False, emoji=False)

    def note(self, text: str) -> None:
        self._console().print(text, highlight=False, soft_wrap=True)

    def warn(self, text: str) -> None:
        """Shows a warning, even when progress is not shown."""
        Progress().note(f"warning: {text}")

    @contextlib.contextmanager
    def bar(self, title: str, total: int | None) -> Iterator[Callable[..., None]]:
        """Yields `advance(detail="", count=1)`. Without a total, the bar only shows activity."""
        console = self._console()
        if not (self.enabled and (console.is_terminal or console.is_jupyter)):
            yield lambda detail="", count=1: None
            return
        with rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        ) as display:
            row = display.add_task(title, total=total, detail="")
            yield lambda detail="", count=1: display.update(row, advance=count, detail=detail)
