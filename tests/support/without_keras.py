"""A way to call `kerchive.save` and `Run.save` where no ML framework is installed.

Only the look at the model is replaced. Laying the file out and delivering it are the real code.
This is the one module of the tests that knows how a save is put together.
"""

import dataclasses
import types

import numpy as np

from kerchive import frameworks
from kerchive.frameworks.base.variables import VariableSpec
from kerchive.saving import head_start
from kerchive.saving.request import SaveRequest
from kerchive.snapshot import regions
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, State, WriterInfo
from kerchive.snapshot.values import Array
from kerchive.state.live_codec import LiveTensors
from kerchive.state.snapshot import LiveSnapshot

WRITER = WriterInfo("0", "keras3", "3", "none", "3")


@dataclasses.dataclass
class Variable:
    """Stands for a variable. With `boxes`, it is sharded, and this worker holds those."""

    array: np.ndarray
    boxes: list | None = None
    is_trainable: bool = True
    gathers: int = 0


class Variables:
    """Stands for the adapter that reads a framework's variables."""

    def spec(self, variable):
        return VariableSpec(variable.array.dtype.name, variable.array.shape)

    def read(self, variable):
        variable.gathers += self.is_sharded(variable)
        return variable.array

    def has_gpu(self):
        return False

    def require_value(self, variable):
        pass

    def is_sharded(self, variable):
        return variable.boxes is not None

    def replicas(self, variable):
        return None

    def local_boxes(self, variable):
        return variable.boxes

    def shard(self, variable, box):
        assert box in variable.boxes
        return variable.array[regions.index(box)]


def snapshot_of_state(request):
    """A snapshot of `state=`, with integers, arrays and `Variable`s, and of a plain `metadata=`."""
    state = State(entries=list(request.state or ()))
    live = LiveTensors(types.SimpleNamespace(variables=Variables()))
    for name, value in (request.state or {}).items():
        path = f"@state/{name}"
        if isinstance(value, int):
            state.values[path] = value
        elif isinstance(value, Variable):
            live.add_variable(path, value)
            state.variables[path] = value.is_trainable
        else:
            live.add_array(path, value)
            state.values[path] = Array(path)
    manifest = Manifest(
        FORMAT_VERSION, WRITER, "model", live.infos, state, None, request.metadata, request.mark
    )
    return LiveSnapshot(manifest, live)


def let_save_take_any_object(monkeypatch):
    monkeypatch.setattr(frameworks, "of", lambda obj: None)
    monkeypatch.setattr(head_start, "begin", lambda *arguments, **options: None)
    monkeypatch.setattr(SaveRequest, "snapshot", snapshot_of_state)
