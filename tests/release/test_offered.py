"""A program written against commit 248cf8f finds every name, argument and flag that it used."""

import json
from pathlib import Path

import pytest

from tests.release.record import surface

RELEASED = json.loads(Path(__file__).with_name("248cf8f.json").read_text())


def accepts_old_calls(new, old):
    def positional(parameters):
        return [p for p in parameters if "POSITIONAL" in p[1]]

    added = [p for p in new if p not in old]
    return (
        all(p in new for p in old)
        and positional(new)[: len(positional(old))] == positional(old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def is_kept(new, old):
    return (
        accepts_old_calls(new.get("parameters", []), old.get("parameters", []))
        and set(old.get("choices", ())) <= set(new.get("choices", ()))
        and all(new.get(part) == old.get(part) for part in ("tuple", "default"))
    )


def test_released_surface_is_kept():
    now = surface()
    assert [name for name in RELEASED if name not in now] == []
    assert [name for name, old in RELEASED.items() if not is_kept(now[name], old)] == []


A, B = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ([A, B, ["c", "KEYWORD_ONLY", "0"]], True),
        ([A, B, ["c", "KEYWORD_ONLY", None]], False),
        ([A, ["c", "POSITIONAL_OR_KEYWORD", "0"], B], False),
        ([A, ["b", "POSITIONAL_OR_KEYWORD", "2"]], False),
        ([A], False),
    ],
)
def test_the_check_tells_an_addition_from_a_break(new, verdict):
    assert accepts_old_calls(new, [A, B]) == verdict
