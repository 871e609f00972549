"""The families that only Keras 2 has: TensorFlow's operators as layers, and its activations."""

import numpy as np
import tensorflow as tf
import tf_keras as keras

from legacy.every_layer import layers
from legacy.every_layer.families import crossed, floats, of_calls, of_layer, whole

# `x` has halves, for the ties of rounding and of comparing, and `n` negative integers.
_INPUTS = {
    "x": (2 * floats(2, 4, 6)).round() / 2,
    "y": floats(2, 4, 6, seed=1),
    "n": whole(9, 2, 4, 6) - 4,
    "b": whole(256, 2, 4, 6, dtype="uint8"),
    "image": floats(2, 6, 8, 4),
}
_UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor is_finite is_inf is_nan
    log log1p log_sigmoid negative reciprocal rint round rsqrt sigmoid sign sin sinh softplus sqrt
    square tan tanh real imag angle conj
"""
_BINARY = """
    add atan2 divide divide_no_nan equal floordiv floormod greater greater_equal less less_equal
    maximum minimum multiply not_equal pow squared_difference subtract truediv
"""
_ON_INTEGERS = "add divide floordiv floormod maximum multiply subtract truediv less"
_REDUCTIONS = "logsumexp max mean min prod std sum variance"
_AXES = ("", ", 1", ", [1, 2], keepdims=True", ", axis=-1", ", []")
_PADDED = "[[0, 0], [1, 2], [2, 0]]"

_LINES = {
    "unary": [f"tf.math.{name}(x)" for name in _UNARY.split()],
    "binary": [
        f"tf.math.{name}({pair})"
        for name in _BINARY.split()
        for pair in ("y, x", "x, 2.0", "2.0, x")
    ],
    "integers": [
        *(f"tf.math.{name}({x}, 3)" for name in _ON_INTEGERS.split() for x in "nb"),
        *(f"tf.math.{name}(n)" for name in ("abs", "sign", "square", "negative", "round")),
        *(f"tf.reduce_{name}({x}, 1)" for name in ("sum", "mean", "max", "prod") for x in "nb"),
        *(f"tf.cast(x, {dtype!r})" for dtype in ("int32", "int64", "bool", "float16", "float64")),
        *("tf.cast(b, 'float32') / 255", "b / 255", "n ** 2", "tf.cumsum(b, 1)", "tf.nn.relu(n)"),
        *("tf.clip_by_value(b, 9, 99)", "tf.matmul(n, n, transpose_b=True)", "tf.argmax(b, 1)"),
    ],
    "reductions": [
        *(f"tf.math.reduce_{name}(x{axes})" for name in _REDUCTIONS.split() for axes in _AXES),
        *(f"tf.reduce_{name}(x > 0{axes})" for name in ("all", "any") for axes in _AXES),
        *(f"tf.{name}(x{axis})" for name in ("argmax", "argmin") for axis in ("", ", 1", ", -1")),
        *(
            f"tf.math.{name}(x, 1, {exclusive}, {reverse})"
            for name in ("cumsum", "cumprod")
            for exclusive in layers.BOTH
            for reverse in layers.BOTH
        ),
        *(
            f"tf.norm(y, {order}{axes})"
            for order in ("'euclidean'", "'fro'", 1, 2, 3, "np.inf")
            for axes in ("", ", 1", ", (1, 2), True")
        ),
        *(f"tf.math.l2_normalize(y{axes})" for axes in ("", ", 1", ", [1, 2], 99.0")),
        *("tf.nn.moments(x, [1])", "tf.nn.moments(x, [0, 2], keepdims=True)"),
    ],
    "nn": [
        *(
            f"tf.nn.{name}(x)"
            for name in ["elu", "gelu", "leaky_relu", "relu", "relu6", "selu", "silu", "softsign"]
        ),
        *(f"tf.nn.{name}(x{axis})" for name in ("softmax", "log_softmax") for axis in ("", ", 1")),
        *("tf.nn.gelu(x, True)", "tf.nn.leaky_relu(x, 0.1)", "tf.nn.silu(x, 2.0)"),
        *("tf.nn.bias_add(x, np.arange(6.0))", "tf.nn.bias_add(x, np.arange(4.0), 'NCW')"),
        *("tf.nn.depth_to_space(image, 2)", "tf.nn.space_to_depth(image, 2)"),
        *("tf.math.top_k(y, 2)", "tf.math.top_k(x, 3)", "tf.math.top_k(y)"),
    ],
    "operators": """
        [x + y, x - y, x * y, x / y, x // y, x % y, x ** 2, -x, abs(x), 1 - x, 2 / y, 2 ** x]
        [x < y, x <= 0, x > y, x >= 0]
        [(x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0)]
        [x[0], x[:, -1], x[:, :, ::2], x[:, ::-1], x[:, None, 3:0:-2], x[:, 1:-1, 9:]]
        x @ tf.transpose(y, (0, 2, 1))
        x + np.arange(6.0)
        [tf.realdiv(x, y), tf.math.scalar_mul(2.0, x), tf.add_n([x, y, x])]
        [tf.where(x > 0, x, y), tf.where(x > 0, 1.0, 0.0), tf.where(x > 0, n, 0)]
        [tf.clip_by_value(x, -1, 1), tf.clip_by_value(x, y, 9.0)]
        [tf.matmul(x, y, transpose_a=True), tf.matmul(x, y, adjoint_b=True)]
        [tf.tensordot(x, y, [[2], [2]]), tf.tensordot(x, np.ones((6, 2), "float32"), 1)]
        [tf.linalg.band_part(x, *sides) for sides in ((-1, 0), (0, -1), (1, 2), (-1, -1))]
    """,
    "shapes": f"""
        [tf.shape(x), tf.size(x), tf.rank(x), tf.shape(x, "int64")]
        [tf.identity(x), tf.stop_gradient(x), tf.convert_to_tensor(x)]
        tf.ensure_shape(x, (None, 4, 6))
        [tf.zeros_like(x), tf.ones_like(x, "int32"), tf.fill(tf.shape(x), 2.0)]
        [tf.zeros(tf.shape(x)), tf.ones(tf.shape(x), "int32"), tf.range(tf.shape(x)[1])]
        [tf.reshape(x, (-1, 3, 8)), tf.reshape(x, [-1]), tf.broadcast_to(x[:, :1], tf.shape(x))]
        tf.reshape(tf.reshape(x, (-1, 6)) + 1, (-1, 4, 6))
        [tf.expand_dims(x, -1), tf.squeeze(x[:, :1], 1), tf.squeeze(x[:, :1, :1], [1, 2])]
        [tf.transpose(x), tf.transpose(x, (0, 2, 1)), tf.linalg.matrix_transpose(x)]
        [tf.concat([x, y], 1), tf.stack([x, y]), tf.stack([x, y], -1), tf.unstack(x, axis=1)]
        [tf.split(x, 2, 1), tf.split(x, [1, -1, 2], -1), tf.slice(x, [0, 1, 2], [-1, 2, -1])]
        [tf.tile(x, (1, 2, 1)), tf.repeat(x, 2, 1), tf.repeat(x, [1, 0, 2, 1], 1), tf.repeat(x, 2)]
        [tf.reverse(x, [1, 2]), tf.roll(x, 1, 1), tf.roll(x, [1, -2], [1, 2])]
        [tf.sort(x), tf.sort(x, 1, "DESCENDING")]
        [tf.pad(x, {_PADDED}, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC", "reflect")]
        tf.pad(x, {_PADDED}, constant_values=2.0)
        [tf.gather(x, [2, 0], axis=1), tf.gather(x, 1, axis=-1), tf.gather(np.arange(9.0), n + 4)]
        [tf.gather(x, abs(n), batch_dims=2), tf.gather(x, abs(n[:, 0]) % 4, batch_dims=1)]
        [tf.one_hot(n, 3), tf.one_hot(n, 3, 5.0, -1.0, 1), tf.one_hot(b, 200, dtype="int32")]
    """,
    "images": [
        *(
            f"tf.image.resize(image, {size}, {method!r}, antialias={antialias})"
            for method in layers.INTERPOLATIONS
            for size, antialias in (((4, 3), False), ((4, 3), True), ((9, 13), False))
        ),
        "tf.image.resize(image, (4, 4), preserve_aspect_ratio=True)",
        "tf.image.resize(image, tf.shape(image)[1:3] * 2)",
        *(f"tf.image.resize(b, (3, 9), {method!r})" for method in ("bilinear", "nearest", "area")),
        *(f"tf.image.{name}(image)" for name in ("flip_left_right", "flip_up_down", "transpose")),
        "tf.image.rgb_to_grayscale(image[:, :, :, :3])",
        *(
            f"v1.image.resize_{name}(image, (9, 5), {options})"
            for name in ("bilinear", "nearest_neighbor")
            for options in ("", "align_corners=True", "half_pixel_centers=True")
        ),
    ],
    "signals": """
        [tf.abs(f(tf.complex(x, y))) for f in (S.fft, S.ifft, S.fft2d, S.ifft2d)]
        [S.fftshift(x, 1), S.ifftshift(x, [1, 2]), S.frame(x, 4, 3, True), S.frame(x, 2, 1, axis=1)]
        [tf.abs(S.stft(y, 4, 2)), S.inverse_stft(S.stft(y, 4, 2), 4, 2), S.overlap_and_add(x, 2)]
        [S.dct(y), S.dct(y, norm="ortho"), S.mfccs_from_log_mel_spectrograms(y)]
    """,
    "version_1": f"""
        [v1.expand_dims(x, dim=1), v1.squeeze(x[:, :1], squeeze_dims=[1]), v1.transpose(x)]
        [v1.argmax(x, dimension=1), v1.argmin(x, 2, output_type="int32"), v1.floor_div(x, y)]
        [v1.reduce_sum(x, reduction_indices=1, keep_dims=True), v1.reduce_any(x > 0, 1)]
        [v1.nn.softmax(x, dim=1), v1.nn.log_softmax(x, 1), v1.nn.moments(x, [1], keep_dims=True)]
        [v1.nn.depth_to_space(image, 2), v1.nn.space_to_depth(image, 2), v1.scalar_mul(2.0, x)]
        [v1.norm(y, axis=1, keep_dims=True), v1.ones_like(x), v1.zeros_like(x)]
        [v1.shape(x), v1.size(x)]
        [v1.pad(x, {_PADDED}), v1.gather(x, [1], axis=1), v1.convert_to_tensor(x)]
    """,
    "backend": """
        [K.abs(x), K.sqrt(x), K.square(x), K.exp(x), K.log(x), K.round(x), K.sign(x), K.pow(x, 2)]
        [f(x, 1) for f in (K.sum, K.mean, K.max, K.min, K.prod, K.std, K.var, K.argmax, K.cumsum)]
        [K.relu(x, 0.1, 2.0, 0.5), K.elu(x, 0.5), K.softmax(x), K.hard_sigmoid(x), K.softplus(x)]
        [K.clip(x, 0, 1), K.l2_normalize(x, 1), K.maximum(x, y), K.equal(x, y), K.cast(x, "int32")]
        [K.batch_dot(x, y, 2), K.dot(x, K.transpose(y[0])), K.concatenate([x, y]), K.stack([x, y])]
        [K.flatten(x), K.batch_flatten(x), K.expand_dims(x), K.permute_dimensions(x, (0, 2, 1))]
        [K.repeat(x[:, 0], 2), K.repeat_elements(x, 2, 1), K.tile(x, [1, 2, 1]), K.reverse(x, 1)]
        [K.temporal_padding(x), K.spatial_2d_padding(image), K.one_hot(n, 3), K.zeros_like(x)]
    """,
    # Keras 2 cannot write these to an archive.
    "ellipsis": ["x[..., ::2]", "x[::-1, ..., None]"],
    # Keras 2 leaves the other operands of these out of the file.
    "eq": ["x == 0"],
    "einsum": ["tf.einsum('bij,bkj->bik', x, y)"],
    # Each of these has no stand-in, or none for such arguments.
    "lgamma": ["tf.math.lgamma(x)"],
    "dct": ["S.dct(y, 3)"],
    "where": ["tf.where(x > 0)"],
    "gather": ["tf.gather(x, abs(n[:, 0]), axis=2, batch_dims=1)"],
    "rgb_to_grayscale": ["tf.image.rgb_to_grayscale(b[:, :, :3])"],
}
_OF_ANY_SIZE = """
    [tf.image.resize(image, (4, 9), method) for method in ("bilinear", "nearest", "bicubic")]
    tf.image.resize(L.MaxPooling2D()(image), tf.shape(image)[1:3])
    tf.reshape(image, (tf.shape(image)[0], -1, 4))
    tf.reshape(tf.reshape(image, (-1, 4)), tf.shape(image))
    [L.Resizing(4, 9, "area", True)(image), L.UpSampling2D(interpolation="bicubic")(image)]
    [L.CenterCrop(4, 4)(image), L.RandomCrop(4, 4)(image), L.Resizing(4, 4)(image)]
    [tf.nn.depth_to_space(image, 2), tf.reduce_mean(image, [1, 2]), image[:, ::2, 1:-1]]
    [tf.pad(image, [[0, 0], [1, 1], [2, 0], [0, 0]], mode) for mode in ("CONSTANT", "REFLECT")]
    [image[:, ::-1], tf.cumsum(image, 1, True), tf.split(image, 2, -1)]
    [L.GroupNormalization(2)(image), L.Conv2DTranspose(2, 3, 2, "same")(image)]
"""


def families():
    names = {"tf": tf, "v1": tf.compat.v1, "S": tf.signal, "K": keras.backend, "np": np}
    found = layers.families(keras)
    for name, lines in _LINES.items():
        found[f"tf/{name}"] = of_calls(_INPUTS, lines, **names)
    of_any_size = of_calls({"image": _INPUTS["image"]}, _OF_ANY_SIZE, L=keras.layers, **names)
    found["tf/any_size"] = of_any_size._replace(is_open=True)
    functions = "elu gelu leaky_relu log_softmax relu6 selu sigmoid silu softmax softplus tanh"
    of_tensorflow = crossed(activation=[getattr(tf.nn, name) for name in functions.split()])
    found["Activation/tf.nn"] = of_layer(keras.layers.Activation, layers.SEQUENCES, of_tensorflow)
    return found
