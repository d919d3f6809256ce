"""Each method through five uneven tasks of easy data, watched from outside."""

import dataclasses
import functools
import itertools
from unittest import mock

import chex
import jax
import numpy as np
import onnxruntime
import optax
import pytest

from cflat_jax.data.stream import Task
from cflat_jax.experiment import export, load, predict, run
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.methods import METHODS
from cflat_jax.progress import Progress
from cflat_jax.storage import checkpoints
from cflat_jax.training.timer import CheckpointTimer
from cflat_jax.training.trainer import Trainer
from tests.images import write_folder
from tests.runs import saved_checksums

pytestmark = pytest.mark.slow
TASKS = tuple(Task(n, *span) for n, span in enumerate(itertools.pairwise([0, 5, 7, 10, 12, 16])))
COMMON = {"image_size": 8, "augment": "none", "batch_size": 16, "epochs": 10, "progress": False}
# Methods do not know their optimizer. Between them, these runs use most of the simpler ones.
CASES = {
    "simplecil": {},
    "fecam": {},
    "anacp": {"projection_size": 300, "ridge": 1, "samples_per_class": 20},
    "icarl": {"optimizer": "vanilla"},
    "memo": {"optimizer": "vanilla", "weight_alignment": True, "random_branch": True},
    "memo-resnet": {"optimizer": "vanilla", "backbone": "resnet4", "first_epochs": 10, "epochs": 4},
    "l2p": {
        "optimizer": "sam",
        "backbone": "vit-micro",
        "lr": 0.01,
        "top_k": 1,
        "prompt_length": 1,
    },
    "dualprompt": {"optimizer": "ae-sam", "backbone": "vit-micro", "lr": 0.01},
    "ranpac": {"optimizer": "ss-sam", "projection_size": 300},
    "ease": {"optimizer": "looksam"},
    "duct": {"optimizer": "vanilla"},
    "joint": {"optimizer": "msam", "backbone": "vit1", "restart_weights": True, "epochs": 3},
    "lwf": {"optimizer": "vanilla", "backbone": "vit1", "setting": "til"},
    "ewc": {"optimizer": "vanilla", "backbone": "vit1", "setting": "til", "feed": "host"},
    "wa": {"optimizer": "vanilla"},
    "derpp": {"optimizer": "gsam", "backbone": "vit1", "memory": 80, "feed": "host"},
    "er-ace": {"optimizer": "sam", "share": 0.25, "backbone": "vit1", "memory": 80},
    "der": {"optimizer": "vanilla", "backbone": "vit1", "epochs": 4},
    "foster": {"optimizer": "sam", "backbone": "vit1", "epochs": 4, "compression_epochs": 6},
    "slca": {"optimizer": "vanilla", "backbone": "vit1", "alignment_epochs": 2},
    "coda-prompt": {"optimizer": "vanilla", "backbone": "vit-micro", "lr": 0.01},
}


@dataclasses.dataclass
class Watched:
    results: object = None
    data: object = None
    out: object = None
    states: list = dataclasses.field(default_factory=list)
    """Before the first task, and after each."""
    fits: list = dataclasses.field(default_factory=list)
    """The trainer, the arguments and the result of each call of `fit`."""


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    data = write_folder(tmp_path_factory.mktemp("patterns"), classes=16, train=12, patterned=True)

    def watch(case, tasks=TASKS, **options):
        method, watched = case.removesuffix("-resnet"), Watched()
        learn, fit = METHODS[method].learn, Trainer.fit

        def watched_learn(self, state, trainer, key):
            watched.states = watched.states or [jax.device_get(state)]
            watched.states.append(learn(self, state, trainer, key))
            return watched.states[-1]

        def watched_fit(trainer, *args, **keywords):
            watched.fits.append((trainer, args, fit(trainer, *args, **keywords)))
            return watched.fits[-1][2]

        with (
            mock.patch("cflat_jax.data.stream.split_into_tasks", return_value=tasks),
            mock.patch.object(METHODS[method], "learn", watched_learn),
            mock.patch.object(Trainer, "fit", watched_fit),
        ):
            options = COMMON | {"backbone": "vit2"} | CASES[case] | options
            watched.data, watched.out = data, tmp_path_factory.mktemp(case)
            watched.plan = Planner(None, Progress(False)).plan(
                {n: v for n, v in options.items() if n not in ("progress", "checkpoints")}
                | {"data": data, "method": method}
            )
            watched.results = run(data=data, method=method, out=watched.out, **options)
        return watched

    return functools.cache(watch)


@pytest.mark.parametrize("case", CASES)
def test_learns_late_tasks_too(watch, case):
    """Chance is 6% at the end. The memory's quota of 20 exceeds the 12 images of a class."""
    results = watch(case).results
    assert results.task_sizes == [5, 2, 3, 2, 4]
    assert results.last >= 60
    assert min(row[-1] for row in results.accuracy_matrix) >= 50


@pytest.mark.parametrize("case", CASES)
def test_dry_run_knows_the_steps(watch, case):
    assert watch(case).plan.steps == watch(case).results.steps


@pytest.mark.parametrize("case", ["l2p", "dualprompt"])
def test_prompt_use_follows_the_keys(watch, case):
    state, plan = watch(case).states[-1], watch(case).plan
    images = np.array([plan.stream.test.image(i) for i in range(len(plan.stream.test))])
    mean, deviation = plan.config.pipeline.scaling
    queries = np.array(plan.backbone.module.apply(state.backbone, (images - mean) / deviation))
    keys = state.weights.keys / np.linalg.norm(state.weights.keys, axis=1, keepdims=True)
    count = plan.manifest.config.get("top_k", 1)
    chosen = np.argsort(-queries @ keys.T)[:, :count]
    expected = 100 * np.bincount(chosen.ravel(), minlength=10) / len(images)
    assert watch(case).results.prompt_use == pytest.approx(expected, abs=0.0051)


def test_ease_can_score_in_the_untouched_subspace_too(watch):
    """With all the weight there, it is SimpleCIL."""
    weighted = watch("ease", untouched_subspace=1e6).results
    assert weighted.accuracy_matrix == watch("simplecil").results.accuracy_matrix


@pytest.mark.parametrize("case", [c for c in CASES if c not in ("memo-resnet", "der", "slca")])
def test_one_class_tasks_stay_finite(watch, case, monkeypatch):
    monkeypatch.setattr(METHODS[case], "needs_rivals", False)  # Saved runs may have such tasks.
    tasks = (Task(0, 0, 1), Task(1, 1, 3), Task(2, 3, 4), Task(3, 4, 12), Task(4, 12, 16))
    state = watch(case, tasks, epochs=1, checkpoints=False).states[-1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    "case", ["simplecil", "l2p", "dualprompt", "coda-prompt", "ranpac", "ease"]
)
def test_frozen_backbone_stays_bit_identical(watch, case):
    states = watch(case).states
    chex.assert_trees_all_equal(states[0].backbone, states[-1].backbone)


ADAPTERS, HEAD = 2 * (2 * 48 * 64 + 64 + 48), 16 * 48


@pytest.mark.parametrize(
    ("case", "trained"),
    [
        ("l2p", 10 * 48 + 10 * 48 + HEAD + 16),
        ("dualprompt", (2 + 3 * 10) * 2 * 5 * 48 + 10 * 48 + HEAD + 16),
        ("ranpac", ADAPTERS + HEAD + 1),
        ("ease", ADAPTERS + HEAD + 1),
        ("memo", 18_960 + 96 + 5 * HEAD + 16 + 5 * 49),
        ("duct", HEAD + 1),
        ("coda-prompt", 20 * 5 * (8 + 2) * 48 + HEAD + 16),
    ],
)
def test_optimizer_sees_only_trained_parameters_and_no_images(watch, case, trained):
    """In the last phase, all that reads the images is frozen, so `prepare` has to have done it."""
    trainer, (objective, params, stats, frozen, indices, key), _ = watch(case).fits[-1]
    assert optax.tree.size(params) == trained
    if case not in ("memo", "duct"):  # Those train more in an earlier phase.
        assert watch(case).results.trained_parameters == trained
    batch = next(trainer.setup.reader.feed.in_order(indices, 16))
    prepared = jax.eval_shape(objective.prepare, frozen, batch, trainer.task)
    blind = batch._replace(images=None)
    assert (
        jax.eval_shape(objective.loss, params, stats, prepared, blind, trainer.task, key)[0].shape
        == ()
    )


@pytest.mark.parametrize("case", ["memo", "memo-resnet"])
def test_memo_copies_then_freezes_its_branches(watch, case):
    watched = watch(case)
    networks = [state.network for state in watched.states[1:]]
    chex.assert_trees_all_equal(networks[-1].branches, tuple(n.branches[-1] for n in networks))
    chex.assert_trees_all_equal(watched.fits[3][1][1].branch, networks[2].branches[-1].params)
    change = optax.tree.norm(optax.tree.sub(networks[0].trunk.params, networks[-1].trunk.params))
    assert (change > 0) == (case == "memo-resnet")


def test_ease_keeps_old_adapters_and_ranpac_trains_once(watch):
    states = watch("ease").states
    chex.assert_trees_all_equal(states[-1].adapters, tuple(s.adapters[-1] for s in states[1:]))
    assert all(adapters.up.any() for adapters in states[-1].adapters)
    assert len(watch("ranpac").fits) == 1 and not watch("simplecil").fits


def test_dualprompt_starts_each_expert_from_the_last(watch):
    watched = watch("dualprompt")
    start, previous, end = (
        watched.fits[2][1][1],
        watched.states[2].weights,
        watched.states[-1].weights,
    )
    np.testing.assert_array_equal(start.prompts.experts[2], previous.prompts.experts[1])
    np.testing.assert_array_equal(start.keys, previous.keys)
    np.testing.assert_array_equal(end.prompts.experts[1], previous.prompts.experts[1])


def test_duct_tunes_from_the_pretrained_weights_and_merges_a_quarter(watch):
    watched = watch("duct")
    origin, tunings = watched.states[0].pretrained["params"], watched.fits[::2]
    for _, arguments, _ in tunings:
        chex.assert_trees_all_equal(arguments[1][0], origin)
    tuned = [result[0][0] for _, _, result in tunings]
    expected = jax.tree.map(
        lambda o, *ts: o + 0.25 * sum(t - o for t in ts), origin, *jax.device_get(tuned)
    )
    chex.assert_trees_all_close(watched.states[-1].merged["params"], expected, atol=1e-6)
    assert optax.tree.norm(optax.tree.sub(expected, origin)) > 1e-3


@pytest.mark.parametrize("case", ["l2p", "dualprompt"])
@pytest.mark.parametrize("choice", ["image", "batch"])
def test_only_the_batch_vote_lets_other_images_sway_a_prediction(watch, case, choice):
    watched = watch(case)
    trainer, (objective, *_), _ = watched.fits[-1]
    method = objective.method
    method = dataclasses.replace(
        method, tasks=TASKS, options=method.options.model_copy(update={"prompt_choice": choice})
    )
    rows = np.array([[0] + [12 * c] * 15 for c in range(16)])
    batches = trainer.setup.reader.feed.in_order(rows.ravel(), 16)
    first_rows = [
        method.predict(watched.states[-1], batch, TASKS[-1]).classifier[0] for batch in batches
    ]
    assert (np.ptp(first_rows, axis=0).max() > 1e-4) == (choice == "batch")


def test_joint_restarts_on_all_images_so_far(watch):
    watched = watch("joint")
    _, (_, params, _, _, indices, _), _ = watched.fits[2]
    assert sorted(indices) == [*range(12 * 10)]
    chex.assert_trees_all_equal(params.backbone, watched.states[0].network.params.backbone)
    assert params.head.weight[:10].all()


def test_foster_compresses_with_the_plain_optimizer(watch):
    """Tasks have 4, 6, 8, 9 and 12 batches with the exemplars. SAM takes two gradients."""
    assert watch("foster").results.grad_evals == 2 * 4 * 39 + 6 * 35


def test_coda_prompt_trains_only_its_tasks_components(watch):
    second, last = (watch("coda-prompt").states[n].components for n in (2, -1))
    chex.assert_trees_all_equal(*jax.tree.map(lambda leaf: leaf[:40], (second, last)))
    assert not second.keys[40:].any() and last.keys.all()


@pytest.mark.parametrize("case", [case for case in CASES if "setting" not in CASES[case]])
def test_saved_model_predicts_what_the_run_measured(watch, case):
    watched = watch(case)
    files = sorted(watched.data.glob("test/*/*.png"))
    names = predict(watched.out, files)
    right = [name == file.parent.name for name, file in zip(names, files, strict=True)]
    assert round(100 * np.mean(right), 2) == watched.results.last


@pytest.mark.parametrize("case", CASES)
def test_saved_model_has_features_and_exports(watch, case, tmp_path):
    model, files = load(watch(case).out), sorted(watch(case).data.glob("test/*/000.png"))
    assert len(np.unique(model.features(files), axis=0)) == len(files)
    program = jax.export.deserialize(bytearray(export(model, tmp_path).read_bytes()))
    np.testing.assert_allclose(
        program.call(model.preprocess(files)), model.scores(files), atol=1e-4
    )
    session = onnxruntime.InferenceSession(export(model, tmp_path, format="onnx"))
    (scores,) = session.run(None, {"inputs": model.preprocess(files)})
    np.testing.assert_allclose(scores, model.scores(files), atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_run_stopped_within_a_task_resumes_to_the_same_bits(watch, case, tmp_path):
    """DUCT and FOSTER stop in their second phase, and RanPAC in the only task that it trains."""
    whole, save = watch(case), checkpoints.save
    stops = {"ranpac": (0, 1, 4), "duct": (3, 2, 25), "foster": (3, 2, 40)}
    stops |= dict.fromkeys(("simplecil", "fecam", "anacp"), (3, 0, 4))
    stop_task, stop_phases, stop_step = stops.get(case, (3, 1, 4))

    def is_due(timer):
        steps.append(tasks_done[-1])
        return steps.count(stop_task) == stop_step

    def save_then_stop(out, history, state, phases, **keywords):
        save(out, history, state, phases, **keywords)
        tasks_done.append(len(history.stages))
        if (len(history.stages), len(phases)) == (stop_task, stop_phases):
            raise KeyboardInterrupt

    steps, tasks_done = [], [0]
    with mock.patch("cflat_jax.data.stream.split_into_tasks", return_value=TASKS):
        with (
            mock.patch.object(CheckpointTimer, "is_due", is_due),
            mock.patch("cflat_jax.training.loop.CHUNK_SECONDS", 0),
            mock.patch.object(checkpoints, "save", save_then_stop),
            pytest.raises(KeyboardInterrupt),
        ):
            run(**whole.results.config, out=tmp_path, progress=False)
        resumed = run(out=tmp_path, resume=True, progress=False)
    assert resumed.accuracy_matrix == whole.results.accuracy_matrix
    assert resumed.grad_evals == whole.results.grad_evals
    assert saved_checksums(tmp_path) == saved_checksums(whole.out)
