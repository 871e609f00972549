"""Keep a base from being replaced or removed while a file in its folder needs it.

A base does not know its dependents, and anyone may copy one, so the folder's files are read.

A save that is still under way has no file to read. It raises a flag in the folder, and so does
whoever is about to remove a base. Each looks for the other's flag only after raising its own, so
at least one of the two sees the other, and gives way.
"""

import contextlib
import functools
import mimetypes
import os
from collections.abc import Callable, Collection, Iterator

import xxhash

from kerchive import threads
from kerchive.display import printable
from kerchive.errors import ChangedError, FormatError, NotFoundError, StoreError, UsageError
from kerchive.formats.base import RawFile
from kerchive.formats.native import ArchiveFile, peek
from kerchive.formats.native.writer import ArchiveWriter
from kerchive.stores import Address, local_temp
from kerchive.stores.base import is_denied
from kerchive.stores.local import LocalFile
from kerchive.stores.upload import write_bytes

BASE_EXTENSION = ".kerchive-base"

# Some stores fetch a whole file to read any of it. There, only folders with this file are searched.
_MARKER = ".kerchive-bases"
# Of the files whose names do not say that they are HDF5, only so many are opened.
_MOST_OTHER_FILES = 200
_OPENED_AT_ONCE = 16
_UNDER_WAY = "a save that is under way"


def _needed(name: str) -> str:
    """The flag of a save that refers to a base."""
    return f"needed-{xxhash.xxh64_hexdigest(os.fsencode(name))}"


def _going(name: str) -> str:
    """The flag of a base that is being removed. On a disk, any save to that name shows it too."""
    return name[: local_temp.NAME_CHARACTERS]


@contextlib.contextmanager
def relying_on(folder: Address, name: str) -> Iterator[bool]:
    """Keep a base in place during a save. Yields False if it is already being removed.

    It may also have gone just before, so the caller then checks that it is there.
    """
    if not (folder.reads_in_ranges or name.endswith(BASE_EXTENSION)):
        write_bytes(folder.child(_MARKER), b"\n")
    with folder.flag(_needed(name)):
        yield _going(name) not in folder.flags()


@contextlib.contextmanager
def removing(
    folder: Address, names: Collection[str], *, ignored: Callable[[str], bool] = lambda name: False
) -> Iterator[dict[str, str]]:
    """Yield those of the files that must stay, each with what needs it. Remove the rest inside.

    The `ignored` files are not read.
    """
    with contextlib.ExitStack() as flags:
        for name in names:
            # On a remote store, a flag for every checkpoint would cost each save two requests.
            # So no save takes one as its base there.
            if isinstance(folder, LocalFile) or name.endswith(BASE_EXTENSION):
                flags.enter_context(folder.flag(_going(name)))
        yield _in_use(folder, names, ignored, None)


def check_replacing(target: Address, successor: ArchiveWriter | None = None) -> None:
    """Refuse to replace a file that another needs. Call it just before the new one's commit.

    `successor` is the new file. If that holds all that the others need, they lose nothing.
    """
    try:
        for folder, name in target.places() if target.was_seen() else ():
            for dependent in _in_use(folder, [name], lambda name: False, successor).values():
                raise refusal(target.name, dependent, "Save under another name")
    except StoreError as error:
        # The right to write does not bring the right to list or to read.
        if not is_denied(error):
            raise


def _in_use(
    folder: Address,
    names: Collection[str],
    ignored: Callable[[str], bool],
    successor: ArchiveWriter | None,
) -> dict[str, str]:
    """Those of the named files that a file or a save needs, each with one that does."""
    is_cheap = folder.reads_in_ranges or any(name.endswith(BASE_EXTENSION) for name in names)
    if not (names and (is_cheap or folder.child(_MARKER).was_seen())):
        return {}
    # Flags are read before files, since a save lowers its flag only once its file is there.
    raised = folder.flags()
    under_way = {name: _UNDER_WAY for name in names if _needed(name) in raised}
    return under_way | _dependents(folder, names, ignored, successor)


def refusal(base: str, dependent: str, way_out: str) -> UsageError:
    """The error for a call that would destroy a base."""
    if dependent == _UNDER_WAY:
        return UsageError(f"{base} is the base of {dependent}, so it stays as it is. {way_out}.")
    shown = printable(dependent)
    return UsageError(
        f"{base} is the base of {shown} in the same folder, so it stays as it is. {way_out}, or "
        f"first remove {shown}. `kerchive convert {shown} whole.h5` makes a copy with no base."
    )


def _dependents(
    folder: Address,
    names: Collection[str],
    ignored: Callable[[str], bool],
    successor: ArchiveWriter | None,
) -> dict[str, str]:
    """Those of the named files that another needs, each with one such file."""
    named = {_real_name(folder, name): name for name in names}
    real_name = functools.cache(functools.partial(_real_name, folder))
    found = {}
    for dependent, bases in _bases_by_file(folder, lambda n: n in names or ignored(n)).items():
        for base in bases:
            name = named.get(real_name(base))
            if name and name not in found and _needs(folder, dependent, base, successor):
                found[name] = dependent
    return found


def _real_name(folder: Address, name: str) -> str:
    """A name that is the same for a file and for a link to it."""
    return os.path.normcase(folder.child(name).path) if isinstance(folder, LocalFile) else name


def _needs(folder: Address, name: str, base: str, successor: ArchiveWriter | None) -> bool:
    """Whether a file can be read with this base, and could not with `successor` in its place."""
    # Only now, as it brings the readers of every format, and most folders have no base.
    from kerchive import detect

    try:
        with contextlib.closing(detect.open_archive(folder, name)) as file:
            if base not in file.manifest.bases:
                return False
            number = file.manifest.bases.index(base)
            # This fails if its real base is another file of the same name.
            file.bases.file(number)
            return successor is None or not all(
                successor.holds(reference.path, file.manifest.tensors[path], file.checksums(path))
                for path, reference in file.manifest.references.items()
                if reference.base == number
            )
    except (FormatError, NotFoundError):
        return False


@functools.lru_cache(16)
def _last_seen(folder: str) -> dict[str, tuple[object, list[str]]]:
    """The version and the bases of each file in a folder, as this process last saw them."""
    return {}


def _bases_by_file(folder: Address, ignored: Callable[[str], bool]) -> dict[str, list[str]]:
    """The bases that the folder's files name. Only new and changed files are read."""
    versions = folder.versions(lambda name: may_be_archive(name) and not ignored(name))
    others = [name for name in sorted(versions) if not _is_named_hdf5(name)]
    for name in others[_MOST_OTHER_FILES:]:
        del versions[name]
    seen = _last_seen(folder.name)
    known = seen.copy()
    now = {n: known[n] for n, version in versions.items() if n in known and known[n][0] == version}
    unread = [name for name in versions if name not in now]

    def read(name: str) -> tuple[object, list[str]]:
        return _read(folder.child(name), versions[name], known.get(name))

    if isinstance(folder, LocalFile) or len(unread) < 2:
        now.update(zip(unread, map(read, unread), strict=True))
    else:
        with threads.Pool(_OPENED_AT_ONCE, "kerchive-read") as pool:
            now.update(zip(unread, pool.map(read, unread), strict=True))
    seen.clear()
    seen.update(now)
    return {name: bases for name, (_, bases) in sorted(now.items()) if bases}


def _read(
    file: Address, version: object, before: tuple[object, list[str]] | None
) -> tuple[object, list[str]]:
    """A file's version, and the bases that it names. `version` is None if the listing had none."""
    try:
        with contextlib.closing(file.open()) as reader:
            version = version or getattr(reader, "version", None) or object()
            if before is not None and before[0] == version:
                return before
            raw = RawFile(file.name, reader)
            if peek.may_have_references(raw):
                with contextlib.closing(ArchiveFile(raw)) as archive:
                    return version, archive.manifest.bases
    except FormatError:
        pass
    except ChangedError:
        return _read(file, None, None)
    except StoreError as error:
        # A pipe, a link that leads nowhere or another user's file must not stop a save.
        if not (
            isinstance(error, NotFoundError) or isinstance(file, LocalFile) or is_denied(error)
        ):
            raise
        return object(), []
    return version, []


def _is_named_hdf5(name: str) -> bool:
    """Also for a copy such as `adapter.h5.bak`."""
    return ".h5" in name.lower() or ".hdf5" in name.lower()


def may_be_archive(name: str) -> bool:
    """False for kerchive's own helper files, and for images, texts and the like."""
    if name.startswith(".kerchive-") or name.endswith(BASE_EXTENSION):
        return False
    kind = mimetypes.types_map.get(f".{name.rpartition('.')[2].lower()}", "")
    return _is_named_hdf5(name) or not kind.startswith(("image/", "audio/", "video/", "text/"))
