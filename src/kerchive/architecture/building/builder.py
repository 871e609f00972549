"""Make objects from the records of an architecture that has passed its audit."""

import functools
import importlib
from typing import Any

from kerchive.architecture import factories
from kerchive.architecture.building import new_attributes, replacements
from kerchive.architecture.building.code import CodeRunner
from kerchive.architecture.building.formulas import Libraries
from kerchive.architecture.trust import Audit
from kerchive.display import printable, source_lines
from kerchive.errors import FormatError, KerchiveError, RebuildError
from kerchive.frameworks import Framework, changed_settings, releases
from kerchive.frameworks.base.configs import without_unknown_unset
from kerchive.frameworks.kinds import STATEFUL, LiveGraph, Role
from kerchive.introspection.formulas.function import FormulaFunction
from kerchive.snapshot import Snapshot, codec, structs
from kerchive.snapshot.records import (
    Attached,
    Code,
    Import,
    Instance,
    Made,
    Node,
    Part,
    Record,
    Symbol,
    Variable,
)
from kerchive.snapshot.values import Ref, Serialized, Value, Wire
from kerchive.state import live_codec
from kerchive.state.edges import EdgeFinder
from kerchive.state.locate import Locator
from kerchive.state.restore.layer_setup import LayerSetup

# What a callable object sets so that it passes for a function, as Keras asks of a loss.
_NAMING = frozenset({*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "__orig_class__"})


class Builder(live_codec.LiveDecoder):
    """Makes each record's object on first use, by decoding the values that refer to it."""

    def __init__(
        self,
        fw: Framework,
        snapshot: Snapshot,
        records: list[Record],
        audit: Audit,
        *,
        compile: bool,
    ) -> None:
        super().__init__(fw, snapshot.tensor)
        self._manifest = snapshot.manifest
        self._name = snapshot.name
        self._records = records
        self._compile = compile
        self._audit = audit
        self._replacements = audit.replacements()
        self._stored_release = releases.numbers(snapshot.manifest.writer.keras)
        self._is_from_newer_keras = self._stored_release > releases.numbers(fw.version)
        self._code = CodeRunner(self.decode, snapshot.manifest.writer.python)
        self._under_way: set[int] = set()
        # Objects whose Keras base has still to be built, which a part of them may need first.
        self._unbuilt: set[int] = set()
        self.built: dict[int, Any] = dict(audit.resolved)
        self.locator = Locator(snapshot.manifest.state)
        self.layer_setup = LayerSetup(fw, snapshot.manifest.state, self.decode)

    def other(self, value: Value) -> Any:
        if isinstance(value, Serialized):
            return self.fw.configs.embed(self.decode(value.value))
        if isinstance(value, Wire):
            return self.get(value.node).outputs[value.index]
        assert isinstance(value, Ref)
        return self.get(value.id)

    def compound(self, kind: str, parts: list[Any]) -> Any:
        # The audit could not see into these. An architecture has records in their place.
        if kind == codec.PACKED or kind in structs.KINDS:
            raise FormatError(f"{self._name} has a {printable(kind)} value in its architecture.")
        return super().compound(kind, parts)

    def get(self, index: int) -> Any:
        """The object of the record at `index`, made now if it has not been."""
        if index in self.built:
            return self.built[index]
        record = self._records[index]
        # A symbol, a method or a part is found afresh, so only the rest can be in a true circle.
        if index in self._under_way and isinstance(record, Instance | Node | Code | Variable):
            raise FormatError(f"In {self._name}, {self._label(record)} is made from itself.")
        self._under_way.add(index)
        try:
            self._make(index, record)
        except (KerchiveError, RecursionError):
            raise
        except Exception as error:
            cause = "If the code has changed since,"
            if self._is_from_newer_keras:
                cause = (
                    f"Upgrade to Keras {printable(self._manifest.writer.keras)}, which wrote it, or"
                )
            raise RebuildError(
                f"Could not rebuild {self._label(record)} from {self._name}: "
                f"{type(error).__name__}: {printable(error, 600)}\n{cause} "
                "build the model yourself and use restore()."
            ) from error
        finally:
            self._under_way.discard(index)
        return self.built[index]

    def check_formulas(self) -> None:
        """Raise an error if a Lambda's formula failed when its layer was called."""
        for index, function in self.built.items():
            if type(function) is FormulaFunction and function.failure:
                code = self._records[index]
                layer = printable(getattr(code, "name", "").removesuffix(".<lambda>"))
                shown = "\n    ".join(source_lines(getattr(code, "source", None) or ""))
                raise RebuildError(
                    f"The Lambda {layer} in {self._name} cannot be computed.\n    {shown}\n"
                    f"{printable(function.failure, 600)}\nPass a function for it under the "
                    f"layer's name: custom_objects={{{layer!r}: ...}}"
                )

    def _label(self, record: Record) -> str:
        """A record as an error message names it."""
        if isinstance(record, Instance):
            name = printable(getattr(self._records[record.cls], "name", "object"))
            return f"the {name}" + (f" at {printable(record.place)}" if record.place else "")
        if isinstance(record, Node):
            return f"a call of {self._label(self._records[record.operation])}"
        return printable(getattr(record, "name", f"a {type(record).__name__.lower()}"))

    def _make(self, index: int, record: Record) -> None:
        """Make one record's object, and put it in `built`."""
        fw, built = self.fw, self.built
        if isinstance(record, Instance) and record.way == "config":
            self._from_config(index, record)
        elif isinstance(record, Instance):
            self._from_attributes(index, record)
        elif isinstance(record, Node):
            args, kwargs = self.decode(record.args) or (), self.decode(record.kwargs) or {}
            operation = self.get(record.operation)
            if record.is_called:
                built[index] = fw.graphs.call(operation, args, kwargs)
            else:
                outputs = self.decode(record.outputs)
                built[index] = fw.graphs.connect(operation, args, kwargs, outputs)
        elif isinstance(record, Variable):
            info = self._manifest.tensors[record.path]
            dtype = self._manifest.state.cast_from.get(record.path, info.dtype)
            built[index] = fw.variables.create(info.shape, dtype, self.decode(record.options))
        elif isinstance(record, Part):
            built[index] = self._part(record)
        elif isinstance(record, Made):
            maker = factories.MAKERS.get(record.maker) or fw.objects.maker(record.maker)
            if maker is None:
                raise FormatError(f"{self._name} uses the unknown maker {printable(record.maker)}.")
            built.setdefault(index, maker(*map(self.decode, record.args)))
        elif isinstance(record, Import):
            for name in (*record.submodules, record.module):
                built[index] = importlib.import_module(self._library(name))
        elif isinstance(record, Code):
            if formula := self._audit.formula(index):
                built[index] = self._code.formula(formula, Libraries(fw, formula, self._library))
            else:
                self._code.run(record, lambda obj: built.__setitem__(index, obj))
        elif isinstance(record, Symbol) and record.code is not None:
            built[index] = self.get(record.code)

    def _library(self, module: str) -> str:
        """The name here of a stored module. Keras 2 is `keras` up to 2.15, then `tf_keras`."""
        package, dot, rest = module.partition(".")
        was_keras2 = package == "keras" and self._stored_release < (2, 16)
        if self.fw.name == "keras2" and (package == "tf_keras" or was_keras2):
            return f"{self.fw.objects.keras.__name__}{dot}{rest}"
        return module

    def _class(self, index: int) -> Any:
        cls = self.get(index)
        if not isinstance(self._records[index], Symbol) or not callable(cls):
            raise FormatError(f"{self._name} has an object whose class is not a class.")
        return cls

    def _arguments(self, value: Value) -> Any:
        return replacements.in_arguments(self.decode(value), self._replacements)

    def _from_config(self, index: int, record: Instance) -> None:
        """Make an object by `from_config`, and build it."""
        fw, cls = self.fw, self._class(record.cls)
        if not isinstance(cls, type) and fw.objects.is_keras(cls):
            raise FormatError(f"{self._name} has an object whose class is a function.")
        config = self._arguments(record.config)
        settings = self.layer_setup.settings(record.place)
        is_users = not fw.objects.is_keras(cls)
        if self._is_from_newer_keras and not is_users and isinstance(cls, type):
            config = without_unknown_unset(cls, config)
        with fw.configs.default_policy(settings.policy if settings and is_users else None):
            self.built[index] = obj = fw.configs.create(cls, config)
            self._build(obj, record)
        self._finish(obj, record)

    def _from_attributes(self, index: int, record: Instance) -> None:
        """Make an object by running only its Keras base's `__init__`, and setting the rest."""
        fw, cls = self.fw, self._class(record.cls)
        base = None if record.base is None else self._class(record.base)
        is_network = base in (fw.graphs.functional, fw.objects.keras.Sequential)
        if is_network and base is fw.graphs.functional:
            # The caller may give the plain class in place of a subclass.
            cls = base if cls is fw.objects.keras.Model else cls
            fw.graphs.make_functional(cls)
        facts = fw.objects.facts(cls)
        if (
            (facts.is_keras and not is_network)
            or not issubclass(cls, base or object)
            or (base is None and facts.base is not None)
        ):
            raise RebuildError(
                f"{printable(cls.__qualname__)} does not have the Keras base class that it had "
                f"when {self._name} was saved. Build the model yourself and use restore()."
            )
        self.built[index] = obj = fw.objects.allocate(cls)
        if is_network:
            graph = None
            if record.graph is not None:
                calls = [self.get(node) for node in record.graph.nodes]
                graph = LiveGraph(
                    self.decode(record.graph.inputs), self.decode(record.graph.outputs), calls
                )
            fw.graphs.initialise(obj, graph, self.decode(record.config))
        elif base is not None:
            config = self._arguments(record.config)
            if fw.name == "keras2" and "fn" in config:
                # Its wrapper of a metric's function would drop that from a subclass's config.
                base.__init__(obj, **config)
            else:
                fw.configs.initialise(obj, base, config)
        # What the user's `build` made is among the attributes; what Keras's makes is not.
        has_own_build = facts.defines("build") or facts.defines("build_from_config")
        if base not in fw.objects.cores and not has_own_build:
            self._unbuilt.add(index)
        self._attach(obj, record.attached)
        if fw.objects.role(obj) is Role.LAYER and index not in self._unbuilt:
            self.layer_setup.finish(obj, record.place, build=False)
        if base not in fw.objects.cores:
            self._unbuilt.discard(index)
            self._build(obj, record)
        if "tracked" in record.internals:
            empty: dict[str, list[Any]] = {name: [] for name in fw.objects.tracked(obj)}
            fw.objects.set_tracked(obj, empty | self.decode(record.internals["tracked"]))
        self._finish(obj, record, attributes_done=True)
        if not facts.is_keras:
            self._add_new_attributes(obj, record)
        if facts.defines("get_config") and fw.objects.role(obj) is Role.LAYER:
            vars(obj)[changed_settings.FROM_ATTRIBUTES] = True

    def _add_new_attributes(self, obj: Any, record: Instance) -> None:
        settings = self.layer_setup.settings(record.place)
        build = None
        if settings is not None and settings.built:
            build = functools.partial(self.fw.layers.build, settings=settings)
        wanted = ("arguments", "parameters", "unset")
        internals = self.fields({k: v for k, v in record.internals.items() if k in wanted})
        label = f"In {self._name}, {self._label(record)}"
        with self.fw.configs.default_policy(settings.policy if settings else None):
            new_attributes.add(self.fw, obj, internals, build, label)

    def _build(self, obj: Any, record: Instance) -> None:
        if record.place is not None and self.fw.objects.role(obj) is Role.LAYER:
            self.layer_setup.finish_tree(obj, record.place, self.locator)

    def _finish(self, obj: Any, record: Instance, *, attributes_done: bool = False) -> None:
        """Give a built object its remaining attributes and internals, and compile it."""
        fw = self.fw
        if not attributes_done:
            self._attach(obj, record.attached)
        internals = {k: self.decode(v) for k, v in record.internals.items() if k != "tracked"}
        if fw.objects.role(obj) is Role.LAYER:
            fw.layers.set_internals(obj, internals)
        elif "no_decay" in internals:
            variables, patterns = internals["no_decay"]
            obj.exclude_from_weight_decay(var_list=variables, var_names=patterns)
        for index in record.parts:
            part = self._records[index]
            if isinstance(part, Part):
                self._attach(self.get(index), part.attached)
                self._compile_again(self.get(index), part.attached)
        self._compile_again(obj, record.attached)

    def _attach(self, obj: Any, attached: Attached | None) -> None:
        if attached is None:
            return
        for name, value in attached.attributes.items():
            self._set(obj, name, self.decode(value))

    def _compile_again(self, obj: Any, attached: Attached | None) -> None:
        if attached is None or not self._compile:
            return
        if attached.compile is not None:
            same_backend = self._manifest.writer.backend == self.fw.backend
            arguments = self._arguments(attached.compile)
            self.fw.layers.compile(obj, arguments, same_backend=same_backend)
        for name, value in attached.compiled_attributes.items():
            self._set(obj, name, self.decode(value))

    def _set(self, obj: Any, name: str, value: Any) -> None:
        """Set a stored attribute, unless it is one that a file may not set."""
        objects = self.fw.objects
        facts, current = objects.facts(type(obj)), objects.every_attribute(obj)
        if name in current and current[name] is value:
            return
        is_keras_own = facts.is_keras and name in facts.core_names | facts.concrete.anywhere
        # On Keras's own classes, such an attribute could undo the checks made on the config.
        is_pythons = name.startswith("__") and (facts.base is not None or name not in _NAMING)
        if is_pythons or (is_keras_own and objects.role(value) not in STATEFUL):
            raise FormatError(
                f"{self._name} sets {printable(name)}, which is Keras's own attribute."
            )
        objects.set_attribute(obj, name, value)

    def _part(self, record: Part) -> Any:
        """The object that its owner has made for itself, found by the stored steps."""
        found = self.get(record.owner)
        if record.owner in self._unbuilt:
            owner = self._records[record.owner]
            assert isinstance(owner, Instance)
            self._build(found, owner)
        edges = EdgeFinder(self.fw)
        for step in record.steps:
            children = {edge.alias or edge.name: edge.child for edge in edges.of(found)}
            if step not in children:
                raise RebuildError(
                    f"A {type(found).__name__} in {self._name} had a part named {printable(step)}, "
                    "but does not make one now. Build the model yourself and use restore()."
                )
            found = children[step]
        return found
