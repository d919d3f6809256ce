"""H100s that exist only as a description, which is all that XLA's GPU compiler needs."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from cflat_jax.backends import Devices

_H100 = """
gpu_device_info {
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  cuda_compute_capability { major: 9 }
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84929347584
  memory_bandwidth: 3352320000000
}
platform_name: "CUDA"
runtime_version { major: 13 minor: 5 }
dnn_version_info { major: 9 minor: 29 }
"""


def absent_cards(count: int) -> Devices:
    """Returns devices to compile for. Call it before JAX has computed anything."""
    nvidia = importlib.util.find_spec("nvidia")
    if nvidia is None or importlib.util.find_spec("jax_cuda13_plugin") is None:
        raise SystemExit("This needs JAX's CUDA compiler: pip install '.[kernels]'")
    toolkit = Path(next(iter(nvidia.submodule_search_locations or ())), "cu13")
    flags = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    host = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{count}", target_config=_H100
    )
    return Devices(Mesh(np.reshape(host.devices, (1, count)), ("hosts", "devices")))


def described(tree: Any, cards: Devices, *axes: Any) -> Any:
    """Returns the arrays' shapes as if they lay on the cards, which share out these `axes`."""
    assert cards.mesh is not None
    sharding: Any = jax.NamedSharding(cards.mesh, jax.P(*axes))
    if cards.count == 1:
        sharding = jax.sharding.SingleDeviceSharding(cards.mesh.devices.item())
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        jax.eval_shape(lambda tree: tree, tree),
    )
