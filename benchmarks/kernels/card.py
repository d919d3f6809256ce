"""GPUs that exist only as a description, which is all that XLA's GPU compiler needs."""

import dataclasses
import functools
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from cflat_jax.backends import Backend, Devices

_JAXS_SHARE = 0.75
"""Of a card's memory, unless XLA_CLIENT_MEM_FRACTION says otherwise."""


class Card(NamedTuple):
    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    gigahertz: float
    threads_per_core: int
    shared_kib_per_block: int
    shared_kib_per_core: int
    cache_mib: int
    memory_mib: int
    gigabytes_per_second: int

    @property
    def has_tf32(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def usable_bytes(self) -> int:
        return int(_JAXS_SHARE * (self.memory_mib << 20))

    @property
    def description(self) -> str:
        """It is a GpuTargetConfigProto."""
        major, minor = self.capability
        return f"""
        gpu_device_info {{
          core_count: {self.cores}
          fpus_per_core: {self.fpus_per_core}
          clock_rate_ghz: {self.gigahertz}
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {self.threads_per_core}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          registers_per_block_limit: 65536
          registers_per_core_limit: 65536
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {self.shared_kib_per_block << 10}
          shared_memory_per_core: {self.shared_kib_per_core << 10}
          l2_cache_size: {self.cache_mib << 20}
          device_memory_size: {self.memory_mib << 20}
          memory_bandwidth: {self.gigabytes_per_second * 10**9}
        }}
        platform_name: "CUDA"
        runtime_version {{ major: 13 minor: 5 }}
        dnn_version_info {{ major: 9 minor: 29 }}
        """


CARDS = {
    "T4": Card((7, 5), 40, 64, 1.59, 1024, 64, 64, 4, 15_095, 320),
    "A100": Card((8, 0), 108, 64, 1.41, 2048, 163, 164, 40, 40_506, 1555),
    "H100": Card((9, 0), 132, 128, 1.98, 2048, 227, 228, 50, 80_995, 3352),
}


@dataclasses.dataclass(frozen=True)
class AbsentBackend(Backend):
    card: Card = CARDS["H100"]

    def memory(self) -> int:
        return self.card.usable_bytes


@functools.cache
def find_the_compiler() -> None:
    """Call it before JAX has computed anything. The computing then stays on the CPU."""
    nvidia = importlib.util.find_spec("nvidia")
    if nvidia is None or importlib.util.find_spec("jax_cuda13_plugin") is None:
        raise SystemExit("This needs JAX's CUDA compiler: pip install '.[kernels]'")
    toolkit = Path(next(iter(nvidia.submodule_search_locations or ())), "cu13")
    flags = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    jax.config.update("jax_enable_compilation_cache", False)


@functools.cache
def absent_cards(count: int, name: str = "H100") -> Devices:
    """Returns devices to compile for."""
    find_the_compiler()
    host = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{count}", target_config=CARDS[name].description
    )
    return Devices(Mesh(np.reshape(host.devices, (1, count)), ("hosts", "devices")))


@functools.cache
def _kernel_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kernels-")


def compiled_for(name: str, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Reuses the kernels that earlier programs had on that card, which saves most of the time."""
    cache = Path(_kernel_folder().name, name)
    return lowered.compile({"xla_gpu_kernel_cache_file": str(cache)})


def described(tree: Any, cards: Devices, batch_axis: int | None = None) -> Any:
    """Returns the arrays' shapes as if they lay on the cards: as weights do, or as a batch."""
    mesh = cards.mesh
    assert mesh is not None

    def of_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = list(leaf.shape)
        sharding: Any = cards._of_weights(leaf)
        if batch_axis is not None:
            shape[batch_axis] += -shape[batch_axis] % cards.count
            sharding = cards._of_batches(batch_axis)
        if cards.count == 1:
            sharding = jax.sharding.SingleDeviceSharding(mesh.devices.item())
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(of_leaf, jax.eval_shape(lambda tree: tree, tree))
