"""What both workers do. Each has a working folder of its own, and shares the one above."""

import dataclasses
import json
import os
import random
import signal
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import usage

import kerchive
from golden import RELEASES
from golden import workers as golden
from training import fits
from zoo.base import FLAVOUR, IS_KERAS3, keras, layers

X, Y = fits.X[:40], fits.Y[:40]


def network(is_plain=False):
    stack = [layers.Dense(8, "tanh", name="wide")]
    if not is_plain:
        stack += [layers.BatchNormalization(name="norm"), layers.Dropout(0.25, name="drop")]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2, name="head")], name="net")
    model.compile("adam", "mse", metrics=["mae"])
    return model


def local_array(variable):
    """This process's part of a variable, read without the others."""
    value = variable.value if IS_KERAS3 else variable
    if FLAVOUR == "jax":
        value = value.addressable_data(0)
    elif FLAVOUR == "torch":
        value = (value.to_local() if hasattr(value, "to_local") else value).detach().numpy()
    else:
        value = getattr(value, "_values", [value])[0].numpy()
    return np.asarray(value)


def local(variable):
    return local_array(variable).tolist()


def state_of(model):
    return [local(variable) for variable in (*model.weights, *model.optimizer.variables)]


def outcome_of(action):
    try:
        action()
    except Exception as error:
        return [type(error).__name__, str(error)]
    return None


class Job:
    def __init__(self, rank, layout, scope):
        self.rank, self.layout, self.scope, self.seen = rank, layout, scope, {}

    def note(self, **seen):
        self.seen |= seen
        Path("..", f"seen-{self.rank}.json").write_text(json.dumps(self.seen))

    def model(self):
        fits.seed_everything()
        with self.scope():
            model = network(is_plain=self.layout == "model" and FLAVOUR == "torch")
        random.seed(self.rank)
        if FLAVOUR == "torch" and self.layout == "data":
            import torch

            torch.manual_seed(self.rank)
        return model

    def data(self):
        if FLAVOUR == "jax" or self.layout == "model":
            return kerchive.Batches(X, Y, batch_size=4 if self.layout == "data" else 8)
        if FLAVOUR == "torch":
            return kerchive.Batches(X[self.rank :: 2], Y[self.rank :: 2], batch_size=4)
        return fits.dataset((X, Y))

    def train(self, url, before_step=lambda step: None, **options):
        model, noise = self.model(), fits.Noise()
        if FLAVOUR == "tensorflow":
            return model, self.custom_loop(model, url, before_step, options.get("keep"))
        checkpoint = kerchive.Checkpoint(url, **options)
        hooks = keras.callbacks.LambdaCallback(
            # PyTorch draws from it when DDP is first set up.
            on_train_begin=lambda logs: random.seed(self.rank),
            on_batch_end=lambda batch, logs: before_step(len(noise.drawn)),
        )
        others = [noise, hooks]
        # Only the chief logs, as is usual.
        others[:0] = [keras.callbacks.CSVLogger(f"{Path(url).name}.csv")] * (self.rank == 0)
        history = model.fit(self.data(), epochs=3, verbose=0, callbacks=[*others, checkpoint])
        resumed = checkpoint.resumed and dataclasses.asdict(checkpoint.resumed)
        return model, {"history": history.history, "state": state_of(model), "resumed": resumed}

    def custom_loop(self, model, url, before_step, keep):
        """Keras 3's own `fit` does not work under this strategy."""
        import tensorflow as tf

        with self.scope():
            total, strategy = keras.metrics.Mean(), tf.distribute.get_strategy()
            model.optimizer.build(model.trainable_variables)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
            variables = model.trainable_variables
            model.optimizer.apply(tape.gradient(loss, variables), variables)
            total.update_state(loss)

        take_step = tf.function(lambda x, y: strategy.run(step, (x, y)))
        run, state = kerchive.Run(url, keep=keep), {"total": total, "random": random}
        found = run.restore(model, state=state)
        for number in range(found.step if found else 0, 15):
            rows = random.sample(range(40), 4)
            take_step(X[rows], Y[rows])
            run.save(number + 1, model, state=state, background=True)
            if number + 1 == 7:
                run.wait()
            before_step(number + 1)
        run.wait()
        resumed = found and {"step": found.step, "reasons": list(found.notes)}
        return {"history": float(total.result()), "state": state_of(model), "resumed": resumed}

    def first(self):
        model, whole = self.train("../whole", every_seconds=0.01, keep=None)
        self.note(whole=whole)
        self.save_and_load(model)
        self.fail(model)
        if FLAVOUR in ("jax", "torch"):
            self.share_a_large_model()

        def interrupt(step):
            if step == 7 and FLAVOUR == "tensorflow":
                os.kill(os.getpid(), signal.SIGKILL)
            elif step == 7 and self.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            # Long enough for the workers to consult after every step.
            time.sleep(0.3 * (4 <= step <= 8))

        # In the chief's own folder, which the other does not see.
        self.train("interrupted", interrupt, every_epochs=9)

    def second(self):
        self.note(resumed=self.train("interrupted")[1])
        if golden.LAYOUTS.get(FLAVOUR) == self.layout:
            for release in RELEASES:
                checkpoint = kerchive.Checkpoint(f"../{release.name}", every_epochs=9)
                outcome = golden.fit(self.rank, checkpoint)
                resumed = checkpoint.resumed
                self.note(
                    **{release.name: [resumed.step, resumed.reasons, resumed.confirmed, outcome]}
                )
        if self.rank == 0:
            model = self.model()
            self.note(alone=outcome_of(lambda: kerchive.save(model, "alone.h5", cluster=False)))
            self.note(absent=outcome_of(lambda: kerchive.save(model, "../x.h5", timeout=2)))
        else:
            self.model()
            time.sleep(0.1)
            while "absent" not in Path("../seen-0.json").read_text():
                time.sleep(0.1)

    def save_and_load(self, model):
        report = kerchive.save(model, "../model.h5", state={"rank": self.rank})
        self.note(committed=kerchive.verify("../model.h5").nbytes == report.nbytes)
        future = kerchive.save_async(model, "own.h5", state={"rank": self.rank})
        # Only the chief sees that folder, so it gathers, and its file has no chunks.
        later = future.result()
        self.note(later=(later.tensors, later.writers) == (report.tensors, 1))
        fresh, state = self.model(), {"rank": None}
        restored = kerchive.restore(fresh, "own.h5", state=state)
        self.note(restored=[state_of(fresh), state["rank"], restored.notes])
        with self.scope():
            self.note(loaded=state_of(kerchive.load("../model.h5")))

    def share_a_large_model(self):
        def large():
            # 1,025 columns are uneven halves, which PyTorch allows.
            widths = 2048, 1024 + (FLAVOUR == "torch"), 2048
            stack = (layers.Dense(n, name=f"n{i}_wide") for i, n in enumerate(widths))
            model = keras.Sequential([keras.Input((1024,)), *stack])
            model.compile("adam", "mse")
            model.optimizer.build(model.trainable_variables)
            return model

        def digest(model):
            variables = [*model.weights, *model.optimizer.variables]
            return [zlib.crc32(local_array(variable).tobytes()) for variable in variables]

        keras.utils.set_random_seed(1)
        model, other = large(), large()
        for slot, weight in zip(model.optimizer.variables[2::2], model.weights, strict=True):
            slot.assign(weight.value)
        with usage.measured() as saving:
            report = kerchive.save_async(model, "../large.kerchive").result()
        with usage.measured() as loading:
            copy = kerchive.load("../large.kerchive")
        kerchive.restore(other, "../large.kerchive")
        shares = saving.written / report.nbytes, loading.read / report.nbytes
        same = digest(copy) == digest(other) == digest(model)
        delta = kerchive.save(model, "../delta.kerchive", base="../large.kerchive")
        same &= digest(kerchive.load("../delta.kerchive")) == digest(model)
        self.cast_with_an_overflow_in_one_shard()
        kernel = local_array(model.weights[2])
        self.note(large=[report.writers, *shares, same, delta.nbytes / report.nbytes])
        self.note(kernel=[kernel.shape, zlib.crc32(kernel.tobytes())])

    def cast_with_an_overflow_in_one_shard(self):
        def tiny(dtype):
            return keras.Sequential([keras.Input((2,)), layers.Dense(2, name="wide", dtype=dtype)])

        model, half = tiny("float32"), tiny("float16")
        model.weights[0].assign(np.array([[1, 1e6], [1, 1]], "float32"))
        kerchive.save(model, "../wide.kerchive")
        before = local(half.weights[0])
        report = kerchive.restore(half, "../wide.kerchive", cast=True, strict=False)
        self.note(overflow=[list(report.mismatched), local(half.weights[0]) == before])

    def fail(self, model):
        state = {"odd": threading.Lock() if self.rank else None}
        fresh = self.model()
        before, wanted = state_of(fresh), {"missing": None} if self.rank else {}
        self.note(
            on_worker=outcome_of(lambda: kerchive.save(model, "../x.h5", state=state)),
            on_chief=outcome_of(lambda: kerchive.save(model, "../model.h5", overwrite=False)),
            in_background=outcome_of(kerchive.save_async(model, "../model.h5/x.h5").result),
            other_urls=outcome_of(lambda: kerchive.save(model, f"../x{self.rank}.h5")),
            mismatch=outcome_of(lambda: kerchive.restore(fresh, "../model.h5", state=wanted)),
        )
        self.note(untouched=state_of(fresh) == before)
