"""What a script gives to a `fit`, and how that differs from what it gave when a run began."""

import contextlib
import inspect
import math
import re
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import msgspec

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.frameworks import Framework, callbacks, generators, settings
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.runs import hidden_files
from kerchive.state.tracking import digests
from kerchive.state.tracking.changes import ObjectState, Path
from kerchive.state.tracking.object_graph import SCRIPT, Member, MemberKind, ObjectGraph, RootKind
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
_left_by_fit: weakref.WeakKeyDictionary[Any, dict[Path, str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class SettingChange:
    """One setting that the script now gives another value."""

    key: str
    label: str
    old: str
    new: str
    # Where it lives, if a restore could overwrite it.
    tracker: Tracker | None = None
    path: Path = ()

    def __str__(self) -> str:
        return printable(f"{self.label}: {self.old} -> {self.new}", 300)

    def is_in(self, section: str) -> bool:
        return self.key.partition("/")[0] == section


class Script:
    """A script's settings as texts, by keys that are the same in every process."""

    def __init__(self, fw: Framework, loop: Loop, metadata: Any) -> None:
        self._fw = fw
        self._places: dict[str, tuple[Tracker, Path]] = {}
        self._data_sections = set(loop.data)
        self._is_repeatable = True
        # The generators that a Grain dataset's functions can reach, each with its first state.
        self._generators: list[tuple[StateAccessor, str]] = []
        self.texts = dict(self._of_metadata(METADATA, metadata))
        options = dict(loop.options)
        if options:
            options["batch_size"] = options["batch_size"] or _DEFAULT_BATCH_SIZE
        self.texts |= {f"{FIT}/{name}": digests.of(fw, value) for name, value in options.items()}
        for name, source in loop.data.items():
            self.texts |= self._of_data(name, source)
        self._packed = b""

    def _of_metadata(self, key: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, Mapping):
            for name, item in value.items():
                yield from self._of_metadata(f"{key}/{name}", item)
        elif value is not None or key != METADATA:
            yield key, digests.of(self._fw, value)

    def _of_data(self, name: str, source: Any) -> dict[str, str]:
        fw = self._fw
        if pipeline := pipeline_of(source):
            parts = pipeline.fingerprint().items()
            return {
                f"{name}/{key}": self._data_text(value, is_public=key == "stages")
                for key, value in parts
            }
        if grain_data.is_dataset(source):
            return self._of_grain(name, source)
        if inspect.isgenerator(source) and source.gi_frame is not None:
            # It has begun, and so may have shuffled what it was given.
            given = inspect.getargvalues(source.gi_frame)
            found = {n: digests.without_order(fw, given.locals.get(n)) for n in given.args}
            return {f"{name}/{n}": text for n, text in found.items() if text}
        if isinstance(source, dict):
            return {f"{name}/{key}": digests.of(fw, part) for key, part in source.items()}
        return {name: digests.of(fw, source)}

    def _of_grain(self, name: str, dataset: Any) -> dict[str, str]:
        """A Grain dataset's length and first batch, which it reads twice to see that it repeats."""
        texts = {name: digests.of(self._fw, dataset)}
        if isinstance(dataset, Sized):
            texts[f"{name}/length"] = str(len(dataset))
        members = ObjectGraph(self._fw, grain_data.stages(dataset), RootKind.DATA, {}).members()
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

    def _data_text(self, value: Any, *, is_public: bool) -> str:
        text = digests.of(self._fw, value)
        return text if is_public else _without_strings(text)

    def add(self, section: str, tracker: Tracker) -> None:
        """Add the settings under a model, a data source or a callback."""
        for path, member in tracker.first_members.items():
            if SCRIPT in path or not self._is_setting(tracker, path, member):
                continue
            key = "/".join([section, *map(str, path)])
            if member.kind is MemberKind.OBJECT:
                is_data = tracker.root_kind is RootKind.DATA
                found = definitions.of(self._fw, member.value, with_constants=not is_data)
                self.texts |= {f"{key}/{name}": text for name, text in found}
            self._places[key] = tracker, path
            self.texts[key] = self._text(tracker, path, member)
            if tracker.root_kind is not RootKind.MODEL and member.kind is MemberKind.DATA:
                unordered = digests.without_order(self._fw, member.value)
                if unordered:
                    self.texts[key + _ANY_ORDER] = unordered

    def _is_setting(self, tracker: Tracker, path: Path, member: Member) -> bool:
        if tracker.root_kind is RootKind.CALLBACK:
            if not path or path[0] in callbacks.PROGRESS | {"verbose"}:
                return False
            is_of_keras = callbacks.steers_training(self._fw.objects.keras, tracker.root)
            return is_of_keras or definitions.is_given_number(tracker.root, path[0], member.value)
        if member.kind is MemberKind.VARIABLE:
            return member.access.is_walked
        if (
            isinstance(member.value, dict | set)
            and member.value
            and settings.holds_ids(member.value)
        ):
            return False
        # A library's objects in a model are its tools, and those in a data source its parts.
        is_tool = tracker.root_kind is RootKind.MODEL and member.access.libraries > 0
        return member.kind in (MemberKind.DATA, MemberKind.OBJECT) and not is_tool

    def _text(self, tracker: Tracker, path: Path, member: Member) -> str:
        if (
            path[-1:] == ("layers",)
            and isinstance(member.value, dict)
            and member.kind is MemberKind.OBJECT
        ):
            return ", ".join(type(layer).__name__ for layer in member.value.values())
        is_list = isinstance(member.value, list | tuple) and member.kind is MemberKind.OBJECT
        if is_list and tracker.root_kind is RootKind.DATA and all(map(callable, member.value)):
            return f"{len(member.value)} steps"
        text = tracker.first_digests[path]
        return _without_strings(text) if tracker.root_kind is RootKind.DATA else text

    def add_callbacks(self, trackers: list[Tracker]) -> None:
        """Add the callbacks that steer training. Others hold paths and times, which differ."""
        keras, taken = self._fw.objects.keras, []
        for tracker in trackers:
            code = self._fw.objects.facts(type(tracker.root)).user
            if callbacks.steers_training(keras, tracker.root) or callbacks.sets_rate(code):
                taken.append(tracker.name)
                twins = taken.count(tracker.name) - 1
                self.add(f"{CALLBACKS}/{tracker.name}{twins or ''}", tracker)
        self.texts[CALLBACKS] = f"[{', '.join(sorted(taken))}]"

    def has(self, tracker: Tracker) -> bool:
        return any(found is tracker for found, _ in self._places.values())

    def packed(self) -> bytes:
        """The settings as a checkpoint stores them."""
        self._packed = self._packed or hidden_files.pack(self.texts)
        return self._packed

    def digest(self) -> str:
        """One text for the model's settings and those of `fit`."""
        own = [item for item in self.texts.items() if item[0].startswith((MODEL, FIT, CALLBACKS))]
        return digests.hashed(repr(sorted(own)))

    def changes_since(
        self,
        packed: bytes,
        states: Mapping[Tracker, ObjectState],
        renaming: Renaming,
        *,
        with_data: bool,
    ) -> list[SettingChange]:
        """How this script differs from a checkpoint's. `states` are what training had changed."""
        try:
            stored: dict[str, str] = hidden_files.unpack(packed, dict[str, str])
        except (zlib.error, msgspec.DecodeError) as error:
            raise FormatError(f"Its script's settings cannot be read: {error}.") from error
        old = {renaming.text(key): renaming.text(text) for key, text in stored.items()}
        old = {key: text for key, text in stored.items() if key in self.texts} | old
        changes = []
        has_metadata = all(any(k.startswith(METADATA) for k in side) for side in (old, self.texts))
        for key in dict.fromkeys([*self.texts, *old]):
            section = key.partition("/")[0]
            is_of_data = section in self._data_sections
            if key.endswith(_ANY_ORDER) or (not with_data and (is_of_data or section == FIT)):
                continue
            if key.endswith(definitions.CODE) and renaming.entries:
                continue  # The code has the new names.
            # Another release of Keras has other attributes, so one that comes or goes is no edit.
            if not (key in old and key in self.texts) and not (
                section == METADATA and has_metadata
            ):
                continue
            before, now = old.get(key, _ABSENT), self.texts.get(key, _ABSENT)
            if now == stored.get(key) or _are_alike(before, now):
                continue
            tracker, path = self._places.get(key, (None, ()))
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
        lineage = (path[: n + 1] for n in range(len(path)))
        if not any(step in state.values or step in state.digests for step in lineage):
            return True
        first = tracker.first_digests[path]
        if path in state.values and _are_alike(first, _stored_text(self._fw, state, path)):
            return False
        with contextlib.suppress(TypeError):
            if first == _left_by_fit.get(tracker.root, {}).get(path):
                return False
        if tracker.root_kind is RootKind.MODEL:
            return digests.hashed(now) != state.digests.get(path)
        # Their state may begin anywhere, as an order does. What is ordered must be the same.
        before, now = old.get(key + _ANY_ORDER, ""), self.texts.get(key + _ANY_ORDER, "")
        return bool(before and now and before != now)

    def _label(self, key: str) -> str:
        """What a message calls a setting."""
        section, *parts = key.split("/")
        if section == MODEL and parts and (place := self._places.get(key.rpartition("/")[0])):
            tracker, path = place
            owner = tracker.first_members[path].value
            if self._fw.objects.role(owner) is Role.LAYER and owner is not tracker.root:
                return f"{owner.name}.{parts[-1]}"
            return ".".join(parts)
        if section in self._data_sections:
            return f"the data ({'.'.join([_DATA_NAMES.get(section, section), *parts])})"
        return ".".join(parts if section == CALLBACKS and parts else [section, *parts])


def remember_how_left(tracker: Tracker) -> None:
    """Note what a `fit` has changed, so that the next on these objects takes none for an edit."""
    with contextlib.suppress(TypeError):
        left = _left_by_fit.setdefault(tracker.root, {})
        left.clear()
        for path, member in tracker.members().items():
            if member.kind in (MemberKind.DATA, MemberKind.OBJECT) or member.access.is_walked:
                text = tracker.digest(path, member)
                if text != tracker.first_digests.get(path):
                    left[path] = text


def _without_strings(text: str) -> str:
    """The text, or its hash if it quotes a string: one among the data may be a credential."""
    return digests.hashed(text) if re.search("['\"]", text) else text


def _stored_text(fw: Framework, state: ObjectState, path: Path) -> str:
    value = state.values[path]
    return digests.of(fw, value.tolist() if path in state.lists else value)


def _are_alike(old: str, new: str) -> bool:
    """Whether two texts stand for the same setting, but for rounding or the Python release."""
    if (digests.CODE in old) != (digests.CODE in new) and "(Python " in old and "(Python " in new:
        return old.partition(" ")[0] == new.partition(" ")[0]
    with contextlib.suppress(ValueError):
        # A number that Keras has put into a variable has fewer digits.
        is_close = math.isclose(float(old), float(new), rel_tol=2e-7)
        return old == new or (is_close and not (old.isdecimal() and new.isdecimal()))
    return old == new
