"""Files on a local or mounted disk."""

import collections
import contextlib
import errno
import io
import os
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self

from kerchive import threads
from kerchive.display import printable
from kerchive.errors import KerchiveError, NotFoundError, StoreError
from kerchive.stores import linux_io, local_temp, remote_temp, windows_io
from kerchive.stores.base import (
    Address,
    ReadPolicy,
    SharedUpload,
    Writer,
    changed_error,
    clipped,
    exists_error,
    folder_error,
)
from kerchive.stores.digests import DigestingWriter, digest_of
from kerchive.stores.file_writer import FileWriter

# What file systems answer when they do not have an operation at all.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOTTY, errno.EPERM, errno.EACCES}
# What a bucket's mount, or a file that is itself mounted, answers to a rename.
_CANNOT_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EBUSY, errno.EEXIST}
# macOS refuses a read of 2 GiB.
_MOST_READ_BYTES = 1 << 30
# The folders of mounts that have shown that they have no rename at all.
_without_rename: set[Path] = set()
# The folders of mounts that have lost what one of several writers wrote to a file.
_without_sharing: set[Path] = set()


class FileReader:
    """The `Reader` of a file on a disk."""

    read_policy = ReadPolicy(
        gap_bytes=16 << 10, request_bytes=32 << 20, requests_at_once=min(8, os.cpu_count() or 1)
    )

    def __init__(self, file: io.FileIO, name: str) -> None:
        self._file = file
        self._name = name
        self._seek_lock = threading.Lock()
        self._status = os.fstat(file.fileno())
        self.size = self._status.st_size
        # Tells this file, as it is now, from any other.
        self.version = f"{self._status.st_dev} {self._status.st_ino} {self._status.st_mtime_ns}"

    @classmethod
    def of_temporary(cls, file: IO[bytes], name: str) -> Self:
        """A reader of what was written to a temporary file, which may then be closed."""
        file.flush()
        return cls(io.FileIO(os.dup(file.fileno())), name)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        rest, position = collections.deque(buffers), offset
        try:
            while rest and position < self.size and (count := self._read_some(position, rest)):
                position += count
                while rest and count >= len(rest[0]):
                    count -= len(rest.popleft())
                if count:
                    rest[0] = rest[0][count:]
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise changed_error(self._name) from error
            raise StoreError(f"Could not read {self._name}: {error.strerror}.") from error
        return position - offset

    def _read_some(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), clipped(buffers, _MOST_READ_BYTES), offset)
        with self._seek_lock:
            self._file.seek(offset)
            return self._file.readinto(buffers[0])

    def check_unchanged(self) -> None:
        """Notice a copy onto the file. A rename does no harm, as we keep the old file."""
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            raise changed_error(self._name)

    def close(self) -> None:
        self._file.close()


class LocalFile:
    """The `Address` of a path. A save writes a temporary file beside it, and renames that."""

    reads_in_ranges = True

    def __init__(self, path: str) -> None:
        self.name = printable(path, 400)
        self._names_a_folder = path.endswith((os.sep, "/"))
        # Resolving links makes a save write through them, and not replace them.
        self.given = os.path.abspath(os.path.expanduser(path))
        self._path = Path(os.path.realpath(os.path.expanduser(path)))

    @property
    def path(self) -> Path:
        return self._path

    def child(self, name: str) -> "LocalFile":
        child = LocalFile(os.path.join(self._path, name))
        child.name = os.path.join(self.name, printable(name))
        return child

    def places(self) -> list[tuple[Address, str]]:
        folder, name = os.path.split(self.given)
        paths = dict.fromkeys([self._path, Path(os.path.realpath(folder), name)])
        return [(LocalFile(str(path.parent)), path.name) for path in paths]

    @contextlib.contextmanager
    def _listing(self) -> Iterator[None]:
        """Explain a failure to list this folder. A missing folder is no failure."""
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            failure = StoreError(f"Could not list {self.name}: {error.strerror}.")
            failure.errno = error.errno
            raise failure from error

    def names(self) -> list[str]:
        files: list[str] = []
        with self._listing(), os.scandir(self._path) as entries:
            files = [entry.name for entry in entries if not entry.is_dir()]
        finished = {name for name in files if not local_temp.is_temporary(name)}
        return [name for name in remote_temp.visible(finished) if name in finished]

    def was_seen(self) -> bool:
        return os.path.exists(self._path)

    def versions(self, is_wanted: Callable[[str], bool]) -> dict[str, object]:
        found: dict[str, object] = {}
        with self._listing(), os.scandir(self._path) as entries:
            for entry in entries:
                if is_wanted(entry.name) and not local_temp.is_temporary(entry.name):
                    # It may have gone since, or be a link that leads nowhere.
                    with contextlib.suppress(OSError):
                        if stat.S_ISREG((status := entry.stat()).st_mode):
                            found[entry.name] = status.st_ino, status.st_size, status.st_ctime_ns
        return found

    @contextlib.contextmanager
    def flag(self, label: str) -> Iterator[None]:
        with contextlib.ExitStack() as raised:
            with contextlib.suppress(OSError):
                self._path.mkdir(parents=True, exist_ok=True)
                raised.enter_context(local_temp.claim(self._path / label))
            yield

    def flags(self) -> set[str]:
        with self._listing():
            return local_temp.claimed(self._path)
        return set()

    def folders(self) -> list[str]:
        return next(os.walk(self._path), ("", [], []))[1]

    def delete(self) -> None:
        try:
            # The link, if it is one, and not what it points to.
            Path(self.given).unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"Could not delete {self.name}: {error.strerror}.") from error

    def open(self) -> FileReader:
        try:
            self._require_regular(self._path.stat())
            return FileReader(windows_io.open_for_reading(self._path), self.name)
        except StoreError:
            raise
        except (FileNotFoundError, NotADirectoryError) as error:
            raise NotFoundError(f"There is no file at {self.name}.") from error
        except OSError as error:
            raise StoreError(f"Could not open {self.name}: {error.strerror}.") from error

    @contextlib.contextmanager
    def publish(self, size: int, *, overwrite: bool, durable: bool) -> Iterator[FileWriter]:
        with (
            self.staging(overwrite=overwrite, durable=durable) as file,
            filling(file, size, durable=durable) as writer,
        ):
            yield writer

    @contextlib.contextmanager
    def staging(self, *, overwrite: bool, durable: bool) -> Iterator[io.BufferedWriter]:
        """An open temporary file, which takes this one's place if the block ends without error."""
        committed = False
        try:
            existing = self._existing(overwrite)
            new_folders = [folder for folder in self._path.parents if not folder.exists()]
            self._path.parent.mkdir(parents=True, exist_ok=True)
            local_temp.clear_abandoned(self._path.parent)
            with local_temp.claim(self._beside()) as (file, staged):
                if existing is not None:
                    with _if_supported():
                        staged.chmod(stat.S_IMODE(existing.st_mode))
                yield file
                # Network file systems report a failed write as late as this.
                file.close()
                self._commit(staged, overwrite=overwrite, durable=durable)
                committed = True
            if durable:
                for entry in (self._path, *new_folders):
                    _sync_folder(entry.parent)
        except StoreError:
            raise
        except OSError as error:
            raise _write_error(self.name, error, is_committed=committed) from error

    def shared(self, *, overwrite: bool, durable: bool) -> SharedUpload | None:
        if self._path.parent in _without_rename | _without_sharing:
            return None
        return _SharedFile(self, overwrite=overwrite, durable=durable)

    def _beside(self) -> Path:
        """The path to write the temporary file beside: in TMPDIR, if the mount cannot rename."""
        if self._path.parent not in _without_rename:
            return self._path
        local_temp.clear_abandoned(folder := Path(tempfile.gettempdir()))
        return folder / self._path.name

    def _existing(self, overwrite: bool) -> os.stat_result | None:
        """The status of the file that a save would replace, or None. Raises if it may not."""
        if self._names_a_folder:
            raise StoreError(f"{self.name} names a folder. Add a file name to it.")
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        self._require_regular(status)
        if not overwrite:
            raise exists_error(self.name)
        return status

    def _require_regular(self, status: os.stat_result) -> None:
        if stat.S_ISDIR(status.st_mode):
            raise folder_error(self.name)
        if not stat.S_ISREG(status.st_mode):
            raise StoreError(f"{self.name} is a device, pipe or socket. Give the path of a file.")

    def _commit(self, staged: Path, *, overwrite: bool, durable: bool) -> None:
        if staged.parent != self._path.parent:
            self._copy_into_place(staged, overwrite=overwrite, durable=durable)
            return
        if not overwrite:
            try:
                with _if_supported():
                    # Unlike a rename, a link fails if another writer got there first.
                    os.link(staged, self._path)
                    return
            except FileExistsError:
                raise exists_error(self.name) from None
            self._existing(overwrite)
        try:
            with linux_io.freed_in_background(self._path):
                windows_io.replace(staged, self._path)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            if error.errno in (errno.ENOSYS, errno.ENOTSUP):
                _without_rename.add(self._path.parent)
            self._copy_into_place(staged, overwrite=overwrite, durable=durable)
            remote_temp.remove_or_warn(staged.unlink, str(staged.parent))

    def _copy_into_place(self, staged: Path, *, overwrite: bool, durable: bool) -> None:
        """Commit without a rename. A kill leaves part of a file, so the old one is kept too."""
        folder, name = self._path.parent, self._path.name
        earlier = [folder / found for found in remote_temp.earlier(name, os.listdir(folder))]
        kept = folder / remote_temp.aside_name(name) if overwrite and self._path.exists() else None
        if kept is not None:
            _copy(self._path, kept, "xb", durable)
        try:
            _copy(staged, self._path, "wb" if overwrite else "xb", durable)
        except FileExistsError:
            raise exists_error(self.name) from None
        except BaseException as error:
            try:
                if kept is not None:
                    _copy(kept, self._path, "wb", durable)
                    kept.unlink()
            except OSError:
                raise StoreError(
                    f"Could not write {self.name}. The old file is at {printable(kept, 400)}."
                ) from error
            raise
        for old in filter(None, (*earlier, kept)):
            remote_temp.remove_or_warn(old.unlink, str(folder))


class _SharedFile(SharedUpload):
    """One temporary file on a disk that all see, which each process writes at its own offsets."""

    def __init__(self, target: LocalFile, *, overwrite: bool, durable: bool) -> None:
        self._target, self._overwrite, self._durable = target, overwrite, durable
        self._publishing = contextlib.ExitStack()

    def begin(self) -> str:
        staging = self._target.staging(overwrite=self._overwrite, durable=self._durable)
        with self._publishing.enter_context(staging) as file:
            self._staged = Path(file.name)
        # A bucket's mount may give each handle a copy of its own, and keep the last that is closed.
        # This one stays open while the others write their probes, and would then undo them.
        with self._explaining():
            self._held = self._publishing.enter_context(io.FileIO(self._staged, "r+"))
        return self._staged.name

    def join(self, ticket: str, rank: int) -> None:
        self._staged = self._target.path.with_name(ticket)
        with self._staged.open("r+b") as file:
            file.seek(rank * self.smallest_part)
            file.write(b"\1")

    def sees_probes(self, ranks: range) -> bool:
        with self._held:
            self._held.write(b"\1")
        with self._staged.open("r+b", buffering=0) as file:
            probes = [file.seek(rank * self.smallest_part) and file.read(1) for rank in ranks]
            file.truncate(0)
        return all(probe == b"\1" for probe in probes)

    def write(self, span: range, size: int, part: int, fill: Callable[[Writer], None]) -> list[Any]:
        with self._explaining():
            file: io.BufferedWriter = io.BufferedWriter(io.FileIO(self._staged, "r+"), 1 << 20)
            with file:
                file.seek(span.start)
                with filling(file, len(span), durable=self._durable) as writer:
                    fill(digesting := DigestingWriter(writer))
        return [(span.start, span.stop, digesting.digest())]

    def holds(self, receipts: list[Any]) -> bool:
        with self._explaining(), contextlib.closing(LocalFile(str(self._staged)).open()) as reader:
            return all(
                digest_of(reader, range(start, stop)) == digest for start, stop, digest in receipts
            )

    def distrust(self) -> None:
        _without_sharing.add(self._target.path.parent)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except KerchiveError:
            raise
        except OSError as error:
            raise _write_error(self._target.name, error, is_committed=False) from error

    def commit(self, receipts: list[Any]) -> None:
        self._publishing.close()

    def close(self) -> None:
        # With an error, as `staging` would otherwise commit.
        self._publishing.__exit__(GeneratorExit, GeneratorExit(), None)


def _write_error(name: str, error: OSError, *, is_committed: bool) -> StoreError:
    outcome = (
        "The new file is in place, but may not survive a power cut."
        if is_committed
        else "Whatever was there before is unchanged."
    )
    failure = StoreError(f"Could not write {name}: {error.strerror}. {outcome}")
    failure.errno = error.errno
    return failure


def _copy(source: Path, target: Path, mode: str, durable: bool) -> None:
    with source.open("rb") as reader:
        writer = target.open(mode)
        try:
            with writer:
                shutil.copyfileobj(reader, writer, 1 << 20)
                writer.flush()
                if durable:
                    sync_if_supported(writer.fileno())
        except BaseException:
            with contextlib.suppress(OSError):
                target.unlink()
            raise


@contextlib.contextmanager
def filling(file: io.BufferedWriter, size: int, *, durable: bool) -> Iterator[FileWriter]:
    """A writer for a file's next `size` bytes, which are on the disk after it if `durable`."""
    linux_io.reserve(file.fileno(), size, file.tell())
    # After a failure, closing the file waits for the write that is under way.
    with contextlib.closing(threads.Worker("kerchive-disk")) as worker:
        yield FileWriter(file, worker, durable)
        worker.wait()
    file.flush()
    if durable:
        sync_if_supported(file.fileno())


def sync_if_supported(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the bytes in the drive's cache. Network mounts have only fsync.
        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _sync_folder(folder: Path) -> None:
    with _if_supported():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_if_supported(descriptor)
        finally:
            os.close(descriptor)
