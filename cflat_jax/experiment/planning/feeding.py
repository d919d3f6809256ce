"""Chooses a run's feed."""

import math
from typing import NamedTuple

from cflat_jax.backends import Backend
from cflat_jax.config.schema import Config
from cflat_jax.data.feeds import DeviceFeed, FeedName
from cflat_jax.data.inputs import Vectors
from cflat_jax.data.stream import TaskStream
from cflat_jax.errors import ExperimentError


class FeedChoice(NamedTuple):
    name: FeedName
    warning: str | None = None


def choose_feed(
    config: Config, stream: TaskStream, backend: Backend, begun: FeedName | None
) -> FeedChoice:
    """`begun` is that of the run being resumed. It is kept, since the feeds resize differently."""
    asked = config.feeding.feed
    if begun and asked not in ("auto", begun):
        raise ExperimentError(
            f"The run was started with --feed {begun}, not {asked}. Resume it as it was, or "
            "choose another --out."
        )
    wanted = begun or asked
    if wanted == "host" or isinstance(config.pipeline, Vectors):
        return FeedChoice("host")

    splits = stream.train, stream.test
    shapes = [DeviceFeed(split, config.pipeline, backend.devices).shape for split in splits]
    needed = sum(map(math.prod, shapes))
    side = max(max(shape[1:3]) for shape in shapes)
    room = backend.image_room()
    if needed <= room:
        takes_device = wanted == "device" or backend.prefers_device_feed(side, needed)
        return FeedChoice("device" if takes_device else "host")

    lack = (
        f"The images take {needed / 2**20:,.0f} MiB at up to {side} px a side, but a device has "
        f"room for {room / 2**20:,.0f} MiB of them."
    )
    if begun:
        return FeedChoice("host", f"{lack} The run goes on with --feed host.")
    if asked == "device":
        raise ExperimentError(f"{lack} Choose --feed host.")
    return FeedChoice("host")
