"""A run that the release left goes on, and ends as it did there when it was left alone."""

import json
import shutil

import pytest

import flavours
import kerchive
from golden import RELEASES, V2, assert_close, assert_resumed_exactly, runs
from zoo.base import FLAVOUR, keras, mlp, values

pytestmark = pytest.mark.skipif(flavours.HAS_GPU, reason="A GPU draws other random numbers")
STOPPED = [
    folder
    for release in RELEASES
    for folder in sorted(release.glob(f"runs/{FLAVOUR}-*"))
    if folder.name.partition("-")[2].removesuffix("_with_callbacks") in runs.DATA
]


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / folder.name)


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("released", STOPPED, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def test_a_run_that_was_stopped_in_mid_epoch_resumes_exactly(released, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := copy_of(released, tmp_path))
    checkpoint = kerchive.Checkpoint("run", every_epochs=9)
    outcome = runs.fit(folder.name.partition("-")[2], checkpoint, "log.csv")

    resumed = checkpoint.resumed
    assert (resumed.step, resumed.epoch, resumed.batch) == (runs.STOP, 2, 2)
    assert_resumed_exactly(resumed.reasons, resumed.confirmed, outcome, read(folder, "left_alone"))


@pytest.mark.only("torch")
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_finished_run_holds_the_average_and_goes_on_from_the_weights_before_it(release, tmp_path):
    folder = copy_of(release / "runs/torch-moving_average", tmp_path)
    averaged = [weight.tolist() for weight in values(kerchive.load(folder / "run").weights)]
    assert averaged == read(folder, "finished")["weights"]

    checkpoint = kerchive.Checkpoint(folder / "run", every_epochs=9)
    outcome = runs.fit_with_moving_average(checkpoint, epochs=4)
    resumed = checkpoint.resumed
    assert (resumed.step, resumed.epoch, resumed.finished) == (12, 2, False)
    assert_resumed_exactly(resumed.reasons, resumed.confirmed, outcome, read(folder, "left_alone"))


@pytest.mark.only("torch")
@pytest.mark.parametrize(("epochs", "expected"), [(5, "finished"), (6, "left_alone")])
def test_a_finished_run_keeps_its_best_file_through_worse_epochs(epochs, expected, tmp_path):
    folder = copy_of(V2 / "runs/torch-best", tmp_path)
    before, expected = (folder / "best.h5").read_bytes(), read(folder, expected)
    assert_close(runs.fit_for_the_best(folder, epochs), expected)

    assert (folder / "best.h5").read_bytes() == before
    lowest = min(expected["history"]["val_loss"])
    assert_close(kerchive.load(folder / "best.h5").test_on_batch(*runs.VALIDATION)[0], lowest)
    assert_close(kerchive.Run(folder / "run").best().metrics["val_loss"], lowest)


@pytest.mark.only("torch")
def test_an_incremental_run_resumes_exactly_and_keeps_its_base(tmp_path):
    folder = copy_of(V2 / "runs/torch-incremental", tmp_path)
    (base,) = folder.glob("run/*.kerchive-base")
    checkpoint = kerchive.Checkpoint(folder / "run", incremental=True)
    outcome = runs.fit_with_frozen_layer(checkpoint)

    resumed = checkpoint.resumed
    assert resumed.step == runs.STOP
    assert_resumed_exactly(resumed.reasons, resumed.confirmed, outcome, read(folder, "left_alone"))
    with kerchive.open(folder / "run") as archive:
        assert base.name in archive.references.values()
    kerchive.verify(folder / "run")


@pytest.mark.only("torch")
def test_a_best_file_that_a_run_cannot_prove_to_be_its_own_is_kept_as_a_copy(tmp_path):
    folder = copy_of(V2 / "runs/torch-best", tmp_path)
    kerchive.save(mlp(), folder / "best.h5")
    of_another_run = (folder / "best.h5").read_bytes()
    runs.fit_for_the_best(folder, epochs=6)
    assert (folder / "best.h5").read_bytes() == of_another_run

    perfect = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(val_loss=0.0))
    with pytest.warns(kerchive.CheckpointWarning, match="its model is kept"):
        outcome = runs.fit_for_the_best(folder, 7, perfect)
    (copy,) = folder.glob("earlier-*-best.h5")
    assert copy.read_bytes() == of_another_run
    best = values(kerchive.load(folder / "best.h5").weights)
    assert [weight.tolist() for weight in best] == outcome["weights"]
