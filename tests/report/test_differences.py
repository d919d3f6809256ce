"""Paired differences, and the sentence on Turbo against C-Flat, from results that are made up."""

import math

import pytest

from cflat_jax.diagnostics import ReuseSummary, TermSummary
from cflat_jax.report.comparisons import comparison_tables
from cflat_jax.report.conclusions import conclusions
from cflat_jax.report.tables import remarks
from cflat_jax.storage.results import Arm, Comparison, Failure, Results, Trial


def result(avg, seed, gradients, speed, order_seed=0, **fields):
    config = {"setting": "cil", "method": "replay", "backbone": "resnet8", "optimizer": "sam"}
    made_up = {
        "avg": avg,
        "last": avg,
        "forgetting": 0,
        "stage_accuracy": [avg],
        "accuracy_matrix": [[avg]],
        "nearest_mean": None,
        "class_order": [0, 1],
        "class_names": ["a", "b"],
        "task_sizes": [2],
        "grad_evals_per_step": gradients,
        "images_per_second": speed,
        "images": 1000,
        "steps": 100,
        "grad_evals": round(100 * gradients),
        "train_seconds": 1,
        "compile_seconds": 1,
        "config": config | {"data": "digits", "seed": seed, "order_seed": order_seed},
        "versions": {},
        "device": "cpu",
    }
    return Results(**made_up | fields)


def runs(*avgs, gradients=1.2, speed=260, **fields):
    """One for each seed, of which None leaves one out."""
    finished = {seed: avg for seed, avg in enumerate(avgs) if avg is not None}
    return [result(avg, seed, gradients, speed, **fields) for seed, avg in finished.items()]


def cflat_runs(*avgs, **fields):
    return runs(*avgs, gradients=4, speed=100, **fields)


def comparison_of(rows, **fields):
    parts = {row: row.rpartition("/") for row in rows}
    arms = {row: Arm(method=m, optimizer=o, folders=[]) for row, (m, _, o) in parts.items()}
    return Comparison(runs=rows, arms=arms, **fields)


def differences(comparison, baseline=None):
    """Returns the gradients and the Avg of each row of that table."""
    tables = comparison_tables(comparison, baseline=baseline)
    rows = [row for table in tables if table.name == "differences" for row in table.rows]
    assert len({row[0] for row in rows}) == len(rows)
    return {row[0]: tuple(row[1:3]) for row in rows}


CFLAT = cflat_runs(80, 70, 90)
COSTS = "Turbo took 1.2 gradients a step where C-Flat took 4, trained 2.6 times as fast"


@pytest.mark.parametrize(
    ("avgs", "accuracy"),
    [
        # Gaps of m − 1, m and m + 1 have a margin of 4.303 / √3 = 2.48, however far apart the
        # seeds are.
        ((78.6, 69.6, 90.6), "was 0.4 points lower, which is within the noise of 3 seeds"),
        ((76.6, 67.6, 88.6), "was 2.4 points lower, which is within the noise of 3 seeds"),
        ((76.4, 67.4, 88.4), "was 2.6 points lower, which is beyond the noise of 3 seeds"),
        ((83, 74, 95), "was 4.0 points higher, which is beyond the noise of 3 seeds"),
        ((79.03, 70.03, 91.03), "was 0.03 points higher, which is within the noise of 3 seeds"),
        ((79, 70, 91), "was the same, which is within the noise of 3 seeds"),
        ((math.nan, 70, 90), "could not be measured"),
    ],
)
def test_sentence_judges_accuracy_in_pairs(avgs, accuracy):
    found = conclusions(comparison_of({"cflat": CFLAT, "turbo": runs(*avgs)}))
    assert found == [f"{COSTS}, and its average accuracy {accuracy}."]


@pytest.mark.parametrize(
    ("turbo", "clause"),
    [
        ({"speed": 75}, ", trained 25% more slowly, "),
        ({"speed": 97}, ", trained about as fast, "),
        ({"speed": 104}, ", trained about as fast, "),
        ({"speed": 110}, ", trained 1.1 times as fast, "),
        ({"device": "gpu"}, ", cannot be compared in speed because it ran on other devices, "),
        ({"gradients": 1}, "Turbo took 1 gradient a step where C-Flat took 4, "),
        ({"gradients": 1.034}, "Turbo took 1.03 gradients a step where C-Flat took 4, "),
    ],
)
def test_sentence_gives_the_costs(turbo, clause):
    (found,) = conclusions(comparison_of({"cflat": CFLAT, "turbo": runs(80, 70, 90, **turbo)}))
    assert clause in found


def test_one_seed_is_paired_but_says_nothing_of_noise():
    comparison = comparison_of({"cflat": cflat_runs(80), "turbo": runs(71)})
    assert differences(comparison) == {"turbo − cflat": ("0.30×", "-9.00")}
    (found,) = conclusions(comparison)
    assert found.endswith("9.0 points lower, though one seed cannot show whether that is chance.")


def test_noise_is_over_class_orders_if_there_are_several():
    """The orders' mean gaps are 2 and 3, so the margin is 6.35. Over four seeds it is 0.92."""
    cflat = cflat_runs(80, 80) + cflat_runs(70, 70, order_seed=1)
    turbo = runs(82, 82) + runs(73, 73, order_seed=1)
    (found,) = conclusions(comparison_of({"cflat": cflat, "turbo": turbo}))
    assert found.endswith("2.5 points higher, which is within the noise of 2 class orders.")


def test_failed_run_and_its_partner_count_for_nothing():
    cflat = [result(10, seed=0, gradients=9, speed=9000), *cflat_runs(None, 70, 90)]
    failures = [Failure(arm=arm, run=f"{arm}/seed-0", message="") for arm in ("turbo", "sam")]
    rows = {"cflat": cflat, "turbo": runs(None, 71, 93), "sam": []}
    assert conclusions(comparison_of(rows, failures=failures)) == [
        f"{COSTS}, and its average accuracy was 2.0 points higher, which is within the noise of "
        "2 seeds; this leaves out 1 failed run and 1 run without a partner."
    ]


@pytest.mark.parametrize(
    ("cflat", "turbo", "reason"),
    [
        (CFLAT, [], "no seed has a finished run of both"),
        (cflat_runs(80), runs(None, 80), "no seed has a finished run of both"),
        (cflat_runs(80, steps=0), runs(80, steps=0), "Turbo and C-Flat took no gradient steps"),
    ],
)
def test_sentence_says_why_there_is_nothing_to_compare(cflat, turbo, reason):
    found = conclusions(comparison_of({"cflat": cflat, "turbo": turbo}))
    assert found == [f"Turbo cannot be compared with C-Flat, because {reason}."]


def test_collapse_is_not_taken_for_noise():
    turbo = runs(80, 70) + runs(None, None, 48, final_loss=[99])
    (found,) = conclusions(comparison_of({"cflat": CFLAT, "turbo": turbo}))
    assert found.endswith("14.0 points lower, but training collapsed in 1 of 3 runs of Turbo.")


def test_each_method_has_its_sentence_and_a_sweep_is_named():
    rows = {"lwf/cflat": cflat_runs(50), "lwf/turbo": runs(40)}
    rows |= {"icarl/cflat": cflat_runs(80), "icarl/turbo": runs(90)}
    trials = [Trial(optimizer="icarl/turbo", setting={"k": 2}, runs=[])]
    first, second = conclusions(comparison_of(rows, trials=trials), by="nearest-mean")
    accuracy = f"{COSTS}, and its average accuracy by the nearest mean was 10.0 points"
    assert first.startswith(f"With LwF, {accuracy} lower")
    assert second.startswith(f"With iCaRL and the settings that the sweep chose, {accuracy} higher")


def test_variant_of_turbo_meets_the_most_similar_cflat():
    rows = {"vanilla": runs(50, gradients=1), "cflat:rho=0.2": cflat_runs(60)}
    rows |= {"cflat": cflat_runs(70), "turbo:beta=auto": runs(71), "turbo:k=9:rho=0.2": runs(62)}
    found = differences(comparison_of(rows))
    assert {row: avg for row, (_, avg) in found.items() if "− cflat" in row} == {
        "turbo:beta=auto − cflat": "+1.00",
        "turbo:k=9:rho=0.2 − cflat:rho=0.2": "+2.00",
    }
    first, second = conclusions(comparison_of(rows))
    assert first.startswith("Turbo (β = auto) took 1.2 gradients a step where C-Flat took 4,")
    assert second.startswith("Turbo (k = 9, ρ = 0.2) took 1.2 gradients a step where C-Flat (ρ =")


@pytest.mark.parametrize(
    "rows", ["vanilla turbo", "cflat steady", "cflat-pp turbo", "lwf/cflat wa/turbo"]
)
def test_without_both_one_seed_has_no_pairs_and_no_sentence(rows):
    comparison = comparison_of({row: runs(80) for row in rows.split()})
    assert conclusions(comparison) == [] and differences(comparison) == {}


GRID = {"lwf/sam": runs(52, gradients=2), "lwf/vanilla": runs(50, gradients=1)}
GRID |= {"wa/sam": runs(77, gradients=2), "wa/vanilla": runs(70, gradients=1)}


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        (
            "sam",
            {"lwf/vanilla − sam": ("0.50×", "-2.00"), "wa/vanilla − sam": ("0.50×", "-7.00")},
        ),
        (
            "wa",
            {
                "lwf/sam − wa/sam": ("1.00×", "-25.00"),
                "lwf/vanilla − wa/vanilla": ("1.00×", "-20.00"),
            },
        ),
    ],
)
def test_baseline_replaces_the_optimizer_or_the_method(baseline, expected):
    assert differences(comparison_of(GRID), baseline) == expected


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        (None, ["cflat − vanilla", "turbo − vanilla", "turbo − cflat", "turbo − control"]),
        ("cflat", ["turbo − cflat", "turbo − control", "vanilla − cflat"]),
        ("turbo", ["cflat − turbo", "turbo − cflat", "turbo − control", "vanilla − turbo"]),
    ],
)
def test_turbo_meets_cflat_and_its_control_with_any_baseline(baseline, expected):
    rows = {"cflat": CFLAT, "turbo": runs(83, 74, 95), "vanilla": runs(1, 2, 3, gradients=1)}
    found = differences(comparison_of(rows, controls={"turbo": runs(4, 5, 6)}), baseline)
    assert list(found) == expected
    assert found["turbo − cflat"] == ("0.30×", "+4.00 [+1.52, +6.48]")


@pytest.mark.parametrize("rate", [0, 0.01])
def test_turbo_that_corrected_no_step_is_not_praised_for_its_speed_alone(rate):
    never = TermSummary(0, 0, 0, 0, None, None)
    reuse = ReuseSummary(100, never, TermSummary(rate, rate, 0, 0, None, None))
    turbo = runs(80, 70, 90, gradients=1, reuse=reuse)
    turbo[0].config["beta"] = 0.8
    (sentence,) = conclusions(comparison_of({"cflat": CFLAT, "turbo": turbo}))
    assert sentence.startswith("Turbo corrected no step, so it took 1 gradient") == (rate == 0)
    assert ("corrected no step" in "".join(remarks(turbo[0]))) == (rate == 0)
