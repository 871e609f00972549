"""Record classes, functions and modules: by name, and with their code where it is wanted."""

import ast
import base64
import builtins
import contextlib
import copy
import marshal
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kerchive.architecture.recording import literals
from kerchive.display import printable, size
from kerchive.introspection import named_parts, origins, references, source
from kerchive.introspection.assignments import closure_of
from kerchive.introspection.references import Uses
from kerchive.snapshot import paths
from kerchive.snapshot.codec import CannotRecord
from kerchive.snapshot.records import SHARED, Code, Import, Instance, Made, Symbol, values_of
from kerchive.snapshot.values import Array, Fields, Items, Ref, Tagged, Value, descend

if TYPE_CHECKING:
    from kerchive.architecture.recording.recorder import Recorder


_SPLIT = (
    "{} may change {}, which a lambda reads. A loaded lambda has its own copy, and sees no such "
    "change, unless you save with code=True and load with run_code=True alone."
)


class CodeRecorder:
    """Records symbols and modules. With `everything`, all the user's come with their code."""

    def __init__(self, recorder: "Recorder", *, everything: bool) -> None:
        self._recorder = recorder
        self._table = recorder.table
        self._everything = everything
        self._storing = everything
        # Installed packages count as the user's own once the model has a class from them.
        self._model_packages: set[str] = set()
        # How all the code so far uses each value that it may share, by the value's id.
        self._shared_uses: dict[int, Uses] = {}
        # Notes for the report, by the id of what each is about.
        self.redefined: dict[int, str] = {}
        self.notes: dict[int | str, str] = {}

    @contextlib.contextmanager
    def storing_source(self) -> Iterator[None]:
        """Within the block, store the code of the user's symbols."""
        previous, self._storing = self._storing, True
        try:
            yield
        finally:
            self._storing = previous

    def _is_wanted(self, module: str) -> bool:
        """Whether the code of a module's symbols is to be stored now."""
        is_users = module.partition(".")[0] in self._model_packages or origins.is_users(module)
        return self._storing and is_users

    def goes_by_name(self, obj: Any, *, has_recipe: bool) -> bool:
        """Whether an object is recorded as a symbol, and not by a recipe or its attributes."""
        if isinstance(obj, type | types.FunctionType):
            return not has_recipe
        if not callable(obj) or origins.importable_name(obj) is None:
            return False
        # A decorated function, such as a tf.function: its source comes through its recipe.
        return not (has_recipe and self._is_wanted(obj.__module__))

    def symbol(self, obj: Any, where: str, *, is_of_backend: bool = False) -> Ref:
        """Record a class or a function by name, and with its code if that is wanted or needed.

        `is_of_backend` is for a library that extends a back end, and never counts as the user's.
        """
        if (known := self._table.find(id(obj))) is not None:
            return known
        fw = self._recorder.fw
        index = self._table.reserve(id(obj), obj)
        if (own := fw.symbols.name_of(obj)) is not None:
            return self._table.put(index, Symbol(*own))
        module, importable = origins.module_of(obj), origins.importable_name(obj)
        name = importable or obj.__qualname__
        is_class = isinstance(obj, type)
        is_users_class = is_class and not is_of_backend and not origins.is_framework(module)
        if is_users_class and self._everything and fw.objects.facts(obj).base is not None:
            self._model_packages.add(module.partition(".")[0])
        if name.endswith("<lambda>"):
            return self._table.put(index, self._function(obj, where))
        if origins.is_redefined(obj):
            note = (
                f"{printable(name)} has been defined again since the model was made, and a load "
                "will use the new definition. If that is not wanted, save with code=True and load "
                "with run_code=True alone; otherwise build the model again."
            )
            self._table.remember(self.redefined, id(obj), note)
        symbol = Symbol(module, name, fw.symbols.registered_name(obj))
        is_only_way = origins.is_from_stored_code(obj) or not (is_class or importable)
        if isinstance(obj, type | types.FunctionType) and (is_only_way or self._is_wanted(module)):
            try:
                symbol.code = self._table.attempt(self._definition, obj, where)
            except CannotRecord:
                if is_only_way or self._everything:
                    raise
        return self._table.put(index, symbol)

    def _definition(self, obj: Any, where: str) -> int:
        """Record the code of a class or a function, and return that record's index."""
        if isinstance(obj, type) and _is_bare_namedtuple(obj):
            fields: Any = obj._fields, list(obj._field_defaults.values())  # type: ignore[attr-defined]
            arguments = [origins.module_of(obj), obj.__name__, *fields]
            return self._recorder.made(object(), "namedtuple_class", arguments, where).id
        index = self._table.reserve(("code", id(obj)), obj)
        code = self._class(obj, where) if isinstance(obj, type) else self._function(obj, where)
        return self._table.put(index, code).id

    def _function(self, function: types.FunctionType, where: str) -> Code:
        """A function's source or bytecode, with the globals, closure and defaults that it uses."""
        code = Code("function", origins.module_of(function), function.__qualname__)
        code.source = source.function_source(function)
        if code.source is None:
            code.bytecode = base64.b64encode(marshal.dumps(function.__code__)).decode()
        mentioned = source.mentioned_names(function.__code__)
        uses = references.uses_by_name(function.__code__)
        code.globals = self._scope(source.globals_of(function), mentioned, uses, where)
        code.closure = self._scope(closure_of(function), mentioned, uses, where)
        defaults = {
            name: self._encoded(name, value, value, f"{where}/defaults")
            for name, value in named_parts.defaults(function, self._is_in_model).items()
        }
        keywords = {name: defaults.pop(name) for name in function.__kwdefaults__ or ()}
        code.defaults = Items("tuple", list(defaults.values())) if defaults else None
        code.keyword_defaults = Fields(keywords) if keywords else None
        return code

    def _class(self, cls: type, where: str) -> Code:
        """A class's source, changed to stand alone, with the globals that it uses."""
        definition = source.class_definition(cls)
        if definition is None:
            raise CannotRecord(
                where,
                f"is a {cls.__qualname__}, whose source cannot be found or has been edited since "
                "it was imported, so code=True cannot store it",
            )
        scope = source.scope_of(cls)
        definition = copy.deepcopy(definition)
        # Registering would put the stored class in the way of the installed one, process-wide.
        definition.decorator_list = [
            d
            for d in definition.decorator_list
            if "register_keras_serializable" not in ast.unparse(d)
        ]
        for position, base in enumerate(definition.bases):
            # The names may be local to a function that has returned, or since given to the class.
            names = {node.id for node in ast.walk(base) if isinstance(node, ast.Name)}
            if cls.__name__ in names or not names <= scope.keys() | vars(builtins).keys():
                scope[name := f"_base_{position}"] = cls.__bases__[position]
                definition.bases[position] = ast.Name(name, ast.Load())
        literals.redact(definition, self._recorder.redactor, where)
        text = ast.unparse(definition)
        try:
            compiled = source.compile_source(text, "<check>")
        except SyntaxError as error:
            raise CannotRecord(
                where, f"is a {cls.__qualname__}, which cannot stand alone: {error.msg}"
            ) from error
        absent = source.names_needed_to_define(compiled) - scope.keys() - vars(builtins).keys()
        if absent:
            raise CannotRecord(
                where,
                f"is a {cls.__qualname__}, whose definition uses the local name {min(absent)}",
            )
        names = set(source.global_names(compiled)) - {cls.__name__, "__name__"}
        used = {name: value for name, value in scope.items() if name in names}
        uses = references.uses_by_name(compiled)
        stored = self._scope(used, source.mentioned_names(compiled), uses, where)
        return Code("class", origins.module_of(cls), cls.__qualname__, text, globals=stored)

    def _scope(
        self,
        values: dict[str, Any],
        mentioned: frozenset[str],
        uses: Mapping[str, Uses],
        where: str,
    ) -> dict[str, Value]:
        """Encode the parts of `values` that code `uses`. `mentioned` is all that it names."""
        scope: dict[str, Value] = {}
        with self.storing_source():
            for name, value in values.items():
                path = paths.join(where, paths.escape(name))
                if isinstance(value, types.ModuleType):
                    scope[name] = self.module(value, mentioned, uses.get(name), path)
                elif name not in ("__name__", "__builtins__") and name.isidentifier():
                    # A name that is no identifier is an import hook's, and not in the source.
                    scope[name] = self._variable(name, value, uses.get(name), where)
        return scope

    def _variable(self, name: str, value: Any, uses: Uses | None, where: str) -> Value:
        """Encode a global or a closure's variable.

        Data that may change gets one record, with the parts that any of the code names, so that
        each function of a copy goes on seeing what the others write.
        """
        key, table = ("shared", id(value)), self._table
        ref, uses = table.find(key), uses or frozenset({()})
        uses |= self._shared_uses.get(id(value), frozenset())
        part = named_parts.narrowed(value, uses, self._is_in_model)
        may_change = isinstance(value, dict | list | set | deque) or part is not value
        if (ref and not table.is_finished(ref.id)) or not (ref or may_change):
            return self._encoded(name, value, part, where)
        if ref is None or uses != self._shared_uses[id(value)]:
            index = ref.id if ref else table.reserve(key, value)
            table.remember(self._shared_uses, id(value), uses)
            content = Fields({SHARED: self._encoded(name, value, part, where)})
            ref = table.put(index, Made("namespace", ["simple", content]))
        return ref

    def note_split_globals(self) -> None:
        """Note each global that a lambda has a copy of, and that a class's method edits."""
        objects = self._table.objects
        functions = (f for f in objects if isinstance(f, types.FunctionType))
        lambdas = (f for f in functions if f.__name__ == "<lambda>")
        copied = {id(value) for f in lambdas for value in source.globals_of(f).values()}
        classes = (c for c in objects if isinstance(c, type) and origins.is_users(c.__module__))
        for method in (m for cls in classes for m in source.methods_of(cls)) if copied else ():
            edits = references.AN_ITEM in references.written_by(method.__code__)
            for name, value in source.globals_of(method).items() if edits else ():
                if id(value) in copied and isinstance(value, dict | list):
                    self.notes[name] = _SPLIT.format(method.__qualname__, printable(name))

    def _is_in_model(self, value: Any) -> bool:
        """Whether the model holds an object, which its code must then go on sharing."""
        is_container = isinstance(value, dict | tuple)
        return not is_container and self._recorder.walk.find(value) is not None

    def _encoded(self, name: str, value: Any, part: Any, where: str) -> Value:
        """Encode the `part` of a value. Note its arrays and lists, which may be a dataset."""
        with self.storing_source():
            encoded = self._recorder.public_member(
                name, part, paths.join(where, paths.escape(name))
            )
        infos, held = self._recorder.tensors.infos, self._data_in(encoded)
        nbytes = sum(infos[path].nbytes for path in {x.path for x in held if isinstance(x, Array)})
        lists = (x for x in held if isinstance(x, Items) and x.kind in ("list", "set"))
        count = sum(item is not None for each in lists for item in each.items)
        if nbytes or count > 1:
            note = (
                f"The code at {printable(where)} uses {printable(name)}, so the file holds its "
                f"{size(nbytes) if nbytes else f'{count} items'}. If it needs only a part or a "
                "statistic, work that out beforehand."
            )
            self._table.remember(self.notes, id(value), note)
        return encoded

    def _data_in(self, encoded: Value) -> list[Tagged]:
        """All the parts of a value, and of the plain objects in it. Code has notes of its own."""
        parts, seen = list(descend(encoded)), set[int]()
        for part in parts:
            if isinstance(part, Ref) and part.id not in seen:
                seen.add(part.id)
                record = self._table.records[part.id]
                if isinstance(record, Made) or (isinstance(record, Instance) and not record.place):
                    parts += descend(*values_of(record))
        return parts

    def module(
        self, module: types.ModuleType, mentioned: frozenset[str], uses: Uses | None, where: str
    ) -> Ref:
        """Record a module: a library by its name, the user's own by the members that code uses."""
        key = id(module), mentioned, uses
        if (known := self._table.find(key)) is not None:
            return known
        index = self._table.reserve(key, module)
        name = self._recorder.fw.symbols.module_name(module)
        if mentioned and (self._is_wanted(name) or name.startswith(origins.STORED_PACKAGE)):
            members = {
                member: value for member, value in vars(module).items() if member in mentioned
            }
            name = name.removeprefix(f"{origins.STORED_PACKAGE}.")
            # `module.get(key)` calls a function of the module, and names none of its members.
            known_uses = (
                uses if uses and all(s and s[0].kind == "attribute" for s in uses) else None
            )
            inner = {m: named_parts.uses_under(known_uses, m) for m in members if known_uses}
            if known_uses:
                members = {member: value for member, value in members.items() if inner[member]}
            scope = self._scope(members, mentioned, inner, where)
            return self._table.put(index, Code("module", name, name, globals=scope))
        # Our own submodules move between releases, and the public ones need no import.
        submodules = [] if name == "kerchive" else sorted(_submodules(name, mentioned))
        return self._table.put(index, Import(name, submodules))


def _submodules(package: str, mentioned: frozenset[str]) -> Iterator[str]:
    """The submodules that code reaches as attributes, which importing the package may not set."""
    for name in mentioned:
        if (submodule := f"{package}.{name}") in sys.modules:
            yield submodule
            yield from _submodules(submodule, mentioned)


def _is_bare_namedtuple(cls: type) -> bool:
    return cls.__bases__ == (tuple,) and hasattr(cls, "_fields") and not source.methods_of(cls)
