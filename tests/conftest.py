import gc
import os
from pathlib import Path

import hypothesis
import jax
import psutil
import pytest
from jax.experimental.compilation_cache import compilation_cache

import tests.tiny  # noqa: F401
from cflat_jax.experiment import Planned
from cflat_jax.experiment.execution.estimating import Estimator

# Tracing makes many short-lived objects, and each full collection walks all of JAX's caches.
gc.set_threshold(100_000, 20, 100)

# XLA starts a busy thread for every core that it sees, so each worker keeps to its share.
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[worker :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or cores)

# The tests spend their time compiling small programs, so have XLA generate plainer machine code.
# One whole run, in a new process, does without this.
QUICK_COMPILATION = "--xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
if jax.__version_info__ == (0, 12, 1):  # An unknown flag would end the process.
    QUICK_COMPILATION += (
        " --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE --xla_cpu_use_new_xtile_lowering=false"
        " --xla_cpu_experimental_enable_tiling_propagation=false"
    )
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)

os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Lowering need not record its callers.
jax.config.update("jax_traceback_in_locations_limit", 0)

# Simulated devices for the sharding tests.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"  # It decides how sums are split, so children need it too.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_device", jax.devices()[0])  # Experiments would take all four.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=4,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # Shrinking would recompile.
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """All workers and their child processes share compiled programs, but not with the user."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "compiled"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # Collecting the tests has compiled without a folder.


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program takes several memory maps, of which Linux gives a process 65,530."""
    if psutil.LINUX and Path("/proc/self/maps").read_text().count("\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="module")
def optimised():
    """For tests that train long enough to repay proper compilation."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def nothing_timed(monkeypatch):
    """For tests that use a dry run only to see what is planned."""

    def sampled(self, plan, *_):
        return Planned("", plan.manifest.config["optimizer"], plan.steps)

    monkeypatch.setattr(Estimator, "_sampled", sampled)
