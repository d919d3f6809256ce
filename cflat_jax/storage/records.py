"""Frozen records, and their versioned JSON files."""

import json
import os
from pathlib import Path
from typing import ClassVar, Self

import pydantic

from cflat_jax.errors import ExperimentError, trusting
from cflat_jax.storage.old_formats.records import upgraded


class NewerFormat(ExperimentError):
    """The file is sound, and must not be taken for a damaged one."""


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, use_attribute_docstrings=True)


class Saved(Record):
    file_name: ClassVar[str]
    format_version: int = 1
    """The version of the file's format. Older files are converted as they are read."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the file, or the folder that holds it."""
        file = Path(path) / cls.file_name if Path(path).is_dir() else Path(path)
        try:
            return cls.parse(file.read_bytes(), file)
        except OSError as error:
            raise ExperimentError(f"Cannot read {file} as a {cls.file_name}: {error}.") from None

    @classmethod
    def parse(cls, text: bytes, file: Path) -> Self:
        """Reads the content of `file`, in today's format or an older one."""
        try:
            return cls._parse(text, file)
        except ExperimentError:
            raise
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            reason = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        except (ValueError, RecursionError) as error:
            reason = str(error)
        raise ExperimentError(f"Cannot read {file} as a {cls.file_name}: {reason}.")

    @classmethod
    def _parse(cls, text: bytes, file: Path) -> Self:
        content = json.loads(text)
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format_version")
        newest = cls.model_fields["format_version"].default
        if version > newest:
            raise NewerFormat(
                f"{file} has format {version}, newer than {newest}: upgrade cflat_jax."
            )
        if version < newest:
            with trusting(str(file)):
                content = upgraded(cls.file_name, content, file.parent)
        return cls.model_validate(content)

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"
