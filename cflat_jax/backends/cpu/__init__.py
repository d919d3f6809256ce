"""All that the experiments do for speed on the CPU alone. None of it reaches a GPU or TPU program,
and none changes a result beyond rounding."""

import ctypes
import math
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax

from cflat_jax.backends.base import Backend
from cflat_jax.backends.cpu.layers import CpuLayers
from cflat_jax.backends.devices import Devices
from cflat_jax.backends.layers import Layers, Precision
from cflat_jax.optim.xla_cpu.convolutions import with_fast_convolutions

# From <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_CACHED_VALUES = 3 * 2**18
"""The activations of so much input stay in the processor's cache: five images at 224 px."""


class CpuBackend(Backend):
    long_work = 5 * 10**8

    @classmethod
    def of(cls, devices: Devices, precision: Precision) -> Self:
        layers = Layers if precision == "bfloat16" else CpuLayers
        return cls(devices, layers(precision))

    def looped(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return with_fast_convolutions(jax.jit(step))

    def prefers_device_feed(self, side: int, total_bytes: int) -> bool:
        """Pillow resizes larger images faster, and the rest of the machine needs memory too."""
        return side <= 64 and total_bytes <= 2**30

    def reading_size(self, most: int, shape: tuple[int, ...]) -> int:
        return min(most, max(1, _CACHED_VALUES // math.prod(shape)))

    def peak_bytes(self) -> int | None:
        if sys.platform == "win32":
            return None
        if sys.platform == "linux":  # There, `ru_maxrss` starts at the parent's peak.
            peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
            return int(peak[1]) * 1024 if peak else None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def keep_scratch_memory() -> None:
    """Stops glibc from handing a program's scratch memory back to the kernel after every call.

    XLA allocates one block for all intermediate values. glibc would map it anew each time, at a
    page fault for every 4 KiB. Only its main thread can keep so large a block, so programs have to
    run there, which JAX decides before its first computation. Neither can be undone, so this is
    for a command that owns its process.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if platform.libc_ver()[0] == "glibc" and jax.default_backend() == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
