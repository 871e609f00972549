"""Keras 3's layers with Keras 2's handling of masks, named `Keras2Add`, `Keras2LSTM` and so on.

Each derives from the layer that it replaces, and has the same weights.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import layers, ops, tree
from keras.src.backend.common.masking import get_keras_mask as mask_of
from keras.src.backend.common.masking import set_keras_mask as set_mask

__all__ = ["LAYERS", "hidden_masks", "mask_of", "sequence_masks", "set_mask"]


@contextlib.contextmanager
def hidden_masks(inputs: Any) -> Iterator[None]:
    """Take the masks off some tensors within the block, and put them back after it."""
    masked = [(x, mask) for x in tree.flatten(inputs) if (mask := mask_of(x)) is not None]
    for x, _ in masked:
        set_mask(x, None)
    try:
        yield
    finally:
        for x, mask in masked:
            set_mask(x, mask)


def _lowered(scores: Any, mask: Any, *, is_robust: bool = False) -> Any:
    """Scores that softmax gives no weight where they are masked, unless a whole row is.

    Such a row gets equal weights, where Keras 3 gives it zeros.
    """
    lowest = -65504.0 if keras.backend.standardize_dtype(scores.dtype) == "float16" else -1e9
    mask = ops.cast(mask, scores.dtype)
    return ops.where(mask > 0.5, scores, lowest) if is_robust else scores + (1 - mask) * lowest


class _Keras2(layers.Layer):  # type: ignore[misc]
    """The base of these layers. Each has a say in the mask of its output."""

    # The names and the defaults of a subclass's own arguments, which are also its attributes.
    settings: tuple[tuple[str, Any], ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        own = {name: kwargs.pop(name, default) for name, default in self.settings}
        super().__init__(*args, **kwargs)
        self.supports_masking = True
        for name, value in own.items():
            setattr(self, name, value)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name, _ in self.settings}}


class _Merge(_Keras2):
    """Merges the values at masked steps too, and masks a step that any input masks."""

    def call(self, inputs: list[Any]) -> Any:
        with hidden_masks(inputs):
            return super().call(inputs)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        found = None
        for own in mask or ():
            if own is not None:
                found = own if found is None else ops.logical_and(found, own)
        return found


class _Concatenate(_Merge):
    """Also joins the masks, where the inputs are joined along another axis than the last."""

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if all(own is None for own in mask or ()):
            return None
        parts = []
        for x, own in zip(inputs, mask, strict=True):
            own = ops.ones_like(x, "bool") if own is None else own
            parts.append(ops.expand_dims(own, -1) if len(own.shape) < len(x.shape) else own)
        return ops.all(ops.concatenate(parts, self.axis), -1)


class _Recurrent(_Keras2):
    """Uses its input's mask beside an initial state too, and passes it on with a sequence."""

    def call(
        self, sequences: Any, initial_state: Any = None, mask: Any = None, training: bool = False
    ) -> Any:
        mask = mask_of(sequences) if mask is None else mask
        return super().call(sequences, initial_state=initial_state, mask=mask, training=training)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return sequence_masks(self, mask)


class _OneWay(_Recurrent):
    """Gives a masked step the output that Keras 2 did, where the back ends differ now."""

    # `starts_from_state`: masked steps before the first real one give the initial state, not zeros.
    settings = (("was_unrolled", False), ("starts_from_state", False))
    zero_output_for_mask: bool
    return_sequences: bool

    def inner_loop(
        self, sequences: Any, initial_state: Any, mask: Any, training: bool = False
    ) -> Any:
        if mask is not None and len(mask.shape) == 2 and keras.backend.backend() == "jax":
            # JAX's loop would line it up with the last axes of an image's state.
            mask = _like(mask, sequences)
        as_given = is_zeroed, _ = self.zero_output_for_mask, self.return_sequences
        if mask is None or (is_zeroed and not (self.was_unrolled and self.go_backwards)):
            return super().inner_loop(sequences, initial_state, mask, training)
        self.zero_output_for_mask, self.return_sequences = False, True
        try:
            _, outputs, states = super().inner_loop(sequences, initial_state, mask, training)
        finally:
            self.zero_output_for_mask, self.return_sequences = as_given
        mask = ops.reshape(ops.cast(mask, "bool"), ops.shape(mask)[:2])
        first = ops.expand_dims(tree.flatten(initial_state)[0], 1) if self.starts_from_state else 0
        outputs = _repeated(outputs, ops.flip(mask, 1) if self.go_backwards else mask, first)
        if is_zeroed:
            # An unrolled layer took the mask in the inputs' order, even if it went backwards.
            outputs = ops.where(_like(mask, outputs), outputs, 0)
        return outputs[:, -1], outputs, states


def _like(per_step: Any, sequences: Any) -> Any:
    """One value for each step, with as many axes as `sequences`."""
    return ops.reshape(per_step, (*ops.shape(per_step), *[1] * (len(sequences.shape) - 2)))


def _repeated(outputs: Any, mask: Any, first: Any) -> Any:
    """Outputs in which a masked step has that of the last real step, or else `first`."""
    steps = ops.shape(mask)[1]
    real_steps = ops.argsort(ops.arange(steps) + ops.where(mask, 0, steps), 1)
    seen = ops.cumsum(ops.cast(mask, "int32"), 1)
    latest = ops.take_along_axis(real_steps, ops.maximum(seen - 1, 0), 1)
    found = ops.take_along_axis(outputs, _like(latest, outputs), 1)
    return ops.where(_like(seen > 0, outputs), found, first)


def sequence_masks(layer: Any, mask: Any) -> list[Any]:
    """The masks of a recurrent layer's first outputs. The states that follow have none."""
    count = 2 if getattr(layer, "merge_mode", "") is None else 1
    return [tree.flatten(mask)[0] if layer.return_sequences else None] * count


class _Bidirectional(_Recurrent):
    """Can repeat the last output at a masked step, as Keras did before it joined TensorFlow."""

    settings = (("zero_output_for_mask", True),)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for layer in (self.forward_layer, self.backward_layer):
            layer.supports_masking = True
            if not self.zero_output_for_mask:
                layer.zero_output_for_mask = False


class _TimeDistributed(_Keras2):
    """Calls its layer once, on all steps as one batch, and passes on the mask that it gives."""

    # Keras 2 ran a model a second time to find its mask, and so counted its penalties twice.
    settings = (("calls_twice", False),)

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        batch, steps = ops.shape(inputs)[:2]

        def joined(x: Any) -> Any:
            return ops.reshape(x, (-1, *ops.shape(x)[2:]))

        def parted(x: Any) -> Any:
            return ops.reshape(x, (batch, steps, *ops.shape(x)[1:]))

        inner = joined(inputs)
        if mask is not None:
            set_mask(inner, joined(mask))
        if self.calls_twice:
            self.layer(inner, training=training)
        outputs = parted(found := self.layer(inner, training=training))
        if mask_of(found) is not None:
            set_mask(outputs, parted(mask_of(found)))
        return outputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        while mask is not None and len(mask.shape) > 2:
            mask = ops.any(mask, -1)
        return mask


class _MultiHeadAttention(_Keras2):
    """Leaves its inputs their masks, and lets a masked step attend to all steps alike."""

    settings = (("softmax_robust_masking", False),)

    def call(
        self,
        query: Any,
        value: Any,
        key: Any = None,
        attention_mask: Any = None,
        return_attention_scores: bool = False,
        training: Any = None,
        use_causal_mask: bool = False,
    ) -> Any:
        inputs = {"query": query, "value": value, "key": key}
        masks = {f"{name}_mask": mask_of(x) for name, x in inputs.items()}
        with hidden_masks(inputs):
            # Keras reads this one from the tensor, and then takes it off.
            set_mask(query, masks["query_mask"])
            # Asking for the scores avoids the fused kernels, which mask in their own ways.
            found = super().call(
                **inputs,
                **masks,
                attention_mask=attention_mask,
                return_attention_scores=True,
                training=training,
                use_causal_mask=use_causal_mask,
            )
        return found if return_attention_scores else found[0]

    def _masked_softmax(self, attention_scores: Any, attention_mask: Any = None) -> Any:
        if attention_mask is not None:
            while len(attention_mask.shape) < len(attention_scores.shape):
                attention_mask = ops.expand_dims(attention_mask, -2 * len(self._attention_axes) - 1)
            is_robust = self.softmax_robust_masking
            attention_scores = _lowered(attention_scores, attention_mask, is_robust=is_robust)
        return self._softmax(attention_scores)


class _Attention(_Keras2):
    """Lets a step that may attend to none attend to all alike."""

    def _apply_scores(
        self, scores: Any, value: Any, scores_mask: Any = None, training: bool = False
    ) -> Any:
        if scores_mask is not None:
            if len(scores_mask.shape) == 2:
                scores_mask = ops.expand_dims(scores_mask, -2)
            scores = _lowered(scores, scores_mask)
        return super()._apply_scores(scores, value, training=training)


class _Softmax(_Keras2):
    """Gives equal weights to a row that is all masked, or can leave the mask unused."""

    settings = (("robust_masking", False), ("uses_mask", True))

    def call(self, inputs: Any, mask: Any = None) -> Any:
        if mask is not None and self.uses_mask:
            inputs = _lowered(inputs, mask, is_robust=self.robust_masking)
        return super().call(inputs)


class _BatchNormalization(_Keras2):
    """Counts masked steps in its statistics, as releases before 2.12 did."""

    def call(self, inputs: Any, training: Any = None) -> Any:
        return super().call(inputs, training=training)


_REPLACED = {
    _Merge: "Add Subtract Multiply Average Maximum Minimum",
    _Concatenate: "Concatenate",
    _OneWay: "RNN SimpleRNN GRU LSTM ConvLSTM1D ConvLSTM2D ConvLSTM3D",
    _Bidirectional: "Bidirectional",
    _TimeDistributed: "TimeDistributed",
    _MultiHeadAttention: "MultiHeadAttention",
    _Attention: "Attention AdditiveAttention",
    _Softmax: "Softmax",
    _BatchNormalization: "BatchNormalization",
}
LAYERS: list[Any] = [
    type(
        f"Keras2{name}",
        (rule, getattr(layers, name)),
        {"__module__": __name__, "__doc__": rule.__doc__},
    )
    for rule, names in _REPLACED.items()
    for name in names.split()
]
# So that they can be imported, and pickled, like any class.
globals().update({cls.__name__: cls for cls in LAYERS})
