"""`--baseline`, and the sentence on Turbo against C-Flat, from the command to the report."""

import json
import shutil

import pytest

from cflat_jax.cli import main
from cflat_jax.experiment import Comparison, ExperimentError, compare, report
from cflat_jax.report.conclusions import conclusions
from tests.experiment.grid.test_grid import SMALL, rows
from tests.report.test_page import AWKWARD, Page

GRID = {"methods": "finetune,replay", "optimizers": "cflat,turbo:k-growth=0", "seeds": 2}
TURBO = "turbo:k_growth=0"
AGAINST_CFLAT = [f"finetune/{TURBO} − cflat", f"replay/{TURBO} − cflat"]
TOO_SHORT = "Turbo corrected no step, so it took 1 gradient a step where C-Flat took 4, "
"""These tasks end before Turbo's first refresh."""
UNTRAINED = "compare --method simplecil --max-classes 4 --train-per-class 5 --quiet"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("grid")
    compare(out=out, baseline="finetune", **GRID, **SMALL)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "grid")


def differences(*folders, **options):
    table = rows(report(*folders, **options).with_name("differences.csv"))
    return {row[""]: float(row["Avg"]) for row in table}


def test_report_remembers_the_baseline_and_takes_another(out):
    runs = Comparison.load(out).runs
    avg = {row: (first.avg + second.avg) / 2 for row, (first, second) in runs.items()}
    assert differences(out) == pytest.approx(
        {
            "replay/cflat − finetune/cflat": avg["replay/cflat"] - avg["finetune/cflat"],
            f"replay/{TURBO} − finetune/{TURBO}": avg[f"replay/{TURBO}"] - avg[f"finetune/{TURBO}"],
            AGAINST_CFLAT[0]: avg[f"finetune/{TURBO}"] - avg["finetune/cflat"],
            AGAINST_CFLAT[1]: avg[f"replay/{TURBO}"] - avg["replay/cflat"],
        },
        abs=0.0051,
    )
    assert main(["report", str(out), "--baseline", "cflat"]) == 0
    assert [row[""] for row in rows(out / "report/differences.csv")] == AGAINST_CFLAT


def test_resuming_keeps_or_changes_the_baseline_and_trains_nothing(out):
    def resumed(**options):
        trained = []
        assert compare(out=out, resume=True, callback=trained.append, **options, **SMALL) == before
        assert trained == []
        return json.loads((out / "compare.json").read_text())["options"].get("baseline")

    before = Comparison.load(out)
    assert resumed() == "finetune"
    assert resumed(baseline="turbo:k-growth=0") == TURBO
    assert resumed(baseline="none") is None
    assert resumed(baseline=("turbo", {"k_growth": 0})) == TURBO
    with pytest.raises(ExperimentError, match=f"Choose one of cflat, {TURBO}, finetune, replay"):
        resumed(baseline="turbo")
    assert resumed() == TURBO


def test_report_refuses_a_baseline_that_it_cannot_use(out):
    with pytest.raises(ExperimentError, match=f"Choose one of cflat, {TURBO}, finetune, replay"):
        report(out, baseline="vanilla")
    with pytest.raises(ExperimentError, match=f"Choose one of cflat, {TURBO}, replay"):
        report(out, baseline="finetune", by="nearest-mean")
    with pytest.raises(ExperimentError, match="Leave out --baseline"):
        report(out / "replay/cflat/seed-0", baseline="cflat")
    assert not list(out.rglob("index.html"))


def test_remembered_baseline_without_a_nearest_mean_gives_way(out):
    assert list(differences(out, by="nearest-mean")) == AGAINST_CFLAT[1:]


def test_merged_runs_are_paired_and_concluded(out, tmp_path):
    found = differences(out / "finetune", out / "replay", out=tmp_path / "all", baseline="replay")
    assert "finetune/cflat − replay/cflat" in found and "replay/turbo − cflat" in found
    last_line = (tmp_path / "all/tables.md").read_text("utf-8").splitlines()[-1]
    assert last_line.startswith(f"With Replay, {TOO_SHORT}") and last_line.endswith(" 2 seeds.")


def test_sentences_are_in_each_format_and_a_users_name_stays_text(out):
    saved = json.loads((out / "comparison.json").read_text())
    for arm in saved["arms"].values():
        arm["method"] = arm["method"].replace("replay", f"{AWKWARD[0]}\n{AWKWARD[2]}")
    (out / "comparison.json").write_text(json.dumps(saved))
    plain, awkward = conclusions(Comparison.load(out))
    page = Page(report(out).read_text("utf-8"))
    assert plain in page.text and awkward in page.text and "script" not in dict(page.tags)
    markdown = (out / "report/tables.md").read_text("utf-8")
    assert f"\n{plain}\n" in markdown and "<script>" not in markdown
    typeset = (out / "report/tables.tex").read_text("utf-8").splitlines()
    assert typeset[-3:] == [f"% {plain}", "", "% " + awkward.replace("\n", " ")]


@pytest.mark.usefixtures("nothing_timed")
def test_command_ends_with_the_sentence_and_shows_the_baseline(tmp_path, capsys):
    command = [*UNTRAINED.split(), "--out", str(tmp_path)]
    assert main([*command, "--dry-run"]) == 0
    assert "Turbo" not in capsys.readouterr().out
    for more in (["--baseline", "turbo"], ["--resume"]):
        assert main([*command, *more]) == 0
        printed = capsys.readouterr().out
        assert "vanilla − turbo" in printed
        assert printed.splitlines()[-1] == (
            "Turbo cannot be compared with C-Flat, because Turbo and C-Flat took no gradient steps."
        )


def test_users_own_method_is_a_baseline(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "from cflat_jax import extend\nclass Mine(extend.SimpleCIL): pass\n"
    (tmp_path / "my.py").write_text(code)
    command = UNTRAINED.replace("--method simplecil", "--methods simplecil,my.py:Mine")
    assert main([*command.split(), "--optimizers", "vanilla", "--baseline", "my.py:Mine"]) == 0
    assert "simplecil/vanilla − own:Mine/vanilla" in capsys.readouterr().out


@pytest.mark.slow
def test_bare_command_works_twice(tmp_path, monkeypatch, capsys):
    """It has fewer images and epochs here, and all else at its default."""
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert (
            main(["compare", "--max-classes", "4", "--train-per-class", "8", "--epochs", "1"]) == 0
        )
        last_line = capsys.readouterr().out.splitlines()[-1]
        assert last_line.startswith(TOO_SHORT)
    found = [list(Comparison.load(folder).runs) for folder in tmp_path.glob("runs/*")]
    assert found == [["vanilla", "cflat", "turbo"]] * 2
