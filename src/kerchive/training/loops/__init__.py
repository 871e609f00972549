"""A running `fit`: where it is, and how to bring another one to the same place."""

import sys
from types import FrameType
from typing import Any

from kerchive.frameworks.framework import Framework
from kerchive.training.loops.loop import Listener, Loop
from kerchive.training.loops.schema import Position

__all__ = ["Listener", "Loop", "Position", "running_fit"]


def running_fit(fw: Framework, model: Any) -> Loop | None:
    """The loop of the `fit` that is calling us, unless it is not one that we know."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name == "fit" and package == fw.objects.keras.__name__:
            if frame.f_locals.get("self") is not model:
                return None
            if fw.name == "keras2":
                from kerchive.training.loops.keras2_loop import Keras2Loop

                return Keras2Loop.probe(fw, frame)
            from kerchive.training.loops.keras3_loop import Keras3Loop

            return Keras3Loop.probe(fw, frame)
        frame = frame.f_back
    return None
