"""A TensorFlow checkpoint, as `save_weights` and `tf.train.Checkpoint` write it."""

from kerchive.legacy.readers.parts import Parts
from kerchive.legacy.readers.stored import KerasContent
from kerchive.legacy.readers.tensorflow import bundle, trackables


def read(parts: Parts, prefix: str) -> KerasContent:
    """The checkpoint whose files' names begin with `prefix`."""
    arrays = bundle.read(parts, prefix, parts.name)
    tracked = trackables.weights(trackables.read(arrays), arrays)
    return KerasContent(
        parts.name, backend="tensorflow", tracked=tracked, kind="TensorFlow checkpoint"
    )
