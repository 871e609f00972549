"""The author's classes and functions that have the name of one of Keras's."""

from typing import Any

from kerchive.legacy.readers.stored import KerasContent

# The first release that had each name. Those of `tf.nn`, such as relu6, are left out, and so are
# swish and mish, which have only ever had one meaning.
_NAMES_SINCE = {
    # tf.keras had these from its start, and the Keras before it never did.
    (2,): """
        AdditiveAttention Attention CategoryEncoding CenterCrop Discretization EinsumDense
        LayerNormalization Normalization RandomContrast RandomCrop RandomFlip RandomRotation
        RandomTranslation RandomZoom Rescaling Resizing
    """,
    (2, 4): "MultiHeadAttention gelu",
    (2, 9): "AdamW RandomBrightness UnitNormalization",
    (2, 11): "Adafactor GroupNormalization",
    (2, 12): "Identity Lion",
    (2, 13): "SpectralNormalization",
    (3,): """
        AdaptiveAveragePooling1D AdaptiveAveragePooling2D AdaptiveAveragePooling3D
        AdaptiveMaxPooling1D AdaptiveMaxPooling2D AdaptiveMaxPooling3D AugMix AutoContrast CTC
        CategoricalGeneralizedCrossEntropy Circle ConcordanceCorrelation
        ContrastLimitedAdaptiveHistogramEqualization CutMix Dice Equalization GroupQueryAttention
        GroupedQueryAttention Lamb MaxNumBoundingBoxes MelSpectrogram MixUp Mosaic MultiOptimizer
        Muon PearsonCorrelation Pipeline RMSNormalization RandAugment RandomColorDegeneration
        RandomColorJitter RandomElasticTransform RandomErasing RandomGaussianBlur RandomGrayscale
        RandomHue RandomInvert RandomPerspective RandomPosterization RandomSaturation
        RandomSharpness RandomShear ReversibleEmbedding STFT STFTSpectrogram ScheduleFreeAdamW
        Solarization SparseCategoricalFocalCrossentropy TernaryDense Tversky
        categorical_generalized_cross_entropy celu circle concordance_correlation ctc dice glu
        hard_shrink hard_silu hard_swish hard_tanh log_sigmoid pearson_correlation soft_shrink
        sparse_categorical_focal_crossentropy sparse_plus sparse_sigmoid sparsemax squareplus stft
        tanh_shrink threshold tversky
    """,
}
_SINCE = {name: since for since, names in _NAMES_SINCE.items() for name in names.split()}

OF_ANY_LAYER = {"name", "trainable", "dtype", "batch_input_shape", "input_dtype"}
# Keras 2 writes all of a layer's settings. These have none, or had none at first.
_WITHOUT_SETTINGS = {
    *("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract"),
    *("Flatten", "GlobalAveragePooling1D", "GlobalMaxPooling1D", "Identity", "Layer"),
    "InputLayer",
}
# For the names that authors use most: a setting that Keras's own class has always had.
_MARKS = {
    "AdditiveAttention": "use_scale",
    "Attention": "use_scale",
    "GroupNormalization": "center",
    "LayerNormalization": "center",
    "MultiHeadAttention": "output_shape",
    "Normalization": "axis",
}


def is_authors(name: str, stored: KerasContent) -> bool:
    """Whether the Keras that wrote a file lacked a name that Keras has today."""
    if stored.keras.startswith("tfjs"):
        return False  # TensorFlow.js has gone on adding names, whatever release it counts as.
    return name in _SINCE and (stored.is_standalone or stored.version < _SINCE[name])


def is_authors_layer(cls: str, config: dict[str, Any], stored: KerasContent) -> bool:
    """Whether Keras 2 would not have written this config for a layer or a model of its own."""
    # TensorFlow.js leaves out the settings that were not given.
    if not (2,) <= stored.version < (3,) or stored.keras.startswith("tfjs"):
        return False
    if cls in _MARKS:
        return _MARKS[cls] not in config
    return cls not in _WITHOUT_SETTINGS and config.keys() <= OF_ANY_LAYER
