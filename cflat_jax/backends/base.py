"""What a run asks of its platform, with the answers that suit a GPU or TPU."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax

from cflat_jax.backends.compilation_cache import reusing_compiled_programs
from cflat_jax.backends.devices import Devices
from cflat_jax.backends.hosts import host_memory, on_all_hosts
from cflat_jax.backends.layers import Layers
from cflat_jax.errors import OutOfMemory, reason_for

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


def _lack_of_memory(detail: str) -> OutOfMemory:
    return OutOfMemory(
        f"Out of memory ({detail}). Lower --batch-size, --eval-batch-size or --image-size, or "
        "choose --feed host. To keep the batch size, take it in parts with --accumulate 4."
    )


@contextlib.contextmanager
def _naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise _lack_of_memory(reason_for(error)) from None
        raise


@dataclasses.dataclass(frozen=True)
class _Program:
    """Equal for the tasks that share a compiled step."""

    executable: Any
    compiled: jax.stages.Compiled = dataclasses.field(compare=False)


class _Sizes(NamedTuple):
    arguments: int = 0
    further: int = 0
    """Intermediate values, and results that do not overwrite an argument."""


def reserved_bytes(program: jax.stages.Compiled) -> int:
    """Returns what XLA reserves on each device: arguments, results and intermediate values."""
    return sum(_sizes(program))


def _sizes(program: jax.stages.Compiled) -> _Sizes:
    return _analysed(_Program(program.runtime_executable() or program, program))


@functools.lru_cache(8)  # The analysis serialises the whole program, which is slow.
def _analysed(program: _Program) -> _Sizes:
    sizes: Any = program.compiled.memory_analysis()
    if sizes is None:
        return _Sizes()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return _Sizes(sizes.argument_size_in_bytes, results + sizes.temp_size_in_bytes)


@dataclasses.dataclass(frozen=True)
class Backend:
    devices: Devices = dataclasses.field(default_factory=Devices)
    layers: Layers = dataclasses.field(default_factory=Layers)

    long_work: ClassVar[int] = 10**10
    """A run is long if its inputs have this many numbers in all: 66,000 images at 224 px."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Encloses all computation of a run, and leaves JAX's settings as it found them."""
        with _naming_lack_of_memory(), self.precise(), reusing_compiled_programs():
            yield

    def precise(self) -> contextlib.AbstractContextManager[None]:
        """By default JAX multiplies float32 in TF32 on a GPU and in bfloat16 on a TPU. Asking here
        rather than in each layer reaches users' own backbones and methods too."""
        return jax.default_matmul_precision(self.layers.of_products.name.lower())

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        """A host that overcommits would end the process without a word, so room is checked here."""
        with _naming_lack_of_memory():  # A TPU's compiler checks that itself.
            program = lowered.compile(dict(self.layers.compiler_options))
        sizes = _sizes(program)
        needed = max(self.held_bytes(), sizes.arguments) + sizes.further
        room = self.memory()
        if needed > room:
            raise _lack_of_memory(f"a step takes {needed >> 20:,} MiB of {room >> 20:,}")
        return program

    def looped(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `step` in the form that it is to have inside a compiled loop."""
        return self.layers.precisely(step)

    def memory(self) -> int:
        """Returns the bytes that the smallest device has."""
        local = (self.devices.first.memory_stats() or {}).get("bytes_limit", host_memory())
        return min(on_all_hosts(local >> 20)) << 20

    def held_bytes(self) -> int:
        """Returns what lies on the fullest device now, such as images and other weights."""
        local = (self.devices.first.memory_stats() or {}).get("bytes_in_use", 0)
        return max(on_all_hosts(local >> 20)) << 20

    def is_crowded_by(self, weight_bytes: int) -> bool:
        """The weights and all that is kept with them may take a third of a device."""
        return weight_bytes > self.memory() // 3

    def image_room(self) -> int:
        """Returns the bytes that images may take: half a device, or half the host they cross."""
        return min(host_memory(), self.memory()) // 2

    def prefers_device_feed(self, side: int, total_bytes: int) -> bool:
        """Chooses the feed for images that fit, and are kept with up to `side` pixels a side."""
        return True

    def reading_size(self, most: int, shape: tuple[int, ...]) -> int:
        """Returns how many inputs of this shape are best read at a time, without gradients."""
        return most

    def peak_bytes(self) -> int | None:
        """Returns the most memory that this process has held on its first device."""
        return (self.devices.first.memory_stats() or {}).get("peak_bytes_in_use")
