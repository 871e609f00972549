"""Plain data comes back from the manifest's JSON as it was."""

import collections
import datetime

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerchive
from kerchive.snapshot.codec import Decoder, Encoder
from kerchive.snapshot.values import Value

ATOMS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=()))
    | st.binary(max_size=300)
    | st.datetimes()
    | st.timedeltas()
    | st.fractions()
    | st.uuids()
)
DATA = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


class KeepingArrays(Encoder):
    def __init__(self):
        super().__init__()
        self.arrays = {}

    def store(self, array, where, origin):
        path = f"#{len(self.arrays)}"
        self.arrays[path] = array
        return path


def through_json(value):
    encoder = KeepingArrays()
    text = msgspec.json.encode(encoder.encode(value, "state"))
    return Decoder(encoder.arrays.__getitem__).decode(msgspec.json.decode(text, type=Value))


@given(DATA)
def test_nested_data_keeps_its_values_and_types(value):
    assert repr(through_json(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        collections.deque([1, 2], maxlen=2),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        datetime.datetime(2026, 10, 25, 1, 30, fold=1),
        range(1, 9, 2),
        np.float16(0.1),
        np.array(["a", "é"]),
        np.array([b"a\0", b""], object),
        np.arange(6, dtype="int8").reshape(2, 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_special_containers_and_arrays_keep_what_makes_them_so(value):
    assert repr(through_json(value)) == repr(value)


def test_what_is_not_data_is_refused_with_its_path():
    with pytest.raises(kerchive.UnsavableError, match="state/a/1 is a object"):
        through_json({"a": [0, object()]})


def test_a_container_that_holds_itself_is_refused():
    circle = []
    circle.append(circle)
    with pytest.raises(kerchive.UnsavableError, match="contains itself"):
        through_json(circle)
