"""The names of what a save leaves beside a file while it runs, where no lock can guard them."""

import os
import re
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable

import xxhash

from kerchive.display import printable
from kerchive.errors import CheckpointWarning

ABANDONED_AFTER_SECONDS = 24 * 3600

# `hadoop fs -put` adds an ending of its own.
_UNFINISHED = re.compile(r"\.([0-9a-f]{8})-(\d{1,7})-(\d{1,12})-[0-9a-f]{16}\.kerchive-part.*")
_FLAG = ".flag-"
_SET_ASIDE = re.compile(r"(.+)\.\d{20}\.kerchive-previous", re.DOTALL)


def _process_table() -> str:
    """The same for processes that see each other's ids."""
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    return xxhash.xxh32_hexdigest(f"{socket.gethostname()} {namespace}".encode())


def unfinished_name() -> str:
    """A name for a file that is being written, which says by whom and since when."""
    writer = f"{_process_table()}-{os.getpid()}"
    return f".{writer}-{int(time.time())}-{os.urandom(8).hex()}.kerchive-part"


def flag_name(label: str) -> str:
    """A name for a flag, which is hidden and abandoned as an unfinished file is."""
    return f"{unfinished_name()}{_FLAG}{label}"


def label_of_flag(name: str) -> str | None:
    """The label in a flag's name. None for any other file."""
    return name.partition(_FLAG)[2] if _FLAG in name and is_unfinished(name) else None


def is_unfinished(name: str) -> bool:
    return _UNFINISHED.fullmatch(name) is not None


def is_abandoned(name: str) -> bool:
    """Whether a name is that of an unfinished file whose writer has died, or is a day old."""
    if (found := _UNFINISHED.fullmatch(name)) is None:
        return False
    if found[1] == _process_table() and sys.platform != "win32":
        try:
            os.kill(int(found[2]), 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return time.time() - int(found[3]) > ABANDONED_AFTER_SECONDS


def remove_or_warn(remove: Callable[[], object], place: str) -> None:
    """Remove a copy that a finished save no longer needs. If that fails, say that it stays."""
    try:
        remove()
    except FileNotFoundError:
        pass
    except Exception as error:
        # The type alone, as a driver's message may quote credentials.
        warnings.warn(
            f"The file is saved, but a copy that the save made in {printable(place, 400)} could "
            f"not be removed ({type(error).__name__}). Such copies have .kerchive- in their "
            "names. Allow deleting there, or remove them yourself.",
            CheckpointWarning,
            stacklevel=1,
        )


def aside_name(name: str) -> str:
    """A name for the old version of a file while its successor is moved into place."""
    return f"{name}.{time.time_ns():020d}.kerchive-previous"


def earlier(name: str, names: Iterable[str]) -> list[str]:
    """The versions of a file that were set aside, oldest first."""
    return sorted(n for n in names if (found := _SET_ASIDE.fullmatch(n)) and found[1] == name)


def visible(names: Iterable[str]) -> list[str]:
    """The files that can be read, each under its own name."""
    finished = (name for name in names if not is_unfinished(name))
    return sorted({found[1] if (found := _SET_ASIDE.fullmatch(n)) else n for n in finished})
