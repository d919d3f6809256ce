"""Keeps one line for each finished run, and runs those that are missing."""

import concurrent.futures
import csv
import functools
import json
import math
import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.study.images import Purpose
from benchmarks.study.settings import SETTINGS
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.output import Output
from cflat_jax.experiment.plan import Planner
from cflat_jax.experiment.runner import execute
from cflat_jax.progress import Progress
from cflat_jax.storage.folder import OutputOptions
from cflat_jax.training.loop import Diverged

_QUIET = Progress(enabled=False)


class Job(NamedTuple):
    setting: str
    purpose: Purpose
    options: str
    """JSON: those beside the setting's."""
    seed: int

    @classmethod
    def of(cls, setting: str, purpose: Purpose, options: Mapping[str, Any], seed: int) -> "Job":
        return cls(setting, purpose, json.dumps(options, sort_keys=True), seed)


class Score(NamedTuple):
    """All NaN for a run that diverged."""

    avg: float = math.nan
    last: float = math.nan
    forgetting: float = math.nan
    gradients: float = math.nan
    """For each step."""
    images_per_second: float = math.nan
    loss: float = math.nan
    """Of each task's last epoch, on average."""
    sharpness_cosine: float = math.nan
    sharpness_size: float = math.nan
    flatness_cosine: float = math.nan
    flatness_size: float = math.nan


class Ledger:
    """A CSV file for each setting. Its name has a checksum, so an edited setting starts afresh."""

    def __init__(self, folder: Path, sources: Mapping[str, str | None], workers: int) -> None:
        self._folder, self._sources, self._scores = folder, sources, dict[Job, Score]()
        self._side_by_side, self._one_at_a_time = _pool(workers), _pool(1)
        for name in SETTINGS:
            lines = self._file(name).read_text().splitlines() if self._file(name).exists() else []
            for purpose, options, seed, *numbers in csv.reader(lines[1:]):
                job = Job(name, purpose, options, int(seed))  # type: ignore[arg-type]
                self._scores[job] = Score(*map(float, numbers))

    def close(self) -> None:
        for pool in (self._side_by_side, self._one_at_a_time):
            pool.shutdown(cancel_futures=True)

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}-{SETTINGS[name].checksum:08x}.csv"

    def scores(self, jobs: Sequence[Job]) -> list[Score]:
        running = {self._start(job): job for job in dict.fromkeys(jobs) if job not in self._scores}
        for future in concurrent.futures.as_completed(running):
            self._add(running[future], future.result())
        return [self._scores[job] for job in jobs]

    def _start(self, job: Job) -> concurrent.futures.Future[Score]:
        setting = SETTINGS[job.setting]
        kind = setting.images.source
        if (source := self._sources[kind]) is None:
            raise ExperimentError(f"Some runs of {job.setting} are still to do. Give --{kind}.")
        pool = self._one_at_a_time if setting.is_timed else self._side_by_side
        return pool.submit(_run, job, source)

    def _add(self, job: Job, score: Score) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file(job.setting).open("a", newline="") as file:
            header = [] if file.tell() else [Job._fields[1:] + Score._fields]
            numbers = [f"{value:.4g}" for value in score]
            csv.writer(file, lineterminator="\n").writerows([*header, (*job[1:], *numbers)])
        self._scores[job] = Score(*map(float, numbers))
        print(*job, f"Avg {score.avg:.2f}", file=sys.stderr, flush=True)


def _pool(workers: int) -> concurrent.futures.Executor:
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(
        workers, context, _take_cores, (context.Value("i"), workers)
    )


def _take_cores(started: Any, workers: int) -> None:
    """Small networks train faster side by side, each on cores of its own, than one at a time."""
    with started.get_lock():
        number, started.value = started.value, started.value + 1
    if hasattr(os, "sched_setaffinity") and len(cores := os.sched_getaffinity(0)) >= workers:
        os.sched_setaffinity(0, sorted(cores)[number::workers])
    keep_scratch_memory()


_dataset = functools.cache(lambda source: load_dataset(SourceOptions(data=source), _QUIET))
_planner = functools.cache(lambda: Planner(None, _QUIET))


@functools.cache
def _images(source: str, subset: Any, purpose: Purpose, increment: int) -> Any:
    return subset.of(_dataset(source), purpose, increment)


def _run(job: Job, source: str) -> Score:
    setting = SETTINGS[job.setting]
    data = _images(source, setting.images, job.purpose, setting.options["increment"])
    options = setting.options | json.loads(job.options) | {"data": data, "seed": job.seed}
    options["defaults"] = "published"
    try:
        run = execute(_planner().plan(options), Output(None, OutputOptions()), _QUIET)
    except Diverged:
        return Score()
    terms = (run.reuse.sharpness, run.reuse.flatness) if run.reuse else ()
    fits = (value for term in terms for value in (term.cosine, term.relative_size))
    return Score(
        run.avg,
        run.last,
        run.forgetting,
        run.grad_evals_per_step,
        run.images_per_second,
        sum(run.final_loss) / len(run.final_loss),
        *(math.nan if value is None else value for value in fits),
    )
