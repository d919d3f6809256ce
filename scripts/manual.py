"""MkDocs hooks, which fill in the parts of the manual that come from the source.

A line such as `<!-- generated: options -->` becomes what its entry in `GENERATORS` returns. The
README and the changelog become pages too.
"""

import html
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic
from mkdocs.structure.files import File, Files
from pydantic.fields import FieldInfo

from cflat_jax import extend
from cflat_jax.cli.help import SECTIONS, explanation, method_description
from cflat_jax.cli.parser import FIELDS, build_parser, subparsers
from cflat_jax.experiment import Comparison, Evaluation, Results
from cflat_jax.experiment.grid.axes import ComparisonOptions
from cflat_jax.experiment.grid.reproduction import ReproductionOptions
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.methods import METHODS
from cflat_jax.methods.core.abilities import ABILITIES
from cflat_jax.options import Options, flag
from cflat_jax.report.names import METHOD_NAMES

ROOT = Path(__file__).parents[1]
_PAGES_FROM_THE_ROOT = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def _sentences(text: str) -> str:
    """Puts help text on one line, with its flags as code."""
    line = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"(?<![\w`])--[a-z][\w-]*", r"`\g<0>`", line)


def _table(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"| `{name}` | {_sentences(meaning)} |" for name, meaning in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


def _option_table(fields: Mapping[str, FieldInfo]) -> str:
    return _table("Option", ((flag(n), explanation(n, field)) for n, field in fields.items()))


def options() -> str:
    parts = []
    for title, groups in SECTIONS.items():
        fields = {name: FIELDS[name] for group in groups for name in group.model_fields}
        parts += [f"## {title.capitalize()}", _option_table(fields)]
    further: dict[str, type[Options]] = {
        "Only in compare": ComparisonOptions,
        "Only in reproduce": ReproductionOptions,
        "In compare and reproduce": WorkerOptions,
    }
    for title, group in further.items():
        parts += [f"## {title}", _option_table(group.model_fields)]
    return "\n\n".join(parts)


def commands() -> str:
    """Leaves out `--help`, and what the page of options has."""
    grids = ComparisonOptions, ReproductionOptions, WorkerOptions
    every_field = [*FIELDS.items(), *(item for grid in grids for item in grid.model_fields.items())]
    explained = {explanation(name, field) for name, field in every_field}
    parts = []
    for name, command in subparsers(build_parser()).items():
        rows = []
        for action in command._actions:
            text = (action.help or "").replace("%%", "%")
            if action.dest != "help" and text not in explained:
                typed = action.option_strings or [str(action.metavar or action.dest.upper())]
                rows.append((typed[0], text))
        usage = command.format_usage().removeprefix("usage: ").strip()
        about = _sentences(f"{command.description} {command.epilog or ''}")
        parts += [f"## {name}", f"```text\n{usage}\n```", about, _table("Argument", rows)]
    return "\n\n".join(parts)


def methods() -> str:
    parts = []
    for name, kind in METHODS.items():
        typed = f"It is `--method {name}`, or `extend.{kind.__name__}` as a base class."
        parts += [f"### {METHOD_NAMES[name]}", method_description(name), typed]
    return "\n\n".join(parts)


def parts_of_methods() -> str:
    """The methods themselves have a page of their own."""
    names = [name for name in extend.__all__ if getattr(extend, name) not in METHODS.values()]
    sections = {
        "The protocol": ["Method", "Scores", "Trainer", "Task", "Batch", "Options"],
        "Losses": [
            "WithObjective",
            "Outputs",
            *(n for n in names if n.endswith("Objective") and n != "WithObjective"),
        ],
        "Abilities": [ability.__name__ for ability in ABILITIES],
    }
    placed = {name for section in sections.values() for name in section}
    sections["Other parts"] = [name for name in names if name not in placed]
    parts = []
    for title, section in sections.items():
        parts += [f"## {title}", *(f"::: cflat_jax.extend.{name}" for name in section)]
    return "\n\n".join(parts)


def _fields(record: type[pydantic.BaseModel]) -> str:
    described = record.model_fields | record.model_computed_fields
    del described["format_version"]
    missing = [name for name, field in described.items() if not field.description]
    if missing:
        raise ValueError(f"These fields of {record.__name__} have no docstring: {missing}.")
    return _table("Field", ((name, field.description or "") for name, field in described.items()))


GENERATORS = {
    "options": options,
    "commands": commands,
    "methods": methods,
    "parts of methods": parts_of_methods,
    "fields of a run": lambda: _fields(Results),
    "fields of a comparison": lambda: _fields(Comparison),
    "fields of an evaluation": lambda: _fields(Evaluation),
}


def on_files(files: Files, config: Any) -> Files:
    for name, page in _PAGES_FROM_THE_ROOT.items():
        text = (ROOT / name).read_text("utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"<!-- generated: (.*) -->", lambda line: GENERATORS[line[1]](), markdown)
    return re.sub(r"\((?:\.\./)?((?:\.\./)*)CHANGELOG\.md\)", r"(\1changelog.md)", markdown)
