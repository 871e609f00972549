"""Train a gradient-accumulation wrapper, save it in mid-cycle, and go on in a fresh process."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits

import kerchive

CYCLE = 4
BATCH = 32


class Accumulating(keras.Model):
    """Updates once in `cycle` batches. It has no get_config, and is not registered."""

    def __init__(self, inner, cycle):
        super().__init__(inputs=inner.input, outputs=inner.output)
        self.cycle = cycle
        self.seen = keras.Variable(0, trainable=False)
        self.sums = [
            keras.Variable(ops.zeros(v.shape), trainable=False) for v in inner.trainable_variables
        ]

    def train_step(self, state, data):
        weights, others, slots, metrics = state
        differentiate = jax.value_and_grad(self.compute_loss_and_updates, has_aux=True)
        (loss, (_, _, others, metrics)), grads = differentiate(
            weights, others, metrics, *data[:2], None, True, slots
        )

        with keras.StatelessScope(
            list(zip(self.non_trainable_variables, others, strict=True))
        ) as scope:
            is_due = self.seen.assign_add(1) % self.cycle == 0
            totals = [held + grad / self.cycle for held, grad in zip(self.sums, grads, strict=True)]
            for held, total in zip(self.sums, totals, strict=True):
                held.assign(ops.where(is_due, 0.0, total))
        others = [scope.get_current_value(v) for v in self.non_trainable_variables]
        weights, slots = jax.lax.cond(
            is_due,
            lambda: self.optimizer.stateless_apply(slots, totals, weights),
            lambda: (weights, slots),
        )
        return {"loss": loss}, (weights, others, slots, metrics)


def digits():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).reshape(-1, 8, 8, 1).astype("float32")
    split = 45 * BATCH
    return (images[:split], labels[:split]), (images[split:], labels[split:])


def build():
    inputs = keras.Input((8, 8, 1))
    x = layers.Conv2D(16, 3, activation="relu")(inputs)
    x = layers.BatchNormalization(momentum=0.9)(x)
    x = layers.Conv2D(32, 3, activation="relu")(x)
    x = layers.Dropout(0.25)(layers.Flatten()(x))
    model = Accumulating(keras.Model(inputs, layers.Dense(10, activation="softmax")(x)), CYCLE)
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return model


def examine(model):
    """Measure the model, then take the step that completes its cycle."""
    (x, y), (x_test, y_test) = digits()
    found = {
        "batches into the cycle": f"{int(model.seen) % CYCLE} of {CYCLE}",
        "test accuracy": f"{np.mean(model.predict(x_test, verbose=0).argmax(1) == y_test):.4f}",
        "loss of the next step": repr(model.train_on_batch(x[:BATCH], y[:BATCH])),
    }
    weights = b"".join(v.numpy().tobytes() for v in model.variables)
    return found | {"weights after it (SHA-256)": hashlib.sha256(weights).hexdigest()[:16]}


def go_on(path):
    started = time.perf_counter()
    model = kerchive.load(path, trusted=["__main__"], generators=True)
    print(json.dumps([time.perf_counter() - started, examine(model)]))


def main(path):
    keras.utils.set_random_seed(0)
    model = build()
    print("Training on scikit-learn's digits...")
    model.fit(*digits()[0], batch_size=BATCH, epochs=7, verbose=0)
    report = kerchive.save(model, path)
    original = examine(model)

    print(f"Saved {report.tensors} tensors to {path.name} in {1000 * report.seconds:.0f} ms.")
    fresh = subprocess.run([sys.executable, __file__, path], stdout=subprocess.PIPE, check=True)
    seconds, loaded = json.loads(fresh.stdout)
    print(f"Loaded it in a fresh process in {1000 * seconds:.0f} ms.\n")
    for row in [("", "original", "loaded"), *((k, original[k], loaded[k]) for k in original)]:
        print("{:<28}{:<24}{}".format(*row))
    if loaded != original:
        sys.exit("\nThe loaded model differs from the original.")
    print("\nThe same, bit for bit.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        go_on(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder, "digits.h5"))
