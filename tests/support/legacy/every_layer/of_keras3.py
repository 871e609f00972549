"""The families that only Keras 3 has: its new layers and arguments, quantisation and LoRA."""

import keras
import numpy as np

from legacy.every_layer import layers
from legacy.every_layer.families import crossed, each, floats, of_calls, of_layer
from legacy.every_layer.layers import BOTH, BYTES, FORMATS, GRIDS, NUMBERS, SEQUENCES

_PICTURES = BYTES.astype("float32")
_AUGMENTING = """
    AugMix AutoContrast ContrastLimitedAdaptiveHistogramEqualization CutMix Equalization MixUp
    Mosaic RandAugment RandomColorJitter RandomElasticTransform RandomErasing RandomGaussianBlur
    RandomGrayscale RandomInvert RandomPerspective RandomShear Solarization
"""
_WITH_FACTOR = """
    RandomColorDegeneration RandomHue RandomPosterization RandomSaturation RandomSharpness
"""
_OTHERS = """
    L.GroupQueryAttention(2, 4, 2)(x, x)
    L.GroupQueryAttention(2, 4, 1, use_bias=False)(x, x, use_causal_mask=True)
    L.Pipeline([L.Rescaling(2.0), L.Resizing(3, 3)])(image)
    L.MaxNumBoundingBoxes(2)(image)
    L.LayerNormalization(rms_scaling=True)(x)
    L.BatchNormalization(renorm=True)(image)
    L.Resizing(4, 9, pad_to_aspect_ratio=True, fill_value=1.0)(image)
    L.Resizing(3, 3, antialias=True, data_format="channels_first")(image)
    L.Dense(2, dtype="mixed_bfloat16")(x)
    L.Dense(2, dtype="float16")(x)
"""
_OPERATIONS = """
    [x + 1, 1 - x, x * x, x / 2, x // 2, x % 2, x ** 2, -x, abs(x), x > 0, x[:, ::2, None]]
    ops.cast(x, "int32")
    [f(x, axis=1, keepdims=True) for f in (ops.sum, ops.mean, ops.max, ops.std, ops.logsumexp)]
    [ops.concatenate([x, x], 1), ops.stack([x, x], 1), ops.split(x, 2, 1), ops.reshape(x, (-1, 24))]
    [ops.einsum("bij,bkj->bik", x, x), ops.where(x > 0, x, 0.0), ops.clip(x, 0, 1)]
    [ops.softmax(x, 1), ops.gelu(x), ops.pad(x, [(0, 0), (1, 0), (0, 0)]), ops.take(x, 1, 1)]
    [ops.image.resize(image, (3, 3)), ops.average_pool(image, 2), ops.transpose(x, (0, 2, 1))]
"""
# The layers that can be quantised, or given LoRA's adapters.
_ADAPTABLE = {
    "Dense": (SEQUENCES, {"units": 4}),
    "EinsumDense": (
        SEQUENCES,
        {"equation": "abc,cd->abd", "output_shape": (6, 4), "bias_axes": "d"},
    ),
    "Embedding": (NUMBERS, {"input_dim": 7, "output_dim": 4}),
    "ReversibleEmbedding": (NUMBERS, {"input_dim": 7, "output_dim": 4, "tie_weights": False}),
    "Conv2D": (GRIDS[2], {"filters": 2, "kernel_size": 2}),
}


def _tables():
    for rank, x in GRIDS.items():
        sizes = crossed(output_size=[2, 3], data_format=FORMATS)
        for kind in "Max", "Average":
            yield f"Adaptive{kind}Pooling{rank}D", x, sizes, {}
    for name in _AUGMENTING.split():
        yield name, _PICTURES, [{}], {}
    for name in _WITH_FACTOR.split():
        yield name, _PICTURES, [{"factor": 4 if name == "RandomPosterization" else 0.5}], {}
    yield "RMSNormalization", GRIDS[2], each(axis=[[2, 3]]), {}
    yield "TernaryDense", SEQUENCES, each(use_bias=[False]), {"units": 4}
    sizes = {"input_dim": 7, "output_dim": 2}
    yield "ReversibleEmbedding", NUMBERS, crossed(tie_weights=BOTH), sizes
    sizes = {"fft_length": 16, "sequence_stride": 8, "num_mel_bins": 4}
    yield "MelSpectrogram", floats(2, 64), each(power_to_db=[False], window=["hamming"]), sizes
    modes = each(mode=["psd", "real", "imag", "stft"], padding=["same"], expand_dims=[True])
    yield "STFTSpectrogram", floats(2, 64, 1), modes, {"frame_length": 16}


def _changed(cls, x):
    """Makes a layer that is built with random weights, and then quantised or given adapters."""

    def make(mode=None, rank=None, **options):
        (layer := cls(**options)).build(x.shape)
        for weight in layer.weights:
            weight.assign(np.random.default_rng(0).normal(size=weight.shape))
        if mode:
            layer.quantize(mode)
        if rank:
            layer.enable_lora(rank)
        return layer

    return make


def families():
    found = layers.families(keras)
    for name, inputs, variants, common in _tables():
        if cls := getattr(keras.layers, name, None):
            found[name] = of_layer(cls, inputs, variants, **common)
    grids = {"x": SEQUENCES, "image": GRIDS[2]}
    found["others"] = of_calls(grids, _OTHERS, L=keras.layers)
    found["ops"] = of_calls(grids, _OPERATIONS, ops=keras.ops)
    for name, (x, common) in _ADAPTABLE.items():
        make = _changed(getattr(keras.layers, name), x)
        found[f"{name}/lora"] = of_layer(make, x, [{"rank": 2}, {"lora_rank": 2}], **common)
        for mode in () if name == "Conv2D" else ("int8", "int4", "float8"):
            if not (mode == "float8" and "Embedding" in name):
                found[f"{name}/{mode}"] = of_layer(make, x, [{"mode": mode}], **common)
                both = [{"mode": mode, "rank": 2}]
                found[f"{name}/{mode}/lora"] = of_layer(make, x, both, **common)
    return found
