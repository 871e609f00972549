"""Write specs as the records of an architecture, which pass the same trust check as any."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.introspection.formulas import names, stored
from kerchive.legacy.config import graphs
from kerchive.legacy.config.ir import (
    BACKEND_NAMES,
    Bytecode,
    CallSpec,
    Name,
    Network,
    ObjectSpec,
    Operation,
    Output,
    TargetKeras,
    Translated,
    calls_behind,
    mapped,
)
from kerchive.legacy.config.translating import is_data
from kerchive.legacy.readers.stored import StoredTensor
from kerchive.snapshot import paths
from kerchive.snapshot.codec import Encoder
from kerchive.snapshot.records import (
    Attached,
    Code,
    Graph,
    Import,
    Instance,
    Node,
    Record,
    Symbol,
)
from kerchive.snapshot.values import Array, Ref, Serialized, Value, Wire

# The names under which a Lambda's function may know its libraries.
_LIBRARIES = {"np": "numpy", "tf": "tensorflow", "math": "math"}
_KERAS = {
    "keras2": {**dict.fromkeys(BACKEND_NAMES, "tf_keras.backend"), "keras": "tf_keras"},
    "keras3": {**dict.fromkeys((*BACKEND_NAMES, "ops"), "keras.ops"), "keras": "keras"},
}


@dataclass(frozen=True)
class _Nested:
    """An object inside a config, which `from_config` expects in Keras's serialised form."""

    value: Any


class SpecRecorder(Encoder):
    """Collects the records for specs, and the arrays in their configs."""

    # A load checks the architecture before it reads any tensor, so nothing may hide in one.
    packs = False

    def __init__(self, target: TargetKeras) -> None:
        super().__init__()
        self._target = target
        self.records: list[Record] = []
        self.arrays: dict[str, NDArray[Any]] = {}
        self.indices: dict[Any, int] = {}

    def store(self, array: NDArray[Any], where: str, origin: object) -> str:
        self.arrays[path := f"{paths.CONSTANTS}/#{len(self.arrays)}"] = array
        return path

    def _value(self, value: Any) -> Value:
        return self.encode(value, "a config")

    def other(self, value: Any, where: str) -> Value:
        if isinstance(value, _Nested):
            return Serialized(self._value(value.value))
        if isinstance(value, StoredTensor):
            return Array(self.store(value.array, where, value), "tensor")
        if isinstance(value, Output):
            return Wire(self.index(value.call), value.index)
        if isinstance(value, Translated):
            return Ref(self._add(self._formula(value)))
        if isinstance(value, Bytecode):
            return Ref(self._add(self._code(value)))
        if isinstance(value, Name | ObjectSpec | Network):
            return Ref(self.index(value))
        return super().other(value, where)

    def _add(self, record: Record) -> int:
        self.records.append(record)
        return len(self.records) - 1

    def index(self, spec: Name | ObjectSpec | Network | CallSpec) -> int:
        if spec not in self.indices:
            self.indices[spec] = self._add(self._record(spec))
        return self.indices[spec]

    def _record(self, spec: Name | ObjectSpec | Network | CallSpec) -> Record:
        if isinstance(spec, Name):
            return Symbol(spec.module, spec.name, spec.registered)
        if isinstance(spec, CallSpec):
            return self._node(spec)
        if isinstance(spec, Network):
            return self._network(spec)
        config = spec.config
        if spec.cls != Name("keras.layers", "Lambda"):
            config = mapped(
                lambda v: _Nested(v) if isinstance(v, Name | ObjectSpec | Network) else v, config
            )
        return Instance(self.index(spec.cls), "config", self._value(config))

    def _node(self, call: CallSpec) -> Node:
        if graphs.is_input(layer := call.layer):
            assert isinstance(layer, ObjectSpec)
            return Node(self.index(layer))
        if isinstance(layer, Operation):
            call.layer = layer = _op_layer(layer, len(self.records))
        elif self._target.framework == "keras2":
            # Its recurrent layers take no array as a state.
            call.kwargs = mapped(_as_tensor, call.kwargs)
        arguments = self._value(tuple(call.args)), self._value(call.kwargs)
        return Node(self.index(layer), *arguments, is_called=True)

    def _network(self, network: Network) -> Instance:
        for index, loss in enumerate(network.losses):
            adding = ObjectSpec(
                Name("keras.src.engine.base_layer", "AddLoss"), {"unconditional": False}
            )
            network.losses[index] = Output(CallSpec(adding, [loss]))
        calls = calls_behind([network.inputs, network.outputs, network.losses])
        nodes = [self.index(call) for call in calls]
        internals = {"name": network.name, "layers": list({c.layer: 0 for c in calls})}
        home = "models" if self._target.framework == "keras3" else "engine"
        cls = self.index(Name(f"keras.src.{home}.functional", "Functional"))
        graph = Graph(self._value(network.inputs), self._value(network.outputs), nodes)
        record = Instance(cls, "attributes", self._value(internals), cls, graph)
        # Keras's files do not say which of a subclass's attributes the original had.
        record.internals = {"unset": None}
        if network.cls is not None:
            record.cls = self.index(network.cls)
            # The load works out the attributes that depend on none of these.
            parameters = ["inputs", "outputs", "name", *network.arguments]
            record.internals = {"parameters": self._value(parameters)}
        return record

    def _formula(self, function: Translated) -> Code:
        imports = {name: Import(module) for name, module in function.libraries.items()}
        return Code(
            "function",
            stored.OF_KERAS2 if function.is_old else stored.OF_KERAS3,
            f"{function.layer}.<lambda>",
            function.source,
            globals={name: Ref(self._add(record)) for name, record in imports.items()},
            # Not among the globals, as a `.keras` file keeps a closure alone.
            closure={name: self._value(value) for name, value in function.values.items()},
            defaults=self._value(function.defaults and tuple(function.defaults)),
        )

    def _code(self, function: Bytecode) -> Code:
        libraries = _LIBRARIES | _KERAS[self._target.framework]
        if function.is_old and self._target.framework == "keras3":
            libraries |= dict.fromkeys(BACKEND_NAMES, names.OLD_BACKEND)
            libraries["keras"] = names.OLD_KERAS
        used = {
            name: module for name, module in libraries.items() if _is_named(name, function.code)
        }
        scope: dict[str, Value] = {n: Ref(self._add(Import(module))) for n, module in used.items()}
        for name, value in self._target.given.items():
            if name not in used and _is_named(name, function.code):
                scope[name] = self._value(value if is_data(value) else Name("", name))
        return Code(
            "function",
            stored.UNTRANSLATED,
            function.layer,
            bytecode=base64.b64encode(function.code).decode(),
            globals=scope,
            closure={f"#{n}": self._value(value) for n, value in enumerate(function.closure)},
            defaults=self._value(function.defaults and tuple(function.defaults)),
        )

    def root(self, model: ObjectSpec | Network, compile: dict[str, Any] | None) -> int:
        """Record a model with the arguments of its `compile`, and return its index."""
        record = self.records[index := self.index(model)]
        if compile is not None and isinstance(record, Instance):
            extra = {"renamed": False} if self._target.framework == "keras2" else {}
            record.attached = Attached(compile=self._value(compile | extra))
        return index


def _is_named(name: str, code: bytes) -> bool:
    """Whether marshalled code may use a name, which there follows its length."""
    return name.isidentifier() and bytes([min(len(name), 255)]) + name.encode() in code


def _as_tensor(value: Any) -> Any:
    return StoredTensor(value) if isinstance(value, np.ndarray) else value


def _op_layer(operation: Operation, number: int) -> ObjectSpec:
    is_slice = operation.function == "__operators__.getitem"
    cls = Name("keras.src.layers.core.tf_op_layer", "SlicingOpLambda" if is_slice else "TFOpLambda")
    name = operation.stored_name or f"operation_{number}"
    return ObjectSpec(cls, {"name": name, "function": operation.function})
