"""The data set that needs no download: 1,797 handwritten digits of 8 × 8 pixels.

E. Alpaydin and C. Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning
Repository, 1998, in the copy that scikit-learn ships.
"""

import numpy as np

from cflat_jax.data.dataset import Dataset, Split

_TRAIN_SHARE = 0.8


def load_digits() -> Dataset:
    """The first 80% of each class's images train, the rest test."""
    import sklearn.datasets  # Slow to import, and needed for nothing else.

    digits = sklearn.datasets.load_digits()
    grey = np.round(digits.images * (255 / 16)).astype(np.uint8)
    images = np.repeat(grey[..., None], 3, axis=-1)
    labels = digits.target
    is_train = np.zeros(len(labels), bool)
    for label in digits.target_names:
        members = np.flatnonzero(labels == label)
        is_train[members[: int(_TRAIN_SHARE * len(members))]] = True
    return Dataset(
        tuple(map(str, digits.target_names)),
        train=Split.of(images[is_train], labels[is_train]),
        test=Split.of(images[~is_train], labels[~is_train]),
    )
