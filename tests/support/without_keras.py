"""A way to call `kerchive.save` and `Run.save` where no ML framework is installed.

Only the look at the model is replaced. Laying the file out and delivering it are the real code.
This is the one module of the tests that knows how a save is put together.
"""

from kerchive import frameworks
from kerchive.saving.request import SaveRequest
from kerchive.snapshot import tensors
from kerchive.snapshot.manifest import State, WriterInfo
from kerchive.snapshot.values import Array

WRITER = WriterInfo("0", "keras3", "3", "none", "3")


def snapshot_of_state(request):
    """A snapshot of `state=`, whose entries are integers and arrays, and of a plain `metadata=`."""
    state, arrays = State(entries=list(request.state or ())), {}
    for name, value in (request.state or {}).items():
        path = f"@state/{name}"
        if isinstance(value, int):
            state.values[path] = value
        else:
            arrays[path], state.values[path] = value, Array(path)
    snapshot = tensors.snapshot("the snapshot", WRITER, arrays, state)
    snapshot.manifest.mark, snapshot.manifest.metadata = request.mark, request.metadata
    # As in a live model on one device.
    snapshot.tensors.sharded, snapshot.tensors.replicas = [], {}
    return snapshot


def let_save_take_any_object(monkeypatch):
    monkeypatch.setattr(frameworks, "of", lambda obj: None)
    monkeypatch.setattr(SaveRequest, "snapshot", snapshot_of_state)
