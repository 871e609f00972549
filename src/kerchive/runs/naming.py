"""The names of a run's files."""

import collections
import math
import re
import string
from collections.abc import Mapping
from typing import Any

from kerchive.display import printable
from kerchive.errors import UsageError

DEFAULT = "step-{step:09d}.h5"
_NUMBER = r" *[-+]?(?:[\d_,]+(?:\.\d*)?(?:[eE][-+]?\d+)?|nan|inf)%? *"


class FilenameTemplate:
    """A file name with the fields `step`, `epoch` and any metric, or with none."""

    def __init__(self, text: str) -> None:
        advice = f'Give a name such as "{DEFAULT}" or "checkpoint.h5".'
        try:
            parts = list(string.Formatter().parse(text))
            self.text = text
            self.fields = [field for _, field, _, _ in parts if field is not None]
            if not all(field.isidentifier() for field in self.fields):
                raise ValueError("a field must be step, epoch or the name of a metric")
            sample = self.name(1234, 5, {})
        except (ValueError, TypeError) as error:
            raise UsageError(f"filename={printable(text)!r}: {error}. {advice}") from None
        pattern = ""
        for literal, field, _, _ in parts:
            pattern += re.escape(literal)
            if field is not None:
                pattern += f"({_NUMBER})"
        self._pattern = re.compile(pattern if self.fields else rf"(?:phase-\d+-)?{pattern}")
        is_plain = sample not in ("", ".", "..") and not re.search(r"[/\\\0]", sample)
        if not is_plain or not self.matches(sample) or self.step_in(sample) not in (None, 1234):
            raise UsageError(
                f"filename={printable(text)!r} must be a name without a folder, and spell its "
                f"numbers in decimal. {advice}"
            )

    def name(self, step: int, epoch: int | None, metrics: Mapping[str, float]) -> str:
        if epoch is None and "epoch" in self.fields:
            raise UsageError(f"The file name {printable(self.text)} needs epoch=.")
        values: dict[str, Any] = collections.defaultdict(lambda: math.nan, metrics)
        return self.text.format_map(values | {"step": step, "epoch": epoch})

    def name_of_phase(self, number: int) -> str | None:
        """Where a run with one fixed name keeps a phase's last checkpoint. None for other runs."""
        return None if self.fields else f"phase-{number}-{self.name(0, None, {})}"

    @property
    def suits_any_step(self) -> bool:
        """Whether a checkpoint from the middle of an epoch gets a name that does not mislead."""
        return set(self.fields) in (set(), {"step"}, {"step", "epoch"})

    def matches(self, name: str) -> bool:
        """Whether this template could have made the name."""
        found = self._pattern.fullmatch(name)
        if found is None or set(self.fields) != {"step"}:
            return found is not None
        step = self.step_in(name)
        return step is not None and self.name(step, None, {}) == name

    def step_in(self, name: str) -> int | None:
        """The step that a name spells, if it has one."""
        found = self._pattern.fullmatch(name)
        if found is None or "step" not in self.fields:
            return None
        digits = re.sub(r"[ _,+]", "", found[self.fields.index("step") + 1])
        return int(digits) if digits.isdecimal() else None
