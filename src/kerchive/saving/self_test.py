"""A tiny round trip, made once before the first save with a Keras that is newer than our tests."""

from typing import Any

import numpy as np

from kerchive import threads
from kerchive.display import printable
from kerchive.frameworks import Framework, randomness, releases
from kerchive.saving.snapshot import take

_passed: set[str] = set()


def require_working(fw: Framework) -> None:
    """Raise if this Keras is untested, and a small model does not come back from a snapshot."""
    if fw.name in _passed or not releases.is_untested(fw.objects.keras.__version__):
        return
    problems: list[str] = []

    def run() -> None:
        try:
            problems[:] = _differences(fw)
        except Exception as error:
            problems[:] = [f"{type(error).__name__}: {printable(error, 400)}"]

    # A new Keras may draw where ours do not, or import a library that does.
    states = randomness.of_data()
    # Keras keeps its scopes, its distribution and Keras 3 its counts of names for each thread.
    threads.run(run, "kerchive-self-test")
    randomness.put_for_data(states)
    if problems:
        keras = fw.objects.keras
        what = f"A small model did not survive a round trip: {'; '.join(problems)}."
        raise releases.unsupported(keras.__name__, keras.__version__, what)
    _passed.add(fw.name)


def _small_model(fw: Framework) -> Any:
    """A model with other values in every variable. It draws no random number, and takes no name."""
    keras = fw.objects.keras
    inputs = outputs = keras.Input((2,), name="kerchive_input")
    for layer in (
        keras.layers.Dense(2, "tanh", kernel_initializer="zeros", name="kerchive_dense"),
        keras.layers.BatchNormalization(epsilon=0.5, trainable=False, name="kerchive_norm"),
        keras.layers.Dropout(0.5, seed=1, name="kerchive_dropout"),
    ):
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs, name="kerchive_model")
    model.compile(keras.optimizers.Adam(beta_1=0.5), "mae")
    model.optimizer.build(model.trainable_variables)
    for number, variable in enumerate(_variables(model), 1):
        value = number / 8 if "float" in str(variable.dtype) else number
        variable.assign(np.full(variable.shape, value, fw.variables.spec(variable).dtype))
    return model


def _variables(model: Any) -> list[Any]:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return [*model.weights, *optimizer.variables]


def _observed(fw: Framework, model: Any) -> dict[str, Any]:
    """What Keras's public interface shows of a model."""
    if getattr(model, "optimizer", None) is None:
        return {}
    outputs = model(np.ones((1, 2), "float32"), training=False)
    return {
        "its variables": [fw.variables.read(variable).tolist() for variable in _variables(model)],
        "its predictions": fw.objects.backend.to_numpy(outputs).tolist(),
        "its frozen layers": [layer.trainable for layer in model.layers],
        "its optimizer's settings": model.optimizer.get_config(),
        "its loss": model.loss,
    }


def _differences(fw: Framework) -> list[str]:
    # Only now, as no other save needs them.
    from kerchive.architecture.building import model as loader
    from kerchive.architecture.trust import Consent

    model = _small_model(fw)
    snapshot = take(fw, model, state=None, metadata=None, code=False, architecture=True, version="")
    size = snapshot.manifest.tensor_bytes()
    copy = loader.load(fw, snapshot, Consent({}, (), False), compile=True, stored_bytes=size)
    found = _observed(fw, copy)
    return [
        f"it lost {what}" for what, was in _observed(fw, model).items() if found.get(what) != was
    ]
