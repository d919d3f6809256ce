"""Backbones that compile quickly. Run as a module, this is `cflat` with them."""

import sys

import jax

from cflat_jax.models.backbones import BUILT_IN
from cflat_jax.models.resnet import ResNet

BUILT_IN["resnet4"] = ResNet((1,), (16,), projection=False)
BUILT_IN["vit1"] = BUILT_IN["vit-micro"].clone(depth=1)
BUILT_IN["vit2"] = BUILT_IN["vit-micro"].clone(depth=2)
BUILT_IN["vit-wide"] = BUILT_IN["vit-micro"].clone(depth=2, width=128, mlp_size=256)
COMMAND = [sys.executable, "-m", __spec__.name]

if __name__ == "__main__":
    from cflat_jax.cli import main

    if "--coordinator" not in sys.argv:
        jax.config.update("jax_default_device", jax.devices()[0])  # As in conftest.py.
    sys.exit(main())
