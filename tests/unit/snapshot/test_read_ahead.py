"""Reading ahead keeps the order, and holds little beside the largest item."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerchive.snapshot import read_ahead

MB = 1 << 20


@given(st.lists(st.integers(0, 100 * MB) | st.integers(0, 10 * MB), max_size=40))
def test_items_come_in_order_and_few_are_held(sizes):
    held, peaks, lock = {}, [0], threading.Lock()

    def read(batch):
        with lock:
            held.update(batch)
            peaks.append(sum(held.values()))
        return batch

    arrived = []
    for batch in read_ahead.batches(enumerate(sizes), lambda item: item[1], read):
        with lock:
            arrived += (held.pop(number) for number, _ in batch)
    assert arrived == sizes
    assert max(peaks) <= max([0, *sizes]) + 72 * MB


def test_a_failure_does_not_wait_for_the_other_reads():
    has_failed, ended = threading.Event(), []

    def read(batch):
        if batch == ["first"]:
            raise OSError("gone")
        ended.append(has_failed.wait(30))

    with pytest.raises(OSError, match="gone"):
        list(read_ahead.batches(["first", "second"], lambda item: 20 * MB, read))
    assert ended == []
    has_failed.set()
