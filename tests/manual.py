"""Reads the examples of the manual's pages."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


class Block(NamedTuple):
    language: str
    code: str

    @property
    def commands(self):
        """The words of each line of a shell block."""
        lines = self.code.replace("\\\n", " ").splitlines()
        return [shlex.split(line, comments=True) for line in lines if self.language == "sh"]


def blocks(page):
    text = PAGES[page].read_text("utf-8")
    return [Block(*found) for found in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)]


def has_placeholder(words):
    return any(re.search(r"\b(DIR|OUT|HOST|FILE)\b", word) for word in words)


def without_figures(text):
    """Returns the lines of some output, apart from what differs between machines and seeds."""
    text = re.sub(r"[-+]?\d[\d,.]*|within noise|better|worse", "#", text)
    return [" ".join(line.strip("─").split()) for line in text.splitlines()]
