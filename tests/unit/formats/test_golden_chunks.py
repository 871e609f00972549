"""Golden files of format version 2: two workers' incremental run, with chunks and references."""

import shutil

import h5py
import numpy as np

import kerchive
from kerchive.snapshot.manifest import FORMAT_VERSION
from places import TESTS
from without_keras import Variable

FOLDER = TESTS / "golden" / "v2" / "sharded-run"


def arrays(step):
    frozen = np.arange(35 * 10, dtype="float32").reshape(35, 10)
    return {"frozen": frozen, "trained": np.full((2, 6), step, "float32")}


def test_they_read_whole_and_the_run_goes_on(model, tmp_path):
    run = kerchive.Run(shutil.copytree(FOLDER, tmp_path / "run"), incremental=True)
    run.save(2, model, state={name: Variable(array) for name, array in arrays(2).items()})
    (base,) = FOLDER.glob("*.kerchive-base")
    assert run.steps() == [1, 2] and kerchive.verify(tmp_path / "run").files == 2
    for saved in run:
        with kerchive.open(saved) as archive:
            assert archive.format_version == (2 if saved.step == 1 else FORMAT_VERSION)
            assert archive.references == {"@state/frozen": base.name}
            for name, array in arrays(saved.step).items():
                assert np.array_equal(archive.tensors[f"@state/{name}"], array)
    with h5py.File(base) as file:
        dataset = file["kerchive/tensors/@state/frozen"]
        assert dataset.chunks == (18, 10) and np.array_equal(dataset[()], arrays(1)["frozen"])
