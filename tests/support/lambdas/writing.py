"""Run under tf_keras: write models with Lambdas, each beside its results.

`python -m lambdas.writing tests/support/lambdas/written` makes the files that are kept there.
With `--calls`, it writes one with a Lambda for each of `calls.BODIES` instead.
"""

import math
import sys
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers as L

# It has the functions of standalone Keras, too.
from tf_keras.src import backend as K

from lambdas import calls, functions

FOLDER = Path(sys.argv[1])
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(0, 1, (2, 4, 4, 4)).astype("float32")
TOKENS = np.array([[1, 2, 3, 0, 0], [0, 0, 4, 5, 1], [2, 0, 3, 3, 0]], "int32")
SCOPE = {"K": K, "tf": tf, "np": np, "math": math, "keras": keras, "latent_dim": 3}


def layer(source, name=None, **options):
    options = {
        k: functions.function(v, SCOPE) if isinstance(v, str) else v for k, v in options.items()
    }
    return L.Lambda(functions.function(source, SCOPE), name=name, **options)


def write(names, x, function, *, trains=False):
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(inputs, tf.nest.flatten(function(inputs)))
    if trains:
        model.compile(keras.optimizers.SGD(0.1), "mse")
    for name in names:
        model.save(FOLDER / name)
    outputs = tf.nest.flatten(model.predict_on_batch(x))
    recorded = {"x0": x} | {f"y{number}": y for number, y in enumerate(outputs)}
    if trains:
        model.train_on_batch(x, target := np.ones_like(outputs[0]))
        recorded |= {"t0": target, "next0": model.predict_on_batch(x)}
    np.savez_compressed((FOLDER / names[0]).with_suffix(".npz"), **recorded)


def siamese(x):
    def dense():
        return L.Dense(3, "tanh")(L.Flatten()(x))

    scaled = layer(
        "lambda t, by, shift: t[0] + t[1] * by - shift", arguments={"by": 0.17, "shift": 1}
    )
    pair = [scaled([dense(), dense()]), dense()]
    distance = layer("lambda t: K.abs(t[0] - t[1])", output_shape="lambda shapes: shapes[0]")(pair)
    sampling = layer(
        "def f(args):\n    mean, log_var = args\n"
        "    noise = K.random_normal(shape=(K.shape(mean)[0], latent_dim), stddev=1e-7)\n"
        "    return mean + K.exp(0.5 * log_var) * noise",
        "sampling",
    )
    shifted = layer("lambda x, shift=0.5: x + shift", output_shape=(7, 7))
    return L.Dense(2)(shifted(sampling([distance, dense()])))


def masks(tokens):
    words, pool = L.Embedding(6, 4, mask_zero=True)(tokens), L.GlobalAveragePooling1D()
    lambdas = [
        *map(
            layer, ("lambda x: x", "lambda x: x * 2", "lambda x: x[:]", "lambda x: K.identity(x)")
        ),
        *map(layer, ("lambda x: K.reshape(x, (-1, 5, 4))", "lambda x: K.cast(x, 'float32')")),
        layer("lambda x: 2 * x", mask="lambda inputs, mask: mask"),
        layer("lambda x: x[:, 1:]", mask="lambda inputs, mask: mask[:, 1:]"),
        layer("lambda x, mask: x * K.cast(mask, 'float32')[..., None] + 1"),
    ]
    of_tokens = ["lambda x: K.one_hot(x, 6)", "lambda x: x // 2 + 1", "lambda x: K.mean(x, 1)"]
    return [pool(each(words)) for each in lambdas] + [layer(f)(tokens) for f in of_tokens]


# For the functions that import it.
sys.modules.update({"keras": keras, "keras.backend": keras.backend})
warnings.simplefilter("ignore")
keras.utils.set_random_seed(0)
if "--calls" in sys.argv:
    write(["calls.h5"], IMAGES, lambda x: [layer(f"lambda x: {f}")(x) for f in calls.BODIES])
else:
    each = functions.READABLE.items()
    write(["functions.keras"], IMAGES, lambda x: [layer(f, name)(x) for name, f in each])
    write(["siamese.h5", "siamese.keras"], IMAGES, siamese, trains=True)
    write(["masks.h5"], TOKENS, masks)
