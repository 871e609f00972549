"""Functional graphs, lambdas and names."""

import re
import sys

import numpy as np

from flavours import KERAS3
from zoo.base import (
    FLAVOUR,
    IS_KERAS3,
    TOKENS,
    X,
    Y,
    case,
    compiled,
    data,
    functional,
    keras,
    layers,
    mlp,
    ops,
)

KERAS2 = ("tf_keras",)
GAIN = 1.5
TABLE = data(4)


@case()
def plain_sequential():
    return compiled(mlp(), metrics=["mae", keras.metrics.RootMeanSquaredError()])


@case()
def sequential_without_an_input():
    return compiled(keras.Sequential([layers.Dense(3, "relu"), layers.Dense(2)]))


@case(x=data(8, 6, 6, 2))
def small_cnn():
    stack = (layers.Conv2D(3, 3), layers.BatchNormalization(), layers.PReLU())
    stack += (layers.LayerNormalization(axis=[1, 2]), layers.MaxPooling2D(), layers.Flatten())
    return compiled(functional(*stack, layers.Dense(2), shape=(6, 6, 2)))


@case(x=TOKENS)
def masks_and_attention():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(10, 4, mask_zero=True)(tokens)
    x = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    return compiled(keras.Model(tokens, layers.Dense(2)(layers.Bidirectional(layers.GRU(3))(x))))


@case(y=data(8, 16), on=KERAS2)
def tile_by_the_batch_size():
    import tensorflow as tf

    inputs = keras.Input((4,))
    a = layers.Dense(2)(inputs)
    return compiled(keras.Model(inputs, tf.tile(a, (1, tf.shape(a)[0]))))


@case(x=data(8, 3, 4), on=KERAS2)
def tensorflow_operations():
    import tensorflow as tf

    inputs = keras.Input((3, 4))
    x = layers.Dense(4)(inputs)[..., 1:, None][:, ::2, :, 0] * tf.constant([1.0, 2.0, 3.0]) + 0.5
    left, _, right = tf.split(tf.reduce_mean(x, axis=1), 3, axis=-1)
    x = tf.cast(tf.concat([left, tf.nn.relu(right)], axis=-1), tf.float64)
    x = tf.reshape(tf.cast(x, tf.float32), [tf.shape(x)[0], -1]) - np.array([1.0, 2.0], "float32")
    return compiled(keras.Model(inputs, x))


@case(x=data(8, 3, 4), on=KERAS3, stock="weights")
def keras_operations():
    inputs = keras.Input((3, 4))
    x = layers.Dense(4)(inputs)[..., 1:, None][:, ::2, :, 0] * np.array([1, 2, 3], "float32") + 0.5
    left, _, right = ops.split(ops.mean(x, axis=1), 3, axis=-1)
    x = ops.concatenate([left, ops.relu(right)], axis=-1) - ops.convert_to_tensor([1.0, 2.0])
    x = ops.pad(ops.einsum("bi,ij->bj", x, data(2, 1)), [[0, 0], [1, 0]], constant_values=2.0)
    return compiled(keras.Model(inputs, ops.clip(ops.where(x > 0, x, -x), 0.0, float("inf"))))


@case(on=KERAS3)
def keras_operations_without_an_ellipsis():
    inputs = keras.Input((4,))
    return compiled(keras.Model(inputs, ops.tanh(layers.Dense(4)(inputs)[:, 1:3] * data(2) + 1)))


def doubled(x):
    return 2 * x * GAIN


def scaler(factor):
    return lambda x, extra=0.5: doubled(x) * factor + ops.convert_to_tensor(TABLE) + extra


@case(run_code=True, stock="weights")
def lambdas():
    first, second = (lambda x: x + GAIN), (lambda x: x - GAIN * 2)
    return compiled(
        functional(
            layers.Dense(4, activation=lambda x: ops.tanh(x) * GAIN),
            layers.Lambda(scaler(0.3)),
            layers.Lambda(first),
            layers.Lambda(second, output_shape=lambda shape: shape),
            layers.Lambda(lambda x, by: x * by, arguments={"by": 0.5}),
            layers.Lambda(doubled),
            layers.Dense(2),
        )
    )


@case(run_code=True, stock="weights")
def lambda_that_closes_over_a_layer():
    dense = layers.Dense(4)
    transposed = layers.Lambda(lambda x: ops.matmul(x, ops.transpose(dense.kernel)))
    return compiled(functional(dense, transposed, layers.Dense(2)))


@case()
def shared_layers():
    shared = layers.Dense(4, "tanh")
    left, right = functional(shared, shared), keras.Sequential([keras.Input((4,)), shared])
    inputs = keras.Input((4,))
    merged = layers.Add()([left(inputs), right(left(inputs)), shared(inputs)])
    return compiled(keras.Model(inputs, layers.Dense(2)(merged)))


@case(stock="weights")
def kernel_shared_by_assignment():
    first, second = layers.Dense(4, "tanh"), layers.Dense(4)
    model = functional(first, second, layers.Dense(2))
    if IS_KERAS3:
        del second._kernel
        second._tracker.unlock()
        second._kernel = first.kernel
    else:
        second.kernel = first.kernel
    return compiled(model)


@case()
def frozen_nested_model():
    base = functional(layers.Dense(4), layers.BatchNormalization(), layers.Dense(4))
    base.trainable = False
    partly = functional(layers.Dense(4), layers.BatchNormalization(), layers.Dense(4))
    partly.layers[1].trainable = False
    inputs = keras.Input((4,))
    return compiled(keras.Model(inputs, layers.Dense(2)(partly(base(inputs, training=False)))))


@case(on=KERAS2)
def frozen_after_compile():
    model = compiled(mlp())
    model.layers[0].trainable = False
    return model


def _two_heads():
    inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((4,), name="b")}
    merged = layers.Concatenate()([inputs["a"], 2 * inputs["b"]])
    return inputs, layers.Dense(2, name="p")(merged), layers.Dense(2, name="q")(merged)


@case(x={"a": X, "b": -X}, y={"p": Y, "q": -Y})
def dict_inputs_and_outputs():
    inputs, p, q = _two_heads()
    metrics = {"p": [keras.metrics.MeanAbsoluteError(name="error")], "q": ["mse"]}
    model = keras.Model(inputs, {"p": p, "q": q})
    return compiled(
        model, loss={"p": "mse", "q": "mae"}, loss_weights={"p": 1, "q": 0.3}, metrics=metrics
    )


@case(x={"pair": [X, -X], "one": X}, y=[Y, {"deep": (Y, -Y)}], stock="model")
def nested_inputs_and_outputs():
    inputs = {"pair": [keras.Input((4,)), keras.Input((4,))], "one": keras.Input((4,), name="one")}
    merged = layers.Concatenate()([*inputs["pair"], inputs["one"]])
    first, second, third = (layers.Dense(2)(merged) for _ in range(3))
    return compiled(keras.Model(inputs, [first, {"deep": (second, third)}]))


@case(on=KERAS2, run_code=True)
def losses_added_to_a_graph():
    inputs = keras.Input((4,))
    dense = layers.Dense(3)
    hidden = dense(inputs)
    model = keras.Model(inputs, layers.Dense(2)(hidden))
    model.add_loss(ops.mean(ops.square(layers.Dense(1)(hidden))))
    model.add_loss(lambda: ops.sum(ops.square(dense.kernel)))
    model.add_metric(ops.mean(hidden), name="hidden")
    return compiled(model)


@case()
def model_cut_from_the_middle_of_another():
    whole = functional(layers.Dense(4), layers.Dense(3), layers.Dense(2))
    return compiled(keras.Model(whole.layers[1].output, whole.output))


# Each back end refuses other names.
@case(portable=False)
def awkward_names():
    names = ["optimizer", "@state", "#0", ".", "..", "100%", "a~1", "x" * 70_000, "x" * 70_001]
    names += ["top_level_model_weights", "naïve 层"]
    twins = [keras.Sequential([layers.Dense(4, name="twin")], name=n) for n in ("one", "two")]
    stack = [layers.Dense(4, name=name) for name in (*names, "a/b", "a") if _is_legal(name)]
    return compiled(functional(*stack, *twins, layers.Dense(2)))


def _is_legal(name):
    """Whether the Keras under test can run a layer of that name at all."""
    if IS_KERAS3 and "/" in name:
        return False
    if FLAVOUR == "torch":
        return "." not in name
    return FLAVOUR == "jax" or re.fullmatch(r"[A-Za-z0-9.][\w./-]*", name, re.ASCII)


def long_chain(count):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 2 * count)
    try:
        return functional(
            *(layers.ReLU(6, 0.9) if n % 20 else layers.Dense(4) for n in range(count))
        )
    finally:
        sys.setrecursionlimit(limit)
