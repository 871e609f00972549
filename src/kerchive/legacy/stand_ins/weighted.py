"""The arguments that layers with a kernel and a bias share."""

from typing import Any

import keras

_KINDS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_DEFAULTS = {"kernel_initializer": "glorot_uniform", "bias_initializer": "zeros"}


class Weighted(keras.layers.Layer):  # type: ignore[misc]
    """The base of stand-ins with a kernel, a bias and an activation."""

    # The names of a subclass's own arguments, which are also its attributes.
    settings: tuple[str, ...] = ()

    def __init__(self, activation: Any = None, use_bias: bool = True, **kwargs: Any) -> None:
        keys = {f"{weight}_{kind}": kind for weight in ("kernel", "bias") for kind in _KINDS}
        given = {key: kwargs.pop(key, _DEFAULTS.get(key)) for key in keys}
        super().__init__(**kwargs)
        self.activation, self.use_bias = keras.activations.get(activation), use_bias
        for key, kind in keys.items():
            setattr(self, key, given[key] and _KINDS[kind].get(given[key]))

    def weight(self, kind: str, shape: tuple[int, ...], name: str | None = None) -> Any:
        """Add a "kernel" or a "bias" with its initialiser, regulariser and constraint."""
        if kind == "bias" and not self.use_bias:
            return None
        options = {option: getattr(self, f"{kind}_{option}") for option in _KINDS}
        return self.add_weight(shape, name=name or kind, **options)

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in (*self.settings, "use_bias")}
        config["activation"] = keras.activations.serialize(self.activation)
        for key in (f"{weight}_{kind}" for weight in ("kernel", "bias") for kind in _KINDS):
            config[key] = keras.saving.serialize_keras_object(getattr(self, key))
        return {**super().get_config(), **config}
