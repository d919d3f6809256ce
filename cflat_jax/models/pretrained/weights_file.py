"""Reads a safetensors checkpoint, and hands out its settings and tensors strictly."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any, Self, TypeVar

import jax.numpy as jnp
import numpy as np
import pydantic
import safetensors

from cflat_jax.errors import ExperimentError
from cflat_jax.models.pretrained.files import locate
from cflat_jax.models.pretrained.preprocessing import Preprocessing, ProcessorSettings, TimmSettings
from cflat_jax.models.pretrained.settings import in_transformers_words

Settings = TypeVar("Settings", bound=pydantic.BaseModel)
# From DataParallel, torch.compile, wrapping modules, and transformers' classifiers.
_PREFIXES = re.compile(r"^((module|_orig_mod|model|timm_model|backbone|vit|dinov2|resnet)\.)+")
_RESNET_HEAD = re.compile(r"(fc|classifier\.1)\.weight")
# Classifiers, and what only pretraining used. Every other tensor has to be taken.
_UNUSED = re.compile(r"^(head|fc|classifier|pooler)\.|(num_batches_tracked|mask_token)$")
_BILINEAR = ("vit", "vit_msn", "resnet")
"""The models whose processors in transformers resize so, unless their config says otherwise."""


@dataclasses.dataclass
class WeightsFile:
    name: str
    tensors: dict[str, np.ndarray]
    """Those not yet taken, without the prefixes that wrappers give them."""
    config: dict[str, Any]
    processor_config: dict[str, Any]
    sha256: str
    """Of the file; or, for shards, of their digests in a row."""

    @classmethod
    def open(cls, name: str) -> Self:
        shards, config, processor_config = locate(name)
        tensors: dict[str, np.ndarray] = {}
        digests = []
        for shard in shards:
            for key, tensor in _read(shard).items():
                short = _PREFIXES.sub("", key)
                if tensors.setdefault(short, tensor) is not tensor:
                    raise ExperimentError(f"--backbone {name} has two tensors {short}. Keep one.")
            with shard.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").digest())
        digest = digests[0] if len(shards) == 1 else hashlib.sha256(b"".join(digests)).digest()
        return cls(name, tensors, config, processor_config, digest.hex())

    @property
    def names_its_architecture(self) -> bool:
        return bool(self.config.keys() & {"architecture", "model_type"})

    @property
    def states_its_preprocessing(self) -> bool:
        return bool(self.processor_config) or "pretrained_cfg" in self.config

    def settings(self, kind: type[Settings]) -> Settings:
        try:
            stated = in_transformers_words(self.config)
        except ValueError as error:
            raise self.error(str(error)) from None
        return self._checked(kind, stated)

    def preprocessing(self, usual_mean: Any, usual_std: Any) -> Preprocessing:
        """The arguments are the architecture's, for a checkpoint that states none."""
        stated: ProcessorSettings | TimmSettings
        if "pretrained_cfg" in self.config:
            stated = self._checked(TimmSettings, self.config["pretrained_cfg"])
        else:
            is_bilinear = self.processor_config and self.config.get("model_type") in _BILINEAR
            unstated = {"resample": 2} if is_bilinear else {}
            stated = self._checked(ProcessorSettings, unstated | self.processor_config)
        return stated.preprocessing(usual_mean, usual_std)

    def _checked(self, kind: type[Settings], stated: Any) -> Settings:
        if not isinstance(stated, dict):
            raise self.error("a part of its config is no JSON object")
        try:
            return kind.model_validate(stated)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            name = problem["loc"][0]
            remedy = problem["msg"].replace("Input should", "it has to")
            raise self.error(f"its config has {name} = {stated[str(name)]}, but {remedy}") from None

    def refuse_other(self, settings: pydantic.BaseModel, **found: Any) -> None:
        """`found` is what the tensors show."""
        for name, value in found.items():
            stated = getattr(settings, name)
            if stated not in (None, value):
                raise self.error(f"its config has {name} = {stated}, but its tensors show {value}")

    def error(self, problem: str) -> ExperimentError:
        return ExperimentError(f"Cannot load --backbone {self.name}: {problem}.")

    def shape(self, key: str, rank: int) -> tuple[int, ...]:
        if key not in self.tensors:
            raise self.error(f"tensor {key} is missing")
        shape = self.tensors[key].shape
        if len(shape) != rank or 0 in shape:
            raise self.error(f"tensor {key} has shape {shape}, but needs {rank} non-empty axes")
        return shape

    def count(self, prefix: str) -> int:
        """Returns how many numbered layers follow `prefix`."""
        found = (re.match(re.escape(prefix) + r"(\d+)\.", key) for key in self.tensors)
        return 1 + max((int(match[1]) for match in found if match), default=0)

    def take(self, key: str, *shape: int) -> np.ndarray:
        found = self.shape(key, len(shape))
        if found != shape:
            raise self.error(f"tensor {key} has shape {found} instead of {shape}")
        kind = self.tensors[key].dtype
        if not jnp.issubdtype(kind, jnp.floating) or kind.itemsize < 2:
            raise self.error(f"tensor {key} is quantised to {kind}")
        tensor = self.tensors.pop(key).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise self.error(f"tensor {key} is not finite")
        return tensor

    def take_norm(self, key: str, size: int) -> dict[str, np.ndarray]:
        return {"scale": self.take(f"{key}.weight", size), "bias": self.take(f"{key}.bias", size)}

    def refuse_surplus(self, feature_size: int) -> None:
        for key in filter(_RESNET_HEAD.fullmatch, self.tensors):
            if self.tensors[key].shape[1:] != (feature_size,):
                raise self.error(
                    f"its {key} is not for {feature_size} features: a stage is lacking"
                )
        if surplus := sorted(key for key in self.tensors if not _UNUSED.search(key)):
            more = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise self.error(f"tensor {surplus[0]}{more} has no place in this architecture")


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
