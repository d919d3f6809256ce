"""Finds a checkpoint's files, on the disk or on the Hugging Face hub."""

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
    preprocessing: dict[str, Any]


def names_checkpoint(name: str) -> bool:
    return "/" in name or name.endswith(".safetensors") or Path(name).exists()


def locate(name: str) -> Files:
    """Finds a file, a folder, or a repository with an optional @revision."""
    path = user_path(name)
    if path.suffix in _PICKLE_SUFFIXES:
        raise ExperimentError(f"{name} is a pickle, which can run code. Convert it to safetensors.")
    if path.exists():
        folder = path if path.is_dir() else path.parent
        find = _on_disk(folder)
        only = [path] if path.is_file() and path.name != _INDEX else []
        shards = only or _shards(find) or [*folder.glob("*.safetensors")]
        if len(shards) > 1 and not find(_INDEX):
            raise ExperimentError(f"{path} has no {_WEIGHTS}. Give --backbone the file itself.")
    elif (match := _HUB_NAME.fullmatch(name)) and path.suffix != ".safetensors":
        find = _on_hub(*match.groups())
        shards = _shards(find)
    else:
        raise ExperimentError(f"--backbone {name} does not exist. Check the path.")
    if not shards:
        raise ExperimentError(f"--backbone {name} has no {_WEIGHTS}. Convert its weights to that.")
    config = _read_json(find("config.json"))
    is_timms = "pretrained_cfg" in config
    return Files(shards, config, {} if is_timms else _read_json(find("preprocessor_config.json")))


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


def _on_hub(repository: str, revision: str | None) -> Find:
    """The local cache answers when the hub is out of reach or HF_HUB_OFFLINE is set."""
    import huggingface_hub as hub  # Slow to import.
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def find(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, file, revision=revision))
        except LocalEntryNotFoundError:
            # Besides files, the cache remembers which ones a repository does not have.
            if hub.try_to_load_from_cache(repository, file, revision=revision) is not None:
                return None
            problem = f"the hub could not be reached, and its {file} is not in the cache"
        except EntryNotFoundError:
            return None
        except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
            problem = f"its {file} could not be fetched from the hub ({type(error).__name__})"
        raise ExperimentError(
            f"--backbone {repository} is no local path, and {problem}. Check the name and the "
            "connection to Hugging Face, or give a local file."
        )

    return find


def _read_json(file: Path | None) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes()) if file else {}
    except (ValueError, RecursionError) as error:
        raise ExperimentError(f"Cannot read {file}: {reason_for(error)}.") from None
    if not isinstance(content, dict):
        raise ExperimentError(f"Cannot read {file}: it does not hold a JSON object.")
    return content
