"""Executors for many runs at once: processes on this machine, or a Dask cluster."""

import concurrent.futures
import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import loky
import psutil

from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.options import Count, Options
from cflat_jax.wording import extra

_CONNECTION_SECONDS = 10
# Loky would take a worker's images and programs for a leak, and restart it after every run.
_KEEP_RUNNING = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_SHARES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def platform_for_workers() -> str:
    """Starts JAX, if need be, so that this process leaves the GPUs' memory to the workers."""
    was_set = _PREALLOCATE in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        return jax.default_backend()
    finally:
        if not was_set:
            del os.environ[_PREALLOCATE]


class WorkerOptions(Options):
    workers: Count | None = None
    """Make this many runs at once, in processes that share out this machine's GPUs and cores."""
    scheduler: str | None = None
    """The address of a Dask scheduler. Its workers have to see the data and --out at the same
    paths."""
    dry_run: bool = False
    """Only check the options, and time a few steps to say what time, memory and disk it will
    take."""

    def prepare(self, executor: concurrent.futures.Executor | None) -> None:
        """Checks the options. It has to precede all computation."""
        ways = sum(way is not None for way in (self.workers, self.scheduler, executor))
        if ways > 1:
            raise ExperimentError("Give only one of --workers, --scheduler and executor.")
        platform = platform_for_workers() if self.workers or self.scheduler else None
        if self.workers and platform == "tpu":
            raise ExperimentError("A TPU serves one process. Leave out --workers.")
        if ways and jax.process_count() > 1:
            raise ExperimentError("Runs that span several hosts go one at a time.")

    @contextlib.contextmanager
    def opened(
        self, executor: concurrent.futures.Executor | None, fresh: bool = False
    ) -> Iterator[concurrent.futures.Executor | None]:
        """None stands for this process. The caller's own `executor` is not shut down."""
        if self.workers:
            with Workers(self.workers, fresh) as workers:
                yield workers
        elif self.scheduler is not None:
            with _dask_client(self.scheduler) as client:
                yield client.get_executor(pure=False)
        else:
            yield executor


def _dask_client(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise ExperimentError(f"For --scheduler, {extra('dask')}.") from None
    if not address.strip():  # Dask would start a cluster of its own.
        raise ExperimentError("--scheduler needs an address, such as tcp://HOST:8786.")
    try:
        return distributed.Client(address, timeout=_CONNECTION_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ExperimentError(
            f"No Dask scheduler answers at {address} ({reason_for(error)}). Start `dask scheduler`."
        ) from None


def share_of(items: list[Any], slot: int, slots: int) -> list[Any]:
    """Returns several if there are enough to go round, and otherwise one that others have too."""
    return items[slot::slots] if len(items) >= slots else items[slot % len(items) :][:1]


def gpu_environment(gpus: list[str], slot: int, slots: int) -> dict[str, str]:
    if not gpus:
        return {}
    visible = share_of(gpus, slot, slots)
    sharers = sum(share_of(gpus, other, slots) == visible for other in range(slots))
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
    if not os.environ.keys() & _MEMORY_SHARES:  # With both names set, JAX refuses to start.
        environment[_MEMORY_SHARES[0]] = f"{0.75 / sharers:.3f}"  # JAX's default, shared out.
    return environment


def _visible_gpus() -> list[str]:
    count = jax.local_device_count() if jax.default_backend() == "gpu" else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else [*map(str, range(count))])[:count]


class Workers(concurrent.futures.ThreadPoolExecutor):
    """Each process has a pool of its own, so that one that is killed takes only its run along."""

    def __init__(self, count: int, fresh: bool = False) -> None:
        """With `fresh`, each call gets a new process."""
        super().__init__(count)
        self._count = count
        self._fresh = fresh
        self._gpus = _visible_gpus()
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._pools: dict[int, Any] = {}
        self._busy: dict[int, int] = {}
        """Process numbers, by slot."""
        self._is_stopping = False
        for slot in range(count):
            self._free.put(slot)

    def submit(self, function: Callable[..., Any], /, *args: Any) -> Any:  # type: ignore[override]
        return super().submit(self._call, function, *args)

    def _environment(self, slot: int) -> dict[str, str]:
        on_demand = {_PREALLOCATE: os.environ.get(_PREALLOCATE, "false")}
        return _KEEP_RUNNING | on_demand | gpu_environment(self._gpus, slot, self._count)

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        slot = self._free.get()
        is_spent = self._fresh
        try:
            if slot not in self._pools:
                self._pools[slot] = loky.ProcessPoolExecutor(
                    1,
                    initializer=_settle_in,
                    initargs=(os.getpid(), slot, self._count),
                    env=self._environment(slot),
                )
            self._busy[slot] = self._pools[slot].submit(os.getpid).result()
            if self._is_stopping:
                raise concurrent.futures.CancelledError
            return self._pools[slot].submit(function, *args).result()
        except concurrent.futures.BrokenExecutor:
            is_spent = True
            raise ExperimentError(
                "Its process was killed, perhaps for lack of memory. Try fewer --workers."
            ) from None
        finally:
            self._busy.pop(slot, None)
            if is_spent and slot in self._pools:
                self._pools.pop(slot).shutdown()
            self._free.put(slot)

    def __exit__(self, *_: Any) -> None:
        """Any run that is still going saves, and stops."""
        self._is_stopping = True
        for process in [*self._busy.values()]:
            with contextlib.suppress(OSError):
                os.kill(process, signal.SIGTERM)
        self.shutdown(cancel_futures=True)
        for pool in self._pools.values():
            pool.shutdown()


def _settle_in(parent: int, slot: int, slots: int) -> None:
    if hasattr(os, "setpgrp"):  # Ctrl-C then comes only through the parent, so only once.
        os.setpgrp()
    if hasattr(os, "sched_setaffinity"):  # XLA starts a busy thread for every core that it sees.
        os.sched_setaffinity(0, share_of(sorted(os.sched_getaffinity(0)), slot, slots))
    keep_scratch_memory()

    def leave_with_parent() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(1)  # An orphan would keep its run's folder locked.

    threading.Thread(target=leave_with_parent, daemon=True).start()
