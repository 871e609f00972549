"""A run that the release left goes on, and ends as it did there when it was left alone."""

import json
import shutil

import pytest

import flavours
import kerchive
from golden import V1, assert_close, runs
from zoo.base import FLAVOUR, values

pytestmark = pytest.mark.skipif(flavours.HAS_GPU, reason="A GPU draws other random numbers")


def copy_of(name, tmp_path):
    return shutil.copytree(V1 / "runs" / f"{FLAVOUR}-{name}", tmp_path / name)


@pytest.mark.parametrize("name", [name for flavour, name in runs.STOPPED if flavour == FLAVOUR])
def test_a_run_that_was_stopped_in_mid_epoch_resumes_exactly(name, tmp_path):
    folder = copy_of(name, tmp_path)
    checkpoint = kerchive.Checkpoint(folder / "run", every_epochs=9)
    outcome = runs.fit(name, checkpoint, folder / "log.csv")

    resumed = checkpoint.resumed
    assert resumed.exact, resumed
    assert (resumed.step, resumed.epoch, resumed.batch) == (runs.STOP, 2, 2)
    assert_close(outcome, json.loads((folder / "left_alone.json").read_text()))


@pytest.mark.only("torch")
def test_a_finished_run_holds_the_average_and_goes_on_from_the_weights_before_it(tmp_path):
    folder = copy_of("moving_average", tmp_path)
    averaged = [weight.tolist() for weight in values(kerchive.load(folder / "run").weights)]
    assert averaged == json.loads((folder / "finished.json").read_text())["weights"]

    checkpoint = kerchive.Checkpoint(folder / "run", every_epochs=9)
    outcome = runs.fit_with_moving_average(checkpoint, epochs=4)
    resumed = checkpoint.resumed
    assert resumed.exact, resumed
    assert (resumed.step, resumed.epoch, resumed.finished) == (12, 2, False)
    assert_close(outcome, json.loads((folder / "left_alone.json").read_text()))
