"""Run under tf_keras: write the files whose habits the generated graphs lack, with their results.

A file of an earlier release is a new one with that release's number. Its results come from a model
that is built to do what that release did.
"""

import json
import sys
import warnings
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import backend as K
from tf_keras import layers as L

RNG = np.random.default_rng(0)
TOKENS = np.array([[1, 2, 3, 0, 0], [0, 0, 4, 5, 1], [2, 0, 3, 3, 0]], "int32")
FOLDER = Path(sys.argv[1])


def floats(*shape):
    return RNG.normal(0, 1, shape).astype("float32")


def graph(x, function):
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    return keras.Model(inputs, tf.nest.flatten(function(inputs)))


def edit(file, version=None, config=lambda layers: None):
    with h5py.File(file, "a") as content:
        found = json.loads(content.attrs["model_config"])
        config(found["config"]["layers"])
        content.attrs["model_config"] = json.dumps(found)
        if version:
            content.attrs["keras_version"] = content["model_weights"].attrs["keras_version"] = (
                version
            )


def write(name, model, x, like=None, version=None, config=lambda layers: None, **recorded):
    """`like` is a model with the same layers, which gives the results."""
    for weight in model.weights:
        if weight.dtype.is_floating:
            found = 0.6 * floats(*weight.shape)
            weight.assign(np.abs(found) + 0.3 if "variance" in weight.name else found)
    for layer in model.layers:
        layer.finalize_state()
    file = FOLDER / name
    model.save(file)
    if file.suffix == ".h5":
        edit(file, version, config)
    like = like or model
    recorded |= {f"y{n}": y for n, y in enumerate(tf.nest.flatten(like(x)))}
    if "t0" in recorded:
        recorded["loss"] = like.test_on_batch(x, recorded["t0"])
        like.train_on_batch(x, recorded["t0"])
        recorded["next0"] = tf.nest.flatten(like(x))[0]
    np.savez(file.with_suffix(".npz"), x0=x, **recorded)


def words():
    return L.Embedding(6, 3, mask_zero=True)


def masks():
    def of_words(tokens):
        x, pool = words()(tokens), L.GlobalAveragePooling1D()
        robust = L.MultiHeadAttention(2, 2, softmax_robust_masking=True)
        by_time = L.GRU(2, time_major=True, return_sequences=True)
        swapped = L.Masking()(
            tf.transpose(x * tf.cast(tokens > 0, "float32")[..., None], (1, 0, 2))
        )
        return [
            robust(x, x, use_causal_mask=True),
            L.Attention()([x * 1.0, x], use_causal_mask=True),
            L.LSTM(2)(L.LSTM(2, return_sequences=True)(x)),
            pool(L.Concatenate(1)([x, L.Dense(3)(x)])),
            pool(L.Permute((1, 2))(x)),
            L.Softmax()(x[:, :, 0], mask=tokens > 3),
            L.RNN([L.LSTMCell(2), L.GRUCell(2)], return_sequences=True)(x),
            L.RNN([L.GRUCell(2), L.GRUCell(2)])(x),
            L.GRU(3, return_sequences=True)(x, initial_state=x[:, 2]),
            L.ConvLSTM1D(1, 2, return_sequences=True)(x[..., None], mask=tokens > 0),
            L.GRU(2, time_major=True)(by_time(swapped)),
        ]

    write("masks.h5", graph(TOKENS, of_words), TOKENS)

    def of_letters(tokens):
        x = L.TimeDistributed(L.LSTM(2))(L.TimeDistributed(words())(tokens))
        return [x, L.GlobalAveragePooling1D()(x)]

    letters = np.stack([TOKENS, TOKENS[::-1], 0 * TOKENS], 1)
    write("letters.h5", graph(letters, of_letters), letters)


def earlier_releases():
    def pair(make):
        """A model as it was written, and one in which `cut` ends a mask as the old release did."""
        return [
            graph(TOKENS, lambda x, cut=cut: make(x, cut)) for cut in (lambda x: x, tf.identity)
        ]

    embed, pool = words(), L.GlobalAveragePooling1D()
    attention, same, softmax = (
        L.MultiHeadAttention(2, 2),
        L.Lambda(lambda x: x, name="same"),
        L.Softmax(),
    )
    model, like = pair(lambda x, cut: pool(attention(cut(embed(x)), cut(embed(x)))))
    write("attention_of_2_8.h5", model, TOKENS, like, "2.8.0")
    model, like = pair(lambda x, cut: pool(same(cut(embed(x)))))
    write("lambda_of_2_2.h5", model, TOKENS, like, "2.2.4")

    relu = L.ReLU()
    model, like = pair(lambda x, cut: pool(relu(cut(embed(x)))))
    write("relu_of_2_3.h5", model, TOKENS, like, "2.3.0-tf")

    square = np.array([[1, 2, 0], [0, 4, 5], [2, 0, 3]], "int32")
    model, like = (
        graph(square, lambda x, c=c: softmax(c(embed(x)))) for c in (lambda x: x, tf.identity)
    )
    write("softmax_of_2_3.h5", model, square, like, "2.3.0-tf")

    # The statistics count the padding, and so does the mean of the loss.
    norm, target = L.BatchNormalization(), floats(3, 5, 3)
    model = graph(TOKENS, lambda x: norm(embed(x)))
    like = graph(TOKENS, lambda x: norm(tf.identity(embed(x))))
    model.compile("sgd", "mse")
    like.compile("sgd", lambda t, y: tf.reduce_mean((t - y) ** 2, -1) * (TOKENS > 0))
    write("training_of_2_9.h5", model, TOKENS, like, "2.9.0", t0=target)

    # Until the first real step, the output is the initial state.
    decoder = L.GRU(3, return_sequences=True)
    model = graph(TOKENS, lambda x: decoder(embed(x), initial_state=pool(embed(x))))
    has_begun = (np.cumsum(TOKENS, 1) > 0)[..., None]
    like = graph(TOKENS, lambda x: tf.where(has_begun, model(x), pool(embed(x))[:, None]))
    write("decoder_of_2_2.h5", model, TOKENS, like, "2.2.4")

    both = L.Bidirectional(L.GRU(2, return_sequences=True))
    model = graph(TOKENS, lambda x: both(embed(x)))
    both.forward_layer.zero_output_for_mask = both.backward_layer.zero_output_for_mask = False
    write("bidirectional_of_2_2.h5", model, TOKENS, version="2.2.4")


def backend():
    functions = [
        lambda x: [K.repeat_elements(x, 2, 1), K.repeat(x[:, 0], 2), K.tile(x, [1, 2, 1])],
        lambda x: [
            K.concatenate([x, x]),
            K.stack([x, x], 1),
            K.expand_dims(x),
            K.squeeze(x[:, :1], 1),
        ],
        lambda x: [K.argmax(x), K.argmin(x), K.cumsum(x), K.cumprod(x, 1), K.mean(x > 0, 1)],
        lambda x: [K.sum(x, [1, 2], True), K.std(x, -1), K.var(x, 1), K.max(x, 1), K.prod(x, 2)],
        lambda x: [K.sqrt(x), K.pow(x, 2), K.hard_sigmoid(x), K.relu(x, 0.1, 1.0), K.elu(x, 0.5)],
        lambda x: [K.clip(x, 0, None), K.clip(x, -0.5, 0.5), K.l2_normalize(x), K.softmax(x, 1)],
        lambda x: [K.dot(x, K.transpose(x[0])), K.dot(x, K.permute_dimensions(x, (0, 2, 1)))],
        lambda x: [
            K.batch_dot(x, x, 1),
            K.batch_dot(x, x[:, 0], (2, 1)),
            K.batch_dot(x[:, 0], x[:, 1], 1),
        ],
        lambda x: [
            K.batch_dot(x, K.permute_dimensions(x, (0, 2, 1))),
            K.batch_flatten(x),
            K.reverse(x, 1),
        ],
        lambda x: [
            K.switch(x[:, :, 0] > 0, x, -x),
            K.cast(K.any(x > 1, 2), K.floatx()) + K.epsilon(),
        ],
        lambda x: [K.temporal_padding(x, (1, 2)), K.spatial_2d_padding(K.expand_dims(x))],
        lambda x: [K.resize_images(K.expand_dims(x), 2, 3, "channels_last"), K.maximum(x, 0.5)],
        lambda x: [
            K.reshape(x, (K.shape(x)[0], -1, K.int_shape(x)[1])),
            K.ones_like(x) * K.ndim(x),
        ],
        lambda x: [
            x + K.constant([1, 2, 3, 4]) + K.cast(K.arange(4), "float32"),
            K.one_hot(K.argmax(x), 4),
        ],
        lambda x: [K.gather(x[0, 0], K.argmax(x)), K.stop_gradient(x)],
    ]
    x = floats(2, 3, 4)
    write("backend.h5", graph(x, lambda x: [L.Lambda(f)(x) for f in functions]), x)

    def sampled(x):
        return x + K.random_normal(shape=(K.shape(x)[0], 3, 4), mean=5.0, stddev=0.01)

    graph(x, L.Lambda(sampled)).save(FOLDER / "sampling.h5")
    graph(x, L.Lambda(lambda x: K.foldl(K.maximum, K.print_tensor(x)))).save(FOLDER / "folding.h5")

    def masked(tokens):
        kept = L.Lambda(lambda x: 2 * x, mask=lambda inputs, mask: mask)
        return L.GlobalAveragePooling1D()(kept(words()(tokens)))

    write("lambda_with_mask.h5", graph(TOKENS, masked), TOKENS)


def dice(y_true, y_pred):
    return K.mean(K.abs(y_true - y_pred), -1)


def hard_swish(x):
    return 2 * x


def habits():
    def changes_in_place(x):
        x -= keras.activations.hard_sigmoid(x)
        return x

    def branches(x):
        return L.Add()([L.Lambda(changes_in_place)(h := L.Dense(3)(x)), h])

    def embedded(x):
        return L.Embedding(6, 4, mask_zero=True)(x)

    def reshaped(x):
        return L.LSTM(2)(L.Lambda(lambda y: K.reshape(y, (-1, 5, 4)))(embedded(x)))

    x = floats(4, 3)
    write("in_place.h5", graph(x, branches), x)
    write("old_k.h5", graph(x, L.Lambda(lambda y: K.hard_sigmoid(K.sqrt(y)))), x)
    write("reshaped.h5", graph(TOKENS, reshaped), TOKENS)
    write("mask_none.h5", graph(TOKENS, lambda t: L.LSTM(2)(embedded(t), mask=None)), TOKENS)
    for name in ("namesakes.h5", "namesakes_zip.keras"):
        (model := graph(x, L.Dense(2, hard_swish))).compile("sgd", dice)
        write(name, model, x, t0=floats(4, 2))


def signals():
    def of_sound(x):
        spectra, z = tf.signal.stft(x, 7, 3, pad_end=True), tf.complex(x, x[:, ::-1])
        square = tf.reshape(z, (-1, 4, 5))
        found = [
            *(spectra, tf.signal.stft(x, 8, 4, 16), tf.signal.stft(x, 6, 2, window_fn=None)),
            *(tf.signal.fft(z), tf.signal.ifft(z)),
            *(tf.signal.fft2d(square), tf.signal.ifft2d(square), tf.math.conj(z)),
        ]
        return [
            *(part(item) for item in found for part in (tf.math.real, tf.math.imag)),
            *(tf.math.angle(z), tf.signal.fftshift(x, 1)),
            *(tf.signal.inverse_stft(spectra, 7, 3), tf.signal.ifftshift(x[:, 1:], [1])),
            *(tf.signal.frame(x, 5, 3), tf.signal.frame(x, 4, 3, True, 2.0)),
            tf.signal.overlap_and_add(tf.signal.frame(x, 5, 3), 2),
            *(tf.signal.dct(x), tf.signal.dct(x, norm="ortho")),
            tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(tf.abs(spectra) + 1)),
        ]

    x = floats(2, 20)
    write("signals.h5", graph(x, of_sound), x)


def without_shapes():
    def forget_shape(layers):
        del layers[0]

    image, sequence = floats(2, 6, 6, 2), floats(2, 5, 4)
    stacks = {
        "image": (
            image,
            L.Conv2D(2, 2),
            L.BatchNormalization(),
            L.PReLU(),
            L.Flatten(),
            L.Dense(2),
        ),
        "text": (
            TOKENS,
            words(),
            L.Bidirectional(L.GRU(2, return_sequences=True)),
            L.TimeDistributed(L.Dense(2)),
            L.LSTM(2),
        ),
        "steps": (
            sequence,
            L.Dense(3),
            L.BatchNormalization(),
            L.Conv1D(2, 2),
            L.GlobalMaxPooling1D(),
            L.LayerNormalization(),
        ),
    }
    for name, (x, *layers) in stacks.items():
        model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        more = {} if name == "image" else {"t0": floats(len(x), 2)}
        write(f"no_shape_{name}.h5", model, x, config=forget_shape, **more)

    def forget_width(layers):
        layers[0]["config"]["batch_input_shape"] = [None, None]

    model = keras.Sequential([keras.Input((4,)), L.Normalization(), L.Dense(2)])
    write("no_width.h5", model, sequence[0], version="2.8.0", config=forget_width)


def spellings():
    def rename(layers):
        layers[1]["class_name"] = "BatchNormalizationV1"

    x = floats(4, 3)
    model = graph(x, lambda x: L.Dense(1, "sigmoid")(L.BatchNormalization()(x)))
    model.compile("sgd", "BCE")
    write("aliases.h5", model, x, version="2.2.4-tf", config=rename, t0=np.float32(x[:, :1] > 0))

    sequence = floats(2, 4, 3)
    convolution = L.Conv1D(2, 2, activation=L.PReLU(shared_axes=[1]))
    model = graph(sequence, lambda x: L.TimeDistributed(L.Dense(2, L.PReLU()))(convolution(x)))
    write("activations.h5", model, sequence)
    write("activations_zip.keras", model, sequence)


def sub_models():
    x, target = floats(2, 4, 3), floats(2, 4, 3)
    penalised = keras.Sequential([L.Dense(3, activity_regularizer="l2")])
    model = graph(x, L.TimeDistributed(penalised))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    write("penalty_per_step.h5", model, x, t0=target)

    for name in "shared.h5", "shared_zip.keras":
        shared = L.Dense(3, "tanh")
        model = graph(x, lambda inputs, shared=shared: shared(graph(x, shared)(inputs)))
        model.compile(keras.optimizers.legacy.SGD(0.1), "mse")
        write(name, model, x, t0=target)


class OwnLoss(keras.losses.Loss):
    def __init__(self, factor, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, wanted, found):
        return self.factor * (wanted - found) ** 2

    def get_config(self):
        return super().get_config() | {"factor": self.factor}


def own_loss(wanted, found):
    return 3 * (wanted - found) ** 2


def own_losses():
    x, target = floats(4, 3), floats(4, 2)
    for name, loss in ("own_loss.h5", own_loss), ("own_loss_class.keras", OwnLoss(3.0)):
        model = graph(x, L.Dense(2))
        model.compile(keras.optimizers.Adam(0.1), loss)
        model.train_on_batch(x, target)
        write(name, model, x, t0=target)


def pairs():
    """Branches of equal shapes, whose order is another once the op layers are folded."""

    def branches(tokens):
        x = words()(tokens)
        first, second = L.Dense(3, "tanh")(x), L.Dense(3)(x)
        # A long way to compute the batch's size puts `second` first in Keras 2.
        size = (tf.shape(second)[0] + 1 - 1) * 1
        sized = tf.reshape(L.LSTM(3, return_sequences=True)(first), (size, 5, 3))
        return L.GlobalAveragePooling1D()(L.Subtract()([sized, second]))

    model = graph(TOKENS, branches)
    write("branches.keras", model, TOKENS)
    (FOLDER / "branches.json").write_text(model.to_json())
    model.save_weights(FOLDER / "branches_classic.h5")
    model.save_weights(FOLDER / "branches.weights.h5")
    # The same model, built later in the same process, has other names.
    (other := graph(TOKENS, branches)).set_weights(model.get_weights())
    other.save_weights(FOLDER / "branches_renamed.h5")


def saved_models():
    x, target = floats(4, 3), floats(4, 2)
    for name, optimizers in ("saved", keras.optimizers), ("saved_legacy", keras.optimizers.legacy):
        model = graph(x, lambda x: L.Dense(2)(L.Dense(3, "hard_sigmoid")(x) + 1))
        model.compile(optimizers.Adam(0.1), "mse")
        model.train_on_batch(x, target)
        write(name, model, x, t0=target)

    class Own(keras.Model):
        def call(self, x):
            return 2 * x

    (model := Own())(x)
    model.save(FOLDER / "saved_subclass")


def crops():
    x = floats(2, 9, 7, 3)
    sizes = [(4, 4), (3, 6), (12, 5), (10, 11)]
    model = graph(x, lambda x: [L.RandomCrop(*size)(x, training=False) for size in sizes])
    write("crops.h5", model, x)
    like = graph(x, lambda x: L.CenterCrop(4, 4)(L.Resizing(5, 4)(x)))
    write("crop_of_2_6.h5", graph(x, L.RandomCrop(4, 4)), x, like, "2.6.0")


def authors_class():
    class Doubling(keras.Model):
        def __init__(self, inputs, outputs, name=None, trainable=True):
            super().__init__(inputs, outputs, name=name, trainable=trainable)
            self.factor = 2

        def call(self, x):
            return self.factor * super().call(x)

    x, inputs = floats(2, 3), keras.Input((3,))
    write("doubling.h5", Doubling(inputs, L.Dense(2)(inputs)), x)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tf.config.run_functions_eagerly(True)
    for part in (
        masks,
        earlier_releases,
        backend,
        signals,
        without_shapes,
        spellings,
        sub_models,
        own_losses,
        pairs,
        habits,
        crops,
        authors_class,
    ):
        part()
    tf.config.run_functions_eagerly(False)
    saved_models()
