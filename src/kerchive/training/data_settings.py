"""What a script's table of settings has of its data: the rows, and the files that it names.

A script that sets no seed may shuffle its rows at each start. So beside each collection's own
digest there is one of all collections of that length, row by row, which a shuffle leaves as it is.
"""

import collections
import inspect
import os
import re
from collections.abc import Callable, Sized
from typing import Any

from kerchive.frameworks import Framework, generators
from kerchive.frameworks.kinds import StateAccessor
from kerchive.snapshot import paths
from kerchive.snapshot.settings import Table
from kerchive.state import digests
from kerchive.state.branches import Branch
from kerchive.state.tracking import contents, rows
from kerchive.state.tracking.finder import MemberFinder
from kerchive.state.tracking.members import Boundary, RootKind
from kerchive.training import named_files
from kerchive.training.loops import grain_data, own_state
from kerchive.training.loops.loop import pipeline_of

# The last parts of keys. Only `FILES` is a setting: the others explain why one differs.
FILES, _RELATIVE, _ROWS = "/@files", "/@without folders", "/@rows"
_ROUNDED = "/@rounded"
_NAMES = {"val_x": "validation x", "val_y": "validation y"}
_NAMES |= {"val_sample_weight": "validation sample_weight"}
_STAGES = {"TensorSlice": "from_tensor_slices", "Tensor": "from_tensors"}


def is_explanation(key: str) -> bool:
    return key.endswith((_RELATIVE, _ROUNDED)) or _ROWS in key


def private(text: str) -> str:
    """The text, or its hash if it quotes a string: one among the data may be private."""
    return digests.hashed(text) if re.search("['\"]", text) else text


def label(key: str) -> str:
    """What a message calls one of the data's settings."""
    section, *parts = key.removesuffix(FILES).split("/")
    where = ".".join([_NAMES.get(section, section), *(p for p in parts if p != paths.SCRIPT)])
    if stage := re.fullmatch(r"\d+\.(\w+)\.(\w+)(?:\.(\d+))?.*", "".join(parts)):
        kind, name, index = stage.groups()
        call = _STAGES.get(kind) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        name = "the function" if name.endswith("func") else name
        name = f"array {int(index) + 1}" if name == "tensors" and index else name
        where = f"{_NAMES.get(section, section)}, {name} of {call}"
    return (
        f"the files that the data names ({where})" if key.endswith(FILES) else f"the data ({where})"
    )


class DataSettings:
    """Adds a `fit`'s data to a table of settings, and says why some of that differs."""

    def __init__(self, fw: Framework, texts: Table, put: Callable[..., None]) -> None:
        """`put(key, value, text=None)` adds one setting."""
        self._fw, self._texts, self._put = fw, texts, put
        # The values that may be rows or name files, by key, until `finish`.
        self._values: dict[str, Any] = {}
        # For each collection's key, the key of its rows together with those of the others.
        self._rows_of: dict[str, str] = {}
        # For each setting that is a folder of files: the key of the collection that names them.
        self._folders: dict[str, str] = {}
        # For each setting that is one file: the file, and when it was last written.
        self._single_files: dict[str, tuple[str, int]] = {}
        self._is_repeatable = True
        # The generators that a Grain dataset's functions can reach, each with its first state.
        self._generators: list[tuple[StateAccessor, str]] = []

    def add(self, name: str, source: Any) -> None:
        """Add one of `fit`'s arguments."""
        generator = source.generator if own_state.is_loader(source) else None
        # Without a seed, PyTorch takes one of over 32 bits.
        if generator is not None and generator.initial_seed() < 2**32:
            self._put(f"{name}/shuffle seed", generator.initial_seed())
        if pipeline := pipeline_of(source):
            for key, value in pipeline.fingerprint().items():
                text = digests.of(self._fw, value)
                self._put(f"{name}/{key}", value, text if key == "stages" else private(text))
                self.note(f"{name}/{key}", value)
            for key, strings in pipeline.strings().items():
                self.note(f"{name}/{key}", strings)
            self._texts |= {f"{name}/{k}{_ROUNDED}": v for k, v in pipeline.rounded().items()}
            if seeds := pipeline.chosen_seeds():
                self._put(f"{name}/shuffle seed", seeds)
        elif grain_data.is_dataset(source):
            self._texts |= self._of_grain(name, source)
        elif inspect.isgenerator(source) and source.gi_frame is not None:
            # It has begun, and so may have shuffled what it was given.
            given = inspect.getargvalues(source.gi_frame)
            for argument in given.args:
                if found := rows.of(self._fw, given.locals.get(argument)):
                    self._put(f"{name}/{argument}", found.value, found.unordered())
                self.note(f"{name}/{argument}", given.locals.get(argument))
        else:
            for key, part in source.items() if isinstance(source, dict) else [(None, source)]:
                self._put(place := name if key is None else f"{name}/{key}", part)
                self.note(place, part)

    def note(self, key: str, value: Any) -> None:
        """Have `finish` look at a setting's value."""
        self._values[key] = value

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

    def finish(self) -> None:
        """Add the rows and the files of all values that were noted."""
        self._add_rows()
        self._add_files()
        self._values.clear()

    def _add_rows(self) -> None:
        groups = collections.defaultdict[str, list[rows.Rows]](list)
        for key, value in self._values.items():
            # A model with several inputs takes a list of arrays.
            is_nest = "/" not in key and isinstance(value, list | tuple)
            is_nest = is_nest and all(hasattr(part, "shape") for part in value)
            for part in value if is_nest else [value]:
                if isinstance(part, dict) or not (found := rows.of(self._fw, part)):
                    continue
                side = "val_x" if key.startswith("val_") else "x"
                # An order of the samples is shuffled apart from them.
                is_order = "/" in key and contents.are_distinct_positions(part)
                self._rows_of[key] = f"{key if is_order else side}{_ROWS}/{len(found)}"
                groups[self._rows_of[key]].append(found)
        self._texts |= {key: f"x{rows.joint_sum(group):x}" for key, group in groups.items()}

    def _add_files(self) -> None:
        texts = {key: named_files.as_path(value) for key, value in self._values.items()}
        folders = {key: path for key, path in texts.items() if path and os.path.isdir(path)}
        for key, value in self._values.items():
            section = key.partition("/")[0]
            own = {k: path for k, path in folders.items() if k.partition("/")[0] == section}
            found = [
                files
                for column in named_files.columns_of_texts(value)
                for folder in ("", *own.values())
                if (files := named_files.of(column, folder))
            ]
            if not found:
                continue
            self._texts[key + FILES] = ", ".join(files.content for files in found)
            rest = named_files.without_folders(value, [files.prefix for files in found])
            self._texts[key + _RELATIVE] = digests.deep(self._fw, rest)
            if (path := texts[key]) and os.path.isfile(path):
                self._single_files[key] = path, os.stat(path).st_mtime_ns
                continue
            for other, path in own.items():
                if any(path == x.folder or x.prefix.startswith(path.rstrip("/")) for x in found):
                    self._folders[other] = key

    def forget_written_files(self) -> bool:
        """Drop the files that have changed since `fit` began, such as a log. True if any has."""
        written = [key for key, (path, time) in self._single_files.items() if _time(path) != time]
        for key in written:
            del self._single_files[key], self._texts[key + FILES], self._texts[key + _RELATIVE]
        return bool(written)

    def has_moved(self, key: str, old: Table) -> bool:
        """Whether a setting differs only in the folder that its files lie in."""
        if key in self._folders:
            return self._folders[key] + FILES in old
        keys = key + FILES, key + _RELATIVE
        return all(k in old and old[k] == self._texts.get(k) for k in keys)

    def is_rounded_otherwise(self, key: str, old: Table) -> bool:
        """Whether a pipeline's function differs only by rounding, in a script with no seed."""
        is_close = old.get(key + _ROUNDED, "") == self._texts.get(key + _ROUNDED)
        return is_close and not self._fw.seeds.of_script()

    def is_reordered(self, key: str, old: Table) -> bool:
        """Whether a setting is a collection that has the same rows as before, in another order."""
        joint = self._rows_of.get(key)
        return joint is not None and old.get(joint) == self._texts[joint]

    def is_split_anew(self, old: Table) -> bool:
        """Whether the training and the validation rows are others, but the same taken together."""
        sides = [
            [int(text[1:], 16) for key, text in table.items() if re.match(f"(val_)?x{_ROWS}", key)]
            for table in (old, self._texts)
        ]
        has_same_sum = len({sum(side) % 2**64 for side in sides}) == 1
        return has_same_sum and sorted(sides[0]) != sorted(sides[1])


def _time(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
