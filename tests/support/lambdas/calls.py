"""A call of each function that a formula may use, as people write them. `x` is (2, 4, 4, 4)."""

_UNARY = (
    "abs asinh atan ceil conj cos cosh erf exp expm1 floor is_finite is_inf is_nan log_sigmoid "
    "negative real reciprocal rint round sigmoid sign sin sinh softplus softsign square tan tanh"
)
_BINARY = (
    "add atan2 divide divide_no_nan equal floordiv floormod greater greater_equal less less_equal "
    "maximum minimum mod multiply not_equal squared_difference subtract truediv"
)
_REDUCTIONS = "logsumexp max mean min prod std sum variance"
_OF_NN = "elu gelu leaky_relu log_softmax relu relu6 selu silu softmax swish"
_OF_BACKEND = (
    "abs argmax argmin batch_flatten cast_to_floatx cos cumprod cumsum elu exp expand_dims flatten "
    "hard_sigmoid identity l2_normalize ones_like relu round sigmoid sign sin softmax softplus "
    "softsign sqrt square stop_gradient tanh transpose zeros_like"
)
_OTHERS = """
    tf.acos(K.tanh(x) / 2) + tf.asin(K.tanh(x) / 2) + tf.atanh(K.tanh(x) / 2) + tf.acosh(x * x + 2)
    tf.math.log(x * x + 1) + tf.math.log1p(x * x) + tf.math.rsqrt(x * x + 1) + tf.sqrt(x=x * x)
    tf.pow(x, 2) + tf.realdiv(x, 2.0) + tf.scalar_mul(2.0, x) + tf.add_n([x, x]) + 2 ** x
    tf.math.logical_xor(tf.logical_and(x > 0, x < 1), tf.logical_or(x > 2, tf.logical_not(x > -1)))
    [tf.reduce_all(x > -1, 1), tf.reduce_any(x > 1, axis=[1, 2], keepdims=True)]
    [tf.argmax(x, 1), tf.argmin(input=x, axis=-1, output_type=tf.int32), tf.argmax(x, 1) % 2]
    [tf.cumsum(x, 1, exclusive=True), tf.math.cumprod(x, axis=2, reverse=True)]
    [tf.reduce_mean(tf.cast(x * 9, tf.int32), 1), K.mean(K.cast(x * 9, 'int32'), 1)]
    [tf.cast(x * 9, 'int32') // 2, tf.cast(x * 9, np.int32) / 2, tf.cast(x * 9, tf.int32) & 5]
    tf.cast(tf.cast(K.abs(x) * 50, tf.uint8), x.dtype) / 255
    x / tf.sqrt(tf.cast(tf.shape(x)[-1], tf.float32)) * tf.cast(tf.size(x) + tf.rank(x), x.dtype)
    x / K.sqrt(K.cast(K.shape(x)[1], K.floatx())) + K.cast(K.prod(K.shape(x)[1:]), K.dtype(x))
    x[:, :tf.cast(tf.shape(x)[1] / 3, tf.int32)]
    x[:, :K.cast(K.cast(K.shape(x)[1], 'float32') * 0.8, 'int32'), K.shape(x)[2] // 2:]
    K.reshape(x, K.stack([K.shape(x)[0], -1, K.shape(x)[3]]))
    K.reshape(x, K.concatenate([K.shape(x)[:2], [16]]))
    tf.reshape(tensor=x, shape=tf.concat([tf.shape(x)[:1], [-1]], 0), name='flat')
    tf.reshape(x, [-1] + x.shape.as_list()[2:]) + tf.reshape(x, [-1] + list(x.shape[2:]))
    tf.reshape(x, (-1, int(np.prod(x.shape[1:])))) * len(x.shape) * K.ndim(x)
    tf.ensure_shape(x, x.shape[:-1] + [4]) + tf.identity(x) + tf.stop_gradient(x)
    x + tf.broadcast_to(x[:, :1], tf.shape(x)) + tf.ones_like(x) + tf.zeros_like(x)
    x + tf.ones((4,)) + tf.zeros(tf.shape(x)) + tf.fill([4], 2.0) + tf.eye(4)
    x + tf.constant([1.0, 2, 3, 4]) * tf.convert_to_tensor(2.0) + tf.constant(3.0, shape=[4])
    x + tf.range(4, dtype=tf.float32) + K.arange(4, dtype='float32')
    x * K.constant([1, 2, 3, 4]) + K.epsilon()
    (x - np.array([0.1, 0.2, 0.3, 0.4])) / np.asarray([1, 2, 3, 4], dtype='float32')
    np.array([1.0, 2, 3, 4]) * x + np.float32(2) * x + np.float64(0.5) + np.int32(1) + np.int64(1)
    x * np.pi * np.log(2) * np.exp(1) * np.log2(8) * np.log10(5) * np.abs(-1) * np.sqrt(2)
    x * np.ceil(1.5) * np.floor(1.5) * np.cos(1) * np.sin(1) * math.prod([1, 2])
    x * math.sqrt(2) * math.log(3) * math.exp(1) * math.pow(2, 2) * math.log2(3) * math.log10(3)
    x * math.ceil(1.5) * math.floor(1.5) * math.cos(1) * math.sin(1) * math.e
    sum([x, abs(x)]) * max(1, 2) * min(3, 4) * float(x.shape[1]) + x[tuple([slice(None)])]
    tf.clip_by_value(t=x, clip_value_min=-0.5, clip_value_max=0.5) + K.clip(x, 0, 1)
    [tf.concat([x, x], axis=1), tf.stack(values=[x, x], axis=1), K.concatenate([x, x])]
    [tf.nn.space_to_depth(x, 2), tf.compat.v1.depth_to_space(x, block_size=2)]
    [tf.einsum('bijk,bikl->bijl', x, x), tf.matmul(x, x, transpose_b=True), x @ x]
    [tf.tensordot(x, x[0, 0], 1), tf.linalg.band_part(x, 1, 0), tf.linalg.matrix_transpose(x)]
    [tf.expand_dims(x, -1), x[:, tf.newaxis], tf.squeeze(x[:, :1], [1]), K.squeeze(x[:, :1], 1)]
    tf.squeeze(x[:, :1, :, :1])
    [tf.gather(x, [2, 0], axis=-1), tf.gather(x, [1, 0], 1), tf.gather(params=x, indices=1, axis=2)]
    [K.gather(x[0], K.argmax(x[:, 0, 0])), K.one_hot(K.argmax(x), 4), tf.one_hot(K.argmin(x), 4)]
    [tf.norm(x, axis=-1), tf.nn.l2_normalize(x, 1), tf.compat.v1.nn.l2_normalize(x, dim=2)]
    tf.pad(x, [[0, 0], [1, 1], [2, 2], [0, 0]], 'REFLECT')
    tf.pad(tensor=x, paddings=tf.constant([[0, 0], [1, 0], [0, 1], [0, 0]]), constant_values=2)
    [tf.repeat(x, 2, axis=1), tf.tile(x, [1, 2, 1, 1]), tf.roll(x, 1, 2), tf.reverse(x, [1])]
    [tf.slice(x, [0, 1, 0, 0], [-1, 2, -1, -1]), tf.sort(x, direction='DESCENDING')]
    tf.split(x, [1, 3], -1) + tf.unstack(x, axis=1)
    tf.split(value=x, num_or_size_splits=2, axis=2)
    [tf.where(x > 0, x, 0.1 * x), tf.transpose(a=x, perm=[0, 2, 1, 3]), x[..., ::-1]]
    [tf.nn.top_k(x, 2).values, tf.math.top_k(x, k=2)[1], *tf.nn.moments(x, [1, 2], keepdims=True)]
    [tf.nn.bias_add(x, [1.0, 2, 3, 4]), K.bias_add(x, K.constant([1, 2, 3, 4]))]
    [tf.nn.lrn(x, alpha=0.3, beta=0.75), tf.nn.local_response_normalization(x, 1, 2.0, 0.5)]
    [tf.image.flip_left_right(x), tf.image.flip_up_down(x), tf.image.per_image_standardization(x)]
    tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(x[..., :3]))
    tf.image.resize(x, (7, 3)) + tf.image.resize(x, (7, 3), tf.image.ResizeMethod.BICUBIC)
    tf.image.resize(images=x, size=[6, 6], method=tf.image.ResizeMethod.NEAREST_NEIGHBOR)
    tf.compat.v1.image.resize(x, (7, 3))
    tf.compat.v1.image.resize(x, (7, 3), tf.compat.v1.image.ResizeMethod.AREA)
    tf.compat.v1.image.resize_images(x, (7, 5), 1, align_corners=True)
    tf.compat.v1.image.resize_bilinear(x, size=(6, 8), align_corners=True)
    tf.compat.v1.image.resize_nearest_neighbor(x, (K.int_shape(x)[1] * 2, 5))
    [tf.compat.v1.to_float(x > 0), tf.compat.v1.to_int32(x * 9), tf.compat.v1.div(x, 2)]
    tf.compat.v1.reduce_sum(input_tensor=x, reduction_indices=1, keep_dims=True)
    tf.math.angle(tf.signal.ifft2d(tf.signal.fft2d(tf.complex(x, x * x + 1))))
    tf.math.imag(tf.complex(x, 2 * x))
    tf.abs(tf.signal.ifft(tf.signal.fft(tf.complex(x, x))))
    [tf.signal.ifftshift(x, -1), tf.signal.fftshift(x, axes=[1, 2])]
    [tf.signal.irfft(tf.signal.rfft(x)), tf.signal.dct(x), tf.signal.frame(x, 2, 1)]
    [tf.signal.overlap_and_add(x, 2), tf.signal.mfccs_from_log_mel_spectrograms(x)]
    tf.signal.inverse_stft(tf.signal.stft(K.batch_flatten(x), 16, 8), 16, 8)
    x + tf.random.normal(tf.shape(x), 2.0, 1e-7) + tf.random.uniform([4], minval=1, maxval=1.000001)
    x + tf.random.truncated_normal([4], stddev=1e-7) + tf.compat.v1.random_normal([4], stddev=1e-7)
    x + tf.compat.v1.random_uniform([4], 3, 3.000001) + K.random_uniform((4,), 1, 1.000001)
    x + K.random_normal(shape=(K.shape(x)[0], 1, 1, 4), mean=1.0, stddev=1e-7)
    x + K.truncated_normal(K.shape(x), 0.0, 1e-7) + K.dropout(x, 1e-9)
    [K.all(x > -1, 1), K.any(x > 1, 1), K.equal(x, x), K.not_equal(x, 0), K.greater(x, 0)]
    [K.greater_equal(x, 0), K.less(x, 0), K.less_equal(x, 0), K.log(x * x + 1), K.pow(x, 3)]
    [K.logsumexp(x, 1), K.max(x, 1), K.min(x, -1), K.std(x, 2), K.var(x, 1), K.sum(x, (1, 2))]
    [K.maximum(x, 0), K.minimum(x, 0.5), K.switch(x > 0, x, -x), K.stack([x, x], 1)]
    [K.dot(x, x[0, 0]), K.batch_dot(x[:, 0], x[:, 1], (1, 2))]
    K.permute_dimensions(x, (0, 2, 1, 3))
    [K.repeat(x[:, 0, 0], 3), K.repeat_elements(x, 2, 1), K.tile(x, [1, 2, 1, 1]), K.reverse(x, 2)]
    [K.resize_images(x, 2, 3, K.image_data_format()), x * len(K.backend())]
    [K.spatial_2d_padding(x), K.spatial_3d_padding(x[:, None]), K.temporal_padding(x[:, 0])]
    K.ctc_batch_cost(x[:, 0, 0] * 0 + 1, K.softmax(x[:, 0]), ONES * 4, ONES * 2)
    keras.activations.hard_sigmoid(x) + tf.keras.activations.relu(x) + keras.backend.abs(x)
    keras.activations.relu(x, alpha=0.2)
    keras.applications.mobilenet_v2.preprocess_input(x) + x
    tf.keras.applications.vgg16.preprocess_input(x[..., :3])
"""
BODIES = [
    *(f"tf.math.{name}(x)" for name in _UNARY.split()),
    *(f"tf.math.{name}(x, x[:, :1] + 3)" for name in _BINARY.split()),
    *(f"tf.math.reduce_{name}(x, axis=1)" for name in _REDUCTIONS.split()),
    *(f"tf.nn.{name}(x)" for name in _OF_NN.split()),
    *(f"K.{name}(x)" for name in _OF_BACKEND.split()),
    *map(str.strip, _OTHERS.replace("ONES", "K.ones_like(x[:, 0, 0, :1])").strip().splitlines()),
]
