"""Each mistake that can be detected gets a message that says what to do."""

import jax
import jax.numpy as jnp
import optax
import pytest

import cflat_jax
from tests.optim.problems import early_turbo, every_optimizer, update

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(3)}


def identity(params):
    return params


@every_optimizer
def test_missing_arguments(make):
    tx = make()
    state = tx.init(PARAMS)
    with pytest.raises(ValueError, match=r"`params` is missing.*tx\.update"):
        tx.update(PARAMS, state, grad_fn=identity)
    with pytest.raises(ValueError, match=r"`grad_fn` is missing.*tx\.update"):
        tx.update(PARAMS, state, PARAMS, value_fn=optax.tree.sum)


@pytest.mark.parametrize(
    ("task", "message"),
    [(None, "`task` is missing"), (-1, "from 0"), (1.0, "integer"), (jnp.arange(2), "one integer")],
)
def test_wrong_task(task, message):
    tx = cflat_jax.cflat_turbo(num_tasks=3)
    with pytest.raises(ValueError, match=message):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, grad_fn=identity, task=task)


@pytest.mark.parametrize("wrap", [identity, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("grad_fn", "message"),
    [
        (jax.value_and_grad(optax.tree.sum), "without a loss"),
        (lambda p: {"a": p["a"]}, "tree structure of `params`"),
        (lambda p: p | {"b": None}, "tree structure of `params`"),
        (lambda p: p | {"b": p["b"][:1]}, r"\['b'\] has shape \(1,\) instead of \(3,\)"),
    ],
)
def test_grad_fn_with_the_wrong_tree(wrap, grad_fn, message):
    tx = early_turbo()
    with pytest.raises(ValueError, match=f"result of `grad_fn`.*{message}"):
        wrap(lambda p: tx.update(p, tx.init(p), p, grad_fn=grad_fn))(PARAMS)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.masked(tx, {"a": True, "b": False}),
        lambda tx: optax.partition({0: tx, 1: optax.sgd(1.0)}, {"a": 0, "b": 1}),
        lambda tx: optax.selective_transform(tx, freeze_mask={"a": True, "b": False}),
    ],
    ids=["masked", "partition", "selective_transform"],
)
def test_inside_a_masking_wrapper(wrap):
    with pytest.raises(ValueError, match=r"MaskedNode.*`mask`"):
        wrap(cflat_jax.cflat_turbo()).init(PARAMS)


@pytest.mark.parametrize(
    "mask",
    [
        {"a": True},
        {"a": True, "b": jnp.ones(3, bool)},
        {"a": "frozen", "b": "train"},
        {"a": 0, "b": 1},
        {"a": None, "b": True},
    ],
)
def test_wrong_mask(mask):
    with pytest.raises(ValueError, match="`mask` must be a tree of Python booleans"):
        cflat_jax.sam(mask=mask).init(PARAMS)


@pytest.mark.parametrize("mask", [False, {"a": False, "b": False}, lambda _: False])
def test_mask_that_selects_nothing(mask):
    with pytest.raises(ValueError, match="selects no parameter"):
        cflat_jax.sam(mask=mask).init(PARAMS)


def test_leaves_that_cannot_be_perturbed():
    with pytest.raises(TypeError, match=r"params\['n'\] has dtype complex64.*`mask`"):
        cflat_jax.sam().init(PARAMS | {"n": jnp.ones(2, "complex64")})


@pytest.mark.parametrize("name", ["task_id", "Task"])
def test_task_under_another_name(name):
    tx = cflat_jax.sam()
    with pytest.warns(UserWarning, match=f"got `{name}`, but no `task`"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, grad_fn=identity, **{name: 1})


def test_state_of_other_parameters():
    tx = early_turbo()
    with pytest.raises(ValueError, match=r"does not fit `params`.*tx\.init"):
        update(tx, optax.tree.sum, PARAMS | {"b": jnp.ones(4)}, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *(("cflat_turbo", "rho", value) for value in (-0.1, float("nan"), float("inf"), "1", None)),
        *(("cflat_turbo", "k", value) for value in (0, 2.5, True)),
        ("cflat_turbo", "lam", -1),
        ("cflat_turbo", "lam", optax.constant_schedule(0.1)),
        ("cflat_turbo", "beta", -1),
        ("cflat_turbo", "k_growth", -1),
        ("cflat_turbo", "num_tasks", 0),
        ("cflat_turbo", "trigger", "none"),
        ("cflat_turbo", "trigger_decay", 1.0),
        ("cflat_turbo", "cache_decay", 1.0),
        ("cflat_turbo", "spread", "var"),
        ("cflat_turbo", "refresh", "always"),
        ("cflat_turbo", "rho_probe", -1),
        ("cflat", "rho", -1),
        ("cflat", "lam", -1),
        ("sam", "rho", jnp.ones(2)),
        ("looksam", "k", 0),
        ("looksam", "beta", -1),
        ("ae_sam", "trigger", float("nan")),
        ("ae_sam", "trigger_decay", -0.1),
        ("ss_sam", "probability", 1.5),
        ("ss_sam", "key", 0),
    ],
)
def test_hyperparameter_out_of_range(name, option, value):
    required = {"key": jax.random.key(0)} if name == "ss_sam" else {}
    with pytest.raises(ValueError, match=f"`{option}` must be .*, but got"):
        getattr(cflat_jax, name)(**required | {option: value})
