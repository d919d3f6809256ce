"""Decides what a tree of image folders means: which names are splits, domains and classes."""

import collections
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from cflat_jax.data.dataset import Dataset, Example
from cflat_jax.data.names import plain
from cflat_jax.data.sources.tree import Folder, Tree
from cflat_jax.errors import ExperimentError
from cflat_jax.wording import some_of

Layout = Literal["classes", "domains"]
# In the order of preference.
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev")
_SPLIT = re.compile(
    rf"(?:.*[ _.-])?({'|'.join(_TRAIN + _TEST)})[ _.-]?(?:set|data|dataset|images|imgs|split)?\d*"
)
Levels = dict[Folder, list[Folder]]
"""For each folder with images, those of its ancestors whose names may say something, and itself."""


class _Place(NamedTuple):
    """Where some images belong."""

    is_test: bool
    domain: str
    class_folder: Folder


def load_layout(tree: Tree, layout: Layout | None, wants_domains: bool) -> Dataset:
    """`layout` chooses where a tree has two readings. No image is opened yet."""
    counts = collections.Counter(folder for folder, _ in tree.images)
    places = _with_splits(tree, counts, layout, wants_domains)
    if places is None:
        levels = _telling({folder: _ancestors(folder) for folder in counts})
        places = _classified(tree, levels, set(), layout, wants_domains)
    if not places:
        raise ExperimentError(
            " ".join([f"{tree.root} has no class folders with images.", *_remedy(tree)])
        )
    names = _class_names(places)
    notes = _empty_classes(tree, places, names)
    _refuse_untrained_classes(tree, places)
    examples = [
        Example(path, names[place.class_folder], place.is_test, place.domain)
        for folder, path in tree.images
        if (place := places.get(folder))
    ]
    examples.sort(key=lambda example: (example.domain, example.label))
    return Dataset.of_files(examples, [*_whereabouts(counts, places), *notes, *tree.notes()])


def is_training_folder(name: str) -> bool:
    return _split_word(name) in _TRAIN


def _split_word(name: str) -> str | None:
    match = _SPLIT.fullmatch(name.lower())
    return match[1] if match else None


def _remedy(tree: Tree) -> list[str]:
    return [
        f"Arrange the images as {tree.root}/{{train,test}}/<class>/<image>, or as "
        f"{tree.root}/<class>/<image> to have them split.",
        *(f"({note})" for note in tree.notes()),
    ]


def _ancestors(folder: Folder) -> list[Folder]:
    return [folder[:depth] for depth in range(1, len(folder) + 1)]


def _telling(levels: Levels, keeps_last: bool = True) -> Levels:
    """Leaves out the levels that have one name throughout, such as archive/ or images/."""
    depth = 0
    while reaching := [chain for chain in levels.values() if len(chain) > depth]:
        is_kept = keeps_last and depth == 0 and all(len(chain) == 1 for chain in reaching)
        if is_kept or len({chain[depth][-1] for chain in reaching}) > 1:
            depth += 1
        else:
            levels = {
                folder: chain[:depth] + chain[depth + 1 :] for folder, chain in levels.items()
            }
    return levels


def _split_depth(counts: Mapping[Folder, int]) -> int | None:
    """Returns the shallowest depth at which a training folder lies beside a test folder."""
    for depth in range(max(map(len, counts), default=0)):
        named = [f for f in counts if len(f) > depth and _split_word(f[depth])]
        parents = [
            {f[:depth] for f in named if is_training_folder(f[depth]) == side} for side in (0, 1)
        ]
        # Two of many classes may be called freight_train and crash_test.
        is_plain = depth == 0 and any(f[0].lower() in _TRAIN for f in named)
        is_most = 2 * sum(counts[f] for f in named) > sum(counts.values())
        if parents[0] & parents[1] and (is_plain or is_most):
            return depth
    return None


def _with_splits(
    tree: Tree, counts: Mapping[Folder, int], layout: Layout | None, wants_domains: bool
) -> dict[Folder, _Place] | None:
    """Returns None if the tree has no splits."""
    depth = _split_depth(counts)
    if depth is None:
        return None
    by_name = collections.defaultdict[str, Levels](dict)
    for folder in (f for f in counts if len(f) > depth and _split_word(f[depth])):
        by_name[folder[depth]][folder] = _ancestors(folder)[depth + 1 :]
    below = {name: _telling(levels) for name, levels in by_name.items()}
    above = {f: _ancestors(f[:depth]) for levels in below.values() for f in levels}
    groups = _telling(above, keeps_last=False)
    classes = {name: {chain[0][-1] for chain in below[name].values() if chain} for name in below}
    known = {c.casefold() for name in below if is_training_folder(name) for c in classes[name]}

    if len(known) < 2 and any(groups.values()):  # <class>/{train,test}/<image>
        chosen = _chosen_splits(tree, list(groups), depth)
        tests = {folder for folder in chosen if chosen[folder]}
        return _classified(tree, {f: groups[f] for f in chosen}, tests, layout, wants_domains)
    if not known:
        if any(len(f) > depth and f not in above for f in counts):
            return None  # They are classes among others, as CIFAR-100's "train" is.
        problem = f"{tree.path(next(iter(above))[:depth])} has splits, but no labels."
        raise ExperimentError(" ".join([problem, *_remedy(tree)]))

    # A competition's test images have no folder, or a single one that is no class.
    labelled = {n for n in below if len(classes[n]) > 1 or {*map(str.casefold, classes[n])} & known}
    levels = {f: chain for name in labelled for f, chain in below[name].items() if chain}
    chosen = _chosen_splits(tree, list(levels), depth)
    if any(groups.values()):
        domains = {folder: "/".join(level[-1] for level in groups[folder]) for folder in chosen}
        return {f: _Place(is_test, domains[f], levels[f][0]) for f, is_test in chosen.items()}
    tests = {folder for folder in chosen if chosen[folder]}
    places = _classified(tree, {f: levels[f] for f in chosen}, tests, layout, wants_domains)
    if depth and wants_domains:  # A wrapper may be the only domain.
        return {f: p._replace(domain=p.domain or f[depth - 1]) for f, p in places.items()}
    return places


def _chosen_splits(tree: Tree, folders: list[Folder], depth: int) -> dict[Folder, bool]:
    """Picks each parent's best training and test folder, and says which are for tests."""
    ranks = collections.defaultdict[tuple[Folder, bool], dict[str, tuple[int, bool]]](dict)
    for folder in folders:
        name = folder[depth]
        word = _split_word(name)
        rank = (_TRAIN + _TEST).index(word), name.lower() != word
        ranks[folder[:depth], word in _TEST][name] = rank
    best = {}
    for (parent, is_test), names in ranks.items():
        first, *equals = (name for name in sorted(names) if names[name] == min(names.values()))
        if equals:
            raise ExperimentError(
                f"{tree.path(parent)} has both {first} and {equals[0]}. Keep only one there."
            )
        if (parent, not is_test) not in ranks and len({side for _, side in ranks}) > 1:
            lacking = "training" if is_test else "test"
            raise ExperimentError(
                f"{tree.path(parent)} has no {lacking} images, unlike the others."
            )
        best[*parent, first] = is_test
    return {f: best[f[: depth + 1]] for f in folders if f[: depth + 1] in best}


def _classified(
    tree: Tree, levels: Levels, tests: set[Folder], layout: Layout | None, wants_domains: bool
) -> dict[Folder, _Place]:
    """The first level holds classes; or domains, if the same names recur on the second."""
    pairs = {(chain[0][-1], chain[1][-1].casefold()) for chain in levels.values() if len(chain) > 1}
    recurring = [name for name, n in collections.Counter(b for _, b in pairs).items() if n > 1]
    if len(recurring) > 1 and not (layout or wants_domains):
        outer = some_of(sorted({a for a, _ in pairs}))
        inner = some_of(sorted(recurring))
        raise ExperimentError(
            f"{tree.root} has two readings. If {outer} are domains with the classes {inner}, give "
            "--setting dil, or --layout domains. If they are classes, give --layout classes."
        )
    at = layout == "domains" or (layout is None and len(recurring) > 1)
    return {
        folder: _Place(folder in tests, chain[0][-1] if at else "", chain[at])
        for folder, chain in levels.items()
        if len(chain) > at
    }


def _folded(name: str) -> str:
    return plain(name).casefold()


def _class_names(places: Mapping[Folder, _Place]) -> dict[Folder, str]:
    """Spells a class as in training. Spellings that lie side by side are left apart here."""
    folders = [place.class_folder for place in sorted(set(places.values()))]
    neighbours = collections.Counter((f[:-1], _folded(f[-1])) for f in set(folders))
    distinct = {name for (_, name), count in neighbours.items() if count > 1}
    spellings = {_folded(folder[-1]): folder[-1] for folder in reversed(folders)}
    return {f: f[-1] if _folded(f[-1]) in distinct else spellings[_folded(f[-1])] for f in folders}


def _empty_classes(
    tree: Tree, places: Mapping[Folder, _Place], names: Mapping[Folder, str]
) -> list[str]:
    """Returns a note on class folders without images. A whole training folder is a mistake."""
    has_domains = any(place.domain for place in places.values())
    has_tests = any(place.is_test for place in places.values())
    parents = set() if has_domains else {folder[:-1] for folder in names}
    filled = {level for folder in {f for f, _ in tree.images} for level in _ancestors(folder)}
    empty = [folder for folder in tree.folders if folder and folder not in filled]
    for folder in empty:
        if not has_tests and is_training_folder(folder[-1]) and folder[:-1] not in parents:
            notes = "".join(f" ({note})" for note in tree.notes())
            raise ExperimentError(f"{tree.path(folder)} has no images{notes}. Add some.")
    classes = ["/".join(folder) for folder in empty if folder[:-1] in parents]
    return [f"folders left out for having no images: {some_of(classes)}"] if classes else []


def _refuse_untrained_classes(tree: Tree, places: Mapping[Folder, _Place]) -> None:
    """A class without training images is a mistake, except in a domain."""
    has_domains = any(place.domain for place in places.values())
    train, test = (
        {_folded(p.class_folder[-1]): p.class_folder for p in places.values() if p.is_test == side}
        for side in (False, True)
    )
    if not has_domains and (odd := sorted(test.keys() - train.keys())):
        folder = test[odd[0]]
        raise ExperimentError(
            f"Class {folder[-1]!r} is in {tree.path(folder[:-1])} but not in "
            f"{tree.path(min(train.values(), default=())[:-1])}. Give it training images too."
        )


def _whereabouts(counts: Mapping[Folder, int], places: Mapping[Folder, _Place]) -> list[str]:
    """Notes on where the images come from, and which are left out."""
    firsts = {place.is_test: "/".join(folder) for folder, place in [*places.items()][::-1]}
    notes = (
        [f"folders like {firsts[False]}/ train, and {firsts[True]}/ test"]
        if len(firsts) > 1
        else []
    )
    used = {level for folder in places for level in _ancestors(folder)}
    unused = collections.Counter[str]()
    for folder in (folder for folder in counts if folder not in places):
        outermost = next((level for level in _ancestors(folder) if level not in used), folder)
        unused["/".join(outermost) or "."] += counts[folder]
    found = some_of([f"{count:,} in {name}/" for name, count in unused.items()])
    if unused:
        notes.append(f"images left out, being in no class of a split in use: {found}")
    return notes
