"""Ways to call `fit`. Run as a program, it resumes those that its arguments name."""

import dataclasses
import json
import random
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import flavours
import kerchive
from training import hidden, stateful
from zoo.base import FLAVOUR, IS_KERAS3, RELEASE, data, keras, layers, values

X, Y = data(44, 4), data(44, 2, seed=1)
VALIDATION = data(12, 4, seed=2), data(12, 2, seed=3)
BATCH = 8
ON_TF = ("tensorflow", "tf_keras")
NOT_TF = ("jax", "torch")
# On an accelerator, JAX's trainer loads a batch before its step.
LOADS_AHEAD = FLAVOUR == "jax" and flavours.HAS_GPU
# The batches that the datasets here have loaded.
LOADED = []


@dataclasses.dataclass
class Fit:
    make: Callable
    # The steps to resume from. An epoch has 6 unless the case says otherwise.
    steps: tuple
    # Words from the reason, if it cannot be exact.
    inexact: str | None


FITS = {}


def fit_case(on=flavours.ALL, steps=(14, 12), inexact=None):
    def register(make):
        if FLAVOUR in on:
            FITS[make.__name__] = Fit(make, steps, inexact)
        return make

    return register


def network(optimizer="adam", dropout=0.25, **options):
    stack = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(dropout)]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2)])
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def batches():
    """Arrays as each Keras can resume them."""
    if IS_KERAS3:
        return {"x": X, "y": Y, "batch_size": BATCH}
    return {"x": kerchive.Batches(X, Y, batch_size=BATCH, seed=3)}


class Noise(keras.callbacks.Callback):
    """Draws from the global generators, and keeps its own counts with no get_state."""

    def __init__(self):
        super().__init__()
        self.begun, self.drawn, self.schedule = 0, [], Counter()

    def on_epoch_begin(self, epoch, logs=None):
        self.begun += 1

    def on_train_batch_end(self, batch, logs=None):
        self.drawn.append(random.random() + np.random.random())
        self.schedule.calls += 1

    def on_epoch_end(self, epoch, logs=None):
        logs["noise"] = sum(self.drawn) + self.begun + self.schedule.calls


class Counter:
    def __init__(self):
        self.calls = 0


@fit_case(steps=(14, 12))
def arrays_and_callbacks():
    calls = keras.callbacks
    others = [
        Noise(),
        calls.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        calls.ReduceLROnPlateau(patience=1, min_delta=0.5, factor=0.5),
        calls.EarlyStopping(patience=3, min_delta=0.5, restore_best_weights=True),
    ]
    return network(), batches() | {"validation_data": VALIDATION, "callbacks": others, "epochs": 9}


@fit_case(steps=(10, 12))
def several_steps_in_an_execution():
    return small(steps_per_execution=4), batches()


@fit_case(steps=(8, 10))
def epochs_shorter_than_the_data():
    options = {"x": X, "y": Y, "batch_size": 4, "shuffle": IS_KERAS3, "steps_per_epoch": 4}
    return small(), options | {"epochs": 5}


@fit_case(steps=(15,))
def moving_average_and_accumulation():
    extra = {"gradient_accumulation_steps": 4} if IS_KERAS3 else {}
    return network(keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5, **extra)), batches()


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(5, "tanh"), layers.Dense(2)

    def call(self, x):
        return self.head(self.hidden(x))


@fit_case(steps=(14,))
def subclass_that_runs_eagerly():
    model = Unbuilt()
    model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    return model, batches()


def small(**options):
    """Quick to trace, for the cases that are about the data."""
    model = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
    model.compile("sgd", "mse", **options)
    return model


class Shuffling(keras.utils.Sequence):
    """As most tutorials write it."""

    def __init__(self, **options):
        super().__init__(**options)
        self.x, self.y = X.copy(), Y.copy()
        self.order = np.arange(len(X))
        self.on_epoch_end()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        LOADED.append(index)
        rows = self.order[index * BATCH :][:BATCH]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class ShufflingInPlace(Shuffling):
    def on_epoch_end(self):
        rows = np.random.permutation(len(X))
        self.x, self.y = self.x[rows], self.y[rows]


class Augmenting(Shuffling):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.random(), y


@fit_case()
def sequence():
    return small(), {"x": Shuffling(), "validation_data": Shuffling()}


@fit_case(steps=(16,))
def sequence_in_order():
    return small(), {"x": ShufflingInPlace(), "shuffle": False}


@fit_case(on=flavours.KERAS3, inexact="upgrade" if RELEASE < (3, 16) else None)
def sequence_with_workers():
    return small(), {"x": Shuffling(workers=2)}


@fit_case(on=NOT_TF, steps=(14,), inexact="seed each batch" if LOADS_AHEAD else None)
def sequence_that_augments():
    return small(), {"x": Augmenting()}


@fit_case(on=ON_TF, steps=(14,), inexact="seed each batch")
def sequence_that_augments_ahead():
    return small(), {"x": Augmenting()}


class Endless(keras.utils.Sequence):
    num_batches = None

    def __getitem__(self, index):
        return data(BATCH, 4, seed=index), Y[:BATCH]


@fit_case(on=flavours.KERAS3, steps=(14,))
def endless_sequence():
    return small(), {"x": Endless(), "steps_per_epoch": 6}


def dataset(arrays=(X, Y), seed=5):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays).shuffle(20, seed=seed).batch(BATCH)


@fit_case(on=("jax", *ON_TF))
def tf_data():
    validation = {"validation_data": dataset(VALIDATION), "validation_steps": 1}
    return small(), {"x": dataset().prefetch(2), **validation}


@fit_case(on=("jax",), steps=(10,))
def tf_data_in_several_steps_an_execution():
    return small(steps_per_execution=2), {"x": dataset(), "validation_data": dataset()}


@fit_case(on=ON_TF)
def repeating_tf_data():
    return small(steps_per_execution=2), {"x": dataset().repeat(), "steps_per_epoch": 4}


@fit_case(on=ON_TF, steps=(3, 14))
def tf_data_of_unknown_length():
    return small(), {"x": dataset().cache().filter(lambda x, y: True)}


@fit_case(on=ON_TF)
def tf_data_that_augments():
    import tensorflow as tf

    return small(), {"x": dataset().map(lambda x, y: (x + tf.random.normal(()), y))}


def with_random_layer(arrays=(X, Y), **options):
    import tensorflow as tf

    layer = layers.RandomBrightness(0.1, value_range=(-9, 9))

    def augment(x, y):
        return layer(x[:, None, :, None], training=True)[:, 0, :, 0], y

    return dataset(arrays).map(augment, **options).prefetch(tf.data.AUTOTUNE)


@fit_case(on=ON_TF)
def tf_data_with_a_random_layer():
    return small(), {"x": with_random_layer(), "validation_data": with_random_layer(VALIDATION)}


@fit_case(on=ON_TF)
def repeating_tf_data_with_a_random_layer():
    return small(), {"x": with_random_layer().repeat(), "steps_per_epoch": 4}


@fit_case(on=ON_TF, steps=(14,), inexact="leave num_parallel_calls out")
def tf_data_that_augments_on_several_threads():
    return small(), {"x": with_random_layer(num_parallel_calls=2)}


def loader(**options):
    import torch

    class Jittered(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            LOADED.append(index)
            x, y = super().__getitem__(index)
            return x + torch.rand(()), y

    samples = Jittered(torch.from_numpy(X), torch.from_numpy(Y))
    return torch.utils.data.DataLoader(samples, BATCH, shuffle=True, **options)


@fit_case(on=NOT_TF, **({"steps": (14,), "inexact": "num_workers=1"} if LOADS_AHEAD else {}))
def data_loader():
    import torch

    torch.manual_seed(0)
    return network(), {"x": loader()}


@fit_case(on=("torch",), steps=(10, 8))
def data_loader_with_workers_and_a_generator():
    import torch

    options = {"num_workers": 2, "generator": torch.Generator().manual_seed(1)}
    return small(), {"x": loader(**options), "steps_per_epoch": 3, "epochs": 5}


@fit_case(on=NOT_TF, steps=(14,), inexact="seed each batch" if LOADS_AHEAD else None)
def augmenters_at_any_depth():
    return small(), {"x": stateful.Augmented()}


@fit_case(on=NOT_TF, steps=(14,), inexact="seed each batch" if LOADS_AHEAD else None)
def random_layer_in_the_data():
    return small(), {"x": stateful.WithRandomLayer()}


@fit_case(on=ON_TF, steps=(14,), inexact="seed each batch")
def augmenters_that_load_ahead():
    return small(), {"x": stateful.Augmented()}


@fit_case(on=("torch",), steps=(14,))
def transform_under_a_loader():
    return small(), {"x": stateful.loader()}


@fit_case(on=("torch", "tf_keras"))
def wrapped_sequence_and_schedules():
    schedules = stateful.Schedule().step, stateful.counting_schedule()
    return small(), {
        "x": stateful.Wrapping(stateful.Reshuffling()),
        # A resume moves the last callback to the front, and the schedules' order matters.
        "callbacks": [
            *map(keras.callbacks.LearningRateScheduler, schedules),
            keras.callbacks.TerminateOnNaN(),
        ],
    }


@fit_case(on=("torch", "tf_keras"))
def callbacks_that_change_the_data_and_their_helpers():
    others = [stateful.Curriculum(pool := stateful.Pool()), stateful.Averaging(small())]
    return small(), {"x": pool, "callbacks": [stateful.Meters(), *others]}


@fit_case(on=("torch",))
def state_on_a_function_and_in_another_module():
    schedules = stateful.schedule_with_an_attribute(), lambda _, rate: stateful.jittered(rate)
    schedulers = [keras.callbacks.LearningRateScheduler(schedule) for schedule in schedules]
    return small(), batches() | {"callbacks": [*schedulers, keras.callbacks.Callback()]}


def add_case(name, make, **options):
    make.__name__ = name.replace(" ", "_").replace(".", "_")
    fit_case(**options)(make)


for place, make_rates in hidden.PLACES.items():
    add_case(
        f"state in {place}",
        lambda make=make_rates: (small(), batches() | {"callbacks": [hidden.Steering(make())]}),
        on=("torch", "tf_keras") if place == "global" else ("torch",),
        steps=(14,),
        inexact=hidden.NAMED.get(place),
    )
for kind in hidden.SAMPLES:
    add_case(f"mining {kind}", lambda kind=kind: (small(), hidden.mining(kind)), on=("torch",))


@fit_case(on=("torch", "jax"))
def global_that_a_layer_reads():
    class Warming(layers.Layer):
        def call(self, x):
            return x * (1 + hidden.count)

    model = keras.Sequential([keras.Input((4,)), Warming(), layers.Dense(2)])
    model.compile("sgd", "mse")
    return model, batches() | {"callbacks": [hidden.Steering(hidden.counting)]}


@fit_case(on=("torch",), steps=(14,), inexact="Queueing.batches.queue changes")
def callback_with_a_queue():
    return small(), batches() | {"callbacks": [stateful.Queueing()]}


@fit_case()
def callback_that_changes_layers():
    options = {"validation_data": VALIDATION, "callbacks": [stateful.Retuning()]}
    return stateful.tunable(), batches() | options


@fit_case(on=("jax", "tf_keras"), steps=(14,))
def callback_that_has_the_step_traced_again():
    return stateful.tunable(), batches() | {"callbacks": [stateful.Retuning(retraces=True)]}


@fit_case(on=("jax", "torch"), steps=(14,), inexact=None if FLAVOUR == "torch" else "compiled")
def callback_that_changes_a_layer_at_each_step():
    return stateful.tunable(), batches() | {"callbacks": [stateful.Annealing()]}


@fit_case(on=("torch",), steps=(14,), inexact="Cycling.rates")
def callback_with_an_iterator():
    return small(), batches() | {"callbacks": [stateful.Cycling()]}


@fit_case(on=("jax", *ON_TF))
def pipelines_that_share_a_shuffle():
    return small(), stateful.split_after_shuffle()


@fit_case(steps=(14,), inexact="generator")
def generator():
    forever = ((X[:BATCH] + n, Y[:BATCH]) for n in range(1000))
    return small(), {"x": forever, "steps_per_epoch": 6}


@fit_case(on=("tf_keras",))
def shuffled_arrays():
    return small(), {"x": X, "y": Y, "batch_size": BATCH}


def seed_everything(seed=0):
    if not IS_KERAS3:
        keras.backend.experimental.enable_tf_random_generator()
    keras.utils.set_random_seed(seed)


def outcome(model, history):
    slots = model.optimizer.variables
    return {
        "variables": [v.tobytes().hex() for v in values([*model.weights, *slots])],
        "history": {name: list(map(float, found)) for name, found in history.history.items()},
        "epochs": history.epoch,
    }


def run(name, checkpoint, *, first=True, **changes):
    seed_everything()
    stateful.seed_globals()
    hidden.reset()
    model, options = FITS[name].make()
    others = options.pop("callbacks", [])
    ours = [checkpoint] if checkpoint else []
    options |= {"callbacks": ours + others if first else others[::-1][:1] + others[:-1] + ours}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        history = model.fit(**{"epochs": 4, "verbose": 0} | options | changes)
    if not IS_KERAS3:
        keras.backend.experimental.disable_tf_random_generator()
    return outcome(model, history)


def main(*folders):
    for folder in map(Path, folders):
        LOADED.clear()
        try:
            checkpoint = kerchive.Checkpoint(folder, every_epochs=100, verbose=False)
            found = run(folder.parent.name, checkpoint, first=False)
            found |= {"resumed": dataclasses.asdict(checkpoint.resumed), "loaded": LOADED}
        except Exception:
            found = {"error": traceback.format_exc()}
        (folder / "outcome.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
