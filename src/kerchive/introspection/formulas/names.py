"""The names in libraries that a formula may use, each under one *full name*.

`legacy/stand_ins/` has all those of TensorFlow and of Keras 2's `keras.backend`.
"""

import re

# The modules that stand in for libraries. Files hold these names.
OLD_BACKEND = "kerchive.legacy.stand_ins.backend"
OLD_KERAS = "kerchive.legacy.stand_ins.old_keras"
OLD_TENSORFLOW = "kerchive.legacy.stand_ins.old_tensorflow"
_STOOD_FOR = {OLD_BACKEND: "keras.backend", OLD_KERAS: "keras", OLD_TENSORFLOW: "tensorflow"}

_DTYPES = "bool float16 float32 float64 int8 int16 int32 int64 uint8"
# Up to TensorFlow 1, all of `tf.math` was in `tf` too.
_OF_MATH = (
    "abs acos acosh add add_n argmax argmin asin asinh atan atan2 atanh ceil conj cos cosh cumprod "
    "cumsum divide divide_no_nan equal erf exp expm1 floor floordiv floormod greater greater_equal "
    "imag is_finite is_inf is_nan less less_equal log log1p log_sigmoid logical_and logical_not "
    "logical_or logical_xor maximum minimum mod multiply negative not_equal pow real reciprocal "
    "reduce_all reduce_any reduce_logsumexp reduce_max reduce_mean reduce_min reduce_prod "
    "reduce_sum rint round rsqrt scalar_mul sigmoid sign sin sinh sqrt square squared_difference "
    "subtract tan tanh truediv"
)
_FUNCTIONS = {
    "tensorflow": f"{_OF_MATH} broadcast_to cast clip_by_value complex concat constant "
    "convert_to_tensor depth_to_space div einsum ensure_shape expand_dims eye fill gather identity "
    "matmul norm one_hot ones ones_like pad random_normal random_uniform range rank realdiv repeat "
    "reshape reverse roll shape size slice sort space_to_depth split squeeze stack stop_gradient "
    "tensordot tile to_float to_int32 transpose truncated_normal unstack where zeros zeros_like",
    "tensorflow.math": f"{_OF_MATH} angle l2_normalize log_softmax reduce_std reduce_variance "
    "softmax softplus softsign top_k",
    "tensorflow.nn": "bias_add depth_to_space elu gelu l2_normalize leaky_relu "
    "local_response_normalization log_softmax lrn moments relu relu6 selu sigmoid silu softmax "
    "softplus softsign space_to_depth swish tanh top_k",
    "tensorflow.image": "flip_left_right flip_up_down grayscale_to_rgb per_image_standardization "
    "resize resize_bilinear resize_images resize_nearest_neighbor rgb_to_grayscale",
    "tensorflow.linalg": "band_part einsum l2_normalize matmul matrix_transpose norm tensordot",
    "tensorflow.random": "normal truncated_normal uniform",
    "tensorflow.signal": "dct fft fft2d fftshift frame ifft ifft2d ifftshift inverse_stft irfft "
    "mfccs_from_log_mel_spectrograms overlap_and_add rfft stft",
    "keras.backend": "abs all any arange argmax argmin backend batch_dot batch_flatten bias_add "
    "cast cast_to_floatx clip concatenate constant cos ctc_batch_cost cumprod cumsum dot dropout "
    "dtype elu epsilon equal exp expand_dims eye flatten floatx gather greater greater_equal "
    "hard_sigmoid identity image_data_format int_shape l2_normalize less less_equal log logsumexp "
    "max maximum mean min minimum ndim not_equal one_hot ones ones_like permute_dimensions pow "
    "prod random_normal random_uniform relu repeat repeat_elements reshape resize_images reverse "
    "round shape sigmoid sign sin slice softmax softplus softsign spatial_2d_padding "
    "spatial_3d_padding sqrt square squeeze stack std stop_gradient sum switch tanh "
    "temporal_padding tile transpose truncated_normal var variable zeros zeros_like",
    "numpy": "abs array asarray ceil cos exp float32 float64 floor int32 int64 log log10 log2 "
    "prod sin sqrt",
    "math": "ceil cos exp floor log log10 log2 pow prod sin sqrt",
    "builtins": "abs float int len list max min slice sum tuple",
}
_CONSTANTS = {
    "tensorflow": f"{_DTYPES} bfloat16 complex64 newaxis",
    "tensorflow.image.ResizeMethod": "AREA BICUBIC BILINEAR LANCZOS3 LANCZOS5 NEAREST_NEIGHBOR",
    "numpy": f"{_DTYPES.removeprefix('bool ')} e inf newaxis pi",
    "math": "e inf pi",
    "builtins": "Ellipsis bool float int",
}
FUNCTIONS = frozenset(f"{m}.{name}" for m, names in _FUNCTIONS.items() for name in names.split())
CONSTANTS = frozenset(f"{m}.{name}" for m, names in _CONSTANTS.items() for name in names.split())
# Any file may use these already, as operations, activations and the functions of Lambdas.
_OF_KERAS = re.compile(
    r"keras\.(ops(\.(image|linalg|nn|numpy))?|activations|random)"
    r"\.(?!(get|serialize|deserialize)$)[a-z]\w*"
    r"|keras\.applications\.[a-z]\w*\.preprocess_input"
)
# The other names under which a library, or a part of one, can be imported.
_ALIASES = (
    (re.compile(r"^tensorflow\._api\.v2\b"), "tensorflow"),
    (re.compile(r"^(tf_)?keras(\.api)?(\.(_v2|_tf_keras)\.keras)?\b"), "keras"),
    (re.compile(r"^keras\.backend\.tf\b"), "tensorflow"),
    (re.compile(r"^tensorflow\.compat\.v1\.image\.resize$"), "tensorflow.image.resize_images"),
    # The other functions that we list mean the same in `compat.v1`.
    (re.compile(r"^tensorflow\.compat\.(v2|v1(?!\.where$))\b"), "tensorflow"),
    (re.compile(r"^tensorflow\.keras\b"), "keras"),
)

# What a formula may ask of a tensor, a shape or a dtype.
ATTRIBUTES = frozenset({"shape", "dtype", "ndim", "name", "value", "values", "indices"})
ATTRIBUTES |= {"_keras_shape", "base_dtype"}
METHODS = frozenset({"get_shape", "as_list"})


def full_name(path: str) -> str:
    """The one name of what a dotted path leads to, such as `keras.backend.sum`."""
    for module, library in _STOOD_FOR.items():
        if path == module or path.startswith(f"{module}."):
            path = library + path.removeprefix(module)
    for alias, name in _ALIASES:
        path = alias.sub(name, path)
    return path


def is_function(name: str) -> bool:
    """Whether a formula may call what has this full name."""
    return name in FUNCTIONS or bool(_OF_KERAS.fullmatch(name))


def is_stand_in(path: str) -> bool:
    """Whether a dotted path begins with one of the modules that stand in for libraries."""
    return path.startswith(tuple(_STOOD_FOR))
