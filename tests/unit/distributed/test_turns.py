"""Saves by workers that do not know whether the others make the same call."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threads import SIZE, Store

import kerchive
from kerchive.distributed import ALONE, Apart, own_state
from kerchive.distributed.board import Board
from kerchive.loading import sources
from kerchive.saving.target import SaveTarget
from kerchive.snapshot import rank_view
from without_keras import Variable


class Workers:
    def __init__(self, model, path):
        self.model, self.path, self.keys = model, path, {}
        self.boards = [Board(Store(self.keys, rank)) for rank in range(SIZE)]

    def save(self, rank, own, weight=0.0, *, frozen=(), path=None, timeout=60):
        state = {
            "weight": Variable(np.full(2, weight)),
            "statistic": Variable(np.full(2, own), is_trainable=False),
            "frozen": Variable(np.asarray(frozen), is_trainable=False),
            "number": own,
        }
        cluster = Apart(self.boards[rank], str(self.path), timeout)
        kerchive.save(self.model, path or self.path, state=state, cluster=cluster, durable=False)

    def barrier(self):
        for board in self.boards:
            board.store.count += 1

    def stored(self, path=None):
        """What each worker gets back, and then what any other reader sees."""
        snapshot = sources.find(ALONE, path or self.path, None).snapshot()
        views = [rank_view.view(snapshot, rank, SIZE) for rank in range(SIZE)]
        found = [int(view.tensor("@state/statistic")[0]) for view in views]
        assert [view.manifest.state.values["@state/number"] for view in views] == found
        return [*found, int(snapshot.tensor("@state/statistic")[0])]


@pytest.fixture
def workers(model, tmp_path):
    return Workers(model, tmp_path / "m.h5")


@pytest.mark.parametrize("order", list(itertools.permutations(range(SIZE))))
def test_each_keeps_its_own_state_in_any_order_also_after_a_save_by_one(workers, order):
    workers.save(0, 99)
    assert workers.stored() == [99] * 4
    workers.barrier()
    for rank in order:
        workers.save(rank, 10 + rank)
    assert workers.stored() == [10, 11, 12, 10]


def test_the_first_of_those_that_save_stands_in_for_the_rest(workers):
    workers.save(1, 11), workers.save(2, 12)
    assert workers.stored() == [11, 11, 12, 11]


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_save_by_one_takes_nothing_from_an_earlier_save_by_all(workers, has_trained):
    for rank in range(SIZE):
        workers.save(rank, 10 + rank)
    if not has_trained:
        workers.barrier()
    workers.save(0, 20, weight=float(has_trained))
    assert workers.stored() == [20] * 4


def test_a_slow_writer_does_not_undo_the_others_and_spares_one_the_write(workers, monkeypatch):
    has_begun, have_pinned = threading.Event(), threading.Semaphore(0)
    send, turn, writes = SaveTarget.send, Board.turn, []

    def slow(*args, **options):
        if not writes:
            has_begun.set()
            assert all(have_pinned.acquire(timeout=60) for _ in range(SIZE))
        writes.append(None)
        return send(*args, **options)

    monkeypatch.setattr(SaveTarget, "send", slow)
    monkeypatch.setattr(Board, "turn", lambda *args: have_pinned.release() or turn(*args))
    with ThreadPoolExecutor(SIZE) as pool:
        saves = [pool.submit(workers.save, 0, 10)]
        assert has_begun.wait(60)
        saves += [pool.submit(workers.save, rank, 10 + rank) for rank in (1, 2)]
    assert [save.result() for save in saves] == [None] * SIZE
    assert workers.stored() == [10, 11, 12, 10] and len(writes) == 2


def test_a_worker_with_a_disk_of_its_own_gets_a_file_too(workers, tmp_path):
    workers.save(0, 10), workers.save(1, 11, path=tmp_path / "other.h5")
    assert workers.stored(tmp_path / "other.h5") == [10, 11, 10, 10]


def test_large_frozen_weights_stay_off_the_store_and_a_difference_in_them_is_told(workers):
    frozen = np.zeros(own_state.MOST_BYTES + 1, "uint8")
    workers.save(0, 10, frozen=frozen), workers.save(1, 11, frozen=frozen)
    assert workers.stored() == [10, 11, 10, 10]
    assert sum(len(value) for (value,) in workers.keys.values()) < 10_000
    with pytest.warns(kerchive.CheckpointWarning, match="without the own state of worker"):
        workers.save(2, 12, frozen=frozen + 1)
    assert workers.stored() == [12] * 4


def test_a_worker_that_outlives_the_store_still_saves(workers):
    workers.boards[1].store.client = None
    with pytest.warns(kerchive.CheckpointWarning, match="cannot be reached"):
        workers.save(1, 11)
    assert workers.stored() == [11] * 4


def test_a_turn_that_is_never_given_back_is_taken(workers):
    dead, living, _ = workers.boards
    with (
        dead.turn("file", 60),
        pytest.warns(kerchive.CheckpointWarning, match="taken for dead"),
        living.turn("file", 0.01),
    ):
        pass


def test_a_restarted_worker_takes_back_the_turn_that_it_died_with(workers, recwarn):
    with workers.boards[1].turn("file", 60), Board(Store(workers.keys, 1)).turn("file", 60):
        assert not recwarn


def test_old_notes_are_taken_down(workers):
    for number in range(100):
        workers.boards[0].pin(f"file{number // 2}", "", b"state")
    assert len(workers.keys) == 32
