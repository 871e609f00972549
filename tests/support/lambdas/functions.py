"""Functions for Lambda layers, as source that every Python from 2.7 on compiles.

`compiling.py` keeps each Python's bytecode of them. They take a batch of the shape (2, 4, 4, 4).
"""

# The values of the closure, which Keras stores beside the code.
CLOSURE = {"scale": 0.17, "means": [0.5, -1.0, 0.25, 2.0], "half": 2}

# Each is read back to the very same text.
EXACT = {
    "arithmetic": "lambda x: x / 127.5 - 1.0",
    "operators": "lambda x: (-x + x * 3) ** 2 % 5.0 // 0.75 + 1e-07",
    "comparisons": "lambda x: K.cast((x < 0) & (x <= 1) | (x > 2) ^ ~(x >= 0.5), 'float32')",
    "equality": "lambda x: K.cast(x == 0, 'int32') + K.cast(x != 1, 'int32')",
    "slices": "lambda x: x[:, 1:, :-1, ::-2]",
    "one_slice": "lambda x: x[:][0:][:2][0:2][..., None, -1]",
    "keywords": "lambda x: K.sum(x, axis=1, keepdims=True)",
    "nested_calls": "lambda x: K.l2_normalize(K.abs(x[:, 0] - x[:, 1]), axis=-1)",
    "closure": "lambda x: (x - means) * scale",
    "closure_in_slice": "lambda x: x[:, :half, half:]",
    "shape": "lambda x: K.reshape(x, (-1, x.shape[1] * x.shape[2], K.int_shape(x)[3]))",
    "dynamic_shape": "lambda x: tf.reshape(x, [tf.shape(x)[0], 2, -1])",
    "resize": "lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2, method='bilinear')",
    "depth_to_space": "lambda x: tf.nn.depth_to_space(x, 2)",
    "long_name": "lambda x: tf.keras.backend.mean(x, axis=[1, 2])",
    "constant_list": "lambda x: tf.transpose(x, [0, 3, 1, 2]) * np.sqrt(2.0)",
    "several": "lambda x: [x[:, 0], K.max(x, 1)]",
    "dictionary": "lambda x: {'a': x, 'b': -x}['b']",
    "big_numbers": "lambda x: x * 3000000000 / 1e+20 + 300",
    "method": "lambda x: x * x.get_shape().as_list()[1]",
    "starred_call": "lambda x: K.maximum(*tf.split(x, 2, axis=1))",
    "locals": "def f(x):\n    y = x * 2\n    y = y + x\n    return y - 1",
    "unpacking": "def f(x):\n    a, b = tf.split(x, 2, -1)\n    return a * K.sigmoid(b)",
    "import": "def f(x):\n    import tensorflow as t\n    return t.nn.space_to_depth(x, 2)",
    "import_from": "def f(x):\n    from keras import backend as B\n    return B.square(x)",
}
# These are read to other text that computes the same.
EQUIVALENT = {
    "in_place": "def f(x):\n    y = x\n    y -= 1\n    y *= x\n    y /= 2.0\n    return y + x",
    "swap": "def f(x):\n    a, b, c = x, x * 2, x * 3\n    a, b, c = c, a + b, a\n"
    "    a, b = b, a\n    return a - b * c",
    "chained": "def f(x):\n    a = b = x + 1\n    a = a * 2\n    return a * b",
    "nested_unpacking": "def f(x):\n    (a, b), c = tf.split(x, 2, 1), x[:, :2]\n"
    "    return a - b * c",
    "dotted_import": "def f(x):\n    'Doubles.'\n    import tensorflow.keras.backend as B\n"
    "    import keras.backend\n    return B.abs(x) + keras.backend.abs(x)",
    "negative_base": "lambda x: (-2.0) ** K.round(x) * -0.0 + (-1.0) ** K.round(x)",
    "division": "lambda x: x[:, :x.shape[1] // 2] / 2",
}
# Python 2 has no syntax for these.
OF_PYTHON_3 = {
    "starred_tuple": "lambda x: K.reshape(x, (-1, *x.shape[2:], 1))",
    "matrix_product": "lambda x: x @ x",
    "keyword_only": "lambda x, *rest, by, **more: x",
}
# And Python 3 has none for the first, and another meaning for the second.
OF_PYTHON_2 = {
    "packed": "lambda (a, b): a - b",
    "rounds_down": "lambda x: x[:, :K.int_shape(x)[1] / 3] * (half / 4 + 1)",
}
# Each with what its reading must show.
UNREADABLE = {
    "branch": ("lambda x: K.relu(x) if scale > 0 else x", "scale > 0"),
    "loop": (
        "def f(x):\n    y = x * 2\n    for n in (1, 2):\n        y += n\n    return y",
        "x * 2",
    ),
    "comprehension": ("lambda x: K.stack([K.tanh(v) for v in x])", "tanh"),
    "inner_function": ("lambda x: tf.map_fn(lambda v: K.sin(v), x)", "sin"),
    "handler": ("def f(x):\n    try:\n        return x\n    except E:\n        return 0", "E"),
    "generator": ("def f(x):\n    yield x", "def f(x)"),
    "global": ("def f(x):\n    global g\n    g = x\n    return x", "def f(x)"),
}
READABLE = dict(EXACT, **EQUIVALENT)


def function(source, scope):
    """The function that some source defines, with `scope` as its globals and with the closure."""
    body = source if source.startswith("def ") else "f = " + source
    lines = ["def outer(" + ", ".join(CLOSURE) + "):"] + body.split("\n") + ["return f"]  # noqa: RUF005
    scope = dict(scope)
    exec(compile("\n    ".join(lines), "train.py", "exec"), scope)
    return scope["outer"](**CLOSURE)
