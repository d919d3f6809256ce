"""Small runs of the methods, which their authors' PyTorch code has been given too.

Images, first weights and every random draw come from NumPy's legacy generator, whose stream never
changes. The files in references/ hold only for these inputs, so none of them may change.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from cflat_jax.backends import Devices, choose_backend
from cflat_jax.data.dataset import Split
from cflat_jax.data.feeds import HostFeed
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.stream import split_into_tasks
from cflat_jax.methods import METHODS
from cflat_jax.methods.ranpac import with_sums
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT
from cflat_jax.progress import Progress
from cflat_jax.training.inference import Reader
from cflat_jax.training.optimizers import OptimizerOptions
from cflat_jax.training.recipe import Recipe
from cflat_jax.training.trainer import Callbacks, Setup, Trainer

SIDE, PER_CLASS, HELD_OUT = 4, 6, 3
# Compilation takes nearly all the time, so a backbone has no more blocks than its method needs.
RESNET = ResNet((0,), (8,), projection=False)
VIT = ViT(width=16, depth=1, heads=2, mlp_size=64, patch_size=2)
TWO_BLOCKS = VIT.clone(depth=2)
# Tasks have several batches, most often with a short last one. The first has settings of its own.
RECIPE = {
    "batch_size": 8,
    "epochs": 2,
    "first_epochs": 2,
    "lr": 0.1,
    "weight_decay": 0.01,
    "first_weight_decay": 0.02,
    "schedule": "step",
    "milestones": (1,),
    "first_milestones": (),
}
ALIKE = {"first_weight_decay": 0.01, "first_milestones": (1,)}


@dataclasses.dataclass(frozen=True)
class Case:
    method: str
    backbone: Any
    learned: Callable[[Any, int], dict[str, Any]]
    """The parts of a state that are compared, given the number of classes so far."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    recipe: dict[str, Any] = dataclasses.field(default_factory=dict)
    sizes: tuple[int, ...] = (3, 2, 2)


def _rows(tree, seen):
    return [np.asarray(leaf)[:seen] for leaf in jax.tree.leaves(tree)]


def _network(network, seen):
    (backbone, head), stats = network
    return {"backbone": backbone, "statistics": stats, "head": _rows(head, seen)}


def _branches(network, seen, prefix=""):
    trunk, branches, head = network
    parts = {"trunk": trunk} | {f"branch {n}": branch for n, branch in enumerate(branches)}
    learned = {"head": _rows(head, seen)}
    for name, part in parts.items():
        learned |= {name: part.params, f"{name} statistics": part.stats} if part else {}
    return {prefix + name: tree for name, tree in learned.items()}


def _memory(state, seen):
    return {"exemplars": state.memory.exemplars, "means": _rows(state.memory.class_means, seen)}


def _rehearsal(state, seen):
    return _network(state.network, seen) | _memory(state, seen)


def _branching(state, seen):
    return _branches(state.network, seen) | _memory(state, seen)


def _foster(state, seen):
    return _branching(state, seen) | _branches(state.student, seen, "student ")


def _joint(state, seen):
    return _network(state.network, seen)


def _ewc(state, seen):
    backbone, head = state.importance
    importance = {"importance": jax.tree.leaves(backbone), "head importance": _rows(head, seen)}
    return _network(state.network, seen) | importance


def _derpp(state, seen):
    stored = {"exemplars": state.reservoir.images, "stored logits": state.logits}
    return _network(state.network, None) | stored


def _er_ace(state, seen):
    (backbone, head), stats = state.network
    network = {"backbone": backbone, "statistics": stats, "head": head.weight}
    return network | {"exemplars": state.reservoir.images}


def _anacp(state, seen):
    fitted = state.discriminant
    return {"projections": fitted.projections, "head": fitted.weights[:, :seen]}


def _slca(state, seen):
    covariances = state.factors[:seen] @ state.factors[:seen].swapaxes(1, 2)
    gaussians = {"means": state.means[:seen], "covariances": covariances}
    return _network(state.network, seen) | gaussians | {"aligned head": _rows(state.aligned, seen)}


def _coda(state, seen):
    return state.components._asdict() | {"head": state.head}


def _prompts(state, seen):
    return state.weights._asdict()


def _ranpac(state, seen):
    state = with_sums(state)
    sums = {"gram": state.gram, "class sums": state.class_sums}
    return state.adapters._asdict() | sums | {"head": _rows(state.weights, seen)}


def _ease(state, seen):
    prototypes = np.asarray(state.prototypes)[: len(state.adapters), :seen]
    return state.adapters[-1]._asdict() | {"prototypes": prototypes}


def _duct(state, seen):
    head = {"head": _rows(state.head.weight, seen), "scale": state.head.scale}
    return head | {"backbone": state.merged["params"], "means": _rows(state.class_means, seen)}


BUDGET, FIXED = {"memory": 15}, {"memory_per_class": 2}
BY_TASK = {"by_task": True}
ADAPTING = ALIKE | {"schedule": "cosine", "lr": 0.5}
PROMPTING = {"base_optimizer": "adam", "lr": 0.01, "schedule": "constant"}
PROMPTING |= {"weight_decay": 0, "first_weight_decay": 0}
VOTING = {"prompt_length": 2, "prompt_choice": "batch"}
CASES = {
    "icarl": Case("icarl", VIT, _rehearsal, BUDGET, {"lr": 0.02}),
    "l2p": Case("l2p", TWO_BLOCKS, _prompts, VOTING | {"pool_size": 6, "top_k": 2}, PROMPTING),
    # The third task has no expert of its own.
    "dualprompt": Case(
        "dualprompt", VIT.clone(depth=5), _prompts, VOTING | {"pool_size": 2}, PROMPTING
    ),
    "joint": Case("joint", RESNET, _joint),
    "lwf": Case("lwf", RESNET, _network),
    "ewc": Case("ewc", RESNET, _ewc),
    "wa": Case("wa", RESNET, _rehearsal, BUDGET),
    "derpp": Case(
        "derpp",
        RESNET,
        _derpp,
        {"memory": 12},
        ALIKE | {"momentum": 0, "milestone_factor": 0.2},
    ),
    "er-ace": Case(
        "er-ace",
        RESNET,
        _er_ace,
        {"memory": 12},
        {"momentum": 0, "weight_decay": 0, "first_weight_decay": 0, "schedule": "constant"},
    ),
    "fecam": Case("fecam", RESNET, lambda state, seen: {}),
    # With 24 random features, some regressions have fewer rows than that, and some more.
    "anacp": Case(
        "anacp",
        RESNET,
        _anacp,
        {"projection_size": 24, "samples_per_class": 5, "ridge": 0.5} | BY_TASK,
    ),
    "der": Case("der", RESNET, _branching, BUDGET),
    "foster": Case(
        "foster", RESNET, _foster, FIXED | {"compression_epochs": 3}, {"schedule": "cosine"}
    ),
    "memo-resnet": Case(
        "memo",
        RESNET.clone(depths=(1,)),
        _branching,
        BUDGET | {"weight_alignment": True},
        sizes=(3, 4),
    ),
    "memo-vit": Case(
        "memo", TWO_BLOCKS, _branching, FIXED | {"random_branch": True}, {"lr": 0.02}, sizes=(3, 4)
    ),
    "ranpac": Case(
        "ranpac",
        TWO_BLOCKS,
        _ranpac,
        {"adapter_size": 4, "projection_size": 24} | BY_TASK,
        ADAPTING,
    ),
    "ease": Case("ease", TWO_BLOCKS, _ease, {"adapter_size": 4}, ADAPTING),
    "duct": Case(
        "duct",
        VIT,
        _duct,
        {"backbone_lr_scale": 0.5, "retrain_epochs": 3},
        ALIKE | {"schedule": "constant", "lr": 0.3},
        sizes=(3, 3, 3),
    ),
    "slca": Case(
        "slca",
        VIT,
        _slca,
        {"backbone_lr_scale": 0.5, "alignment_epochs": 2, "reset_final_norm": True},
        ALIKE | {"lr": 0.01, "weight_decay": 5e-4, "first_weight_decay": 5e-4},
        sizes=(3, 3, 3),
    ),
    "coda-prompt": Case(
        "coda-prompt",
        VIT.clone(depth=5),
        _coda,
        {"pool_size": 6, "prompt_length": 4},
        {"base_optimizer": "adam", "lr": 0.01, "schedule": "quarter-cosine"}
        | {"epochs": 4, "first_epochs": 4, "weight_decay": 0, "first_weight_decay": 0},
    ),
}


def stream(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def images_of(case):
    """Training images, their labels, and held-out images. Each class has a pattern under noise."""
    # With these, no ReLU's input in training is within 5e-6 of 0, so rounding flips none.
    rng, classes = stream("images 0"), sum(case.sizes)
    labels = np.r_[np.repeat(np.arange(classes), PER_CLASS), 3 * np.arange(HELD_OUT) % classes]
    patterns, noise = (rng.randint(128, size=(n, SIDE, SIDE, 3)) for n in (classes, len(labels)))
    images = (patterns[labels] + noise).astype(np.uint8)
    return images[:-HELD_OUT], labels[:-HELD_OUT], images[-HELD_OUT:]


def first_variables(backbone):
    """No bias is 0 and no scale is 1, so that each matters."""

    def drawn(path, shape):
        values = stream("/".join(path)).standard_normal(shape)
        if path[-1] == "kernel":
            return values / np.sqrt(np.prod(shape[:-1]))
        return np.exp(0.2 * values) if path[-1] in ("scale", "var") else 0.2 * values

    shapes = jax.eval_shape(
        lambda: backbone.init(jax.random.key(0), jnp.zeros((1, SIDE, SIDE, 3), jnp.float32))
    )
    leaves = flatten_dict(shapes).items()
    return unflatten_dict({at: drawn(at, leaf.shape).astype(np.float32) for at, leaf in leaves})


def uniform(shape, low=0.0, high=1.0):
    """Whatever the key. A head with fewer rows gets the first of a larger one's."""
    return (low + (high - low) * stream("uniform").random_sample(shape)).astype(np.float32)


def normal(shape):
    return stream("normal").standard_normal(shape).astype(np.float32)


class Draws:
    """Stands in for every NumPy generator of a run."""

    def __init__(self):
        self.normal, self._slots = stream("components").normal, stream("slots")

    def permutation(self, indices):
        return stream("order").permutation(np.sort(indices))

    def choice(self, count, size, replace):
        return self._slots.choice(count, size, replace) if count else np.zeros(0, int)

    def integers(self, low, high):
        """The same bound gives the same number, however many are drawn at a time."""
        return low + (uniform(1000)[high] * (high - low)).astype(int)

    def random(self, shape):
        return np.zeros(shape)  # For augmentation, which is off.


@contextlib.contextmanager
def _fixed_draws():
    """The methods still scale what they draw, so their first weights are compared too."""
    draws = Draws()
    with (
        mock.patch.multiple(
            jax.random,
            uniform=lambda key, shape, dtype, *bounds: jnp.asarray(uniform(shape, *bounds)),
            normal=lambda key, shape, dtype: jnp.asarray(normal(shape)),
            permutation=lambda key, count: jnp.asarray(draws.permutation(np.arange(count))),
            bernoulli=lambda key, share, shape: share,  # Dropout then multiplies by 1.
        ),
        mock.patch.object(np.random, "default_rng", lambda seed: draws),
    ):
        yield


def vectors(learned, variables):
    """Each part as one vector. A backbone's has the change from its first values."""
    first = flatten_dict(variables["params"]) | flatten_dict(variables.get("batch_stats", {}))

    def leaves(tree):
        if not isinstance(tree, dict):
            return jax.tree.leaves(tree)
        return [np.asarray(leaf) - first[at] for at, leaf in sorted(flatten_dict(tree).items())]

    found = {name: [np.ravel(np.asarray(x)) for x in leaves(t)] for name, t in learned.items()}
    return {name: np.concatenate(parts) for name, parts in found.items() if parts}


def sketch(vector):
    """Its norm and four random projections. An error moves each by about the error's norm."""
    vector = vector.astype(np.float64)
    return [np.linalg.norm(vector), *stream("sketch").standard_normal((4, len(vector))) @ vector]


def run(case):
    """For each task: the losses by epoch, the held-out images' scores, and what was learned."""
    backend, quiet = choose_backend(Devices()), Progress(enabled=False)
    pipeline = Pipeline(image_size=SIDE, augment="none", mean=(0.5,) * 3, std=(0.25,) * 3)
    images, labels, held = images_of(case)
    recipe = Recipe(**RECIPE | case.recipe)
    tasks = split_into_tasks(sum(case.sizes), 0, case.sizes)
    train = Split.of(images, labels)
    # RanPAC shuffles by fingerprint, so these give it the order that its reference had.
    shuffled = [stream("order").permutation(train.between(t.start, t.stop)) for t in tasks]
    train = dataclasses.replace(train, fingerprints=np.argsort(np.concatenate(shuffled)))
    reader, held_out = (
        Reader(HostFeed(split, pipeline, backend.devices), recipe.batch_size, quiet)
        for split in (train, Split.of(held, np.zeros(HELD_OUT)))
    )
    kind = METHODS[case.method]
    backbone = case.backbone.clone(layers=backend.layers)
    method = kind(backbone, tasks, kind.options_type(**case.options))
    variables, plain = first_variables(case.backbone), OptimizerOptions(optimizer="vanilla")
    # No other test has this kind of key, so none shares a program that holds the fixed draws.
    key, results = jax.random.key(0, impl="unsafe_rbg"), []
    setup = Setup(len(tasks), reader, recipe, plain, backend, quiet)
    with _fixed_draws():
        state = method.init(jax.device_put(variables), key)
        for task in tasks:
            losses = []
            callbacks = Callbacks(lambda _, row, losses=losses: losses.append(row["loss"]))
            trainer = Trainer(task, setup, callbacks)
            state = method.learn(state, trainer, key)
            (batch,) = held_out.feed.in_order(np.arange(HELD_OUT), recipe.batch_size)
            scores = np.asarray(method.predict(state, batch, task).classifier)
            results.append(
                {"losses": losses, "scores": scores[:HELD_OUT, : task.stop]}
                | vectors(case.learned(state, task.stop), variables)
            )
    return results
