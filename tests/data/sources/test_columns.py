"""Tables and embeddings, as people really hand them over."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from cflat_jax.data.fingerprints import may_repeat
from cflat_jax.experiment import ExperimentError, evaluate, learn, load, run
from tests.images import load as load_data
from tests.vectors import blobs

NAMES = ["ant", "bee", "cat"]
ROWS, LABELS = blobs(NAMES)


def binary(count, seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 2, (count, 10))
    return rows, np.where(rows[:, :3].sum(1) + rng.normal(0, 0.7, count) > 1.5, "yes", "no")


def test_only_columns_of_few_values_may_repeat():
    assert may_repeat(binary(30, 0)[0]) and not may_repeat(ROWS[:1])
    assert not may_repeat(np.concatenate([ROWS, ROWS]))
    assert not may_repeat(np.random.default_rng(0).integers(0, 2, (3000, 64)))


def test_rows_of_a_table_may_repeat_with_any_labels(tmp_path):
    train, test, more = (binary(count, seed) for seed, count in enumerate((3000, 3000, 500)))
    first = run(data=(train, test), out=tmp_path / "a", progress=False)
    model = load(tmp_path / "a")
    by_hand = 100 * np.mean(np.array(model.predict(test[0])) == test[1])
    assert evaluate(model, test).accuracy == pytest.approx(by_hand, abs=0.01) and not first.doubles
    way = first if first.predicts_by == "classifier" else first.nearest_mean
    assert way.last == pytest.approx(by_hand, abs=0.01)

    grown = [np.concatenate(pair) for pair in zip(train, more, strict=True)]
    for data in (more, grown, (grown, test)):
        changes = learn(tmp_path / "a", data=data, dry_run=True)
        assert sum(changes.new_images.values()) == 500 and not changes.relabelled


def test_columns_go_by_name(tmp_path):
    table = pd.DataFrame(ROWS).add_prefix("c")
    backwards = table[table.columns[::-1]]
    assert run(data=((table[::2], LABELS[::2]), (backwards[1::2], LABELS[1::2]))).last == 100
    run(data=(table, pd.Series(LABELS)), out=tmp_path, progress=False)
    model = load(tmp_path)
    assert model.predict(backwards.assign(note="text")) == model.predict(ROWS) == LABELS.tolist()
    assert model.predict(backwards.iloc[40]) == ["bee"]
    assert learn(tmp_path, data=(backwards, LABELS), dry_run=True).is_empty
    fresh = pd.DataFrame(blobs(NAMES, seed=1)[0]).add_prefix("c")
    assert evaluate(model, (fresh[backwards.columns], LABELS)).accuracy == 100
    with pytest.raises(ExperimentError, match=r"lacks the column\(s\) c3"):
        model.predict(table.drop(columns="c3"))


@pytest.mark.parametrize(
    "form", [ROWS[:, None], ROWS[..., None, None], scipy.sparse.csr_array(ROWS)]
)
def test_other_forms_of_vectors_are_read(form, tmp_path):
    run(data={"embeddings": form, "labels": LABELS}, out=tmp_path, progress=False)
    assert load(tmp_path).predict(form) == load(tmp_path).predict(ROWS) == LABELS.tolist()


def test_arrays_of_objects_matter_only_if_they_are_needed(tmp_path):
    objects = LABELS.astype(object)
    np.savez(
        file := tmp_path / "a.npz", embeddings=ROWS, labels=LABELS, images=objects, ids=objects
    )
    assert load_data(file).vector_size == 16
    np.savez(file, embeddings=ROWS, labels=objects)
    with pytest.raises(ExperimentError, match=r"array labels .*\.astype\(str\)"):
        load_data(file)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": np.zeros((90, 7, 16))}, r"embeddings has shape \(90, 7, 16\)"),
        ({"embeddings": ROWS.astype(float) + 1e9}, "near 1e\\+09 in column 0.*Subtract"),
        ({"labels": np.arange(90) % 3 - 1}, "30 labels are -1"),
    ],
)
def test_doubtful_arrays_are_named_with_a_remedy(arrays, message):
    with pytest.raises(ExperimentError, match=message):
        load_data({"embeddings": ROWS, "labels": LABELS} | arrays)


def test_signs_are_two_classes_and_timestamps_a_column():
    rows = np.column_stack([ROWS, 1.7e9 + 86_400.5 * np.arange(90), np.full(90, 0.1)])
    assert load_data((rows, np.arange(90) % 2 * 2 - 1)).class_names == ("-1", "1")


def test_memory_follows_the_smaller_side():
    rng = np.random.default_rng(0)
    labels = np.arange(100) % 4
    rows = (0.3 * rng.normal(size=(4, 30_000))[labels] + rng.normal(size=(100, 30_000))).astype("f")
    tracemalloc.start()
    try:
        assert run(data=(rows, labels), progress=False).last == 100
        assert tracemalloc.get_traced_memory()[1] < 2**29
    finally:
        tracemalloc.stop()
