"""The functions of `tf.signal`, and those on complex numbers that go with them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerchive.legacy.stand_ins.sizes import as_tensor, unboxed

# The constant term of each raised-cosine window.
_WINDOWS = {"hann_window": 0.5, "hamming_window": 0.54}


def _complex(real: Any, imag: Any) -> Any:
    parts = [ops.cast(as_tensor(part), "complex64") for part in (real, imag)]
    return parts[0] + parts[1] * ops.convert_to_tensor(np.array(1j, "complex64"))


def _parts(x: Any) -> tuple[Any, Any]:
    return ops.real(x), ops.imag(x)


def _length(fft_length: Any) -> Any:
    found = unboxed(fft_length)
    return found[0] if isinstance(found, list) else found


def _rfft(x: Any, fft_length: Any = None) -> Any:
    return _complex(*ops.rfft(x, _length(fft_length)))


def _irfft(x: Any, fft_length: Any = None) -> Any:
    return ops.irfft(_parts(x), _length(fft_length))


def _inverse(transform: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """An inverse Fourier transform, which is the transform of the conjugate, scaled."""

    def run(x: Any) -> Any:
        real, imag = transform((ops.real(x), -ops.imag(x)))
        size = ops.cast(ops.size(x[(0,) * (len(x.shape) - axes)]), real.dtype)
        return _complex(real / size, -imag / size)

    return run


def _window(name: str, length: int) -> Any:
    if name not in _WINDOWS:
        raise NotImplementedError(f"the window {name} has no stand-in")
    # TensorFlow's periodic window of an odd length is the symmetric one.
    period = max(length - length % 2, 1)
    values = _WINDOWS[name] - (1 - _WINDOWS[name]) * np.cos(2 * np.pi * np.arange(length) / period)
    return as_tensor(values if length > 1 else np.ones(1))


def _frame(
    x: Any,
    frame_length: Any,
    frame_step: Any,
    pad_end: bool = False,
    pad_value: Any = 0,
    axis: int = -1,
) -> Any:
    length, step, axis = unboxed(frame_length), unboxed(frame_step), axis % len(x.shape)
    size = ops.shape(x)[axis]
    count = (size + step - 1) // step if pad_end else (size - length) // step + 1
    if pad_end:
        sides = [(0, length if n == axis else 0) for n in range(len(x.shape))]
        x = ops.pad(x, sides, constant_values=pad_value)
    starts = ops.arange(max(count, 0) if isinstance(count, int) else count) * step
    return ops.take(x, ops.expand_dims(starts, 1) + ops.arange(length), axis)


def _next_power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()


def _stft(
    x: Any,
    frame_length: int,
    frame_step: int,
    fft_length: Any = None,
    window_fn: str | None = "hann_window",
    pad_end: bool = False,
) -> Any:
    frames = _frame(x, frame_length, frame_step, pad_end)
    frames = frames if window_fn is None else frames * _window(window_fn, frame_length)
    return _rfft(frames, fft_length or _next_power_of_two(frame_length))


def _overlap_and_add(x: Any, frame_step: int) -> Any:
    count, length = ops.shape(x)[-2], x.shape[-1]
    outer, pieces = tuple(ops.shape(x)[:-2]), -(-length // frame_step)
    untouched = [(0, 0)] * len(outer)
    x = ops.pad(x, [*untouched, (0, 0), (0, pieces * frame_step - length)])
    # Piece n of each frame lies on the start of the frame that comes n later.
    total = sum(
        ops.pad(
            x[..., n * frame_step : (n + 1) * frame_step], [*untouched, (n, pieces - 1 - n), (0, 0)]
        )
        for n in range(pieces)
    )
    return ops.reshape(total, (*outer, -1))[..., : (count - 1) * frame_step + length]


def _inverse_stft(
    x: Any,
    frame_length: int,
    frame_step: int,
    fft_length: Any = None,
    window_fn: str | None = "hann_window",
) -> Any:
    frames = _irfft(x, fft_length or _next_power_of_two(frame_length))[..., :frame_length]
    lacking = frame_length - frames.shape[-1]
    frames = ops.pad(frames, [*[(0, 0)] * (len(frames.shape) - 1), (0, lacking)])
    frames = frames if window_fn is None else frames * _window(window_fn, frame_length)
    return _overlap_and_add(frames, frame_step)


def _dct(x: Any, type: int = 2, n: Any = None, axis: int = -1, norm: str | None = None) -> Any:
    if type != 2:
        raise NotImplementedError("only the discrete cosine transform of type 2 has a stand-in")
    size = n or x.shape[-1]
    basis = 2 * np.cos(np.pi * np.outer(np.arange(size) + 0.5, np.arange(size)) / size)
    if norm == "ortho":
        basis /= np.sqrt(np.where(np.arange(size) == 0, 4, 2) * size)
    return ops.matmul(x[..., :size], as_tensor(basis[: x.shape[-1]]))


def _shift(direction: int) -> Callable[..., Any]:
    def shift(x: Any, axes: Any = None) -> Any:
        for axis in range(len(x.shape)) if axes is None else np.ravel(axes).tolist():
            x = ops.roll(x, direction * (ops.shape(x)[axis] // 2), axis)
        return x

    return shift


def _imag(x: Any) -> Any:
    return ops.imag(x) if "complex" in str(x.dtype) else ops.zeros_like(x)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": _complex,
    "real": lambda x: ops.real(x),
    "imag": _imag,
    "conj": lambda x: ops.conj(x),
    "angle": lambda x: ops.arctan2(_imag(x), ops.real(x)),
    "fft": lambda x: _complex(*ops.fft(_parts(x))),
    "fft2d": lambda x: _complex(*ops.fft2(_parts(x))),
    "ifft": _inverse(ops.fft, 1),
    "ifft2d": _inverse(ops.fft2, 2),
    "rfft": _rfft,
    "irfft": _irfft,
    "fftshift": _shift(1),
    "ifftshift": _shift(-1),
    "frame": _frame,
    "overlap_and_add": _overlap_and_add,
    "stft": _stft,
    "inverse_stft": _inverse_stft,
    "dct": _dct,
    "mfccs_from_log_mel_spectrograms": lambda x: _dct(x) / float(np.sqrt(2 * x.shape[-1])),
}
