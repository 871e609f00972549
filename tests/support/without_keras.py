"""A way to call `kerchive.save` where no ML framework is installed.

Only the look at the model is replaced. Laying the file out and delivering it are the real code.
"""

from kerchive import frameworks
from kerchive.api import sharing
from kerchive.api.publishing import Cargo
from kerchive.snapshot import held
from kerchive.snapshot.manifest import State, Writer
from kerchive.snapshot.values import Array


def snapshot_of_state(cargo):
    """A snapshot of `state=` alone, whose entries are integers and NumPy arrays."""
    state, arrays = State(entries=list(cargo.state or ())), {}
    for name, value in (cargo.state or {}).items():
        path = f"@state/{name}"
        if isinstance(value, int):
            state.values[path] = value
        else:
            arrays[path], state.values[path] = value, Array(path)
    return held.snapshot("the snapshot", Writer("0", "keras3", "3", "none", "3"), arrays, state)


def let_save_take_any_object(monkeypatch):
    monkeypatch.setattr(frameworks, "of", lambda obj: None)
    monkeypatch.setattr(Cargo, "snapshot", snapshot_of_state)
    # It would ask the variables which of them are spread over devices.
    monkeypatch.setattr(sharing, "merge", lambda team, snapshot: None)
