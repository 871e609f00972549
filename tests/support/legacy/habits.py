"""Run under tf_keras: write models that Keras 3 would train or read differently, with results."""

import h5py
import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers as L

from legacy.every_layer.families import floats

OLD = keras.optimizers.legacy
# The second batch uses other rows of an embedding than the first, and one of them twice.
TOKENS = np.array([[[1, 2], [3, 1]], [[3, 4], [4, 0]]], "int32")
VECTORS, IMAGES = floats(2, 4, 3), floats(2, 2, 2, 1, 4)
ON_EMBEDDINGS = {
    "old_sgd": lambda: OLD.SGD(0.1, 0.9, True),
    "old_adadelta": lambda: OLD.Adadelta(1.0),
    "old_adamax": lambda: OLD.Adamax(0.1),
    "old_rmsprop": lambda: OLD.RMSprop(0.1, momentum=0.5, centered=True),
    "old_nadam": lambda: OLD.Nadam(0.1),
    "old_ftrl": lambda: OLD.Ftrl(0.1),
    "old_adam": lambda: OLD.Adam(0.1),
    "adamax": lambda: keras.optimizers.Adamax(0.1),
    "nadam": lambda: keras.optimizers.Nadam(0.1),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.1, momentum=0.5),
}


def _stack(batches, *layers):
    return keras.Sequential([keras.Input(batches.shape[2:], dtype=batches.dtype.name), *layers])


def _write(file, model, batches, optimizer="sgd", loss="mse"):
    """Save a model after a step on the first batch, and record its loss and steps on the second."""
    first, x = batches
    shape = model(x).shape
    target = np.eye(shape[-1], dtype="float32")[np.arange(len(x)) % shape[-1]]
    target = np.broadcast_to(target.reshape(len(x), *[1] * (len(shape) - 2), -1), shape)
    target = target.argmax(-1) if "sparse" in str(loss) else target
    model.compile(optimizer, loss)
    model.train_on_batch(first, target)
    model.save(file)
    recorded = {"x0": x, "y0": model(x), "t0": target, "loss": model.test_on_batch(x, target)}
    for _ in range(2):
        model.train_on_batch(x, target)
    # On the first batch, whose rows of an embedding those steps did not use.
    np.savez(file.with_suffix(".npz"), **recorded, first=first, after=model(first))


def _training(folder):
    for name, optimizer in ON_EMBEDDINGS.items():
        model = _stack(TOKENS, L.Embedding(5, 3), L.Flatten(), L.Dense(2))
        _write(folder / f"embedding_{name}.h5", model, TOKENS, optimizer())
    _write(folder / "old_nadam.h5", _stack(VECTORS, L.Dense(2)), VECTORS, OLD.Nadam(0.1))
    norms = (L.BatchNormalization(axis, momentum=0.5) for axis in (-1, 2))
    _write(folder / "batch_statistics.h5", _stack(IMAGES, *norms), IMAGES)

    def frozen():
        return L.Dense(3, kernel_regularizer=keras.regularizers.L2(0.5), trainable=False)

    _write(folder / "frozen_in_sequence.h5", _stack(VECTORS, frozen(), L.Dense(2)), VECTORS)
    x = keras.Input((3,))
    model = keras.Model(x, L.Dense(2)(_stack(VECTORS, frozen())(x)))
    _write(folder / "frozen_in_graph.h5", model, VECTORS)
    for name, last, loss in (
        ("softmax_binary", [L.Dense(3, "softmax")], "binary_crossentropy"),
        (
            "sigmoid_sparse",
            [L.Dense(3), L.Activation("sigmoid")],
            "sparse_categorical_crossentropy",
        ),
        ("softmax_logits", [L.Dense(3, "softmax")], keras.losses.CategoricalCrossentropy(True)),
    ):
        _write(folder / f"loss_{name}.h5", _stack(VECTORS, *last), VECTORS, loss=loss)


def _sharing(folder):
    def twice(first, second):
        x = keras.Input((3,))
        parts = (keras.Sequential([keras.Input((3,)), layer]) for layer in (first, second))
        return keras.Model(x, next(parts)(next(parts)(x) + 1))

    shared = L.Dense(3, "tanh", name="common")
    model = twice(shared, shared)
    model.compile("adam", "mse")
    model.save(folder / "shared_untrained.h5")
    np.savez(folder / "shared_untrained.npz", x0=VECTORS[0], y0=model(VECTORS[0]))
    _write(folder / "shared.h5", model, VECTORS, "adam")
    clones = twice(*(L.Dense(3, "tanh", name="common") for _ in range(2)))
    _write(folder / "clones.h5", clones, VECTORS, OLD.SGD(0.1))
    for name in "shared", "shared_untrained":
        with h5py.File(folder / f"{name}.h5", "r+") as file:
            # As the releases that marked no layer as shared.
            unmarked = file.attrs["model_config"].replace("shared_object_id", "unused")
            file.attrs["model_config"] = unmarked


def _orders(folder):
    """One architecture, built twice with the names of its two layers swapped."""

    def built(*names):
        return _stack(VECTORS, *(L.Dense(3, "tanh", name=name) for name in names))

    (folder / "order.json").write_text(built("dense", "dense_1").to_json())
    (model := built("dense_1", "dense")).save_weights(folder / "order.h5")
    model.save_weights(folder / "order_checkpoint")
    np.savez(folder / "order.npz", x0=VECTORS[0], y0=model(VECTORS[0]))


def _optimizers(folder):
    @keras.saving.register_keras_serializable("Addons")
    class AdamW(keras.optimizers.Adam):
        pass

    class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * tf.cast(step + 1, "float32")

        def get_config(self):
            return {}

    for ending in "h5", "keras":
        for name, optimizer in ("addons", AdamW()), ("schedule", keras.optimizers.Adam(WarmUp())):
            model = _stack(VECTORS, L.Dense(2))
            _write(folder / f"unknown_{name}_{ending}.{ending}", model, VECTORS, optimizer)


def _libraries(folder):
    """Keras's own layers under the names that the libraries gave theirs, in an archive."""

    @keras.saving.register_keras_serializable("Addons")
    class InstanceNormalization(L.GroupNormalization):
        pass

    @keras.saving.register_keras_serializable("Addons")
    class GroupNormalization(L.GroupNormalization):
        pass

    class FixedDropout(L.Dropout):
        pass

    def swish(x):
        return x * tf.sigmoid(x)

    drawn = {"gamma_initializer": "normal", "beta_initializer": "normal"}
    for ending in "h5", "keras":
        layers = [
            InstanceNormalization(-1, **drawn),
            FixedDropout(0.0, (None, 1, 1, 1)),
            L.Activation(swish),
            GroupNormalization(2, center=False, **drawn),
            InstanceNormalization(-1, 1, 0.1, scale=False, **drawn),
        ]
        batches = floats(2, 2, 3, 5, 4)
        _write(folder / f"libraries_{ending}.{ending}", _stack(batches, *layers), batches)


def write(folder):
    folder.mkdir()
    keras.utils.set_random_seed(0)
    for part in _training, _sharing, _orders, _optimizers, _libraries:
        part(folder)
