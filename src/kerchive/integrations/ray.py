"""A `Checkpoint` whose run is Ray's: Ray stores the files, prunes them, and picks the latest."""

import dataclasses
import functools
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import ray.train
import xxhash

from kerchive.errors import FormatError, UsageError
from kerchive.reports import Saved
from kerchive.runs.keep import Keep
from kerchive.training import checkpoint
from kerchive.training.manager import as_number
from kerchive.training.settings import CheckpointSettings

# The arguments that Ray's own settings replace, each with the way out.
_RAYS_OWN = {
    "keep": "Use Ray's CheckpointConfig.",
    "filename": "Ray names the checkpoints.",
    "incremental": "Ray prunes each checkpoint by itself, so they can share no file.",
    "background": "Ray needs all workers to report at the same step.",
}
_SCRATCH = ".kerchive-scratch-"
_OWN_SCRATCH = f"{_SCRATCH}{os.urandom(4).hex()}-"
# For each model: this worker's scratch folder, and the folder of its run.
_folders: weakref.WeakKeyDictionary[Any, tuple[Path, str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Worker:
    """This process's place in Ray Train or Ray Tune."""

    # `ray.train` or `ray.tune`, which have the same three names.
    api: Any
    rank: int = 0
    size: int = 1

    @classmethod
    def find(cls) -> "_Worker":
        try:
            context = ray.train.get_context()
            if (rank := context.get_world_rank()) is not None:
                return cls(ray.train, rank, context.get_world_size())
        except (RuntimeError, DeprecationWarning):
            pass  # Ray raises the second in a function of Tune's.
        from ray import tune

        if tune.get_context().get_trial_id() is None:
            raise UsageError(
                "kerchive.ray.Checkpoint works in a function that Ray Train or Ray Tune runs. "
                "Elsewhere, use kerchive.Checkpoint with a URL."
            )
        return cls(tune)

    def shared_folder(self) -> Path | None:
        """Ray Train's folder for this run, if that is on a disk, which all nodes must then see."""
        if self.api is not ray.train:
            return None
        storage = self.api.get_context().get_storage()
        is_on_disk = storage.storage_filesystem.type_name == "local"
        return Path(storage.experiment_fs_path) if is_on_disk else None

    def run_id(self, best: Any) -> str:
        """A name for this run or trial and its `best=`, which a restart keeps."""
        context = self.api.get_context()
        name = context.get_experiment_name() if self.api is ray.train else context.get_trial_id()
        return xxhash.xxh64_hexdigest(f"{name} {best}".encode(errors="replace"))


def _new_scratch(shared: Path | None) -> Path:
    """A folder for a model's run. In `shared`, workers on other nodes can write their parts."""
    if shared is None:
        return Path(tempfile.mkdtemp(prefix="kerchive-ray-"))
    for earlier in shared.glob(f"{_SCRATCH}*"):
        if not earlier.name.startswith(_OWN_SCRATCH):
            # A chief that was killed has left it.
            shutil.rmtree(earlier, ignore_errors=True)
    (own := shared / f"{_OWN_SCRATCH}{os.urandom(4).hex()}").mkdir(parents=True)
    return own


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        # A bucket's mount has no links.
        shutil.copyfile(source, target)


def _link_into(shared: Path, given: Any, name: str) -> Any:
    """Store a checkpoint as Ray would, but without passing its bytes through the chief."""
    (shared / name).mkdir(exist_ok=True)
    for file in Path(given.path).iterdir():
        _link_or_copy(file, shared / name / file.name)
    return ray.train.Checkpoint.from_directory(shared / name)


class Checkpoint(checkpoint.Checkpoint):
    """A Keras callback that reports metrics and checkpoints to Ray, and resumes from Ray's.

    Every worker passes one to `fit`. It takes the arguments of `kerchive.Checkpoint`, but for the
    URL, `keep`, `filename`, `incremental` and `background`. It saves after each epoch unless
    `every_epochs` says otherwise, and reports each epoch's metrics, with the `epoch`.

    Examples:
        >>> import ray.tune
        >>> def train(config):
        ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        ...     model.compile(keras.optimizers.Adam(config["rate"]), "mse")
        ...     model.fit(x, y, epochs=2, verbose=0, callbacks=[kerchive.ray.Checkpoint()])
        >>> quiet = ray.tune.RunConfig(verbose=0)
        >>> tuner = ray.tune.Tuner(train, param_space={"rate": 0.01}, run_config=quiet)
        >>> tuner.fit()[0].metrics["epoch"]
        2

    Differences from the plain callback:
        - Training waits for each write. Use it for one model. After several `fit`s, each of Ray's
          checkpoints also has the last file of each earlier phase.
        - A checkpoint in mid-epoch has no validation metrics. If Ray ranks or stops by one, leave
          out `every_steps` and `every_seconds`.
        - A checkpoint with NaN weights is not handed over, and a resume is never "confirmed by the
          next step".
        - Give each trial its own `best=` file. A hidden record of it lies beside it.
        - Tune's schedulers may change a trial's settings. So there `on_change` defaults to "warn",
          and seeds and starting weights are not compared. "new" is not offered: give the Ray run a
          new name.
        - Tune's `training_iteration` counts reports, so use `epoch` as a scheduler's `time_attr`.
        - On CPUs, `JaxTrainer` does not call `jax.distributed.initialize`. Its workers then each
          add their own state to the checkpoint, and cannot use `every_seconds`.
    """

    def __init__(self, *, every_epochs: int | None = 1, **options: Any) -> None:
        for name in sorted(_RAYS_OWN.keys() & options.keys()):
            raise UsageError(f"kerchive.ray.Checkpoint takes no {name}=. {_RAYS_OWN[name]}")
        if options.get("on_change") == "new":
            raise UsageError('In place of on_change="new", give the Ray run a new name.')
        # Each model gets a folder in place of this one, where files wait for Ray to take them.
        unused, keep = tempfile.gettempdir(), Keep(last=1)
        super().__init__(unused, every_epochs=every_epochs, keep=keep, background=False, **options)
        # The number and the logs of an epoch that has ended, until they are reported.
        self._unreported: tuple[int, dict[str, Any]] | None = None

    def _settings_for_fit(self) -> CheckpointSettings:
        """Fetch Ray's checkpoint into a new folder, which is then the run of the model's `fit`s."""
        settings, self._unreported = self._settings, None
        worker, workers = _Worker.find(), settings.run.workers()
        # Ray's workers need not have formed a cluster, and each then has a state of its own.
        is_apart = workers.size < worker.size
        if is_apart and settings.schedule.seconds:
            raise UsageError(
                "These workers have formed no cluster, so they share no clock. Use every_steps=, "
                "or initialise the framework's distributed mode first."
            )
        self._part = f"rank-{worker.rank}" if is_apart and worker.rank else ""
        self._has_files = workers.is_chief
        if self.model not in _folders:
            is_shared = workers.is_chief and workers.size > 1
            scratch = _new_scratch(worker.shared_folder() if is_shared else None)
            weakref.finalize(self.model, shutil.rmtree, scratch, True)
            with workers.together("fetch Ray's checkpoint"):
                found = workers.from_chief(lambda: self._fetch(worker, scratch), str)
            _folders[self.model] = scratch, found
        self._scratch, folder = _folders[self.model]
        if worker.api is not ray.train:
            # A scheduler may hand a trial another's checkpoint, and other hyperparameters.
            on_change = settings.on_change or "warn"
            settings = dataclasses.replace(settings, on_change=on_change, compares_start=False)
        ranks = dict.fromkeys([worker.rank, *range(worker.size)] if is_apart else [0])
        records = tuple(f".kerchive-best-{worker.run_id(settings.best)}-{rank}" for rank in ranks)
        settings = dataclasses.replace(settings.in_folder(folder), best_records=records)
        self._directory = settings.run.directory
        return settings

    def _fetch(self, worker: _Worker, scratch: Path) -> str:
        folder, found = scratch / "run", worker.api.get_checkpoint()
        if found is not None:
            found.to_directory(str(folder))
            if not any((folder / self._part).glob("step-*.h5")):
                raise FormatError(
                    f"Ray's checkpoint {found.path} has no file of kerchive.ray.Checkpoint for "
                    "this worker. Give the Ray run a new name, or use as many workers as before."
                )
        return str(folder / self._part)

    def on_checkpoint(self, saved: Saved) -> None:
        """Hand a checkpoint to Ray. A subclass that overrides this must call it."""
        self._unreported = None
        metrics = saved.metrics | {"epoch": saved.epoch, "step": saved.step}
        api = _Worker.find().api
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            # One that has diverged must not displace the last finite one, which Ray would prune.
            is_given = self._has_files and not self._directory.marks[saved.name].non_finite
            if is_given:
                Path(folder, self._part).mkdir(exist_ok=True)
                # Beside it, the run has the last checkpoint of each earlier phase.
                for file in Path(saved.url).parent.glob("step-*.h5"):
                    _link_or_copy(file, Path(folder, self._part, file.name))
            options = {"checkpoint": api.Checkpoint.from_directory(folder) if is_given else None}
            if is_given and self._scratch.name.startswith(_SCRATCH):
                options["checkpoint_upload_fn"] = functools.partial(
                    _link_into, self._scratch.parent
                )
            api.report(metrics, **options)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Not a copy, as later callbacks may add metrics.
        self._unreported = epoch + 1, logs or {}
        super().on_epoch_end(epoch, logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._unreported is not None:
            (done, logs), self._unreported = self._unreported, None
            numbers = {name: as_number(value) for name, value in logs.items()}
            metrics = {name: number for name, number in numbers.items() if number is not None}
            _Worker.find().api.report(metrics | {"epoch": done})
