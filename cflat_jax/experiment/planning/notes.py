"""Tells the user what was understood, before anything trains."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cflat_jax.config.choosing import in_words
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.methods.core.abilities import CrossValidates, Trains, its
from cflat_jax.options import describe, flag
from cflat_jax.progress import Progress
from cflat_jax.wording import counted, some_of

_UNEVEN = 3


def announce(
    plans: Sequence[Plan], progress: Progress, chosen: Iterable[str] | None = None
) -> None:
    """`chosen` names the options that came from the user, if not all that the plans were given."""
    for line in dict.fromkeys(line for plan in plans for line in _summary(plan)):
        progress.note(line)
    for note in dict.fromkeys(note for plan in plans for note in _notes(plan)):
        progress.note(f"note: {note}")
    # Not an error, so that a script can loop over methods and optimizers with one set of flags.
    given = {name for plan in plans for name in plan.given} if chosen is None else {*chosen}
    if unused := given.difference(*(plan.config.flat() for plan in plans)):
        progress.note(f"note: these settings do not use {', '.join(sorted(map(flag, unused)))}")
    for warning in dict.fromkeys(warning for plan in plans for warning in _warnings(plan)):
        progress.warn(warning)


def announce_data(plan: Plan, progress: Progress) -> None:
    """Leaves out all that concerns learning and tests."""
    for line in (*_summary(plan), *(f"note: {note}" for note in plan.dataset.notes)):
        progress.note(line)
    for warning in _warnings(plan):
        progress.warn(warning)


def _summary(plan: Plan) -> Iterator[str]:
    dataset = plan.dataset
    if dataset.train:
        found = f"{len(dataset.class_names):,} classes ({some_of(dataset.class_names)})"
        if dataset.domains:
            domains = dataset.domains.names
            found += f" in {counted(len(domains), 'domain')} ({some_of(domains)})"
        kind = f"vectors of {dataset.vector_size:,}" if dataset.vector_size else "images"
        sides = f" training and {len(dataset.test):,} test" if dataset.test else ""
        sizes = f"{len(dataset.train):,}{sides} {kind}"
        yield f"data: {found}; {sizes}; {counted(len(plan.stream.new_tasks), 'task')}"
    if plan.chosen:
        yield in_words(plan.chosen)
    if plan.edit:
        yield from plan.edit.changes.lines()
        yield from ["Nothing is new."] if plan.edit.changes.is_empty else []


def _notes(plan: Plan) -> Iterator[str]:
    yield from plan.dataset.notes
    yield from _about_tests(plan)
    yield from _about_doubles(plan)
    sizes = np.bincount(plan.dataset.train.labels, minlength=1)
    evens_out = its(plan.method, CrossValidates).cross_validates
    if plan.is_alone and evens_out and sizes.max() > _UNEVEN * sizes.min():
        yield (
            f"the classes have from {sizes.min():,} to {sizes.max():,} examples, but the model and "
            "its probabilities take them for equally common"
        )
    for depth, (black, white) in plan.reading.scale.ranges.items():
        if (depth, black, white) != ("8-bit", 0, 255):
            yield f"{depth} pixels are black at {black:g} and white at {white:g}"
    data = plan.preset.data
    if data and not data.describes(plan.dataset):
        yield (
            f"{plan.preset.name} is made for {data.classes} classes with {data.images[0]:,} "
            f"training and {data.images[1]:,} test images; --data is not that data set"
        )
    if its(plan.method, Trains).wants_pretrained and plan.backbone.is_random:
        yield f"{describe(plan.config.method)} builds on pretrained weights; these are random"
    if plan.stream.borrowed:
        yield (
            f"training takes {counted(plan.stream.borrowed, 'test image')}, for classes that have "
            "no training image in their domain"
        )


def _about_doubles(plan: Plan) -> Iterator[str]:
    """Copies within a class do no harm, so only the results list them."""
    torn = [double for double in plan.doubles if double.other_class != double.filed_as]
    if torn:
        pairs = [f"{double.path} and {double.other_path}" for double in torn]
        yield f"{counted(len(torn), 'image')} filed under a second class: {some_of(pairs, 3)}"


def _about_tests(plan: Plan) -> Iterator[str]:
    stream = plan.stream
    if stream.copies:
        is_kept = plan.config.stream.keep_copies
        fate = "stay in the score, unless --no-keep-copies" if is_kept else "are not scored"
        yield f"{stream.copies:,} test images are copies of training images, and {fate}"
    if untested := len(stream.untested):
        yield f"no test images were found for {untested} known class(es); --old-data can give some"
    if stream.domains or not stream.new_tasks:
        return
    labels = np.arange(stream.new_tasks[0].start, stream.new_tasks[-1].stop)
    if stream.is_cross_validated:
        is_tested = np.bincount(stream.train.labels, minlength=len(stream.classes))[labels] > 1
    else:
        is_tested = np.isin(labels, stream.test.labels)
    if names := [str(stream.label_names[label]) for label in labels[~is_tested]]:
        yield f"these classes are learned, but have no image to be tested on: {some_of(names)}"


def _warnings(plan: Plan) -> Iterator[str]:
    if plan.feed.warning:
        yield plan.feed.warning
    yield from plan.old_rules.warnings(plan.config.flat())
    if keys := plan.preset.unhonoured:
        yield f"These keys of {plan.preset.name} are not honoured: {'; '.join(keys)}."
    repeats = collections.Counter(double.fingerprint for double in plan.doubles)
    if 2 * max(repeats.values(), default=0) > len(plan.stream.train):
        yield (
            "Most of the images are equal, whatever their labels. If their files differ, the "
            "likely cause is a wrong --pixel-range, or a fourth band that is read as transparency."
        )
    if plan.reading.is_nearly_black:
        yield "The images are nearly black. If white is a small number, give --pixel-range 0,WHITE."
    pretrained = plan.backbone.pretrained
    if pretrained and pretrained.doubt:
        yield pretrained.doubt
