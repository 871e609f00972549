"""A shared write on a mount that loses what one of several writers wrote."""

import io
import os
import pathlib
import tempfile
import threading

import numpy as np
import pytest
from threads import on_workers, succeeding

import kerchive
from kerchive.stores import local
from without_keras import Variable

OLD, NEW = (np.random.default_rng(seed).random(1 << 20, "float32") for seed in (0, 1))


@pytest.fixture
def save(model, tmp_path):
    kerchive.save(model, tmp_path / "m.h5", state={"a": Variable(OLD)})
    state = {"a": Variable(NEW)}
    return lambda cluster: kerchive.save(model, tmp_path / "m.h5", state=state, cluster=cluster)


def assert_holds(folder, array):
    with kerchive.open(folder / "m.h5") as archive:
        np.testing.assert_array_equal(archive.tensors["@state/a"], array)
    assert os.listdir(folder) == ["m.h5"]


def test_where_the_last_handle_to_close_wins_the_chief_writes_alone(
    save, tmp_path, tmp_path_factory, monkeypatch
):
    cache, lock, path_open = tmp_path_factory.mktemp("cache"), threading.Lock(), pathlib.Path.open

    class OwnCopy(io.FileIO):
        """A handle for updates works on a copy, which replaces the file when it is closed."""

        def __init__(self, path, mode="r", **options):
            self.stored = pathlib.Path(path) if "+" in mode else None
            if self.stored is not None:
                descriptor, path = tempfile.mkstemp(dir=cache)
                with lock, open(descriptor, "wb") as copy:
                    copy.write(self.stored.read_bytes())
            super().__init__(path, mode, **options)

        def close(self):
            if self.stored is not None and not self.closed:
                with lock:
                    self.stored.write_bytes(pathlib.Path(self.name).read_bytes())
            super().close()

    def open_path(path, mode="r", *arguments, **options):
        return OwnCopy(path, mode) if "+" in mode else path_open(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(io, "FileIO", OwnCopy)
        patch.setattr(pathlib.Path, "open", open_path)
        reports = succeeding(save, 2)
    assert all(report.writers == 1 and "do not see" in report.notes[0] for report in reports)
    assert_holds(tmp_path, NEW)


@pytest.mark.parametrize("lost_at", [100_000, 2_000_000, 4_000_000])
def test_bytes_that_are_lost_later_fail_the_save_and_the_next_succeeds(
    save, tmp_path, monkeypatch, lost_at
):
    def write_and_lose(self, span, *arguments, write=local._SharedFile.write):
        receipts = write(self, span, *arguments)
        if lost_at in span:
            with open(self._staged, "r+b") as file:
                file.seek(lost_at)
                file.write(bytes(8))
        return receipts

    monkeypatch.setattr(local._SharedFile, "write", write_and_lose)
    for error in on_workers(save):
        assert isinstance(error, kerchive.StoreError) and "lost a range" in str(error)
    assert_holds(tmp_path, OLD)
    assert [report.writers for report in succeeding(save)] == [1, 1, 1]
    assert_holds(tmp_path, NEW)
