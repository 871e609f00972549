"""Kill a training run twice, and see it end as one that was left alone."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def train(folder):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from accumulate import BATCH, build, digits

    import kerchive

    keras.utils.set_random_seed(0)
    model, (training, test) = build(), digits()
    callbacks = [
        kerchive.Checkpoint(folder, every_steps=20),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: print(epoch + 1, flush=True)),
    ]
    history = model.fit(*training, BATCH, 8, verbose=0, validation_data=test, callbacks=callbacks)
    state = b"".join(v.numpy().tobytes() for v in model.variables) + repr(history.history).encode()
    print(hashlib.sha256(state).hexdigest()[:16])


def run(folder, killed_after=None):
    with subprocess.Popen([sys.executable, __file__, folder], stdout=-1, text=True) as process:
        for line in process.stdout:
            if line.strip() == str(killed_after):
                process.kill()
                print(f"Killed after epoch {killed_after}.", flush=True)
                return None
    if process.returncode:
        sys.exit("Training failed.")
    return line.strip()


def main(folder):
    print("Training for 8 epochs, left alone...", flush=True)
    alone = run(folder / "alone")
    print("And again, with SIGKILLs...", flush=True)
    for epoch in (2, 5, None):
        resumed = run(folder / "killed", killed_after=epoch)
    print(f"\nWeights and history (SHA-256): {alone} left alone, {resumed} resumed.")
    if resumed != alone:
        sys.exit("They differ.")
    print("The same, bit for bit.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(name))
