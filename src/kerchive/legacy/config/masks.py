"""Follow the masks through a Keras 2 model, and keep their old effect in Keras 3.

Only a layer that a mask can reach is replaced, so a model without masks has Keras's own layers.
"""

import re
from typing import Any

from kerchive.legacy.config import graphs, operations
from kerchive.legacy.config.ir import (
    CallSpec,
    Name,
    Network,
    ObjectSpec,
    Output,
    calls_behind,
    flattened,
    mapped,
    specs_in,
)
from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot.records import STAND_INS

# What the names of the replacements begin with.
PREFIX = "Keras2"
# And those of the layers that only take a mask off.
REMOVER = "without_mask_"

_RECURRENT = re.compile(r"(Simple)?RNN|GRU|LSTM|ConvLSTM\dD|Bidirectional")
_ALWAYS_REPLACED = re.compile(
    r"Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|(Additive)?Attention|Softmax"
)
_PASSING = re.compile(
    r"Dense|Activation|ELU|(Leaky|P)?ReLU|(Batch|Group|Layer|Spectral|Unit)Normalization"
    r"|\w*Dropout(\dD)?|GaussianNoise|ActivityRegularization|Lambda|WithLosses|Contrib\w+"
)

# Whether each output of a layer may have a mask. The last stands for any further ones.
Masked = tuple[bool, ...]


def replaced_class(name: str) -> str:
    """The name of the class that a replacement stands for. Any other name stays as it is."""
    return re.sub(rf"^{PREFIX}(Logits)?", "", name)


def _replace(layer: ObjectSpec, **settings: Any) -> None:
    layer.cls = Name(STAND_INS, PREFIX + replaced_class(layer.cls.name))
    layer.config |= settings


def _is_one_way(layer: ObjectSpec) -> bool:
    """Whether it is one of Keras's recurrent layers, or its replacement, and no wrapper."""
    cls = replaced_class(layer.cls.name)
    is_ours = layer.cls.is_keras or layer.cls.module == STAND_INS
    return is_ours and cls != "Bidirectional" and bool(_RECURRENT.fullmatch(cls))


def _changes_nothing(cls: str, config: dict[str, Any]) -> bool:
    """Whether a layer may return a sequence as it is, and so with its mask, on some back end."""
    if cls == "Reshape":
        return len(config["target_shape"]) == 2
    if cls == "Permute":
        return list(config["dims"]) == sorted(config["dims"])
    if cls.startswith("UpSampling"):
        return set(flattened(config.get("size", 2))) == {1}
    key = {"Cropping": "cropping", "ZeroPadding": "padding"}.get(cls[:-2])
    return key is not None and not any(flattened(config.get(key, 1)))


class MaskFlow:
    """Rewrites the specs of one model, in place."""

    def __init__(self, stored: KerasContent, model: Any) -> None:
        self._stored = stored
        self._followed: dict[tuple[Any, Masked], Masked] = {}
        self._removers = 0
        shapes = [s.config.get("batch_shape") for s in specs_in(model) if graphs.is_input(s)]
        # A layer of the user's may make a mask, but hardly of an image.
        self._users_make_masks = not shapes or any(len(shape or ()) != 4 for shape in shapes)

    def through(self, layer: Any, given: Masked, kwargs: dict[str, Any] | None = None) -> Masked:
        """Adapt a layer or a model to the masks of its inputs, and return those of its outputs."""
        if not isinstance(layer, Network | ObjectSpec):
            return (False,)
        if isinstance(layer, Network) or layer.cls == Name("keras", "Sequential"):
            if (layer, given) not in self._followed:
                follow: Any = self._network if isinstance(layer, Network) else self._sequential
                self._followed[layer, given] = follow(layer, given)
            return self._followed[layer, given]
        if layer.cls.is_keras or layer.cls.module == STAND_INS:
            return self._layer(layer, given, kwargs or {})
        return (any(given) or self._users_make_masks,)

    def _network(self, network: Network, given: Masked) -> Masked:
        inputs = flattened(network.inputs)
        found: dict[CallSpec, Masked] = {
            x.call: (given[min(n, len(given) - 1)],) for n, x in enumerate(inputs)
        }

        def has_mask(x: Output) -> bool:
            return found[x.call][min(x.index, len(found[x.call]) - 1)]

        def unmasked(x: Any) -> Any:
            if not (isinstance(x, Output) and has_mask(x)):
                return x
            found[call := CallSpec(self._remover(), [x])] = (False,)
            return Output(call)

        for call in calls_behind(network.outputs):
            if call not in found:
                if call.ignores_masks or self._must_not_see_masks(call.layer):
                    call.args, call.kwargs = mapped(unmasked, [call.args, call.kwargs])
                given_tensors = flattened([call.args, call.kwargs])
                masks = tuple(isinstance(x, Output) and has_mask(x) for x in given_tensors)
                if "mask" in call.kwargs or not masks:
                    masks = ("mask" in call.kwargs,)
                found[call] = self.through(call.layer, masks, call.kwargs)
        return tuple(map(has_mask, flattened(network.outputs)))

    def _sequential(self, model: ObjectSpec, masks: Masked) -> Masked:
        layers = []
        for layer in model.config["layers"]:
            if any(masks) and self._must_not_see_masks(layer):
                layers.append(self._remover())
                masks = (False,)
            layers.append(layer)
            if not graphs.is_input(layer):
                masks = self.through(layer, masks)
        model.config["layers"] = layers
        return masks

    def _remover(self) -> ObjectSpec:
        """A new layer that passes its input on without the mask."""
        self._removers += 1
        return operations.layer_that_calls("identity", {}, f"{REMOVER}{self._removers}")

    def _must_not_see_masks(self, layer: Any) -> bool:
        """Whether Keras 2 ended a mask at this layer, and Keras 3 would use it or pass it on."""
        if not (isinstance(layer, ObjectSpec) and layer.cls.module in ("keras.layers", STAND_INS)):
            return False
        cls, config = replaced_class(layer.cls.name), layer.config
        if cls == "MultiHeadAttention":
            return self._stored.version < (2, 10)
        if cls == "ReLU":
            # Up to TensorFlow 2.2, whose numbers end so, it passed none on. ThresholdedReLU did.
            return self._stored.keras.endswith("-tf") and "max_value" in config
        if cls == "Lambda" and not getattr(config["function"], "reads_mask", False):
            # Masks did not hang on the tensors then, so `lambda x: x` was the way to end one.
            ended_masks = getattr(config["function"], "ended_masks", False)
            return (self._stored.is_standalone or ended_masks) and "mask" not in config
        return cls in ("Identity", "Normalization", "Rescaling") or _changes_nothing(cls, config)

    def _layer(self, layer: ObjectSpec, given: Masked, kwargs: dict[str, Any]) -> Masked:
        cls, config, is_masked = replaced_class(layer.cls.name), layer.config, any(given)
        if cls == "Masking" or config.get("mask_zero") or config.get("mask") is not None:
            return (True,)
        if cls == "TimeDistributed":
            return self._time_distributed(layer, given)
        if cls == "MultiHeadAttention":
            if is_masked or "attention_mask" in kwargs or "softmax_robust_masking" in config:
                _replace(layer)
            return given[0], False
        if cls == "Softmax" and "robust_masking" in config:
            _replace(layer)
        if not is_masked:
            return (False,)
        if cls == "TimeMajor":
            return self.through(config["layer"], given, kwargs)
        if _RECURRENT.fullmatch(cls):
            return self._recurrent(layer, has_state="initial_state" in kwargs)
        if cls == "BatchNormalization" and self._stored.version < (2, 12):
            _replace(layer)
        elif cls == "Softmax" and self._stored.version < (2, 5) and "mask" not in kwargs:
            # It took no mask in TensorFlow 2.3, whose files have the same number as those of 2.4.
            _replace(layer, uses_mask=False)
        elif _ALWAYS_REPLACED.fullmatch(cls):
            _replace(layer)
        elif cls == "TensorOperation":
            return (operations.may_keep_mask(layer),)
        return (bool(_PASSING.fullmatch(cls) or _ALWAYS_REPLACED.fullmatch(cls)),)

    def _recurrent(self, layer: ObjectSpec, *, has_state: bool) -> Masked:
        inner = layer.config.get("layer", layer)
        is_sequence = bool(inner.config.get("return_sequences"))
        parts = [spec for spec in specs_in(layer) if _is_one_way(spec)]
        # JAX's loop masks right only where the first state is the output, and a vector.
        is_unusual = any(
            replaced_class(spec.cls.name).startswith(("RNN", "Conv")) for spec in parts
        )
        stored = self._stored
        is_early = stored.is_standalone and stored.version < (2, 2, 5) and not stored.is_theano
        for spec in parts:
            # Unrolling fails with a mask on PyTorch.
            if spec.config.pop("unroll", None):
                spec.config |= {"was_unrolled": True} if is_sequence else {}
            elif is_early and has_state and not spec.config.get("was_unrolled"):
                spec.config["starts_from_state"] = True
            if is_sequence or has_state or is_unusual:
                _replace(spec)
        if is_sequence or has_state:
            _replace(layer)
        if is_sequence and inner is not layer:
            # It came with TensorFlow 1.13, whose Keras calls itself 2.2.4-tf.
            is_zeroed = self._stored.version >= (2, 2, 4) and not self._stored.is_standalone
            _replace(layer, zero_output_for_mask=is_zeroed)
        return is_sequence, is_sequence and layer.config.get("merge_mode", "") is None, False

    def _time_distributed(self, layer: ObjectSpec, given: Masked) -> Masked:
        inner = layer.config["layer"]
        is_masked = self.through(inner, given)[0] or given[0]
        parts = specs_in(inner)
        has_penalty = any(spec.config.get("activity_regularizer") for spec in parts)
        # Keras 3 calls the layer for each step, which changes what is computed over a batch.
        if (
            is_masked
            or has_penalty
            or any(x.cls.name.endswith("BatchNormalization") for x in parts)
        ):
            _replace(layer)
        is_model = isinstance(inner, Network) or inner.cls.name == "Sequential"
        if has_penalty and is_model and not self._stored.is_standalone:
            _replace(layer, calls_twice=True)
        return (is_masked,)
