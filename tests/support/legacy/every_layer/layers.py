"""The families of the layers that Keras 2 and 3 share. A class that one lacks is left out there."""

import numpy as np

from legacy.every_layer.families import crossed, each, floats, of_calls, of_layer, whole

VECTORS, SEQUENCES = floats(3, 6), floats(2, 6, 4)
GRIDS = {1: SEQUENCES, 2: floats(2, 6, 7, 4), 3: floats(2, 4, 5, 4, 4)}
IMAGES, BYTES = floats(2, 9, 14, 3), whole(256, 2, 9, 14, 3, dtype="uint8")
NUMBERS = whole(7, 3, 4, dtype="int64")
WORDS = np.array([["a", "b"], ["c", ""], ["zz", "a"]], object)
TEXTS = np.array([["A b, c!"], ["b b d"], ["É zz a"]], object)

BOTH = [False, True]
FORMATS = ["channels_last", "channels_first"]
PADDINGS = ["valid", "same"]
INTERPOLATIONS = ["bilinear", "nearest", "bicubic", "area"]
INTERPOLATIONS += ["lanczos3", "lanczos5", "gaussian", "mitchellcubic"]
ENCODINGS = ["int", "one_hot", "multi_hot", "count"]


def _convolutions():
    for rank, x in GRIDS.items():
        layouts = crossed(padding=PADDINGS, strides=[1, 2], data_format=FORMATS)
        more = each(use_bias=[False], kernel_size=[1, 3], dilation_rate=[2])
        more += crossed(padding=["same"], dilation_rate=[2], kernel_size=[2, 3])
        more += crossed(padding=["same"], strides=[2, 3], kernel_size=[1, 3])
        causal = crossed(padding=["causal"], dilation_rate=[1, 2]) if rank == 1 else []
        sizes = {"filters": 2, "kernel_size": 2}
        yield f"Conv{rank}D", x, layouts + more + causal + [{"groups": 2}], sizes
        # TensorFlow itself refuses "same" with an even kernel and no output padding.
        padded = crossed(padding=PADDINGS, strides=[2], output_padding=[0, 1], kernel_size=[3])
        padded += crossed(padding=PADDINGS, strides=[2], output_padding=[1])
        yield f"Conv{rank}DTranspose", x, layouts + more + padded, sizes
        more += [{"depth_multiplier": 2}, *causal]
        yield f"SeparableConv{rank}D", x, layouts + more, sizes
        yield f"DepthwiseConv{rank}D", x, layouts + more, {"kernel_size": 2}
        local = crossed(implementation=[1, 2, 3], padding=PADDINGS, data_format=FORMATS)
        yield f"LocallyConnected{rank}D", x, [*local, {"strides": 2}], sizes
        steps = np.stack([x, -x], 1)
        options = each(padding=["same"], strides=[2], data_format=FORMATS[1:], go_backwards=[True])
        options += [{"return_sequences": True, "return_state": True, "dilation_rate": 2}]
        yield f"ConvLSTM{rank}D", steps, options, sizes


def _shapes():
    for rank, x in GRIDS.items():
        pools = crossed(padding=PADDINGS, pool_size=[2, 3], strides=[1, 2], data_format=FORMATS)
        formats = FORMATS if rank > 1 else []
        for kind in "Max", "Average":
            yield f"{kind}Pooling{rank}D", x, [{}, *pools], {}
            yield f"Global{kind}Pooling{rank}D", x, crossed(data_format=FORMATS, keepdims=BOTH), {}
        uneven = [(1, 0) if rank == 1 else [(1, 0), (0, 2), (1, 1)][:rank]]
        yield (
            f"Cropping{rank}D",
            x,
            each(cropping=[0, *uneven], data_format=formats),
            {"cropping": 1},
        )
        yield f"ZeroPadding{rank}D", x, each(padding=[0, *uneven], data_format=formats), {}
        yield f"SpatialDropout{rank}D", x, each(data_format=formats), {"rate": 0.5}
        if rank != 2:
            yield f"UpSampling{rank}D", x, each(size=[1, 3], data_format=formats), {}
    sizes = crossed(interpolation=INTERPOLATIONS, size=[2, (3, 1)], data_format=FORMATS)
    yield "UpSampling2D", GRIDS[2], sizes, {}
    yield "Flatten", GRIDS[2], each(data_format=FORMATS), {}
    yield "Permute", GRIDS[2], crossed(dims=[(1, 2, 3), (3, 1, 2)]), {}
    yield "Reshape", SEQUENCES, crossed(target_shape=[(24,), (-1, 2), (2, 3, 4)]), {}
    yield "RepeatVector", VECTORS, [{"n": 2}], {}


def _elementwise():
    yield "Dense", SEQUENCES, each(use_bias=[False], activation=["softmax"]), {"units": 2}
    equations = [
        {"equation": "abc,cd->abd", "output_shape": (None, 2), "bias_axes": "d"},
        {"equation": "...c,cde->...de", "output_shape": (2, 3), "bias_axes": "de"},
        {"equation": "abc,bcd->ad", "output_shape": 2},
    ]
    yield "EinsumDense", SEQUENCES, equations, {}
    yield "Embedding", NUMBERS, each(mask_zero=[True]), {"input_dim": 7, "output_dim": 2}
    for name in "ELU", "LeakyReLU":
        yield name, VECTORS, each(alpha=[0.0, 0.5]), {}
    yield "PReLU", GRIDS[2], each(shared_axes=[[1], [1, 2], [3]]), {}
    yield (
        "ReLU",
        VECTORS,
        crossed(max_value=[None, 6, 1], negative_slope=[0, 0.1], threshold=[0, 0.5]),
        {},
    )
    yield "ThresholdedReLU", VECTORS, each(theta=[0.0]), {}
    yield "Softmax", GRIDS[2], each(axis=[1, [1, 2], [-1]]), {}
    for name in "Dropout", "AlphaDropout", "GaussianDropout":
        yield name, VECTORS, each(seed=[1]), {"rate": 0.5}
    yield "GaussianNoise", VECTORS, [{"stddev": 1.0}], {}
    yield "ActivityRegularization", VECTORS, each(l1=[0.1], l2=[0.1]), {}
    yield "Identity", VECTORS, [{}], {}
    yield "Masking", SEQUENCES.round(), each(mask_value=[1.0]), {}
    pair = [SEQUENCES, floats(2, 6, 4, seed=1)]
    for name in "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum":
        yield name, pair, [{}], {}
    yield "Concatenate", pair, each(axis=[1, -2]), {}
    yield "Dot", pair, crossed(axes=[1, 2, -1, (1, 1)], normalize=BOTH), {}
    yield "Attention", pair, crossed(use_scale=BOTH, score_mode=["dot", "concat"]), {}
    yield "AdditiveAttention", pair, crossed(use_scale=BOTH), {}


def _normalisations():
    x, off = GRIDS[2], {"center": [False], "scale": [False]}
    yield "BatchNormalization", x, each(axis=[1, 2], **off), {}
    yield "BatchNormalization/axes", x, crossed(axis=[[1, 3], [1, 2, 3]]), {}
    yield "BatchNormalization/synchronized", x, [{"synchronized": True}], {}
    yield "LayerNormalization", x, each(axis=[1, [1, 2], [1, 3], [1, 2, 3]], **off), {}
    yield "GroupNormalization", x, each(groups=[1, 4, -1], axis=[1, -3], **off), {"groups": 2}
    yield "UnitNormalization", x, each(axis=[1, [1, 2]]), {}
    given = {"mean": [1.0, 2.0, 3.0, 4.0], "variance": [1.0, 0.0, 2.0, 4.0]}
    scalars = {"axis": None, "mean": 1.0, "variance": 4.0}
    statistics = crossed(axis=[-1, 1, (1, 3), None], invert=BOTH)
    yield "Normalization", x, [*statistics, given, given | {"invert": True}, scalars], {}


def _recurrent():
    options = each(
        **dict.fromkeys(("return_sequences", "return_state", "go_backwards", "unroll"), (True,)),
        use_bias=[False],
        activation=["relu", None],
    )
    gates = each(recurrent_activation=["hard_sigmoid"], implementation=[1])[1:]
    by_time = crossed(time_major=[True], return_sequences=[True])
    resets = crossed(reset_after=[False], use_bias=BOTH)
    yield "SimpleRNN", SEQUENCES, options + by_time, {"units": 2}
    yield "LSTM", SEQUENCES, options + gates + by_time, {"units": 2}
    yield "GRU", SEQUENCES, options + gates + by_time + resets, {"units": 2}


def _images():
    sizes = [{"height": 4, "width": 6}, {"height": 20, "width": 17}, {"height": 6, "width": 21}]
    ways = crossed(interpolation=INTERPOLATIONS, crop_to_aspect_ratio=BOTH)
    # Keras 2 keeps the bytes' type through some layers, and casts it in others.
    for ending, x in ("", IMAGES), ("/uint8", BYTES):
        yield f"Resizing{ending}", x, [size | way for size in sizes for way in ways], {}
        yield f"CenterCrop{ending}", x, sizes, {}
        yield f"RandomCrop{ending}", x, sizes, {}
        scales = each(offset=[-1.0], scale=[[1.0, 2.0, 3.0]])
        yield f"Rescaling{ending}", x, scales, {"scale": 1 / 255}
        flips = ["horizontal", "vertical", "horizontal_and_vertical"]
        yield f"RandomFlip{ending}", x, crossed(mode=flips), {}
        fills = each(fill_mode=["constant", "wrap", "nearest"], interpolation=["nearest"])
        yield f"RandomRotation{ending}", x, fills, {"factor": 0.1}
        yield f"RandomZoom{ending}", x, fills, {"height_factor": (-0.1, 0.2)}
        yield f"RandomTranslation{ending}", x, fills, {"height_factor": 0.1, "width_factor": 0.1}
        yield f"RandomContrast{ending}", x, each(factor=[(0.1, 0.3)]), {"factor": 0.1}
        yield f"RandomBrightness{ending}", x, each(value_range=[(0, 1)]), {"factor": 0.1}
        for name in "RandomHeight", "RandomWidth":
            yield f"{name}{ending}", x, each(interpolation=INTERPOLATIONS), {"factor": 0.1}


def _categories():
    encoded = crossed(output_mode=ENCODINGS)
    for ending, part in ("", slice(None)), ("/column", slice(1)):
        numbers = NUMBERS[:, part]
        yield f"CategoryEncoding{ending}", numbers, encoded[1:], {"num_tokens": 7}
        yield (
            f"Discretization{ending}",
            VECTORS.round()[:, part],
            encoded,
            {"bin_boundaries": [0.0, 1.0]},
        )
        yield f"Hashing{ending}", numbers, encoded + each(salt=[7], mask_value=[0]), {"num_bins": 4}
        options = each(num_oov_indices=[3], mask_token=[0], invert=[True])
        options += [{"output_mode": "count", "max_tokens": 9, "pad_to_max_tokens": True}]
        options += [{"output_mode": "multi_hot", "mask_token": 0, "num_oov_indices": 2}]
        options += [{"invert": True, "mask_token": 0, "oov_token": -7}]
        options += [{"output_mode": "tf_idf", "idf_weights": [0.5, 1.0, 2.0]}]
        yield f"IntegerLookup{ending}", numbers, encoded + options, {"vocabulary": [5, 1, 3]}
        options = each(num_oov_indices=[3], mask_token=[""], oov_token=["?"])
        yield f"StringLookup{ending}", WORDS[:, part], encoded + options, {"vocabulary": ["a", "c"]}
    yield "HashedCrossing", [NUMBERS[:, :1], NUMBERS[:, 1:2]], encoded[:2], {"num_bins": 5}
    options = each(
        standardize=[None, "lower", "strip_punctuation"],
        split=["character"],
        ngrams=[2],
        output_mode=["multi_hot", "count"],
        output_sequence_length=[5],
    )
    yield "TextVectorization", TEXTS, options, {"vocabulary": ["a", "b", "b b", "É"]}


def _adapted(layers):
    """The layers that learn from data, which keep that outside their configs."""

    def adapting(cls, data):
        def make(**options):
            (layer := cls(**options)).adapt(data)
            return layer

        return make

    with_idf = crossed(output_mode=["int", "multi_hot", "count", "tf_idf"])
    bins = crossed(num_bins=[2, 5], output_mode=["int", "count"])
    for name, x, data, variants in (
        ("Discretization", VECTORS, floats(300, 6), bins),
        ("Normalization", VECTORS, floats(30, 6), each(axis=[None])),
        ("IntegerLookup", NUMBERS, NUMBERS[:1], with_idf + each(mask_token=[0], max_tokens=[3])),
        ("StringLookup", WORDS, WORDS[:1], with_idf),
        ("TextVectorization", TEXTS, TEXTS[:2], with_idf),
    ):
        yield f"{name}/adapted", of_layer(adapting(getattr(layers, name), data), x, variants)


_ATTENTION = """
    L.MultiHeadAttention(2, 3)(x, x)
    L.MultiHeadAttention(2, 3, 2, use_bias=False)(x, x)
    L.MultiHeadAttention(2, 3, output_shape=(2, 3))(x, x, x)
    L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True, return_attention_scores=True)
    L.MultiHeadAttention(2, 3, attention_axes=(1, 2))(image, image)
    L.MultiHeadAttention(2, 3, attention_axes=(2,))(image, image)
    L.Attention()([x, x], use_causal_mask=True, return_attention_scores=True)
    L.AdditiveAttention()([x, x, x], use_causal_mask=True)
"""
_WRAPPERS = """
    [L.Bidirectional(L.GRU(2), mode)(x) for mode in ("sum", "mul", "ave", "concat", None)]
    L.Bidirectional(L.LSTM(2, return_sequences=True, return_state=True))(x)
    L.Bidirectional(L.LSTM(2), backward_layer=L.GRU(3, go_backwards=True))(x)
    L.Bidirectional(L.ConvLSTM1D(2, 2))(image)
    L.RNN(L.SimpleRNNCell(2), return_state=True)(x)
    L.RNN([L.LSTMCell(2), L.GRUCell(3)], return_sequences=True)(x)
    L.RNN(L.StackedRNNCells([L.GRUCell(2), L.SimpleRNNCell(3)]))(x)
    L.TimeDistributed(L.Dense(2))(x)
    L.TimeDistributed(L.Conv1D(2, 2))(image)
    L.TimeDistributed(L.Flatten())(image)
    L.SpectralNormalization(L.Dense(2))(x)
    L.SpectralNormalization(L.Conv2D(2, 2), 2)(image)
"""
# Keras 2 casts bytes to floats in some layers alone.
_ON_BYTES = """
    L.Dense(2)(x)
    L.Flatten()(x)
    L.MaxPooling2D()(x)
    L.ZeroPadding2D()(x)
    L.UpSampling2D()(x)
    L.UpSampling2D(interpolation="bilinear")(x)
    L.UpSampling2D(interpolation="bicubic")(x)
    L.Normalization(mean=100.0, variance=9.0)(x)
    L.Embedding(256, 2)(x)
    L.Add()([x, x])
    L.Concatenate()([x, x])
    L.Resizing(4, 6, "nearest", dtype="uint8")(x)
    L.Resizing(4, 6, dtype="uint8")(x)
    L.CenterCrop(4, 6, dtype="uint8")(x)
"""
_IN_DOUBLES = """
    [L.Dense(2, "tanh", dtype="float64")(x), L.Dense(2)(x)]
    [L.LSTM(2, dtype="float64")(x), L.Bidirectional(L.GRU(2, dtype="float64"))(x)]
    [L.BatchNormalization(dtype="float64")(x), L.LayerNormalization(dtype="float64")(x)]
    L.Add()([x, L.Dense(4)(x)])
"""
_BROADCASTS = """
    [merge()([x, v]) for merge in (L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum)]
    L.Minimum()([v, x, x])
    L.Multiply()([image, L.GlobalAveragePooling2D()(image)])
    L.Dot((2, 1))([x, v])
    L.Dot(1)([v, v])
    L.Dot(3)([image, image])
"""


def families(keras):
    """Each family by its name, which begins with that of its class if it has one."""
    layers = keras.layers
    tables = _convolutions, _shapes, _elementwise, _normalisations, _recurrent, _images, _categories
    found = {
        name: of_layer(cls, inputs, variants, **common)
        for table in tables
        for name, inputs, variants, common in table()
        if (cls := getattr(layers, name.partition("/")[0], None))
    }
    names = set(dir(keras.activations)) - {"get", "serialize", "deserialize"}
    activations = [name for name in sorted(names) if not name.startswith("_")]
    found["Activation"] = of_layer(layers.Activation, SEQUENCES, crossed(activation=activations))
    grids = {"x": SEQUENCES, "image": GRIDS[2]}
    found["MultiHeadAttention"] = of_calls(grids, _ATTENTION, L=layers)
    found["wrappers"] = of_calls(grids, _WRAPPERS, L=layers)
    found["broadcasts"] = of_calls(grids | {"v": SEQUENCES[:, 0]}, _BROADCASTS, L=layers)
    found["uint8"] = of_calls({"x": BYTES}, _ON_BYTES, L=layers)
    doubles = SEQUENCES.astype("float64")
    found["float64"] = of_calls({"x": doubles}, _IN_DOUBLES, L=layers)
    found["Conv1D/float64"] = of_layer(
        layers.Conv1D, doubles, [{"dtype": "float64"}], filters=2, kernel_size=2
    )
    return found | dict(_adapted(layers))
