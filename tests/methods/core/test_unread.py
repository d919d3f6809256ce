"""A user's method that sets something which nothing reads is refused before it trains."""

import dataclasses
import functools

import pytest

from cflat_jax import extend
from cflat_jax.experiment import ExperimentError, run
from cflat_jax.methods.core.unread import refuse_unread
from tests.experiment.execution.test_online import TASKS


class OfAdapters(extend.AdapterObjective):
    pass


class OfAClassifier(extend.DistillationObjective):
    pass


class Misspelled(extend.AdapterObjective):
    def outputs_loss(self, *arguments):
        return 0


def returns_its_state(self, state, *_):
    return state


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (extend.SimpleCIL, {"objective_type": OfAdapters}, "`learn` trains nothing on that"),
        (
            extend.ICaRL,
            {"objective_type": OfAClassifier, "learn": returns_its_state},
            "`learn` trains nothing on that",
        ),
        (extend.RanPac, {"objective_type": OfAdapters}, "trains nothing without adapters"),
        (
            extend.Ease,
            {"objective_type": OfAClassifier},
            "Derive it from extend.Ease.objective_type",
        ),
        (extend.Ease, {"objective_type": Misspelled}, "`outputs_loss`.*Did you mean output_loss"),
        (extend.Ease, {"objectve_type": OfAdapters}, "Did you mean objective_type"),
        (extend.Ease, {"loss": returns_its_state}, "belongs in a subclass of the method's"),
        (extend.ICaRL, {"output_loss": returns_its_state}, "belongs in a subclass of the method's"),
        (extend.ICaRL, {"after_task": returns_its_state}, "sets `after_task`, which nothing reads"),
        (extend.ICaRL, {"lr": 0.1}, "Give an option's default in `recipe`"),
    ],
)
def test_what_nothing_reads_is_refused(base, members, message, tmp_path):
    mine = type("Mine", (base,), members | {"__module__": __name__})
    with pytest.raises(ExperimentError, match=message):
        run(**TASKS, method=mine, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def helper(method):
    return method.read_by_a_helper


@dataclasses.dataclass(frozen=True)
class Scaled(extend.DistillationObjective):
    scale: float = 2.0

    def output_loss(self, *arguments):
        return self.scale * super().output_loss(*arguments)


class Shared(extend.ICaRL):
    def for_another_subclass(self):
        pass


class Thorough(Shared):
    RATE = 0.1
    recipe = {"lr": RATE}  # noqa: RUF012
    objective_type = Scaled
    learns_online = "with tasks"
    read_by_a_helper = read_by_a_property = read_by_name = _private = 1

    @functools.cached_property
    def twice(self):
        return 2 * self.read_by_a_property

    def learn(self, state, trainer, key):
        assert helper(self) + self.twice + (lambda name="": getattr(self, "read_by_name", name))()
        return super().learn(state, trainer, key)

    def cross_validated(self, state):
        yield from ()


def test_all_that_is_read_is_accepted():
    refuse_unread(Thorough)
    with pytest.raises(ExperimentError, match="`unread`"):
        refuse_unread(type("More", (Thorough,), {"unread": 1}))
