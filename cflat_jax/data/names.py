"""A class is known by its name, whatever its letter case, its accents' form and its margins."""

import unicodedata
from collections.abc import Iterable

from cflat_jax.errors import ExperimentError
from cflat_jax.wording import did_you_mean, some_of

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))
"""A byte-order mark clings to the first label of a file that Excel has saved."""


def plain(name: str) -> str:
    return unicodedata.normalize("NFC", name.translate(_INVISIBLE).strip())


def key(name: str) -> str:
    """Returns what all spellings of a name share. The letters A and a are two classes."""
    name = plain(name)
    return name if len(name) == 1 else plain(name.casefold())


class Spellings:
    """Finds how a run or a data set spells a name."""

    def __init__(self, names: Iterable[str | None]) -> None:
        self._names = [name for name in dict.fromkeys(names) if name is not None]
        self._by_key: dict[str, list[str]] = {}
        for name in self._names:
            self._by_key.setdefault(key(name), []).append(name)

    @property
    def has_twins(self) -> bool:
        return len(self._by_key) < len(self._names)

    def of(self, name: str) -> str:
        """Returns the name itself if there is no such class, or several."""
        alike = self._by_key.get(key(name), [])
        return alike[0] if len(alike) == 1 else name

    def existing(self, name: str, asker: str, owner: str) -> str:
        spelled = self.of(name)
        if spelled not in self._by_key.get(key(name), []):
            hint = did_you_mean(name, self._names) or f" Its classes are {some_of(self._names)}."
            raise ExperimentError(f"{asker} names {name!r:.80}, which {owner} lacks.{hint}")
        return spelled
