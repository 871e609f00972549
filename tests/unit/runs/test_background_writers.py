"""Each run writes in the background by itself."""

import concurrent.futures
import pickle
import subprocess
import sys
import threading
import uuid

import numpy as np
import pytest
from fsspec.registry import known_implementations

import kerchive
from kerchive import Run
from kerchive.stores.local import LocalFile
from kerchive.stores.remote import RemoteFile
from places import SUPPORT

PATIENCE_SECONDS = 60


@pytest.fixture
def release(monkeypatch):
    """Hold every write into a folder named "slow", until this function is called."""
    opened, publish = threading.Event(), LocalFile.publish

    def held(self, *args, **kwargs):
        if self.path.parent.name == "slow":
            assert opened.wait(PATIENCE_SECONDS)
        return publish(self, *args, **kwargs)

    monkeypatch.setattr(LocalFile, "publish", held)
    yield opened.set
    opened.set()


@pytest.fixture
def failing(tmp_path):
    """A run whose folder cannot be made."""
    (tmp_path / "a file").touch()
    return Run(tmp_path / "a file" / "run")


def test_a_run_does_not_wait_for_another(model, tmp_path, release):
    slow, other = Run(tmp_path / "slow"), Run(tmp_path / "other")
    stuck = slow.save(1, model, background=True)
    other.save(1, model)
    other.save(2, model, background=True)
    other.wait()
    assert other.steps() == [1, 2]
    assert kerchive.verify(tmp_path / "other").files == 2
    assert kerchive.open(other.latest()).step == 2
    kerchive.save(model, tmp_path / "plain.h5")
    assert not stuck.done()
    release()
    assert slow.steps() == [1]


def test_runs_that_write_at_once_keep_their_own_copies(model, tmp_path, release):
    first, second = Run(tmp_path / "slow"), Run(tmp_path / "other")
    # So that there is memory of the right size to use again.
    second.save(0, model, state={"array": np.zeros(1000)}, background=True).result()
    first.save(1, model, state={"array": np.full(1000, 1.0)}, background=True)
    second.save(1, model, state={"array": np.full(1000, 2.0)}, background=True).result()
    release()
    assert set(kerchive.open(first.latest()).state["array"]) == {1.0}
    assert set(kerchive.open(second.latest()).state["array"]) == {2.0}


def test_a_run_raises_its_own_failure_once_and_no_other_does(model, tmp_path, failing):
    other = Run(tmp_path / "other")
    failing.save(1, model, background=True)
    other.save(1, model)
    other.wait()
    with pytest.raises(kerchive.StoreError, match="a file"):
        failing.wait()
    failing.wait()
    assert other.steps() == [1]


def test_a_new_object_for_the_same_run_learns_of_its_failure(model, failing, tmp_path):
    failing.save(1, model, background=True)
    with pytest.raises(kerchive.StoreError, match="a file"):
        Run(f"file://{tmp_path}/a file/run/").save(2, model)


@pytest.mark.parametrize(
    "step_in",
    [
        lambda folder: Run(folder).latest().step,
        lambda folder: kerchive.open(folder).step,
        lambda folder: kerchive.open(folder / "step-000000007.h5").step,
        lambda folder: kerchive.open(folder.parent / "link").step,
        lambda folder: kerchive.open(f"file://localhost{folder.parent}/%73low").step,
        lambda folder: Run(f"file:{folder}").latest().step,
    ],
    ids=["another object", "folder", "file", "link to the folder", "escaped URL", "short URL"],
)
def test_a_read_of_a_run_sees_the_write_in_flight(model, tmp_path, release, step_in):
    (tmp_path / "link").symlink_to(tmp_path / "slow")
    Run(tmp_path / "slow").save(7, model, background=True)
    threading.Timer(0.1, release).start()
    assert step_in(tmp_path / "slow") == 7


def test_a_read_sees_the_write_after_the_working_directory_has_changed(
    model, tmp_path, release, monkeypatch
):
    run = Run("slow")
    run.wait()
    monkeypatch.chdir(tmp_path)
    run.save(7, model, background=True)
    monkeypatch.chdir(tmp_path.parent)
    threading.Timer(0.1, release).start()
    assert (run.steps(), kerchive.open(tmp_path / "slow").step) == ([7], 7)


def test_a_read_sees_the_write_to_a_file_that_is_a_link(model, tmp_path, release):
    (tmp_path / "latest.h5").symlink_to(tmp_path / "slow" / "elsewhere.h5")
    Run(tmp_path, filename="latest.h5").save(7, model, background=True)
    threading.Timer(0.1, release).start()
    assert kerchive.open(tmp_path / "latest.h5").step == 7


@pytest.mark.parametrize(
    ("scheme", "options"), [("mirror", None), ("memory", {"request_deadline": 60})]
)
def test_runs_with_one_path_on_two_stores_keep_their_failures(model, monkeypatch, scheme, options):
    def refuse(*_, **__):
        raise kerchive.StoreError("the mirror is down")

    monkeypatch.setitem(known_implementations, "mirror", known_implementations["memory"])
    path = f"bucket/{uuid.uuid4()}"
    mirror, own = Run(f"{scheme}://{path}", storage_options=options), Run(f"memory://{path}")
    with monkeypatch.context() as patch:
        patch.setattr(RemoteFile, "publish", refuse)
        concurrent.futures.wait([mirror.save(1, model, background=True)])
    own.save(1, model)
    with pytest.raises(kerchive.StoreError, match="the mirror is down"):
        mirror.wait()


def test_a_run_that_has_written_in_the_background_can_be_pickled(model, tmp_path):
    run = Run(tmp_path)
    run.save(1, model, background=True).result()
    assert pickle.loads(pickle.dumps(run)).steps() == [1]


def test_a_failure_that_nobody_took_fails_the_process_after_all_runs_have_written(tmp_path):
    program = """if True:
        import pathlib, sys, pytest, kerchive, without_keras

        without_keras.let_save_take_any_object(pytest.MonkeyPatch())
        folder = pathlib.Path(sys.argv[1])
        (folder / "a file").touch()
        kerchive.Run(folder / "a file" / "run").save(1, object(), background=True)
        kerchive.Run(folder / "good").save(1, object(), background=True)
    """
    command = [sys.executable, "-c", program, tmp_path]
    ended = subprocess.run(command, cwd=SUPPORT, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "a save in the background failed" in ended.stderr) == (1, True)
    assert Run(tmp_path / "good").steps() == [1]
