"""Checks what a default run says of itself, on folders as people keep them.

    python -m benchmarks.photos.trust --data DIR [DIR ...] --out OUT

The folders have uneven classes, bursts of shots, edited copies or wrong labels. `cflat embed` reads
each image once, and the same command goes on with what OUT holds.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from benchmarks.markdown import table
from benchmarks.photos import samples
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.experiment import embed, load, run

CLASSES, KNOWN = 10, 6
PLAIN, SCENES, SHOTS, FRESH = 100, 20, 4, 100
SWAPPED = 0.05
Pool = dict[str, np.ndarray]
"""For each kind of image, its features as (classes, images, features)."""


class Case(NamedTuple):
    kinds: tuple[str, ...]
    sizes: tuple[int, ...]
    """The number of scenes in each class."""


BURST = tuple(f"shot{number}" for number in range(SHOTS))
CASES = {
    "30 images of each class": Case(("plain",), (30,) * KNOWN),
    "100, 100, 30, 10, 10 and 3 images": Case(("plain",), (100, 100, 30, 10, 10, 3)),
    "Three classes of 30, and three of 1": Case(("plain",), (30, 30, 30, 1, 1, 1)),
    "20 photos, each with an edited copy": Case(("plain", "edited"), (20,) * KNOWN),
    "15 scenes of four shots": Case(BURST, (15,) * KNOWN),
    "20, 20, 10, 10, 5 and 3 such scenes": Case(BURST, (20, 20, 10, 10, 5, 3)),
}


def shot(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Moves, turns and zooms the camera a little, and changes the exposure."""
    large = image.resize((224, 224), Image.Resampling.BICUBIC)
    large = large.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC)
    side = 224 * rng.uniform(0.85, 1)
    left, top = rng.uniform(0, 224 - side, 2)
    cut = large.resize(image.size, Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    return ImageEnhance.Brightness(cut).enhance(rng.uniform(0.9, 1.1))


def write_pool(data: str, folder: Path) -> None:
    dataset = samples.opened(data)
    labels = samples.drawn_classes(dataset, CLASSES, seed=1, least_images=PLAIN)
    samples.write(dataset.train, labels, PLAIN, folder / "plain")
    samples.write(dataset.test, labels, FRESH, folder / "fresh")
    rng = np.random.default_rng(0)
    for file in sorted(folder.glob("plain/*/*.png")):
        if int(file.stem) < SCENES:
            image = Image.open(file)
            copies = {f"{kind}/{file.parent.name}/{file.name}": shot(image, rng) for kind in BURST}
            brighter = ImageEnhance.Brightness(image).enhance(1.1)
            copies[f"edited/{file.parent.name}/{file.stem}.jpg"] = brighter
            for name, copy in copies.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                copy.save(folder / name, quality=92)


def features(folder: Path, classes: int, write: Callable[[], None]) -> np.ndarray:
    file = folder.with_suffix(".npz")
    if not file.exists():
        write()
        embed(data=folder, out=file, progress=False)
    rows = np.load(file)["train_embeddings"]
    return rows.reshape(classes, -1, rows.shape[1])


def pool_of(data: str, folder: Path) -> Pool:
    def write() -> None:
        if not (folder / "done").exists():
            write_pool(data, folder)
            (folder / "done").touch()

    kinds = "plain", "fresh", "edited", *BURST
    return {kind: features(folder / kind, CLASSES, write) for kind in kinds}


def measured(pool: Pool, case: Case, seed: int) -> dict[str, np.ndarray]:
    """Fresh accuracy weighs the classes as the folder does."""
    rng = np.random.default_rng(seed)
    known, others = np.split(rng.permutation(CLASSES), [KNOWN])
    rows = []
    for label, size in zip(known, case.sizes, strict=True):
        scenes = rng.permutation(min(pool[kind].shape[1] for kind in case.kinds))[:size]
        rows.append(np.concatenate([pool[kind][label, scenes] for kind in case.kinds]))
    labels = np.repeat(np.arange(KNOWN), [*map(len, rows)])
    with tempfile.TemporaryDirectory() as out:
        data = np.concatenate(rows), labels
        results = run(data=data, class_order="sorted", out=out, progress=False)
        model = load(out)
    way = results.nearest_mean if results.predicts_by == "nearest-mean" else results
    assert way is not None

    fresh = np.concatenate(pool["fresh"][known])
    truth = np.repeat(np.arange(KNOWN), FRESH)
    found = model.classify(fresh)
    unknown = model.classify(np.concatenate(pool["fresh"][others]))
    assert found.is_known is not None and unknown.is_known is not None

    def by_class(hits: np.ndarray) -> np.ndarray:
        return 100 * hits.reshape(KNOWN, FRESH).mean(1)

    accuracy = by_class(found.scores.argmax(1) == truth)
    nearest = by_class(model.scores(fresh, by="nearest-mean").argmax(1) == truth)
    return {
        "estimate": np.array(way.last),
        "fresh": np.average(accuracy, weights=case.sizes),
        "smallest": np.array([accuracy[-1], nearest[-1]]),
        "kept": by_class(found.is_known),
        "rejected": 100 * np.mean(~unknown.is_known),
    }


def case_row(name: str, pools: list[Pool], draws: int) -> list[str]:
    runs = [measured(pool, CASES[name], seed) for pool in pools for seed in range(draws)]
    found = {key: np.array([each[key] for each in runs]) for key in runs[0]}
    errors = np.abs(found["estimate"] - found["fresh"])
    return [
        name,
        f"{found['estimate'].mean():.1f}",
        f"{found['fresh'].mean():.1f}",
        f"{(errors <= 5).sum()} of {len(runs)}",
        "{:.0f} ({:.0f})".format(*found["smallest"].mean(0)),
        f"{found['kept'].mean(0).min():.0f}–{found['kept'].mean(0).max():.0f}",
        f"{(found['kept'] >= 90).sum()} of {found['kept'].size}",
        f"{found['rejected'].mean():.0f}",
    ]


def wrong_labels_row(name: str, rows: np.ndarray, draws: int) -> list[str]:
    classes, each, _ = rows.shape
    found = []
    for seed in range(draws):
        rng = np.random.default_rng(seed)
        labels = np.repeat(np.arange(classes), each)
        swapped = rng.choice(len(labels), round(SWAPPED * len(labels)), replace=False)
        labels[swapped] = (labels[swapped] + rng.integers(1, classes, len(swapped))) % classes
        doubts = run(data=(np.concatenate(rows), labels), progress=False).doubts
        right = np.isin([int(doubt.path.split()[1]) for doubt in doubts], swapped)
        found.append([right.sum() / len(swapped), right.mean()])
    return [f"{name}, {classes} classes of {each}", *(f"{100 * v:.0f}" for v in np.mean(found, 0))]


def all_classes(data: str, folder: Path) -> np.ndarray:
    dataset = samples.opened(data)
    labels = samples.drawn_classes(dataset, len(dataset.class_names), seed=0, least_images=30)
    return features(folder, len(labels), lambda: samples.write(dataset.train, labels, 30, folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", required=True, help="Each as for cflat run.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=10)
    args = parser.parse_args()
    keep_scratch_memory()
    folders = {data: args.out / str(number) for number, data in enumerate(args.data)}
    pools = [pool_of(data, folder) for data, folder in folders.items()]

    head = ["Folder", "Estimate", "Fresh", "Within 5 points", "Smallest class (nearest mean)"]
    head += ["Kept", "Classes with 90% kept", "Unknown rejected"]
    print(table([head, *(case_row(name, pools, args.draws) for name in CASES)]), end="\n\n")
    rows = [["Folder", "Wrong labels found", "Alarms that are right"]]
    for (data, folder), pool in zip(folders.items(), pools, strict=True):
        for chosen in (pool["plain"], all_classes(data, folder / "all")):
            rows.append(wrong_labels_row(Path(data).name, chosen, args.draws))
    print(table(rows))


if __name__ == "__main__":
    main()
