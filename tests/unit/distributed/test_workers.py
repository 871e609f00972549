"""Several workers, here as threads that share a user's `Cluster`."""

import io

import numpy as np
import pytest
from threads import SIZE, on_workers

import kerchive
from kerchive.distributed import ALONE, worker_group
from kerchive.loading import sources
from kerchive.runs.directory import RunDirectory
from kerchive.snapshot import rank_view
from places import OLD_FILES


def test_a_failure_on_one_worker_is_raised_on_all_as_its_kind():
    def work(cluster):
        with worker_group(cluster).together("test"):
            if cluster.rank == 2:
                raise kerchive.NotFoundError("it is not here")

    errors = on_workers(work)
    assert [type(error) for error in errors] == [kerchive.NotFoundError] * SIZE
    assert str(errors[0]) == "On worker 2: it is not here"


def test_workers_that_make_different_calls_are_told_so():
    def work(cluster):
        with worker_group(cluster).together("save" if cluster.rank else "load"):
            pass

    for error in on_workers(work):
        assert isinstance(error, kerchive.ClusterError)
        assert "set out to load, but worker 1 to save" in str(error)


@pytest.mark.parametrize(
    "name", ["model.h5", OLD_FILES / "tf28_adam.h5"], ids=["native", "of Keras"]
)
def test_workers_that_see_no_file_or_another_get_the_chiefs(model, tmp_path, name):
    kerchive.save(model, tmp_path / "model.h5", state={"array": np.arange(5)})
    kerchive.save(model, tmp_path / "other.h5", state={"array": np.ones(5)})
    contents = [(tmp_path / name).read_bytes(), b"", (tmp_path / "other.h5").read_bytes()]

    def work(cluster):
        file = sources.find(worker_group(cluster), io.BytesIO(contents[cluster.rank]), None)
        return [array.tobytes() for array in file.read(list(file.manifest.tensors))]

    expected = [array.tobytes() for array in kerchive.open(tmp_path / name).tensors.values()]
    assert on_workers(work) == [expected] * SIZE


def test_a_run_is_found_under_the_chiefs_template(model, tmp_path):
    kerchive.Run(tmp_path, filename="at-{step}.h5").save(3, model)
    for found in on_workers(lambda cluster: sources.find(worker_group(cluster), tmp_path, None)):
        assert isinstance(found, RunDirectory) and found.template.text == "at-{step}.h5"


def test_a_source_that_the_chief_lacks_is_missing_for_all(tmp_path):
    errors = on_workers(
        lambda cluster: sources.find(worker_group(cluster), tmp_path / "x.h5", None)
    )
    assert [type(error) for error in errors] == [kerchive.NotFoundError] * SIZE


def test_all_workers_get_the_chiefs_report_and_the_file_has_each_ones_state(model, path):
    reports = on_workers(
        lambda cluster: kerchive.save(model, path, state={"rank": cluster.rank}, cluster=cluster)
    )
    assert reports == [reports[0]] * SIZE and reports[0].nbytes == path.stat().st_size
    snapshot = sources.find(ALONE, path, None).snapshot()
    views = (rank_view.view(snapshot, rank, SIZE) for rank in range(SIZE))
    assert [view.manifest.state.values["@state/rank"] for view in views] == [0, 1, 2]
