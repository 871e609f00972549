"""Run under tf_keras: write seeded random graphs, with their results on padded inputs.

A sequence has the shape (BATCH, STEPS, WIDTH) and a vector (BATCH, WIDTH), so all layers fit.
"""

import gc
import json
import logging
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers as L

import flavours

BATCH, STEPS, WIDTH, WORDS = 4, 5, 3, 7
MERGES = L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum


class Generator:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        # Layers from a sequence to a sequence, which any later step may use again.
        self.made = []

    def chance(self, share):
        return self.rng.random() < share

    def pick(self, *choices):
        return self.rng.choice(choices)

    def one_of(self, *makers):
        return self.pick(*makers)()

    def floats(self, *shape):
        return self.numbers.normal(0, 1, shape).astype("float32")

    def padding(self):
        """Which steps are real: padded before, after or between, but never in the middle step."""
        real = self.numbers.random((BATCH, STEPS)) < 0.6
        real[0], real[1], real[:, 2] = np.arange(STEPS) < 3, np.arange(STEPS) > 1, True
        return real

    def dense(self):
        penalty = self.pick(None, None, None, "kernel_regularizer", "activity_regularizer")
        options = {penalty: keras.regularizers.L2(0.02)} if penalty else {}
        activation = self.pick("tanh", "tanh", None, "hard_sigmoid")
        return L.Dense(WIDTH, L.PReLU() if self.chance(0.05) else activation, **options)

    def recurrent(self, **options):
        options |= {"go_backwards": self.chance(0.2), "unroll": self.chance(0.7)}
        if self.chance(0.15) and options.get("return_sequences"):
            options["zero_output_for_mask"] = True
        gates = {"recurrent_activation": self.pick("sigmoid", "hard_sigmoid")}
        return self.one_of(
            lambda: L.SimpleRNN(WIDTH, **options),
            lambda: L.GRU(WIDTH, reset_after=self.chance(0.5), **gates, **options),
            lambda: L.LSTM(WIDTH, **gates, **options),
            lambda: L.RNN(L.GRUCell(WIDTH), **options),
        )

    def both_ways(self, **options):
        return L.Bidirectional(self.recurrent(**options), self.pick("sum", "ave", "mul"))

    def per_step(self):
        return self.one_of(
            self.dense,
            L.BatchNormalization,
            lambda: keras.Sequential([self.dense(), L.LayerNormalization(epsilon=0.1)]),
        )

    def layer(self, depth):
        """A layer from a sequence to a sequence, which may be one that is in use already."""
        if self.made and self.chance(0.15):
            return self.pick(*self.made)
        makers = [
            *(self.dense, self.dense, L.BatchNormalization, L.Masking, L.Identity),
            lambda: self.pick(L.Dropout, L.SpatialDropout1D, L.GaussianNoise)(0.0),
            lambda: self.pick(L.ReLU, L.LeakyReLU, L.ELU, L.UnitNormalization)(),
            lambda: L.LayerNormalization(epsilon=0.1),
            lambda: L.Conv1D(WIDTH, 2, padding="same"),
            lambda: self.pick(L.MaxPooling1D, L.AveragePooling1D)(2, 1, "same"),
            lambda: self.one_of(
                lambda: L.Reshape((STEPS, WIDTH)),
                lambda: L.ZeroPadding1D(0),
                lambda: L.Rescaling(0.5, 0.1),
                lambda: L.Normalization(mean=0.5, variance=2.0),
                lambda: L.EinsumDense("abc,cd->abd", (STEPS, WIDTH)),
            ),
            *[lambda: self.recurrent(return_sequences=True)] * 2,
            lambda: self.both_ways(return_sequences=True),
            lambda: L.TimeDistributed(self.per_step()),
        ]
        if depth < 2:
            makers.append(lambda: self.nested(depth + 1))
            makers.append(lambda: keras.Sequential([self.dense(), self.layer(depth + 1)]))
        self.made.append(self.one_of(*makers))
        return self.made[-1]

    def nested(self, depth):
        inputs = keras.Input((STEPS, WIDTH))
        return keras.Model(
            inputs, self.steps([self.dense()(inputs)], self.rng.randint(1, 2), depth)[-1]
        )

    def attention(self, x, other):
        causal = {"use_causal_mask": self.chance(0.25)}
        if self.chance(0.35):
            layer = self.pick(L.Attention, L.AdditiveAttention)(use_scale=self.chance(0.5))
            return layer(self.pick([x, other], [x, other, x]), **causal)
        if self.chance(0.2):
            causal["attention_mask"] = tf.constant(self.numbers.random((1, STEPS, STEPS)) < 0.5)
        layer = L.MultiHeadAttention(2, 2, self.pick(None, 3))
        if self.chance(0.2):
            return layer(x, other, x, return_attention_scores=True, **causal)[0]
        return layer(x, other, **causal)

    def with_state(self, x, other):
        """A recurrent layer with an initial state, or with a mask, of its own."""
        cls, count = self.pick((L.GRU, 1), (L.LSTM, 2))
        layer = cls(WIDTH, return_sequences=True, unroll=True)
        if self.chance(0.25):
            return layer(x, mask=tf.constant(self.padding()))
        if self.chance(0.3):
            layer, count = L.Bidirectional(layer, "sum"), 2 * count
            return layer(x, initial_state=[self.pooled(other)] * count)
        if self.chance(0.4):
            return layer(x, initial_state=[tf.constant(self.floats(BATCH, WIDTH))] * count)
        return layer(x, initial_state=cls(WIDTH, return_state=True, unroll=True)(other)[1:])

    def merged(self, x, other):
        return self.one_of(
            *[lambda: self.pick(*MERGES)()([x, other])] * 3,
            lambda: self.dense()(L.Concatenate()([x, other])),
            lambda: self.pick(L.Add, L.Multiply)()([x, L.RepeatVector(STEPS)(self.pooled(other))]),
            lambda: L.Add()([x, tf.tile(self.floats(1, STEPS, WIDTH), (x.shape[0] or 1, 1, 1))]),
            lambda: L.Dot((2, 1))([L.Activation("softmax")(L.Dot(2)([x, other])), other]),
        )

    def operation(self, x, other):
        return self.one_of(
            lambda: x + 0.5 * other,
            lambda: tf.tanh(x) * self.floats(WIDTH),
            lambda: tf.identity(x),
            lambda: tf.cast(x, "float32"),
            lambda: tf.reshape(x, (tf.shape(other)[0], STEPS, WIDTH)),
            lambda: x[:, :],
        )

    def two_outputs(self, x, other):
        """One of the outputs of a layer, or of a model, that has several."""
        if self.chance(0.5):
            layer = self.recurrent(return_sequences=True, return_state=self.chance(0.5))
            return L.Bidirectional(layer, None)(x)[self.pick(0, 1)]
        a, b = keras.Input((STEPS, WIDTH)), keras.Input((STEPS, WIDTH))
        model = keras.Model([a, b], [self.dense()(self.merged(a, b)), self.dense()(b)])
        return L.Average()(model([x, other]))

    def steps(self, tensors, count, depth):
        for _ in range(count):
            x, other = tensors[-1], self.pick(*tensors)
            join = self.pick(*[self.merged] * 3, *[self.attention] * 2, *[None] * 7, self.operation)
            if self.chance(0.12):
                join = self.pick(self.with_state, self.with_state, self.two_outputs)
            tensors.append(join(x, other) if join else self.layer(depth)(x))
        return tensors

    def pooled(self, x):
        return self.one_of(
            *[L.GlobalAveragePooling1D] * 3,
            *(L.GlobalMaxPooling1D, self.recurrent, self.both_ways),
            lambda: keras.Sequential([L.Flatten(), self.dense()]),
        )(x)

    def source(self):
        """An input, the sequence that is made of it, and a padded batch."""
        if self.chance(0.3):
            x, batch = keras.Input((STEPS, WIDTH)), self.floats(BATCH, STEPS, WIDTH)
            return x, L.Masking()(x), batch * self.padding()[..., None]
        x, batch = (
            keras.Input((STEPS,), dtype="int32"),
            self.numbers.integers(1, WORDS, (BATCH, STEPS)),
        )
        words = L.Embedding(WORDS, WIDTH, mask_zero=self.chance(0.85))
        return x, words(x), (batch * self.padding()).astype("int32")

    def graph(self):
        """A model whose outputs are probabilities, and a batch for it."""
        inputs, tensors, batch = zip(
            *(self.source() for _ in range(self.pick(1, 1, 2))), strict=True
        )
        tensors = list(tensors)
        if len(tensors) > 1:
            tensors.append(self.pick(self.merged, self.attention)(*tensors))
        self.steps(tensors, self.rng.randint(1, 4), 0)
        outputs, head = [], None
        for number in range(self.pick(1, 1, 2, 3)):
            x = self.pick(*tensors) if number else tensors[-1]
            if head is None or self.chance(0.7):
                head = L.Dense(WIDTH, "softmax", name=f"head{number}")
            outputs.append(head(self.pooled(x) if self.chance(0.6) else x))
        if len(outputs) > 1 and self.chance(0.25):
            outputs = dict(zip("zyx", outputs, strict=False))
        model = keras.Model(list(inputs), outputs[0] if len(outputs) == 1 else outputs)
        if self.chance(0.08):
            model.add_loss(0.1 * tf.reduce_mean(tf.square(tensors[-1])))
        return model, list(batch)

    def sequential(self):
        _, _, batch = found = self.source()
        layers = [self.layer(1) for _ in range(self.rng.randint(1, 3))]
        layers = list(dict.fromkeys(layers))
        if self.chance(0.6):
            layers.append(self.one_of(L.GlobalAveragePooling1D, self.recurrent, self.both_ways))
        first = [keras.Input(found[0].shape[1:], dtype=found[0].dtype), found[1].node.layer]
        return keras.Sequential([*first, *layers, L.Dense(WIDTH, "softmax")]), [batch]

    def loss(self):
        return self.pick(
            *("mse", "MSE", "mae", "msle", "kld", "logcosh", "huber_loss", "cosine_similarity"),
            *("categorical_crossentropy", "MeanSquaredError", keras.losses.mean_absolute_error),
            keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
            keras.losses.Huber(0.2, reduction="sum"),
        )

    def metrics(self):
        makers = [
            *(lambda name=name: name for name in ("acc", "mae", "MSE", "ce", "cosine_similarity")),
            *(lambda: "AUC", lambda: keras.metrics.categorical_accuracy),
            *(keras.metrics.RootMeanSquaredError, lambda: keras.metrics.Recall(0.3)),
            keras.metrics.CategoricalCrossentropy,
        ]
        found = [make() for make in self.rng.sample(makers, self.pick(1, 1, 2))]
        return found[0] if len(found) == 1 and self.chance(0.5) else found

    def spelled(self, model, make, *, may_lack=True):
        """An argument of `compile`: for all outputs, or for each by position or by name."""
        is_dict = isinstance(model.output, dict)
        names = sorted(model.output) if is_dict else model.output_names
        kind = self.pick("all", "names", "names" if is_dict else "list")
        if kind == "names":
            kept = [
                name for n, name in enumerate(names) if not (n and may_lack and self.chance(0.3))
            ]
            return {name: make() for name in kept}
        if kind == "list":
            found = [make() for _ in names]
            return [tf.nest.flatten(x) for x in found] if make == self.metrics else found
        return make()

    def compile(self, model, *, is_legacy):
        optimizers = keras.optimizers.legacy if is_legacy else keras.optimizers
        # With a small epsilon, these would blow rounding errors up into whole steps.
        optimizer = self.one_of(
            lambda: optimizers.SGD(0.05, self.pick(0.0, 0.5)),
            lambda: optimizers.Adam(0.03, epsilon=0.01),
            lambda: optimizers.Adamax(0.03, epsilon=0.01),
        )
        arguments = {"loss": self.spelled(model, self.loss)}
        if self.chance(0.3):
            arguments["loss_weights"] = self.spelled(model, lambda: self.pick(0.5, 2.0))
        for key, share in ("metrics", 0.7), ("weighted_metrics", 0.2):
            if self.chance(share):
                arguments[key] = self.spelled(model, self.metrics)
        model.compile(optimizer, **arguments)


def write(seed, folder, attempt=0):
    keras.backend.clear_session()
    generator = Generator(seed + attempt * 10**6)
    model, x = generator.sequential() if generator.chance(0.15) else generator.graph()
    for weight in model.weights:
        found = 0.6 * generator.floats(*weight.shape)
        weight.assign(np.abs(found) + 0.3 if "variance" in weight.name else found)
    for layer in model.layers[:-1]:
        if not layer.name.startswith("head") and generator.chance(0.12):
            layer.trainable = False
    ending = generator.pick("h5", "keras")
    # Keras 2 leaves the state of its older optimizers out of an archive.
    generator.compile(model, is_legacy=ending == "h5" and generator.chance(0.5))
    labels = [
        generator.numbers.integers(WIDTH, size=(BATCH, *y.shape[1:-1])) for y in model.outputs
    ]
    flat = [np.eye(WIDTH, dtype="float32")[found] for found in labels]
    y = tf.nest.pack_sequence_as(model.output, flat)
    weights = None
    if len(flat) == 1 and generator.chance(0.3):
        weights = generator.numbers.uniform(0.5, 2, labels[0].shape).astype("float32")
    model.train_on_batch(x, y, weights)
    if not all(np.isfinite(weight).all() for weight in model.get_weights()):
        # Every step was masked, as after `x - x`, and tf_keras divided by their count.
        write(seed, folder, attempt + 1)
        return
    model.save(folder / f"{seed}.old.{ending}")
    recorded = {"x": x, "t": flat, "w": [] if weights is None else [weights]}
    recorded["y"] = tf.nest.flatten(model(x))
    logs = model.test_on_batch(x, y, weights, return_dict=True)
    # A copy for stock Keras leaves the penalties of frozen weights out of the loss.
    frozen = (
        layer for layer in model.submodules if isinstance(layer, L.Dense) and not layer.trainable
    )
    penalty = sum(
        float(layer.kernel_regularizer(layer.kernel))
        for layer in frozen
        if layer.kernel_regularizer
    )
    model.train_on_batch(x, y, weights)
    recorded["next"] = tf.nest.flatten(model(x))
    arrays = {f"{key}{n}": a for key, found in recorded.items() for n, a in enumerate(found)}
    np.savez(folder / f"{seed}.npz", logs=json.dumps(logs), penalty=penalty, **arrays)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.set_threshold(flavours.GC_THRESHOLD)
    tf.config.run_functions_eagerly(True)
    tf.data.experimental.enable_debug_mode()
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        write(seed, Path(sys.argv[1]))
