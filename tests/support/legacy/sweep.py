"""Run under tf_keras: write a model around each layer and operation, with its results."""

import sys
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers as L
from tf_keras import optimizers

import kerchive
from legacy import habits
from legacy.every_layer import families, writing

RNG = np.random.default_rng(0)


def side_by_side(shape, *branches):
    x = keras.Input(shape)
    return keras.Model(x, tf.nest.flatten([branch(x) for branch in branches]))


def vectors():
    activations = "hard_sigmoid swish gelu selu elu softplus softsign exponential mish softmax"
    penalties = {"kernel_regularizer": "l1_l2", "kernel_constraint": "max_norm"}
    return side_by_side(
        (6,),
        *(L.Dense(3, name) for name in activations.split()),
        L.Dense(2, tf.nn.softmax, **penalties, kernel_initializer="he_normal"),
        *(L.LeakyReLU(0.1), L.LeakyReLU(), L.PReLU(), L.ELU(0.5), L.ThresholdedReLU(0.5)),
        *(L.ReLU(2, 0.1, 0.2), L.Softmax(), L.Activation("hard_sigmoid"), L.Identity()),
        *(L.Dropout(0.5), L.AlphaDropout(0.2), L.GaussianNoise(1), L.GaussianDropout(0.5)),
        *(L.BatchNormalization(), L.LayerNormalization(), L.UnitNormalization()),
        *(L.GroupNormalization(2), L.Normalization(), L.Normalization(None, 1.0, 4.0)),
        *(L.RepeatVector(2), L.Reshape((2, -1)), L.ActivityRegularization(0.1), L.Rescaling(2, 1)),
        *(L.EinsumDense("ab,bc->ac", 3, bias_axes="c"), L.Discretization([0.0, 1.0])),
        L.SpectralNormalization(L.Dense(3)),
        *(
            lambda x, merge=merge: merge([x, L.Dense(6)(x)])
            for merge in (
                *(L.Add(), L.Subtract(), L.Multiply(), L.Average(), L.Maximum(), L.Minimum()),
                *(L.Concatenate(), L.Dot(1, normalize=True)),
            )
        ),
    )


def sequences():
    def causal(x):
        return L.MultiHeadAttention(2, 3, 2, output_shape=5)(x, x[:, ::-1], use_causal_mask=True)

    return side_by_side(
        (6, 4),
        *(L.Conv1D(2, 3, padding="causal", dilation_rate=2), L.Conv1D(4, 2, 2, "same", groups=2)),
        *(L.SeparableConv1D(2, 3), L.DepthwiseConv1D(2, depth_multiplier=2)),
        *(L.Conv1DTranspose(2, 3, 2, "same"), L.MaxPooling1D(3, 2, "same"), L.UpSampling1D()),
        *(L.AveragePooling1D(3, 2, "same"), L.GlobalMaxPooling1D(), L.GlobalAveragePooling1D()),
        *(L.Cropping1D((1, 2)), L.ZeroPadding1D((1, 0)), L.SpatialDropout1D(0.5), L.Flatten()),
        *(L.Permute((2, 1)), L.TimeDistributed(L.Dense(2)), L.LayerNormalization([1, 2])),
        *(L.LocallyConnected1D(2, 3, 2, implementation=n) for n in (1, 2, 3)),
        L.LocallyConnected1D(2, 2, padding="same", implementation=2),
        lambda x: [L.Attention(use_scale=True)([x, x]), L.AdditiveAttention()([x, x, x])],
        causal,
    )


def recurrent():
    def encode_and_decode(x):
        _, *state = L.LSTM(3, return_state=True)(x)
        return L.LSTM(3, return_sequences=True)(x, initial_state=state)

    def masked(x):
        tokens = tf.cast(tf.abs(x[:, :, 0]), "int32")
        return L.Bidirectional(L.GRU(2))(L.Embedding(20, 3, mask_zero=True, input_length=4)(tokens))

    return side_by_side(
        (4, 3),
        *(L.SimpleRNN(2, go_backwards=True), L.GRU(2, reset_after=False, implementation=1)),
        L.LSTM(2, recurrent_activation="hard_sigmoid", unroll=True),
        L.RNN([L.LSTMCell(2), L.GRUCell(3)]),
        lambda x: L.GRU(2, time_major=True, return_sequences=True)(tf.transpose(x, (1, 0, 2))),
        lambda x: L.ConvLSTM1D(2, 2)(tf.expand_dims(x, -1)),
        *(encode_and_decode, masked),
    )


def images():
    first = {"data_format": "channels_first"}
    return side_by_side(
        (6, 5, 4),
        *(L.Conv2D(2, 2, 2, "same"), L.SeparableConv2D(2, 3), L.DepthwiseConv2D(2, 2, "same")),
        *(L.Conv2DTranspose(2, 3, 2, output_padding=1), L.Conv2DTranspose(2, 2, 2, "same")),
        *(L.MaxPooling2D(padding="same"), L.AveragePooling2D(3, 2, "same"), L.Flatten(**first)),
        *(L.UpSampling2D(), L.UpSampling2D(interpolation="bilinear"), L.Cropping2D(1)),
        *(L.ZeroPadding2D(((1, 0), (0, 2))), L.GlobalAveragePooling2D(keepdims=True)),
        *(L.BatchNormalization(1, scale=False), L.SpatialDropout2D(0.5), L.CenterCrop(3, 2)),
        *(L.Resizing(4, 7), L.RandomFlip(), L.RandomRotation(0.1), L.RandomZoom(0.1)),
        *(L.RandomTranslation(0.1, 0.1), L.RandomContrast(0.1), L.RandomBrightness(0.1)),
        *(L.RandomHeight(0.1), L.RandomWidth(0.1), L.RandomCrop(6, 5)),
        *(L.RandomCrop(3, 3), L.RandomCrop(2, 4), L.RandomCrop(8, 3), L.RandomCrop(7, 9)),
        *(L.LocallyConnected2D(2, (2, 3), (2, 1), implementation=n) for n in (1, 2, 3)),
        *(L.LocallyConnected2D(2, 2, implementation=n, **first) for n in (1, 2, 3)),
        lambda x: [
            layer(tf.expand_dims(x, -1))
            for layer in (
                *(L.Conv3D(2, 2), L.Conv3DTranspose(1, 2), L.MaxPooling3D(), L.UpSampling3D()),
                *(L.AveragePooling3D(), L.Cropping3D(1), L.ZeroPadding3D(), L.ConvLSTM2D(1, 2)),
            )
        ],
    )


def tokens():
    def on_numbers(x):
        numbers = tf.cast(tf.abs(x), "int64")
        return [
            L.IntegerLookup(vocabulary=[3, 1])(numbers),
            L.IntegerLookup(vocabulary=[2, 0], output_mode="count")(numbers),
            L.CategoryEncoding(20)(numbers),
            L.Hashing(3, salt=7)(numbers),
            L.HashedCrossing(5)((numbers[:, 0], numbers[:, 1])),
        ]

    return side_by_side((4,), on_numbers)


def operations():
    def of_shapes(x):
        batch, steps, width = tf.unstack(tf.shape(x))
        flat = tf.reshape(x, (batch, steps * width))
        return [
            tf.tile(flat, (1, batch)),
            tf.reshape(x, tf.concat([tf.shape(x)[:1], [-1]], 0)) / tf.cast(width, "float32"),
            x + tf.cast(tf.range(width), "float32") + tf.zeros((batch, 1, 1)),
            x[:, : steps // 2],
        ]

    def of_complex_numbers(x):
        z = (tf.cast(x, "complex64") + 1) ** 0.5
        found = [
            tf.transpose(z, (0, 2, 1), conjugate=True) + tf.transpose(z, (0, 2, 1)),
            tf.linalg.matrix_transpose(z, conjugate=True) + tf.linalg.matrix_transpose(z),
            tf.matmul(z, z, adjoint_a=True),
            tf.matmul(z, z, adjoint_b=True),
            tf.nn.l2_normalize(z, 1),
            tf.math.squared_difference(z, z * z) + z,
            tf.math.reduce_variance(z, 1),
            tf.norm(z, axis=2),
        ]
        return [tf.abs(item) for item in found]

    math = "abs sin cos tanh exp square sign floor ceil erf softplus sigmoid negative atan"
    reductions = "sum mean max min prod std variance logsumexp"
    return side_by_side(
        (4, 6),
        *(getattr(tf.math, name) for name in math.split()),
        *(
            lambda x, n=n: getattr(tf.math, f"reduce_{n}")(x, (1, 2), True)
            for n in reductions.split()
        ),
        lambda x: [1 - x, x / 2, x**2, x // 0.7, x % 1.3, 2 * x + np.arange(6, dtype="float32")],
        lambda x: [x[:, ::-1, 1], x[:, :, None, 1:], tf.where(x > 0, x, -1.0), tf.maximum(x, 0.5)],
        lambda x: [*tf.split(x, [1, -1], 2), *tf.unstack(x, axis=1)[:2], tf.stack([x, x], -1)],
        lambda x: [
            tf.matmul(x, x, transpose_b=True),
            tf.transpose(x, (0, 2, 1)),
            tf.norm(x, axis=2),
        ],
        lambda x: [tf.pad(x, [[0, 0], [1, 2], [0, 1]], mode) for mode in ("CONSTANT", "SYMMETRIC")],
        lambda x: [
            tf.gather(x, [2, 0], axis=1),
            tf.one_hot(tf.argmax(x, 2), 6),
            tf.reverse(x, [1]),
        ],
        lambda x: [tf.cumsum(x, 1, True, True), tf.clip_by_value(x, -1, 1), tf.math.top_k(x, 2)[0]],
        lambda x: [
            tf.nn.l2_normalize(x, 1),
            tf.nn.softmax(x, 1),
            tf.nn.gelu(x),
            tf.nn.leaky_relu(x),
        ],
        lambda x: [tf.squeeze(tf.expand_dims(x, 1), 1), tf.slice(x, [0, 1, 2], [-1, 2, -1])],
        lambda x: [
            tf.image.resize(tf.expand_dims(x, -1), (5, 4), method)
            for method in ("bilinear", "nearest")
        ],
        lambda x: tf.nn.depth_to_space(
            tf.nn.space_to_depth(tf.expand_dims(x, -1), 2)[:, :, :, ::-1], 2
        ),
        lambda x: tf.sort(tf.cast(tf.abs(x), "uint8"), direction="DESCENDING"),
        of_shapes,
        of_complex_numbers,
    )


def nested():
    """Shared layers, a model that is called twice, frozen parts, and a loss on the graph."""
    inner = keras.Sequential([L.Dense(4), L.BatchNormalization(), L.Dense(4), L.Dense(4)])
    middle = side_by_side((4,), lambda x: L.Dense(4, name="a/b.c")(inner(x)))
    inner.layers[2].trainable = False
    x, shared = keras.Input((4,)), L.Dense(4)
    hidden = middle(shared(middle(shared(x))))
    model = keras.Model(x, [L.Dense(2, name="first")(hidden), L.Dense(1, name="second")(hidden)])
    model.add_loss(tf.reduce_mean(tf.square(hidden)))
    metrics = ["mae", keras.metrics.RootMeanSquaredError()]
    model.compile("adam", {"first": keras.losses.Huber(), "second": "mse"}, metrics, [1, 0.5])
    return model


def trained(make):
    def model():
        found = keras.Sequential([L.Dense(4, "tanh", input_shape=(4,)), L.Dense(4)])
        found.compile(make(), "mse")
        return found

    return model


OLD = optimizers.legacy
OPTIMIZERS = {
    "old_sgd": lambda: OLD.SGD(0.1, 0.9, True, decay=0.1),
    "old_amsgrad": lambda: OLD.Adam(0.1, amsgrad=True, clipnorm=0.1),
    "old_rmsprop": lambda: OLD.RMSprop(0.1),
    "old_adadelta": lambda: OLD.Adadelta(1.0),
    "old_adamax": lambda: OLD.Adamax(0.1),
    "sgd": lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.3, 1, 0.5)),
    "adamw": lambda: optimizers.AdamW(0.1, 0.1, use_ema=True),
    "rmsprop": lambda: optimizers.RMSprop(0.1, momentum=0.5, centered=True),
    "adagrad": lambda: optimizers.Adagrad(0.1),
    "adafactor": lambda: optimizers.Adafactor(0.1),
}
LAYERS = vectors, sequences, recurrent, images, tokens, operations, nested
MODELS = {make.__name__: make for make in LAYERS}
MODELS |= {name: trained(make) for name, make in OPTIMIZERS.items()}


def write(name, model, folder):
    for weight in model.weights:
        if weight.dtype.is_floating:
            found = RNG.normal(0, 0.5, weight.shape)
            weight.assign(np.abs(found) + 0.1 if "variance" in weight.name else found)
    for layer in model.layers:
        layer.finalize_state()
    x = RNG.normal(0, 2, (3, *model.input_shape[1:])).astype("float32")
    target = (
        [RNG.normal(size=(3, *output.shape[1:])) for output in model.outputs]
        if model.optimizer
        else []
    )
    for _ in range(3 * bool(target)):
        model.train_on_batch(x, target)
    model.save(folder / f"{name}.h5")
    model.save(folder / f"{name}.keras")
    kerchive.save(model, folder / f"{name}.kerchive", durable=False)
    recorded = {f"y{n}": y for n, y in enumerate(tf.nest.flatten(model(x, training=False)))}
    if target:
        model.train_on_batch(x, target)
        recorded |= {f"t{n}": t for n, t in enumerate(target)}
        recorded["next0"] = tf.nest.flatten(model(x))[0]
    np.savez(folder / f"{name}.npz", x0=x, **recorded)


def others(folder):
    factor, x = 3.0, keras.Input((4,))
    # With a branch, it is no formula.
    scale = L.Lambda(lambda x, shift=1: x * factor + shift if shift else x, name="scale")
    side_by_side((4,), scale).save(folder / "lambda.h5")

    class Own(L.Dense):
        pass

    keras.Model(x, Own(2, name="own")(x)).save(folder / "own.h5")
    keras.Model(x, tf.math.lgamma(tf.math.digamma(Own(2)(x)))).save(folder / "unsupported.h5")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tf.config.run_functions_eagerly(True)
    for name, make in MODELS.items():
        write(name, make(), Path(sys.argv[1]))
    habits.write(Path(sys.argv[1], "habits"))
    tf.config.run_functions_eagerly(False)
    writing.main(Path(sys.argv[1], "every_layer"), 2, families.WITH_STATE)
    writing.main(Path(sys.argv[1], "every_layer"), 2, families.WITHOUT_STATE, ["h5"])
    others(Path(sys.argv[1]))
