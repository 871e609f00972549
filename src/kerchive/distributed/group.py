"""Workers that go through the same steps, and fail together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec

from kerchive import busy, errors
from kerchive.display import printable
from kerchive.distributed.board import Board
from kerchive.distributed.transports import (
    AllGatherTransport,
    Cluster,
    KeyValueTransport,
    Transport,
)
from kerchive.errors import ClusterError, KerchiveError, UsageError

Answer = TypeVar("Answer")
# None detects the cluster, and False works on this process alone.
ClusterChoice: TypeAlias = "Cluster | Literal[False] | Apart | None"

TIMEOUT_SECONDS = 600.0
# The chief must time out first, as it alone knows who is missing.
_GRACE_SECONDS = 3.0
_ADVICE = (
    "Every worker must make the same calls in the same order; pass cluster=False for a call on "
    "one worker alone."
)


class _Failure(msgspec.Struct, array_like=True):
    """An error on one worker, to be raised on the others."""

    # The name of a class in `kerchive.errors`.
    kind: str
    message: str
    # For a call that others did not come to: who made it, and at which count of collectives.
    miss: tuple[int, int] | None = None


class _Message(msgspec.Struct, array_like=True):
    """What travels in a round, in either direction."""

    # What the sender has set out to do, which must be the same on all workers.
    task: str
    content: Any = None
    failure: _Failure | None = None


class WorkerGroup:
    """The workers of one job, as one of them sees it. Rank 0 is the chief.

    Messages are structs or plain data that MessagePack holds. A lone worker's are not copied.
    """

    def __init__(self, transport: Transport | None, timeout: float = TIMEOUT_SECONDS) -> None:
        self._transport = transport
        self.timeout = timeout
        # How often a worker that is busy for long must be heard from.
        self.heartbeat_seconds = min(timeout / 10, 5)
        self.rank, self.size = (0, 1) if transport is None else (transport.rank, transport.size)
        self.is_chief = self.rank == 0
        # The rank and the size by which this worker finds its own state in a file.
        self.seat = self.rank, self.size
        self._task = ""
        # The latest error that the other workers know of.
        self._shared: BaseException | None = None
        # Once a worker has gone silent, there is no use in waiting for it again.
        self._is_broken = False
        # The latest error for a wait that was in vain.
        self._missed: ClusterError | None = None

    @contextlib.contextmanager
    def together(self, task: str) -> Iterator[None]:
        """If the block fails on one worker, it fails on all. None leaves it before the others."""
        if self._transport is None:
            yield
            return
        outer, self._task = self._task, task
        with self._transport.call():
            try:
                yield
                self.exchange()
            except BaseException as error:
                if error is not self._shared:
                    self._share(self._transport, error)
                raise
            finally:
                self._task = outer
                if not (outer or self._is_broken or isinstance(self._shared, KeyboardInterrupt)):
                    with busy.flag():
                        self._transport.part()

    def before_exit(self) -> None:
        """Have the store's process end last, as JAX aborts the workers that outlive it."""
        if self._transport is not None:
            self._transport.part("gone", _GRACE_SECONDS)

    def _share(self, transport: Transport, error: BaseException) -> None:
        """Send a failure in place of this worker's next message, so that all stay in step."""
        self._shared = error
        message = msgspec.msgpack.encode(_Message(self._task, failure=self._describe(error)))
        patience = self.timeout if isinstance(error, Exception) else 0.0
        with busy.flag(), contextlib.suppress(Exception):
            transport.up(message, patience)
            transport.down(message, patience)

    def _describe(self, error: BaseException) -> _Failure:
        kind = next((c for c in type(error).__mro__ if c.__module__ == errors.__name__), None)
        said = str(error).encode(errors="replace").decode()
        if kind is None:
            said = f"{type(error).__name__}: {printable(said, 600)}"
        failure = _Failure((kind or ClusterError).__name__, f"On worker {self.rank}: {said}")
        if self._transport is not None and error is self._missed:
            failure.miss = self.rank, self._transport.note_miss()
        return failure

    def exchange(
        self,
        content: Any = None,
        decide: Callable[[list[Any]], Any] | None = None,
        *,
        sends: Any = Any,
        returns: Any = Any,
    ) -> Any:
        """Send `content` to the chief, and return what `decide` makes of everyone's there.

        `sends` and `returns` are the types of the content and of the answer, if they are structs.
        With no arguments, it is a barrier.
        """
        if self._transport is None:
            return decide([content]) if decide else None

        def answer(contents: list[Any]) -> Any:
            return decide(msgspec.convert(contents, list[sends])) if decide else None

        try:
            with busy.flag(), self._transport.call():
                return msgspec.convert(self._round(self._transport, content, answer), returns)
        except BaseException as error:
            self._shared = error
            raise

    def poll(
        self, task: str, content: Any, decide: Callable[[list[Any]], Any], **types: Any
    ) -> Any:
        """One `exchange` outside `together`, for a question that cannot fail."""
        outer, self._task = self._task, task
        try:
            return self.exchange(content, decide, **types)
        finally:
            self._task = outer

    def _round(self, transport: Transport, content: Any, decide: Callable[[list[Any]], Any]) -> Any:
        own: BaseException | None = None
        with self._explaining():
            arrived = transport.up(
                msgspec.msgpack.encode(_Message(self._task, content)), self.timeout
            )
        answer = _Message(self._task)
        if self.is_chief:
            try:
                answer = self._answer(arrived, decide)
            except BaseException as error:
                own, answer.failure = error, self._describe(error)
        with self._explaining():
            raw = transport.down(msgspec.msgpack.encode(answer), self.timeout + _GRACE_SECONDS)
        if own is not None:
            raise own
        if raw is None:
            silence = self._silence("the chief (worker 0)")
            left = _Message(self._task, failure=self._describe(silence))
            transport.give_up(msgspec.msgpack.encode(left))
            raise silence
        answer = msgspec.msgpack.decode(raw, type=_Message)
        if answer.failure is not None:
            if (miss := answer.failure.miss) is not None:
                # A worker has skipped that call if it comes with another task, or has trained on.
                # If in doubt it counts as late, as passing over its own call would pair two.
                is_other = answer.task != self._task
                has_skipped = is_other or transport.has_trained_with(*miss, self.timeout)
                if has_skipped and transport.skip_call():
                    return self._round(transport, content, decide)
                self._is_broken = True
            kind: type[KerchiveError] = getattr(errors, answer.failure.kind, ClusterError)
            raise kind(answer.failure.message)
        if answer.task != self._task:
            raise self._disagreement(answer.task, self.rank, self._task)
        return answer.content

    def _answer(self, arrived: list[bytes | None], decide: Callable[[list[Any]], Any]) -> _Message:
        messages = [msgspec.msgpack.decode(raw, type=_Message) for raw in arrived if raw]
        if failed := next((message for message in messages if message.failure), None):
            return failed
        if absent := [str(rank) for rank, raw in enumerate(arrived) if raw is None]:
            noun = "worker" if len(absent) == 1 else "workers"
            raise self._silence(f"{noun} {', '.join(absent)}")
        for rank, message in enumerate(messages):
            if message.task != self._task:
                raise self._disagreement(self._task, rank, message.task)
        return _Message(self._task, decide([m.content for m in messages]))

    def from_chief(self, action: Callable[[], Answer], kind: Any = Any) -> Answer:
        """Run `action` on the chief alone, and give its result, of type `kind`, to all."""
        if self._transport is None:
            return action()
        found: Answer = self.exchange(None, lambda _: action(), returns=kind)
        return found

    def branch(self) -> "WorkerGroup | None":
        """The same workers, for a background thread. None if the cluster has one channel."""
        if self._transport is None:
            return self
        transport = self._transport.branch()
        return None if transport is None else WorkerGroup(transport, self.timeout)

    def _silence(self, who: str) -> ClusterError:
        self._is_broken = True
        self._missed = ClusterError(
            f"Timed out after {self.timeout:g} s waiting for {who} to {self._task}: it has died, "
            f"is stuck, or never made the call. {_ADVICE} If it is only slow, raise timeout=. "
            "If it has skipped an earlier call like this one, it stays one call behind, so "
            "restart the workers."
        )
        return self._missed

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


class Apart(WorkerGroup):
    """A worker of a cluster, in a call that the others may or may not make. It waits for none."""

    def __init__(self, board: Board, place: str, timeout: float) -> None:
        """`place` names the call's file, in the same way on every worker."""
        super().__init__(None, timeout)
        self.board, self.place = board, place
        self.seat = board.store.rank, board.store.size


ALONE = WorkerGroup(None)
# Alone because no cluster was found, and not because the caller said so.
_NONE_FOUND = WorkerGroup(None)
_detected: KeyValueTransport | None = None
_board: Board | None = None


def worker_group(cluster: ClusterChoice, timeout: float = TIMEOUT_SECONDS) -> WorkerGroup:
    """The workers that the arguments `cluster=` and `timeout=` stand for."""
    global _detected
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise UsageError(f"timeout= takes a positive number of seconds, but got {timeout!r}.")
    if cluster is False:
        return ALONE
    if isinstance(cluster, Apart):
        return cluster
    if cluster is not None:
        if not isinstance(cluster, Cluster) or not 0 <= cluster.rank < cluster.size:
            raise UsageError(
                "cluster= takes False, or an object with a rank, a size and all_gather(message)."
            )
        return WorkerGroup(AllGatherTransport(cluster), timeout) if cluster.size > 1 else ALONE
    from kerchive.frameworks import kv_store

    if (store := kv_store.detect()) is None:
        return _NONE_FOUND
    if _detected is None or _detected.store.client is not store.client:
        _detected = KeyValueTransport(store)
    return WorkerGroup(_detected, timeout)


def apart(place: str, timeout: float) -> Apart | Literal[False]:
    """The `cluster=` of a call that the detected workers may make without each other."""
    global _board
    from kerchive.frameworks import kv_store

    if (store := kv_store.detect()) is None:
        return False
    if _board is None or _board.store.client is not store.client:
        _board = Board(store)
    return Apart(_board, place, timeout)


def require_one_writer(workers: WorkerGroup) -> None:
    """Refuse to save where each host of a JAX job would write the same file by itself."""
    from kerchive.frameworks import kv_store

    if workers is _NONE_FOUND and (count := kv_store.jax_processes()) > 1:
        raise UsageError(
            f"JAX runs on {count} processes that cannot reach each other, so each would write the "
            "same file by itself. Call jax.distributed.initialize() first thing in the script, on "
            "every process. Or, if no variable is split between processes, save only where "
            "jax.process_index() == 0, and pass cluster=False."
        )
