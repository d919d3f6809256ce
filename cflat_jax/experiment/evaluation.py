"""Tests a method after each task, without running a frozen network on an image twice."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task, TaskStream
from cflat_jax.experiment.metrics import best_labels, score_later_stage
from cflat_jax.methods.base import Method, Scores
from cflat_jax.results import Stage
from cflat_jax.training.inference import Reader


@dataclasses.dataclass
class Evaluator:
    method: Method
    stream: TaskStream
    reader: Reader
    task_is_known: bool
    room: int
    """Bytes of the host's memory that are left for frozen networks' outputs."""
    _kept: dict[tuple[int, Hashable], Any] = dataclasses.field(default_factory=dict)

    def __call__(self, state: Any, task: Task) -> tuple[Stage, Stage | None]:
        """The classifier's accuracy, and the nearest mean's."""
        stream, seen = self.stream, self.stream.tasks[: task.number + 1]
        labels, batches = stream.test.labels[stream.test.between(0, task.stop)], []
        for indices, scores in self.reader.each(*self._scoring(state, task, len(labels))):
            known = labels[indices[0] : indices[-1] + 1]
            given = known if self.task_is_known else None
            batches.append(
                [best_labels(s[: len(known)], seen, given) for s in scores if s is not None]
            )
        bests = np.hstack(batches) if batches else [labels]
        stages = [score_later_stage(best, labels, seen, stream) for best in bests]
        return stages[0], stages[1] if len(stages) > 1 else None

    def _scoring(
        self, state: Any, task: Task, count: int
    ) -> tuple[Callable[[Batch], Scores], np.ndarray]:
        """A function of batches, and the images to give it. The first `count` are to be scored."""
        predict: Any = functools.partial(self.method.predict, state, task=task)
        if "once" not in inspect.signature(predict).parameters:
            return predict, np.arange(count)
        size = self.reader.batch_size
        starts = itertools.count(0, size)

        def score(batch: Batch) -> Scores:
            start = next(starts)
            valid = batch.valid & (np.arange(len(batch.valid)) < count - start)
            return predict(batch._replace(valid=valid), once=functools.partial(self._once, start))

        # The split is sorted by label. With images of later tasks as the last batch's padding,
        # each batch holds the same images at every stage.
        return score, np.arange(min(-(-count // size) * size, len(self.stream.test)))

    def _once(self, start: int, name: Hashable, compute: Callable[[], Any]) -> Any:
        if (start, name) in self._kept:
            return self._kept[start, name]
        output = self.reader.feed.devices.gather(compute())
        if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(output))) <= self.room:
            self._kept[start, name], self.room = output, self.room - size
        return output
