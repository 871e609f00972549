"""A way to call `kerchive.save` and `Run.save` where no ML framework is installed.

Only the look at the model is replaced. Laying the file out and delivering it are the real code.
This is the one module of the tests that knows how a save is put together.
"""

from kerchive import frameworks
from kerchive.api.publishing import Cargo
from kerchive.snapshot import held
from kerchive.snapshot.manifest import State, Writer
from kerchive.snapshot.values import Array

WRITER = Writer("0", "keras3", "3", "none", "3")


def snapshot_of_state(cargo):
    """A snapshot of `state=`, whose entries are integers and arrays, and of a plain `metadata=`."""
    state, arrays = State(entries=list(cargo.state or ())), {}
    for name, value in (cargo.state or {}).items():
        path = f"@state/{name}"
        if isinstance(value, int):
            state.values[path] = value
        else:
            arrays[path], state.values[path] = value, Array(path)
    snapshot = held.snapshot("the snapshot", WRITER, arrays, state)
    snapshot.manifest.mark, snapshot.manifest.metadata = cargo.mark, cargo.metadata
    # As in a live model on one device.
    snapshot.tensors.sharded, snapshot.tensors.replicas = [], {}
    return snapshot


def let_save_take_any_object(monkeypatch):
    monkeypatch.setattr(frameworks, "of", lambda obj: None)
    monkeypatch.setattr(Cargo, "snapshot", snapshot_of_state)
