"""Finds a safetensors checkpoint, and hands out its tensors strictly."""

import contextlib
import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors

from cflat_jax.errors import ExperimentError

_WEIGHTS = "model.safetensors"
_SETTINGS = ("config.json", "preprocessor_config.json")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# Classifiers, and what only pretraining used. Every other tensor has to be taken.
_UNUSED = re.compile(r"^(head|fc|classifier|pooler)\.|(num_batches_tracked|mask_token)$")


def names_checkpoint(name: str) -> bool:
    return "/" in name or name.endswith(".safetensors") or Path(name).exists()


@dataclasses.dataclass
class WeightsFile:
    name: str
    tensors: dict[str, np.ndarray]
    """Those not yet taken, without the prefix that transformers gives a classifier's backbone."""
    config: dict[str, Any]
    preprocessing: dict[str, Any]
    sha256: str

    @classmethod
    def open(cls, name: str) -> Self:
        """Reads a file, a folder or a Hugging Face repository, with the settings beside it."""
        file = _locate(name)
        tensors = {
            re.sub(r"^(vit|dinov2|resnet)\.", "", key): value for key, value in _read(file).items()
        }
        config, preprocessing = (_read_json(file.with_name(part)) for part in _SETTINGS)
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        return cls(name, tensors, config, preprocessing, digest)

    def error(self, problem: str) -> ExperimentError:
        return ExperimentError(f"Cannot load --backbone {self.name}: {problem}.")

    def shape(self, key: str, rank: int) -> tuple[int, ...]:
        if key not in self.tensors:
            raise self.error(f"tensor {key} is missing")
        if len(shape := self.tensors[key].shape) != rank or 0 in shape:
            raise self.error(f"tensor {key} has shape {shape}, but needs {rank} non-empty axes")
        return shape

    def count(self, prefix: str) -> int:
        """How many numbered layers follow `prefix`."""
        found = (re.match(re.escape(prefix) + r"(\d+)\.", key) for key in self.tensors)
        return 1 + max((int(match[1]) for match in found if match), default=0)

    def take(self, key: str, *shape: int) -> np.ndarray:
        if (found := self.shape(key, len(shape))) != shape:
            raise self.error(f"tensor {key} has shape {found} instead of {shape}")
        tensor = self.tensors.pop(key).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise self.error(f"tensor {key} is not finite")
        return tensor

    def take_norm(self, key: str, size: int) -> dict[str, np.ndarray]:
        return {"scale": self.take(f"{key}.weight", size), "bias": self.take(f"{key}.bias", size)}

    def refuse_surplus(self) -> None:
        if surplus := sorted(key for key in self.tensors if not _UNUSED.search(key)):
            more = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise self.error(f"tensor {surplus[0]}{more} has no place in this architecture")

    def normalisation(self) -> tuple[Any, Any]:
        """The input mean and deviation that the checkpoint states, or None for each."""
        if self.preprocessing.get("do_normalize") is False:
            return (0.0,) * 3, (1.0,) * 3
        timm = self.config.get("pretrained_cfg", {})
        mean, std = (self.preprocessing.get(f"image_{k}", timm.get(k)) for k in ("mean", "std"))
        return mean, std


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix in _PICKLE_SUFFIXES:
        raise ExperimentError(f"{name} is a pickle, which can run code. Convert it to safetensors.")
    if path.is_dir():
        files = [path / _WEIGHTS] if (path / _WEIGHTS).exists() else [*path.glob("*.safetensors")]
        if len(files) != 1:
            raise ExperimentError(f"{path} has no {_WEIGHTS}. Give --backbone the file itself.")
        return files[0]
    if path.is_file():
        return path
    if not _HUB_NAME.fullmatch(name) or path.suffix == ".safetensors":
        raise ExperimentError(f"--backbone {name} does not exist. Check the path.")
    return _download(name)


def _download(repository: str) -> Path:
    """Falls back on the local cache when the hub is out of reach or HF_HUB_OFFLINE is set."""
    import huggingface_hub  # Slow to import.
    from huggingface_hub.errors import EntryNotFoundError

    try:
        file = huggingface_hub.hf_hub_download(repository, _WEIGHTS)
        for part in _SETTINGS:
            with contextlib.suppress(EntryNotFoundError):  # timm has no preprocessor file.
                huggingface_hub.hf_hub_download(repository, part)
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise ExperimentError(
            f"--backbone {repository} is no local path, and its {_WEIGHTS} could not be fetched "
            f"from Hugging Face ({type(error).__name__}). Check the name and the connection, or "
            "give a local file."
        ) from None
    return Path(file)


def _read(file: Path) -> dict[str, np.ndarray]:
    try:
        # Through JAX, because NumPy alone has no bfloat16.
        with safetensors.safe_open(file, framework="flax") as opened:
            return {key: np.asarray(opened.get_tensor(key)) for key in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        problem = _truncation(file) or f"it is not a safetensors file ({error})"
        raise ExperimentError(f"Cannot read {file}: {problem}. Download it again.") from None


def _truncation(file: Path) -> str | None:
    """Names the first tensor that the file's end cuts short, which safetensors does not."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        available = file.stat().st_size - 8 - length
        try:
            header = json.loads(stream.read(min(length, 10**8)))
            header.pop("__metadata__", None)
            ends = [(entry["data_offsets"][1], key) for key, entry in header.items()]
            return f"it is truncated within tensor {min(e for e in ends if e[0] > available)[1]}"
        except (ValueError, LookupError, TypeError, AttributeError):
            return None


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise ExperimentError(f"Cannot read {file}: {error}.") from None
    if not isinstance(content, dict):
        raise ExperimentError(f"Cannot read {file}: it does not hold a JSON object.")
    return content
