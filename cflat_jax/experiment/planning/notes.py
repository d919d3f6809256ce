"""Tells the user what was understood, before anything trains."""

from collections.abc import Iterable, Iterator, Sequence

from cflat_jax.errors import some_of
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.options import describe, flag
from cflat_jax.progress import Progress


def announce(
    plans: Sequence[Plan], progress: Progress, chosen: Iterable[str] | None = None
) -> None:
    """`chosen` names the options that came from the user, if not all that the plans were given."""
    for line in dict.fromkeys(map(_summary, plans)):
        progress.note(line)
    for note in dict.fromkeys(note for plan in plans for note in _notes(plan)):
        progress.note(f"note: {note}")
    # Not an error, so that a script can loop over methods and optimizers with one set of flags.
    given = {name for plan in plans for name in plan.given} if chosen is None else {*chosen}
    if unused := given.difference(*(plan.config.flat() for plan in plans)):
        progress.note(f"note: these settings do not use {', '.join(sorted(map(flag, unused)))}")
    for warning in dict.fromkeys(warning for plan in plans for warning in _warnings(plan)):
        progress.warn(warning)


def _summary(plan: Plan) -> str:
    dataset = plan.dataset
    found = f"{len(dataset.class_names):,} classes ({some_of(dataset.class_names)})"
    if dataset.domains:
        found += f" in {len(dataset.domains.names)} domain(s) ({some_of(dataset.domains.names)})"
    sizes = f"{len(dataset.train):,} training and {len(dataset.test or ()):,} test images"
    return f"data: {found}; {sizes}; {len(plan.stream.tasks) - plan.stream.earlier_tasks} task(s)"


def _notes(plan: Plan) -> Iterator[str]:
    yield from plan.dataset.notes
    for depth, (black, white) in plan.reading.scale.ranges.items():
        if (depth, black, white) != ("8-bit", 0, 255):
            yield f"{depth} pixels are black at {black:g} and white at {white:g}"
    data = plan.preset.data
    if data and not data.describes(plan.dataset):
        yield (
            f"{plan.preset.name} is made for {data.classes} classes with {data.images[0]:,} "
            f"training and {data.images[1]:,} test images; --data is not that data set"
        )
    if plan.method.wants_pretrained and plan.backbone.is_random:
        yield f"{describe(plan.config.method)} builds on pretrained weights; these are random"
    if revisited := len(plan.stream.revisited):
        yield f"{revisited:,} training images join classes that the run knows"
    if plan.earlier and (untested := len(plan.stream.untested)):
        yield f"no test images were found for {untested} known class(es); --old-data can give some"
    if plan.stream.borrowed:
        yield (
            f"{plan.stream.borrowed} test image(s) go to training, for classes that have no "
            "training image in their domain"
        )


def _warnings(plan: Plan) -> Iterator[str]:
    if plan.feed.warning:
        yield plan.feed.warning
    if keys := plan.preset.unhonoured:
        yield f"These keys of {plan.preset.name} are not honoured: {'; '.join(keys)}."
    if plan.reading.is_nearly_black:
        yield "The images are nearly black. If white is a small number, give --pixel-range 0,WHITE."
    pretrained = plan.backbone.pretrained
    if pretrained and pretrained.doubt:
        yield pretrained.doubt
