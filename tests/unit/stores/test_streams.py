"""Open files, pipes, and HDF5 files of the user's own."""

import gzip
import io
import os
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import pytest

import kerchive
from stores import kit


def interrupt():
    raise KeyboardInterrupt


def test_archives_follow_each_other_and_a_header_in_one_file():
    (file := io.BytesIO()).write(b"header")
    for number in (1, 2):
        kit.save(file, number)
    file.seek(len(b"header"))
    assert [kit.number_in(file), kit.number_in(file)] == [1, 2]


@pytest.mark.parametrize("rewind", [True, False])
def test_a_failed_save_leaves_an_open_file_as_it_was(path, rewind):
    with path.open("w+b") as file:
        kit.save(file, 1)
        before = path.read_bytes()
        file.seek(0, io.SEEK_SET if rewind else io.SEEK_END)
        with kit.midway(interrupt, kit.MB), pytest.raises(KeyboardInterrupt):
            kit.save(file, 2, 2 * kit.MB)
    assert path.read_bytes() == before


def test_a_rewound_file_is_replaced_only_with_consent():
    kit.save(file := io.BytesIO(), 1, kit.MB, overwrite=False)
    file.seek(0)
    with pytest.raises(kerchive.ExistsError):
        kit.save(file, 2, overwrite=False)
    assert kit.save(file, 3).nbytes == len(file.getvalue())
    assert kit.number_in(file) == 3


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("buffering", [0, -1])
def test_a_pipe_that_stays_open_carries_several_files(blocking, buffering):
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, blocking)
    with (
        ThreadPoolExecutor(1) as pool,
        open(ends[0], "rb", buffering) as reader,
        open(ends[1], "wb", buffering) as writer,
    ):
        reading = pool.submit(lambda: [kit.number_in(reader) for _ in range(2)])
        for number in (1, 2):
            kit.save(writer, number, kit.MB)
        assert reading.result() == [1, 2]


def test_a_socket_carries_a_file_and_one_that_breaks_is_an_error():
    near, far = socket.socketpair()
    with near, far, near.makefile("wb") as writer, far.makefile("rb") as reader:
        kit.save(writer, 1)
        assert kit.number_in(reader) == 1
        kit.save(whole := io.BytesIO(), 2)
        near.sendall(whole.getvalue()[:-100])
        near.shutdown(socket.SHUT_WR)
        with pytest.raises(kerchive.CorruptError, match="truncated"):
            kit.number_in(reader)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb", 0) as pipe, pytest.raises(kerchive.StoreError, match="Broken pipe"):
        kit.save(pipe, 1)


def test_compressors_and_other_libraries_handles(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as bundle, bundle.open("m.h5", "w") as file:
        kit.save(file, 1)
    with zipfile.ZipFile(tmp_path / "a.zip") as bundle, bundle.open("m.h5") as file:
        assert kit.number_in(file) == 1
    for opener, target in (
        (gzip.open, tmp_path / "m.gz"),
        (fsspec.open, tmp_path / "m.h5"),
        (fsspec.open, f"memory://{tmp_path.name}/m.h5"),
    ):
        with opener(target, "wb") as file:
            kit.save(file, 2, kit.MB)
        with opener(target, "rb") as file:
            assert kit.number_in(file) == 2


def test_a_file_that_is_open_in_the_wrong_way_is_refused(path):
    with path.open("w") as text, pytest.raises(kerchive.UsageError, match="binary mode"):
        kit.save(text, 1)
    with path.open("rb") as file, pytest.raises(kerchive.UsageError, match='"wb"'):
        kit.save(file, 1)
    with path.open("wb") as file, pytest.raises(kerchive.UsageError, match='"rb"'):
        kit.number_in(file)
    with pytest.raises(kerchive.UsageError, match="closed"):
        kit.save(file, 1)
    with pytest.raises(kerchive.UsageError, match="no storage_options"):
        kit.save(io.BytesIO(), 1, storage_options={"anon": True})


def test_a_group_keeps_its_archive_through_a_refusal_and_a_failure(path, monkeypatch):
    with h5py.File(path, "w") as file:
        kit.save(file, 1)
        with pytest.raises(kerchive.ExistsError):
            kit.save(file, 2, overwrite=False)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(h5py.File, "flush", lambda self: interrupt())
            kit.save(file, 2)
        assert (kit.number_in(file), list(file)) == (1, ["kerchive"])


def test_an_interrupt_while_a_group_is_swapped_leaves_one_whole_archive(path, monkeypatch):
    move = h5py.Group.move

    def interrupted_once(*arguments):
        monkeypatch.setattr(h5py.Group, "move", move)
        interrupt()

    with h5py.File(path, "w") as file:
        kit.save(file, 1)
        monkeypatch.setattr(h5py.Group, "move", interrupted_once)
        with pytest.raises(KeyboardInterrupt):
            kit.save(file, 2)
        assert kit.number_in(file) in (1, 2)
        assert list(file) == ["kerchive"]


def test_damage_in_a_group_is_found(path):
    with h5py.File(path, "w") as file:
        kit.save(file, 1, 800)
        (name,) = kerchive.open(file).tensors
        file[f"kerchive/tensors/{name}"][3] = 9
        for action in (kit.number_in, kerchive.verify):
            with pytest.raises(kerchive.CorruptError, match="filler"):
                action(file)


def test_groups_that_cannot_be_used_say_why(path):
    with h5py.File(path, "w") as file:
        file["taken/kerchive"] = 1
        with pytest.raises(kerchive.UsageError, match="of its own"):
            kit.save(file["taken"], 1)
        with pytest.raises(kerchive.FormatError, match="did not write"):
            kerchive.load(file)
        kit.save(file, 1)
        archive = kerchive.open(file)
    for action in (lambda: kit.save(file, 1), lambda: archive.state):
        with pytest.raises(kerchive.UsageError, match="closed"):
            action()
    with h5py.File(path) as file, pytest.raises(kerchive.UsageError, match=r'"r\+"'):
        kit.save(file, 1)
