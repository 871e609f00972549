"""A pool never lends memory that an array still refers to."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kerchive.snapshot import buffers, pool

MB = 1 << 20


def pool_of(nbytes):
    made = []
    found = pool.Pool(lambda size: made.append(buffers.aligned(size)) or made[-1])
    found.reserve(nbytes)
    return found, made[0]


@given(st.lists(st.tuples(st.integers(1, 40 * MB), st.integers(0, 5)), max_size=30))
def test_no_two_arrays_share_memory(steps):
    lender, _ = pool_of(MB)
    held = {}
    for nbytes, slot in steps:
        # Only a view of a view is kept.
        new = lender.take(nbytes)[:].view(np.int8)
        assert len(new) == nbytes
        assert buffers.is_adoptable(new)
        assert not any(np.may_share_memory(new, other) for other in held.values())
        held[slot] = new


def test_two_arrays_at_a_time_always_fit_if_their_sum_does():
    lender, memory = pool_of(36 * MB)
    held = []
    for size in 30, 30, 70, 10, 90, 5, 95:
        held = [*held[-1:]]
        held.append(lender.take(size * MB))
        assert np.may_share_memory(held[-1], memory)


def test_files_are_read_into_a_pool_only_while_it_lends():
    lender, memory = pool_of(MB)
    with lender.lending():
        assert np.may_share_memory(pool.for_reading(MB), memory)
    assert not np.may_share_memory(pool.for_reading(MB), memory)
