"""Read a config of any age into specs that the target Keras can make."""

import functools
import re
from typing import Any, Literal

import numpy as np

from kerchive.display import printable, table
from kerchive.errors import RebuildError, TrustError
from kerchive.legacy.config import graphs, keras1, keras2, lambdas, libraries, namesakes, operations
from kerchive.legacy.config.ir import (
    CallSpec,
    Name,
    Network,
    ObjectSpec,
    Operation,
    Output,
    TargetKeras,
    calls_behind,
    mapped,
    outputs_in,
)
from kerchive.legacy.readers.stock_needs import keras_names
from kerchive.legacy.readers.stored import WITHOUT_CONFIG, KerasContent
from kerchive.snapshot import dtypes
from kerchive.snapshot.records import STAND_INS

_AREAS = {
    "initializer": "initializers",
    "regularizer": "regularizers",
    "constraint": "constraints",
    "activation": "activations",
    "learning_rate": "optimizers.schedules",
    "optimizer": "optimizers",
    "dtype": "dtype_policies",
}
_PLAIN_GRAPHS = ("Model", "Functional", "Container", "Network")
# What the config of any functional model has.
_OF_GRAPHS = {"name", "trainable", "dtype", "layers", "input_layers", "output_layers"}
_ANY_AREA = (
    "layers",
    *_AREAS.values(),
    "losses",
    "metrics",
    "quantizers",
    "random",
    "src.ops.numpy",
)
# TensorFlow's own initialisers have the names and the configs of Keras's.
_KERAS = re.compile(
    r"(tf_keras|keras|tensorflow(\.python)?\.keras|tensorflow\.python\.ops\.init_ops_v2|builtins)"
    r"(\.|$)"
)
_TF_NN = "tensorflow.nn"
_TUPLES = ("__tuple__", "TensorShape", "__tensor_shape__")
_ARRAYS = ("__numpy__", "__tensor__", "ndarray")
_SIDE_BRANCHES = ("AddLoss", "AddMetric")

# Keras rewrote its optimizers when it joined TensorFlow, and again in 2.11.
OptimizerAge = Literal["standalone", "before 2.11", "since 2.11"]


class Parser:
    """Parses one file's configs, and collects all that cannot be built for one error."""

    def __init__(self, stored: KerasContent, target: TargetKeras) -> None:
        self.stored, self.target = stored, target
        self.is_old = stored.version < (3,)
        self.converts = self.is_old and target.framework == "keras3"
        # Every layer, by its name in the file. The model's own win over nested ones.
        self.layers: dict[str, Any] = {}
        # The author's losses that the caller has not given.
        self.missing_losses: list[str] = []
        self.lambdas = lambdas.LambdaParser(self)
        # None unless the model has one of Keras 2's own optimizers.
        self.optimizer_age: OptimizerAge | None = None
        # Why training would not go on as it did, if it would not.
        self.why_untrainable = ""
        # The class that a layer had in the file, by which a `.keras` file names its weights.
        self.stored_classes: dict[Any, str] = {}
        self._shared: dict[Any, Any] = {}
        self._names: dict[str, str] = {}
        self._unknown: dict[str, str] = {}
        self._unsupported: dict[str, str] = {}
        self._text_inputs: list[str] = []
        self._graph_classes: list[str] = []

    def name(
        self,
        name: str,
        area: str,
        module: Any = None,
        registered: Any = None,
        areas: tuple[str, ...] = _ANY_AREA,
    ) -> Name:
        """Find a class or a function, first in the part of Keras that `area` names."""
        registered = registered if isinstance(registered, str) and ">" in registered else None
        if ">" in name:
            name, registered = name.rpartition(">")[2], name
        if registered == f"kerchive>{name}" and self.target.has(STAND_INS, name):
            return Name(STAND_INS, name)
        is_users = isinstance(module, str) and not _KERAS.match(module)
        if not is_users and (registered or "Custom>").startswith("Custom>"):
            is_given = self.target.is_given(name) or self.target.is_given(registered or name)
            # A user's class may have a name that Keras took later.
            is_named_alone = module in (None, "", "builtins")
            # The initializer Identity is far older than the layer.
            is_later = area != "initializers" and namesakes.is_authors(name, self.stored)
            if not (is_named_alone and (is_given or is_later)):
                for found in (area, *areas):
                    if self.target.has(f"keras.{found}", name):
                        return Name(f"keras.{found}", name)
            if module and self.target.has(module, name):
                return Name(module, name)
        if not (self.target.is_given(name) or self.target.is_given(registered or name)):
            self._unknown[name] = "is not one of Keras's"
        return Name(module if is_users else "", name, registered)

    def layer_name(self, name: str) -> str:
        """A name that the target takes. Keras 3 refuses slashes, and PyTorch dots."""
        refused = r"[/.]" if self.target.backend == "torch" else "/"
        if self.target.framework == "keras2" or not re.search(refused, name):
            return name
        if name not in self._names:
            chosen = re.sub(refused, "_", name)
            while chosen in self._names.values() or f'"{chosen}"' in self._config_text:
                chosen += "_"
            self._names[name] = chosen
        return self._names[name]

    @functools.cached_property
    def _config_text(self) -> str:
        return repr(self.stored.config).replace("'", '"')

    def value(self, raw: Any, area: str = "layers") -> Any:
        """Decode any value of a config."""
        if isinstance(raw, list | tuple):
            return type(raw)(self.value(item, area) for item in raw)
        if not isinstance(raw, dict):
            return raw
        kind = raw.get("class_name", raw.get("type") if raw.keys() == {"type", "value"} else None)
        content: Any = raw.get("config", raw.get("items", raw.get("value")))
        if kind in _TUPLES:
            return None if content is None else tuple(self.value(content, area))
        if kind in _ARRAYS:
            content = content if isinstance(content, dict) else {"value": content}
            dtype = dtypes.NUMERIC.get(content.get("dtype", ""))
            return np.array(self.value(content["value"]), dtype)
        if kind == "__keras_tensor__":
            return graphs.TensorRef(*content["keras_history"])
        if kind == "__slice__":
            return slice(*(self.value(content[key]) for key in ("start", "stop", "step")))
        if kind in ("__ellipsis__", "__bytes__"):
            return ... if kind == "__ellipsis__" else content["value"].encode()
        if kind in ("__typespec__", "TypeSpec"):
            return None
        if kind == "__lambda__":
            return self.lambdas.elsewhere(raw, area)
        if kind == "function":
            is_renamed = area == "activations" and not self.target.is_given(content)
            name = keras2.ACTIVATIONS.get(content, content) if is_renamed else content
            return self.name(name, area, raw.get("module"))
        if isinstance(kind, str) and isinstance(content, dict | list):
            return self.spec(raw, area)
        return {key: self.value(item, area) for key, item in raw.items()}

    def fields(self, config: dict[str, Any], area: str = "layers") -> dict[str, Any]:
        areas = {key: next(filter(key.endswith, _AREAS), "") for key in config}
        return {k: self.value(item, _AREAS.get(areas[k], area)) for k, item in config.items()}

    def spec(self, raw: dict[str, Any], area: str = "layers", *, is_layer: bool = False) -> Any:
        """The spec of a serialised object. One that is shared is parsed once.

        `is_layer` tells what the config of a subclassed model does not.
        """
        shared = raw.get("shared_object_id")
        if shared not in self._shared:
            found = self._new(raw, area, is_layer=is_layer or "trainable" in raw["config"])
            return found if shared is None else self._shared.setdefault(shared, found)
        return self._shared[shared]

    def _new(self, raw: dict[str, Any], area: str, *, is_layer: bool) -> Any:
        cls, config = raw["class_name"], raw["config"]
        if WITHOUT_CONFIG in config:
            # It is the author's, even if Keras has a class of that name.
            return ObjectSpec(self.name(cls, "", areas=()), {})
        if cls == "Sequential":
            return self._sequential(config)
        if "input_layers" in config and "layers" in config:
            network = self._functional(config)
            if cls not in _PLAIN_GRAPHS:
                self._give_class(network, raw)
            return network
        if area == "layers" and cls in ("TFOpLambda", "SlicingOpLambda"):
            return Operation(config["function"], raw.get("name", config["name"]))
        if area == "layers" and cls == "TensorFlowOpLayer":
            return graphs.RawOperation(self.value(config))
        stored_name = config.get("name") or ""
        is_given = self.target.is_given(cls)
        if area == "layers" and not is_given:
            if self.stored.version < (2,) or cls in keras1.SURVIVORS:
                is_ours = cls in keras1.SURVIVORS or self._is_known(keras1.layer(cls, config)[0])
                cls, config = keras1.layer(cls, config) if is_ours else (cls, config)
            if cls == "Lambda":
                return self.lambdas.layer(raw | {"class_name": cls}, config, stored_name)
            if not self.is_old and "trainable" not in config and cls != "InputLayer":
                area = "src.ops.numpy"
        fields = self.fields(config)
        found = self._of_library(raw, fields, stored_name) if self.is_old else None
        if found is None and is_layer and self._is_namesake(raw):
            found = self._layer(ObjectSpec(self.name(cls, "", areas=()), fields, stored_name))
        found = found or self.made(raw | {"class_name": cls}, fields, area, stored_name)
        if isinstance(found, ObjectSpec):
            self.stored_classes[found] = raw["class_name"].rpartition(">")[2]
        return found

    def _is_namesake(self, raw: dict[str, Any]) -> bool:
        """Whether a layer is the author's, though the file has it under a name of Keras's."""
        name, module = raw["class_name"].removeprefix("Custom>"), raw.get("module")
        # tf_keras writes its own module for any class of such a name.
        if name not in keras_names() or (module and not _KERAS.match(module)):
            return False
        return namesakes.is_authors_layer(name, raw["config"], self.stored)

    def _of_library(self, raw: dict[str, Any], config: dict[str, Any], stored_name: str) -> Any:
        """The spec for a layer of a dead library. None for any other, or if it is the caller's."""
        found = libraries.layer(raw, config, self.stored)
        if found is None or not self.target.has(found[0].module, found[0].name):
            return None
        cls, registered = raw["class_name"].rpartition(">")[2], raw.get("registered_name") or ""
        is_given = any(map(self.target.is_given, (raw["class_name"], cls, registered)))
        if is_given or self.target.is_trusted(raw.get("module") or "", cls):
            return None
        return self._layer(ObjectSpec(*found, stored_name))

    def _is_known(self, cls: str) -> bool:
        is_gone = cls in (*keras2.STOOD_IN, "ThresholdedReLU")
        return is_gone or self.target.has("keras.layers", cls)

    def made(self, raw: dict[str, Any], config: dict[str, Any], area: str, stored_name: str) -> Any:
        """Rewrite an object whose config has been decoded."""
        cls, module = raw["class_name"], raw.get("module")
        is_keras = bool(_KERAS.match(module)) if module else not self.target.is_given(cls)
        if self.is_old and cls in ("Policy", "PolicyV1"):
            return config["name"]
        if self.is_old and is_keras and config.get("name", "") is None:
            del config["name"]
        if self.is_old and is_keras and area == "layers":
            cls, config = keras2.modern(cls, config)
        elif self.is_old and is_keras and area == "initializers":
            cls, config = keras2.initialiser(cls, config)
        if is_keras and (cls in _SIDE_BRANCHES or (self.converts and cls == "ThresholdedReLU")):
            name = Name("keras.layers", cls)
        elif is_keras and self.converts and cls in keras2.STOOD_IN:
            name = Name(STAND_INS, cls)
        elif is_keras and self.is_old and cls in keras2.STOOD_IN[:3]:
            raise RebuildError(
                f"{self.stored.name} has Keras 1's {cls.removeprefix('Keras1')} in a form that "
                'tf_keras lacks. Load it with into="keras3".'
            )
        else:
            # A user's layer must not pass for a metric or an operation of its name.
            areas = ("src.applications",) if "trainable" in config else _ANY_AREA
            name = self.name(cls, area, module, raw.get("registered_name"), areas)
        if not self.is_old and name.module == "keras.src.ops.numpy" and isinstance(module, str):
            name = Name(module, cls) if self.target.has(module, cls) else name
        for key, value in config.items():
            if key.endswith("activation") and (name.is_keras or name.module == STAND_INS):
                config[key] = self._activation(value)
        spec = ObjectSpec(name, config, stored_name)
        return self._layer(spec) if area == "layers" or area.startswith("src.ops") else spec

    def _activation(self, value: Any) -> Any:
        if isinstance(value, Name) and value.is_keras:
            value = value.name
        if not isinstance(value, str):
            return value
        # Keras 3 looks a text up among the caller's functions in a classic file alone.
        is_fixed = not self.is_old and self.stored.groups is None
        if self.target.is_given(value) and not (
            is_fixed and self.target.has("keras.activations", value)
        ):
            return self.name(value, "")
        value = keras2.ACTIVATIONS.get(value, value)
        if namesakes.is_authors(value, self.stored):
            return self.name(value, "")
        if value == "hard_sigmoid" and self.converts:
            return Name(STAND_INS, value)
        if self.target.has("keras.activations", value):
            return value
        # Keras 2 stores a function such as tf.nn.leaky_relu by its name alone.
        is_tensorflows = self.target.framework == "keras2" and self.target.has(_TF_NN, value)
        return Name(_TF_NN, value) if is_tensorflows else self.name(value, "")

    def _layer(self, spec: ObjectSpec) -> ObjectSpec:
        config = spec.config
        if isinstance(config.get("name"), str):
            config["name"] = self.layer_name(config["name"])
        dtype = config.pop("input_dtype", None)
        shape = config.pop("batch_input_shape", None)
        if config.get("dtype", "") is None:
            del config["dtype"]
        if graphs.is_input(spec):
            if dtype:
                config["dtype"] = dtype
            if shape is not None or self.is_old:
                key = "batch_shape" if self.target.framework == "keras3" else "batch_input_shape"
                config[key] = shape and tuple(shape)
            lacks_text = self.converts and self.target.backend != "tensorflow"
            if lacks_text and config.get("dtype") == "string":
                self._text_inputs.append(spec.stored_name or config["name"])
            if not config.get("ragged"):
                config.pop("ragged", None)
        elif self.converts and spec.cls.is_keras:
            spec = keras2.for_keras3(spec, self.stored)
            self._for_backend(spec)
        self.layers.setdefault(spec.stored_name, spec)
        return spec

    def _for_backend(self, spec: ObjectSpec) -> None:
        """Refuse now what Keras 3 would fail on at the first prediction, or in a long message."""
        cls, config, backend = spec.cls.name, spec.config, self.target.backend
        is_double = config.get("dtype") == "float64"
        if cls == "BatchNormalization" and isinstance(config.get("axis"), list | tuple):
            self._unsupported[spec.stored_name] = "is a BatchNormalization over several axes"
        elif backend == "torch" and is_double and re.fullmatch(r"Conv\dD(Transpose)?", cls):
            self._unsupported[spec.stored_name] = f"is a {cls} of float64, which fails on PyTorch"
        if backend != "tensorflow":
            # JAX takes the statistics of the whole batch anyway, and Keras refuses the flag.
            config.pop("synchronized", None)

    def _sequential(self, config: Any) -> Any:
        config = {"layers": config} if isinstance(config, list) else config
        entries, name = config["layers"], config.get("name") or "sequential"
        if entries and "layers" in entries[0]["config"] and entries[0]["class_name"] == "Merge":
            return self._merged(entries, name)
        layers = [self.spec(entry, is_layer=True) for entry in entries]
        if layers and not graphs.is_input(layers[0]):
            layers[:0] = self._input_for(entries[0], config.get("build_input_shape"), name)
        return self.sequence(layers, name)

    def sequence(self, layers: list[Any], name: str) -> ObjectSpec:
        for layer in layers:
            if isinstance(layer, Operation | graphs.RawOperation):
                self._unsupported["an op layer"] = "has no stand-in inside a Sequential"
        self.layers |= {layer.stored_name: layer for layer in layers if hasattr(layer, "config")}
        self.layers |= {layer.stored_name: layer for layer in layers if isinstance(layer, Network)}
        config = {"name": self.layer_name(name), "layers": layers}
        return ObjectSpec(Name("keras", "Sequential"), config, name)

    def _input_for(self, entry: dict[str, Any], built_for: Any, owner: str) -> list[ObjectSpec]:
        config = entry["config"]
        # A nested model, or a wrapper in Keras 1, has it further in.
        while isinstance(config, list) or not config.get("batch_input_shape"):
            inner = config if isinstance(config, list) else config.get("layers")
            if not inner:
                config = {"batch_input_shape": built_for}
                break
            config = inner[0]["config"]
            if "batch_shape" in config:
                config = {**config, "batch_input_shape": config["batch_shape"]}
        if (shape := self.value(config["batch_input_shape"])) is None:
            return []
        dtype = config.get("input_dtype") or config.get("dtype")
        found = {"name": f"{owner}_input", "batch_input_shape": shape}
        found["dtype"] = dtype if isinstance(dtype, str) and "mixed" not in dtype else "float32"
        return [self._layer(ObjectSpec(Name("keras.layers", "InputLayer"), found))]

    def _merged(self, entries: list[dict[str, Any]], name: str) -> Network:
        """Keras 1 let a Sequential start by merging others."""
        inputs, ends = [], []
        for number, branch in enumerate(entries[0]["config"]["layers"]):
            layers = branch["config"]
            inner = self._sequential({"layers": layers, "name": f"{name}_{number}"})
            if isinstance(inner, Network):
                inputs += outputs_in(inner.inputs)
                ends.append(inner.outputs)
                continue
            first, *rest = inner.config["layers"]
            inputs.append(end := Output(CallSpec(first)))
            for layer in rest:
                end = Output(CallSpec(layer, [end]))
            ends.append(end)
        output: Any = ends
        for entry in entries:
            output = Output(CallSpec(self.spec(entry), [output]))
        return Network(name, inputs, output, name)

    def _functional(self, config: dict[str, Any]) -> Network:
        entries = config["layers"]
        layers = {
            e.get("name") or e["config"]["name"]: self.spec(e, is_layer=True) for e in entries
        }
        for name, layer in layers.items():
            layer.stored_name = name
            if isinstance(layer, Network):
                layer.name = self.layer_name(name)
            elif isinstance(layer, ObjectSpec) and layer.cls.name == "Sequential":
                layer.config["name"] = self.layer_name(name)
        self.layers |= layers
        return self.finished(graphs.network(config, layers, self.value))

    def _give_class(self, network: Network, raw: dict[str, Any]) -> None:
        """Note the author's class of a graph. Its `call` or `train_step` may be its own."""
        found = self.name(raw["class_name"], "", raw.get("module"), raw.get("registered_name"), ())
        network.cls, network.arguments = found, sorted(raw["config"].keys() - _OF_GRAPHS)
        if found.name in self._unknown and not self.target.is_trusted(found.module, found.name):
            self._graph_classes.append(found.name)

    def finished(self, network: Network) -> Network:
        """A network with its op layers, calls and losses rewritten for the target."""
        network.name = self.layer_name(network.name)
        calls = calls_behind([network.inputs, network.outputs, network.losses])
        for call in calls:
            if self.is_old and call.args and not isinstance(call.layer, Operation):
                keras2.restore_constants(call.layer, call.args, call.kwargs)
        if not self.converts:
            return network
        builder = operations.ExpressionBuilder()
        for call in calls:
            if not isinstance(call.layer, Operation) and call.kwargs.get("mask", ...) is None:
                call.ignores_masks = True
                del call.kwargs["mask"]
            if isinstance(call.layer, Operation):
                if operations.short_name(call.layer.function) not in self.target.operations:
                    self._unsupported[f"tf.{call.layer.function}"] = "has no stand-in"
            elif isinstance(call.layer, ObjectSpec) and call.args:
                keras2.arguments_for_keras3(call.layer, call.args, call.kwargs)
            builder.add(call, self.layer_name(call.layer.stored_name))
        for call in calls:
            layer = call.layer
            if (
                isinstance(layer, ObjectSpec)
                and layer.cls.is_keras
                and layer.cls.name.endswith("Attention")
            ):
                layer.config.pop("causal", None)
        network.inputs, network.outputs, losses = builder.tensors(
            [network.inputs, network.outputs, network.losses]
        )
        network.losses = []
        if losses:
            _attach_losses(network, losses)
        return network

    def forget(self, name: str) -> None:
        """Take a name off the list of what is unknown, as the model does without it."""
        self._unknown.pop(name, None)

    def check(self) -> None:
        """Raise one error for all that cannot be built."""
        if self._unsupported:
            raise RebuildError(
                f"{self.stored.name} uses what Keras 3 does not have.\n"
                f"{table(self._unsupported | self._unknown)}\n"
                'Load it with into="tf_keras", or build the model yourself and use restore().'
            )
        if self._text_inputs:
            raise RebuildError(
                f"{self.stored.name} takes text in {printable(', '.join(self._text_inputs), 300)}, "
                f"and {self.target.backend} has no tensors of text for layers such as "
                "TextVectorization and StringLookup. Load it with KERAS_BACKEND=tensorflow."
            )
        self.lambdas.check(self._unknown)
        if self._graph_classes:
            name = printable(self._graph_classes[0])
            raise TrustError(
                f"{self.stored.name} holds the graph of the class {name}, and not its methods.\n"
                f"{table(self._unknown)}\n"
                f'Pass the class: custom_objects={{"{name}": {name}}}. If its graph is all that '
                f'you need, pass custom_objects={{"{name}": keras.Model}}.'
            )


def _attach_losses(network: Network, losses: list[Output]) -> None:
    """Keras 3 runs only what an output depends on, so the first output takes the losses along."""
    first = outputs_in(network.outputs)[0]
    layer = ObjectSpec(Name(STAND_INS, "WithLosses"), {"name": f"{network.name}_losses"})
    layer.stored_name = first.call.layer.stored_name
    carrier = Output(CallSpec(layer, [[first, *losses]]))
    network.outputs = mapped(lambda output: carrier if output == first else output, network.outputs)
