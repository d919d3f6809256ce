"""Recognises evaluations, exports and reports that have no list of their files."""

from pathlib import Path

_TABLES = (
    *("accuracy", "avg", "last", "classes", "curvature", "differences"),
    *("failures", "paper", "prompts", "reuse", "sweep", "transfer"),
)
_REPORT_TABLES = [f"{table}{number}.csv" for table in _TABLES for number in ("", "-[0-9]")]
_SIGNS = {
    "evaluation": ("evaluation.json", (b'"format_version"', b'"confusion"')),
    "export": ("model.json", (b'"format_version"', b'"shorter_side"')),
    "report": ("index.html", (b"<h1>cflat report</h1>",)),
}
"""For each product: one of its files, and what only ours would contain."""
_OTHER_FILES = {
    "evaluation": ["classes.csv", "confusion.png"],
    "export": ["model.jaxexport"],
    "report": ["tables.md", "tables.tex", *_REPORT_TABLES],
}


def unlisted_files(folder: Path, product: str) -> list[Path]:
    name, signs = _SIGNS[product]
    main_file = folder / name
    content = main_file.read_bytes() if main_file.is_file() else b""
    if not all(sign in content for sign in signs):
        return []
    others = [file for pattern in _OTHER_FILES[product] for file in folder.glob(pattern)]
    return [*others, main_file]
