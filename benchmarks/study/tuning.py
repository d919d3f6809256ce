"""Finds good options by changing one at a time, for as long as that helps."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

Point: TypeAlias = dict[str, Any]
"""A value for each option."""


class Ladder(NamedTuple):
    """The values that an option may take, in order."""

    rungs: tuple[Any, ...]
    start: Any

    def beside(self, value: Any) -> list[Any]:
        place = self.rungs.index(value)
        return [self.rungs[near] for near in (place - 1, place + 1) if 0 <= near < len(self.rungs)]


def climb(start: Point, ladders: Mapping[str, Ladder], score: Callable[[Point], float]) -> Point:
    """Returns a point that no step on any one ladder improves. It scores a point only once."""
    scores: dict[str, float] = {}

    def scored(point: Point) -> float:
        if repr(point) not in scores:
            scores[repr(point)] = score(point)
        return scores[repr(point)]

    best = start
    while True:
        before = best
        for name, ladder in ladders.items():
            neighbours = [best | {name: value} for value in ladder.beside(best[name])]
            if neighbours:
                best = max([best, *neighbours], key=scored)
        if best == before:
            return best
