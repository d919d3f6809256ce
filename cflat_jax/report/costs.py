"""What a dry run has estimated, as a table or a sentence."""

from collections.abc import Sequence

from cflat_jax.report.cells import Number, Table
from cflat_jax.storage.results import Planned
from cflat_jax.wording import counted


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def _size(count: int) -> str:
    return f"{count / 2**20:.0f} MiB" if count < 2**30 else f"{count / 2**30:,.1f} GiB"


def cost_sentence(run: Planned) -> str:
    return (
        f"expect about {_duration(run.seconds)}, {_size(run.memory_bytes)} of memory, and up to "
        f"{_size(run.peak_disk_bytes)} of disk"
    )


def _row(name: str, runs: Sequence[Planned]) -> list[str]:
    """Of runs that follow each other."""
    steps = Number(sum(run.steps for run in runs), ",")
    if all(run.is_finished for run in runs):
        return [name, steps, "finished", "", ""]
    seconds = sum(run.seconds for run in runs)
    memory = max(run.memory_bytes for run in runs)
    disk = sum(run.disk_bytes for run in runs)
    return [name, steps, _duration(seconds), _size(memory), _size(disk)]


def cost_table(planned: Sequence[Planned]) -> Table:
    rows = [_row(run.run or run.optimizer, [run]) for run in planned]
    left = [run for run in planned if not run.is_finished]
    optimizers = dict.fromkeys(run.optimizer for run in left)
    if len(left) > len(optimizers) > 1:
        rows += [
            _row(f"All with {name}", [run for run in left if run.optimizer == name])
            for name in optimizers
        ]
    rows += [_row("All", left)] if len(left) > 1 else []
    peak = max((run.peak_disk_bytes for run in left), default=0)
    notes = [
        f"{counted(len(left), 'run')} to do, with {sum(run.steps for run in left):,} steps. "
        "Nothing was written.",
        f"These are estimates for this device. While it trains, a run may take {_size(peak)} of "
        "disk.",
    ]
    if len(planned) > 1:
        notes.append("A sweep's choice may change the steps, and --control adds runs in the end.")
    return Table("planned", "Dry run", ["Run", "Steps", "Time", "Memory", "Disk"], rows, notes)
