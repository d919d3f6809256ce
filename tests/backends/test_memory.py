"""What a run does when its step is too large for the device.

XLA's CPU compiler undoes a recomputation, so `benchmarks.kernels.check` measures what that saves.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cflat_jax.backends import Backend, Devices
from cflat_jax.errors import OutOfMemory
from cflat_jax.experiment import run
from tests.images import write_folder
from tests.runs import as_on_an_accelerator, losses

OPTIONS = {"backbone": "vit2", "image_size": 16, "epochs": 2, "feed": "host", "lr": 1e-3}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("patterns"), patterned=True)


def with_room(size):
    return mock.patch.object(Backend, "memory", return_value=size)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"method": "finetune", "optimizer": "cflat"},
        {"method": "ease", "optimizer": "vanilla"},
        {"method": "dualprompt", "optimizer": "vanilla", "backbone": "vit-micro"},
    ],
    ids=lambda options: options["method"],
)
def test_step_that_does_not_fit_recomputes_and_gives_the_same_result(
    options, data, tmp_path, capsys
):
    options = OPTIONS | options | {"data": data}
    compile_freely = Backend.compile

    def compile_if_recomputing(backend, lowered):
        if "rematted_computation" not in lowered.as_text(debug_info=True):
            raise OutOfMemory
        return compile_freely(backend, lowered)

    with as_on_an_accelerator():
        roomy = run(out=tmp_path / "roomy", **options)
        assert "forward twice" not in capsys.readouterr().err
        with mock.patch.object(Backend, "compile", compile_if_recomputing):
            tight = run(out=tmp_path / "tight", **options)
    assert "forward twice" in capsys.readouterr().err
    assert tight.accuracy_matrix == roomy.accuracy_matrix
    np.testing.assert_allclose(losses(tmp_path / "tight"), losses(tmp_path / "roomy"), rtol=1e-4)


def test_step_that_cannot_fit_either_way_is_refused(data, capsys):
    with with_room(2**10), pytest.raises(OutOfMemory, match="--accumulate"):
        run(data=data, backbone="vit1", image_size=8, optimizer="vanilla", feed="host")
    assert "forward twice" not in capsys.readouterr().err


@pytest.mark.parametrize(("held", "fits"), [(4, True), (6, True), (7, False)])
def test_what_lies_on_the_device_counts_but_the_arguments_only_once(held, fits):
    """The argument and the result take 4 MiB each, on a device of 10."""
    lowered = jax.jit(jnp.negative).lower(jax.ShapeDtypeStruct((2**20,), jnp.float32))
    device = mock.Mock(memory_stats=lambda: {"bytes_limit": 10 << 20, "bytes_in_use": held << 20})
    with mock.patch.object(Devices, "first", device):
        if fits:
            assert Backend().compile(lowered).out_info.shape == (2**20,)
        else:
            with pytest.raises(OutOfMemory, match="11 MiB of 10"):
                Backend().compile(lowered)


def test_compiler_that_refuses_for_lack_of_memory_is_understood():
    refusal = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in space hbm")
    with pytest.raises(OutOfMemory, match="hbm"):
        Backend().compile(mock.Mock(compile=mock.Mock(side_effect=refusal)))
