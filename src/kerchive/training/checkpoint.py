"""`Checkpoint`: its arguments, and the hooks that Keras calls. `Session` does the work."""

import functools
import os
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from kerchive import frameworks, locations
from kerchive.distributed import TIMEOUT_SECONDS, ClusterChoice
from kerchive.errors import CheckpointWarning, UsageError
from kerchive.frameworks import callbacks
from kerchive.loading.restore import check_rename
from kerchive.reports import Saved
from kerchive.runs import direction, naming
from kerchive.runs.catalogue import DEFAULT_KEEP, whole_number
from kerchive.runs.direction import Mode
from kerchive.runs.keep import Keep, require_count
from kerchive.stores import resolve
from kerchive.training import signals as signal_handling
from kerchive.training import tuning
from kerchive.training.keras_base import LazyKerasBase
from kerchive.training.loops import running_fit
from kerchive.training.loops.public_loop import PublicLoop
from kerchive.training.manager import RunManager
from kerchive.training.resumed import Resumed
from kerchive.training.run import public_run
from kerchive.training.schedule import Schedule
from kerchive.training.session import Session
from kerchive.training.settings import CheckpointSettings, OnChange


class Checkpoint(LazyKerasBase):
    """A Keras callback that makes `fit` safe to kill: run the script again, and it goes on.

    By default it saves at each epoch's end, and every ten minutes of a longer epoch. It also saves
    on SIGTERM or Ctrl-C, and when training ends.

    Args:
        url: The run's folder, on any store. Each `fit` of one model there is a phase of the run.
        every_steps: The number of batches between saves.
        every_epochs: The number of epochs between saves.
        every_seconds: Save when this long has passed since the last save.
        keep: Which checkpoints stay. None keeps all.
        best: A path or a URL for the model of the best epoch. Its name picks the format.
        monitor: The metric for `best`. By default it is that of `keep`, and so "val_loss".
        mode: Whether that is better when low ("min") or high ("max"). By default, the metric says.
        filename: A template with `{step}`, `{epoch}` and any metric, or one fixed name.
        incremental: Store a tensor that does not change once, in a file that checkpoints share.
        state: Anything else to save and restore, as for `save`. Plain data is put into this dict.
        metadata: Plain data for each file, such as hyperparameters.
        code: Also store the source of your classes.
        architecture: False stores the state alone.
        background: False stalls training until each write is done, and holds no copy of the state.
        resume: False starts afresh, and refuses a folder that has checkpoints.
        resume_from: A step of this run, or any Checkpoint's file, to go on from instead of the
            latest. A restart of the same script goes on from where it stopped, not from here.
        rename: Maps the old name of a class, a layer or an attribute to its new one.
        on_change: What to do if the script has been edited. "error" refuses it, "warn" goes on
            from the checkpoint with the new values, and "new" gives it a run of its own below the
            URL. By default it is refused, unless `resume_from` names the checkpoint.
        max_failures: How many failed checkpoints in a row end training. Fewer only warn.
        signals: Signals to treat like SIGTERM, such as `signal.SIGUSR1`.
        verbose: False leaves out the line that says where it resumed.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`.
        timeout: Seconds to wait for another worker.

    Attributes:
        run: The `Run` that holds the last `fit`'s checkpoints.
        resumed: Where the last `fit` went on from, and whether exactly. None if it started afresh.

    Examples:
        The second `fit` stands for a restart of the script with more epochs.

        >>> checkpoint = kerchive.Checkpoint("runs/first", every_steps=500)
        >>> history = model.fit(x, y, epochs=2, verbose=0, callbacks=[checkpoint])
        >>> model = kerchive.load("runs/first")
        >>> history = model.fit(x, y, epochs=3, verbose=0, callbacks=[checkpoint])
        >>> checkpoint.resumed.epoch, len(history.history["loss"])
        (2, 3)

    Saving:
        - When training starts, the callback checks that it can write to the folder. If two `fit`s
          share a URL, the earlier one stops with a `TakenOverError`. That needs a store that can
          replace files.
        - The ten-minute saves need a `filename` that is fixed, or has `{step}` and no metric.
        - The last checkpoint has the weights as `fit` left them, averaged or restored to the best.
          More epochs go on from the weights before that.
        - If the architecture cannot be recorded, the callback warns once and saves the state alone.
        - Another callback's `on_checkpoint(self, saved)` method is called on the training thread
          for each committed checkpoint.
        - With a fixed `filename`, a finished phase is kept as `phase-1-<filename>`.

    Signals:
        - On a signal, it saves after the current step or validation. It takes one more step during
          the write, for a resume to compare with. It then calls your earlier handler, and exits by
          that signal. Ctrl-C raises `KeyboardInterrupt` instead.
        - That step is skipped after a second signal, or if its batch or a validation takes over 5
          seconds.
        - If the signal has also ended the data workers, it saves the last finished step, once it
          sees them gone or a batch is 5 seconds late.
        - If TensorFlow is waiting for data where no handler can run, the process exits after about
          20 seconds without calling yours.
        - A `fit` off the main thread cannot handle signals.

    The best model:
        - Training waits for the write, and a failure ends `fit`, since that model cannot be saved
          later. The metric may be one that another callback adds to the logs.
        - NaN is never best, and a model with NaN weights never replaces a finite one.
        - A file that this run did not write gives an `ExistsError`, also after `Run.clear`. A run
          from release 0.1 cannot tell, so it first keeps a copy named `earlier-<digest>-<name>`.

    Resuming:
        - Callbacks are matched by class, `name` and `monitor`. `on_epoch_begin` is called again for
          the resumed epoch, and its effects on the state are undone.
        - `CSVLogger` loses the rows that this run wrote after the checkpoint, and no others.
        - A compiled step is traced with the settings that it first had, as in a run left alone.
        - With `on_change="warn"`, another class of optimizer starts afresh.
        - A checkpoint with NaN weights never counts as a finished run. If `EarlyStopping` has
          restored the best weights of such a run, it is finished, and more epochs need
          `resume_from`.
        - Containers and arrays in `state` stay shared with each other and with your script's names.
          The search for them covers 2,000 objects, and 50 items at each end of a list.

    Data:
        - To find edited numbers in a data source, the callback keeps a copy of up to 48 MB.
        - The check of `tf.data` covers Keras's random layers and `tf.random` in `map`, datasets
          inside `interleave` and `flat_map`, and a shuffle that training and validation share. A
          dataset that a function captures is serialised once for each `fit`. For 200 MB of tensors,
          that takes 4.5 s and 1.9 GB.
        - With a finite `PyDataset` that has workers, Keras first serves some leftover batches. The
          callback drops them, so the order is that of `workers=1`.
        - On several workers, `every_seconds` goes by the chief's clock.
    """

    keras_base = "callbacks.Callback"

    def __init__(
        self,
        url: Any,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        every_seconds: float | None = None,
        keep: Keep | None = DEFAULT_KEEP,
        best: "str | os.PathLike[str] | None" = None,
        monitor: str | None = None,
        mode: Mode | None = None,
        filename: str = naming.DEFAULT,
        incremental: bool = False,
        state: MutableMapping[str, Any] | None = None,
        metadata: Any = None,
        code: bool = False,
        architecture: bool = True,
        background: bool = True,
        resume: bool = True,
        resume_from: "int | locations.PathOrFile | None" = None,
        rename: Mapping[str, str] | None = None,
        on_change: OnChange | None = None,
        max_failures: int = 3,
        signals: Iterable[int] = (),
        verbose: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        cluster: ClusterChoice = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        super().__init__()
        if state is not None and not (
            isinstance(state, MutableMapping)
            and all(isinstance(key, str) and not key.startswith("kerchive.") for key in state)
        ):
            raise UsageError(
                'state= takes a dict with text keys that do not start with "kerchive.".'
            )
        if on_change not in (None, "error", "warn", "new"):
            raise UsageError(f'on_change= takes "error", "warn" or "new", but got {on_change!r}.')
        if resume_from is not None and on_change == "new":
            raise UsageError("To begin a new run at a checkpoint, give it a URL and resume_from=.")
        if resume_from is not None and not resume:
            raise UsageError("resume_from= names a checkpoint to resume. Leave resume=False out.")
        is_file = resolve.has_path(resume_from) or isinstance(resume_from, Saved)
        if resume_from is not None and not is_file:
            resume_from = whole_number("step in resume_from=", resume_from)
        require_count("max_failures", max_failures or 0)
        check_rename(rename)
        if best is not None and not resolve.has_path(best):
            raise UsageError(f'best= takes a path or a URL, such as "best.h5", but got {best!r}.')
        if best is None and (monitor is not None or mode is not None):
            raise UsageError(
                "monitor= and mode= go with best=. For checkpoints, give them to Keep."
            )
        make_run = functools.partial(
            RunManager,
            keep=keep,
            filename=filename,
            incremental=incremental,
            storage_options=storage_options,
            cluster=cluster,
            timeout=timeout,
        )
        run = make_run(url)
        self.run = public_run(run)
        self.resumed: Resumed | None = None
        rule = keep or DEFAULT_KEEP
        mode = mode or (rule.mode if monitor in (None, rule.monitor) else "auto")
        monitor = rule.monitor if monitor is None else monitor
        direction.check(monitor, mode)
        self._settings = CheckpointSettings(
            run=run,
            schedule=Schedule(every_steps, every_epochs, every_seconds),
            state={} if state is None else state,
            metadata=metadata,
            code=code,
            architecture=architecture,
            background=background,
            resume=resume,
            verbose=verbose,
            resume_from=resume_from,
            rename=dict(rename or {}),
            on_change=on_change,
            max_failures=max_failures,
            signals=signal_handling.checked(signals),
            cluster=cluster,
            make_run=make_run,
            best=best,
            monitor=monitor,
            mode=mode,
        )
        self._model: Any = None
        self._public: PublicLoop | None = None
        # The dict that all callbacks were given as the last epoch ended, and may have added to.
        self._epoch_logs: dict[str, Any] = {}
        callbacks.accept_device_logs(self)

    @property
    def model(self) -> Any:
        return frameworks.unwrapped(self._model)

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model

    def set_model(self, model: Any) -> None:
        self._model = model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None, "_public": None, "_epoch_logs": {}}

    def _settings_for_fit(self) -> CheckpointSettings:
        """The settings of the `fit` that is starting. In a search, each has a run of its own."""
        subfolder = tuning.subfolder(self._settings.run.workers())
        return self._settings if subfolder is None else self._settings.for_trial(subfolder)

    def on_train_begin(self, logs: Any = None) -> None:
        fw, self.resumed, self._public = frameworks.of(self.model), None, None
        loop = running_fit(fw, self.model)
        if loop is None:
            warnings.warn(
                "This training loop is not one that kerchive knows, so Checkpoint saves and "
                "resumes between epochs alone. For a loop of your own, use kerchive.Run.",
                CheckpointWarning,
                stacklevel=2,
            )
            loop = self._public = PublicLoop(fw, self.model, getattr(self, "params", None) or {})
        elif sum(isinstance(callback, Checkpoint) for callback in loop.callbacks) > 1:
            raise UsageError("A fit can resume from one run only. Pass it one Checkpoint.")
        settings = self._settings_for_fit()
        self.run = public_run(settings.run)
        loop.attach(Session(fw, loop, self, settings, self._take_epoch_logs))

    def _take_epoch_logs(self) -> dict[str, Any]:
        logs, self._epoch_logs = self._epoch_logs, {}
        return logs

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch_logs = {} if logs is None else logs
        if self._public is not None:
            self._public.end_epoch(logs or {})

    def on_train_end(self, logs: Any = None) -> None:
        public, self._public = self._public, None
        if public is not None:
            public.end_training()
