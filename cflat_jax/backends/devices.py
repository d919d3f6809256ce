"""Data parallelism: every device holds the whole model and a share of each batch."""

import contextlib
import dataclasses
import ipaddress
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cflat_jax.errors import ExperimentError
from cflat_jax.options import Count, Index, Options

Tree = TypeVar("Tree")
"""Any tree of arrays."""
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller, for versions 2 and 1 of control groups."""


class ClusterOptions(Options):
    coordinator: str | None = None
    """HOST:PORT of process 0, for a run on several hosts."""
    num_processes: Count | None = None
    """How many processes take part."""
    process_id: Index | None = None
    """This one's number, from 0. Process 0 writes the results."""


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


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: Mesh | None = None
    """None for one device."""

    @classmethod
    def all(cls) -> Self:
        """Returns every device of every host, unless `jax.default_device` has chosen one."""
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        is_one = isinstance(chosen, jax.Device)
        found = jax.devices(chosen.platform if is_one else chosen)
        if len(found) == 1 or (is_one and jax.process_count() == 1):
            return cls()
        # By host, so that the rows which a host loads lie side by side.
        ordered = sorted(found, key=lambda device: (device.process_index, device.id))
        return cls(Mesh(np.array(ordered), ("batch",)))

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def first(self) -> Any:
        """Of this host."""
        if self.mesh is not None:
            return self.mesh.local_devices[0]
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]

    @property
    def platform(self) -> str:
        return self.first.platform

    def own_rows(self, batch_size: int) -> np.ndarray:
        """Returns the rows that this host loads, of a batch padded to a multiple of the devices."""
        rows = np.arange(-(-batch_size // self.count) * self.count)
        if self.mesh is None:
            return rows
        return np.split(rows, jax.process_count())[jax.process_index()]

    def replicate(self, tree: Tree) -> Tree:
        if self.mesh is None:
            return jax.device_put(tree)
        everywhere = NamedSharding(self.mesh, PartitionSpec())

        def place(leaf: Any) -> jax.Array:
            array = leaf if isinstance(leaf, np.ndarray) else jnp.asarray(leaf)
            is_own = isinstance(array, np.ndarray) or array.is_fully_addressable
            if jax.process_count() == 1 or not is_own:
                return jax.device_put(array, everywhere)
            # Each host has computed this itself. `device_put` would compare them all first.
            return jax.make_array_from_callback(array.shape, everywhere, lambda _: array)

        return jax.tree.map(place, tree)

    def shard(self, tree: Tree) -> Tree:
        """Returns whole arrays (steps, B, …), given this host's rows of each batch."""
        if self.mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self.mesh, PartitionSpec(None, "batch"))
        return jax.make_array_from_process_local_data(sharding, tree)

    def constrain(self, tree: Tree, *axes: str | None) -> Tree:
        """Splits the axis called "batch" among the devices, and no other. It works under `jit`."""
        if self.mesh is None:
            return tree
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))
        return jax.lax.with_sharding_constraint(tree, sharding)

    def gather(self, tree: Tree) -> Tree:
        """Returns whole NumPy arrays, on every host."""
        if self.mesh is not None and jax.process_count() > 1:
            tree = self.replicate(tree)
        return jax.device_get(tree)
