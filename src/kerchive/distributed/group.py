"""Workers that go through the same steps, and fail together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec

from kerchive import errors
from kerchive.display import printable
from kerchive.distributed.transports import (
    AllGatherTransport,
    Cluster,
    KeyValueTransport,
    Transport,
)
from kerchive.errors import ClusterError, KerchiveError, UsageError

Answer = TypeVar("Answer")
# None detects the cluster, and False works on this process alone.
ClusterChoice: TypeAlias = Cluster | Literal[False] | None

TIMEOUT_SECONDS = 600.0
# The chief must time out first, as it alone knows who is missing.
_GRACE_SECONDS = 3.0
_ADVICE = (
    "Every worker must make the same calls in the same order; pass cluster=False for a call on "
    "one worker alone."
)


class _Message(msgspec.Struct, array_like=True):
    task: str
    content: Any = None
    # The name of an error's class, and what it says.
    failure: tuple[str, str] | None = None


class WorkerGroup:
    """Messages are plain data that MessagePack holds. Alone, they are not copied."""

    def __init__(self, link: Transport | None, timeout: float = TIMEOUT_SECONDS) -> None:
        self._link = link
        self.timeout = timeout
        self.rank, self.size = (0, 1) if link is None else (link.rank, link.size)
        self.is_chief = self.rank == 0
        self._task = ""
        self._shared: BaseException | None = None
        # Once a worker has gone silent, there is no use in waiting for it again.
        self._is_broken = False

    @contextlib.contextmanager
    def together(self, task: str) -> Iterator[None]:
        """If the block fails on one worker, it fails on all. None leaves it before the others."""
        if self._link is None:
            yield
            return
        outer, self._task = self._task, task
        try:
            yield
            self.exchange()
        except BaseException as error:
            if error is not self._shared:
                self._share(self._link, error)
            raise
        finally:
            self._task = outer
            if not (outer or self._is_broken or isinstance(self._shared, KeyboardInterrupt)):
                self._link.part()

    def _share(self, link: Transport, error: BaseException) -> None:
        self._shared = error
        message = msgspec.msgpack.encode(_Message(self._task, failure=self._describe(error)))
        patience = self.timeout if isinstance(error, Exception) else 0.0
        with contextlib.suppress(Exception):
            link.up(message, patience)
            link.down(message, patience)

    def _describe(self, error: BaseException) -> tuple[str, str]:
        kind = next((c for c in type(error).__mro__ if c.__module__ == errors.__name__), None)
        said = str(error).encode(errors="replace").decode()
        if kind is None:
            said = f"{type(error).__name__}: {printable(said, 600)}"
        return (kind or ClusterError).__name__, f"On worker {self.rank}: {said}"

    def exchange(
        self, content: Any = None, decide: Callable[[list[Any]], Any] | None = None
    ) -> Any:
        """Send `content` to the chief, and return what `decide` makes of everyone's there."""
        if self._link is None:
            return decide([content]) if decide else None
        try:
            return self._round(self._link, content, decide)
        except BaseException as error:
            self._shared = error
            raise

    def poll(self, task: str, content: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """One `exchange` outside `together`, for a question that cannot fail."""
        outer, self._task = self._task, task
        try:
            return self.exchange(content, decide)
        finally:
            self._task = outer

    def _round(
        self, link: Transport, content: Any, decide: Callable[[list[Any]], Any] | None
    ) -> Any:
        own: BaseException | None = None
        with self._explaining():
            arrived = link.up(msgspec.msgpack.encode(_Message(self._task, content)), self.timeout)
        answer = _Message(self._task)
        if self.is_chief:
            try:
                answer = self._answer(arrived, decide)
            except BaseException as error:
                own, answer.failure = error, self._describe(error)
        with self._explaining():
            raw = link.down(msgspec.msgpack.encode(answer), self.timeout + _GRACE_SECONDS)
        if own is not None:
            raise own
        if raw is None:
            raise self._silence("the chief (worker 0)")
        answer = msgspec.msgpack.decode(raw, type=_Message)
        if answer.failure is not None:
            kind: type[KerchiveError] = getattr(errors, answer.failure[0], ClusterError)
            raise kind(answer.failure[1])
        if answer.task != self._task:
            raise self._disagreement(answer.task, self.rank, self._task)
        return answer.content

    def _answer(
        self, arrived: list[bytes | None], decide: Callable[[list[Any]], Any] | None
    ) -> _Message:
        messages = [msgspec.msgpack.decode(raw, type=_Message) for raw in arrived if raw]
        if failed := next((message for message in messages if message.failure), None):
            return failed
        if absent := [str(rank) for rank, raw in enumerate(arrived) if raw is None]:
            raise self._silence(f"worker{'s' * (len(absent) > 1)} {', '.join(absent)}")
        for rank, message in enumerate(messages):
            if message.task != self._task:
                raise self._disagreement(self._task, rank, message.task)
        return _Message(self._task, decide([m.content for m in messages]) if decide else None)

    def from_chief(self, action: Callable[[], Answer], kind: Any = Any) -> Answer:
        """Run `action` on the chief alone, and give its result, of type `kind`, to all."""
        if self._link is None:
            return action()
        found: Answer = msgspec.convert(self.exchange(None, lambda _: action()), kind)
        return found

    def branch(self) -> "WorkerGroup | None":
        """The same workers, for a background thread. None if the engine has one line only."""
        if self._link is None:
            return self
        link = self._link.branch()
        return None if link is None else WorkerGroup(link, self.timeout)

    def _silence(self, who: str) -> ClusterError:
        self._is_broken = True
        return ClusterError(
            f"Timed out after {self.timeout:g} s waiting for {who} to {self._task}: it has died, "
            f"is stuck, or never made the call. {_ADVICE} If it is only slow, raise timeout=."
        )

    def _disagreement(self, chiefs: str, rank: int, theirs: str) -> ClusterError:
        return ClusterError(
            f"Worker 0 set out to {chiefs}, but worker {rank} to {theirs}. {_ADVICE}"
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_broken = True
            raise ClusterError(
                f"Lost touch with the other workers while trying to {self._task}; one of them "
                f"has probably died. {type(error).__name__}: {printable(error, 300)}"
            ) from error


ALONE = WorkerGroup(None)
_detected: KeyValueTransport | None = None


def worker_group(cluster: ClusterChoice, timeout: float = TIMEOUT_SECONDS) -> WorkerGroup:
    global _detected
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise UsageError(f"timeout= takes a positive number of seconds, but got {timeout!r}.")
    if cluster is False:
        return ALONE
    if cluster is not None:
        if not isinstance(cluster, Cluster) or not 0 <= cluster.rank < cluster.size:
            raise UsageError(
                "cluster= takes False, or an object with a rank, a size and all_gather(message)."
            )
        return WorkerGroup(AllGatherTransport(cluster), timeout) if cluster.size > 1 else ALONE
    from kerchive.frameworks import kv_store

    if (board := kv_store.detect()) is None:
        return ALONE
    if _detected is None or _detected.board.client is not board.client:
        _detected = KeyValueTransport(board)
    return WorkerGroup(_detected, timeout)
