"""A file of format version 2. `kept.plain` must go on returning what it holds."""

from pathlib import Path

import numpy as np
import pytest

import kept
import kerchive
from zoo.base import X

FILE = Path(__file__).parent / "v2" / "values.h5"
pytestmark = pytest.mark.only("torch")


def test_its_model_and_its_values_come_back():
    import jax

    assert kerchive.open(FILE).format_version == 2
    model = kerchive.load(FILE, run_code=True)
    expected = np.load(FILE.with_suffix(".npy"))
    np.testing.assert_allclose(model.predict_on_batch(X), expected, atol=1e-5)

    state = dict.fromkeys([*kept.plain(), "jax"])
    report = kerchive.restore(model, FILE, state=state)
    array = state.pop("jax")
    assert isinstance(array, jax.Array) and array.tolist() == [0, 1, 2]
    assert repr(state) == repr(report.metadata) == repr(kept.plain())
