"""Saves of state that changes while it is being saved."""

import collections
import io
import sys
import threading
import tracemalloc

import h5py
import numpy as np
import pytest

import kerchive
from zoo.base import mlp, ops


class Changing:
    """A file that changes an array before it looks at each write."""

    def __init__(self, array):
        self.array, self.content = array, bytearray()

    def write(self, data):
        self.array[::1000] += 1
        self.content += data


@pytest.fixture
def meanwhile():
    """Calls a function again and again on another thread."""
    stop, threads, interval = threading.Event(), [], sys.getswitchinterval()

    def start(change):
        def repeat():
            while not stop.is_set():
                change()

        threads.append(threading.Thread(target=repeat))
        threads[-1].start()

    sys.setswitchinterval(1e-5)
    yield start
    stop.set()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(interval)


def test_an_array_that_changes_gives_a_whole_file_however_it_is_held():
    # JAX and PyTorch share the memory of an aligned array.
    memory = np.zeros(3_000_016, "float32")
    array = memory[-memory.ctypes.data % 64 // 4 :][:3_000_000]
    read_only = array.view()
    read_only.flags.writeable = False
    model, file = mlp(), Changing(array)
    model.buffer = array[1:]
    state = {"all": array, "view": read_only, "tensor": ops.convert_to_tensor(array)}
    kerchive.save(model, file, state=state, metadata={"small": array[:10]})
    with kerchive.open(io.BytesIO(file.content)) as archive:
        assert archive.state["all"][0] < archive.state["view"][0]
    assert kerchive.verify(io.BytesIO(file.content))


@pytest.mark.only("torch")
def test_a_variable_that_changes_gives_a_whole_file():
    model = mlp(inputs=300_000)
    file = Changing(model.weights[0].value.detach().numpy())
    kerchive.save(model, file)
    assert kerchive.verify(io.BytesIO(file.content))


@pytest.mark.once("jax")
def test_an_array_that_another_thread_changes_gives_a_whole_file_in_any_store(path, meanwhile):
    model, array = mlp(), np.zeros((3, 1_000_000), "float32")
    meanwhile(lambda: np.add(array, 1, out=array))
    with h5py.File(path.with_name("own.h5"), "w") as group:
        for target in (path, "memory://changing/model.h5", group):
            kerchive.save(model, target, state={"array": array})
            assert kerchive.verify(target)


@pytest.mark.once("jax")
def test_blocks_that_end_within_a_row_reach_their_place_in_a_group(path):
    shapes = [(1_100_000,), (1, 2_200_001), (7, 3, 100_003), (1009, 5, 1, 431), (2, 1 << 20), ()]
    state = {str(s): np.arange(np.prod(s), dtype="int32").reshape(s) for s in shapes}
    state["text"] = np.array([b"ab" * 1_500_000, b"c" * 2_000_000], object)
    with h5py.File(path, "w") as group:
        kerchive.save(mlp(), group, state=state)
        np.testing.assert_equal(kerchive.open(group).state, state)


@pytest.mark.once("jax")
def test_the_copies_take_little_memory(path):
    model, state = mlp(), {"array": np.zeros(100 << 20, "uint8")}
    with h5py.File(path.with_name("own.h5"), "w") as group:
        for target in (path, group):
            tracemalloc.start()
            kerchive.save(model, target, state=state, durable=False)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 32 << 20


@pytest.mark.once("jax")
def test_plain_containers_that_another_thread_resizes_are_saved(path, meanwhile):
    model, rows = mlp(), range(2000)
    queue, members, table = collections.deque(rows), set(rows), dict.fromkeys(rows)

    def resize():
        if -1 in members:
            queue.pop(), members.remove(-1), table.pop(-1)
        else:
            queue.append(-1), members.add(-1), table.setdefault(-1)

    meanwhile(resize)
    for _ in range(5):
        kerchive.save(model, path, state={"queue": queue, "members": members, "table": table})
        with kerchive.open(path) as archive:
            assert [set(found) - {-1} for found in archive.state.values()] == [set(rows)] * 3


@pytest.mark.once("jax")
def test_a_container_of_objects_that_changes_its_size_is_refused(path):
    class Key:
        def __str__(self):
            generators[len(generators)] = None
            return "key"

    generators = {Key(): np.random.default_rng(0), "other": None}
    with pytest.raises(kerchive.UsageError, match="changed while it was being saved"):
        kerchive.save(mlp(), path, state={"generators": generators})
    assert not path.exists()
