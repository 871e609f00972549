"""Find out which of a file's stored functions are formulas. Nothing is imported or decoded."""

import contextlib
from dataclasses import dataclass, field

from kerchive.introspection import lambdas
from kerchive.introspection.bytecode import reading
from kerchive.introspection.formulas import names, syntax
from kerchive.introspection.formulas.syntax import NoFormula, Syntax, Use
from kerchive.snapshot.records import Code, Import, Made, Record, Symbol, reachable, references
from kerchive.snapshot.values import Fields, Ref, Serialized, Value, Wire, descend

# The modules that `Code` names for a function from one of Keras's own files. Files hold these.
OF_KERAS2, OF_KERAS3, UNTRANSLATED = "Keras2Lambda", "Keras3Lambda", "UntranslatedLambda"
# The file name of code that was written for Keras 2. A `.keras` file keeps it with the code.
OLD_MARK = "<Keras 2 Lambda>"

# The makers of data, as opposed to objects that do something.
_OF_DATA = ("namespace", "type", "tf.dtype", "tf.shape")
# With the functions that a formula calls, each counted as often as it is called.
_MOST_NODES = 20_000
_MOST_NESTED_CALLS = 4


@dataclass
class Formula:
    """A stored function that only computes, with the meaning of each name that it uses."""

    code: Code
    syntax: Syntax
    # The dotted path of each name that stands for a library, or for a function of one.
    libraries: dict[str, str] = field(default_factory=dict)
    # The other names: data, and functions that are formulas or the caller's own.
    values: dict[str, Value] = field(default_factory=dict)
    size: int = 0

    def path_of(self, use: Use) -> str | None:
        """The dotted path of a use of a library. None for any other use."""
        start = self.libraries.get(use.root)
        return start and ".".join((start, *use.attributes))

    def references(self) -> list[int]:
        """The records that making it takes."""
        return references(*self.values.values(), self.code.defaults, self.code.keyword_defaults)

    @property
    def needs_evaluating(self) -> bool:
        """Whether it would compute something else as a function of Python's."""
        has_tensorflow = any(p.startswith(names.OLD_TENSORFLOW) for p in self.libraries.values())
        return has_tensorflow or self.code.module in (OF_KERAS2, OF_KERAS3)


class Formulas:
    """The formulas among some records."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records
        self._found: dict[int, Formula | None] = {}
        self._depth = 0

    def at(self, index: int | None) -> Formula | None:
        """The formula of a record. None if it is no function, or needs consent."""
        if index is None or not isinstance(code := self._records[index], Code):
            return None
        if index not in self._found and self._depth <= _MOST_NESTED_CALLS:
            # Until it is known, so that a function that calls itself is none.
            self._found[index] = None
            self._depth += 1
            with contextlib.suppress(NoFormula):
                self._found[index] = self._formula(code)
            self._depth -= 1
        return self._found.get(index)

    def _formula(self, code: Code) -> Formula:
        if code.kind != "function" or code.module == UNTRANSLATED:
            raise NoFormula("it is not a function that may be translated")
        formula = Formula(code, parsed := syntax.parse(_source_of(code)), size=parsed.size)
        scope = code.globals | code.closure
        for use in parsed.uses:
            if (path := self._library(use.root, parsed, scope)) is not None:
                formula.libraries[use.root] = path
                check_library_use(use, path)
            else:
                formula.values[use.root] = scope[use.root]
                formula.size += self._size_of_use(use, scope[use.root])
        self._fields_in(code.defaults, code.keyword_defaults)
        if formula.size > _MOST_NODES:
            raise NoFormula("it is too long")
        return formula

    def _record(self, value: Value) -> Record | None:
        return self._records[value.id] if isinstance(value, Ref) else None

    def _library(self, name: str, parsed: Syntax, scope: dict[str, Value]) -> str | None:
        """The dotted path of what a name stands for. None for a value or a function of the user."""
        if name in parsed.imports:
            return parsed.imports[name]
        if name not in scope:
            return f"builtins.{name}"
        record = self._record(scope[name])
        if isinstance(record, Import):
            return record.module
        is_librarys = isinstance(record, Symbol) and record.module and record.code is None
        return record.label if isinstance(record, Symbol) and is_librarys else None

    def _size_of_use(self, use: Use, value: Value) -> int:
        """Check a use of something that is no library's. How many nodes it calls."""
        if use.call is None or use.attributes:
            allowed = names.ATTRIBUTES | self._fields_in(value)
            if use.call is not None or not allowed.issuperset(use.attributes):
                raise NoFormula(f"it uses {use.text}")
            return 0
        record = self._record(value)
        if _is_given(record):
            return 0
        index = record.code if isinstance(record, Symbol) else getattr(value, "id", None)
        if (called := self.at(index)) is None:
            raise NoFormula(f"it calls {use.text}")
        # Each call has a budget of its own, so there must be few.
        return max(called.size, _MOST_NODES // 50)

    def _fields_in(self, *values: Value) -> set[str]:
        """Check that values are plain data. The names by which their parts may be asked for."""
        held = list(values)
        for record in reachable(self._records, references(*values), into_code=False).values():
            if isinstance(record, Made) and record.maker in _OF_DATA:
                held += record.args
            elif not _is_given(record):
                raise NoFormula("it holds an object")
        parts = descend(*held)
        if any(isinstance(part, Serialized | Wire) for part in parts):
            raise NoFormula("it holds an object")
        keys = (key for part in parts if isinstance(part, Fields) for key in part.items)
        return {key for key in keys if not key.startswith("_")}


def _is_given(record: Record | None) -> bool:
    """Whether a record stands for something that only the caller can give."""
    return isinstance(record, Symbol) and not record.module and record.code is None


def check_library_use(use: Use, start: str) -> str:
    """The full name of a use whose root has the dotted path `start`, if a formula may use that."""
    name = names.full_name(".".join((start, *use.attributes)))
    keywords = {keyword.arg for keyword in use.call.keywords} if use.call else set()
    if name.startswith("numpy.") and not keywords <= {"dtype", "axis"}:
        raise NoFormula(f"it gives {use.text} more than a dtype and an axis")
    if names.is_function(name) if use.call else name in names.CONSTANTS:
        return name
    raise NoFormula(f"it {'calls' if use.call else 'uses'} {use.text}, which has no stand-in")


def _source_of(code: Code) -> str:
    if code.source is not None:
        return code.source
    raw = lambdas.decoded(code.bytecode or "")
    found = reading.read(raw)
    # On PyTorch, `x += y` changes the caller's tensor too, which a formula does not.
    if found.obstacle or found.works_in_place or not code.closure.keys() >= set(found.free):
        raise NoFormula("its bytecode cannot be read")
    return found.source
