"""The architecture in a kerchive file from Keras 2, read as if Keras 2 had written it."""

from typing import Any

import numpy as np

from kerchive.display import printable
from kerchive.errors import RebuildError
from kerchive.legacy.config import compiling, graphs
from kerchive.legacy.config.ir import CallSpec, Name, Network, Operation, Output, mapped
from kerchive.legacy.config.parser import Parser
from kerchive.snapshot import Snapshot
from kerchive.snapshot.codec import Decoder
from kerchive.snapshot.records import Instance, Made, Node, Symbol
from kerchive.snapshot.values import Ref, Serialized, Value, Wire

_AREAS = (
    "initializers",
    "regularizers",
    "constraints",
    "losses",
    "metrics",
    "optimizers.schedules",
)
# What Keras's wrappers set by themselves.
_OF_WRAPPERS = {"layer", "cell", "cells", "kernel", "backward_layer"}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


class ArchitectureReader(Decoder):
    """Turns records back into specs."""

    def __init__(self, snapshot: Snapshot, parser: Parser) -> None:
        super().__init__(snapshot.tensor)
        assert snapshot.manifest.architecture is not None
        self._architecture = snapshot.manifest.architecture
        self._records = self._architecture.records
        self._parser = parser
        self._made: dict[int, Any] = {}
        # The layers of each graph, by their paths in the stored state.
        self.places: dict[str, Any] = {}

    def _refusal(self, what: str) -> RebuildError:
        return RebuildError(
            f"{self._parser.stored.name} holds {printable(what)}, and only Keras's own layers move "
            "to Keras 3. Load it with tf_keras, or build the model yourself and use restore()."
        )

    def other(self, value: Value) -> Any:
        if isinstance(value, Serialized):
            return self.decode(value.value)
        if isinstance(value, Wire):
            return Output(self._get(value.node), value.index)
        assert isinstance(value, Ref)
        return self._get(value.id)

    def _get(self, index: int) -> Any:
        if index not in self._made:
            formula = self._parser.lambdas.of_record(self._records, index, self.decode)
            self._made[index] = formula or self._make(self._records[index])
        return self._made[index]

    def _make(self, record: Any) -> Any:
        if isinstance(record, Symbol) and record.module.partition(".")[0] == "keras":
            return Name(record.module, record.name)
        if isinstance(record, Node):
            return self._call(record)
        if isinstance(record, Made) and record.maker in ("tf.dtype", "tf.shape"):
            return self.decode(record.args[0])
        if not isinstance(record, Instance):
            raise self._refusal(getattr(record, "name", "an object of TensorFlow's"))
        cls = self._get(record.cls)
        attached = record.attached.attributes.keys() if record.attached else set()
        if record.internals.get("losses") or attached - _OF_WRAPPERS:
            raise self._refusal(f"a {cls.name} with losses or attributes of the user's")
        config = mapped(_plain, self.decode(record.config))
        if record.way == "attributes":
            return self._network(record, cls, config)
        if cls.name in ("TFOpLambda", "SlicingOpLambda"):
            return Operation(config["function"], config["name"])
        if cls.name == "Lambda":
            # tf.keras paid no heed to it, so it may well be wrong.
            config.pop("output_shape", None)
        area = next((area for area in _AREAS if area in cls.module), "layers")
        if area == "layers" and "Optimizer" in cls.name + cls.module.title():
            return compiling.optimizer(self._parser, cls.name, config, {})
        raw = {"class_name": cls.name, "module": f"keras.{area}"}
        return self._parser.made(raw, config, area, config.get("name") or "")

    def _call(self, node: Node) -> CallSpec:
        layer = self._layer(node.operation)
        args, kwargs = list(self.decode(node.args) or ()), self.decode(node.kwargs) or {}
        if "slice_spec" in kwargs:
            kwargs["slice_spec"] = graphs.slices(kwargs["slice_spec"])
        return CallSpec(layer, args, kwargs)

    def _layer(self, index: int) -> Any:
        layer, record = self._get(index), self._records[index]
        if isinstance(record, Instance) and record.place is not None:
            self.places[record.place] = layer
        return layer

    def _network(self, record: Instance, cls: Name, internals: dict[str, Any]) -> Any:
        calls = [self._get(node) for node in record.graph.nodes] if record.graph else []
        if record.graph is None:
            raise self._refusal("a model that was never built")
        if cls.name == "Sequential":
            return self._parser.sequence([call.layer for call in calls], internals["name"])
        ends = self.decode(record.graph.inputs), self.decode(record.graph.outputs)
        network = Network(internals["name"], *ends, internals["name"], graphs.added_losses(calls))
        return self._parser.finished(network)

    def model(self, *, compiled: bool) -> tuple[Any, dict[str, Any] | None]:
        """The model's spec, and the arguments of `compile` if it has any."""
        record = self._records[self._architecture.root]
        model = self._get(self._architecture.root)
        if not (compiled and isinstance(record, Instance) and record.attached):
            return model, None
        given = self.decode(record.attached.compile) or {}
        found = {key: given.get(key) for key in ("optimizer", "loss_weights")}
        for key, area in compiling.LOSSES_AND_METRICS.items():
            found[key] = compiling.loss_or_metric(self._parser, given.get(key), area) or None
        return model, found if found["optimizer"] else None
