"""Other people's models, saved by one process and loaded by another: `... FOLDER save|load`."""

import sys
from pathlib import Path

import keras
import keras_hub
import numpy as np

import kerchive

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(0, 1, (2, 96, 96, 3)).astype("float32")
TEXT = {
    "token_ids": RNG.integers(0, 5000, (2, 12), "int32"),
    "padding_mask": np.ones((2, 12), "int32"),
}
APPLICATIONS = (
    *("MobileNet", "MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "EfficientNetV2B0"),
    *("ResNet50V2", "DenseNet121", "InceptionV3", "InceptionResNetV2", "Xception", "NASNetMobile"),
    *("ConvNeXtTiny", "VGG16"),
)


def application(name):
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(96, 96, 3), include_top=False
    )
    # Statistics from real activations, without which the outputs of a fresh model all but vanish.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(IMAGES, training=True)
    return model


def with_lora(model):
    model.enable_lora(4)
    for weight in model.trainable_weights:
        weight.assign(RNG.normal(0, 0.05, weight.shape))
    return model


def models():
    gpt2 = keras_hub.models.Backbone.from_preset("hf://distilbert/distilgpt2")
    yield "distilgpt2", gpt2
    yield "distilgpt2_lora", with_lora(gpt2)
    yield "resnet18", keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    yield from ((name, application(name)) for name in APPLICATIONS)


def outputs(name, model):
    return keras.ops.convert_to_numpy(model(TEXT if "gpt" in name else IMAGES, training=False))


def main(folder, half):
    if half == "save":
        folder.mkdir(parents=True, exist_ok=True)
        for name, model in models():
            kerchive.save(model, folder / f"{name}.h5", durable=False)
            np.save(folder / f"{name}.npy", outputs(name, model))
        return
    for file in sorted(folder.glob("*.h5")):
        expected = np.load(file.with_suffix(".npy"))
        found = outputs(file.stem, model := kerchive.load(file))
        np.testing.assert_array_equal(found, expected, file.stem)
        assert np.isfinite(found).all() and found.std() > 0, file.stem
        assert any("lora" in weight.path for weight in model.weights) == ("lora" in file.stem)
        print(f"{file.stem}: the same outputs")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
