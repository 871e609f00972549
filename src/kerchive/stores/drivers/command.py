"""A store that only a command-line tool can reach. Files pass through a local folder."""

import contextlib
import dataclasses
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from kerchive.errors import UsageError
from kerchive.stores import progress_bar, remote_temp
from kerchive.stores.base import Reader, Writer
from kerchive.stores.drivers.base import split
from kerchive.stores.drivers.folders import FolderDriver
from kerchive.stores.local import FileReader
from kerchive.stores.timeouts import ATTEMPTS, NoAnswer, TimedCalls, retried

_PLACEHOLDER = re.compile(r"\{(url|target|local)\}")
# What a tool says when it has not found something other than the file.
_UNREACHABLE = re.compile(
    r"(?i)\b(host ?(name)?|command) (was |could )?not (be )?found|unknown ?host|could not resolve"
)
_NEEDED = {
    "get": {"url", "local"},
    "put": {"url", "local"},
    "move": {"url", "target"},
    "delete": {"url"},
    "list": {"url"},
    "make_folder": {"url"},
}
# A tool does not say how far an upload is, so its deadline grows with the file.
_SLOWEST_BYTES_PER_SECOND = 1e6


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommandStore:
    """The commands of a store, each a list of arguments. No shell sees them.

    In an argument, `{url}` and `{target}` stand for URLs, and `{local}` for a local file.

    Args:
        get: Copies `{url}` to `{local}`.
        put: Copies `{local}` to `{url}`, which does not exist yet.
        move: Renames `{url}` to `{target}`.
        delete: Removes the file `{url}`.
        list: Prints what the folder `{url}` holds, one entry to a line.
        make_folder: Makes the folder `{url}` and its parents, if the store needs that.
        move_replaces: Whether `move` replaces an existing target in one step.
        entry: A pattern for a line of `list`, with the groups `name` and, for a folder, `folder`.
        missing: A pattern for the error text that means "there is no such file".
        denied: A pattern for the error text that means "access is denied".
        attempts: How often to try a command that fails otherwise. 1 if the tool itself retries.
        quote: Turns a URL into the tool's spelling of it.
        env: Variables to add to the tool's environment.

    Examples:
        >>> store = kerchive.CommandStore(
        ...     get=["vaultctl", "get", "{url}", "{local}"],
        ...     put=["vaultctl", "put", "{local}", "{url}"],
        ...     move=["vaultctl", "mv", "{url}", "{target}"],
        ...     delete=["vaultctl", "rm", "{url}"],
        ...     list=["vaultctl", "ls", "{url}"],
        ... )
        >>> kerchive.register_store("vault", store)

    Limits:
        - A file that a command replaces gets the store's default permissions.
        - An upload's `request_deadline` grows by a second for each MB.
        - A command fetches whole files. So kerchive looks for files that need a base only in a
          folder with the hidden file `.kerchive-bases`, which a save with `base=` leaves. Create
          that file in a folder that you fill with copies.
    """

    get: Sequence[str]
    put: Sequence[str]
    move: Sequence[str]
    delete: Sequence[str]
    list: Sequence[str]
    make_folder: Sequence[str] | None = None
    move_replaces: bool = False
    entry: str = r"(?:.*/)?(?P<name>[^/]+)(?P<folder>/)?"
    missing: str = r"(?i)no such file|not found|does not exist"
    denied: str = r"(?i)denied|forbidden|unauthori[sz]ed"
    attempts: int = ATTEMPTS
    quote: Callable[[str], str] = str
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name, needed in _NEEDED.items():
            command = getattr(self, name)
            if command is None and name == "make_folder":
                continue
            if not isinstance(command, list | tuple):
                raise UsageError(f'{name}= takes a list of arguments, such as ["tool", "{{url}}"].')
            if {found for word in command for found in _PLACEHOLDER.findall(str(word))} != needed:
                wanted = " and ".join(f"{{{placeholder}}}" for placeholder in sorted(needed))
                raise UsageError(f"The arguments of {name}= must use {wanted}, and no other.")
        for name in ("entry", "missing", "denied"):
            try:
                re.compile(getattr(self, name))
            except (re.error, TypeError) as error:
                raise UsageError(f"{name}= is not a pattern: {error}.") from None
        if "name" not in re.compile(self.entry).groupindex:
            raise UsageError("entry= needs a group for the file's name: (?P<name>...).")
        if not isinstance(self.attempts, int) or self.attempts < 1:
            raise UsageError("attempts= takes a whole number, 1 or more.")


class _Failed(OSError):
    """A command failed for a reason that may pass."""


class CommandDriver(FolderDriver):
    """Runs a `CommandStore`'s commands. Paths are whole URLs, so none can pass for an option."""

    def __init__(self, store: CommandStore, calls: TimedCalls) -> None:
        super().__init__(calls)
        self._store = store
        self.replaces_atomically = store.move_replaces
        self.reads_in_ranges = False

    def fetch(self, path: str, name: str) -> Reader:
        with _staging() as local, progress_bar.bar(f"Fetching {name}", None) as advance:

            def get() -> None:
                local.unlink(missing_ok=True)
                self._once(self._store.get, path, local=local, advance=advance)

            self._retried(get)
            return FileReader(io.FileIO(local), name)

    def listing(self, folder: str) -> dict[str, bool]:
        lines = re.split(r"\r*\n", self._retried(lambda: self._once(self._store.list, folder)))
        found = filter(None, (re.fullmatch(self._store.entry, line) for line in lines))
        return {entry["name"]: bool(entry.groupdict().get("folder")) for entry in found}

    def delete(self, path: str) -> None:
        self._retried(lambda: self._once(self._store.delete, path))

    def make_folder(self, folder: str) -> None:
        if command := self._store.make_folder:
            self._retried(lambda: self._once(command, folder))

    @contextlib.contextmanager
    def create(self, path: str, size: int, *, durable: bool) -> Iterator[Writer]:
        def put() -> None:
            try:
                self._once(self._store.put, path, local=local, size=size)
            except _Failed:
                self._discard(path)
                raise

        with _staging() as local:
            with local.open("wb") as file:
                yield file
            self._retried(put)

    def move(self, source: str, target: str, *, replace: bool) -> None:
        folder, name = split(target)
        if self.replaces_atomically and not replace and name in self.checked_entries(folder):
            raise FileExistsError(target)
        try:
            self._once(self._store.move, source, target=target)
        except _Failed:
            if not replace and name in self.entries(folder):
                raise FileExistsError(target) from None
            raise

    def _retried(self, action: Callable[[], str | None]) -> str:
        return retried(action, lambda e: isinstance(e, _Failed), self._store.attempts) or ""

    def _once(
        self,
        command: Sequence[str],
        url: str,
        *,
        target: str = "",
        local: Path | None = None,
        size: int = 0,
        advance: Callable[[int], object] = int,
    ) -> str:
        """Run a command and return its output, or raise what its error text stands for."""
        store = self._store
        values = {"url": store.quote(url), "target": store.quote(target), "local": str(local)}
        arguments = [_PLACEHOLDER.sub(lambda found: values[found[1]], str(w)) for w in command]
        patience = self.calls.deadline + size / _SLOWEST_BYTES_PER_SECOND
        status, output, errors = _execute(arguments, store.env, patience, local, advance)
        if status == 0:
            return output
        # A name in the message must not pass for its cause.
        said = (errors.strip() or output.strip())[-2000:]
        cause = _without_names(said, f"{url}/{target}")
        if re.search(store.denied, cause):
            raise PermissionError(said[-300:])
        if "Is a directory" in cause:
            raise IsADirectoryError(url)
        has_run = status not in (126, 127) and not _UNREACHABLE.search(cause)
        if has_run and re.search(store.missing, cause):
            raise FileNotFoundError(said[-300:])
        raise _Failed(f"{Path(arguments[0]).name} ended with status {status}: {said[-300:]}")


def _without_names(text: str, path: str) -> str:
    """Drop the names in `path` wherever they stand beside a slash or in quotes."""
    names = sorted(filter(None, path.split("/")), key=len, reverse=True)
    name = f"(?:{'|'.join(map(re.escape, names))})"
    return re.sub(rf"(?<=[/'\"`]){name}|{name}(?=/)", "", text)


def _execute(
    arguments: list[str],
    env: Mapping[str, str],
    patience: float,
    local: Path | None,
    advance: Callable[[int], object],
) -> tuple[int, str, str]:
    """Run a tool until it ends, or until `patience` seconds pass with no download growing."""
    if shutil.which(arguments[0]) is None:
        raise OSError(f"the command {arguments[0]} is not on the PATH")
    # Files, as a child of the tool could hold a pipe open for ever.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=os.environ | dict(env),
                start_new_session=True,
            )
        except OSError as error:
            # Not as it is: a missing interpreter would pass for a missing file on the store.
            raise OSError(
                f"the command {arguments[0]} cannot be started: {error.strerror}"
            ) from None
        try:
            staged, since = 0, time.monotonic()
            while process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(0.1, patience))
                if local is not None and local.is_dir():
                    # The tool would go on to download all that the folder holds.
                    raise IsADirectoryError(local)
                if local is not None and (now := _bytes_in(local.parent)) != staged:
                    advance(now - staged)
                    staged, since = now, time.monotonic()
                if process.poll() is None and time.monotonic() - since > patience:
                    raise NoAnswer(round(patience, 1))
        finally:
            if process.poll() is None:
                if sys.platform != "win32":
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.wait()
        output.seek(0)
        errors.seek(0)
        return process.returncode, os.fsdecode(output.read()), os.fsdecode(errors.read())


def _bytes_in(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except FileNotFoundError:
        return -1


@contextlib.contextmanager
def _staging() -> Iterator[Path]:
    root = Path(tempfile.gettempdir())
    for name in filter(remote_temp.is_abandoned, os.listdir(root)):
        shutil.rmtree(root / name, ignore_errors=True)
    folder = root / remote_temp.unfinished_name()
    folder.mkdir(0o700)
    try:
        yield folder / "file"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
