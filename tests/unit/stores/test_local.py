"""A save to a local disk that fails or loses a race leaves the last good file."""

import errno
import os
import resource
import threading

import numpy as np
import pytest

import kerchive
from kerchive.stores.file_writer import FileWriter
from stores import kit


def test_only_one_of_many_exclusive_writers_wins(model, path):
    outcomes, barrier = {}, threading.Barrier(6)

    def write(number):
        barrier.wait()
        try:
            state = {"number": number, "filler": np.full(1_000_000, number)}
            outcomes[number] = kerchive.save(model, path, state=state, overwrite=False)
        except kerchive.ExistsError:
            outcomes[number] = None

    threads = [threading.Thread(target=write, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outcomes) == 6
    assert [number for number, report in outcomes.items() if report] == [kit.whole_number(path)]
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("room", [0, 5000, 3_000_000])
def test_running_out_of_space_keeps_the_last_good_file(model, path, room):
    kerchive.save(model, path)
    good, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(kerchive.StoreError, match="unchanged") as caught:
            kerchive.save(model, path, state={"filler": np.ones(1_000_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert path.read_bytes() == good
    assert os.listdir(path.parent) == [path.name]


def test_whichever_write_fails_on_the_second_thread_fails_the_save(model, path, monkeypatch):
    state, write, threads = {"filler": np.ones(3_000_000)}, FileWriter._write_now, []
    failing = None

    def fail_once(self, data):
        threads.append(threading.get_ident())
        if len(threads) == failing:
            raise OSError(errno.EIO, "Input/output error")
        write(self, data)

    monkeypatch.setattr(FileWriter, "_write_now", fail_once)
    kerchive.save(model, path, state=state)
    good, count = path.read_bytes(), len(threads)
    assert count > 3 and threading.get_ident() not in threads
    for failing in range(1, count + 1):
        threads.clear()
        with pytest.raises(kerchive.StoreError, match="Input/output error"):
            kerchive.save(model, path, state={"filler": state["filler"] + failing})
        assert path.read_bytes() == good
        assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()])
def test_a_failure_at_fsync_keeps_the_last_good_file(model, path, monkeypatch, failure):
    path.write_bytes(b"good")

    def fail(descriptor):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((kerchive.StoreError, KeyboardInterrupt)):
        kerchive.save(model, path)
    assert path.read_bytes() == b"good"
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("durable", [True, False])
def test_the_file_is_synced_before_the_rename_and_its_new_folders_after(
    model, tmp_path, monkeypatch, durable
):
    path, synced, fsync = tmp_path / "new" / "deep" / "model.h5", [], os.fsync

    def spy(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    kerchive.save(model, path, durable=durable)
    folders = [(folder.stat().st_ino, True) for folder in path.parents[:3]]
    assert synced == ([(path.stat().st_ino, False), *folders] if durable else [])


def test_another_hosts_temporary_file_is_cleared_only_when_old(model, path):
    fresh, old = (path.with_name(f".m.h5.00000000-{digit * 16}.kerchive-tmp") for digit in "12")
    unrelated = path.with_name("notes.kerchive-tmp")
    for file in (fresh, old, unrelated):
        file.touch()
    for file in (old, unrelated):
        os.utime(file, (0, 0))
    kerchive.save(model, path)
    assert (fresh.exists(), old.exists(), unrelated.exists()) == (True, False, True)
