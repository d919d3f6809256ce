"""Small, labelled sets of vectors, which run much faster than images."""

import zlib

import numpy as np

SIZE = 16


def blobs(names, count=30, seed=0, spread=0.3):
    """Each name has a centre of its own, whatever the other names are."""
    rows = []
    for name in names:
        number = zlib.crc32(name.encode())
        centre = np.random.default_rng(number).normal(size=SIZE)
        rows.append(
            centre + spread * np.random.default_rng([seed, number]).normal(size=(count, SIZE))
        )
    return np.concatenate(rows).astype(np.float32), np.repeat(names, count).astype("U20")


def by_name(model, rows):
    """Scores, with the columns in the order of their names."""
    return model.scores(rows)[:, np.argsort(model.class_names)]
