"""What is particular to Keras 2: `tf_keras`, and the `tf.keras` of TensorFlow up to 2.15."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.util import tf_export

from kerchive.frameworks import backends
from kerchive.frameworks.assignments import closure_of
from kerchive.frameworks.configs import Configs
from kerchive.frameworks.framework import Framework
from kerchive.frameworks.graphs import Graphs, room_for
from kerchive.frameworks.kinds import Call, LiveGraph, Role
from kerchive.frameworks.layers import Layers, Settings
from kerchive.frameworks.objects import Objects, swapped
from kerchive.frameworks.optimizers import Contents, Optimizers
from kerchive.frameworks.symbols import Symbols
from kerchive.frameworks.variables import Uninitialised, Variables, zeros
from kerchive.snapshot import dtypes

_LISTS = {
    "trainable": "_trainable_weights",
    "non_trainable": "_non_trainable_weights",
    "metrics": "_metrics",
}


def _plain_shapes(shapes: Any) -> Any:
    def plain(shape: Any) -> Any:
        if isinstance(shape, tf.TypeSpec):
            shape = shape.shape
        if isinstance(shape, tf.TensorShape):
            return None if shape.rank is None else tuple(shape)
        return shape

    return tf.nest.map_structure(plain, shapes)


def _tensor_shapes(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {key: _tensor_shapes(shape) for key, shape in shapes.items()}
    if isinstance(shapes, list | tuple):
        if all(size is None or isinstance(size, int) for size in shapes):
            return tf.TensorShape(shapes)
        return (tuple if isinstance(shapes, tuple) else list)(map(_tensor_shapes, shapes))
    return shapes


class _Objects(Objects):
    def __init__(self, keras: Any) -> None:
        super().__init__(keras, backends.named("tensorflow"))
        self.functional = self.private("engine.functional").Functional
        self.legacy_optimizer = keras.optimizers.legacy.Optimizer
        self.random_generator = self.private("backend").RandomGenerator
        self.keras_tensor = self.private("engine.keras_tensor")
        scaling = self.private("mixed_precision.loss_scale_optimizer")
        optimizers = (keras.optimizers.Optimizer, self.legacy_optimizer)
        self.roles = [
            (keras.metrics.Metric, Role.METRIC),
            (keras.layers.Layer, Role.LAYER),
            (optimizers, Role.OPTIMIZER),
            (keras.callbacks.Callback, Role.CALLBACK),
            ((self.random_generator, scaling._DynamicLossScaleState), Role.HOLDER),
            (self.keras_tensor.KerasTensor, Role.WIRE),
        ]
        self.cores = (
            *(keras.Sequential, self.functional, keras.Model, keras.layers.Layer, tf.Module),
            *(keras.metrics.Metric, *optimizers, keras.losses.Loss),
            *(keras.optimizers.schedules.LearningRateSchedule, keras.initializers.Initializer),
            *(keras.regularizers.Regularizer, keras.constraints.Constraint),
            keras.callbacks.Callback,
        )
        self.watched_containers = self.backend.watched_containers

    def undeclared_names(self, cls: type) -> frozenset[str]:
        if issubclass(cls, self.keras.Model):
            return frozenset({"optimizer", "_is_compiled", "_eval_data_handler"})
        return frozenset({"_steps_per_execution", "_mesh"})

    def set_attribute(self, obj: Any, name: str, value: Any) -> None:
        base: Any = self.facts(type(obj)).base
        if base is None:
            object.__setattr__(obj, name, value)
            return
        before, replaced = self.tracked(obj), vars(obj).get(name)
        if isinstance(replaced, tf.Variable):
            # Keras fails on replacing a variable that is not trainable.
            del vars(obj)[name]
        base.__setattr__(obj, name, value)
        if any(item is replaced for items in before.values() for item in items):
            self.set_tracked(obj, swapped(before, replaced, value))

    def tracked(self, obj: Any) -> dict[str, list[Any]]:
        if not isinstance(obj, self.keras.layers.Layer):
            return {}
        lists = {ours: list(vars(obj).get(name, ())) for ours, name in _LISTS.items()}
        # Beside variables, the lists may hold handlers that stand for a vocabulary.
        for name in ("trainable", "non_trainable"):
            lists[name] = [item for item in lists[name] if isinstance(item, tf.Variable)]
        return lists

    def set_tracked(self, obj: Any, tracked: dict[str, list[Any]]) -> None:
        for ours, name in _LISTS.items():
            if ours in tracked and name in vars(obj):
                kept = [x for x in vars(obj)[name] if self.role(x) is Role.OTHER]
                vars(obj)[name] = [*kept, *tracked[ours]]


class _Variables(Variables):
    def __init__(self, objects: _Objects) -> None:
        super().__init__(objects)
        self._autocast = objects.private("mixed_precision.autocast_variable")

    def native(self, variable: Any) -> Any:
        is_wrapped = isinstance(variable, self._autocast.AutoCastVariable)
        return variable._variable if is_wrapped else variable

    def key(self, variable: Any) -> Any:
        return id(self.native(variable))

    def write(self, variable: Any, array: Any, *, adopt: bool = False) -> None:
        super().write(self.native(variable), array, adopt=adopt)

    def options(self, variable: Any) -> dict[str, Any]:
        native = self.native(variable)
        return super().options(native) | {"autocast": native is not variable}

    def create(self, shape: tuple[int, ...], dtype: str, options: dict[str, Any]) -> Any:
        variable = super().create(shape, dtype, options)
        return (
            self._autocast.create_autocast_variable(variable) if options["autocast"] else variable
        )

    @contextlib.contextmanager
    def without_initialisers(self) -> Iterator[Uninitialised]:
        waiting = Uninitialised(self)
        to_tensor = self._objects.backend.to_tensor
        placeholder = functools.cache(lambda shape, dtype: to_tensor(zeros(shape, dtype)))

        def skip(create: Any, **arguments: Any) -> Any:
            initialiser, dtype = arguments.get("initial_value"), arguments.get("dtype")
            shape = tf.TensorShape(arguments.get("shape"))
            can_skip = callable(initialiser) and shape.is_fully_defined() and dtype is not None
            if not can_skip or tf.as_dtype(dtype).name not in dtypes.NUMERIC:
                return create(**arguments)
            with tf.init_scope():
                value = placeholder(tuple(shape), tf.as_dtype(dtype).name)
            variable = create(**arguments | {"initial_value": value})
            waiting.add(variable, lambda: variable.assign(initialiser()))  # type: ignore[misc]
            return variable

        with tf.variable_creator_scope(skip):
            yield waiting


class _Layers(Layers):
    _objects: _Objects
    base_settings = (
        *("_autocast", "_supports_masking", "_input_spec", "_manual_input_spec", "_stateful"),
        *("_dynamic", "_batch_input_shape", "_call_context_args"),
    )

    def settings(self, layer: Any) -> Settings:
        own = self._objects.tracked(layer)
        first = next(iter(own["trainable"] + own["non_trainable"]), None)
        return Settings(
            name=layer.name,
            trainable=bool(layer.trainable),
            built=layer.built,
            build=self._build_config(layer),
            scope=None if first is None else first.name.rpartition("/")[0],
            policy=layer.dtype_policy.name,
        )

    def _build_config(self, layer: Any) -> Any:
        if self._objects.facts(type(layer)).defines("get_build_config"):
            return layer.get_build_config()
        # A direct call of `build` leaves no record, so what came later must serve.
        shapes = layer._build_input_shape
        if shapes is None:
            shapes = layer._saved_model_inputs_spec
        if shapes is None and self.has_own_build(layer):
            shapes = _shape_from(vars(layer).get("_input_spec"))
        config = {} if shapes is None else {"input_shape": _plain_shapes(shapes)}
        if vars(layer).get("_built_from_signature"):
            # MultiHeadAttention makes its parts in `call`, from three shapes.
            signature = [layer._query_shape, layer._value_shape, layer._key_shape]
            config["signature"] = _plain_shapes(signature)
        return config or None

    def configure(self, layer: Any, settings: Settings) -> None:
        self.set_trainable(layer, settings.trainable)
        if not layer._inbound_nodes:
            vars(layer)["_name"] = settings.name
        if settings.policy is not None and layer.dtype_policy.name != settings.policy:
            layer._set_dtype_policy(self._keras.mixed_precision.Policy(settings.policy))

    def knows_how_to_build(self, layer: Any, settings: Settings) -> bool:
        needs_no_shape = isinstance(layer, self._keras.layers.Embedding)
        return settings.build is not None or needs_no_shape or not self.has_own_build(layer)

    def can_be_built_again(self, layer: Any) -> bool:
        is_builtin = self._objects.facts(type(layer)).is_keras
        if not (layer.built and is_builtin and self.has_own_build(layer)):
            return True
        return not layer.weights or self.knows_how_to_build(layer, self.settings(layer))

    def _run_build(self, layer: Any, settings: Settings) -> None:
        scope = f"{settings.scope}/" if settings.scope else layer.name
        with tf.name_scope(scope):
            if self._objects.facts(type(layer)).defines("build_from_config"):
                layer.build_from_config(settings.build)
            elif "input_shape" in (settings.build or {"input_shape": None}):
                layer.build(settings.build and _tensor_shapes(settings.build["input_shape"]))
            else:
                layer.build_from_config(settings.build)

    def mark_built(self, layer: Any, settings: Settings) -> None:
        config = settings.build if isinstance(settings.build, dict) else {}
        if "input_shape" in config:
            vars(layer)["_build_input_shape"] = _tensor_shapes(config["input_shape"])
        if "signature" in config and vars(layer).get("_built_from_signature") is False:
            with tf.name_scope(layer.name):
                layer._build_from_signature(*map(tf.TensorShape, config["signature"]))
        vars(layer)["built"] = True

    def internals(self, layer: Any, *, bare: bool) -> dict[str, Any]:
        found = super().internals(layer, bare=bare)
        if bare and self._objects.facts(type(layer)).user_classes:
            # Stock Keras saves the model from this; a blank one would stand for the defaults.
            automatic = vars(layer).get("_auto_get_config") and layer._auto_config
            found["arguments"] = automatic.config if automatic else None
        regularised, losses = [], []
        for tagged in layer._callable_losses:
            loss = tagged.args[0]
            if getattr(getattr(loss, "func", None), "__name__", "") == "_loss_for_variable":
                regularised.append((closure_of(loss.func)["regularizer"], loss.args[0]))
            else:
                losses.append(loss)
        if bare and regularised:
            found["regularised"] = regularised
        # A user's constructor adds its own losses again when it runs.
        if losses and (bare or self._objects.facts(type(layer)).is_keras):
            found["losses"] = losses
        if self._objects.is_model(layer) and (bare or isinstance(layer, self._objects.functional)):
            found["inputs_spec"] = self._inputs_spec(layer)
        return found

    def _inputs_spec(self, model: Any) -> Any:
        """What stock Keras needs in order to export a subclassed model without calling it."""
        spec = model._saved_model_inputs_spec
        is_plain = all(type(part) is tf.TensorSpec for part in tf.nest.flatten(spec))
        return spec if is_plain and not model._is_graph_network else None

    def set_internals(self, layer: Any, internals: dict[str, Any]) -> None:
        super().set_internals(layer, internals)
        if "arguments" in internals:
            wrap = self._objects.private("saving.serialization_lib").Config
            vars(layer)["_auto_get_config"] = internals["arguments"] is not None
            vars(layer)["_auto_config"] = wrap(**internals["arguments"] or {})
        if "regularised" in internals:
            layer._callable_losses.clear()
        for regularizer, variable in internals.get("regularised", ()):
            name = variable.name.rpartition(":")[0]
            layer._handle_weight_regularization(name, variable, regularizer)
        for loss in internals.get("losses", ()):
            layer.add_loss(loss)
        if (spec := internals.get("inputs_spec")) is not None:
            vars(layer).update(_saved_model_inputs_spec=spec, _saved_model_arg_spec=([spec], {}))

    def complete(self, obj: Any, stored_children: set[str]) -> None:
        if isinstance(obj, self._objects.random_generator):
            if "generator" in stored_children and vars(obj).get("_generator") is None:
                # The process that saved it had called enable_tf_random_generator.
                obj._rng_type, obj._built = obj.RNG_STATEFUL, False
                obj._generator = tf.random.Generator.from_seed(0, tf.random.Algorithm.AUTO_SELECT)
                obj._built = True
        elif isinstance(obj, self._objects.legacy_optimizer) and "_hyper" in vars(obj):
            if "hyper" in stored_children:
                obj._create_hypers()
            # Counters such as `iterations` come into being when their property is first read.
            for name in stored_children:
                if isinstance(getattr(type(obj), name, None), property):
                    getattr(obj, name)

    def compile_arguments(self, model: Any) -> dict[str, Any] | None:
        if not model._is_compiled or "_compile_config" not in vars(model):
            return None
        live = {"optimizer": model.optimizer, "run_eagerly": model._run_eagerly}
        arguments = dict(model._compile_config.config) | live
        # Once it has run, Keras puts the output's name in front of each metric's.
        arguments["renamed"] = model.compiled_metrics.built and len(model.output_names or ()) > 1
        return arguments

    def compile(self, model: Any, arguments: dict[str, Any], *, same_backend: bool) -> None:
        if arguments.pop("renamed"):
            given = tf.nest.flatten([arguments["metrics"], arguments["weighted_metrics"]])
            prefixes = sorted((f"{name}_" for name in model.output_names), key=len, reverse=True)
            for metric in given:
                if isinstance(metric, self._keras.metrics.Metric):
                    prefix = next(filter(metric.name.startswith, prefixes), "")
                    metric._name = metric.name.removeprefix(prefix)
        self._keras.Model.compile(model, **arguments)

    def metrics_made_by_compile(self, model: Any) -> list[Any]:
        return [*model.compiled_loss.metrics, *model.compiled_metrics.metrics]

    def trainable_at_compile(self, model: Any) -> list[tuple[Any, bool]]:
        state = model._compiled_trainable_state if model._is_compiled else {}
        return [(layer, bool(flag)) for layer, flag in state.items() if flag != layer.trainable]

    def unsaved_randomness(self, layer: Any) -> str | None:
        generator = vars(layer).get("_random_generator")
        rates = [
            vars(layer).get(name) for name in ("rate", "dropout", "recurrent_dropout", "stddev")
        ]
        is_random = any(isinstance(rate, float) and rate > 0 for rate in rates)
        if is_random and generator is not None and generator._rng_type == "legacy_stateful":
            return (
                "draws from TensorFlow's stateful operations, whose state cannot be read. Call "
                "keras.backend.experimental.enable_tf_random_generator() before building the model"
            )
        return None

    def stock_obstacle(self, layer: Any, depth: int) -> str | None:
        if isinstance(layer, self._keras.layers.Discretization):
            return None if layer.num_bins is None else "has a weight whose shape changes"
        return super().stock_obstacle(layer, depth)


def _shape_from(spec: Any) -> tuple[int | None, ...] | None:
    rank = getattr(spec, "ndim", None) or getattr(spec, "min_ndim", None)
    if not rank or not spec.axes:
        return None
    sizes = {axis % rank: size for axis, size in spec.axes.items()}
    return tuple(sizes.get(axis) for axis in range(rank))


class _Graphs(Graphs):
    _objects: _Objects

    def __init__(self, objects: _Objects) -> None:
        super().__init__(objects)
        self.functional = objects.functional
        self._node = objects.private("engine.node").Node

    def graph(self, model: Any) -> LiveGraph | None:
        if not model._is_graph_network:
            return None
        calls = [self._call(node) for node in self._in_order(model._nodes_by_depth)]
        return LiveGraph(model._nested_inputs, model._nested_outputs, calls)

    def arguments(self, model: Any) -> list[Any]:
        nodes = self._in_order(vars(model).get("_nodes_by_depth", {}))
        return [[node.call_args, node.call_kwargs] for node in nodes]

    def _call(self, node: Any) -> Call:
        outputs = tf.nest.flatten(node.outputs)
        if node.is_input:
            return Call(node, node.layer, (), {}, outputs, None)
        specs = tf.nest.map_structure(_spec_of, node.outputs)
        return Call(node, node.layer, tuple(node.call_args), dict(node.call_kwargs), outputs, specs)

    def connect(self, operation: Any, args: Any, kwargs: Any, output_specs: Any) -> Call:
        if output_specs is None:
            node = operation._inbound_nodes[0]
        else:
            make = self._objects.keras_tensor.keras_tensor_from_type_spec
            outputs = tf.nest.map_structure(lambda s: make(s, operation.name), output_specs)
            node = self._node(operation, call_args=args, call_kwargs=kwargs, outputs=outputs)
        return Call(node, operation, args, kwargs, tf.nest.flatten(node.outputs), output_specs)

    def internals(self, model: Any) -> dict[str, Any]:
        layers = list(model._flatten_layers(include_self=False, recursive=False))
        found = {"name": model.name, "layers": layers}
        if isinstance(model, self._keras.Sequential):
            found["explicit_input"] = model._has_explicit_input_shape
            found["inferred_shape"] = _plain_shapes(model._inferred_input_shape)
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

    def breaks_stock_config(self, call: Call) -> bool:
        # A tuple that holds a tensor comes back as something else, as in tf.tile(a, (1, n)).
        return any(
            isinstance(argument, tuple)
            and any(self._objects.role(x) is Role.WIRE for x in tf.nest.flatten(argument))
            for argument in (*call.args[1:], *call.kwargs.values())
        )


def _spec_of(tensor: Any) -> Any:
    spec = tensor.type_spec
    return tf.TensorSpec(spec.shape, spec.dtype) if type(spec) is tf.TensorSpec else spec


class _Optimizers(Optimizers):
    _objects: _Objects

    def _is_legacy(self, optimizer: Any) -> bool:
        return isinstance(optimizer, self._objects.legacy_optimizer)

    def key(self, optimizer: Any, variable: Any) -> Any:
        return self._objects.private("optimizers.legacy.optimizer_v2")._var_key(variable)

    def _keys(self, optimizer: Any) -> list[Any] | None:
        known = vars(optimizer).get("_slots" if self._is_legacy(optimizer) else "_index_dict")
        return list(known) if known else None

    def contents(self, optimizer: Any) -> Contents:
        contents = super().contents(optimizer)
        if self._is_legacy(optimizer) and contents.keys:
            # Any other list of slots is a second way to the same variables.
            contents.slots.clear()
            for name in optimizer._slot_names:
                contents.slots[name] = [optimizer._slots[key].get(name) for key in contents.keys]
            contents.tracked.extend(optimizer._weights)
        return contents

    def _build_method(self, optimizer: Any) -> str:
        return "_create_all_weights" if self._is_legacy(optimizer) else "build"

    def decay_exemptions(self, optimizer: Any) -> tuple[list[Any], list[str]]:
        fields = vars(optimizer)
        keys = fields.get("_exclude_from_weight_decay", ())
        return list(keys), list(fields.get("_exclude_from_weight_decay_names", ()))

    def constructor_state(self, optimizer: Any) -> dict[str, Any]:
        names = ("_hyper", "_hypers_created", "_learning_rate", "_current_learning_rate")
        return {name: vars(optimizer)[name] for name in names if name in vars(optimizer)}


class _Configs(Configs):
    _objects: _Objects
    serialisers = ("saving.serialization_lib", "saving.legacy.serialization")

    def core_config(self, obj: Any) -> dict[str, Any]:
        keras = self._keras
        if isinstance(obj, keras.layers.Layer):
            config = {"name": obj.name, "dtype": obj.dtype_policy.name}
            if obj.activity_regularizer is not None and not isinstance(obj, keras.Model):
                config["activity_regularizer"] = obj.activity_regularizer
            return config
        if self._objects.role(obj) is Role.OPTIMIZER:
            core: Any = self._objects.facts(type(obj)).core
            return dict(core.get_config(obj))
        if isinstance(obj, keras.losses.Loss):
            return {"name": obj.name, "reduction": obj.reduction}
        return {"name": obj.name} if isinstance(obj, tf.Module) else {}

    def _lambda_config(self, layer: Any) -> dict[str, Any]:
        config = super()._lambda_config(layer)
        if hasattr(layer, "_batch_input_shape"):
            config["batch_input_shape"] = layer._batch_input_shape
        return config

    @contextlib.contextmanager
    def default_policy(self, name: str | None) -> Iterator[None]:
        policies = self._objects.private("mixed_precision.policy")
        previous = policies._global_policy
        # The policy is the whole process's here, so it is left alone wherever it can be.
        if name is None or name == policies.global_policy().name:
            yield
            return
        policies._global_policy = policies.Policy(name)
        try:
            yield
        finally:
            policies._global_policy = previous

    def stock(self, model: Any) -> str:
        config = model.get_config()
        _drop_compile_configs({"config": config})
        name = self._keras.saving.get_registered_name(type(model))
        encoder = self._objects.private("saving.legacy.saved_model.json_utils").Encoder()
        return str(encoder.encode({"class_name": name, "config": config}))


def _drop_compile_configs(config: Any) -> None:
    """Nested models would be compiled on load, which needs the user's losses and metrics."""
    pending = [config]
    while pending:
        current = pending.pop()
        if isinstance(current, dict):
            current.pop("compile_config", None)
            inner = current.get("config")
            if isinstance(inner, dict):
                pending += inner.get("layers", ())
                pending.append(inner.get("layer"))


class _Symbols(Symbols):
    def __init__(self, objects: _Objects) -> None:
        super().__init__(objects)
        keras = objects.keras
        features = objects.private("utils.feature_space")
        self._operations = objects.private("layers.core.tf_op_layer")
        self.kinds = (
            *(core for core in objects.cores if core not in (keras.callbacks.Callback, tf.Module)),
            *(keras.mixed_precision.Policy, features.Feature, features.Cross),
        )

    def _exported_name(self, symbol: Any) -> str | None:
        name: str | None = tf_export.get_canonical_name_for_symbol(symbol, api_name="keras")
        return name

    def risk(self, cls: type, config: Mapping[str, Any] | None) -> str | None:
        operations, config = self._operations, config or {}
        if issubclass(cls, operations.TFOpLambda):
            symbol = str(config.get("function"))
            qualified = symbol if symbol.startswith("keras.") else f"tensorflow.{symbol}"
            if self.harmless(*qualified.rsplit(".", 1)) is None:
                return f"calls {qualified}, which does more than compute on tensors"
        elif issubclass(cls, operations.InstanceProperty | operations.ClassMethod):
            member = str(config.get("attr_name", config.get("method_name", "_")))
            owner = config.get("cls_symbol", "RaggedTensor")
            on_tensors = hasattr(tf.RaggedTensor, member) or hasattr(tf.SparseTensor, member)
            if (
                member.startswith("_")
                or member == "eval"
                or not on_tensors
                or owner != "RaggedTensor"
            ):
                return f"uses the attribute {member} of its input"
        elif issubclass(cls, self._keras.layers.Lambda) and "function_type" in config:
            return "looks its function up by name, or runs it from bytecode"
        return super().risk(cls, config or None)


def create(keras: Any) -> Framework:
    objects = _Objects(keras)
    return Framework(
        name="keras2",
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
