"""Opening and replacing a file on Windows, where an open file is otherwise held in place."""

import io
import os
import sys
from pathlib import Path

from kerchive.stores import remote_temp, timeouts

_SHARE_READ_WRITE_AND_DELETE = 7
# With doubling pauses, about eight seconds: time for a virus scanner or an indexer to let go.
_ATTEMPTS = 6


def open_for_reading(path: Path) -> io.FileIO:
    """Open a file such that others may still rename and delete it, as on any other system."""
    if sys.platform != "win32":
        return io.FileIO(path)
    import _winapi
    import msvcrt

    handle = _winapi.CreateFile(
        str(path),
        _winapi.GENERIC_READ,
        _SHARE_READ_WRITE_AND_DELETE,
        0,
        _winapi.OPEN_EXISTING,
        0,
        0,
    )
    return io.FileIO(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT))


def replace(source: Path, target: Path) -> None:
    """`os.replace`, which on Windows also works while kerchive has the target open."""
    if sys.platform != "win32":
        os.replace(source, target)
        return
    try:
        timeouts.retried(
            lambda: _replace_open_file(source, target),
            lambda error: isinstance(error, PermissionError),
            _ATTEMPTS,
        )
    except PermissionError as error:
        why = "another program has it open, or it is read-only. Close it, or save to another name"
        raise PermissionError(error.errno, why) from error


def _replace_open_file(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except PermissionError:
        # Windows replaces no open file, but it renames one whose readers allow that.
        aside = target.with_name(remote_temp.aside_name(target.name))
        os.rename(target, aside)
        try:
            os.replace(source, target)
        except BaseException:
            os.rename(aside, target)
            raise
        remote_temp.remove_or_warn(aside.unlink, str(target.parent))
