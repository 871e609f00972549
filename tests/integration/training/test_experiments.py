"""No experiment gets another's result, and an unedited script is never refused."""

import argparse
import datetime
import shutil
import time

import numpy as np
import pytest

import kerchive
from kerchive import Checkpoint, Run
from training import fits, stateful
from training.kit import ONE, ONE_OF_EACH, calls, fit, network, said
from zoo.base import assert_same, keras, layers, values

X, Y = fits.X, fits.Y
WITH_TF_DATA = pytest.mark.only("jax", "tensorflow", "tf_keras")


def train(folder, model=None, *data, epochs=1, **options):
    model = model or fits.small()
    checkpoint = Checkpoint(folder, **options.pop("checkpoint", {}))
    model.fit(*(data or (X, Y)), epochs=epochs, verbose=0, callbacks=[checkpoint], **options)
    return checkpoint


def refused(match):
    return pytest.raises(kerchive.MismatchError, match=f"(?s){match}")


@pytest.mark.thorough("tensorflow")
def test_each_seed_is_refused_or_gets_a_run_of_its_own(tmp_path):
    def member(seed, folder=tmp_path, **options):
        keras.utils.set_random_seed(seed)
        model = fits.small()
        checkpoint = train(folder, model, checkpoint=options, validation_data=fits.VALIDATION)
        return values(model.weights), checkpoint

    first = member(0)[0]
    with refused('seed: 0 -> 1.*on_change="new"'):
        member(1)
    for seed in 1, 2, 1:
        weights, checkpoint = member(seed, on_change="new", best=tmp_path / "best.h5")
        assert_same(weights, member(seed, tmp_path.with_name(f"{tmp_path.name}-{seed}"))[0])
        assert_same(values(kerchive.load(checkpoint.run.latest()).weights), weights)
    assert checkpoint.resumed.finished and len(list(tmp_path.glob("run-*/best.h5"))) == 2
    assert_same(values(kerchive.load(tmp_path).weights), first)
    losses = [run.history()["val_loss"] for run in Run(tmp_path).runs().values()]
    assert len(losses) == 3 and losses == sorted(losses)
    assert "3 runs" in Run(tmp_path)._repr_html_()


@ONE_OF_EACH
def test_members_that_follow_one_seed_are_not_one_model(tmp_path):
    keras.utils.set_random_seed(0)
    train(tmp_path)
    with refused("the starting weights of dense"):
        train(tmp_path)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_other_pretrained_weights_are_refused_and_a_new_head_is_not(tmp_path, is_frozen):
    def script(pretrained):
        base = layers.Dense(8, name="base", trainable=not is_frozen)
        model = keras.Sequential([keras.Input((4,)), base, layers.Dense(2)])
        if pretrained:
            kernel = np.random.default_rng(pretrained).normal(size=(4, 8))
            base.set_weights([kernel, np.zeros(8)])
        model.compile("sgd", "mse")
        return train(tmp_path, model).resumed

    script(1)
    assert script(1).finished
    for other in 2, None:
        with refused("the starting weights of base: .*sets no seed"):
            script(other)


class Projection(layers.Layer):
    def build(self, shape):
        self.matrix = self.add_weight(name="matrix", shape=(shape[-1], 4), trainable=False)

    def call(self, x):
        return x @ self.matrix


def image_layers():
    named = "Rotation", "Zoom", "Contrast", "Brightness"
    return [
        *(layers.RandomCrop(4, 4), layers.RandomFlip(), layers.RandomTranslation(0.1, 0.1)),
        *(getattr(layers, f"Random{name}")(0.5) for name in named),
        layers.GaussianNoise(0.1),
    ]


def many_kinds():
    x = inputs = keras.Input((6, 6, 3))
    for layer in *image_layers(), layers.SeparableConv2D(4, 2), layers.Conv2DTranspose(4, 1):
        x = layer(x)
    x = layers.RepeatVector(3)(layers.GlobalMaxPooling2D()(layers.BatchNormalization()(x)))
    x = layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x)
    x = layers.Bidirectional(layers.LSTM(2))(x)
    x = layers.Dense(2)(Projection()(layers.Dense(4, trainable=False)(x)))
    (model := keras.Model(inputs, x)).compile("sgd", "mse")
    return model


@pytest.mark.only("torch", "tf_keras")
@pytest.mark.thorough("tf_keras")
def test_what_an_unseeded_script_draws_is_no_edit(tmp_path):
    for _ in range(2):
        began = {"at": time.time(), "on": datetime.datetime.now().isoformat()}
        images = np.ones((4, 6, 6, 3), "float32")
        checkpoint = train(tmp_path, many_kinds(), images, Y[:4], checkpoint={"metadata": began})
    assert checkpoint.resumed.finished


@ONE_OF_EACH
def test_a_warm_up_and_a_late_seed_are_no_edits(tmp_path):
    def script(epochs):
        stateful.forget_seeds()
        model = keras.Sequential([keras.Input((4,)), layers.Dense(16), layers.Dense(2)])
        model.compile("sgd", "mse")
        keras.utils.set_random_seed(0)
        model.fit(X, Y, epochs=epochs, verbose=0)
        return train(tmp_path, model).resumed

    assert script(1) is None and script(1).finished
    with refused("has been trained"):
        script(2)


@ONE_OF_EACH
def test_rows_may_be_shuffled_but_not_split_or_labelled_anew(tmp_path):
    def script(folder, seed, epochs=1, labels=None, **options):
        order = np.random.default_rng(seed).permutation(len(X))
        y = Y[order if labels is None else labels]
        return train(tmp_path / folder, None, X[order], y, epochs=epochs, **options).resumed

    script("all", 0)
    line = str(script("all", 1, epochs=2))
    assert "no progress is lost" in line and "the order of the data's rows" in line
    with refused(r"the data \(y\): float32 \(44, 2\) -> other content"):
        script("all", 1, epochs=3, labels=np.arange(len(X)))
    script("split", 0, validation_split=0.25)
    with refused("would now validate. Give the split a seed"):
        script("split", 1, epochs=2, validation_split=0.25)


@ONE
def test_a_few_rows_of_a_large_array_are_an_edit_also_in_a_global(tmp_path):
    scope = {"__name__": "__main__", "Rows": stateful.Rows, "LARGE": np.zeros((300_000, 4))}
    exec("class Source(Rows):\n def changed(self, x): return x + LARGE[:1]", scope)
    train(tmp_path, None, scope["Source"]())
    scope["LARGE"][123_456, 1] = 1
    with refused("the data .*LARGE"):
        train(tmp_path, None, scope["Source"]())


class FromFiles(stateful.Rows):
    def __init__(self, folder, files):
        super().__init__()
        self.folder, self.files, self.log = str(folder), files, str(folder.parent / "log.txt")

    def changed(self, x):
        with open(self.log, "a") as log:
            log.write("loaded")
        return x


def table(folder):
    return pytest.importorskip("pandas").DataFrame({"label": 1, "file": sorted(names(folder))})


def names(folder):
    return [file.name for file in sorted(folder.iterdir())]


def listed(folder):
    import tensorflow as tf

    files = tf.data.Dataset.list_files(f"{folder}/*")
    return files.map(
        lambda file: (X[:2] + tf.cast(tf.size(tf.io.read_file(file)), "float32"), Y[:2])
    )


SOURCES = {
    "paths": lambda folder: FromFiles(folder, sorted(folder.iterdir())),
    "names": lambda folder: FromFiles(folder, names(folder)),
    "pairs": lambda folder: FromFiles(folder, [(str(folder / name), 0) for name in names(folder)]),
    "table": lambda folder: FromFiles(folder, table(folder)),
}


@pytest.mark.parametrize(
    "source",
    [
        *(pytest.param(make, id=name, marks=ONE) for name, make in SOURCES.items()),
        pytest.param(listed, marks=pytest.mark.only("tensorflow")),
    ],
)
@pytest.mark.parametrize("count", [3, 40])
def test_new_content_in_a_named_file_is_an_edit_and_a_new_folder_is_not(tmp_path, source, count):
    (folder := tmp_path / "data").mkdir()
    (tmp_path / "log.txt").touch()
    for number in range(count):
        (folder / f"{number}.bin").write_bytes(bytes(100))
    train(tmp_path / "run", None, source(folder))
    folder = shutil.move(folder, tmp_path / "moved")
    assert train(tmp_path / "run", None, source(folder)).resumed.finished
    (folder / "2.bin").write_bytes(bytes(99) + b"1")
    with refused("the files that the data names"):
        train(tmp_path / "run", None, source(folder))


@ONE
def test_another_folder_of_masks_is_an_edit(tmp_path):
    def source(masks):
        found = FromFiles(tmp_path / "images", ["0.bin", "1.bin"])
        found.masks = str(tmp_path / masks)
        return found

    for folder in "images", "masks", "better":
        (tmp_path / folder).mkdir()
        for name in "0.bin", "1.bin":
            (tmp_path / folder / name).write_text(folder)
    train(tmp_path / "run", None, source("masks"))
    with refused("the files that the data names"):
        train(tmp_path / "run", None, source("better"))


@WITH_TF_DATA
def test_a_folder_of_images_with_its_defaults_resumes_and_a_new_label_is_an_edit(tmp_path):
    import tensorflow as tf

    def script(epochs):
        data = keras.utils.image_dataset_from_directory(tmp_path / "images", image_size=(2, 2))
        model = keras.Sequential([keras.Input((2, 2, 3)), layers.Flatten(), layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1e-6), "mse")
        return train(tmp_path / "run", model, data, epochs=epochs).resumed

    for number in range(16):
        image = tf.io.encode_png(np.full((2, 2, 3), number, "uint8"))
        tf.io.write_file(f"{tmp_path}/images/{number % 2}/{number}.png", image)
    script(1)
    line = str(script(2))
    assert "no progress is lost" in line and "the function that reads the folder" in line
    (tmp_path / "images/0/0.png").rename(tmp_path / "images/1/0.png")
    with refused(r"the data \(x, array 1 of from_tensor_slices\)"):
        script(2)


@ONE_OF_EACH
@pytest.mark.parametrize(
    ("edit", "change"),
    [
        (("x * SCALE", "x + SCALE"), r"inner\(\): inner -> other code"),
        (("SCALE = 2", "SCALE = 3"), "inner.SCALE: 2 -> 3"),
        (("inner(x) - 1", "inner(x) - 2"), r"Own.part\(\)"),
        (("SHIFT = 1", "SHIFT = 0"), "Own.call.SHIFT: 1 -> 0"),
        (("'gain': 1.5", "'gain': 2.5"), "Own.call.CONFIG.net.gain: 1.5 -> 2.5"),
        (("bias = 1", "bias = 2"), "Own.call.Options.bias: 1 -> 2"),
    ],
)
@pytest.mark.thorough("tf_keras")
def test_the_functions_that_call_uses_are_compared(tmp_path, edit, change):
    code = """if True:
        SCALE = 2
        SHIFT = 1
        CONFIG = {'net': {'gain': 1.5}, 'unused': 1}
        class Options:
            bias = 1
        def inner(x):
            return x * SCALE
        def unused():
            return 1
        class Own(layers.Layer):
            def part(self, x):
                return inner(x) - 1
            def call(self, x):
                return self.part(x) * CONFIG['net']['gain'] + SHIFT + Options.bias
    """

    def script(text):
        exec(text, scope := {"__name__": "__main__", "layers": layers})
        model = keras.Sequential([keras.Input((4,)), scope["Own"](), layers.Dense(2)])
        model.compile("sgd", "mse")
        return train(tmp_path, model).resumed

    script(code)
    assert script(code.replace("return 1", "return 2").replace("': 1}", "': 2}")).finished
    with refused(change):
        script(code.replace(*edit))


@ONE
@pytest.mark.parametrize(
    "callback",
    [
        "calls.LearningRateScheduler(lambda epoch: args.rate)",
        "Setting()",
    ],
)
def test_a_rate_that_a_callback_takes_from_the_arguments_is_compared(tmp_path, callback):
    code = """if True:
        class Setting(calls.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                self.model.optimizer.learning_rate.assign(args.rate)
    """

    def script(**given):
        scope = {"__name__": "__main__", "calls": calls, "args": argparse.Namespace(**given)}
        exec(code, scope)
        fit(network(), eval(callback, scope), Checkpoint(tmp_path), epochs=1)

    script(rate=0.1, job=1)
    script(rate=0.1, job=2)
    with refused("args.rate: 0.1 -> 0.2"):
        script(rate=0.2, job=2)


@pytest.mark.only("tensorflow")
def test_a_shuffles_seed_is_an_edit_and_the_rounding_of_adapt_is_not(tmp_path):
    def script(seed, error=0.0):
        scaling = layers.Normalization(mean=X.mean(0) * (1 + error), variance=X.var(0))
        scaling.build((None, 4))
        data = fits.dataset(seed=seed).map(lambda x, y: (scaling(x), y))
        return train(tmp_path, None, data).resumed

    script(1)
    assert script(1, error=1e-6).finished
    with refused(r"shuffle seed\): \[1\] -> \[2\]"):
        script(2)
    with refused("the function of map"):
        script(1, error=0.1)


@ONE_OF_EACH
def test_another_optimizer_is_named_and_may_take_over_the_weights(tmp_path):
    fit(network(), Checkpoint(tmp_path), epochs=1)
    with refused('optimizer: Adam -> SGD.*pass on_change="warn"'):
        fit(network("sgd"), Checkpoint(tmp_path), epochs=2)
    with said():
        fit(model := network("sgd"), Checkpoint(tmp_path, on_change="warn"), epochs=2)
    assert (int(model.optimizer.iterations), Run(tmp_path).latest().step) == (6, 12)


@ONE
def test_a_run_says_when_its_best_epoch_is_gone(tmp_path):
    def rising(epoch, logs):
        logs["val_loss"] = abs(epoch - 1.0)

    for name, epochs in ("long", 6), ("short", 3):
        scores = calls.LambdaCallback(on_epoch_end=rising)
        fit(network(), scores, Checkpoint(tmp_path / name), epochs=epochs)
    with pytest.warns(kerchive.CheckpointWarning, match="was 0, after epoch 2, .* not kept"):
        assert Run(tmp_path / "long").best().epoch == 4
    with said() as warned:
        assert Run(tmp_path / "short").best().epoch == 2
    assert warned == []
    with said():
        assert Run(tmp_path).best().url.endswith("short/step-000000012.h5")
    assert "2, not kept" in Run(tmp_path)._repr_html_()


@ONE
@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, [4, 6, 10, 12]), ({"filename": "{epoch}.h5"}, [6, 12]), ({"every_epochs": 1}, [6, 12])],
)
def test_a_long_epoch_is_saved_in_between(tmp_path, monkeypatch, options, steps):
    class Slow(calls.Callback):
        def on_train_batch_end(self, batch, logs=None):
            later = time.monotonic() + 160
            monkeypatch.setattr(time, "monotonic", lambda: later)

    checkpoint = Checkpoint(tmp_path, keep=None, background=False, **options)
    fit(network(), Slow(), checkpoint, epochs=2)
    assert checkpoint.run.steps() == steps
