"""The one exception for problems that a user can put right."""

import contextlib
from collections.abc import Iterator


class ExperimentError(ValueError):
    """A wrong option, unusable data or a failed run. The message is one line, with the remedy."""


class OutOfMemory(ExperimentError):
    """A file that was being read is sound, and a step may still fit in a leaner form."""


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
