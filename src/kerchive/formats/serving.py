"""ONNX and LiteRT: graphs that only predict, which Keras writes and their own runtimes read."""

from kerchive.formats.base import Format, RawFile


class _Graph(Format):
    is_written_by_keras = True
    is_for_serving = True

    def open(self, file: RawFile) -> None:
        """No Keras model can be made of one."""


class Onnx(_Graph):
    """The format of ONNX Runtime."""

    name = "onnx"
    extension = ".onnx"


class LiteRt(_Graph):
    """The format of LiteRT, which was TensorFlow Lite."""

    name = "tflite"
    extension = ".tflite"
