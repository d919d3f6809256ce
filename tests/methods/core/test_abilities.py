"""A method has an ability if it defines its members, whatever it derives from."""

import numpy as np
import pytest

from cflat_jax import extend
from cflat_jax.experiment import ExperimentError
from cflat_jax.methods.core.abilities import its


class Keeper(extend.Method):
    learns_later = "new classes"
    init = learn = predict = None

    def kept_images(self, state):
        return np.array(state)


def test_what_a_method_defines_is_used_and_the_rest_has_defaults():
    method = Keeper(None, (), None)
    assert its(method, extend.KeepsImages).kept_images([4, 2]).tolist() == [4, 2]
    assert its(Keeper, extend.LearnsLater).learns_later == "new classes"
    assert its(Keeper, extend.LearnsOnline).learns_online is None
    assert its(method, extend.Forgets).forgets_exactly(None, 0) is False
    with pytest.raises(ExperimentError, match="Keeper cannot give up images"):
        its(method, extend.KeepsImages).without_images(None, np.ones(2, bool))
