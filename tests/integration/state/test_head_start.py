"""A first, large save begins to write at once, and is right whatever happens meanwhile."""

import errno
import os
import sys

import numpy as np
import pytest

import kerchive
from kerchive.saving import head_start
from kerchive.stores import linux_io
from zoo.base import assert_same, compiled, functional, keras, layers, values

pytestmark = pytest.mark.thorough("tensorflow")
WIDE = np.ones((2, 1100), "float32")


class Hooked(layers.Dense):
    """Does something while its snapshot is taken."""

    hook = staticmethod(lambda layer: None)

    def get_config(self):
        type(self).hook(self)
        return super().get_config()


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(head_start, "LEAST_BYTES", 0)
    # Room for some of the variables, so that the others are written behind them.
    monkeypatch.setattr(head_start, "_MOST_BYTES", 10 << 20)
    found = functional(Hooked(1100), layers.Dense(2), shape=WIDE.shape[1:])
    compiled(found).train_on_batch(WIDE, WIDE[:, :2])
    interval = sys.getswitchinterval()
    yield found
    assert sys.getswitchinterval() == interval


def state_of(model):
    return values([*model.weights, *model.optimizer.variables])


def assert_holds(path, model):
    kerchive.verify(path)
    assert_same(state_of(kerchive.load(path, custom_objects=[Hooked])), state_of(model))
    assert os.listdir(path.parent) == [path.name]


def has_had_head_start(path):
    """It leaves room to spare behind the manifest."""
    return bytes(64 << 10) in path.read_bytes()[: 128 << 10]


def test_the_file_is_whole_for_kerchive_and_for_keras(model, path):
    for is_first in True, False:
        kerchive.save(model, path, state={"more": np.arange(9)})
        assert has_had_head_start(path) == is_first
        assert_holds(path, model)
        stock = keras.models.load_model(path, {"Hooked": Hooked}, compile=False)
        assert_same(values(stock.weights), values(model.weights))


def test_a_variable_that_changes_during_the_snapshot_is_written_again(model, path, monkeypatch):
    begun = []

    def change(layer):
        begun[0]._thread.wait()
        layer.kernel.assign(np.full((1100, 1100), 3, "float32"))

    monkeypatch.setattr(Hooked, "hook", staticmethod(change))
    begin = head_start.begin
    monkeypatch.setattr(
        head_start, "begin", lambda *a, **k: begun.append(begin(*a, **k)) or begun[0]
    )
    kerchive.save(model, path)
    monkeypatch.undo()
    assert not has_had_head_start(path)
    assert_holds(path, model)


def test_a_manifest_that_outgrows_its_room_gets_an_ordinary_save(model, path):
    kerchive.save(model, path, metadata=[f"label {n}" for n in range(30_000)])
    assert_holds(path, model)


def test_a_failure_leaves_the_old_file_and_nothing_else(model, path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    def save_as_if_first(**options):
        head_start._saved.clear()
        kerchive.save(model, path, **options)

    save_as_if_first()
    with pytest.raises(kerchive.UnsavableError):
        save_as_if_first(state={"file": sys.stdout})
    with pytest.raises(kerchive.ExistsError):
        save_as_if_first(overwrite=False)
    with monkeypatch.context() as patch, pytest.raises(kerchive.StoreError, match="No space"):
        patch.setattr(linux_io, "reserve", full)
        save_as_if_first()
    assert_holds(path, model)
