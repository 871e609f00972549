"""Check all that a file would build before any of it is built."""

import importlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kerchive.architecture import factories
from kerchive.display import printable, table
from kerchive.errors import FormatError, RebuildError, TrustError
from kerchive.frameworks import Framework
from kerchive.introspection import lambdas, origins
from kerchive.introspection.formulas.stored import Formula, Formulas
from kerchive.snapshot import Snapshot
from kerchive.snapshot.records import (
    Architecture,
    Code,
    Import,
    Instance,
    Made,
    Record,
    Symbol,
    references,
    values_of,
)
from kerchive.snapshot.trust_requirements import TrustRequirements
from kerchive.snapshot.values import Fields, Items, Pairs, Ref, Value
from kerchive.state.restore.nested_configs import UNKNOWN_KEY, configs_in, items_of

_MOVED = (
    "For what has moved, trust its new module instead. For what was renamed, pass "
    'custom_objects={"OldName": NewName}.\n'
)


@dataclass(frozen=True)
class Consent:
    """What the caller of `load` allows a file to use."""

    custom_objects: Mapping[str, Any]
    trusted: tuple[str, ...]
    run_code: bool

    def trusts(self, module: str) -> bool:
        """Whether a module is among the trusted ones, or inside one."""
        # Importing a package's __main__ runs the program.
        if module.endswith(".__main__"):
            return module in self.trusted
        return any(module == name or module.startswith(f"{name}.") for name in self.trusted)


def _outline(config: Value) -> dict[str, Any] | None:
    """A config's top level for `Symbols.risk`, with each list emptied and the rest undecoded.

    None if its keys cannot all be known before something is built.
    """
    items = items_of(config)
    if not isinstance(config, Fields | Pairs) or UNKNOWN_KEY in items:
        return None
    return {
        key: [] if isinstance(item, Items) and item.kind in ("list", "tuple") else item
        for key, item in items.items()
    }


class Audit:
    """Resolves every name that a load will use, or raises one error that lists what is lacking."""

    def __init__(
        self, fw: Framework, snapshot: Snapshot, architecture: Architecture, consent: Consent
    ) -> None:
        self._fw = fw
        self._snapshot = snapshot
        self._architecture = architecture
        self._records = architecture.records
        self._consent = consent
        self._needs = TrustRequirements()
        self._failures: dict[str, str] = {}
        self._has_absent_names = False
        self._formulas = Formulas(self._records)
        # The symbols that are live objects; any other is made from its stored code.
        self.resolved: dict[int, Any] = {}

    def run(self, *, compiled: bool) -> "Audit":
        """Fill `resolved`, or raise. `compiled`: the arguments of `compile` will be built too."""
        outside = self._traverse([self._architecture.root], {}, compiled=compiled, in_code=False)
        if self._consent.run_code:
            # Stored code can import what it likes, so the names in it need no trust of their own.
            starts = [n for n, record in outside.items() if self._is_code(n, record)]
            seen = {n: record for n, record in outside.items() if n not in starts}
            self._traverse(starts, seen, compiled=compiled, in_code=True)
        else:
            for record in outside.values():
                self._check_use(record, compiled=compiled)
            for path, layer in self._snapshot.manifest.state.layers.items():
                self._check_configs([layer.build, layer.quantization], path)
        if self._needs:
            raise self._refusal()
        if self._failures:
            raise RebuildError(
                f"{self._snapshot.name} needs code that is not here.\n{table(self._failures)}\n"
                "Install or define it. If it has moved, name its new module in trusted=. If it was "
                'renamed, pass custom_objects={"OldName": NewName}. A file saved with code=True '
                "carries its own code."
            )
        return self

    def replacements(self) -> dict[str, Any]:
        """What the caller has given in place of Keras's own, by full name."""
        symbols = (Symbol(*label.rpartition(".")[::2]) for label in self._consent.custom_objects)
        given = {symbol.label: self._given(symbol) for symbol in symbols if _is_keras(symbol)}
        return {label: found for label, found in given.items() if found is not None}

    def formula(self, index: int | None) -> Formula | None:
        """A record's formula, if it is one and will be evaluated. With consent, most just run."""
        found = self._formulas.at(index)
        if found is None or not self._consent.run_code or found.needs_evaluating:
            return found
        writer = self._snapshot.manifest.writer
        can_run = found.code.source is not None or lambdas.is_this_release(writer.python)
        return None if can_run else found

    def _is_code(self, index: int, record: Record) -> bool:
        """Whether the record's object will be made by running stored code."""
        has_stored_code = isinstance(record, Symbol) and record.code is not None
        return isinstance(record, Code) or (has_stored_code and index not in self.resolved)

    def _traverse(
        self, pending: list[int], seen: dict[int, Record], *, compiled: bool, in_code: bool
    ) -> dict[int, Record]:
        """Check the records that `pending` leads to, and return `seen` with them added.

        Unless `in_code`, it stops at stored code.
        """
        while pending:
            if (index := pending.pop()) in seen:
                continue
            seen[index] = record = self._records[index]
            if isinstance(record, Symbol):
                self._resolve(index, record, in_code=in_code)
                is_needed = index not in self.resolved and (in_code or self.formula(record.code))
                if record.code is not None and is_needed:
                    pending.append(record.code)
            elif formula := self.formula(index):
                pending += formula.references()
            elif isinstance(record, Import):
                for module in (record.module, *record.submodules):
                    if not self._consent.run_code and not self._consent.trusts(module):
                        self._needs.add_module(module, module)
            elif isinstance(record, Code) and not in_code:
                if not self._consent.run_code:
                    self._needs.add_code(f"{record.module}.{record.name}")
            else:
                pending += references(*values_of(record, compiled=compiled))
        return seen

    def _resolve(self, index: int, symbol: Symbol, *, in_code: bool) -> None:
        """Find a symbol's live object, or note the consent or the code that is lacking."""
        found = self._given(symbol) if _is_keras(symbol) else None
        if found is None:
            found = self._fw.symbols.harmless(symbol.module, symbol.name)
        if found is None:
            found = self._given(symbol)
        is_trusted, run_code = self._consent.trusts(symbol.module), self._consent.run_code
        has_stored_code = symbol.code is not None and bool(run_code or self.formula(symbol.code))
        failure = ""
        # A file that may run code could import anything, so it needs no other consent to.
        if found is None and symbol.module and (is_trusted or (run_code and not has_stored_code)):
            found, failure = self._import(symbol, any_origin=run_code)
        if found is None and not _is_keras(symbol) and "<locals>" not in symbol.name:
            found = self._moved(symbol, is_gone=bool(failure))
        if found is not None:
            self.resolved[index] = found
        elif has_stored_code:
            return
        elif failure and symbol.code is None and ("<locals>" not in symbol.name or in_code):
            self._failures[symbol.label] = failure
        elif (
            symbol.module.startswith("keras")
            and self._fw.symbols.lookup(symbol.module, symbol.name) is None
            and _is_keras(symbol)
        ):
            writer = self._snapshot.manifest.writer
            self._failures[symbol.label] = (
                f"is in Keras {writer.keras}, but not in {self._fw.version}"
            )
        else:
            is_here = not failure and origins.may_define(symbol.module, symbol.name)
            self._needs.add_symbol(symbol, importable=is_here)
            self._has_absent_names |= bool(symbol.module) and symbol.code is None and not is_here

    def _moved(self, symbol: Symbol, *, is_gone: bool) -> Any:
        """The one object of the symbol's name in the trusted modules, if it has left its own.

        One of Keras's classic files names no module, and so is always looked up here.
        """
        if not self._consent.trusted or len(self._twins(symbol)) > 1:
            return None
        is_still_there = (
            symbol.module and not is_gone and origins.may_define(symbol.module, symbol.name)
        )
        if is_still_there:
            return None
        named = [
            self._import(Symbol(m, symbol.name), any_origin=False) for m in self._consent.trusted
        ]
        # A package need not export what its modules define.
        inside = [module for module in list(sys.modules) if self._consent.trusts(module)]
        inside = [module for module in inside if symbol.name in vars(sys.modules[module] or object)]
        named += [self._import(Symbol(module, symbol.name), any_origin=False) for module in inside]
        found = [candidate for candidate, _ in named if candidate is not None]
        is_unique = len(set(map(id, found))) == 1
        return found[0] if is_unique or (found and not symbol.module) else None

    def _twins(self, symbol: Symbol) -> set[str]:
        """The file's classes and functions that have the symbol's short name, itself included."""
        short = symbol.name.rpartition(".")[2]
        return {
            r.label
            for r in self._records
            if isinstance(r, Symbol) and r.name.rpartition(".")[2] == short and not _is_keras(r)
        }

    def _given(self, symbol: Symbol) -> Any:
        """What the caller passed or registered under one of the symbol's names."""
        if _is_keras(symbol):
            # Only by its full name, and not where that may mean the user's class of the same name.
            given = self._consent.custom_objects.get(symbol.label)
            return None if given is None or self._twins(symbol) else given
        short = symbol.name.rpartition(".")[2]
        for name in filter(None, (symbol.label, symbol.registered, symbol.name, short)):
            found = self._consent.custom_objects.get(name)
            if found is None:
                found = self._fw.symbols.registered(name)
            if found is None:
                continue
            # Two classes of one name cannot both be the one object that the name stands for.
            is_exact = name in (symbol.label, symbol.registered) or len(self._twins(symbol)) == 1
            if is_exact or f"{origins.module_of(found)}.{found.__qualname__}" == symbol.label:
                return found
        return None

    def _import(self, symbol: Symbol, *, any_origin: bool) -> tuple[Any, str]:
        """A symbol's imported object and "", or None and the reason."""
        if symbol.module.partition(".")[0] in ("keras", "tensorflow"):
            found = self._fw.symbols.lookup(symbol.module, symbol.name)
            if found is not None:
                return found, ""
        try:
            found = origins.follow(importlib.import_module(symbol.module), symbol.name)
        except Exception as error:
            return None, f"cannot be imported ({type(error).__name__}: {error})"
        if found is None:
            return None, "is not defined in its module"
        home = getattr(found, "__module__", None)
        # Otherwise trusting a module would extend to all that it imports, `os` for one.
        is_trusted = isinstance(home, str) and self._consent.trusts(origins.module_of(found))
        if not (any_origin or is_trusted):
            return None, f"is not defined in a trusted module, but in {home}"
        return found, ""

    def _check_use(self, record: Record, *, compiled: bool) -> None:
        """Refuse uses of Keras's own names that do more than compute."""
        values = values_of(record, compiled=compiled)
        classes: set[int | None] = set()
        if isinstance(record, Instance):
            classes = {record.cls, record.base}
            for index in classes - {None}:
                self._check_class(index, _outline(record.config))
        elif isinstance(record, Made) and record.maker == "method":
            self._check_method(record)
            values = values[1:]
        if isinstance(record, Code):
            return
        for index in set(references(*values)) - classes:
            # As a plain value, a class could be called with any arguments.
            self._check_class(index, None)
        self._check_configs(values, "a config")

    def _check_class(self, index: int | None, config: Mapping[str, Any] | None) -> None:
        """Note a need for consent if the record is a class that is risky with this config."""
        cls = self.resolved.get(-1 if index is None else index)
        if isinstance(cls, type) and (risk := self._fw.symbols.risk(cls, config)):
            self._needs.add_code(cls.__name__, risk)

    def _check_method(self, record: Made) -> None:
        """Note a need for consent if the record is a method of Keras's that may do harm."""
        if len(record.args) != 3 or not isinstance(record.args[0], Ref):
            raise FormatError(f"{self._snapshot.name} has a method that belongs to no class.")
        owner, name = self.resolved.get(record.args[0].id), record.args[1]
        if not isinstance(self._records[record.args[0].id], Symbol):
            raise FormatError(f"{self._snapshot.name} has a method that belongs to no class.")
        if self._fw.objects.is_keras(owner) and name not in factories.HARMLESS_METHODS:
            label = f"{getattr(owner, '__name__', owner)}.{name}"
            self._needs.add_code(label, "is a method that may do more than compute")

    def _check_configs(self, values: Iterable[Value], where: str) -> None:
        """Check the configs that Keras's own deserialiser would build, which have no records."""
        for items in configs_in(*values):
            module, name = items.get("module"), items.get("class_name")
            wanted = items.get("config") if name == "function" else name
            found = None
            is_named_once = UNKNOWN_KEY not in items and items.get("registered_name") in (
                None,
                wanted,
            )
            if isinstance(module, str) and isinstance(wanted, str) and is_named_once:
                found = self._fw.symbols.harmless(module, wanted)
            risk = None
            if isinstance(found, type):
                risk = self._fw.symbols.risk(found, _outline(items.get("config")))
            if found is None or risk:
                self._needs.add_code(
                    f"{wanted} in {where}", "would be built by Keras's own deserialiser"
                )

    def _refusal(self) -> TrustError:
        """The error that lists what needs consent, with the arguments that would give it."""
        needs, consent = self._needs, self._consent
        trusted = sorted({*consent.trusted, *needs.trusted})
        arguments = []
        if needs.trusted:
            arguments.append(f"trusted=[{', '.join(map(_quoted, trusted))}]")
        if needs.run_code:
            arguments.append("run_code=True")
        if needs.custom_objects:
            pairs = (
                f"{_quoted(name)}: {name if name.isidentifier() else '...'}"
                for name in needs.custom_objects
            )
            arguments.append(f"custom_objects={{{', '.join(pairs)}}}")
        return TrustError(
            f"{self._snapshot.name} needs your consent. Nothing was built.\n"
            f"{table(dict(sorted(needs.reasons.items())))}\n"
            + (_MOVED if self._has_absent_names else "")
            + f"If you trust the file, pass: {', '.join(arguments)}",
            trusted,
            needs.run_code or consent.run_code,
        )


def _quoted(name: str) -> str:
    """A Python literal that is safe to paste, whatever the file calls the thing."""
    return f'"{name}"' if name.replace(".", "_").isidentifier() else printable(ascii(name), 400)


def _is_keras(symbol: Symbol) -> bool:
    return symbol.module.partition(".")[0] == "keras"
