"""Tests a method after each task, without running a frozen network on an image twice."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task, TaskStream
from cflat_jax.experiment.metrics import best_classes, percent, score_later_stage
from cflat_jax.methods.core.base import Method, Scores
from cflat_jax.methods.core.prompting import Prompting
from cflat_jax.storage.results import Stage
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
        labels = stream.test.labels[stream.test.between(0, task.stop)]
        bests = self._best_classes(*self._scoring(self.method.predict, state, task), seen)
        stages = [score_later_stage(best, labels, seen, stream) for best in bests]
        if task == stream.tasks[-1]:
            stages[0] = stages[0].model_copy(update={"prompt_use": self._prompt_use(state, task)})
        elif stream.domains:  # New classes, in contrast, have no outputs before they are learned.
            stages = self._with_next_domain(stages, state, seen)
        return stages[0], stages[1] if len(stages) > 1 else None

    def _best_classes(
        self, score: Callable[[Batch], Scores], images: np.ndarray, count: int, seen: Sequence[Task]
    ) -> list[np.ndarray]:
        """Of the first `count` images, for each way of predicting."""
        batches = []
        for indices, scores in self.reader.each(score, images):
            known = self.stream.test.labels[indices] if self.task_is_known else None
            # Padding from later tasks is cut off below.
            known = None if known is None else np.minimum(known, seen[-1].stop - 1)
            offered = (own for own in scores if own is not None)
            batches.append([best_classes(s, seen, self.stream.classes, known) for s in offered])
        return list(np.hstack(batches)[:, :count]) if batches else [np.zeros((0, 1), int)]

    def _with_next_domain(
        self, stages: list[Stage], state: Any, seen: Sequence[Task]
    ) -> list[Stage]:
        stream, upcoming = self.stream, self.stream.tasks[len(seen)]
        images = stream.test.between(upcoming.start, upcoming.stop)
        predict = functools.partial(self.method.predict, state, task=seen[-1])
        truth = stream.classes[stream.test.labels[images]]
        bests = self._best_classes(predict, images, len(images), seen)
        found = ({"next_task": percent(best[:, 0] == truth)} for best in bests)
        return [stage.model_copy(update=more) for stage, more in zip(stages, found, strict=False)]

    def _prompt_use(self, state: Any, task: Task) -> list[float]:
        if not isinstance(self.method, Prompting):
            return []
        choose, images, count = self._scoring(self.method.choices, state, task)
        chosen = [rows for _, rows in self.reader.each(choose, images)]
        return [percent(column) for column in np.vstack(chosen)[:count].T] if chosen else []

    def _scoring(
        self, function: Callable[..., Any], state: Any, task: Task
    ) -> tuple[Callable[[Batch], Any], np.ndarray, int]:
        """A function of batches, the images to give it, and how many of them are to be scored."""
        count = len(self.stream.test.between(0, task.stop))
        predict: Any = functools.partial(function, state, task=task)
        if "once" not in inspect.signature(predict).parameters:
            return predict, np.arange(count), count
        size = self.reader.batch_size
        starts = itertools.count(0, size)

        def score(batch: Batch) -> Any:
            start = next(starts)
            valid = batch.valid & (np.arange(len(batch.valid)) < count - start)
            return predict(batch._replace(valid=valid), once=functools.partial(self._once, start))

        # The split is sorted by label. With images of later tasks as the last batch's padding,
        # each batch holds the same images at every stage.
        return score, np.arange(min(-(-count // size) * size, len(self.stream.test))), count

    def _once(self, start: int, name: Hashable, compute: Callable[[], Any]) -> Any:
        if (start, name) in self._kept:
            return self._kept[start, name]
        output = self.reader.feed.devices.gather(compute())
        if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(output))) <= self.room:
            self._kept[start, name], self.room = output, self.room - size
        return output
