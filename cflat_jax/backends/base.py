"""What a run asks of its platform, with the answers that suit a GPU or TPU."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import optax

from cflat_jax.backends.compilation_cache import reusing_compiled_programs
from cflat_jax.backends.devices import Devices, host_memory, on_all_hosts
from cflat_jax.backends.layers import Layers

Precision = Literal["float32", "tf32", "bfloat16"]


@dataclasses.dataclass(frozen=True)
class Backend:
    devices: Devices = dataclasses.field(default_factory=Devices)
    precision: Precision = "float32"
    layers: Layers = dataclasses.field(default_factory=Layers)
    compiler_options: tuple[tuple[str, Any], ...] = ()
    """For the training program."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Encloses all computation of a run, and leaves JAX's settings as it found them.

        By default JAX multiplies float32 in TF32 on a GPU and in bfloat16 on a TPU. Asking here
        rather than in each layer reaches users' own backbones and methods too.
        """
        products = "tensorfloat32" if self.precision == "tf32" else "highest"
        with jax.default_matmul_precision(products), reusing_compiled_programs():
            yield

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        return lowered.compile(dict(self.compiler_options))

    def looped(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step` in the form that is fastest inside a compiled loop."""
        return step

    def tuned(self, optimizer: Any) -> optax.GradientTransformation:
        """One of this package's optimizers, which may then lay out its state in its own way."""
        return optimizer

    def to_saved(self, state: Any, params: Any) -> Any:
        """A tuned optimizer's state, as that of the optimizer itself."""
        return state

    def from_saved(self, saved: Any, like: Any) -> Any:
        """Undoes `to_saved`, given a state of the tuned optimizer."""
        return saved

    def image_room(self) -> int:
        """Bytes that images may take on each device: half of it, or of the host they cross."""
        host = host_memory()
        device = (self.devices.first.memory_stats() or {}).get("bytes_limit", host)
        return min(host, min(on_all_hosts(device >> 20)) << 20) // 2

    def prefers_device_feed(self, side: int, total_bytes: int) -> bool:
        """For images that fit, and are kept with up to `side` pixels a side."""
        return True

    def peak_bytes(self) -> int | None:
        """The most memory that this process has held on its first device."""
        return (self.devices.first.memory_stats() or {}).get("peak_bytes_in_use")
