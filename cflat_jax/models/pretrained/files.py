"""Finds a checkpoint's files, on the disk or on the Hugging Face hub."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.paths import user_path

_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
Find = Callable[[str], Path | None]
"""A file by its name, or None if the checkpoint has no such file."""


class Files(NamedTuple):
    shards: list[Path]
    config: dict[str, Any]
    processor_config: dict[str, Any]


def names_checkpoint(name: str) -> bool:
    return "/" in name or name.endswith(".safetensors") or Path(name).exists()


def is_from_the_hub(name: str) -> bool:
    """A relative path may look like a repository's name, so only one in the hub's cache counts."""
    import huggingface_hub as hub  # Slow to import.

    match = _HUB_NAME.fullmatch(name)
    if not match or user_path(name).exists():
        return False
    with contextlib.suppress(ValueError):
        return isinstance(
            hub.try_to_load_from_cache(match[1], "config.json", revision=match[2]), str
        )
    return False


def locate(name: str) -> Files:
    """Finds a file, a folder, or a repository with an optional @revision."""
    path = user_path(name)
    if path.suffix in _PICKLE_SUFFIXES:
        raise ExperimentError(f"{name} is a pickle, which can run code. Convert it to safetensors.")
    if path.exists():
        return _local_files(path)
    match = _HUB_NAME.fullmatch(name)
    if not match or path.suffix == ".safetensors":
        raise ExperimentError(f"--backbone {name} does not exist. Check the path.")
    hub = _Hub(match[1], match[2])
    # The configs come first, so that a download which was cut off never leaves weights alone.
    configs = _configs(hub.find)
    shards = _shards(hub.find)
    if not shards:
        raise hub.unreachable() if hub.is_unreachable else _no_weights(name)
    return Files(shards, *configs)


def _local_files(path: Path) -> Files:
    folder = path if path.is_dir() else path.parent
    find = _on_disk(folder)
    only = [path] if path.is_file() and path.name != _INDEX else []
    shards = only or _shards(find) or [*folder.glob("*.safetensors")]
    if len(shards) > 1 and not find(_INDEX):
        raise ExperimentError(f"{path} has no {_WEIGHTS}. Give --backbone the file itself.")
    if not shards:
        raise _no_weights(str(path))
    return Files(shards, *_configs(find))


def _no_weights(name: str) -> ExperimentError:
    return ExperimentError(f"--backbone {name} has no {_WEIGHTS}. Convert its weights to that.")


def _configs(find: Find) -> tuple[dict[str, Any], dict[str, Any]]:
    config = _read_json(find("config.json"))
    is_timms = "pretrained_cfg" in config
    return config, {} if is_timms else _read_json(find("preprocessor_config.json"))


def _shards(find: Find) -> list[Path]:
    if whole := find(_WEIGHTS):
        return [whole]
    index = find(_INDEX)
    places = _read_json(index).get("weight_map", {})
    shards = []
    for name in sorted(set(map(str, places.values() if isinstance(places, dict) else [places]))):
        shard = Path(name).name == name and find(name)
        if not shard:
            raise ExperimentError(f"{index} names {name}, which is not beside it. Download it.")
        shards.append(shard)
    return shards


def _on_disk(folder: Path) -> Find:
    return lambda file: folder / file if (folder / file).exists() else None


@dataclasses.dataclass
class _Hub:
    """When the hub is out of reach or HF_HUB_OFFLINE is set, the cache counts as the checkpoint."""

    repository: str
    revision: str | None
    is_unreachable: bool = False

    def find(self, file: str) -> Path | None:
        import huggingface_hub as hub  # Slow to import.
        from huggingface_hub.errors import (
            EntryNotFoundError,
            GatedRepoError,
            LocalEntryNotFoundError,
        )

        try:
            return Path(
                hub.hf_hub_download(
                    self.repository,
                    file,
                    revision=self.revision,
                    local_files_only=self.is_unreachable,  # Each attempt waits for a time-out.
                )
            )
        except LocalEntryNotFoundError:
            self.is_unreachable = True
            return None
        except EntryNotFoundError:
            return None
        except GatedRepoError:
            raise ExperimentError(
                f"--backbone {self.repository} is gated. Ask for access on its page at Hugging "
                "Face, and then log in with `hf auth login` or set HF_TOKEN."
            ) from None
        except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
            raise ExperimentError(
                f"--backbone {self.repository} is no local path, and its {file} could not be "
                f"fetched from the hub ({type(error).__name__}). Check the name and the connection "
                "to Hugging Face, or give a local file. A private model needs `hf auth login`."
            ) from None

    def unreachable(self) -> ExperimentError:
        return ExperimentError(
            f"The weights {self.repository} are not in the cache, and Hugging Face could not be "
            f"reached. Where it can, run `hf download {self.repository} --local-dir DIR`, and give "
            "--backbone DIR. Or train from scratch, with --backbone resnet18 --increment all."
        )


def _read_json(file: Path | None) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes()) if file else {}
    except (ValueError, RecursionError) as error:
        raise ExperimentError(f"Cannot read {file}: {reason_for(error)}.") from None
    if not isinstance(content, dict):
        raise ExperimentError(f"Cannot read {file}: it does not hold a JSON object.")
    return content
