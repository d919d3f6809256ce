"""The one exception for problems that a user can put right."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence


class ExperimentError(ValueError):
    """A wrong option, unusable data or a failed run. The message is one line, with the remedy."""


class OutOfMemory(ExperimentError):
    """What was being read is sound, and must not be taken for damaged."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known word, or nothing if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def some_of(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(number: int, noun: str) -> str:
    """Returns "1 task" or "2 tasks"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def extra(name: str) -> str:
    """Returns a clause that says how to get an optional dependency."""
    return f"install cflat_jax with its {name} extra. In a clone, type pip install '.[{name}]'"


def reason_for(error: BaseException) -> str:
    """Returns a library's error as a short clause, to go into one of our messages."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:200].rstrip(".")


@contextlib.contextmanager
def reading_file(name: object, remedy: str) -> Iterator[None]:
    """Encloses a library that reads a file. A damaged file can make it raise anything."""
    try:
        yield
    except ExperimentError:
        raise
    except MemoryError:
        raise OutOfMemory(
            f"Memory ran out while reading {name}. Free some, or use a machine with more."
        ) from None
    except Exception as error:
        raise ExperimentError(f"Cannot read {name}: {reason_for(error)}. {remedy}") from None


@contextlib.contextmanager
def trusting(what: str) -> Iterator[None]:
    """Encloses code that relies on saved values, which someone may have edited since."""
    try:
        yield
    except ExperimentError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        detail = f"{type(error).__name__}: {reason_for(error)}"
        raise ExperimentError(f"Cannot make sense of {what} ({detail}). Restore a copy.") from error
