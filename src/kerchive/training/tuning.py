"""Give each `fit` of a KerasTuner search a run of its own. It imports nothing of KerasTuner."""

import os
import sys
from types import FrameType
from typing import Any

from kerchive import stores
from kerchive.distributed import WorkerGroup
from kerchive.runs import hidden_files

_ID_FILE = ".kerchive-trial"


def _running_trial() -> FrameType | None:
    """The outermost `run_trial` on the stack that was given a tuner and a trial."""
    if (package := sys.modules.get("keras_tuner")) is None:
        return None
    found, frame = None, sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "run_trial" and frame.f_code.co_argcount >= 2:
            tuner, trial = _arguments(frame)
            if isinstance(tuner, package.engine.base_tuner.BaseTuner) and hasattr(
                trial, "trial_id"
            ):
                found = frame
        frame = frame.f_back
    return found


def _arguments(frame: FrameType) -> list[Any]:
    return [frame.f_locals.get(name) for name in frame.f_code.co_varnames[:2]]


def subfolder(workers: WorkerGroup) -> str | None:
    """The folder of the `fit` that is starting, within the search's URL. None outside a search."""
    if (frame := _running_trial()) is None:
        return None
    tuner, trial = _arguments(frame)
    # Counted among that call's locals, so that a retry of the trial starts from 0 again.
    fits = frame.f_locals.setdefault("_kerchive_fits", [])
    fits.append(None)
    with workers.together(f"start trial {trial.trial_id}"):
        mark = workers.from_chief(lambda: _id_of(tuner, trial), str)
    return f"trial_{trial.trial_id}-{mark}/execution_{len(fits) - 1}"


def _id_of(tuner: Any, trial: Any) -> str:
    """A random name that lasts as long as the tuner's own record of the trial.

    Every search numbers its trials from 0, and a new one must not resume those of the last.
    """
    file = stores.address(os.path.join(tuner.get_trial_dir(trial.trial_id), _ID_FILE))
    if (found := hidden_files.read(file, str)) is None:
        # A tuner reloads only if it has saved itself, which it first does after a whole trial.
        tuner.save()
        hidden_files.write(file, found := os.urandom(4).hex())
    return str(found)
