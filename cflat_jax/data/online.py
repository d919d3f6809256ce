"""The online protocol: the order in which images arrive, and where training pauses for a test."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Self

import numpy as np

from cflat_jax.data.stream import StreamOptions, Task, TaskStream


def taught_tasks(tasks: Sequence[Task], options: StreamOptions) -> Sequence[Task]:
    """Returns the tasks as the method is told them. Hidden ones are all one to it."""
    return [Task(0, 0, tasks[-1].stop)] if options.hide_tasks else tasks


@dataclasses.dataclass(frozen=True)
class Arrivals:
    order: np.ndarray
    """The indices of all training images, as they arrive."""
    edges: np.ndarray
    """The place in `order` at which each task begins, and that at which the last one ends."""
    options: StreamOptions
    batch_size: int

    @classmethod
    def of(cls, stream: TaskStream, options: StreamOptions, seed: int, batch_size: int) -> Self:
        """Each image gets a random time within its task's stretch of the stream.

        Blur adds Gaussian noise to that time, so that neighbouring tasks run into each other.
        """
        sizes = [len(stream.train.between(task.start, task.stop)) for task in stream.tasks]
        numbers = np.repeat(np.arange(len(sizes)), sizes)  # The split is sorted by label.
        rng = np.random.default_rng(seed)
        times = numbers + rng.random(len(numbers))
        times += options.blur * rng.standard_normal(len(numbers))
        return cls(np.argsort(times), np.cumsum([0, *sizes]), options, batch_size)

    def pauses(self, task: Task) -> list[np.ndarray]:
        """Returns, for each test in the task, the images that the method has been given by then.

        They count from the start of the task, or from that of the stream if tasks are hidden. A
        test comes only after a whole batch, so tests change no step.
        """
        begin, end = self.edges[task.number : task.number + 2].tolist()
        given = self.order if self.options.hide_tasks else self.order[begin:end]
        before = begin if self.options.hide_tasks else 0
        tests = self.options.tests_per_task
        counts = [before + Fraction(test * (end - begin), tests) for test in range(1, tests + 1)]
        batches = dict.fromkeys(math.ceil(count / self.batch_size) for count in counts)
        return [given[: number * self.batch_size] for number in batches]

    def arrived(self, task: Task, given: np.ndarray) -> int:
        """Returns how many images of the whole stream have arrived at a pause of this task."""
        return len(given) + (0 if self.options.hide_tasks else int(self.edges[task.number]))
