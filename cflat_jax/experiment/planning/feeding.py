"""Chooses a run's feed."""

from cflat_jax.data.feeds import DeviceFeed, FeedName
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.progress import Progress


def choose_feed(plan: Plan, begun: FeedName | None, progress: Progress | None) -> FeedName:
    """`begun` is that of the run being resumed. It is kept, since the feeds resize differently."""
    asked, backend = plan.config.feeding.feed, plan.backend
    if begun and asked not in ("auto", begun):
        raise ExperimentError(
            f"The run was started with --feed {begun}, not {asked}. Resume it as it was, or "
            "choose another --out."
        )
    if (begun or asked) == "host":
        return "host"

    splits = plan.stream.train, plan.stream.test
    shapes = [DeviceFeed(split, plan.config.pipeline, backend.devices).shape for split in splits]
    needed, room = (
        sum(n * rows * columns * 3 for n, rows, columns, _ in shapes),
        backend.image_room(),
    )
    side = max(max(shape[1:3]) for shape in shapes)
    if needed <= room:
        is_wanted = (begun or asked) == "device" or backend.prefers_device_feed(side, needed)
        return "device" if is_wanted else "host"

    lack = (
        f"The images take {needed / 2**20:,.0f} MiB at up to {side} px a side, but a device has "
        f"room for {room / 2**20:,.0f} MiB of them."
    )
    if not begun and asked == "device":
        raise ExperimentError(f"{lack} Choose --feed host.")
    if begun and progress:
        progress.warn(f"{lack} The run goes on with --feed host.")
    return "host"
