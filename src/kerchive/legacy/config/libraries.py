"""The layers of dead libraries: TensorFlow Addons, keras-contrib and EfficientNet's package.

Most files name such a layer without its library, so its config has to be just the library's too.
"""

from typing import Any

from kerchive.legacy.config import namesakes
from kerchive.legacy.config.ir import Name
from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot.records import STAND_INS

_AFFINE = {"epsilon", "center", "scale"} | {
    f"{weight}_{kind}"
    for weight in ("gamma", "beta")
    for kind in ("initializer", "regularizer", "constraint")
}
_GROUPS = Name("keras.layers", "GroupNormalization")


def layer(
    raw: dict[str, Any], config: dict[str, Any], stored: KerasContent
) -> tuple[Name, dict[str, Any]] | None:
    """The class and the config that compute what a library's layer did. None for any other."""
    package, _, cls = (raw.get("registered_name") or raw["class_name"]).rpartition(">")
    module, keys = raw.get("module") or "", config.keys() - namesakes.OF_ANY_LAYER
    if cls == "FixedDropout" and {"rate"} <= keys <= {"rate", "noise_shape", "seed"}:
        # What it fixed, a None in the noise's shape, works in Keras's own now.
        return Name("keras.layers", "Dropout"), config
    if cls == "LayerNormalization" and keys == _AFFINE:
        # That of keras-layer-normalization, which keras-bert and keras-transformer use.
        return Name("keras.layers", cls), config
    if cls == "InstanceNormalization" and keys == _AFFINE | {"axis"}:
        return Name(STAND_INS, "ContribInstanceNormalization"), config
    is_grouped = cls in ("InstanceNormalization", "GroupNormalization")
    if not (is_grouped and keys == _AFFINE | {"axis", "groups"}):
        return None
    if cls == "InstanceNormalization":
        config = config | {"groups": -1}
    if package == "Addons":
        # Its releases disagree about such an axis.
        return None if config["axis"] < -1 else (_GROUPS, config)
    if module.startswith("keras_contrib") or (not module and stored.version < (2, 3)):
        # Addons had keras-contrib's groups for as long as it did not put its name on its layers.
        return Name(STAND_INS, "ContribGroupNormalization"), config
    # A later copy may be of either library. They agree where the channels are first, or not split.
    is_copy = not module and (cls != _GROUPS.name or namesakes.is_authors(cls, stored))
    return (_GROUPS, config) if is_copy and (config["axis"] == 1 or config["groups"] == 1) else None
