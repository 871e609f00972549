"""Write old files that need every stand-in. Each function returns the inputs and the results."""

import json

import h5py
import numpy as np

from zoo.base import data, keras, layers


def write_keras2(path):
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    images = keras.Input((4, 4, 2), name="images")
    x = layers.RandomWidth(0.2)(layers.RandomHeight(0.2)(images))
    # The two leave the size unknown.
    x = tf.ensure_shape(x, (None, 4, 4, 2))
    x = layers.LocallyConnected2D(4, 2, activation="hard_sigmoid", bias_initializer="uniform")(x)
    x = tf.image.resize(tf.nn.depth_to_space(x, 2), (4, 3))
    x = tf.reshape(x, (tf.shape(x)[0], 4, -1))
    x = layers.LocallyConnected1D(4, 2, implementation=2)(tf.ensure_shape(x, (None, 4, 3)))
    recurrent = layers.GRU(
        4, time_major=True, return_sequences=True, recurrent_activation="hard_sigmoid"
    )
    x = tf.transpose(recurrent(tf.transpose(x * 8, (1, 0, 2))), (1, 0, 2))
    left, right = tf.split(x[:, ::-1], 2, axis=-1)
    x = tf.concat([tf.nn.softmax(left, axis=1), tf.cumsum(right, axis=1) ** 2], axis=-1)
    x = tf.pad(x[..., 1:], [[0, 0], [1, 0], [0, 0]]) + np.float32([0.1, 0.2, 0.3])
    x = tf.where(x > 0.35, tf.math.l2_normalize(x, axis=-1), -x)
    x = tf.reduce_mean(tf.matmul(x, x, transpose_a=True), axis=1)
    model = keras.Model(images, layers.Dense(2)(x))
    model.add_loss(tf.reduce_sum(tf.square(x)))
    model.compile("sgd", "mse")
    model.save(path)
    x, target = data(3, 4, 4, 2), data(3, 2, seed=1)
    loss = model.test_on_batch(x, target)
    return {"x": x, "y": model.predict_on_batch(x), "target": target, "loss": loss}


def write_keras1(path):
    """No Keras that runs today has these layers, so the file and its outputs come from NumPy."""
    shapes = {"W": (4, 4), "W_carry": (4, 4), "b": (4,), "b_carry": (4,)}
    first = {name: data(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    second = {"W": data(3, 4, 2, seed=4), "b": data(3, 2, seed=5)}
    stack = {
        "Highway": {"name": "highway", "activation": "tanh", "batch_input_shape": [None, 4]},
        "MaxoutDense": {"name": "maxout", "output_dim": 2, "nb_feature": 3},
    }
    config = [{"class_name": name, "config": options} for name, options in stack.items()]
    with h5py.File(path, "w") as file:
        file.attrs["keras_version"] = np.bytes_("1.2.2")
        text = json.dumps({"class_name": "Sequential", "config": config})
        file.attrs["model_config"] = np.bytes_(text)
        weights = file.create_group("model_weights")
        weights.attrs["layer_names"] = np.array(["highway", "maxout"], "S")
        for layer, arrays in ("highway", first), ("maxout", second):
            group = weights.create_group(layer)
            group.update({f"{layer}_{name}": array for name, array in arrays.items()})
            group.attrs["weight_names"] = np.array([f"{layer}_{name}" for name in arrays], "S")
    x = data(3, 4, seed=6)
    gate = 1 / (1 + np.exp(-(x @ first["W_carry"] + first["b_carry"])))
    hidden = gate * np.tanh(x @ first["W"] + first["b"]) + (1 - gate) * x
    return {"x": x, "y": (hidden @ second["W"] + second["b"][:, None]).max(0)}
