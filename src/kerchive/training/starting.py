"""A note that shows the store to be writable, and how long appended logs were before the run."""

import contextlib

import msgspec

from kerchive.errors import NotFoundError
from kerchive.frameworks.training.callbacks import CsvLog
from kerchive.stores import Address

_NAME = ".kerchive-start"
_LONGEST = 1 << 20


def begin(folder: Address, logs: list[CsvLog]) -> bool:
    """Drop the rows of a try that died before its first checkpoint. True if the note stays."""
    note, appended = folder.child(_NAME), [log for log in logs if log.appends]
    sizes = _read(note) if appended else {}
    for log in appended:
        content = log.read()
        if sizes.setdefault(log.filename, len(content)) < len(content):
            log.rewrite(content[: sizes[log.filename]])
    text = msgspec.json.encode(sizes)
    with note.publish(len(text), overwrite=True, durable=False) as sink:
        sink.write(text)
    if not appended:
        end(folder)
    return bool(appended)


def end(folder: Address) -> None:
    folder.child(_NAME).delete()


def _read(note: Address) -> dict[str, int]:
    try:
        with contextlib.closing(note.open()) as reader:
            reader.read_into(0, [text := memoryview(bytearray(min(reader.size, _LONGEST)))])
        return msgspec.json.decode(text, type=dict[str, int])
    except (NotFoundError, msgspec.DecodeError):
        return {}
