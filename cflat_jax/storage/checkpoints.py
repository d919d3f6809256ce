"""Checkpoints: arrays through Orbax, and beside them a JSON file that names and checks each one.

A checkpoint exists once that file does. It holds no Python objects: its arrays go back into a tree
that the caller provides.
"""

import dataclasses
import functools
import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.errors import ExperimentError, OutOfMemory, reading_file
from cflat_jax.progress import Progress
from cflat_jax.storage import arrays as stored
from cflat_jax.storage import files, shared_weights
from cflat_jax.storage.old_formats.arrays import added_later, upgraded
from cflat_jax.storage.records import NewerFormat, Record, Saved
from cflat_jax.storage.results import By, Stage
from cflat_jax.training.phases import Cost, Phase, Row, SavedPhase, Snapshot

Tree = TypeVar("Tree")
_FOLDER = "checkpoints"
_STATE = "state"
_BACKBONE = f"{_STATE}/backbone/"
"""Where a method keeps its frozen backbone."""
_NUMBER = re.compile(rf"\d{{{stored.DIGITS},}}")
_UNFINISHED = re.compile(rf"{_NUMBER.pattern}(\.orbax-checkpoint-tmp.*)?|\.partial")
"""What a save that was cut off may leave."""


class History(Record):
    """A run so far, apart from its arrays."""

    stages: tuple[Stage, ...] = ()
    """One for each finished task."""
    nearest_mean_stages: tuple[Stage, ...] = ()
    better_way: By = "classifier"
    """Which of the two has tested better after the last of those tasks."""
    cost: Cost = Cost()
    """That of the finished tasks."""
    phases: tuple[Phase, ...] = ()
    """Those of the task under way."""
    wall_seconds: float = 0.0
    peak_device_bytes: int | None = None
    curves: tuple[Row, ...] = ()

    def way(self, predict_by: str) -> By:
        """Returns how the model predicts, given that option."""
        if not self.nearest_mean_stages or predict_by == "classifier":
            return "classifier"
        return self.better_way if predict_by == "best" else "nearest-mean"


class _Entry(Record):
    kind: Literal["jax", "numpy", "key", "python"]
    dtype: str
    shape: tuple[int, ...]
    crc32: int


class _Index(Saved):
    file_name = "checkpoint.json"
    format_version: int = 3

    history: History
    entries: dict[str, _Entry]
    """By path in the tree. Orbax has them under their positions here, unless they are empty."""
    shares_backbone: bool = False
    """Whether the frozen backbone's arrays are in a file of their own instead."""
    crc32: int = 0
    """It covers the other fields."""


def _checksum(content: dict[str, Any]) -> int:
    """Takes the JSON as it stands, so that fields which later versions add do not change it."""
    return zlib.crc32(json.dumps(content | {"crc32": 0}, sort_keys=True).encode())


def _write_index(path: Path, index: _Index) -> None:
    content = json.loads(index.model_dump_json())
    files.save(path, index.model_copy(update={"crc32": _checksum(content)}))


def leaf_names(tree: object, prefix: str = _STATE) -> list[str]:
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


def numbered(out: Path) -> list[Path]:
    """Lists all that is named like a checkpoint of the run in `out`, with the newest first."""
    found = (path for path in out.glob(f"{_FOLDER}/*") if _NUMBER.fullmatch(path.name))
    return sorted(found, key=lambda path: int(path.name), reverse=True)


def listed(out: Path) -> list[Path]:
    """Lists the checkpoints of the run in `out`, with the newest first."""
    return [path for path in numbered(out) if (path / _Index.file_name).exists()]


def remove(checkpoint: Path) -> None:
    """Begins with the JSON file, so that a crash leaves no half of a checkpoint."""
    (checkpoint / _Index.file_name).unlink(missing_ok=True)
    shutil.rmtree(checkpoint, ignore_errors=True)


def link(source: Path, out: Path) -> None:
    """Gives the run in `out` the newest checkpoint of that in `source`, without a second copy."""
    checkpoint = listed(source)[0]
    found = filter(Path.is_file, checkpoint.rglob("*"))
    for file in sorted(found, key=lambda file: file.name == _Index.file_name):  # That one is last.
        target = out / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        files.link(file, target)


def _remove_unfinished(out: Path) -> None:
    whole = listed(out)
    for path in out.glob(f"{_FOLDER}/*"):
        if _UNFINISHED.fullmatch(path.name) and path not in whole:
            shutil.rmtree(path, ignore_errors=True)


def save(
    out: Path,
    history: History,
    state: object,
    phases: Sequence[Snapshot] = (),
    before_commit: Callable[[], None] = lambda: None,
    scratch: Path | None = None,
) -> None:
    """Adds a checkpoint. `before_commit` is called once its arrays are safely on the disk.

    `scratch` is that of a comparison, whose runs share a frozen backbone's arrays.
    """
    trees = {_STATE: state} | {f"phase{n}": phase.carry for n, phase in enumerate(phases)}
    entries, arrays = _flattened(trees)
    history = history.model_copy(update={"phases": tuple(each.phase for each in phases)})
    shared = [arrays.pop(position) for position in _frozen(entries)] if scratch else []
    folder = out / _FOLDER
    with files.explaining_failure(folder):
        folder.mkdir(exist_ok=True)
        _remove_unfinished(out)
        number = 1 + max((int(path.name) for path in numbered(out)), default=0)
        path = folder / f"{number:0{stored.DIGITS}}"
        try:
            stored.write(folder, number, arrays)
            _flush(path)
            if shared and scratch:
                shared_weights.write(path / _weights_name(entries), shared, scratch)
            before_commit()
            index = _Index(history=history, entries=entries, shares_backbone=bool(shared))
            _write_index(path, index)
        finally:
            _remove_unfinished(out)


def _flattened(trees: Mapping[str, object]) -> tuple[dict[str, _Entry], dict[str, np.ndarray]]:
    """Returns an entry for each leaf by its name, and the arrays by their positions."""
    entries: dict[str, _Entry] = {}
    arrays = {}
    for prefix, tree in trees.items():
        for name, leaf in zip(leaf_names(tree, prefix), jax.tree.leaves(tree), strict=True):
            position = len(entries)
            array, entries[name] = _to_host(leaf)
            if array.size:  # Orbax refuses empty ones.
                arrays[str(position)] = array
    return entries, arrays


def _frozen(entries: Mapping[str, _Entry]) -> dict[str, _Entry]:
    """Returns the frozen backbone's entries by position, if Orbax would still have any others."""
    found = [(str(at), name, entry) for at, (name, entry) in enumerate(entries.items())]
    filled = [(at, name, entry) for at, name, entry in found if all(entry.shape)]
    frozen = {at: entry for at, name, entry in filled if name.startswith(_BACKBONE)}
    return frozen if len(frozen) < len(filled) else {}


def _weights_name(entries: Mapping[str, _Entry]) -> str:
    facts = [(entry.dtype, entry.shape, entry.crc32) for entry in _frozen(entries).values()]
    return f"backbone-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.npz"


def _flush(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    history: History
    _kinds: dict[str, str]
    _arrays: dict[str, np.ndarray]

    @classmethod
    def newest(cls, paths: Sequence[Path], progress: Progress) -> Self:
        """Reads the first of one or more checkpoints that is whole."""
        for path in paths:
            try:
                return cls._read(path)
            except (NewerFormat, OutOfMemory):
                raise
            except ExperimentError as error:
                problem = f"Checkpoint {path} is damaged. {error}".strip()
            if path != paths[-1]:
                progress.warn(f"{problem} Going back to the checkpoint before it.")
        raise ExperimentError(
            f"{problem} No earlier checkpoint is whole; restore a copy, or start again with "
            "--overwrite."
        )

    @classmethod
    def _read(cls, path: Path) -> Self:
        with reading_file("the checkpoint", remedy=""):
            file = path / _Index.file_name
            text = file.read_bytes()
            index = _Index.parse(text, file)
            content = json.loads(text)
            if index.crc32 != _checksum(content):
                raise ValueError(f"{file.name} has the wrong checksum")
            arrays = upgraded(content, _read_arrays(path, index))
        kinds = dict.fromkeys(arrays, "jax") | {n: e.kind for n, e in index.entries.items()}
        return cls(path, index.history, kinds, arrays)

    def state(self, like: Tree) -> Tree:
        """Returns the method's state. `like` has its structure, though not its shapes."""
        return self._restore(_STATE, like)

    def phases(self) -> list[SavedPhase]:
        """Returns the phases of the task that was under way."""
        return [
            SavedPhase(phase, functools.partial(self._restore, f"phase{number}"))
            for number, phase in enumerate(self.history.phases)
        ]

    def _restore(self, prefix: str, like: Tree) -> Tree:
        names = leaf_names(like, prefix)
        added = added_later(names, self._arrays.keys())
        saved = {name for name in (*self._arrays, *added) if name.startswith(f"{prefix}/")}
        odd = sorted(saved ^ set(names))
        if odd:
            problem = "has a surplus" if odd[0] in saved else "lacks the"
            raise ExperimentError(
                f"Checkpoint {self.path} {problem} array {odd[0]}. Use the method, backbone and "
                "base optimizer that made it."
            )
        leaves, structure = jax.tree.flatten(like)
        pairs = zip(names, leaves, strict=True)
        restored = [
            added[name] if name in added else self._leaf(name, leaf) for name, leaf in pairs
        ]
        return jax.tree.unflatten(structure, restored)

    def _leaf(self, name: str, like: Any) -> Any:
        array = self._arrays[name]
        kind = self._kinds[name]
        if kind == "key":
            return jax.random.wrap_key_data(jnp.array(array), impl=jax.random.key_impl(like))
        if kind == "jax":
            return _on_devices(array, like)
        return array.item() if kind == "python" else array


def _on_devices(array: np.ndarray, like: Any) -> jax.Array:
    """Copies an array to where `like` lies, so that one device never holds all that is split."""
    is_split = isinstance(like, jax.Array) and not like.is_fully_replicated
    if is_split and like.shape == array.shape:
        return jax.make_array_from_callback(like.shape, like.sharding, lambda at: array[at].copy())
    return jnp.array(array)


def _read_arrays(path: Path, index: _Index) -> dict[str, np.ndarray]:
    entries = index.entries
    blanks = [np.empty(entry.shape, jnp.dtype(entry.dtype)) for entry in entries.values()]
    like = {str(position): blank for position, blank in enumerate(blanks) if blank.size}
    found = {}
    if index.shares_backbone:
        shared = shared_weights.read(path / _weights_name(entries))
        for key, array in zip(_frozen(entries), shared, strict=True):
            found[key] = array.view(like.pop(key).dtype)
    found |= stored.read(path, like)
    arrays = {}
    for position, (name, entry) in enumerate(entries.items()):
        arrays[name] = np.asarray(found.get(str(position), blanks[position]))
        if _crc32(arrays[name]) != entry.crc32:
            raise ValueError(f"{name} has the wrong checksum")
    return arrays
