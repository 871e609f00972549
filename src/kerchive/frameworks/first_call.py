"""Have a copy's first `fit` or `evaluate` do what the original's next one would.

Keras builds a model's losses and metrics in its first such call. Until then it does not reset the
metrics, and to build them it reads a batch, which may move a global generator on. So two of a
model's methods are overridden, each for one call.
"""

import functools
from typing import Any

from kerchive import frameworks
from kerchive.frameworks import randomness
from kerchive.frameworks.framework import Framework
from kerchive.frameworks.kinds import StateAccessor

_BUILDERS = ("_maybe_symbolic_build", "_symbolic_build")


def has_run(fw: Framework, model: Any) -> bool:
    """Whether Keras has built a model's losses and metrics, or those of its original."""
    return fw.layers.has_built_training(model) or any(name in vars(model) for name in _BUILDERS)


def prepare(
    fw: Framework,
    model: Any,
    metrics: list[Any],
    generators: list[StateAccessor],
    *,
    original_has_run: bool,
) -> None:
    """Get a compiled model ready, whose `metrics` and `generators` have just been restored."""
    if fw.layers.has_built_training(model):
        return
    if metrics:
        vars(model)["reset_metrics"] = functools.partial(_reset_metrics, model, metrics)
    name = next((name for name in _BUILDERS if hasattr(model, name)), None)
    if name is not None and original_has_run:
        vars(model)[name] = functools.partial(_build_without_drawing, model, name, generators)


def _reset_metrics(model: Any, metrics: list[Any]) -> None:
    vars(model).pop("reset_metrics", None)
    model.reset_metrics()
    for metric in metrics:
        metric.reset_state()


def _build_without_drawing(
    model: Any, name: str, generators: list[StateAccessor], *args: Any, **kwargs: Any
) -> None:
    vars(model).pop(name, None)
    fw = frameworks.of(model)
    states, own = randomness.of_all(fw), [generator.get() for generator in generators]
    getattr(model, name)(*args, **kwargs)
    randomness.put_all(fw, states)
    for generator, state in zip(generators, own, strict=True):
        generator.set(state)
