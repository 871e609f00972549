"""The live metric behind a name in Keras's logs, and what it says of its direction."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from kerchive import frameworks


class LiveMetric(NamedTuple):
    """A metric of a model."""

    # The output that it measures. None if that is not known, or if it measures all.
    output: str | None
    # Its own name, without that of the output.
    name: str
    # What Keras 3's callbacks ask it. Keras 2's metrics have none.
    direction: Literal["min", "max"] | None = None
    # The names of Keras's own functions and classes that compute it.
    keras_names: tuple[str, ...] = ()


class LiveMetrics:
    """The metrics of a model, whether or not Keras has built them yet, and any beside it."""

    def __init__(
        self, model: Any = None, beside: Iterable[Any] = (), callbacks: Iterable[Any] = ()
    ) -> None:
        # What the user has told a callback, as in EarlyStopping("val_score", mode="min").
        self._stated = [
            LiveMetric(None, callback.monitor, callback.mode)
            for callback in callbacks
            if hasattr(callback, "monitor") and getattr(callback, "mode", None) in ("min", "max")
        ]
        model, packages = frameworks.unwrapped(model), frameworks.imported()
        self._kinds = tuple(keras.metrics.Metric for keras in packages)
        self._outputs: list[str] = []
        self._is_keras2 = False
        self._metrics = [self._described(None, m) for m in beside if isinstance(m, self._kinds)]
        if isinstance(model, tuple(keras.Model for keras in packages)):
            self._add_those_of(model)

    def _add_those_of(self, model: Any) -> None:
        fw = frameworks.of(model)
        self._is_keras2 = fw.name == "keras2"
        self._outputs = list(getattr(model, "output_names", None) or ())
        arguments = fw.layers.compile_arguments(model) or {}
        given = [
            pair
            for argument in ("metrics", "weighted_metrics")
            for pair in self._by_output(arguments.get(argument))
        ]
        self._outputs += [output for output, _ in given if output is not None]
        known = {id(metric) for _, metric in given}
        # A subclass's own `metrics` may name attributes that only its `compile` sets.
        given += [(None, m) for m in getattr(model, "metrics", ()) if id(m) not in known]
        self._metrics += [self._described(output, metric) for output, metric in given]

    def _by_output(self, given: Any) -> Iterator[tuple[str | None, Any]]:
        """Each metric in an argument of `compile`, with its output if the argument shows that."""
        parts: Iterable[tuple[str | None, Any]] = [(None, given)]
        if isinstance(given, Mapping):
            parts = ((str(output), part) for output, part in given.items())
        elif isinstance(given, list | tuple) and len(given) == len(self._outputs) > 1:
            # Keras 2 applies a flat list to every output. Keras 3 has one entry for each.
            is_flat = not any(isinstance(part, list | tuple) for part in given)
            parts = parts if is_flat and self._is_keras2 else zip(self._outputs, given, strict=True)
        return ((output, metric) for output, part in parts for metric in _flattened(part))

    def _described(self, output: str | None, metric: Any) -> LiveMetric:
        if isinstance(metric, str):
            return LiveMetric(output, metric)
        name = getattr(metric, "name", None) or getattr(metric, "__name__", type(metric).__name__)
        prefixes = [known for known in self._outputs if name.startswith(f"{known}_")]
        if self._is_keras2 and len(set(self._outputs)) > 1 and prefixes:
            # Once it has run, Keras 2 puts the output's name in front of the metric's.
            output = output or max(prefixes, key=len)
            name = name.removeprefix(f"{output}_")
        inner = getattr(metric, "_fn", metric)
        makers = (inner, *type(inner).__mro__, *type(metric).__mro__)
        keras_makers = [maker for maker in makers if _is_keras_own(maker)]
        keras_names = tuple(maker.__name__ for maker in keras_makers)
        is_loss = any(".losses" in maker.__module__ for maker in keras_makers)
        said = getattr(metric, "_direction", None) or ("down" if is_loss else None)
        if said is None:
            return LiveMetric(output, name, None, keras_names)
        return LiveMetric(output, name, "max" if said == "up" else "min", keras_names)

    def logged_as(self, name: str) -> list[LiveMetric]:
        """The metrics that Keras may log under a name, such as `val_head_weighted_auc_1`."""
        if stated := [metric for metric in self._stated if metric.name == name]:
            return stated
        names = (name, name.removeprefix("val_"))
        # Keras adds a number only to tell metrics of one name apart, so an exact name comes first.
        for number in ("", r"_\d+"):
            found = [
                metric
                for metric in self._metrics
                if any(re.fullmatch(self._pattern(metric) + number, n) for n in names)
            ]
            if found:
                return found
        return []

    def _pattern(self, metric: LiveMetric) -> str:
        outputs = self._outputs if metric.output is None else [metric.output]
        prefixes = "".join(f"{re.escape(output)}_|" for output in outputs)
        return f"(?:{prefixes})(?:weighted_)?{re.escape(metric.name)}"


def _flattened(nest: Any) -> Iterator[Any]:
    if isinstance(nest, Mapping | list | tuple):
        for part in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _flattened(part)
    elif nest is not None:
        yield nest


def _is_keras_own(maker: Any) -> bool:
    """Whether it is a class or a function that Keras defines."""
    package = (getattr(maker, "__module__", None) or "").partition(".")[0]
    return package in ("keras", "tf_keras") and hasattr(maker, "__name__")
