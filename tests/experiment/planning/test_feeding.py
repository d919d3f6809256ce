"""Which feed a run takes."""

import numpy as np
import pytest

from cflat_jax.backends import Backend
from cflat_jax.cli import main
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.progress import Progress
from tests.runs import as_on_an_accelerator


@pytest.mark.parametrize(
    ("platform", "side", "spare", "asked", "expected"),
    [
        ("cpu", 32, 0, "auto", "device"),
        ("cpu", 96, 0, "auto", "host"),
        ("cpu", 96, 0, "device", "device"),
        ("gpu", 96, 0, "auto", "device"),
        ("gpu", 96, -1, "auto", "host"),
        ("gpu", 32, 0, "host", "host"),
    ],
)
def test_choice(platform, side, spare, asked, expected, monkeypatch):
    images = np.zeros((10, side, side, 3), np.uint8)
    monkeypatch.setattr(Backend, "image_room", lambda _: images.nbytes + spare)
    with as_on_an_accelerator(platform):
        options = {"data": (images, np.arange(10) % 2), "feed": asked, "keep_copies": True}
        assert Planner(None, Progress(False)).plan(options).feed.name == expected


@pytest.mark.parametrize("command", ["run", "compare"])
def test_images_that_cannot_fit_are_refused_before_training(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("cflat_jax.backends.base.host_memory", lambda: 1000)
    assert main([command, "--feed", "device", "--out", str(tmp_path), "--quiet"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "has room for" in line and "--feed host" in line
    assert [path.name for path in tmp_path.iterdir() if path.name != ".lock"] == []
