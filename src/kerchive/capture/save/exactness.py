"""Why a copy of a model may not take the step that the model itself will."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerchive.capture.state.walk import Walk
from kerchive.display import printable
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.introspection import origins, references, source

_STEP_METHODS = ("call", "__call__", "train_step", "compute_loss", "update_step")
_STATEFUL_OPERATIONS = (
    "draws from TensorFlow's stateful random operations, whose state cannot be read. Draw from a "
    "keras.random.SeedGenerator or a tf.random.Generator that the layer holds"
)
_GLOBAL_GENERATORS = {"numpy": np.random.random, "python": random.random}


class StepRandomness:
    """Finds what a training step draws from, in the code of a walk's objects and in its trace."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._fw = walk, walk.fw
        self._models = [n.obj for n in walk.having(Role.LAYER) if self._fw.objects.is_model(n.obj)]
        # For "numpy", "python" and "tensorflow": the name of some code that draws from it.
        self._users: dict[str, str] = {}
        self._has_own_code = False
        self._read_code()

    def _read_code(self) -> None:
        fw, classes, callables = self._fw, set[type](), list[Any]()
        has_distribution = False
        for node in self._walk:
            if node.role in (Role.VARIABLE, Role.CONTAINER) or node.is_accessor:
                continue
            own = fw.objects.facts(type(node.obj)).user_classes
            has_distribution |= _is_from_tfp(type(node.obj))
            classes.update(c for c in own if not origins.is_framework(c.__module__))
            held = list(fw.objects.user_attributes(node.obj).values()) if own else []
            held.append(getattr(node.obj, "__dict__", {}).get("function"))
            for function in (value for value in held if _is_function(fw, value)):
                callables.append(function)
                self._note(function, printable(node.path) or "the model")
            if _is_function(fw, node.obj):
                callables.append(node.obj)
        for model in self._models:
            loss = (fw.layers.compile_arguments(model) or {}).get("loss")
            losses = loss.values() if isinstance(loss, dict) else [loss]
            callables += loss if isinstance(loss, list | tuple) else losses
        samplers = []
        for function, target in references.reached(classes, _STEP_METHODS, callables):
            self._has_own_code = True
            self._note(target, printable(function.__qualname__))
            has_distribution |= _is_from_tfp(target)
            if "sample" in source.mentioned_names(function.__code__):
                samplers.append(printable(function.__qualname__))
        self._has_own_code |= bool(classes)
        if has_distribution and samplers:
            self._users.setdefault("tensorflow", samplers[0])

    def _note(self, function: Any, user: str) -> None:
        if not callable(function):
            return
        for name, example in _GLOBAL_GENERATORS.items():
            if getattr(function, "__self__", None) is example.__self__:  # type: ignore[attr-defined]
                self._users.setdefault(name, user)
        if any(backend.is_sampler(function) for backend in self._fw.objects.imported_backends()):
            self._users.setdefault("tensorflow", user)

    def _is_eager(self) -> bool:
        """Whether the step's Python code runs at each step, and not once to be traced."""
        flags = (getattr(model, "run_eagerly", False) for model in self._models[:1])
        return self._fw.backend == "torch" or any(flags)

    def generators_to_save(self) -> set[str]:
        """Those of Python's and NumPy's global generators that each step draws from."""
        return self._users.keys() & _GLOBAL_GENERATORS.keys() if self._is_eager() else set()

    def reasons(self) -> Iterator[str]:
        """Why the next step cannot be repeated, each with the way out."""
        fw = self._fw
        for node in self._walk.having(Role.LAYER):
            if reason := fw.layers.unsaved_randomness(node.obj):
                yield f"{printable(node.path)} {reason}"
                return
        user = self._users.get("tensorflow")
        if fw.backend == "tensorflow" and self._has_own_code:
            from kerchive.frameworks.fit import tf_graphs

            # A trace shows what is really run, also inside libraries.
            verdicts = {tf_graphs.traced_step_draws(model) for model in self._models} - {None}
            if verdicts:
                user = (user or "the training step") if any(verdicts) else None
        if user is not None:
            yield f"{user} {_STATEFUL_OPERATIONS}"
        for name in sorted(self._users.keys() & _GLOBAL_GENERATORS.keys()):
            if not self._is_eager():
                yield (
                    f"{self._users[name]} draws from {name}'s global generator only as the step is "
                    "traced, and a copy is traced anew. Draw from a keras.random.SeedGenerator or "
                    "a tf.random.Generator that the layer holds"
                )


def _is_function(fw: Framework, value: Any) -> bool:
    return callable(value) and fw.objects.role(value) is Role.OTHER


def _is_from_tfp(value: Any) -> bool:
    module = getattr(value, "__module__", None) if isinstance(value, type) else None
    return str(module).startswith("tensorflow_probability.python.")


def optimizer_reasons(walk: Walk) -> Iterator[str]:
    """Why an optimizer's next update cannot be repeated."""
    for node in walk.having(Role.OPTIMIZER):
        if reason := walk.fw.optimizers.unsaved_state(node.obj):
            yield f"{printable(node.path)} {reason}"
