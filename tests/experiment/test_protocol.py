"""Class orders, uneven tasks, PILOT's configurations, and the paper's tables."""

import json

import numpy as np
import optax
import pytest

from cflat_jax.cli import main
from cflat_jax.config.presets import Preset, entries, load_preset
from cflat_jax.experiment import Comparison, ExperimentError, compare, reproduce, run
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.progress import Progress
from cflat_jax.report.comparisons import comparison_tables
from cflat_jax.report.tables import remarks
from tests.experiment.grid.test_grid import SMALL
from tests.experiment.grid.test_study import Small
from tests.images import write_folder
from tests.runs import curves, losses


def planned(**options):
    return Planner(options.pop("preset", None), Progress(False)).plan(options)


@pytest.mark.parametrize(
    "typed",
    [
        "7,0,3",
        " 7, 0 ,3,",
        [7, 0, 3],
        b"7\n0\n3",
        b"\xef\xbb\xbf7\r\n0 \r\n\r\n3\r\n",
        b"7, 0, 3\n",
    ],
)
def test_class_order_by_names(typed, tmp_path):
    if isinstance(typed, bytes):
        (tmp_path / "a,b.txt").write_bytes(typed)
        typed = str(tmp_path / "a,b.txt")
    plan = planned(class_order=typed, increment="2,1")
    assert plan.stream.class_names == ("7", "0", "3")
    assert plan.manifest.config["class_order"] == ["7", "0", "3"]
    (first, *_), whole = plan.dataset.train.between(7, 8), plan.dataset.train
    np.testing.assert_array_equal(plan.stream.train.image(0), whole.image(first))


def test_sorted_classes_in_uneven_tasks():
    stream = planned(class_order="sorted", increment="3,1,2", base_classes=4).stream
    assert stream.class_order == tuple(range(10))
    assert [task[1:] for task in stream.tasks] == [(0, 4), (4, 7), (7, 8), (8, 10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_order": "1,x"}, "'x', which the data lacks"),
        ({"class_order": "1,2,1"}, "'1' more than once"),
        ({"class_order": "missing.txt"}, "No such file"),
        ({"class_order": "1,"}, "single class"),
        ({"increment": "3,1,2"}, "--max-classes 6"),
        ({"increment": "9,9"}, "hold 18 classes"),
        ({"increment": "3,0"}, "--increment cannot be"),
    ],
)
def test_wrong_protocol(options, message):
    with pytest.raises(ExperimentError, match=message):
        planned(**options)


def test_first_task_has_its_own_rate(tmp_path):
    run(out=tmp_path, method="replay", optimizer="vanilla", first_lr=0.2, lr=0.04, **SMALL)
    rates = [row["learning_rate"] for row in curves(tmp_path) if "loss" in row]
    assert rates == pytest.approx([0.2, 0.1, 0.04, 0.02])


PILOT = {
    "dataset": "cifar224",
    "model_name": "icarl",
    "backbone_type": "vit_base_patch16_224_in21k",
    "device": ["3"],
    "seed": [7, 8],
    "shuffle": True,
    "init_cls": 50,
    "increment": 5,
    "memory_size": 900,
    "memory_per_class": 9,
    "fixed_memory": False,
    "init_epoch": 30,
    "init_lr": 0.3,
    "init_milestones": [10, 40],
    "epochs": 12,
    "lrate": 0.02,
    "milestones": [4, 8],
    "lrate_decay": 0.5,
    "T": 2,
    "alpha_aux": 3,
    "novelty": "yes",
}


def pilot(tmp_path, content):
    (file := tmp_path / "exp.json").write_text(json.dumps(content))
    return file


def test_pilot_configuration(tmp_path):
    preset = load_preset(pilot(tmp_path, PILOT))
    assert (
        preset.options.items()
        >= {
            "method": "icarl",
            "optimizer": "vanilla",
            "data": "cifar100",
            "backbone": "timm/vit_base_patch16_224.augreg_in21k",
            "order_seed": 7,
            "base_classes": 50,
            "increment": 5,
            "memory": 900,
            "first_epochs": 30,
            "first_lr": 0.3,
            "first_milestones": (10,),
            "epochs": 12,
            "lr": 0.02,
            "milestones": (4, 8),
            "std": (1, 1, 1),
        }.items()
    )
    unhonoured = {"seed = [8]", "lrate_decay = 0.5", "alpha_aux = 3", "novelty = 'yes'"}
    assert set(preset.unhonoured) == unhonoured


def test_pilot_values_may_be_quoted(tmp_path):
    quoted = {"epochs": "12", "milestones": ["4", "8", "100"], "fixed_memory": "false"}
    assert load_preset(pilot(tmp_path, PILOT | quoted)) == load_preset(pilot(tmp_path, PILOT))


@pytest.mark.usefixtures("nothing_timed")
def test_pilot_names_mean_what_they_mean_there(tmp_path, capsys):
    ease = {"model_name": "ease", "backbone_type": "vit_base_patch16_224_ease", "shuffle": False}
    ease |= {"optimizer": "adam", "beta": 0.5, "use_init_ptm": True, "use_diagonal": True}
    file = pilot(tmp_path, ease)
    config = planned(preset=file, backbone="vit2", image_size=8, optimizer="turbo").manifest.config
    names = "base_optimizer", "untouched_subspace", "beta", "class_order"
    assert [config[name] for name in names] == ["adam", 0.5, 0.8, "sorted"]
    assert (
        main(["compare", f"--preset={file}", "--backbone=vit-micro", "--dry-run", "--quiet"]) == 0
    )
    assert "not honoured: use_diagonal = True" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PILOT | {"model_name": "coil"}, "'coil', but we have"),
        (PILOT | {"backbone_type": "mine.py:Net"}, "we have ViT-B and ResNets"),
        (PILOT | {"epochs": "many"}, "--epochs cannot be"),
        ([PILOT], "one object"),
    ],
)
def test_wrong_pilot_configuration(tmp_path, content, message):
    with pytest.raises(ExperimentError, match=message):
        load_preset(pilot(tmp_path, content))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), classes=6, train=4, test=2)


TOY = {"scale": "small", "backbone": "vit2", "image_size": 8, "progress": False}


@pytest.mark.parametrize(
    ("table", "count"),
    [
        *{1: 15, 2: 36, 3: 30, 5: 9, 6: 6, 7: 8, 8: 6, 9: 3, 10: 6, 11: 5}.items(),
        *dict.fromkeys(("cflat", "cflat-5", "cflat-20"), 12).items(),
    ],
)
@pytest.mark.usefixtures("nothing_timed")
def test_each_table_is_a_grid(table, count, images, tmp_path):
    assert len(entries("tables.toml")) == 13
    if table == 9:
        images = write_folder(tmp_path / "only", classes=6, train=2, test=1).parent
    options = TOY | {"backbone": "vit-micro", "data": {"cifar100": images, "domainnet": images}}
    assert len(reproduce(table, dry_run=True, **options).planned) == count


@pytest.mark.slow
def test_small_table_is_no_reproduction(images, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["reproduce", "table1", "--data", f"cub={images}", "--datasets=cub,objectnet"]
    words += ["--methods=ease", "--optimizers=vanilla", "--scale=small", "--backbone=vit2"]
    assert main([*words, "--image-size=8"]) == 0
    printed = capsys.readouterr().out
    assert "NO REPRODUCTION" in printed and "objectnet is skipped" in printed
    table = comparison_tables(Comparison.load("runs/table1-small"))[0]
    (row,) = table.rows
    assert (row[0], row[2]) == ("cub-ease-authors/vanilla *", "89.16")
    assert "Avg − paper" not in table.head
    assert "89.16" in (tmp_path / "runs/table1-small/report/tables.tex").read_text("utf-8")

    monkeypatch.setattr(Preset, "is_kept", lambda *_: True)
    again = reproduce(
        "1",
        data=images,
        out="runs/table1-small",
        datasets="cub",
        methods="ease",
        optimizers="vanilla",
        **TOY,
    )
    (row,), (results,) = comparison_tables(again)[0].rows, *again.runs.values()
    assert float(row[3]) == pytest.approx(results.avg - 89.16, abs=0.0051)


@pytest.mark.slow
def test_memory_table_gives_each_run_a_process(images, monkeypatch):
    monkeypatch.setitem(entries("tables.toml")["table7"], "presets", ["cifar100-icarl-resnet18"])
    options = TOY | {"backbone": Small(), "optimizers": "cflat"}
    held = np.ones(2**30, np.uint8)
    found = reproduce("table7", data=images, **options | {"max_classes": 3})
    (row,), ((results,),) = comparison_tables(found)[0].rows, found.runs.values()
    assert results.trained_parameters == 8 * 193 + 3 * 9
    assert row[1:3] == ["0.00", "11.17"] and 0 < float(row[5]) < held.nbytes / 2**30


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("table4", {}, "only settings"),
        ("table12", {}, "Choose one of"),
        ("table3", {"methods": "icarl"}, "has --methods l2p,ease"),
        ("table1", {"data": "here"}, "--data cifar100=DIR"),
        ("table1", {"data": {"cubb": "here"}}, "Did you mean cub"),
        ("table9", {}, "domainnet is skipped"),
    ],
)
def test_wrong_table(table, options, message):
    with pytest.raises(ExperimentError, match=message):
        reproduce(table, **options)


def test_accumulation_changes_nothing_but_rounding(tmp_path):
    """The 40 images of a task leave a last batch of one, so three parts are all padding."""
    options = SMALL | {"method": "finetune", "optimizer": "sam", "batch_size": 13, "rho": 0.5}
    for name, more in {"whole": {}, "parts": {"accumulate": 4}, "shards": {"shards": 2}}.items():
        run(out=tmp_path / name, **options, **more)
    whole, parts, shards = (losses(tmp_path / name) for name in ("whole", "parts", "shards"))
    assert parts == pytest.approx(whole, rel=1e-4) and shards != pytest.approx(whole, rel=1e-3)


@pytest.mark.parametrize(("optimizer", "cost"), [("sam", 1.25), ("cflat", 2)])
def test_share_is_billed_and_changes_nothing_at_a_radius_of_zero(optimizer, cost, tmp_path):
    options = SMALL | {"method": "finetune", "batch_size": 8, "epochs": 4}
    shared = run(out=tmp_path / "share", optimizer=optimizer, share=0.25, rho=0, **options)
    run(out=tmp_path / "plain", optimizer="vanilla", **options)
    assert shared.grad_evals_per_step == cost and shared.config["share"] == 0.25
    assert losses(tmp_path / "share") == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)


@pytest.mark.parametrize(("given", "beta"), [({"share": 0.25}, 0.8), ({"rho": "auto"}, "auto")])
def test_share_or_automatic_radius_alone_chooses_turbo(given, beta):
    options = {name: value for name, value in SMALL.items() if name != "optimizer"}
    results = run(**options | {"method": "finetune", "batch_size": 8} | given)
    assert (results.config["optimizer"], results.config["beta"]) == ("turbo", beta)
    assert results.reuse.steps == results.steps


def test_huge_radius_is_named(tmp_path):
    options = SMALL | {"method": "finetune", "optimizer": "sam", "batch_size": 8, "epochs": 4}
    usual, huge = (run(out=tmp_path / str(rho), rho=rho, **options) for rho in (0.01, 50))
    assert all("correction" in row for row in curves(tmp_path / "50") if "loss" in row)
    assert "--rho 50" in "".join(remarks(huge)) and "--rho" not in "".join(remarks(usual))


def test_adamw_decays_apart_from_the_gradient(tmp_path):
    options = SMALL | {"method": "finetune", "optimizer": "vanilla", "lr": 0.01}
    run(out=tmp_path / "ours", base_optimizer="adamw", weight_decay=0.5, **options)
    run(
        out=tmp_path / "own", base_optimizer=lambda lr: optax.adamw(lr, weight_decay=0.5), **options
    )
    assert losses(tmp_path / "ours") == pytest.approx(losses(tmp_path / "own"), rel=1e-4)


def test_newer_optimizers_in_a_comparison():
    names = "gsam,gam,msam,cflat-pp:level=0,sam:adaptive=true,steady"
    runs = compare(method="finetune", optimizers=names, **SMALL | {"epochs": 9}).runs.values()
    assert [r.grad_evals_per_step for (r,) in runs] == pytest.approx(
        [2, 4, 1, 4, 2, 4 / 3], abs=0.2
    )
    with pytest.raises(ExperimentError, match="For gam: `beta` must be between 0 and 1"):
        planned(optimizer="gam", beta="auto")
