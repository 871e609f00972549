"""Mounts that lack something, played by a local disk whose system calls refuse."""

import errno
import fcntl
import io
import os
import shutil
import stat
import types

import pytest

import kerchive
from kerchive.stores import linux_io, local
from stores import kit


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


def no_locks(patch):
    patch.setattr(fcntl, "flock", refusing(errno.ENOLCK))


def no_seeks(patch):
    class Sequential(io.FileIO):
        seek = truncate = refusing(errno.ENOTSUP)

    patch.setattr(io, "FileIO", Sequential)
    patch.setattr(linux_io, "_fallocate", lambda *_: -1)
    for name in ("pwrite", "pwritev", "ftruncate", "lseek"):
        patch.setattr(os, name, refusing(errno.ENOTSUP))


def no_renames(patch):
    for name in ("replace", "rename", "link"):
        patch.setattr(os, name, refusing(errno.ENOSYS))


def no_links_or_modes(patch):
    for name in ("link", "chmod"):
        patch.setattr(os, name, refusing(errno.EPERM))


def no_folder_sync(patch):
    sync, refuse = os.fsync, refusing(errno.EINVAL)
    patch.setattr(os, "fsync", lambda d: (refuse if stat.S_ISDIR(os.fstat(d).st_mode) else sync)(d))


LACKS = (no_locks, no_seeks, no_renames, no_links_or_modes, no_folder_sync)


@pytest.mark.parametrize("lacks", [*([lack] for lack in LACKS), LACKS])
def test_a_mount_that_lacks_something_keeps_the_contract(path, monkeypatch, lacks):
    for lack in lacks:
        lack(monkeypatch)
    kit.save(path, 1, overwrite=False)
    kit.save(path, 2, 9 * kit.MB)
    with pytest.raises(kerchive.ExistsError):
        kit.save(path, 3, overwrite=False)
    other = path.with_name("other.h5")
    with kit.midway(lambda: kit.save(other, 4), 0), pytest.raises(kerchive.ExistsError):
        kit.save(other, 5, overwrite=False)
    assert (kit.number_in(path), kit.number_in(other)) == (2, 4)
    assert sorted(os.listdir(path.parent)) == ["model.h5", "other.h5"]


def test_a_mount_that_cannot_delete_says_once_what_stays_and_leaves_no_more(path, monkeypatch):
    no_renames(monkeypatch)
    unlink, refuse = os.unlink, refusing(errno.EPERM)
    monkeypatch.setattr(
        os, "unlink", lambda p: (refuse if os.path.dirname(p) == str(path.parent) else unlink)(p)
    )
    with pytest.warns(kerchive.CheckpointWarning, match="could not be removed"):
        kit.save(path.with_name("0.h5"), 0)
    for number in (1, 2):
        kit.save(path.with_name(f"{number}.h5"), number)
    assert len(os.listdir(path.parent)) == 4
    assert kit.number_in(path.with_name("2.h5")) == 2


def test_on_nfs_a_dead_writers_file_is_removed(path, monkeypatch):
    def as_on_nfs(descriptor, operation):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        (refusing(errno.EBADF) if is_read_only and operation & fcntl.LOCK_EX else lock)(
            descriptor, operation
        )

    lock, names = fcntl.flock, []
    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with kit.midway(lambda: names.extend(os.listdir(path.parent)), 0):
        kit.save(path, 1)
    path.with_name(names[0]).write_bytes(b"part")
    kit.save(path, 2)
    assert os.listdir(path.parent) == [path.name]


def test_on_macos_a_durable_save_empties_the_drives_cache(path, monkeypatch):
    synced = []
    monkeypatch.setattr(local, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda d, call: synced.append((os.fstat(d).st_ino, call)))
    kit.save(path, 1)
    assert synced == [(path.stat().st_ino, 51), (path.parent.stat().st_ino, 51)]


def test_no_read_asks_for_more_than_the_system_allows(path, monkeypatch):
    def limited(descriptor, buffers, offset):
        is_allowed = sum(map(len, buffers)) <= 1000
        return (read if is_allowed else refusing(errno.EINVAL))(descriptor, buffers, offset)

    read = os.preadv
    monkeypatch.setattr(os, "preadv", limited)
    monkeypatch.setattr(local, "_MOST_READ_BYTES", 1000)
    kit.save(path, 1, 80_000)
    assert kit.number_in(path) == 1


@pytest.mark.parametrize("comes_back", [True, False])
def test_without_renames_the_old_bytes_survive_a_failed_copy(path, monkeypatch, comes_back):
    no_renames(monkeypatch)
    kit.save(path, 1)
    copy = shutil.copyfileobj

    def failing(reader, writer, *rest):
        if reader.name.endswith("-tmp") or (not comes_back and writer.name == str(path)):
            writer.write(b"part")
            refusing(errno.EIO)()
        copy(reader, writer, *rest)

    with monkeypatch.context() as patch, pytest.raises(kerchive.StoreError) as caught:
        patch.setattr(shutil, "copyfileobj", failing)
        kit.save(path, 2)
    (survivor,) = path.parent.iterdir()
    assert (survivor == path) is comes_back
    assert str(survivor) in str(caught.value)
    assert kit.number_in(survivor) == 1
    kit.save(path, 3)
    assert os.listdir(path.parent) == [path.name]
