"""From Python, the package leaves its process as it found it."""

import os
import subprocess
import sys

import pytest

from cflat_jax.backends import hosts

SCRIPT = """
import os, pathlib, signal, sys, warnings, jax, numpy as np
from jax._src import xla_bridge

def hooks():
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    ours = [each for each in warnings.filters if "Bomb" in repr(each) or "Image" in repr(each)]
    return sys.unraisablehook, sys.excepthook, handlers, ours, dict(os.environ), list(sys.path)

import flax.nnx, orbax.checkpoint, sklearn.datasets  # What these do on import is not ours.
before, hooks_before = dict(jax.config.values), hooks()
import cflat_jax.cli.commands, cflat_jax.diagnostics, cflat_jax.extend, cflat_jax.linen
import cflat_jax.nnx, tests.tiny

assert not xla_bridge.backends_are_initialized()
assert "cflat_jax.optim.xla_cpu.layout" not in sys.modules  # It registers a primitive.
data = np.zeros((8, 8, 8, 3), np.uint8), np.arange(8) % 2
options = dict(method="finetune", optimizer="vanilla", backbone="vit1", image_size=8, epochs=1)
cflat_jax.experiment.run(data=data, out="run", **options)
for file in pathlib.Path("run").glob("checkpoints/*/arrays/**/d/*"):
    file.write_bytes(b"")
assert cflat_jax.cli.main(["export", "run"]) == 2
assert hooks() == hooks_before
changed = {name for name, value in before.items() if jax.config.values[name] != value}
assert not changed, changed
"""


@pytest.mark.slow
def test_importing_and_running_leave_no_setting_or_hook_behind(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, cwd=tmp_path, check=True)
    assert list(tmp_path.glob("cflat_jax/compiled/*-cache"))


@pytest.mark.parametrize(
    ("line", "limit"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_memory_limit_of_an_enclosing_control_group(line, limit, tmp_path):
    files = {"proc/self/cgroup": f"3:cpu:/\n{line}\n", f"sys/fs/cgroup/{limit}": "4096\n"}
    for name, text in (files | {"sys/fs/cgroup/job/step/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(hosts._memory_limits(tmp_path)) == [4096]
