"""What a script gives to a `fit`, and how that differs from what it gave when a run began."""

import contextlib
import datetime
import functools
import re
import time
import weakref
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.frameworks import Framework, callbacks, settings
from kerchive.frameworks.kinds import Role
from kerchive.migrations import digests as older_digests
from kerchive.migrations import training as older
from kerchive.runs import hidden_files
from kerchive.snapshot import paths, structs
from kerchive.snapshot.settings import Table, differences, is_same
from kerchive.state import digests, live_codec
from kerchive.state.branches import Branch
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.members import Kind, Member, RootKind
from kerchive.state.tracking.tracker import Tracker
from kerchive.training import data_settings, definitions
from kerchive.training.data_settings import DataSettings
from kerchive.training.loops import Loop
from kerchive.training.loops.loop import new_draws
from kerchive.training.renaming import Renaming

# The first part of each setting's key. The data has the names of `Loop.data`.
MODEL, FIT, METADATA, CALLBACKS = "model", "fit", "metadata", "callbacks"
_ANY_ORDER = "/@in any order"
_ABSENT = "absent"
_DEFAULT_BATCH_SIZE = 32
_HASH = re.compile(r"(\(Python [\d.]+\) )?#[0-9a-f]{16}")
_RECENT_SECONDS = 6 * 3600

# For objects that a `fit` of this process has used: the texts of what it changed, as it left them.
_left_by_fit: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()
# For the same objects: the paths that a replay of a finished `fit` could not bring back.
_not_replayed: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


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
    is_of_data: bool = False

    def __str__(self) -> str:
        old, new = (_HASH.sub("", text).strip() for text in (self.old, self.new))
        if old == new:
            is_code = digests.CODE in self.new
            old, new = old or "as in the run", "other code" if is_code else "other content"
        return printable(f"{self.label}: {old or 'a long text'} -> {new or 'a long text'}", 300)

    def is_in(self, section: str) -> bool:
        return self.key.partition("/")[0] == section


@dataclass
class Comparison:
    """How a script differs from a checkpoint's."""

    changes: list[SettingChange] = field(default_factory=list)
    # What is no edit, and still keeps a resume from being exact.
    reasons: list[str] = field(default_factory=list)
    # Whether the same rows are split otherwise into training and validation data.
    is_split_anew: bool = False
    # The stored texts of what differs by use alone. Later checkpoints go on comparing with these.
    first_texts: Table = field(default_factory=dict)


class Script:
    """A script's settings as texts, by keys that are the same in every process."""

    def __init__(self, fw: Framework, loop: Loop, metadata: Any) -> None:
        self._fw = fw
        self._places: dict[str, tuple[Tracker, str]] = {}
        # The names that layers have now, by their keys.
        self._layer_names: dict[str, str] = {}
        self._data_sections = set(loop.data)
        self.texts: Table = {}
        # What the texts were made from, until they have been compared with a checkpoint's.
        self._values: dict[str, Any] = {}
        self.data = DataSettings(fw, self.texts, self._put)
        # Where the script has a seed and `fit` does not shuffle, the rows' order is its choice.
        self._has_chosen_order = bool(fw.seeds.of_script()) and not loop.options.get("shuffle")
        self._add_metadata(METADATA, metadata)
        options = dict(loop.options)
        if options:
            options["batch_size"] = options["batch_size"] or _DEFAULT_BATCH_SIZE
        for name, value in options.items():
            self._put(f"{FIT}/{name}", value)
        for name, source in loop.data.items():
            self.data.add(name, source)
        self._packed = b""

    def _put(self, key: str, value: Any, text: str | None = None) -> None:
        self._values[key] = value
        self.texts[key] = digests.of(self._fw, value) if text is None else text

    def _add_metadata(self, key: str, value: Any) -> None:
        if isinstance(value, Mapping):
            for name, item in value.items():
                self._add_metadata(f"{key}/{name}", item)
        elif _is_the_time(value):
            self._put(key, value, "the time")
        elif value is not None or key != METADATA:
            self._put(key, value)

    def add(self, section: str, tracker: Tracker, members: dict[str, Member]) -> None:
        """Add the settings among the first members of a model, a data source or a callback."""
        is_data = tracker.root_kind is RootKind.DATA
        code = [tracker.root]
        for path, member in members.items():
            if not self._is_setting(tracker, member):
                continue
            key, first = paths.join(section, path).rstrip("/"), tracker.baseline.by_path[path]
            if member.kind is Kind.OBJECT:
                found = definitions.of(self._fw, member.value, with_constants=not is_data)
                self.texts |= {f"{key}/{name}": text for name, text in found}
                code.append(member.value)
            if path and self._fw.objects.role(member.value) is Role.LAYER:
                self._layer_names[key] = member.value.name
            self._places[key] = tracker, path
            text = self._text(member, is_data=is_data) or first.digest
            self._put(key, member.value, data_settings.private(text) if is_data else text)
            if is_data and member.kind is Kind.DATA and member.link is None:
                self.data.note(key, member.value)
            if first.unordered and tracker.root_kind is not RootKind.MODEL:
                self._put(key + _ANY_ORDER, member.value, first.unordered)
        called = definitions.called_by(self._fw, code, with_constants=not is_data)
        self.texts |= {f"{section}/{name}": text for name, text in called.items()}

    def _is_setting(self, tracker: Tracker, member: Member) -> bool:
        if member.kind is Kind.IGNORED or definitions.is_drawn_seed(self._fw, member):
            return False
        if member.key == "__wrapped__" and self._fw.objects.is_keras(member.value):
            return False  # The function around it has the same name.
        if member.scope.is_script:
            # The script's other variables may be its clocks, counters and logs.
            return tracker.root_kind is RootKind.DATA and digests.is_array_like(member.value)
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
        if self.data.forget_written_files() or not self._packed:
            self._packed = hidden_files.pack(self.texts)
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

    def compare(
        self,
        stored: Table,
        states: Mapping[Tracker, ObjectState],
        renaming: Renaming,
        *,
        with_data: bool,
    ) -> Comparison:
        """How this script differs from a checkpoint's. `states` are what training had changed."""
        old = {renaming.text(key): renaming.text(text) for key, text in stored.items()}
        old = {key: text for key, text in stored.items() if key in self.texts} | old
        found = Comparison(is_split_anew=with_data and self.data.is_split_anew(old))
        new = dict(self.texts)
        # Among the metadata alone, a key that comes or goes is an edit.
        if all(any(key.startswith(METADATA) for key in side) for side in (old, new)):
            absent = {key: _ABSENT for key in old | new if key.partition("/")[0] == METADATA}
            old, new = absent | old, new | dict.fromkeys(absent.keys() - new.keys(), _ABSENT)
        for key, (before, now) in differences(old, new).items():
            section = key.partition("/")[0]
            is_of_data = section in self._data_sections
            if key.endswith(_ANY_ORDER) or data_settings.is_explanation(key):
                continue
            if not with_data and (is_of_data or section == FIT):
                continue
            if key.endswith(definitions.CODE) and renaming.entries:
                continue  # The code has the new names.
            if now == stored.get(key) or _are_alike(before, now) or self.data.has_moved(key, old):
                continue
            tracker, path = self._places.get(key, (None, ""))
            state = states.get(tracker) if tracker else None
            is_by_use = tracker and state and not self._is_edit(key, tracker, state, old)
            if is_by_use or definitions.is_changed_by_training(key, states.values()):
                found.first_texts |= {k: old[k] for k in (key, key + _ANY_ORDER) if k in old}
            elif self.data.is_rounded_otherwise(key, old):
                label = data_settings.label(key)
                found.reasons.append(f"numbers in {label} are rounded otherwise; set a seed")
            elif self.data.is_reordered(key, old) and not self._has_chosen_order:
                advice = "give a seed to what shuffles or lists them before fit"
                found.reasons.append(new_draws("the order of the data's rows", advice))
            else:
                label = data_settings.label(key) if is_of_data else self._label(key)
                change = SettingChange(key, label, before, now, tracker, path, is_of_data)
                found.changes.append(change)
        return found

    def _is_edit(
        self, key: str, tracker: Tracker, state: ObjectState, old: Mapping[str, str]
    ) -> bool:
        """Whether a value that differs from the first one does so by an edit, and not by use."""
        path, now = self._places[key][1], self.texts[key]
        with contextlib.suppress(TypeError):
            if not _not_replayed.get(tracker.root, set()).isdisjoint(paths.lineage(path)):
                return False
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
        if definitions.CALLED in parts:
            return ".".join(parts[parts.index(definitions.CALLED) + 1 :])
        if section == MODEL and parts:
            layer = self._layer_names.get(key.rpartition("/")[0])
            return ".".join([layer, parts[-1]] if layer else parts)
        return ".".join(parts if section == CALLBACKS and parts else [section, *parts])


def remember_how_left(tracker: Tracker) -> None:
    """Note what a `fit` has changed, so that the next on these objects takes none for an edit."""
    with contextlib.suppress(TypeError):
        left = _left_by_fit.setdefault(tracker.root, {})
        left.clear()
        _not_replayed.setdefault(tracker.root, set()).update(tracker.lost)
        for path, member in tracker.members().items():
            is_setting = member.kind in (Kind.DATA, Kind.OBJECT) or member.scope.is_walked
            if is_setting and not member.scope.is_script:
                text = tracker.digest(member)
                if text != getattr(tracker.baseline.by_path.get(path), "digest", None):
                    left[path] = text


def _is_as_left(tracker: Tracker, state: ObjectState, path: str) -> bool:
    """Whether a collection is just what it was at the checkpoint."""
    return digests.hashed(tracker.baseline.by_path[path].digest) == state.digests.get(path)


def _is_the_time(value: Any) -> bool:
    """Whether a value says when the script began, and so differs at each start."""
    if isinstance(value, str) and ":" in value:
        with contextlib.suppress(ValueError):
            value = datetime.datetime.fromisoformat(value)
    if isinstance(value, datetime.datetime):
        # Without a zone it may be in UTC or in local time.
        return abs(value.replace(tzinfo=None) - datetime.datetime.now()).days < 1
    return isinstance(value, int | float) and abs(value - time.time()) < _RECENT_SECONDS


def _are_alike(old: str, new: str) -> bool:
    """Whether two texts stand for the same setting, but for rounding or the Python release."""
    if (digests.CODE in old) != (digests.CODE in new) and "(Python " in old and "(Python " in new:
        return old.partition(" ")[0] == new.partition(" ")[0]
    return is_same(old, new)
