"""The machines of a run: joining them, asking all of them, and their memory and cores."""

import contextlib
import ipaddress
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from cflat_jax.errors import ExperimentError
from cflat_jax.options import Count, Index, Options

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller, for versions 2 and 1 of control groups."""


class ClusterOptions(Options):
    coordinator: str | None = None
    """For a run on several hosts, the HOST:PORT of process 0."""
    num_processes: Count | None = None
    """How many processes take part."""
    process_id: Index | None = None
    """The number of this process, from 0. Process 0 writes the results. On a TPU pod, the pod
    chooses which host does."""


def connect(options: ClusterOptions) -> None:
    """Joins the other hosts, if there are any. It has to precede all computation."""
    address = options.coordinator
    count = options.num_processes
    number = options.process_id
    if address is None and count is None and number is None:
        return
    if address is None or count is None or number is None:
        raise ExperimentError("Give --coordinator, --num-processes and --process-id together.")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ExperimentError(f"--coordinator cannot be {address!r}: it should be HOST:PORT.")
    if number >= count:
        raise ExperimentError(f"--process-id must be below --num-processes {count}.")
    # That service would swallow SIGTERM. The training loop saves and stops by itself.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        count,
        number,
        cluster_detection_method="deactivate",  # It would query cloud metadata servers.
        coordinator_bind_address=address if _is_loopback(host) else None,
    )


def refuse_unconnected() -> None:
    """The hosts of a TPU pod find each other unasked, but could then save no checkpoint."""
    count = jax.process_count()
    if count > 1 and not jax.distributed.is_initialized():
        raise ExperimentError(
            f"This is one of {count} hosts. Start each with --coordinator HOST:PORT "
            f"--num-processes {count} and its own --process-id, or call "
            "jax.distributed.initialize first."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def is_first_host() -> bool:
    return jax.process_index() == 0


def on_all_hosts(value: int) -> list[int]:
    """Returns each host's `value`, a 32-bit unsigned number. Every host has to call this."""
    if jax.process_count() == 1:
        return [value]
    return multihost_utils.process_allgather(np.uint32(value)).tolist()


def on_any_host(flag: bool) -> bool:
    """Lets all hosts decide alike. Every host has to call this."""
    return any(on_all_hosts(int(flag)))


def host_memory() -> int:
    """Returns the bytes that the smallest host has. Every host has to call this."""
    own = min([psutil.virtual_memory().total, *_memory_limits()])
    return min(on_all_hosts(own >> 20)) << 20


def _memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields those of the process's control group and its parents, as Slurm and Docker set them."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _LIMIT_FILES:
            continue
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            file = root / "sys/fs/cgroup" / controller / level / _LIMIT_FILES[controller]
            with contextlib.suppress(OSError, ValueError):  # It may be absent, or say "max".
                yield int(file.read_text())


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
