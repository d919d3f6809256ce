"""A frozen backbone reads each image once: for a whole comparison, and for `embed`."""

import concurrent.futures
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from cflat_jax.cli import main
from cflat_jax.experiment import ExperimentError, Results, compare, embed, load, run
from cflat_jax.experiment.grid import attempt
from cflat_jax.methods.simplecil import SimpleCIL
from cflat_jax.training.inference import Reader
from tests.images import write_folder
from tests.models.checkpoints import write_vit

METHODS = ["simplecil", "probe", "fecam", "anacp", "ranpac:adapter_size=0"]


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("photos"), classes=4, train=6, test=2, patterned=True)
    return {"data": "photos", "backbone": write_vit(tmp_path), "image_size": 8, "progress": False}


@pytest.fixture
def passes(monkeypatch):
    """Lists the fingerprint of each image that is shown to a network."""
    shown = []
    each = Reader.each

    def watched(reader, function, indices):
        for batch, rows in each(reader, function, indices):
            shown.extend(reader.feed.split.fingerprints[batch].tolist())
            yield batch, rows

    monkeypatch.setattr(Reader, "each", watched)
    return shown


@pytest.mark.usefixtures("nothing_timed")
def test_comparison_reads_once_repeats_no_run_and_holds_the_weights_once(options, passes):
    grid = options | {"methods": METHODS, "seeds": 2, "orders": 2, "projection_size": 20}
    # Only AnaCP and RanPAC draw at random, and no method here meets an optimizer.
    assert len(compare(dry_run=True, **grid).planned) == 3 * 2 + 2 * 4
    with mock.patch.object(attempt, "execute", wraps=attempt.execute) as execute:
        comparison = compare(out="grid", **grid)
    assert execute.call_count == 14 and len(passes) == len(set(passes)) == 32
    weights = [*Path("grid").rglob("backbone-*")]
    assert len(weights) == 60 and len({file.stat().st_ino for file in weights}) == 1
    assert not Path("grid/cflat-in-progress").exists()

    alone = run(method="fecam", seed=1, optimizer="turbo", order_seed=1994, out="alone", **options)
    shutil.move("grid/fecam/turbo/order-1994-seed-1", "moved")
    shutil.rmtree("grid")
    twin = Results.load("moved")
    assert twin == comparison.runs["fecam/turbo"][3]
    assert (twin.config, twin.accuracy_matrix) == (alone.config, alone.accuracy_matrix)
    images = sorted(Path("photos").glob("test/*/*"))
    np.testing.assert_allclose(load("moved").scores(images), load("alone").scores(images), 1e-4)


def test_workers_share_features_through_the_folder(options, passes):
    class Forgetful(concurrent.futures.ThreadPoolExecutor):
        """Each run gets a planner of its own, as if it were in a new process."""

        def submit(self, work, parcel, name):
            attempt._unpacked.cache_clear()
            return super().submit(work, attempt._unpacked(parcel._packed), name)

    with Forgetful(2) as executor:
        compare(methods=METHODS[:3], optimizers="vanilla", executor=executor, out="grid", **options)
    assert len(passes) == len(set(passes)) == 32


def test_other_networks_and_other_views_are_read_anew(options, passes):
    class Negative(SimpleCIL):
        def represent(self, state, batch):
            return super().represent(state, batch._replace(images=-batch.images))

    methods = ["simplecil", Negative, "simplecil:std=1+1+1"]
    compare(methods=methods, optimizers="vanilla", **options)
    assert len(passes) == 3 * 32


def test_embedded_data_gives_the_model_of_the_images(options):
    words = [
        f"--{name.replace('_', '-')}={options[name]}" for name in options if name != "progress"
    ]
    assert main(["embed", *words, "--out", "out/features.npz"]) == 0
    assert [path.name for path in Path("out").iterdir()] == ["features.npz"]
    on_images = run(method="simplecil", out="images", **options)
    on_features = run(method="simplecil", data="out/features.npz", out="features", progress=False)
    assert on_features.class_names == on_images.class_names
    assert on_features.accuracy_matrix == on_images.accuracy_matrix
    saved = np.load("out/features.npz")
    expected = load("images").scores(saved["test_paths"].tolist())
    np.testing.assert_allclose(load("features").scores(saved["test_embeddings"]), expected, 1e-4)


def test_embed_goes_on_after_a_kill_and_when_the_folder_grows(options, passes, monkeypatch):
    monkeypatch.setattr("cflat_jax.training.features._SAVE_SECONDS", -1)
    each = Reader.each

    def killed(*arguments):
        for number, batch in enumerate(each(*arguments)):
            yield batch
            if number == 1:
                raise KeyboardInterrupt

    options |= {"eval_batch_size": 5}
    with mock.patch.object(Reader, "each", killed), pytest.raises(KeyboardInterrupt):
        embed(out="f.npz", **options)
    assert len(passes) == 10 and not Path("f.npz").exists()
    shutil.move("photos/train/class03/005.png", "later.png")
    embed(out="f.npz", **options)
    shutil.move("later.png", "photos/train/class03/005.png")
    embed(out="f.npz", **options)
    assert len(passes) == len(set(passes)) == 32
    whole = np.load(embed(out="whole.npz", **options))
    np.testing.assert_allclose(
        np.load("f.npz")["train_embeddings"], whole["train_embeddings"], 1e-5
    )


def test_embed_keeps_domains(options):
    for domain in ("b", "a"):
        shutil.copytree("photos", f"both/{domain}")
    embed(out="f.npz", **options | {"data": "both"})
    results = run(data="f.npz", method="simplecil", progress=False)
    assert (results.config["setting"], results.task_sizes) == ("dil", [4, 4])


def test_embed_replaces_no_other_file(options):
    np.savez("mine.npz", x=[1])
    embed(out="f.npz", **options)
    for out, more, message in (
        ("mine.npz", {}, "not as cflat wrote it"),
        ("f.npz", {"std": "1,1,1"}, "prepared in another way"),
        ("f.txt", {}, "ends in .npz"),
        ("g.npz", {"data": "f.npz", "backbone": "identity"}, "takes images"),
    ):
        with pytest.raises(ExperimentError, match=message):
            embed(out=out, **options | more)
