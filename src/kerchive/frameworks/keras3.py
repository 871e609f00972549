"""What is particular to Keras 3."""

import collections
import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from kerchive.errors import UnsavableError, printable
from kerchive.frameworks import backends
from kerchive.frameworks.configs import Configs
from kerchive.frameworks.framework import Framework
from kerchive.frameworks.graphs import Graphs, room_for
from kerchive.frameworks.hooks import Hook
from kerchive.frameworks.kinds import Call, Cell, LiveGraph, Role
from kerchive.frameworks.layers import Layers, Settings
from kerchive.frameworks.objects import Objects, swapped
from kerchive.frameworks.optimizers import Optimizers
from kerchive.frameworks.symbols import Symbols
from kerchive.frameworks.variables import Spec, Uninitialised, Variables, zeros
from kerchive.snapshot import dtypes

# Our name for each of an object's lists, and the name of its store in Keras's tracker.
_STORES = {
    "trainable": "trainable_variables",
    "non_trainable": "non_trainable_variables",
    "variables": "variables",
    "layers": "layers",
    "metrics": "metrics",
    "seeds": "seed_generators",
}
_GLOBAL_SEED = "global_seed_generator"


class _Objects(Objects):
    def __init__(self, keras: Any) -> None:
        super().__init__(keras, backends.named(keras.backend.backend()))
        self.functional = self.private("models.functional").Functional
        self.variable = self.private("backend.common.variables").Variable
        self.roles = [
            (self.variable, Role.VARIABLE),
            (keras.layers.Layer, Role.LAYER),
            (keras.metrics.Metric, Role.METRIC),
            (keras.optimizers.Optimizer, Role.OPTIMIZER),
            (keras.callbacks.Callback, Role.CALLBACK),
            (keras.random.SeedGenerator, Role.HOLDER),
            (keras.KerasTensor, Role.WIRE),
        ]
        self.cores = (
            *(self.functional, keras.Sequential, keras.Model, keras.layers.Layer, keras.Operation),
            *(keras.metrics.Metric, keras.optimizers.Optimizer, keras.losses.Loss),
            *(keras.optimizers.schedules.LearningRateSchedule, keras.initializers.Initializer),
            *(keras.regularizers.Regularizer, keras.constraints.Constraint),
            *(keras.callbacks.Callback, *self.backend.cores),
        )
        tracking = vars(self.private("utils.tracking"))
        self.watched_containers = tuple(v for k, v in tracking.items() if k.startswith("Tracked"))
        self.watched_containers += self.backend.watched_containers

    def undeclared_names(self, cls: type) -> frozenset[str]:
        if self.backend.name != "torch":
            return frozenset()
        import torch

        return frozenset(vars(torch.nn.Module()) if issubclass(cls, torch.nn.Module) else ())

    def every_attribute(self, obj: Any) -> dict[str, Any]:
        found = super().every_attribute(obj)
        if self.backend.name == "torch" and isinstance(obj, self.keras.layers.Layer):
            for registry in ("_modules", "_parameters", "_buffers"):
                found.update(found.get(registry, ()))
        return found

    def set_attribute(self, obj: Any, name: str, value: Any) -> None:
        tracker = getattr(obj, "__dict__", {}).get("_tracker")
        if tracker is None:
            object.__setattr__(obj, name, value)
            return
        before = self.tracked(obj)
        replaced = self.every_attribute(obj).get(name)
        locked, tracker.locked = tracker.locked, False
        try:
            base: Any = self.facts(type(obj)).base
            base.__setattr__(obj, name, value)
        finally:
            tracker.locked = locked
        if any(item is replaced for items in before.values() for item in items):
            self.set_tracked(obj, swapped(before, replaced, value))

    def _lists(self, obj: Any) -> dict[str, list[Any]]:
        tracker = getattr(obj, "__dict__", {}).get("_tracker")
        stores = {} if tracker is None else tracker.config
        # Sequential replaces its list, so the attribute is what counts.
        return {ours: vars(obj)[f"_{store}"] for ours, store in _STORES.items() if store in stores}

    def tracked(self, obj: Any) -> dict[str, list[Any]]:
        return {name: list(items) for name, items in self._lists(obj).items()}

    def set_tracked(self, obj: Any, tracked: dict[str, list[Any]]) -> None:
        for name, items in self._lists(obj).items():
            if name in tracked and list(map(id, items)) != list(map(id, tracked[name])):
                items[:] = tracked[name]
                obj._tracker.stored_ids[_STORES[name]] = {id(item) for item in items}
        if self.role(obj) is Role.LAYER and obj.built:
            # Gives PyTorch its list of parameters, by which it zeroes their gradients.
            obj._post_build()

    def bookkeeping(self, obj: Any) -> list[Any]:
        tracker = getattr(obj, "__dict__", {}).get("_tracker")
        return [] if tracker is None else [tracker]


class _Variables(Variables):
    _objects: _Objects

    def __init__(self, objects: _Objects) -> None:
        super().__init__(objects)
        self._backend = objects.backend
        self._initialisers = Hook()
        variable = objects.private("backend").Variable
        self._initialisers.attach_to_method(variable, "_initialize_with_initializer")

    def _is_keras(self, variable: Any) -> bool:
        return isinstance(variable, self._objects.variable)

    def native(self, variable: Any) -> Any:
        if not self._is_keras(variable):
            return variable
        value = variable._value
        if value is None or (self._backend.name == "jax" and value.is_deleted()):
            raise UnsavableError(
                f"The variable {printable(variable.path)} has no value now. During fit on JAX, "
                "use `self.model` in a callback, which brings the variables up to date."
            )
        return value

    def spec(self, variable: Any) -> Spec:
        if not self._is_keras(variable):
            return super().spec(variable)
        return Spec(self._backend.dtype_of(self.native(variable)), tuple(variable._shape))

    def write(self, variable: Any, array: NDArray[Any], *, adopt: bool = False) -> None:
        if not self._is_keras(variable):
            super().write(variable, array, adopt=adopt)
        elif self._backend.name == "jax" or getattr(variable, "_layout", None) is not None:
            variable._direct_assign(self._backend.to_tensor(array))
        else:
            self._backend.assign(variable._value, array, adopt=adopt)

    def is_trainable(self, variable: Any) -> bool:
        return (
            bool(variable.trainable) if self._is_keras(variable) else super().is_trainable(variable)
        )

    def set_trainable(self, variable: Any, trainable: bool) -> None:
        if self._is_keras(variable) and variable.trainable != trainable:
            variable.trainable = trainable

    def is_seed(self, variable: Any) -> bool:
        return self._is_keras(variable) and variable.name == "seed_generator_state"

    def options(self, variable: Any) -> dict[str, Any]:
        if not self._is_keras(variable):
            return super().options(variable)
        names = ("name", "path", "trainable", "aggregation", "regularizer", "constraint")
        options = {name: getattr(variable, name) for name in names}
        options["synchronization"] = getattr(variable, "synchronization", "auto")
        options["overwrite_with_gradient"] = variable.overwrite_with_gradient
        return {"library": "keras", "autocast": variable._autocast, **options}

    def create(self, shape: tuple[int, ...], dtype: str, options: dict[str, Any]) -> Any:
        if options["library"] != "keras":
            return super().create(shape, dtype, options)
        arguments = {k: options[k] for k in ("name", "autocast", "aggregation", "synchronization")}
        # It may be unfrozen later, and TensorFlow decides at creation what a tape can watch.
        is_float = "float" in dtype
        trainable = options["trainable"] or (is_float and options["synchronization"] != "on_read")
        variable = self._objects.keras.Variable("zeros", shape, dtype, trainable, **arguments)
        variable.trainable = options["trainable"]
        variable._path = options["path"]
        for name in ("regularizer", "constraint", "overwrite_with_gradient"):
            setattr(variable, name, options[name])
        return variable

    def to_tensor(self, array: NDArray[Any], kind: str) -> Any:
        tensor = super().to_tensor(array, kind)
        # This moves it to the device that Keras computes on.
        is_torch = self._backend.name == "torch" and self._backend.role(tensor) is not None
        return self._objects.keras.ops.convert_to_tensor(tensor) if is_torch else tensor

    @contextlib.contextmanager
    def without_initialisers(self) -> Iterator[Uninitialised]:
        waiting = Uninitialised(self)

        def placeholder(shape: tuple[int, ...], dtype: str) -> Any:
            return self._backend.to_tensor(zeros(shape, dtype))

        # PyTorch alone writes in place, so the others can share one tensor of each shape.
        make = placeholder if self._backend.name == "torch" else functools.cache(placeholder)

        def skip(original: Any, variable: Any, initializer: Any) -> None:
            shape, dtype = tuple(variable._shape), variable._dtype
            if dtype not in dtypes.NUMERIC:
                original(variable, initializer)
                return
            with self._backend.eagerly():
                variable._initialize(make(shape, dtype))
            waiting.add(variable, lambda: variable.assign(initializer(shape, dtype=dtype)))

        with self._initialisers.handled_by(skip):
            yield waiting


class _Layers(Layers):
    _objects: _Objects
    base_settings = (
        *("autocast", "supports_jit", "_supports_masking", "_input_spec", "_manual_input_spec"),
        *("_convert_input_args", "_allow_non_tensor_positional_args", "_input_shape_arg"),
        "_call_context_args",
    )

    def _policy(self, layer: Any) -> Any:
        policy = layer._dtype_policy
        if isinstance(policy, self._keras.dtype_policies.DTypePolicyMap):
            return policy[layer.path] if layer.path else policy.default_policy
        return policy

    def settings(self, layer: Any) -> Settings:
        has_lora = getattr(layer, "lora_enabled", False) and hasattr(layer, "enable_lora")
        quantization = getattr(layer, "quantization_config", None)
        return Settings(
            name=layer.name,
            trainable=layer.trainable,
            built=layer.built,
            build=layer.get_build_config(),
            scope=layer._parent_path,
            policy=self._policy(layer).name,
            quantization=quantization and self._keras.saving.serialize_keras_object(quantization),
            lora=(layer.lora_rank, float(layer.lora_alpha)) if has_lora else None,
        )

    def configure(self, layer: Any, settings: Settings) -> None:
        fields = vars(layer)
        self.set_trainable(layer, settings.trainable)
        if not layer._inbound_nodes:
            fields["name"] = settings.name
        if settings.scope is not None:
            fields["_parent_path"] = settings.scope
            if not layer.built or layer.path is None:
                fields["_path"] = f"{settings.scope}/{layer.name}".lstrip("/")
        if settings.policy is not None and self._policy(layer).name != settings.policy:
            policy = self._keras.dtype_policies.get(settings.policy)
            if settings.quantization and getattr(layer, "quantization_config", None) is None:
                restore = self._keras.saving.deserialize_keras_object
                fields["quantization_config"] = restore(settings.quantization)
            if not layer.built or policy.quantization_mode is None:
                fields["_dtype_policy"] = policy

    def adapt(self, layer: Any, settings: Settings) -> None:
        if settings.policy is not None and self._policy(layer).name != settings.policy:
            policy = self._keras.dtype_policies.get(settings.policy)
            config = getattr(layer, "quantization_config", None)
            if config is None:
                layer.dtype_policy = policy
            else:
                layer.quantize(policy.quantization_mode, config=config)
        if settings.lora is not None and not layer.lora_enabled:
            layer.enable_lora(settings.lora[0], lora_alpha=settings.lora[1])

    def _run_build(self, layer: Any, settings: Settings) -> None:
        config = settings.build
        if type(layer).build_from_config is self._keras.Model.build_from_config:
            # Model's own version turns a failure into a warning.
            self._keras.layers.Layer.build_from_config(layer, config)
        elif config is not None:
            layer.build_from_config(config)

    def mark_built(self, layer: Any, settings: Settings) -> None:
        config = settings.build if isinstance(settings.build, dict) else {}
        if layer._build_shapes_dict is None and (
            "input_shape" in config or "shapes_dict" in config
        ):
            vars(layer)["_build_shapes_dict"] = config.get("shapes_dict", config)
        if not layer.built:
            vars(layer)["built"] = True
            layer._post_build()
        layer._lock_state()

    def internals(self, layer: Any, *, bare: bool) -> dict[str, Any]:
        found = super().internals(layer, bare=bare)
        if bare and self._objects.facts(type(layer)).user_classes:
            # Stock Keras saves the model from this; a blank one would stand for the defaults.
            automatic = vars(layer).get("_auto_config")
            found["arguments"] = automatic and automatic.config
        return found

    def set_internals(self, layer: Any, internals: dict[str, Any]) -> None:
        super().set_internals(layer, internals)
        for name in internals.get("_call_context_args", ()):
            layer._call_has_context_arg[name] = name in layer.call_signature_parameters
        if "arguments" in internals:
            arguments = internals["arguments"]
            wrap = self._objects.private("saving.serialization_lib").SerializableDict
            vars(layer)["_auto_config"] = None if arguments is None else wrap(**arguments)

    def compile_arguments(self, model: Any) -> dict[str, Any] | None:
        if not getattr(model, "compiled", False) or "_compile_config" not in vars(model):
            return None
        live = ("optimizer", "run_eagerly", "steps_per_execution", "jit_compile")
        return model._compile_config.config | {name: getattr(model, name) for name in live}

    def compile(self, model: Any, arguments: dict[str, Any], *, same_backend: bool) -> None:
        if not same_backend:
            arguments["jit_compile"] = "auto"
        # The stored optimizer already has its loss scaling, or was meant to have none.
        self._keras.Model.compile(model, **arguments, auto_scale_loss=False)

    def metrics_made_by_compile(self, model: Any) -> list[Any]:
        containers = (model._compile_metrics, model._compile_loss)
        made = [metric for part in containers if part is not None for metric in part.metrics]
        return [model._loss_tracker, *made]

    def cells(self, obj: Any) -> dict[str, Cell]:
        if isinstance(obj, self._keras.layers.TorchModuleWrapper):
            return self._objects.backend.cells(obj.module)
        return super().cells(obj)

    def attributes_with_state(self, obj: Any) -> dict[str, Any]:
        if isinstance(obj, self._keras.layers.TorchModuleWrapper):
            return {}
        return super().attributes_with_state(obj)

    def synchronise(self, model: Any) -> None:
        if hasattr(model, "jax_state_sync"):
            model.jax_state_sync()

    def global_generators(self, layers: list[Any] | None) -> dict[str, Cell]:
        generators = {}
        has_user_code = layers is None or any(map(self._runs_user_code, layers))
        if self._objects.backend.name == "torch" and (
            has_user_code or any(map(_has_unseeded_dropout, layers or ()))
        ):
            from kerchive.frameworks.backends.torch_backend import GLOBAL_GENERATOR

            generators["torch"] = GLOBAL_GENERATOR
        state = self._objects.private("backend.common.global_state")
        if layers is None or (has_user_code and state.get_global_attribute(_GLOBAL_SEED)):
            generator = self._objects.private("random.seed_generator").global_seed_generator
            generators["keras"] = Cell(
                lambda: generator().state.numpy(),
                lambda seed: generator().state.assign(seed.astype(generator().state.dtype)),
            )
        return generators

    def kept_gradients(self, model: Any) -> list[tuple[Any, Cell]]:
        if self._objects.backend.name != "torch" or not model.compiled:
            return []
        from kerchive.frameworks.backends.torch_backend import gradient_cell

        variables = model.trainable_variables
        # A train_step of the user's may accumulate in `.grad`. Keras's own zeroes it, but misses
        # variables that share a path.
        if not self._objects.facts(type(model)).defines("train_step"):
            counts = collections.Counter(variable.path for variable in variables)
            variables = [variable for variable in variables if counts[variable.path] > 1]
        return [(variable, gradient_cell(variable._value)) for variable in variables]

    def _runs_user_code(self, layer: Any) -> bool:
        wrappers = self._keras.layers.Lambda | self._keras.layers.TorchModuleWrapper
        return isinstance(layer, wrappers) or not self._objects.facts(type(layer)).is_keras

    def stock_obstacle(self, layer: Any, depth: int) -> str | None:
        if getattr(layer, "lora_enabled", False):
            return "has LoRA adapters that are not merged"
        if layer.quantization_mode is not None:
            return "is quantised"
        if depth == 0 and _has_incomparable_weights(layer):
            return "has several weights of its own, on which the classic loader fails"
        if depth != 1 and self.derives_constants(layer):
            return "is adapted, and stock Keras applies that only to top-level layers"
        return super().stock_obstacle(layer, depth)


def _has_incomparable_weights(model: Any) -> bool:
    own = model._trainable_variables + model._non_trainable_variables
    return len(own) > 1 and any(len(weight.shape) for weight in own)


def _has_unseeded_dropout(layer: Any) -> bool:
    rates = ("rate", "dropout", "_dropout", "recurrent_dropout")
    unseeded = any(generator._initial_seed is None for generator in layer._seed_generators)
    return unseeded and any(isinstance(r := vars(layer).get(n), float) and r > 0 for n in rates)


class _Graphs(Graphs):
    def __init__(self, objects: _Objects) -> None:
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

    def breaks_stock_config(self, call: Call) -> bool:
        # The classic loader decodes these twice.
        arguments = self._keras.tree.flatten([call.args, call.kwargs])
        return any(argument is ... or isinstance(argument, bytes) for argument in arguments)

    def _call(self, node: Any) -> Call:
        if isinstance(node.operation, self._keras.layers.InputLayer):
            return Call(node, node.operation, (), {}, node.outputs, None)
        specs = [
            (tuple(x.shape), x.dtype, *(flag for flag in ("sparse", "ragged") if getattr(x, flag)))
            for x in node.outputs
        ]
        arguments = node.arguments
        return Call(node, node.operation, arguments.args, arguments.kwargs, node.outputs, specs)

    def connect(self, operation: Any, args: Any, kwargs: Any, output_specs: Any) -> Call:
        if output_specs is None:
            node = operation._inbound_nodes[0]
        else:
            outputs = [
                self._keras.KerasTensor(shape, dtype, **dict.fromkeys(flags, True))
                for shape, dtype, *flags in output_specs
            ]
            node = self._node(operation, call_args=args, call_kwargs=kwargs, outputs=outputs)
        return Call(node, operation, args, kwargs, node.outputs, output_specs)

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


class _Optimizers(Optimizers):
    def key(self, optimizer: Any, variable: Any) -> Any:
        try:
            return optimizer._var_key(variable)
        except AttributeError:
            return None  # A variable of another back end.

    def _keys(self, optimizer: Any) -> list[Any] | None:
        if not optimizer.built:
            return None
        return [self.key(optimizer, variable) for variable in optimizer._trainable_variables]

    def _aliases(self, optimizer: Any) -> list[Any]:
        return [getattr(variable, "path", None) for variable in optimizer._trainable_variables]

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        super().build(optimizer, variables)
        optimizer.built = True

    def decay_exemptions(self, optimizer: Any) -> tuple[list[Any], list[str]]:
        pattern: re.Pattern[str] | None = vars(optimizer).get("_exclude_from_weight_decay_pattern")
        keys = vars(optimizer).get("_exclude_from_weight_decay", ())
        return list(keys), [] if pattern is None else [pattern.pattern]


class _Configs(Configs):
    _objects: _Objects
    serialisers = ("saving.serialization_lib",)

    def core_config(self, obj: Any) -> dict[str, Any]:
        keras = self._keras
        if isinstance(obj, keras.layers.Layer):
            config = {"name": obj.name, "dtype": obj._dtype_policy}
            if obj.activity_regularizer is not None:
                config["activity_regularizer"] = obj.activity_regularizer
            return config
        if isinstance(obj, keras.optimizers.Optimizer):
            config = keras.optimizers.Optimizer.get_config(obj)
            if self._objects.role(obj._learning_rate) is not Role.VARIABLE:
                config["learning_rate"] = obj._learning_rate
            return dict(config)
        if isinstance(obj, keras.losses.Loss):
            return {"name": obj.name, "reduction": obj.reduction, "dtype": obj.dtype}
        if isinstance(obj, keras.metrics.Metric):
            return {"name": obj.name, "dtype": obj.dtype}
        return {"name": obj.name} if isinstance(obj, (keras.Operation, *self._objects.backend.cores)) else {}

    @contextlib.contextmanager
    def default_policy(self, name: str | None) -> Iterator[None]:
        config = self._keras.config
        previous = config.dtype_policy()
        if name is not None:
            config.set_dtype_policy(name.rpartition("_from_")[2])
        try:
            yield
        finally:
            config.set_dtype_policy(previous)

    def _serialise_for_stock(self, original: Any, obj: Any) -> Any:
        """Keras's own form, but without compile settings, and without importing TensorFlow."""
        library = self._objects.private("saving.serialization_lib")
        if not hasattr(obj, "get_config"):
            return original(obj)
        config = library.serialize_with_public_class(type(obj), original(obj.get_config()))
        if self._objects.role(obj) is Role.LAYER and (build := obj.get_build_config()) is not None:
            config["build_config"] = original(build)
        return config

    def stock(self, model: Any) -> str:
        with self._serialise.handled_by(self._serialise_for_stock):
            config = model.get_config()
        if isinstance(model, self._keras.Sequential):
            # The classic loader builds a Sequential only if a layer is in the classic form.
            first = config["layers"][0]
            config["layers"][0] = {"class_name": first["class_name"], "config": first["config"]}
        name = self._keras.saving.get_registered_name(type(model))
        encoder = self._objects.private("legacy.saving.json_utils").Encoder()
        return str(encoder.encode({"class_name": name, "config": config}))


class _Symbols(Symbols):
    def __init__(self, objects: _Objects) -> None:
        super().__init__(objects)
        keras = objects.keras
        optional = [
            getattr(keras.quantizers, "QuantizationConfig", None),
            getattr(keras.optimizers, "OptimizerMap", None),
        ]
        self.kinds = (
            *(core for core in objects.cores if core is not keras.callbacks.Callback and objects.is_keras(core)),
            *(keras.DTypePolicy, keras.quantizers.Quantizer, keras.random.SeedGenerator),
            objects.private("layers.preprocessing.feature_space").Feature,
            objects.private("layers.preprocessing.feature_space").Cross,
            *filter(None, optional),
        )

    def _exported_name(self, symbol: Any) -> str | None:
        name: str | None = self._objects.private("api_export").get_name_from_symbol(symbol)
        return name


def create(keras: Any) -> Framework:
    objects = _Objects(keras)
    return Framework(
        name="keras3",
        version=keras.__version__,
        backend=objects.backend.name,
        objects=objects,
        variables=_Variables(objects),
        layers=_Layers(objects),
        graphs=_Graphs(objects),
        optimizers=_Optimizers(objects),
        configs=_Configs(objects),
        symbols=_Symbols(objects),
    )
