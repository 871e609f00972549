"""Why a copy of a model may not take the step that the model itself will."""

import inspect
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kerchive.display import printable
from kerchive.frameworks import Framework, generators
from kerchive.frameworks.base.configs import named_parameters
from kerchive.frameworks.kinds import Role
from kerchive.introspection import origins, references, source
from kerchive.snapshot import paths
from kerchive.state import script_state
from kerchive.state.walk import Walk

_STEP_METHODS = ("call", "__call__", "train_step", "compute_loss", "update_step")
_STATEFUL_OPERATIONS = (
    "draws from TensorFlow's stateful random operations, whose state cannot be read. Draw from a "
    "keras.random.SeedGenerator or a tf.random.Generator that the layer holds"
)
_GLOBAL_GENERATORS = {"numpy": np.random.random, "python": random.random}
_TRACED_ONCE = {
    "numpy": "numpy's global generator",
    "python": "python's global generator",
    "held": "a generator of NumPy's or Python's",
}
# What Keras's own layers may be given to call in a step.
_CALLED_SETTINGS = (
    *("function", "activation", "recurrent_activation", "activity_regularizer"),
    *(
        f"{w}_{kind}"
        for w in ("kernel", "bias", "embeddings")
        for kind in ("regularizer", "constraint")
    ),
)
_MOST_FUNCTIONS = 100
# Parts of the names under which Keras and PyTorch draw random numbers.
_DRAWING = re.compile(
    r"(?i)rand|drop|sample|stochastic|normal_?$|uniform|bernoulli|multinomial|poisson|gumbel|rrelu"
)


class StepRandomness:
    """Finds what a training step draws from, in the code of a walk's objects and in its trace."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._fw = walk, walk.fw
        self._models = [n.obj for n in walk.having(Role.LAYER) if self._fw.objects.is_model(n.obj)]
        # For each source of randomness, the name of some code that draws from it.
        self._users: dict[str, str] = {}
        self.has_own_code = False
        self._names_a_draw = False
        self._read_code()

    def _read_code(self) -> None:
        fw, classes, callables = self._fw, set[type](), list[Any]()
        has_distribution, held_generators, noted = False, set[str](), set[int]()
        passed_over = Role.VARIABLE, Role.CONTAINER
        for node in self._walk:
            if node.role in passed_over or node.is_accessor:
                continue
            own = fw.objects.facts(type(node.obj)).user_classes
            has_distribution |= _is_from_tfp(type(node.obj))
            classes.update(c for c in own if not origins.is_framework(c.__module__))
            attributes = fw.objects.user_attributes(node.obj) if own else {}
            held_generators.update(n for n, v in attributes.items() if generators.is_generator(v))
            settings = getattr(node.obj, "__dict__", {})
            held = [*attributes.values(), *(settings[n] for n in _CALLED_SETTINGS if n in settings)]
            for function in _functions_among(fw, held):
                if id(function) not in noted:
                    noted.add(id(function))
                    callables.append(function)
                    self._names_a_draw |= bool(_DRAWING.search(_name_of(function)))
                    self._note(function, printable(node.path) or "the model")
            if _is_function(fw, node.obj):
                callables.append(node.obj)
        for model in self._models:
            loss = (fw.layers.compile_arguments(model) or {}).get("loss")
            losses = loss.values() if isinstance(loss, dict) else [loss]
            callables += loss if isinstance(loss, list | tuple) else losses
        of_callables = (cls for value in callables for cls in type(value).__mro__)
        classes.update(
            cls
            for cls in of_callables
            if origins.is_users(cls.__module__) and not origins.is_framework(cls.__module__)
        )
        samplers = []
        for function, target in references.reached(classes, _STEP_METHODS, callables):
            self.has_own_code = True
            user, names = (
                printable(function.__qualname__),
                source.mentioned_names(function.__code__),
            )
            self._note(target, user)
            self._names_a_draw |= any(map(_DRAWING.search, (*names, _name_of(target))))
            has_distribution |= _is_from_tfp(target)
            if "sample" in names:
                samplers.append(user)
            if "rvs" in names:  # SciPy's distributions
                self._users.setdefault("numpy", user)
            if names & held_generators:
                self._users.setdefault("held", user)
            is_generator = script_state.is_generator(fw, target) and not inspect.ismodule(target)
            saved = self._walk.find(target) if is_generator else None
            if "get_global_generator" in names or (is_generator and saved is None):
                self._users.setdefault("module", user)
            elif saved is not None and saved.path.startswith(paths.SCRIPT):
                self._users.setdefault("script", user)
                if generators.is_generator(target):
                    self._users.setdefault("held", user)
        self.has_own_code |= bool(classes)
        if has_distribution and samplers:
            self._users.setdefault("tensorflow", samplers[0])

    def _note(self, function: Any, user: str) -> None:
        if not callable(function):
            return
        for name, example in _GLOBAL_GENERATORS.items():
            if getattr(function, "__self__", None) is example.__self__:  # type: ignore[attr-defined]
                self._users.setdefault(name, user)
        if isinstance(function, type):
            # Without a seed, an initialiser takes one from Python's generator.
            is_initialiser = issubclass(function, self._fw.objects.keras.initializers.Initializer)
            if is_initialiser and "seed" in named_parameters(function):
                self._users.setdefault("python", user)
            if function.__module__.startswith("tensorflow_text.") and "Random" in function.__name__:
                self._users.setdefault("text", user)
        if any(backend.is_sampler(function) for backend in self._fw.objects.imported_backends()):
            self._users.setdefault("tensorflow", user)

    def _is_eager(self) -> bool:
        """Whether the step's Python code runs at each step, and not once to be traced."""
        flags = (getattr(model, "run_eagerly", False) for model in self._models[:1])
        return self._fw.backend == "torch" or any(flags)

    def generators_to_save(self) -> set[str]:
        """Those of Python's and NumPy's global generators that each step draws from."""
        return self._users.keys() & _GLOBAL_GENERATORS.keys() if self._is_eager() else set()

    def needs_generators(self) -> bool:
        """Whether a step may draw from any of the process's generators that the walk has."""
        nodes = list(self._walk)
        saved = {node.path for node in nodes if node.parent and node.parent.path == paths.RANDOM}
        if self.generators_to_save() or "script" in self._users or (saved and self._names_a_draw):
            return True
        # PyTorch's generator also serves its own modules, and Keras's dropout without a seed.
        return paths.join(paths.RANDOM, "torch") in saved and any(
            self._fw.seeds.is_unseeded(node.obj)
            or type(node.obj).__name__ == "TorchModuleWrapper"
            or type(node.obj).__module__.startswith("torch.nn.modules.")
            for node in nodes
        )

    def reasons(self) -> Iterator[str]:
        """Why the next step cannot be repeated, each with the way out."""
        fw = self._fw
        for node in self._walk.having(Role.LAYER):
            if reason := fw.layers.unsaved_randomness(node.obj):
                yield f"{printable(node.path)} {reason}"
                return
        user = self._users.get("tensorflow")
        if fw.backend == "tensorflow" and self.has_own_code:
            from kerchive.frameworks import tf_steps

            # A trace shows what is really run, also inside libraries.
            verdicts = {tf_steps.traced_step_draws(model) for model in self._models} - {None}
            if verdicts:
                user = (user or "the training step") if any(verdicts) else None
        if user is not None:
            yield f"{user} {_STATEFUL_OPERATIONS}"
        if "text" in self._users:
            yield (
                f"{self._users['text']} draws from TensorFlow Text's random operations, whose "
                "state cannot be read. Prepare the data before fit"
            )
        if "module" in self._users:
            yield (
                f"{self._users['module']} draws from a generator that no layer holds. Make it an "
                "attribute, or pass it in state="
            )
        for name, generator in _TRACED_ONCE.items():
            if name in self._users and not self._is_eager():
                yield (
                    f"{self._users[name]} draws from {generator} only as the step is traced, and "
                    "a copy is traced anew. Draw from a keras.random.SeedGenerator or a "
                    "tf.random.Generator that the layer holds"
                )


def _functions_among(fw: Framework, values: list[Any]) -> Iterator[Any]:
    """The functions among some values, and in those that are short lists or dicts."""
    for value in values:
        if value is None:
            continue
        is_short = isinstance(value, list | tuple | dict) and len(value) <= _MOST_FUNCTIONS
        items = (value.values() if isinstance(value, dict) else value) if is_short else [value]
        yield from (item for item in items if _is_function(fw, item))


def _name_of(value: Any) -> str:
    # A dict whose keys are also its attributes raises a KeyError for one that it lacks.
    return "" if isinstance(value, Mapping) else str(getattr(value, "__name__", ""))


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
