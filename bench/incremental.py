"""The checkpoints of a LoRA run of distilgpt2, whole and incremental. It needs KerasHub."""

import tempfile
import time
from pathlib import Path

import keras
import keras_hub
import numpy as np

import kerchive

backbone = keras_hub.models.GPT2Backbone.from_preset("hf://distilbert/distilgpt2")
backbone.enable_lora(4)
model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
tokens = np.random.default_rng(0).integers(0, 50_000, (1, 16))
batch = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, tokens

with tempfile.TemporaryDirectory() as folder:
    runs = {flag: kerchive.Run(Path(folder, str(flag)), incremental=flag) for flag in (False, True)}
    for step in range(4):
        model.train_on_batch(*batch)
        for flag, run in runs.items():
            started = time.perf_counter()
            future = run.save(step, model, background=True)
            stall = time.perf_counter() - started
            report = future.result()
            print(
                f"step {step}, incremental={flag}: {report.nbytes / 1e6:.1f} MB, "
                f"stall {stall:.2f} s, {report.seconds:.2f} s in all"
            )
    copy = kerchive.load(Path(folder, "True"), trusted=["keras_hub"])
    assert np.array_equal(copy.predict_on_batch(batch[0]), model.predict_on_batch(batch[0]))
