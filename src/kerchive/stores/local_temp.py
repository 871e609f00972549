"""Temporary files that say whether their writer is alive.

A writer holds a lock on its file, which the system drops when the writer dies. Locks may not
reach across hosts, so the name carries the host, and other hosts' files are judged by age alone.
"""

import contextlib
import io
import os
import re
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from kerchive.stores.remote_temp import ABANDONED_AFTER_SECONDS

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\.(?P<target>.*)\.(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.kerchive-tmp", re.DOTALL)
# So much of the target's name goes into that of its temporary file.
NAME_CHARACTERS = 40
_BUFFER_BYTES = 1 << 20


def _host() -> str:
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())


def _try_lock(descriptor: int, *, shared: bool = False) -> bool | None:
    """True once locked, False if another holds the lock, and None where there are no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextlib.contextmanager
def claim(target: Path) -> Iterator[tuple[io.BufferedWriter, Path]]:
    """Open a new file beside `target`, and remove it afterwards unless it was renamed."""
    while True:
        # os.urandom, as drawing from `random` would change the user's random state.
        writer = f"{_host()}-{os.urandom(8).hex()}"
        path = target.with_name(f".{target.name[:NAME_CHARACTERS]}.{writer}.kerchive-tmp")
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_remove, path)
            file: io.BufferedWriter = io.BufferedWriter(io.FileIO(path, "x"), _BUFFER_BYTES)
            cleanup.callback(_close_quietly, file)
            locked = _try_lock(file.fileno())
            if locked is False or not path.exists():
                continue  # Another writer cleared it in the instant before the lock.
            if locked:
                # A second descriptor keeps the lock between closing the file and renaming it.
                cleanup.callback(os.close, os.dup(file.fileno()))
            yield file, path
            return


def is_temporary(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def clear_abandoned(folder: Path) -> None:
    """Remove what dead writers left. No failure here is worth failing a save for."""
    with contextlib.suppress(OSError):
        claimed(folder)


def claimed(folder: Path) -> set[str]:
    """The names of the targets that living writers have claimed. It removes the others' files."""
    found = set()
    for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
        with contextlib.suppress(OSError):
            _clear_if_abandoned(folder / match[0], same_host=match["host"] == _host())
        if (folder / match[0]).exists():
            found.add(match["target"])
    return found


def _clear_if_abandoned(path: Path, *, same_host: bool) -> None:
    flags = getattr(os, "O_NONBLOCK", 0)
    try:
        # On NFS, an exclusive lock needs a descriptor that is open for writing.
        descriptor, is_shared = os.open(path, os.O_RDWR | flags), False
    except PermissionError:
        descriptor, is_shared = os.open(path, os.O_RDONLY | flags), True
    try:
        locked = _try_lock(descriptor, shared=is_shared)
        is_old = time.time() - os.fstat(descriptor).st_mtime > ABANDONED_AFTER_SECONDS
        if locked and same_host:
            path.unlink()  # While locked, so that a writer who is just starting notices.
            return
    finally:
        os.close(descriptor)
    if locked is not False and is_old:
        path.unlink()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _close_quietly(file: io.BufferedWriter) -> None:
    with contextlib.suppress(OSError):
        file.close()
