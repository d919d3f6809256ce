"""What tables and pictures say, and what they leave out."""

import warnings

import numpy as np
import optax

from cflat_jax.experiment import Evaluation, compare, report, run
from cflat_jax.report import plots
from cflat_jax.report.comparisons import comparison_tables
from cflat_jax.report.style import png
from cflat_jax.report.tables import run_tables
from tests.vectors import blobs

DATA = blobs(["ant", "bee", "cat", "dog"])


def test_labels_in_any_script_can_be_told_apart():
    names = ["猫", "犬", "x" * 30 + "a", "x" * 30 + "b"]
    figures = {"accuracy": 100, "class_accuracy": [100] * 4, "confusion": np.eye(4).tolist()}
    figure = plots.confusion_figure(
        Evaluation(by="classifier", class_names=names, notes=[], **figures)
    )
    with warnings.catch_warnings(action="error"):  # Matplotlib warns of each missing glyph.
        png(figure)
    assert len({label.get_text() for label in figure.axes[0].get_yticklabels()}) == 4


def test_collapse_is_named_and_the_report_says_nothing_empty(tmp_path):
    optimizers = ["vanilla", lambda: optax.scale(-1.0)]
    options = {"method": "replay", "epochs": 8, "seeds": 2, "progress": False}
    found = compare(data=DATA, optimizers=optimizers, out=tmp_path, **options)
    tables = {table.name: table for table in comparison_tables(found, in_full=True)}
    assert tables["differences"].rows[0][-2:] == ["collapsed", "collapsed"]
    (note,) = (note for note in tables["accuracy"].remarks if "of 2 runs" in note)
    assert note.endswith("<lambda>: Training collapsed in 2 of 2 runs.")
    assert tables["transfer"].head == ["", "Task mean", "Backward transfer"]
    assert "±" not in report(tmp_path).with_name("differences.csv").read_text("utf-8")


def test_top_five_is_shown_only_for_more_than_five_classes():
    for count, is_shown in ((5, False), (6, True)):
        (table,) = run_tables(run(data=blobs([*"abcdef"][:count]), progress=False))
        assert ("Top-5" in [row[0] for row in table.rows]) == is_shown
