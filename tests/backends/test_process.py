"""From Python, the package leaves its process as it found it."""

import os
import subprocess
import sys

SCRIPT = """
import sys, jax, numpy as np
from jax._src import xla_bridge

before = dict(jax.config.values)
import cflat_jax.cli.commands, cflat_jax.diagnostics, cflat_jax.extend, cflat_jax.linen
import cflat_jax.nnx, tests.tiny

assert not xla_bridge.backends_are_initialized()
assert "cflat_jax.optim.core.convolution_layout" not in sys.modules  # It registers a primitive.
data = np.zeros((8, 8, 8, 3), np.uint8), np.arange(8) % 2
cflat_jax.experiment.run(data=data, method="simplecil", backbone="vit2", image_size=8)
changed = {name for name, value in before.items() if jax.config.values[name] != value}
assert not changed, changed
"""


def test_importing_and_running_change_no_setting_of_jax(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)
    assert list(tmp_path.glob("cflat_jax/compiled/*-cache"))
