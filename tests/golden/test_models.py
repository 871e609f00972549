"""Released files that hold code, stand-ins or the state of two workers, and pickles."""

import json
import pickle
from importlib.util import find_spec

import numpy as np
import pytest

import flavours
import kerchive
from golden import RELEASES, V2, assert_goes_on, workers
from zoo.base import FLAVOUR, IS_KERAS3, values

GENERATION = "keras3" if IS_KERAS3 else "tf_keras"
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@each_release
def test_stored_code_predicts_and_trains_without_its_module(release):
    path = release / "code" / f"{GENERATION}.h5"
    assert find_spec("own_code") is None
    with pytest.raises(kerchive.TrustError):
        kerchive.load(path)
    assert_goes_on(kerchive.load(path, run_code=True), path)


def test_a_pickle_predicts_and_trains():
    path = V2 / "pickles" / f"{GENERATION}.pickle"
    assert_goes_on(pickle.loads(path.read_bytes()), path)


@pytest.mark.only(*flavours.KERAS3)
@pytest.mark.parametrize("name", ["keras1", "keras2"])
@each_release
def test_a_converted_file_with_stand_ins_needs_no_consent_and_gives_the_old_results(release, name):
    expected = np.load(release / "converted" / f"{name}.npz")
    model = kerchive.load(release / "converted" / f"{name}.h5")
    np.testing.assert_allclose(model.predict_on_batch(expected["x"]), expected["y"], atol=1e-5)
    if name == "keras2":
        # With the loss that was added to the graph.
        loss = model.test_on_batch(expected["x"], expected["target"])
        np.testing.assert_allclose(loss, expected["loss"], rtol=1e-4)


@pytest.mark.only(*workers.LAYOUTS)
@each_release
def test_one_process_opens_verifies_and_restores_the_checkpoint_of_two_workers(release):
    folder = workers.folder_in(release)
    run = kerchive.Run(folder / "run")
    chief, other = (json.loads((folder / f"stopped-{n}.json").read_text()) for n in (0, 1))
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
