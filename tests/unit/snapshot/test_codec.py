"""Plain data comes back from the manifest's JSON as it was."""

import collections
import datetime
import itertools
import math
import pickle
import types

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kept
import kerchive
from kerchive.snapshot.codec import Decoder, Encoder
from kerchive.snapshot.values import Array, Compound, Fields, Items, Text, Value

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


ARRAYS = st.builds(
    lambda shape, dtype: np.arange(math.prod(shape)).reshape(shape).astype(dtype),
    st.lists(st.integers(0, 2), max_size=2),
    st.sampled_from(["float32", "int8", "bool", "U2", "datetime64[s]"]),
)
ITEMS = st.recursive(
    ATOMS | ARRAYS | st.sampled_from([*kept.Mode, np.float32(0.5), kept.PARIS, frozenset([1])]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=1) | st.integers(), inner, max_size=2)
        | st.builds(kept.Moments, inner)
        | st.builds(kept.Config, inner)
        | st.builds(types.SimpleNamespace)
    ),
    max_leaves=5,
)


@given(st.lists(ITEMS, min_size=1, max_size=6), st.sampled_from([list, tuple, "dict"]))
def test_a_long_container_is_packed_and_keeps_its_values_and_types(items, kind):
    items = [np.zeros(1) for _ in range(1200)] + items * 3
    value = dict(enumerate(items)) if kind == "dict" else kind(items)
    encoder = KeepingArrays()
    text = msgspec.json.encode(encoder.encode(value, "state"))
    assert len(encoder.arrays) < 600
    returned = Decoder(encoder.arrays.__getitem__).decode(msgspec.json.decode(text, type=Value))
    assert type(returned) is type(value) and len(returned) == len(value)
    numbers = range(1199, len(items))
    assert repr([returned[n] for n in numbers]) == repr([value[n] for n in numbers])


def test_a_replay_buffer_takes_less_room_than_its_pickle_and_shares_as_it_did():
    buffer, encoder = kept.buffer(5000), KeepingArrays()
    text = msgspec.json.encode(encoder.encode(buffer, "state"))
    assert len(text) + sum(a.nbytes for a in encoder.arrays.values()) < len(pickle.dumps(buffer))
    first, second, *_ = returned = through_json(buffer)
    assert returned.maxlen == buffer.maxlen and first.next_state is second.state


def test_a_long_list_whose_items_refer_to_each_other_is_refused():
    nodes = [types.SimpleNamespace(state=np.zeros(1)) for _ in range(2000)]
    for before, after in itertools.pairwise(nodes):
        before.after, after.before = after, before
    with pytest.raises(kerchive.UnsavableError, match="contains itself"):
        through_json(nodes)


@pytest.mark.parametrize("name", kept.plain())
def test_structs_zones_and_structured_arrays(name):
    assert repr(through_json(value := kept.plain()[name])) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Text("fraction", "1e999999999"),
        Compound("zone", ["../../etc/passwd"]),
        Compound("raw_array", [Array("bytes"), "O", None]),
        Compound("packed", [Items("list", []), None, Items("list", ["none", 10**15])]),
        Compound("namedtuple", ["m", "T", Fields(dict.fromkeys(map(str, range(5000))))]),
        Compound("something new", []),
        Array("texts", "str_array"),
    ],
    ids=lambda value: value.kind,
)
def test_a_small_value_that_asks_for_much_work_or_is_not_understood_is_refused(value):
    arrays = {"bytes": np.ones(8, "uint8"), "texts": np.array([b"a" * 10**5, *[b""] * 10**4], "O")}
    with pytest.raises(kerchive.FormatError):
        Decoder(arrays.__getitem__).decode(value)
