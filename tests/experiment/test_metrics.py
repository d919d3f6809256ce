import tempfile
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest
from PIL import Image

from cflat_jax.data.stream import Task
from cflat_jax.experiment import run
from cflat_jax.experiment.metrics import best_classes, class_scores, score_stage, summarise
from cflat_jax.report.tables import collapse
from cflat_jax.storage import checkpoints


class Pixels(nn.Module):
    def __call__(self, images):
        return images.mean((1, 2))


def ranked(*arguments):
    return best_classes(class_scores(*arguments))


def stage(pooled, by_task):
    return checkpoints.Stage(pooled=pooled, by_task=by_task)


def test_stage_pools_images_and_ignores_unseen_classes():
    seen, labels = [Task(0, 0, 2), Task(1, 2, 3)], np.array([0, 1, 2, 2, 2, 2])
    best = ranked(np.eye(4)[[0, 2, 2, 2, 2, 1]] + [0, 0, 0, 9], seen, np.arange(4))
    found = score_stage(best, labels, seen, np.arange(4))
    assert (found.pooled, found.by_task, found.by_class) == (66.67, [50, 75], [100, 0, 75])


def test_known_task_narrows_the_choice():
    scores = np.array([[1, 2, 9, 0], [9, 8, 1, 2], [0, 0, 2, 1]])
    seen = [Task(0, 0, 2), Task(1, 2, 4)]
    assert ranked(scores, seen, np.arange(4), np.array([1, 3, 3]))[:, 0].tolist() == [1, 3, 2]


def test_right_class_in_another_domain_counts():
    tasks, classes = [Task(0, 0, 2), Task(1, 2, 4)], np.array([0, 1, 0, 1])
    best = ranked(np.eye(4)[[2, 2, 1, 3]], tasks, classes)
    found = score_stage(best, np.arange(4), tasks, classes)
    assert (found.pooled, found.by_task, found.by_class) == (50, [50, 50], [50, 50])


def test_top_five_counts_a_class_once():
    # The labels rank 0, 7, 1, 8, …, so the classes rank 0, 1, 2, …. Images of 5 and 6 miss.
    tasks, classes = [Task(0, 0, 7), Task(1, 7, 14)], np.arange(14) % 7
    best = ranked(np.tile(-classes, (4, 1)), tasks, classes)
    found = score_stage(best, np.array([0, 4, 12, 6]), tasks, classes)
    assert (found.pooled, found.top5) == (25, 50)


def test_summary():
    # Task 0 starts at 90, peaks at 95 and ends at 60. Task 1 goes from 65 to 70.
    summary = summarise([stage(90, [90]), stage(80, [95, 65]), stage(71, [60, 70, 86])])
    assert (summary.avg, summary.last, summary.forgetting) == (80.33, 71, 17.5)
    assert (summary.task_mean, summary.backward_transfer) == (72, -12.5)
    assert summary.forward_transfer is None


def test_forward_transfer_to_domains():
    # Class means at red and at blue. The second domain has one class right, the third both.
    red, blue = np.eye(3)[[0, 2]]
    colours = {"a": [red, blue], "b": [red, 0.9 * red + 0.1], "c": [red, blue]}
    images = {
        d: np.array(own).repeat(5, 0)[:, None, None].repeat(4, 1) for d, own in colours.items()
    }
    with tempfile.TemporaryDirectory() as root:
        for domain, own in images.items():
            for number, image in enumerate((255 * own).astype(np.uint8).repeat(4, 2)):
                (file := Path(root, domain, str(number // 5), f"{number}.png")).parent.mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(image).save(file)
        found = run(
            data=root, setting="dil", method="simplecil", backbone=Pixels(), keep_copies=True
        )
    assert found.forward_transfer == ((50 - 50) + (100 - 50)) / 2


@pytest.mark.parametrize(
    ("use", "warns"),
    [([100, 90, 10, 0], True), ([60, 60, 40, 40], False), ([100, 100], False), ([5, 95], True)],
)
def test_collapse(use, warns):
    assert bool(collapse(use)) == warns


def test_one_task_forgets_nothing():
    assert summarise([stage(90, [90])]).forgetting == 0
