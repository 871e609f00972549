"""Files of the release that hold code, stand-ins, or the state of two workers."""

import json
from importlib.util import find_spec

import numpy as np
import pytest

import flavours
import kerchive
from golden import V1, workers
from zoo.base import FLAVOUR, IS_KERAS3, X, Y, values


def test_stored_code_predicts_and_trains_without_its_module():
    path = V1 / "code" / ("keras3.h5" if IS_KERAS3 else "tf_keras.h5")
    expected = np.load(path.with_suffix(".npz"))
    assert find_spec("own_code") is None
    with pytest.raises(kerchive.TrustError):
        kerchive.load(path)

    model = kerchive.load(path, run_code=True)
    np.testing.assert_allclose(model.predict_on_batch(X), expected["now"], atol=1e-5)
    model.train_on_batch(X, Y)
    np.testing.assert_allclose(model.predict_on_batch(X), expected["next"], atol=1e-4)


@pytest.mark.only(*flavours.KERAS3)
@pytest.mark.parametrize("name", ["keras1", "keras2"])
def test_a_converted_file_with_stand_ins_needs_no_consent_and_gives_the_old_results(name):
    expected = np.load(V1 / "converted" / f"{name}.npz")
    model = kerchive.load(V1 / "converted" / f"{name}.h5")
    np.testing.assert_allclose(model.predict_on_batch(expected["x"]), expected["y"], atol=1e-5)
    if name == "keras2":
        # With the loss that was added to the graph.
        loss = model.test_on_batch(expected["x"], expected["target"])
        np.testing.assert_allclose(loss, expected["loss"], rtol=1e-4)


@pytest.mark.only(*workers.LAYOUTS)
def test_one_process_opens_verifies_and_restores_the_checkpoint_of_two_workers():
    run = kerchive.Run(workers.FOLDER / "run")
    chief, other = (json.loads((workers.FOLDER / f"stopped-{n}.json").read_text()) for n in (0, 1))
    assert chief != other
    if workers.LAYOUTS[FLAVOUR] == "model":
        chief[0] = np.hstack([chief[0], other[0]]).tolist()

    assert kerchive.verify(run.latest()).nbytes == run.latest().nbytes
    with kerchive.open(run.latest()) as archive:
        assert archive.tensors["wide/kernel"].tolist() == chief[0]
    report = run.restore(model := workers.network())
    assert report.step == workers.STOP
    assert "the number of workers was 2, and is now 1" in str(report)
    assert [weight.tolist() for weight in values(model.weights)] == chief
