"""Workers on a key-value store find their step again after a timeout or a restart."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from threads import SIZE, Store

import kerchive
from kerchive.distributed import WorkerGroup, group
from kerchive.distributed.transports import KeyValueTransport

SHORT, LONG = 0.1, 60


@pytest.fixture(autouse=True)
def _short_grace(monkeypatch):
    monkeypatch.setattr(group, "_GRACE_SECONDS", SHORT)


def call(transport, number, timeout=LONG, task="save"):
    """A call of three rounds. Returns the number that each worker gave it."""
    workers = WorkerGroup(transport, timeout)
    with workers.together(task):
        workers.exchange()
        return workers.exchange(number, lambda numbers: numbers)


def on_workers(keys, work):
    transports = [KeyValueTransport(Store(keys, rank)) for rank in range(SIZE)]
    with ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(work, transports))


@pytest.mark.parametrize("calls_before", [0, 1])
@pytest.mark.parametrize("late", [0, 2])
def test_the_call_after_one_that_timed_out_works(late, calls_before):
    given_up = threading.Barrier(SIZE)

    def work(transport):
        for _ in range(calls_before):
            call(transport, 0)
        if transport.rank == late:
            given_up.wait(LONG)
        # The late one is told at once, and does not wait for its own timeout.
        with pytest.raises(kerchive.ClusterError, match=r"Timed out after 0\.1 s"):
            call(transport, 1, LONG if transport.rank == late else SHORT)
        if transport.rank != late:
            given_up.wait(LONG)
        return [call(transport, number) for number in (2, 3)]

    assert on_workers({}, work) == [[[2] * SIZE, [3] * SIZE]] * SIZE


@pytest.mark.parametrize("calls_before", [0, 1])
@pytest.mark.parametrize("callers", [{0}, {2}, {0, 1}, {1, 2}])
@pytest.mark.parametrize(("task", "collectives"), [("save", 1), ("save elsewhere", 0)])
def test_skipped_calls_are_passed_over_if_they_differ_from_the_next(
    task, collectives, callers, calls_before
):
    collective = threading.Barrier(SIZE)

    def work(transport):
        for _ in range(calls_before):
            call(transport, 0)
        for _ in range(2 * (transport.rank in callers)):
            with pytest.raises(kerchive.ClusterError):
                call(transport, 1, SHORT, task)
        collective.wait(LONG)
        transport.store.count += collectives
        return [call(transport, number) for number in (2, 3)]

    assert on_workers({}, work) == [[[2] * SIZE, [3] * SIZE]] * SIZE


@pytest.mark.parametrize("counts", [(2, 1, 1), (1, 2, 2), (1, 1, 2), (1, 2, 1), (1, 2, 3)])
@pytest.mark.parametrize("late", [0, 2])
def test_uneven_sends_and_receives_do_not_pair_two_calls(late, counts):
    given_up = threading.Event()

    def work(transport):
        call(transport, 0)
        transport.store.count = counts[transport.rank]
        if transport.rank == late:
            given_up.wait(LONG)
        with pytest.raises(kerchive.ClusterError, match="Timed out"):
            call(transport, 1, SHORT)
        given_up.set()
        return call(transport, 2)

    assert on_workers({}, work) == [[2] * SIZE] * SIZE


def test_an_earlier_timeout_does_not_vouch_for_a_late_chief():
    given_up = threading.Barrier(SIZE)

    def work(transport):
        call(transport, 0)
        # After the first collective, the others have the count that the chief had before it.
        transport.store.count = 2 if transport.rank == 0 else 1
        for late in (2, 0):
            if transport.rank == late:
                given_up.wait(LONG)
            with pytest.raises(kerchive.ClusterError, match="Timed out"):
                call(transport, 1, SHORT)
            if transport.rank != late:
                given_up.wait(LONG)
            given_up.wait(LONG)
            transport.store.count += 1
        return call(transport, 2)

    assert on_workers({}, work) == [[2] * SIZE] * SIZE


@pytest.mark.parametrize("alone", [0, 2])
def test_calls_that_look_like_a_skipped_one_raise_and_say_why(alone):
    collective = threading.Barrier(SIZE)

    def work(transport):
        call(transport, 0)
        for number in range(3):
            if number or transport.rank == alone:
                with pytest.raises(kerchive.ClusterError, match=r"one call behind.*restart"):
                    call(transport, number, SHORT)
            collective.wait(LONG)

    on_workers({}, work)


def test_a_chief_that_is_late_within_a_call_does_not_pass_over_it():
    given_up = threading.Semaphore(0)

    def work(transport):
        call(transport, 0)
        workers = WorkerGroup(transport, SHORT if transport.rank else LONG)
        with pytest.raises(kerchive.ClusterError, match="Timed out"), workers.together("load"):
            workers.from_chief(lambda: [given_up.acquire(timeout=LONG) for _ in range(1, SIZE)])
            workers.poll("open", None, len)
        given_up.release()
        return call(transport, 2)

    assert on_workers({}, work) == [[2] * SIZE] * SIZE


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("calls_before", [0, 2])
def test_restarted_workers_take_no_message_of_the_dead_ones(calls_before, first):
    keys = {}

    def die(transport):
        for _ in range(calls_before):
            call(transport, -1)
        if transport.rank:
            with transport.call():
                transport.up(b"not even a message", SHORT)

    def work(transport):
        time.sleep(0 if transport.rank == first else SHORT)
        return [call(transport, number) for number in range(4)]

    on_workers(keys, die)
    assert keys
    assert on_workers(keys, work) == [[[number] * SIZE for number in range(4)]] * SIZE


@pytest.mark.parametrize("host", [0, 2])
def test_the_process_with_the_store_is_the_last_to_use_it(host, monkeypatch):
    monkeypatch.setattr(Store, "is_host", property(lambda store: store.rank == host))
    parting = set()

    def work(transport):
        call(transport, 0)
        time.sleep(0 if transport.rank == host else SHORT)
        parting.add(transport.rank)
        transport.part("gone", LONG)
        return len(parting)

    assert on_workers({}, work)[host] == SIZE


@pytest.mark.parametrize("host", [0, 2])
def test_calls_leave_no_keys_behind(host, monkeypatch):
    monkeypatch.setattr(Store, "is_host", property(lambda store: store.rank == host))
    on_workers(keys := {}, lambda transport: [call(transport, number) for number in range(5)])
    assert not keys
