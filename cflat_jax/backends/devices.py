"""Where arrays lie: each device has a share of a batch, and the weights or a share of them."""

import dataclasses
import math
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")
"""Any tree of arrays."""
_SMALLEST_SPLIT = 2**14
"""Entries. Exchanging a smaller array would cost more than its memory is worth."""


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: Mesh | None = None
    """Its rows are the hosts. None for one device."""
    splits_weights: bool = False
    """Whether a host's devices share out large arrays. Every host still has all of each, so the
    parts travel on its fast links only, and it can save a checkpoint on its own."""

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
        return cls(Mesh(np.reshape(ordered, (jax.process_count(), -1)), ("hosts", "devices")))

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def count_on_host(self) -> int:
        return 1 if self.mesh is None else self.mesh.axis_sizes[-1]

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
        """Gives every device the whole of each array."""
        return Devices(self.mesh).place(tree)

    def place(self, weights: Tree) -> Tree:
        """Puts weights on the devices, or anything that is kept with them."""
        if self.mesh is None:
            return jax.device_put(weights)

        def placed(leaf: Any) -> jax.Array:
            array = leaf if isinstance(leaf, np.ndarray) else jnp.asarray(leaf)
            sharding = self._of_weights(array)
            is_own = isinstance(array, np.ndarray) or array.is_fully_addressable
            if jax.process_count() == 1 or not is_own:
                return jax.device_put(array, sharding)
            # Each host has computed this itself. `device_put` would compare them all first.
            return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])

        return jax.tree.map(placed, weights)

    def kept_in_place(self, weights: Tree) -> Tree:
        """Does under `jit` what `place` does outside it."""
        if self.mesh is None:
            return weights
        return jax.lax.with_sharding_constraint(weights, jax.tree.map(self._of_weights, weights))

    def made_whole(self, weights: Tree) -> Tree:
        """Gathers split weights for their use under `jit`. Left to itself, XLA would split the
        activations to match them, and exchange those in every layer."""
        return Devices(self.mesh).kept_in_place(weights) if self.splits_weights else weights

    def _of_weights(self, array: Any) -> NamedSharding:
        """Splits the longest axis that divides evenly, if the array is to be split at all."""
        assert self.mesh is not None
        shape = jnp.shape(array)
        even = [size for size in shape if size % self.count_on_host == 0]
        if not (self.splits_weights and even and math.prod(shape) >= _SMALLEST_SPLIT):
            return NamedSharding(self.mesh, PartitionSpec())
        before = [None] * shape.index(max(even))
        return NamedSharding(self.mesh, PartitionSpec(*before, self.mesh.axis_names[-1]))

    def shard(self, tree: Tree) -> Tree:
        """Returns whole arrays (steps, B, …), given this host's rows of each batch."""
        if self.mesh is None:
            return jax.device_put(tree)
        return jax.make_array_from_process_local_data(self._of_batches(1), tree)

    def by_rows(self, tree: Tree, axis: int = 0) -> Tree:
        """Shares out the batch, which lies along `axis`, among all devices. It is for `jit`."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, self._of_batches(axis))

    def _of_batches(self, axis: int) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.mesh.axis_names))

    def gather(self, tree: Tree) -> Tree:
        """Returns whole NumPy arrays, on every host."""
        if self.mesh is not None and jax.process_count() > 1:
            tree = self.replicate(tree)
        return jax.device_get(tree)
