import re

import numpy as np
import pytest

from cflat_jax.cli import main
from cflat_jax.config.presets import PaperData, Preset, built_in_presets, load_preset, override
from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import Results, run
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.methods import METHODS
from cflat_jax.progress import Progress
from tests.images import write_folder


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    root = tmp_path_factory.mktemp("domains")
    write_folder(root / "only", classes=2, train=2, test=1)
    return root


def toy(preset, data):
    deep = preset.options["method"] in ("dualprompt", "coda-prompt")
    backbone = "vit-micro" if deep else "vit1"
    sizes = {"image_size": 8, "increment": 2, "epochs": 1, "projection_size": 50}
    return sizes | {"data": data, "backbone": backbone, "retrain_epochs": 0}


def test_every_preset_plans_with_its_own_values(domains):
    planner = Planner(None, Progress(False))
    for preset in built_in_presets():
        config = planner.plan(toy(preset, domains), preset).manifest.config
        trains = preset.name not in ("cifar100-simplecil", "cifar100-ranpac-frozen")
        names = ("method", "lr", "rho") if trains else ("method", "mean", "std")
        if preset.options.get("online"):
            names = ("method", "lr", "momentum", "memory", "validation")
        assert all(np.array_equal(config[name], preset.options[name]) for name in names)


@pytest.mark.parametrize(
    ("name", "optimizer", "expected"),
    [
        ("cifar100-ease-reuse", "turbo", {"beta": 0.8, "trigger": None, "k": 5}),
        ("cifar100-ease", "looksam", {"beta": 0.8}),
        ("cifar100-ease", "steady", {"beta": "auto", "k": 9}),
        ("cifar100-ease", "gam", {"beta": 0.5}),
    ],
)
def test_papers_beta_holds_where_it_means_the_same(name, optimizer, expected, domains):
    preset = load_preset(name)
    plan = Planner(None, Progress(False)).plan(
        toy(preset, domains) | {"optimizer": optimizer}, preset
    )
    assert {option: plan.manifest.config[option] for option in expected} == expected


ONE_FOR_EACH_METHOD = {preset.options["method"]: preset for preset in built_in_presets()[::-1]}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["memo", "l2p", "derpp"])
def test_preset_takes_a_turbo_step_at_toy_size(method, domains):
    """These have the three kinds of objective: with branches, with prompts and with extras."""
    preset = ONE_FOR_EACH_METHOD[method]
    options = toy(preset, domains) | {"plain_first_task": False, "k": 1}
    results = run(preset=preset.name, progress=False, **options)
    assert (results.steps, results.grad_evals) == (1, 4)
    assert results.preset == preset.name and results.paper is None


def test_only_these_methods_lack_a_preset():
    without = {"finetune", "probe", "fecam", "anacp"}
    assert METHODS.keys() - ONE_FOR_EACH_METHOD.keys() == without


@pytest.mark.parametrize(
    ("name", "settings", "figures"),
    [
        ("cifar100-icarl", (20, 1e-3, 32, 0.1), [79.82, 68.54]),
        ("cifar100-memo", (20, 1e-3, 32, 0.1), [83.02, 75.76]),
        ("cifar100-l2p", (5, 2e-3, 16, 0.02), [89.78, 84.69]),
        ("cifar100-ranpac", (5, 1e-2, 16, 0.05), [94.45, 90.74]),
        ("cifar100-ease", (5, 2.5e-3, 16, 0.05), [92.36, 87.96]),
    ],
)
def test_tables_1_and_4(name, settings, figures):
    preset, names = load_preset(name), ("epochs", "lr", "batch_size", "rho")
    assert tuple(preset.options[option] for option in names) == settings
    assert {preset.origins[option] for option in names} == {"paper"}
    assert preset.origins["weight_decay"] == "inferred"
    assert preset.figures["turbo"] == figures


def test_papers_figures_are_only_for_the_papers_experiment():
    preset = load_preset("cifar100-l2p")
    assert preset.options["prompt_choice"] == "batch"

    def data(sizes=(50_000, 10_000), name="aquarium_fish", **more):
        splits = (Split.of([], np.arange(size) % 100) for size in sizes)
        return Dataset((name, *map(str, range(99))), *splits, **more)

    assert preset.is_kept({"data": "mine", "seed": 3, "optimizer": "sam", "epochs": 5}, data())
    assert not preset.is_kept({"epochs": 4}, data())
    assert not preset.is_kept({"max_classes": 100}, data())
    for other in (data(sizes=(5000, 1000)), data(name="n01532829"), data(was_split=True)):
        assert not preset.is_kept({}, other)


def test_summary_prints_the_papers_figure(domains, tmp_path, monkeypatch, capsys):
    options = {"method": "simplecil", "backbone": "vit-micro", "image_size": 8, "k": 5}
    data = PaperData(2, [len([*domains.glob(f"*/{s}/*/*")]) for s in ("train", "test")])
    preset = Preset("toy", options, data=data, figures={"turbo": [12.34, np.nan]})
    monkeypatch.setattr("cflat_jax.experiment.planning.planner.load_preset", lambda _: preset)
    assert main(["run", "--preset", "toy", "--data", str(domains), "--out", str(tmp_path)]) == 0
    assert "Published figures for turbo: Avg 12.34, Last not given" in capsys.readouterr().out
    assert np.isnan(Results.load(tmp_path).paper.last)


def test_an_option_displaces_its_relatives():
    preset = load_preset("cifar100-icarl-resnet18").options
    merged = override(preset, {"epochs": 2, "schedule": "cosine", "memory_per_class": 5})
    assert not merged.keys() & {"first_epochs", "milestones", "first_milestones", "memory"}
    assert merged["first_weight_decay"] == 5e-4


def test_own_files_build_on_presets_and_on_each_other(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "cub-ease"\nbatch-size = 8\nlr = 0.5\n')
    (tmp_path / "mine.toml").write_bytes(
        b'\xef\xbb\xbfextends = ["base.toml"]\r\n\r\nlr = 0.25\r\n'
    )
    mine = load_preset(tmp_path / "mine.toml")
    assert [mine.options[name] for name in ("method", "batch_size", "lr")] == ["ease", 8, 0.25]
    assert mine.origins["batch_size"] == "base.toml" and not mine.figures


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch = 3", "Did you mean epochs"),
        ("epochs = 0", "--epochs cannot be 0"),
        ("epochs = ", "not TOML"),
        ('extends = "cub-eas"', "Did you mean cub-ease"),
        ('extends = "mine.toml"', "extends itself"),
        ("format_version = 2", "Upgrade"),
        ('format_version = "1"', "bare whole number"),
        ('beta = "AUTO"', "a valid number, or auto"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_wrong_file(tmp_path, content, message):
    (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(ExperimentError, match=f"mine.toml.*{message}"):
        load_preset(tmp_path / "mine.toml")


def test_listing_covers_the_papers_tables(capsys):
    assert main(["presets"]) == 0
    tables = re.findall(r"  Tables? ([\d, ]+)", capsys.readouterr().out)
    assert set(re.findall(r"\d+", " ".join(tables))) == set(map(str, [1, 2, 3, *range(5, 12)]))
    assert main(["presets", "cifar100-ease"]) == 0
    assert re.search(r"paper +--lr 0.0025\n", capsys.readouterr().out)
