"""A run says which images may be wrong, and an evaluation has a row for each."""

import base64
import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cflat_jax.cli import main
from cflat_jax.experiment import Results, evaluate, load, report, run
from tests.images import write_folder
from tests.vectors import blobs


def test_wrong_labels_are_doubted_and_right_ones_are_not():
    rows, truth = blobs(["a", "b", "c", "d"], 50, spread=0.6)
    assert run(data=(rows, truth), progress=False).doubts == []
    labels = truth.copy()
    labels[[3, 70, 199]] = "b", "d", "a"
    for method in ("probe", "simplecil"):
        doubts = run(data=(rows, labels), method=method, test_fraction=0, progress=False).doubts
        found = {doubt.path: (doubt.filed_as, doubt.other_class) for doubt in doubts}
        assert found == {"row 3": ("b", "a"), "row 70": ("d", "b"), "row 199": ("a", "d")}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_folder(Path("photos"), classes=3, train=12, test=2, patterned=True)
    for split in ("train", "test"):
        (data / split / "class00/000.png").rename(data / split / "class01/<b>cafe\u0301.png")
    return data.absolute()


def thumbnails(page):
    found = re.findall(r'src="data:image/jpeg;base64,([^"]*)"', page.read_text("utf-8"))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each))), int) for each in found]


def test_report_shows_the_very_images_that_were_doubted(photos, capsys):
    flags = "--method probe --backbone vit1 --image-size 8 --quiet"
    assert main(f"run --data photos --out run {flags}".split()) == 0
    wrong = photos / "train/class01/<b>cafe\u0301.png"
    assert f"{wrong} is filed as class01" in " ".join(capsys.readouterr().out.split())
    assert [doubt.path for doubt in Results.load("run").doubts] == [str(wrong)]

    page = report("run")
    (shown,) = thumbnails(page)
    assert np.abs(shown.mean(2) - np.mean(Image.open(wrong), 2)).mean() < 25
    assert "<b>" not in page.read_text("utf-8") and Path("run/report/doubts.csv").exists()
    (photos / "train/class02/000.png").replace(wrong)
    assert thumbnails(report("run")) == []


def test_evaluation_has_a_row_for_each_image(photos):
    options = {"method": "probe", "backbone": "vit1", "image_size": 8, "progress": False}
    run(data=photos, out="run", **options)
    evaluation = evaluate(load("run"), photos, out="run/evaluation")
    with Path("run/evaluation/images.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == [*map(str, sorted(photos.glob("test/*/*")))]
    assert [row["predicted"] for row in rows] == load("run").predict([row["path"] for row in rows])
    (wrong,) = (row for row in rows if row["is_correct"] == "false")
    assert (wrong["class"], wrong["predicted"]) == ("class01", "class00")
    assert [mistake.path for mistake in evaluation.mistakes] == [wrong["path"]]
    assert len(thumbnails(report("run"))) == 2
