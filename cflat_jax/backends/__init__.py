"""All that differs between a CPU, a GPU and a TPU. A run chooses its backend once."""

from cflat_jax.backends.base import Backend, Precision
from cflat_jax.backends.cpu import CpuBackend
from cflat_jax.backends.cuda import FusedAttention
from cflat_jax.backends.devices import Devices
from cflat_jax.backends.layers import Layers


def choose_backend(
    devices: Devices, precision: Precision = "float32", second_order: bool = False
) -> Backend:
    """`second_order` says that gradients will be differentiated again."""
    if devices.platform == "cpu":
        return CpuBackend.of(devices, precision)
    fuses = devices.platform == "gpu" and devices.count == 1 and not second_order
    return Backend(devices, precision, FusedAttention() if fuses else Layers())
