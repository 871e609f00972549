"""The `Graphs` adapter for Keras 3."""

import warnings
from collections.abc import Mapping
from typing import Any

from kerchive.frameworks.base.graphs import Graphs, room_for
from kerchive.frameworks.keras3.objects import Keras3Objects
from kerchive.frameworks.kinds import LiveCall, LiveGraph


class Keras3Graphs(Graphs):
    """Reads and makes Keras 3's functional graphs."""

    def __init__(self, objects: Keras3Objects) -> None:
        super().__init__(objects)
        self.functional = objects.functional
        self._node = objects.private("ops.node").Node

    def graph(self, model: Any) -> LiveGraph | None:
        network = model._functional if isinstance(model, self._keras.Sequential) else model
        if network is None:
            return None
        calls = [self._call(node) for node in self._in_order(network._nodes_by_depth)]
        return LiveGraph(network._inputs_struct, network._outputs_struct, calls)

    def arguments(self, model: Any) -> list[Any]:
        nodes = self._in_order(vars(model).get("_nodes_by_depth", {}))
        return [value for node in nodes for value in node.arguments._flat_arguments]

    def replace_arguments(self, model: Any, replacements: Mapping[int, Any]) -> None:
        for node in self._in_order(model._nodes_by_depth):
            if (old := node.arguments) is not None:
                args, kwargs = old.convert(lambda value: replacements.get(id(value), value))
                # In place, as a model may have kept a reference to it.
                old.__init__(*args, **kwargs)

    def _call(self, node: Any) -> LiveCall:
        if isinstance(node.operation, self._keras.layers.InputLayer):
            return LiveCall(node, node.operation, (), {}, node.outputs, None)
        specs = [
            (tuple(x.shape), x.dtype, *["sparse"] * bool(x.sparse), *["ragged"] * bool(x.ragged))
            for x in node.outputs
        ]
        arguments = node.arguments
        return LiveCall(node, node.operation, arguments.args, arguments.kwargs, node.outputs, specs)

    def connect(self, operation: Any, args: Any, kwargs: Any, output_specs: Any) -> LiveCall:
        if output_specs is None:
            node = operation._inbound_nodes[0]
        else:
            outputs = [
                self._keras.KerasTensor(shape, dtype, **dict.fromkeys(flags, True))
                for shape, dtype, *flags in output_specs
            ]
            node = self._node(operation, call_args=args, call_kwargs=kwargs, outputs=outputs)
        return LiveCall(node, operation, args, kwargs, node.outputs, output_specs)

    def internals(self, model: Any) -> dict[str, Any]:
        if isinstance(model, self._keras.Sequential):
            return {"name": model.name, "layers": list(model._layers)}
        return {"name": model.name}

    def make_functional(self, cls: type) -> None:
        if not issubclass(cls, self.functional):
            self._objects.private("models.model").inject_functional_model_class(cls)

    def initialise(self, model: Any, graph: LiveGraph | None, internals: dict[str, Any]) -> None:
        with room_for(len(graph.calls) if graph else 0), warnings.catch_warnings():
            # The user has seen this about the original already.
            warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
            if not isinstance(model, self._keras.Sequential):
                assert graph is not None
                self.functional.__init__(model, graph.inputs, graph.outputs, name=internals["name"])
                return
            self._keras.Sequential.__init__(model, name=internals["name"])
            model._layers.extend(internals["layers"])
            if graph is not None:
                model._functional = self.functional(graph.inputs, graph.outputs)
