"""Files that a release wrote, and the programs that wrote them.

The tests here use the public API alone, so that no change inside the package needs one in them.
"""

from pathlib import Path

import numpy as np

V1, V2 = RELEASES = Path(__file__).parent / "v1", Path(__file__).parent / "v2"


def assert_close(found, expected, where="the outcome"):
    """Compare nested plain data. Floats get a tolerance, as CPUs round differently."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key, part in expected.items():
            assert_close(found[key], part, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, part in enumerate(expected):
            assert_close(found[index], part, f"{where}[{index}]")
    elif isinstance(expected, float):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=where)
    else:
        assert found == expected, where


def assert_resumed_exactly(reasons, confirmed, outcome, left_alone):
    """Compare a resumed run with one left alone. Its first step may differ on another CPU alone."""
    assert_close(outcome, left_alone)
    rounds_otherwise = outcome != left_alone and confirmed is False
    assert len(reasons) == rounds_otherwise, reasons


def assert_goes_on(model, source):
    """Compare a model's predictions, now and after a step, with those stored beside its source."""
    from zoo.base import X, Y

    expected = np.load(source.with_suffix(".npz"))
    np.testing.assert_allclose(model.predict_on_batch(X), expected["now"], atol=1e-5)
    model.train_on_batch(X, Y)
    np.testing.assert_allclose(model.predict_on_batch(X), expected["next"], atol=1e-4)
