"""The models that are timed, each with non-zero Adam state."""

import logging
import os
import warnings

import numpy as np

FLAVOURS = ("jax", "tensorflow", "torch", "tf_keras")


def import_keras(flavour):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    if not os.environ.get("KERCHIVE_GPU"):
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    os.environ["KERAS_BACKEND"] = flavour.replace("tf_keras", "tensorflow")
    keras = __import__("tf_keras" if flavour == "tf_keras" else "keras")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return keras


def with_adam_state(keras, model):
    model.compile("adam", keras.losses.MeanSquaredError())
    model.optimizer.build(model.trainable_variables)
    generator = np.random.default_rng(0)
    for slot in model.optimizer.variables:
        if len(slot.shape):
            slot.assign(generator.random(tuple(slot.shape), "float32"))
    return model


def state_of(model):
    return [*model.weights, *getattr(getattr(model, "optimizer", None), "variables", ())]


def resnet50(keras):
    return with_adam_state(keras, keras.applications.ResNet50(weights=None))


def transformer(keras, width=768, finish=with_adam_state):
    """GPT-2's 12 blocks and its vocabulary."""
    layers = keras.layers
    tokens, positions = (keras.Input((128,), dtype="int32") for _ in range(2))
    embedded = layers.Embedding(50257, width)(tokens), layers.Embedding(1024, width)(positions)
    x = layers.Add()(list(embedded))
    for _ in range(12):
        normed = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(12, width // 12)(normed, normed)])
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(width)(hidden)])
    return finish(keras, keras.Model([tokens, positions], layers.LayerNormalization()(x)))


def tiny_layers(keras, count=2000):
    """Side by side, as stock Keras cannot save a chain of so many."""
    x = keras.Input((4,))
    ends = [keras.layers.Dense(4)(x) for _ in range(count)]
    return with_adam_state(keras, keras.Model(x, keras.layers.Concatenate()(ends)))


WORKLOADS = {make.__name__: make for make in (resnet50, transformer, tiny_layers)}
