"""State outside the weights: vocabularies, statistics, RNN states and seeds."""

import contextlib

import numpy as np

from flavours import KERAS3
from zoo.base import FLAVOUR, IS_KERAS3, X, case, compiled, data, functional, keras, layers

WITH_STRINGS = ("tensorflow", "tf_keras")
SENTENCES = ["the cat sat", "the dog sat down", "a naïve cat", "down down", "dog"] + ["the end"] * 3
WORDS = ["a", "line\nbreak", "", "é", "b", "a", " ", "b"]
NUMBERS = np.array([[7], [12], [7], [2**31 - 1], [-3], [12], [7], [5]])


def strings(items):
    return np.array(items, object).reshape(-1, 1)


def text_model(*stack):
    return compiled(functional(*stack, layers.Dense(2), shape=(1,), dtype="string"))


def adapted(layer, examples):
    layer.adapt(examples)
    return layer


def with_tensor_input(model, x, y):
    import tensorflow as tf

    model.train_on_batch(tf.constant(x), y)


def text_case(items, **options):
    x = strings(items)
    if IS_KERAS3 and keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        x = tf.constant(x)
    return case(x=x, on=WITH_STRINGS, portable=False, **{"stock": None} | options)


@text_case(SENTENCES)
def text_vectorization():
    layer = adapted(layers.TextVectorization(output_sequence_length=4), SENTENCES[:4])
    return text_model(layer, layers.Embedding(12, 3), layers.Flatten())


@text_case(SENTENCES)
def tf_idf():
    return text_model(adapted(layers.TextVectorization(output_mode="tf_idf", ngrams=2), SENTENCES))


def shouted(text):
    import tensorflow as tf

    return tf.strings.upper(text)


@text_case(SENTENCES)
def padded_tf_idf_with_a_users_function():
    options = {"max_tokens": 20, "pad_to_max_tokens": True, "standardize": shouted}
    return text_model(adapted(layers.TextVectorization(output_mode="tf_idf", **options), SENTENCES))


@text_case(WORDS)
def string_lookup():
    return text_model(
        adapted(layers.StringLookup(output_mode="one_hot"), WORDS[:-2]), layers.Flatten()
    )


@text_case(WORDS, stock="model")
def given_vocabulary():
    return text_model(layers.StringLookup(vocabulary=["b", "é"], output_mode="multi_hot"))


@case(x=NUMBERS, on=(*WITH_STRINGS, "torch"), portable=False, stock=None)
def integer_lookup():
    layer = adapted(layers.IntegerLookup(num_oov_indices=2), NUMBERS[:-1])
    stack = (layer, layers.Embedding(8, 3), layers.Flatten(), layers.Dense(2))
    return compiled(functional(*stack, shape=(1,), dtype="int64"))


@case()
def normalization():
    return compiled(functional(adapted(layers.Normalization(), 3 * X + 5), layers.Dense(2)))


@case(stock="model" if FLAVOUR in ("torch", "tf_keras") else None)
def nested_normalization():
    inner = functional(adapted(layers.Normalization(), 3 * X + 5))
    return compiled(functional(inner, layers.Dense(2)))


@case()
def discretization():
    layer = adapted(layers.Discretization(num_bins=4), X)
    model = functional(layer, layers.Embedding(5, 2), layers.Flatten(), layers.Dense(2))
    # Adam treats the repeated rows of a sparse gradient in another way on TensorFlow.
    return compiled(model, keras.optimizers.SGD(0.1, momentum=0.9))


# On JAX alone, predict_on_batch leaves the states as they were.
@case(x=data(8, 3, 4), trains_alike=False)
def stateful_rnns():
    stack = (
        layers.LSTM(3, stateful=True, return_sequences=True),
        layers.Bidirectional(layers.GRU(2, stateful=True, return_sequences=True)),
        layers.SimpleRNN(2, stateful=True),
    )
    return compiled(functional(*stack, shape=(3, 4), batch_size=8))


@contextlib.contextmanager
def savable_randomness():
    if not IS_KERAS3:
        keras.backend.experimental.enable_tf_random_generator()
        keras.utils.set_random_seed(1)
    try:
        yield
    finally:
        if not IS_KERAS3:
            keras.backend.experimental.disable_tf_random_generator()


@case(x=data(8, 3, 4), trains_alike=False)
def dropout():
    with savable_randomness():
        stack = (layers.Dropout(0.3), layers.Dropout(0.3, seed=4), layers.GaussianNoise(0.1))
        recurrent = layers.LSTM(2, dropout=0.2, recurrent_dropout=0.2)
        return compiled(functional(*stack, recurrent, shape=(3, 4)))


@case(x=data(8, 6, 6, 3), trains_alike=False, on=KERAS3)
def augmentation():
    stack = (layers.RandomFlip(), layers.RandomContrast(0.2), layers.Flatten(), layers.Dense(2))
    return compiled(functional(*stack, shape=(6, 6, 3)))
