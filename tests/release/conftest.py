import tarfile
from pathlib import Path

import pytest

from cflat_jax.models.backbones import BUILT_IN
from tests.release.record import TINY


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """Works in a copy of what the module's `RELEASE` stored."""
    with tarfile.open(Path(__file__).with_name(f"{request.module.RELEASE}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for name, backbone in TINY.items():
        monkeypatch.setitem(BUILT_IN, name, backbone)
