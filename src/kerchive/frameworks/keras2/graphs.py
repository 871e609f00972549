"""The `Graphs` adapter for Keras 2."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from kerchive.frameworks.base.graphs import Graphs, room_for
from kerchive.frameworks.keras2.objects import Keras2Objects
from kerchive.frameworks.keras2.shapes import plain_shapes
from kerchive.frameworks.kinds import LiveCall, LiveGraph


class Keras2Graphs(Graphs):
    """Reads and makes Keras 2's functional graphs."""

    _objects: Keras2Objects

    def __init__(self, objects: Keras2Objects) -> None:
        super().__init__(objects)
        self.functional = objects.functional
        self._node = objects.private("engine.node").Node
        self._op_layer = objects.private("layers.core.tf_op_layer").TFOpLambda

    def graph(self, model: Any) -> LiveGraph | None:
        if not model._is_graph_network:
            return None
        calls = [self._call(node) for node in self._in_order(model._nodes_by_depth)]
        return LiveGraph(model._nested_inputs, model._nested_outputs, calls)

    def arguments(self, model: Any) -> list[Any]:
        nodes = self._in_order(vars(model).get("_nodes_by_depth", {}))
        return [[node.call_args, node.call_kwargs] for node in nodes]

    def replace_arguments(self, model: Any, replacements: Mapping[int, Any]) -> None:
        for node in self._in_order(model._nodes_by_depth):
            for name in ("call_args", "call_kwargs", "_flat_arguments"):
                if name in vars(node):
                    vars(node)[name] = tf.nest.map_structure(
                        lambda value: replacements.get(id(value), value), vars(node)[name]
                    )

    def _call(self, node: Any) -> LiveCall:
        outputs = tf.nest.flatten(node.outputs)
        if node.is_input:
            return LiveCall(node, node.layer, (), {}, outputs, None)
        specs = tf.nest.map_structure(_spec_of, node.outputs)
        args, kwargs = tuple(node.call_args), dict(node.call_kwargs)
        if isinstance(node.layer, self._op_layer):
            # By name, as in Keras's own configs, so that they mean the same without TensorFlow.
            names = node.layer._call_spec.arg_names
            if len(args) <= len(names):
                args, kwargs = args[:1], dict(zip(names[1:], args[1:], strict=False)) | kwargs
        return LiveCall(node, node.layer, args, kwargs, outputs, specs)

    def connect(self, operation: Any, args: Any, kwargs: Any, output_specs: Any) -> LiveCall:
        if output_specs is None:
            node = operation._inbound_nodes[0]
        else:
            make = self._objects.keras_tensor.keras_tensor_from_type_spec
            outputs = tf.nest.map_structure(lambda s: make(s, operation.name), output_specs)
            node = self._node(operation, call_args=args, call_kwargs=kwargs, outputs=outputs)
        return LiveCall(node, operation, args, kwargs, tf.nest.flatten(node.outputs), output_specs)

    def _outputs_of(self, node: Any) -> list[Any]:
        return list(tf.nest.flatten(node.outputs))

    def internals(self, model: Any) -> dict[str, Any]:
        layers = list(model._flatten_layers(include_self=False, recursive=False))
        found = {"name": model.name, "layers": layers}
        if isinstance(model, self._keras.Sequential):
            found["explicit_input"] = model._has_explicit_input_shape
            found["inferred_shape"] = plain_shapes(model._inferred_input_shape)
        return found

    def make_functional(self, cls: type) -> None:
        if not issubclass(cls, self.functional):
            self._objects.private("engine.training").inject_functional_model_class(cls)

    def initialise(self, model: Any, graph: LiveGraph | None, internals: dict[str, Any]) -> None:
        with room_for(len(graph.calls) if graph else 0):
            if isinstance(model, self._keras.Sequential):
                self._initialise_sequential(model, graph, internals)
            else:
                assert graph is not None
                self.functional.__init__(model, graph.inputs, graph.outputs, name=internals["name"])
        if graph is not None:
            self._insert_side_branches(model, graph, internals["layers"])

    def _initialise_sequential(
        self, model: Any, graph: LiveGraph | None, internals: dict[str, Any]
    ) -> None:
        self._keras.Sequential.__init__(model, name=internals["name"])
        if graph is None:
            for layer in internals["layers"]:
                model.add(layer)
            return
        # Not with `add`, which maps the whole graph again for each layer.
        model._init_graph_network(graph.inputs, graph.outputs)
        vars(model).update(
            _graph_initialized=True,
            _has_explicit_input_shape=internals["explicit_input"],
            _inferred_input_shape=internals["inferred_shape"],
            _created_nodes=set() if internals["explicit_input"] else {c.key for c in graph.calls},
        )

    def _insert_side_branches(self, model: Any, graph: LiveGraph, layers: list[Any]) -> None:
        """Add what `add_loss` and `add_metric` hung on the graph, which no output depends on."""
        present = set(self._in_order(model._nodes_by_depth))
        absent = [call for call in graph.calls if call.key not in present]
        if absent:
            called = {id(call.operation) for call in absent}
            model._insert_layers([x for x in layers if id(x) in called], [c.key for c in absent])


def _spec_of(tensor: Any) -> Any:
    spec = tensor.type_spec
    return tf.TensorSpec(spec.shape, spec.dtype) if type(spec) is tf.TensorSpec else spec
