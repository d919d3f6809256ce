"""Looks into run folders, and changes where runs think they are."""

import json
from unittest import mock

from cflat_jax.backends import Devices


def as_on_an_accelerator(platform="tpu"):
    """Runs choose that platform's backend, and execute its programs on the devices at hand."""
    return mock.patch.object(Devices, "platform", platform)


def saved_checksums(out):
    """Of every array of the final model."""
    (index,) = out.glob("checkpoints/0*/checkpoint.json")
    return {
        name: entry["crc32"] for name, entry in json.loads(index.read_text())["entries"].items()
    }


def curves(out):
    return [json.loads(line) for line in (out / "curves.jsonl").read_text().splitlines()]


def losses(out):
    return [row["loss"] for row in curves(out) if "loss" in row]
