"""The `Layers` adapter for Keras 2."""

from typing import Any

import tensorflow as tf

from kerchive.frameworks.base.layers import Layers, LayerSettings
from kerchive.frameworks.keras2.objects import Keras2Objects
from kerchive.frameworks.keras2.shapes import plain_shapes, shape_from, tensor_shapes
from kerchive.introspection.assignments import closure_of


class Keras2Layers(Layers):
    """Configures, builds and compiles Keras 2's layers and models."""

    _objects: Keras2Objects
    base_settings = (
        *("_autocast", "_supports_masking", "_input_spec", "_manual_input_spec", "_stateful"),
        *("_dynamic", "_batch_input_shape", "_call_context_args"),
    )

    def settings(self, layer: Any) -> LayerSettings:
        own = self._objects.tracked(layer)
        first = next(iter(own["trainable"] + own["non_trainable"]), None)
        return LayerSettings(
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
            shapes = shape_from(vars(layer).get("_input_spec"))
        config = {} if shapes is None else {"input_shape": plain_shapes(shapes)}
        if self._objects.is_model(layer) and (spec := self._inputs_spec(layer)) is not None:
            config["input_specs"] = [
                (plain_shapes(part), part.dtype.name, part.name) for part in tf.nest.flatten(spec)
            ]
            config["input_structure"] = tf.nest.map_structure(lambda _: 0, spec)
        if vars(layer).get("_built_from_signature"):
            # MultiHeadAttention makes its parts in `call`, from three shapes.
            signature = [layer._query_shape, layer._value_shape, layer._key_shape]
            config["signature"] = plain_shapes(signature)
        return config or None

    def configure(self, layer: Any, settings: LayerSettings) -> None:
        self.set_trainable(layer, settings.trainable)
        if not layer._inbound_nodes:
            vars(layer)["_name"] = settings.name
        if settings.policy is not None and layer.dtype_policy.name != settings.policy:
            layer._set_dtype_policy(self._keras.mixed_precision.Policy(settings.policy))

    def knows_how_to_build(self, layer: Any, settings: LayerSettings) -> bool:
        return settings.build is not None or self._needs_no_shape(layer)

    def _needs_no_shape(self, layer: Any) -> bool:
        return isinstance(layer, self._keras.layers.Embedding) or not self.has_own_build(layer)

    def can_be_built_again(self, layer: Any) -> bool:
        is_builtin = self._objects.facts(type(layer)).is_keras
        if not (layer.built and is_builtin and self.has_own_build(layer)):
            return True
        is_known = self._build_config(layer) is not None or self._needs_no_shape(layer)
        return is_known or not layer.weights

    def _run_build(self, layer: Any, settings: LayerSettings) -> None:
        scope = f"{settings.scope}/" if settings.scope else layer.name
        with tf.name_scope(scope):
            if self._objects.facts(type(layer)).defines("build_from_config"):
                layer.build_from_config(settings.build)
            elif not settings.build:
                layer.build(settings.build)
            elif "input_shape" in settings.build:
                layer.build(tensor_shapes(settings.build["input_shape"]))
            else:
                layer.build_from_config(settings.build)

    def mark_built(self, layer: Any, settings: LayerSettings) -> None:
        config = settings.build if isinstance(settings.build, dict) else {}
        if "input_shape" in config:
            vars(layer)["_build_input_shape"] = tensor_shapes(config["input_shape"])
        if "input_specs" in config:
            specs = [tf.TensorSpec(*spec) for spec in config["input_specs"]]
            spec = tf.nest.pack_sequence_as(config["input_structure"], specs)
            vars(layer).update(_saved_model_inputs_spec=spec, _saved_model_arg_spec=([spec], {}))
        if "signature" in config and vars(layer).get("_built_from_signature") is False:
            with tf.name_scope(layer.name):
                layer._build_from_signature(*map(tf.TensorShape, config["signature"]))
        vars(layer)["built"] = True

    def internals(self, layer: Any, *, bare: bool) -> dict[str, Any]:
        found = super().internals(layer, bare=bare)
        if bare and self._objects.facts(type(layer)).user_classes:
            # Stock Keras saves the model from this; a blank one would stand for the defaults.
            automatic = layer._auto_config if vars(layer).get("_auto_get_config") else None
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
        # A `compile` of the user's may set the flag without calling Keras's.
        if not model._is_compiled or model.compiled_loss is None:
            return None
        self._objects.requirements.require(model, ["_compile_config"])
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

    def has_built_training(self, model: Any) -> bool:
        return bool(model.compiled_metrics.built)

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
