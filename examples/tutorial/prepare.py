"""Make what the tutorial starts from, with no download: photos/ and a pretrained backbone.keras.

`python prepare.py 100` draws 100 pictures of each class, in place of 1,000.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from PIL import Image, ImageDraw

SIZE = 32
CORNERS = {"hexagon": 6, "square": 4, "triangle": 3}


def picture(corners, rng):
    """A bright polygon, turned at random, on dark noise."""
    image = Image.fromarray(rng.integers(90, size=(SIZE, SIZE, 3), dtype="uint8"))
    circle = *rng.integers(13, 20, size=2).tolist(), int(rng.integers(9, 13))
    colour = tuple(rng.integers(130, 256, size=3).tolist())
    ImageDraw.Draw(image).regular_polygon(circle, corners, rng.uniform(0, 360), fill=colour)
    return image


def draw_photos(count, rng):
    for name, corners in CORNERS.items():
        (folder := Path("photos", name)).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture(corners, rng).save(folder / f"{number:04}.png")


def pretrain(count, rng):
    """A small network that has learnt another task: to tell triangles from pentagons."""
    layers = [keras.Input((SIZE, SIZE, 3)), keras.layers.Rescaling(1 / 255)]
    layers += [keras.layers.Conv2D(n, 3, strides=2, activation="relu") for n in (16, 32, 64)]
    backbone = keras.Sequential([*layers, keras.layers.GlobalMaxPooling2D()], name="backbone")
    labels = rng.integers(2, size=count)
    images = np.stack([picture(5 if label else 3, rng) for label in labels])
    model = keras.Sequential([backbone, keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    model.fit(images, labels, epochs=15, verbose=0)
    backbone.save("backbone.keras")


def main(count=1000):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    draw_photos(count, rng)
    pretrain(count, rng)
    print(f"Wrote {count * len(CORNERS)} pictures to photos/, and backbone.keras.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
