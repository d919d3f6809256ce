"""The methods against their authors' PyTorch code, from the same weights and on the same batches.

Each file in references/ has that code's numbers after every task, names its commit, and says where
it was adjusted to a difference that is meant. No number in them comes from this package.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.methods.reference_runs import CASES, run, sketch

# Of an array's largest number: 250 times float32's epsilon, for runs of up to 50 steps.
TOLERANCE = 3e-5


@pytest.mark.parametrize("name", CASES)
def test_a_method_learns_what_its_reference_does(name):
    reference = json.loads((Path(__file__).parent / "references" / f"{name}.json").read_text())
    for number, (ours, theirs) in enumerate(zip(run(CASES[name]), reference["tasks"], strict=True)):
        assert ours.keys() == theirs.keys()
        for part, expected in theirs.items():
            found = ours[part] if part in ("losses", "scores", "exemplars") else sketch(ours[part])
            limit = TOLERANCE * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(found, expected, 0, limit, err_msg=f"{part}, task {number}")
