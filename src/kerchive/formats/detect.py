"""Say what a file is, by its first bytes."""

import re
from typing import Literal

from kerchive.errors import FormatError

HEAD_BYTES = 1024
Kind = Literal["hdf5", "zip", "shards", "safetensors"]

_NOT_MODELS = (
    (
        rb"version https?://git-lfs",
        "a git-LFS pointer. Run `git lfs pull` to fetch the file itself",
    ),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*(<!doctype html|<html|<head|<body|<!--)",
        "an HTML page. Download the raw file, and not the page that shows it",
    ),
    (rb"\s*<\?xml", "XML, perhaps a server's error message. Download the file again"),
    (rb"\x80[\x02-\x05]", "a pickle, which kerchive never runs"),
    (rb"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (rb"(?s)....TFL3", "a TensorFlow Lite model, which cannot become a Keras model again"),
    (rb"\x93NUMPY", "a NumPy array. Use numpy.load"),
    (rb"model_checkpoint_path", "the index of a folder of TensorFlow checkpoints"),
)
TF_CHECKPOINT = (
    "{} is a TensorFlow checkpoint, which has no architecture. Build the model "
    "with tf_keras, call its load_weights, and save it with kerchive."
)


def kind_of(head: bytes, name: str) -> Kind | None:
    """None for bytes that are not known. Raises for what is known not to be a model."""
    if b"\x89HDF\r\n\x1a\n" in (head[:8], head[512:520]):
        return "hdf5"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if re.match(rb"(?s).{4}\0{4}\{", head):
        return "safetensors"
    for pattern, what in _NOT_MODELS:
        if re.match(pattern, head):
            raise FormatError(f"{name} is {what}.")
    if re.match(rb"\s*\{", head):
        return "shards"
    if b"_CHECKPOINTABLE_OBJECT_GRAPH" in head or b".ATTRIBUTES/VARIABLE_VALUE" in head:
        raise FormatError(TF_CHECKPOINT.format(name))
    return None
