"""The `cflat` command. This module imports little, so that it is in charge from the start."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

from cflat_jax.errors import ExperimentError, reason_for


@contextlib.contextmanager
def _leaving_at_once_on_ctrl_c() -> Iterator[None]:
    """Within an import, a library may swallow a KeyboardInterrupt, or turn it into a crash."""

    def leave(*_: object) -> None:
        os.write(2, b"cflat: interrupted before it began\n")
        os._exit(130)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, leave))
        yield


def _silence_libraries() -> None:
    """Hides what libraries say about things that the command explains itself."""
    # Our own limit lies between the size at which Pillow warns and that at which it refuses.
    warnings.filterwarnings("ignore", message="Image size .* exceeds limit")

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        # After one of Orbax's reads or writes has failed, the others end later, each with this.
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Without `argv` it is the process's own, and may change the process."""
    if argv is None:
        _silence_libraries()
    try:
        with _leaving_at_once_on_ctrl_c():
            from cflat_jax.cli import commands
        commands.execute(list(sys.argv[1:] if argv is None else argv))
    except (ExperimentError, OSError) as error:
        print(f"cflat: error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("cflat: error: Memory ran out. Free some, or use smaller images.", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        print(f"cflat: interrupted{interruption}", file=sys.stderr)
        return 130
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print(
            f"cflat: unexpected {type(error).__name__}: {reason_for(error)}. To see where, run "
            "the command again with PYTHONDEVMODE=1.",
            file=sys.stderr,
        )
        return 1
    return 0
