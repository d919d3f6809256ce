"""The programs of a GPU or TPU: lowered for those, and run on the devices at hand."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from cflat_jax.backends import Backend, Devices, FusedAttention, Layers, choose_backend, cuda
from cflat_jax.experiment import ExperimentError, compare, run
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.models.backbones import BUILT_IN
from cflat_jax.models.resnet import ResNet
from cflat_jax.progress import Progress
from cflat_jax.training.chunk import train_chunk
from tests.images import write_folder
from tests.runs import as_on_an_accelerator, losses

OPTIONS = {"image_size": 8, "epochs": 3, "augment": "none", "lr": 0.01, "progress": False}
OPTIONS["optimizer"] = "turbo"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("patterns"), patterned=True)


class Own(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(nn.Conv(4, (1, 1))(nn.Conv(4, (3, 3))(x)).mean((1, 2)))


class Lowered(Exception):
    pass


def training_program(platform, **options):
    def stop(*arguments):
        traced = train_chunk.trace(*arguments)
        raise Lowered(traced.lower(lowering_platforms=(platform,)).as_text())

    with (
        as_on_an_accelerator(platform.replace("cuda", "gpu")),
        jax.default_matmul_precision(None),  # As users have it.
        mock.patch("cflat_jax.training.loop.train_chunk", mock.Mock(lower=stop)),
        pytest.raises(Lowered) as caught,
    ):
        run(**OPTIONS | options)
    return str(caught.value)


def tuned_for_a_cpu(text):
    """Finds the barriers, apart from those on the optimizer's one flat vector."""
    return re.findall(r"optimization_barrier (?!\S+ : tensor<\d+xf32>$).*", text, re.M)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "precision", "backbone", "expected"),
    [
        ("cuda", "float32", "resnet4", "HIGHEST"),
        ("tpu", "float32", "vit2", "HIGHEST"),
        ("cuda", "float32", Own(), "HIGHEST"),
        ("tpu", "float32", Own(), "HIGHEST"),
        ("cuda", "tf32", "vit2", "HIGH"),
        ("tpu", "tf32", "resnet4", "HIGH"),
        ("cuda", "tf32", Own(), "HIGH"),
    ],
)
def test_every_product_asks_for_the_precision(platform, precision, backbone, expected, data):
    text = training_program(platform, data=data, backbone=backbone, precision=precision)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert len(products) > 20 and "stablehlo.case" in text
    assert {tuple(re.findall(r"HIGH(?:EST)?|DEFAULT", line)) for line in products} == {
        (expected, expected)
    }
    assert not tuned_for_a_cpu(text) and "bf16" not in text


@pytest.mark.parametrize("backbone", ["resnet4", Own()], ids=["built-in", "own"])
@pytest.mark.parametrize(
    ("options", "of_convolutions"),
    [({"optimizer": "vanilla"}, "HIGH"), ({}, "HIGH"), ({"rho": 0.01}, "HIGHEST")],
    ids=["vanilla", "turbo", "small-radius"],
)
def test_default_is_pytorchs_unless_the_radius_is_small(options, of_convolutions, backbone, data):
    text = training_program("cuda", data=data, backbone=backbone, **options)
    for operation, expected in (("dot_general", "HIGHEST"), ("convolution", of_convolutions)):
        lines = "".join(re.findall(rf"stablehlo\.{operation}.*", text))
        assert set(re.findall(r"HIGH(?:EST)?|DEFAULT", lines)) == {expected}


@pytest.mark.usefixtures("nothing_timed")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"optimizers": "vanilla,turbo"}, "pytorch"),
        ({"optimizers": "vanilla,turbo", "rho": 0.01}, "float32"),
        ({"optimizers": "vanilla,turbo:rho=0.01"}, "float32"),
        ({"optimizers": "vanilla,cflat", "sweep": "rho=0.1,0.01"}, "float32"),
        ({"optimizers": "vanilla,turbo:rho=0.01", "precision": "tf32"}, "tf32"),
    ],
)
def test_comparison_gives_all_its_runs_one_precision(options, expected, data):
    with mock.patch("cflat_jax.experiment.grid.driver.announce") as announce:
        compare(data=data, backbone="resnet4", dry_run=True, **options)
    assert {plan.config.backbone.precision for plan in announce.call_args[0][0]} == {expected}


def test_half_precision_names_no_algorithm_that_a_t4_lacks(data):
    text = training_program("cuda", data=data, backbone="vit1", precision="bfloat16")
    halves = re.findall(r"stablehlo\.dot_general.*bf16>, tensor<\w*bf16>\).*", text)
    assert halves and not re.search("algorithm|HIGH", "".join(halves))


def test_shards_do_without_cudnns_attention(data):
    options = {"data": data, "backbone": "vit1", "precision": "bfloat16"}
    with as_on_an_accelerator("gpu"):
        plans = [Planner(None, Progress(False)).plan(options | {"shards": n}) for n in (1, 2)]
    assert [type(plan.backend.layers) for plan in plans] == [FusedAttention, Layers]


def test_hosts_that_have_not_been_connected_are_refused(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(ExperimentError, match=r"one of 4 hosts.*--coordinator"):
        run(progress=False)


@pytest.mark.parametrize("out", ["gs://bucket/run", "s3://bucket", Path("gs://bucket/run")])
def test_address_of_a_bucket_is_refused(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ExperimentError, match="is an address"):
        run(out=out)
    assert not [*tmp_path.iterdir()]


def test_only_the_cpu_gets_its_tuning(data):
    assert tuned_for_a_cpu(training_program("cpu", data=data, backbone="resnet4"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "method"),
    [("resnet4", "icarl"), ("bottlenecks", "finetune"), ("vit2", "l2p"), ("vit2", "ease")],
)
def test_accelerators_model_trains_as_the_cpus(backbone, method, data, tmp_path, monkeypatch):
    deep = ResNet((1, 1), (16, 32), projection=True, bottleneck=True)
    monkeypatch.setitem(BUILT_IN, "bottlenecks", deep)
    options = OPTIONS | {
        "data": data,
        "backbone": backbone,
        "method": method,
        "optimizer": "vanilla",
    }
    options |= {"stem": "imagenet"} if backbone == "bottlenecks" else {}
    found = []
    for platform in ("cpu", "gpu"):
        with as_on_an_accelerator(platform):
            found.append(run(out=tmp_path / platform, **options).accuracy_matrix)
    assert found[0] == found[1] and losses(tmp_path / "gpu")[2] < losses(tmp_path / "gpu")[0]
    np.testing.assert_allclose(losses(tmp_path / "gpu"), losses(tmp_path / "cpu"), rtol=1e-3)


def test_attention_is_fused_on_one_gpu_unless_it_is_differentiated_twice():
    several = Devices(jax.sharding.Mesh(jax.devices("cpu"), ("batch",)))
    with as_on_an_accelerator("gpu"):
        assert choose_backend(Devices()).layers == FusedAttention()
        assert choose_backend(Devices(), is_transformed=True) == Backend()
        assert choose_backend(several) == Backend(several)


def attend(dtype):
    inputs = np.random.default_rng(0).normal(size=(3, 2, 5, 2, 8)).astype(dtype)
    cuda._works.cache_clear()
    with contextlib.ExitStack() as stack:
        stack.callback(cuda._works.cache_clear)
        return [
            jax.jit(lambda *x, a=a: a.attention(*x))(*inputs) for a in (FusedAttention(), Layers())
        ]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_kernel_that_passes_its_trial_is_used_for_bfloat16_alone(dtype, monkeypatch):
    monkeypatch.setattr(cuda, "_fused", lambda *inputs: Layers().attention(*inputs) * 1.02)
    assert np.array_equal(*attend(dtype)) == (dtype == jnp.float32)


@pytest.mark.parametrize(("queries", "keys"), [(197, 197), (4, 7), (6, 6)])
def test_kernel_gets_even_numbers_of_tokens_and_ignores_the_padding(queries, keys, monkeypatch):
    plain = jax.nn.dot_product_attention
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, n, 2, 8)).astype(np.float32) for n in (queries, keys, keys)]

    def kernel(query, key, value, implementation, **lengths):
        assert implementation == "cudnn" and query.shape[1] % 2 == key.shape[1] % 2 == 0
        return plain(query, key, value, **lengths)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    np.testing.assert_allclose(cuda._fused(*inputs), plain(*inputs), atol=1e-5)


def test_gradient_of_a_vit_with_197_tokens_lowers_to_cudnn(monkeypatch):
    """Only the card and the library's version are feigned. JAX's checks of the shapes are real."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda least: float(least) <= 8)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    monkeypatch.setattr(cuda, "_works", lambda *_: True)
    vit = BUILT_IN["vit-tiny"].clone(depth=2, dtype="bfloat16", layers=FusedAttention())
    images = jnp.zeros((2, 224, 224, 3))
    variables = jax.eval_shape(vit.init, jax.random.key(0), images)
    gradient = jax.jit(jax.grad(lambda variables: vit.apply(variables, images).sum()))
    text = gradient.trace(variables).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax" in text and "__cudnn$fmhaSoftmaxBackward" in text


@pytest.mark.parametrize(
    ("kernel", "reason"), [(lambda query, *_: query, "differs"), (lambda *_: 1 / 0, "by zero")]
)
def test_wrong_or_missing_kernel_is_left_out_with_a_warning(kernel, reason, monkeypatch):
    monkeypatch.setattr(cuda, "_fused", kernel)
    with pytest.warns(UserWarning, match=f"not fused.*{reason}"):
        np.testing.assert_array_equal(*attend(jnp.bfloat16))
