"""The `Layers` adapter for Keras 3."""

import collections
from typing import Any

from kerchive.frameworks import interruptions
from kerchive.frameworks.base.layers import Layers, LayerSettings
from kerchive.frameworks.keras3.objects import Keras3Objects
from kerchive.frameworks.kinds import StateAccessor

_GLOBAL_SEED = "global_seed_generator"


class Keras3Layers(Layers):
    """Configures, builds and compiles Keras 3's layers and models."""

    _objects: Keras3Objects
    base_settings = (
        *("autocast", "supports_jit", "_supports_masking", "_input_spec", "_manual_input_spec"),
        *("_convert_input_args", "_allow_non_tensor_positional_args", "_input_shape_arg"),
        "_call_context_args",
    )

    def _policy(self, layer: Any) -> Any:
        """The layer's own dtype policy, also where it was given a map of policies."""
        policy = layer._dtype_policy
        if isinstance(policy, self._keras.dtype_policies.DTypePolicyMap):
            return policy[layer.path] if layer.path else policy.default_policy
        return policy

    def settings(self, layer: Any) -> LayerSettings:
        has_lora = getattr(layer, "lora_enabled", False) and hasattr(layer, "enable_lora")
        quantization = getattr(layer, "quantization_config", None)
        if quantization:
            quantization = self._keras.saving.serialize_keras_object(quantization)
        return LayerSettings(
            name=layer.name,
            trainable=layer.trainable,
            built=layer.built,
            build=layer.get_build_config(),
            scope=layer._parent_path,
            policy=self._policy(layer).name,
            quantization=quantization,
            lora=(layer.lora_rank, float(layer.lora_alpha)) if has_lora else None,
        )

    def configure(self, layer: Any, settings: LayerSettings) -> None:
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

    def adapt(self, layer: Any, settings: LayerSettings) -> None:
        if settings.policy is not None and self._policy(layer).name != settings.policy:
            policy = self._keras.dtype_policies.get(settings.policy)
            config = getattr(layer, "quantization_config", None)
            if config is None:
                layer.dtype_policy = policy
            else:
                layer.quantize(policy.quantization_mode, config=config)
        if settings.lora is not None:
            rank, alpha = settings.lora
            if not layer.lora_enabled:
                layer.enable_lora(rank, lora_alpha=alpha)
            if layer.lora_alpha != alpha:
                # Keras 3.12 forgets it when it builds the layer.
                vars(layer)["lora_alpha"] = alpha

    def _run_build(self, layer: Any, settings: LayerSettings) -> None:
        config = settings.build
        if type(layer).build_from_config is self._keras.Model.build_from_config:
            # Model's own version turns a failure into a warning.
            self._keras.layers.Layer.build_from_config(layer, config)
        elif config is not None:
            layer.build_from_config(config)

    def mark_built(self, layer: Any, settings: LayerSettings) -> None:
        config = settings.build if isinstance(settings.build, dict) else {}
        if layer._build_shapes_dict is None and (
            "input_shape" in config or "shapes_dict" in config
        ):
            vars(layer)["_build_shapes_dict"] = config.get("shapes_dict", config)
        if not layer.built:
            vars(layer)["built"] = True
            layer._post_build()
        if config and self._objects.is_model(layer):
            # Keras exports a subclass by these shapes, but only one that has been called.
            vars(layer)["_called"] = True
        layer._lock_state()

    def mark_filled(self, layer: Any) -> None:
        # Before 3.16, GPTQ and AWQ use their quantised kernel only once this flag is set.
        if (flag := f"is_{layer.quantization_mode}_calibrated") in vars(layer):
            vars(layer)[flag] = True

    def internals(self, layer: Any, *, bare: bool) -> dict[str, Any]:
        found = super().internals(layer, bare=bare)
        if bare and self._objects.facts(type(layer)).user_classes:
            # Stock Keras saves the model from this; a blank one would stand for the defaults.
            automatic = vars(layer).get("_auto_config")
            found["arguments"] = automatic.config if automatic else automatic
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
        # A `compile` of the user's may set the flag without calling Keras's.
        if not (self._objects.is_model(model) and model.compiled) or model._loss_tracker is None:
            return None
        self._objects.requirements.require(model, ["_compile_config"])
        live = ("optimizer", "run_eagerly", "steps_per_execution", "jit_compile")
        return dict(model._compile_config.config) | {name: getattr(model, name) for name in live}

    def compile(self, model: Any, arguments: dict[str, Any], *, same_backend: bool) -> None:
        if not same_backend:
            arguments["jit_compile"] = "auto"
        # The stored optimizer already has its loss scaling, or was meant to have none.
        self._keras.Model.compile(model, **arguments, auto_scale_loss=False)

    def metrics_made_by_compile(self, model: Any) -> list[Any]:
        containers = (model._compile_metrics, model._compile_loss)
        made = [metric for part in containers if part is not None for metric in part.metrics]
        return [model._loss_tracker, *made]

    def has_built_training(self, model: Any) -> bool:
        containers = (model._compile_metrics, model._compile_loss)
        return all(part is None or part.built for part in containers)

    def accessors(self, obj: Any) -> dict[str, StateAccessor]:
        if isinstance(obj, self._keras.layers.TorchModuleWrapper):
            return self._objects.backend.accessors(obj.module)
        return super().accessors(obj)

    def attributes_with_state(self, obj: Any) -> dict[str, Any]:
        if isinstance(obj, self._keras.layers.TorchModuleWrapper):
            return {}
        return super().attributes_with_state(obj)

    def synchronise(self, model: Any) -> None:
        # Before 3.16, JAX's trainer alone had it, under the second name.
        name = "state_sync" if hasattr(model, "state_sync") else "jax_state_sync"
        if self._objects.backend.name == "jax":
            self._objects.requirements.require(model, [name])
        if sync := getattr(model, name, None):
            interruptions.require_between_steps(model)
            sync()

    def global_generators(self, layers: list[Any] | None) -> dict[str, StateAccessor]:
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
            generators["keras"] = StateAccessor(
                lambda: generator().state.numpy(),
                lambda seed: generator().state.assign(seed.astype(generator().state.dtype)),
            )
        return generators

    def generators_in_use(self) -> dict[str, StateAccessor]:
        state = self._objects.private("backend.common.global_state")
        is_made = state.get_global_attribute(_GLOBAL_SEED) is not None
        return {n: c for n, c in self.global_generators(None).items() if n != "keras" or is_made}

    def kept_gradients(self, model: Any) -> list[tuple[Any, StateAccessor]]:
        if self._objects.backend.name != "torch" or not model.compiled:
            return []
        from kerchive.frameworks.backends.torch_backend import gradient_accessor

        variables = model.trainable_variables
        # A train_step of the user's may accumulate in `.grad`. Keras's own zeroes it, but misses
        # variables that share a path.
        if not self._objects.facts(type(model)).defines("train_step"):
            counts = collections.Counter(variable.path for variable in variables)
            variables = [variable for variable in variables if counts[variable.path] > 1]
        return [(variable, gradient_accessor(variable._value)) for variable in variables]

    def _runs_user_code(self, layer: Any) -> bool:
        wrappers = self._keras.layers.Lambda | self._keras.layers.TorchModuleWrapper
        return isinstance(layer, wrappers) or not self._objects.facts(type(layer)).is_keras

    def stored_order(self, obj: Any, own: list[Any]) -> list[Any]:
        if not isinstance(obj, self._keras.layers.Layer):
            return own
        # Without LoRA, Keras stores the variables themselves, and not values merged from them.
        plain = object.__new__(type(obj))
        vars(plain).update(vars(obj), lora_enabled=False)
        known = set(map(id, own))
        # A user's method may store values. Keras's own class then says how they are read.
        base: Any = self._objects.facts(type(obj)).base
        for cls in (type(obj), base):
            cls.save_own_variables(plain, store := dict[str, Any]())
            order = [store.get(str(number)) for number in range(len(store))]
            if known.issuperset(map(id, order)):
                return order
        return []


def _has_unseeded_dropout(layer: Any) -> bool:
    """Whether a layer drops out without a seed, which on PyTorch uses the global generator."""
    rates = ("rate", "dropout", "_dropout", "recurrent_dropout")
    unseeded = any(generator._initial_seed is None for generator in layer._seed_generators)
    return unseeded and any(isinstance(r := vars(layer).get(n), float) and r > 0 for n in rates)
