"""Checkpoints: arrays through Orbax, and beside them a JSON file that names and checks each one.

A checkpoint holds no Python objects. Its arrays go back into a tree that the caller provides.
"""

import dataclasses
import json
import os
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.progress import Progress
from cflat_jax.storage.records import NewerFormat, Record, Saved
from cflat_jax.storage.results import Stage
from cflat_jax.storage import arrays as stored
from cflat_jax.storage import folder, migrations
from cflat_jax.training.phases import Cost, Phase


class History(Record):
    """A run so far, apart from its arrays."""

    stages: tuple[Stage, ...] = ()
    """One for each finished task."""
    nearest_mean_stages: tuple[Stage, ...] = ()
    cost: Cost = Cost()
    """Of the finished tasks."""
    phases: tuple[Phase, ...] = ()
    """Of the task under way."""
    wall_seconds: float = 0.0
    peak_device_bytes: int | None = None
    curves: tuple[dict[str, Any], ...] = ()


class _Entry(Record):
    kind: Literal["jax", "numpy", "key", "python"]
    dtype: str
    shape: tuple[int, ...]
    crc32: int


class _Index(Saved):
    file_name = "checkpoint.json"
    format_version: int = 2

    history: History
    entries: dict[str, _Entry]
    """By path in the tree. Orbax has them under their positions here, unless they are empty."""
    crc32: int = 0
    """Of the other fields."""


def _checksum(content: dict[str, Any]) -> int:
    """Of the JSON as it stands, so that fields which later versions add do not change it."""
    return zlib.crc32(json.dumps(content | {"crc32": 0}, sort_keys=True).encode())


def _write_index(path: Path, index: _Index) -> None:
    content = json.loads(index.model_dump_json())
    folder.save(path, index.model_copy(update={"crc32": _checksum(content)}))


def leaf_names(tree: Any, prefix: str) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}" for path in paths]


def _crc32(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _to_host(leaf: Any) -> tuple[np.ndarray, _Entry]:
    kind: Any = "numpy" if isinstance(leaf, np.ndarray | np.generic) else "python"
    if isinstance(leaf, jax.Array):
        kind = "key" if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else "jax"
    array = np.asarray(jax.random.key_data(leaf) if kind == "key" else leaf)
    return array, _Entry(kind=kind, dtype=array.dtype.name, shape=array.shape, crc32=_crc32(array))


def save(out: Path, history: History, trees: Mapping[str, Any], takeover: folder.Takeover) -> Path:
    """Adds a checkpoint, which gets its name only once it is whole and on the disk."""
    partial, entries, arrays = out / folder.CHECKPOINTS / ".partial", dict[str, _Entry](), {}
    for prefix, tree in trees.items():
        for name, leaf in zip(leaf_names(tree, prefix), jax.tree.leaves(tree), strict=True):
            array, entries[name] = _to_host(leaf)
            if array.size:  # Orbax refuses empty ones.
                arrays[str(len(entries) - 1)] = array

    with folder.explaining_failure(partial.parent):
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            stored.write(partial, arrays)
            _write_index(partial, _Index(history=history, entries=entries))
            for file in filter(Path.is_file, partial.rglob("*")):
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
            takeover.complete()
            older = folder.checkpoints_in(out)
            return partial.rename(partial.with_name(f"{int(older[0].name) + 1 if older else 1:06}"))
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    history: History
    _kinds: dict[str, str]
    _arrays: dict[str, np.ndarray]

    @classmethod
    def newest(cls, out: Path, progress: Progress) -> Self | None:
        """The newest that is whole. None if there is none at all."""
        paths = folder.checkpoints_in(out)
        for path in paths:
            try:
                return cls._read(path)
            except NewerFormat:
                raise
            except ExperimentError as error:
                if path == paths[-1]:
                    raise ExperimentError(
                        f"{error} No earlier checkpoint is whole; restore a copy, or start again "
                        "with --overwrite."
                    ) from None
                progress.warn(f"{error} Going back to the checkpoint before it.")
        return None

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            index = _Index.load(path)
            content = json.loads((path / _Index.file_name).read_bytes())
            if index.crc32 != _checksum(content):
                raise ValueError(f"{_Index.file_name} has the wrong checksum")
            arrays = {n: np.empty(e.shape, jnp.dtype(e.dtype)) for n, e in index.entries.items()}
            like = {str(at): array for at, array in enumerate(arrays.values()) if array.size}
            found = stored.read(path, like)
            for at, (name, entry) in enumerate(index.entries.items()):
                arrays[name] = np.asarray(found.get(str(at), arrays[name]))
                if _crc32(arrays[name]) != entry.crc32:
                    raise ValueError(f"{name} has the wrong checksum")
        except NewerFormat:
            raise
        except Exception as error:  # Orbax raises bare exceptions.
            raise ExperimentError(f"Checkpoint {path} is damaged ({reason_for(error)}).") from None
        if index.format_version == 1 and content["history"]["platform"] == "cpu":
            arrays = migrations.unpacked_caches(arrays)
        kinds = dict.fromkeys(arrays, "jax") | {n: e.kind for n, e in index.entries.items()}
        return cls(path, index.history, kinds, arrays)

    def restore(self, prefix: str, like: Any) -> Any:
        """The tree saved as `prefix`. `like` has its structure, though not its shapes."""
        names = leaf_names(like, prefix)
        saved = {name for name in self._arrays if name.startswith(f"{prefix}/")}
        if odd := sorted(saved ^ set(names)):
            raise ExperimentError(
                f"Checkpoint {self.path} {'has a surplus' if odd[0] in saved else 'lacks the'} "
                f"array {odd[0]}. Use the method, backbone and base optimizer that made it."
            )
        leaves, structure = jax.tree.flatten(like)
        return jax.tree.unflatten(structure, map(self._leaf, names, leaves))

    def _leaf(self, name: str, like: Any) -> Any:
        array, kind = self._arrays[name], self._kinds[name]
        if kind == "key":
            return jax.random.wrap_key_data(jnp.array(array), impl=jax.random.key_impl(like))
        return jnp.array(array) if kind == "jax" else array.item() if kind == "python" else array
