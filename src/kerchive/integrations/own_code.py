"""The classes and functions that a model needs beside Keras's."""

import contextlib
from typing import Any

from kerchive import frameworks
from kerchive.architecture.recording.recorder import Recorder
from kerchive.snapshot.codec import CannotRecord
from kerchive.snapshot.records import Symbol
from kerchive.state.live_codec import LiveTensors
from kerchive.state.walk import Walk, synchronising


def symbols_of(model: Any) -> list[tuple[Symbol, Any]]:
    """Each as a file names it, with its live object. No variable is read."""
    fw = frameworks.of(model := frameworks.unwrapped(model))
    walk = Walk(fw, enter=synchronising(fw)).visit({"": model})
    recorder = Recorder(walk, LiveTensors(fw), code=False)
    # The save that follows explains these.
    with contextlib.suppress(CannotRecord, RecursionError):
        recorder.architecture(model)
    return [
        (record, live)
        for record, live in zip(recorder.table.records, recorder.table.objects, strict=True)
        if isinstance(record, Symbol) and fw.symbols.name_of(live) is None
    ]
