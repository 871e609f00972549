"""What a script gives to a `fit`, and how that differs from what it gave when a run began."""

import contextlib
import functools
import inspect
import re
import weakref
import zlib
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import msgspec

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.frameworks import Framework, callbacks, generators, settings
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.migrations import digests as older_digests
from kerchive.migrations import training as older
from kerchive.runs import hidden_files
from kerchive.snapshot import paths, structs
from kerchive.snapshot.settings import Table, differences, is_same
from kerchive.state import digests, live_codec
from kerchive.state.branches import Branch
from kerchive.state.tracking import rows
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.finder import MemberFinder
from kerchive.state.tracking.members import Boundary, Kind, Member, RootKind
from kerchive.state.tracking.tracker import Tracker
from kerchive.training import definitions
from kerchive.training.loops import Loop, grain_data
from kerchive.training.loops.loop import pipeline_of
from kerchive.training.renaming import Renaming

# The first part of each setting's key. The data has the names of `Loop.data`.
MODEL, FIT, METADATA, CALLBACKS = "model", "fit", "metadata", "callbacks"
_ANY_ORDER = "/@in any order"
_ABSENT = "absent"
_DEFAULT_BATCH_SIZE = 32
_DATA_NAMES = {"val_x": "validation x", "val_y": "validation y"}

# For objects that a `fit` of this process has used: the texts of what it changed, as it left them.
_left_by_fit: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class SettingChange:
    """One setting that the script now gives another value."""

    key: str
    label: str
    old: str
    new: str
    # Where it lives, if a restore could overwrite it.
    tracker: Tracker | None = None
    path: str = ""

    def __str__(self) -> str:
        return printable(f"{self.label}: {self.old} -> {self.new}", 300)

    def is_in(self, section: str) -> bool:
        return self.key.partition("/")[0] == section


class Script:
    """A script's settings as texts, by keys that are the same in every process."""

    def __init__(self, fw: Framework, loop: Loop, metadata: Any) -> None:
        self._fw = fw
        self._places: dict[str, tuple[Tracker, str]] = {}
        # The names that layers have now, by their keys.
        self._layer_names: dict[str, str] = {}
        self._data_sections = set(loop.data)
        self._is_repeatable = True
        # The generators that a Grain dataset's functions can reach, each with its first state.
        self._generators: list[tuple[StateAccessor, str]] = []
        self.texts: Table = {}
        # What the texts were made from, until they have been compared with a checkpoint's.
        self._values: dict[str, Any] = {}
        self._add_metadata(METADATA, metadata)
        options = dict(loop.options)
        if options:
            options["batch_size"] = options["batch_size"] or _DEFAULT_BATCH_SIZE
        for name, value in options.items():
            self._put(f"{FIT}/{name}", value)
        for name, source in loop.data.items():
            self._add_data(name, source)
        self._packed = b""

    def _put(self, key: str, value: Any, text: str | None = None) -> None:
        self._values[key] = value
        self.texts[key] = digests.of(self._fw, value) if text is None else text

    def _add_metadata(self, key: str, value: Any) -> None:
        if isinstance(value, Mapping):
            for name, item in value.items():
                self._add_metadata(f"{key}/{name}", item)
        elif value is not None or key != METADATA:
            self._put(key, value)

    def _add_data(self, name: str, source: Any) -> None:
        if pipeline := pipeline_of(source):
            for key, value in pipeline.fingerprint().items():
                text = digests.of(self._fw, value)
                self._put(f"{name}/{key}", value, text if key == "stages" else _private(text))
        elif grain_data.is_dataset(source):
            self.texts |= self._of_grain(name, source)
        elif inspect.isgenerator(source) and source.gi_frame is not None:
            # It has begun, and so may have shuffled what it was given.
            given = inspect.getargvalues(source.gi_frame)
            for argument in given.args:
                if found := rows.of(self._fw, given.locals.get(argument)):
                    self._put(f"{name}/{argument}", found.value, found.unordered())
        elif isinstance(source, dict):
            for key, part in source.items():
                self._put(f"{name}/{key}", part)
        else:
            self._put(name, source)

    def _of_grain(self, name: str, dataset: Any) -> dict[str, str]:
        """A Grain dataset's length and first batch, which it reads twice to see that it repeats."""
        texts = {name: digests.of(self._fw, dataset)}
        if isinstance(dataset, Sized):
            texts[f"{name}/length"] = str(len(dataset))
        stages = Branch({str(n): stage for n, stage in enumerate(grain_data.stages(dataset))})
        members = MemberFinder(self._fw, stages, RootKind.DATA, Boundary()).members()
        self._generators += (
            (accessor, digests.of(self._fw, accessor.get()))
            for path, member in members.items()
            for accessor in generators.accessors(member.value).values()
            if grain_data.RESEEDED not in path
        )
        reads = [grain_data.first_batch(dataset) for _ in range(2)]
        first, second = (digests.hashed(digests.of(self._fw, batch)) for batch, _ in reads)
        if first != second or any(draws for _, draws in reads):
            self._is_repeatable = False
            return texts
        return texts | {f"{name}/first batch": first}

    def reasons(self) -> list[str]:
        """Why a resume from here would not be exact, as far as the data has shown."""
        has_drawn = any(digests.of(self._fw, g.get()) != first for g, first in self._generators)
        return [grain_data.UNREPEATABLE] if has_drawn or not self._is_repeatable else []

    def add(self, section: str, tracker: Tracker, members: dict[str, Member]) -> None:
        """Add the settings among the first members of a model, a data source or a callback."""
        is_data = tracker.root_kind is RootKind.DATA
        for path, member in members.items():
            if member.scope.is_script or not self._is_setting(tracker, member):
                continue
            key, first = paths.join(section, path).rstrip("/"), tracker.baseline.by_path[path]
            if member.kind is Kind.OBJECT:
                found = definitions.of(self._fw, member.value, with_constants=not is_data)
                self.texts |= {f"{key}/{name}": text for name, text in found}
            if path and self._fw.objects.role(member.value) is Role.LAYER:
                self._layer_names[key] = member.value.name
            self._places[key] = tracker, path
            text = self._text(member, is_data=is_data) or first.digest
            self._put(key, member.value, _private(text) if is_data else text)
            if first.unordered and tracker.root_kind is not RootKind.MODEL:
                self._put(key + _ANY_ORDER, member.value, first.unordered)

    def _is_setting(self, tracker: Tracker, member: Member) -> bool:
        if member.kind is Kind.IGNORED:
            return False
        if tracker.root_kind is RootKind.CALLBACK:
            name = member.path.partition("/")[0]
            if not name or name in callbacks.PROGRESS | {"verbose"}:
                return False
            is_of_keras = callbacks.steers_training(self._fw.objects.keras, tracker.root)
            return is_of_keras or definitions.is_given_number(tracker.root, name, member.value)
        if member.kind is Kind.VARIABLE:
            return member.scope.is_walked
        value = member.value
        if isinstance(value, dict | set) and value and settings.holds_ids(value):
            return False
        # A library's objects in a model are its tools, and those in a data source its parts.
        is_tool = tracker.root_kind is RootKind.MODEL and member.scope.libraries > 0
        return member.kind in (Kind.DATA, Kind.OBJECT) and not is_tool

    def _text(self, member: Member, *, is_data: bool) -> str | None:
        """The text of a container whose items are settings of their own. None for others."""
        value = member.value
        if isinstance(value, Branch):
            kinds = (type(layer).__name__ for layer in value.children.values())
            return ", ".join(kinds) if member.key == "layers" else "a container"
        if member.kind is not Kind.OBJECT or self._fw.objects.role(value) is not Role.CONTAINER:
            return None
        if is_data and isinstance(value, list | tuple) and all(map(callable, value)):
            return f"{len(value)} steps"
        if not live_codec.is_data(self._fw, value, structs.IMMUTABLE):
            return None
        # An item that only one side has is no difference by itself.
        names = sorted(map(str, value)) if isinstance(value, dict) else [len(value)]
        return f"{type(self._fw.objects.plain(value)).__name__} of {digests.of(self._fw, names)}"

    def add_callbacks(self, callbacks_members: dict[Tracker, dict[str, Member]]) -> None:
        """Add the callbacks that steer training. Others hold paths and times, which differ."""
        keras, taken = self._fw.objects.keras, []
        for tracker, members in callbacks_members.items():
            code = self._fw.objects.facts(type(tracker.root)).user
            if callbacks.steers_training(keras, tracker.root) or callbacks.sets_rate(code):
                taken.append(tracker.name)
                twins = taken.count(tracker.name) - 1
                self.add(f"{CALLBACKS}/{tracker.name}{twins or ''}", tracker, members)
        self.texts[CALLBACKS] = f"[{', '.join(sorted(taken))}]"

    def has(self, tracker: Tracker) -> bool:
        return any(found is tracker for found, _ in self._places.values())

    def packed(self) -> bytes:
        """The settings as a checkpoint stores them."""
        self._packed = self._packed or hidden_files.pack(self.texts)
        return self._packed

    def release(self) -> None:
        """Let go of the values once they have been compared, as a shuffle may replace them."""
        self._values.clear()

    def unpacked(self, packed: bytes, *, is_older: bool) -> Table:
        """A checkpoint's settings. `is_older`: it has an earlier format version."""
        try:
            stored: Table = hidden_files.unpack(packed, Table)
        except (zlib.error, msgspec.DecodeError) as error:
            raise FormatError(f"Its script's settings cannot be read: {error}.") from error
        if not is_older:
            return stored
        stored = {older.setting_key(key): text for key, text in stored.items()}
        differing = (key for key in self._values if stored.get(key) not in (None, self.texts[key]))
        return stored | {key: self.texts[key] for key in differing if self._was(key, stored[key])}

    def _was(self, key: str, older_text: str) -> bool:
        """Whether an older checkpoint's text stands for the value that a setting has now."""
        value, current = self._values[key], functools.partial(digests.of, self._fw)
        if " rows #" in self.texts[key]:
            return older_text == older_digests.without_order(value, current)
        is_data = not key.startswith((MODEL, CALLBACKS))
        return older_digests.is_setting_of(older_text, value, current, is_data=is_data)

    def digest(self) -> str:
        """One text for the model's settings and those of `fit`."""
        own = [item for item in self.texts.items() if item[0].startswith((MODEL, FIT, CALLBACKS))]
        return digests.hashed(repr(sorted(own)))

    def changes_since(
        self,
        stored: Table,
        states: Mapping[Tracker, ObjectState],
        renaming: Renaming,
        *,
        with_data: bool,
    ) -> list[SettingChange]:
        """How this script differs from a checkpoint's. `states` are what training had changed."""
        old = {renaming.text(key): renaming.text(text) for key, text in stored.items()}
        old = {key: text for key, text in stored.items() if key in self.texts} | old
        changes = []
        new = dict(self.texts)
        # Among the metadata alone, a key that comes or goes is an edit.
        if all(any(key.startswith(METADATA) for key in side) for side in (old, new)):
            absent = {key: _ABSENT for key in old | new if key.partition("/")[0] == METADATA}
            old, new = absent | old, new | dict.fromkeys(absent.keys() - new.keys(), _ABSENT)
        for key, (before, now) in differences(old, new).items():
            section = key.partition("/")[0]
            is_of_data = section in self._data_sections
            if key.endswith(_ANY_ORDER) or (not with_data and (is_of_data or section == FIT)):
                continue
            if key.endswith(definitions.CODE) and renaming.entries:
                continue  # The code has the new names.
            if now == stored.get(key) or _are_alike(before, now):
                continue
            tracker, path = self._places.get(key, (None, ""))
            state = states.get(tracker) if tracker else None
            if tracker and state and not self._is_edit(key, tracker, state, old):
                # Later checkpoints go on comparing with what a fresh process would have.
                self.texts |= {k: old[k] for k in (key, key + _ANY_ORDER) if k in old}
                continue
            changes.append(SettingChange(key, self._label(key), before, now, tracker, path))
        return changes

    def _is_edit(
        self, key: str, tracker: Tracker, state: ObjectState, old: Mapping[str, str]
    ) -> bool:
        """Whether a value that differs from the first one does so by an edit, and not by use."""
        path, now = self._places[key][1], self.texts[key]
        changed = state.paths() | set(state.removed)
        has_other_keys = any(p.rpartition("/")[0] == path for p in (*state.added, *state.removed))
        if changed.isdisjoint(paths.lineage(path)) and not has_other_keys:
            return True
        first = tracker.baseline.by_path[path].digest
        if path in state.values and _are_alike(first, digests.of(self._fw, state.values[path])):
            return False
        with contextlib.suppress(TypeError):
            if has_other_keys or first == _left_by_fit.get(tracker.root, {}).get(path):
                return False
        if tracker.root_kind is RootKind.MODEL:
            return digests.hashed(now) != state.digests.get(path)
        # A shuffled list may start in any order, so compare its contents and ignore the order.
        before, now = old.get(key + _ANY_ORDER, ""), self.texts.get(key + _ANY_ORDER, "")
        return bool(before and now and before != now) and not _is_as_left(tracker, state, path)

    def _label(self, key: str) -> str:
        """What a message calls a setting."""
        section, *parts = key.split("/")
        if section == MODEL and parts:
            layer = self._layer_names.get(key.rpartition("/")[0])
            return ".".join([layer, parts[-1]] if layer else parts)
        if section in self._data_sections:
            return f"the data ({'.'.join([_DATA_NAMES.get(section, section), *parts])})"
        return ".".join(parts if section == CALLBACKS and parts else [section, *parts])


def remember_how_left(tracker: Tracker) -> None:
    """Note what a `fit` has changed, so that the next on these objects takes none for an edit."""
    with contextlib.suppress(TypeError):
        left = _left_by_fit.setdefault(tracker.root, {})
        left.clear()
        for path, member in tracker.members().items():
            is_setting = member.kind in (Kind.DATA, Kind.OBJECT) or member.scope.is_walked
            if is_setting and not member.scope.is_script:
                text = tracker.digest(member)
                if text != getattr(tracker.baseline.by_path.get(path), "digest", None):
                    left[path] = text


def _is_as_left(tracker: Tracker, state: ObjectState, path: str) -> bool:
    """Whether a collection is just what it was at the checkpoint."""
    return digests.hashed(tracker.baseline.by_path[path].digest) == state.digests.get(path)


def _private(text: str) -> str:
    """The text, or its hash if it quotes a string: one among the data may be private."""
    return digests.hashed(text) if re.search("['\"]", text) else text


def _are_alike(old: str, new: str) -> bool:
    """Whether two texts stand for the same setting, but for rounding or the Python release."""
    if (digests.CODE in old) != (digests.CODE in new) and "(Python " in old and "(Python " in new:
        return old.partition(" ")[0] == new.partition(" ")[0]
    return is_same(old, new)
