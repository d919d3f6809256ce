"""All that differs between a CPU, a GPU and a TPU. A run chooses its backend once."""

from cflat_jax.backends.base import Backend
from cflat_jax.backends.cpu import CpuBackend
from cflat_jax.backends.cuda import FusedAttention
from cflat_jax.backends.devices import Devices
from cflat_jax.backends.layers import Layers, Precision


def choose_backend(
    devices: Devices, precision: Precision = "float32", is_transformed: bool = False
) -> Backend:
    """`is_transformed` says that gradients will be differentiated again, or taken under `vmap`.
    cuDNN's attention allows neither."""
    if devices.platform == "cpu":
        return CpuBackend.of(devices, precision)
    fuses = devices.platform == "gpu" and devices.count == 1 and not is_transformed
    return Backend(devices, FusedAttention(precision) if fuses else Layers(precision))
