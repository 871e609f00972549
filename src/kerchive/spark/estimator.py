"""`KerasEstimator`."""

import csv
import io
import itertools
import os
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import xxhash
from pyspark import cloudpickle
from pyspark.errors import AnalysisException
from pyspark.ml import Estimator
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import SparkSession, functions

from kerchive import registry, stores
from kerchive.display import printable
from kerchive.errors import CheckpointWarning, UsageError
from kerchive.formats.base import NATIVE
from kerchive.frameworks import bootstrap
from kerchive.frameworks.metrics import LiveMetrics
from kerchive.locations import label
from kerchive.runs import direction, hidden_files
from kerchive.runs.keep import Keep, require_count
from kerchive.saving.save import save
from kerchive.spark import compiling, horovod, launching, persistence, schema
from kerchive.spark.column_mapping import ColumnMapping
from kerchive.spark.horovod import Store
from kerchive.spark.job import Job
from kerchive.spark.model import KerasModel
from kerchive.spark.params import DeclaredParams
from kerchive.spark.serialized_model import SerializedModel
from kerchive.stores.upload import write_bytes
from kerchive.training.checkpoint import Checkpoint
from kerchive.training.resumed import Resumed
from kerchive.training.run import Run

_HELD_OUT = "from the validation files"
_COUNTS = (
    "batch_size",
    "val_batch_size",
    "epochs",
    "num_proc",
    "checkpoint_every_steps",
    "train_steps_per_epoch",
    "validation_steps_per_epoch",
)


class KerasEstimator(Estimator, DeclaredParams, MLReadable, MLWritable):  # type: ignore[misc]
    """Trains a copy of a Keras model on a DataFrame, on several workers. See `explainParams()`.

    Each parameter has a getter and a setter, such as `setBatchSize`.

    Examples:
        >>> from pyspark.sql import SparkSession
        >>> rows = [([0.0, 1.0, 2.0, 3.0], [1.0, 0.0])] * 8
        >>> frame = SparkSession.builder.getOrCreate().createDataFrame(rows, ["x", "y"])
        >>> estimator = kerchive.spark.KerasEstimator(
        ...     model, feature_cols=["x"], label_cols=["y"], num_proc=1, store="store", verbose=0
        ... )
        >>> estimator.fit(frame).transform(frame).columns
        ['x', 'y', 'y__output']

    The files of a run:
        These lie under `<store>/runs/<run_id>/`:

        - `checkpoint.h5`, or `checkpoint_filename`: the trained model, or with `monitor` its best
          epoch. The name picks the format.
        - `checkpoints/`: a run, saved after each epoch and every `checkpoint_every_steps`.
        - `logs/history.csv`: each epoch's metrics.
        - `logs/train/` and `logs/validation/`: a copy of a `TensorBoard` callback's logs.

    Training:
        - Each task writes its rows to local disk, and trains in a child process with the
          framework's own collectives. It takes the GPU that Spark gave it, or else one of its
          host's in turn.
        - Classes from the driver's script travel as source. A trained optimizer keeps its state.
        - Rows are spread evenly, to within the number of input partitions. A worker with fewer rows
          repeats some, in validation too. With `train_steps_per_epoch`, each epoch goes on where
          the last stopped.
        - The workers compare their weights after each epoch's third step and at its end, and stop
          if they differ. On PyTorch, your own `train_step` must call `self.ddp_model(x)`.
        - Missing columns, wrong types and too few task slots fail before any job starts.
        - `fit_on_parquet()` without a path reads the store's `intermediate_train_data`, and
          validates on `intermediate_val_data` if that exists.

    Resuming:
        If the `run_id` had finished, `fit` warns, or raises if the rows or the settings have
        changed. An unfinished run goes on with a warning, and starting weights are not compared. On
        tf_keras with several workers, a resume reads the earlier batches again. In a
        `CrossValidator`, each fit gets its own `run_id`.

    Arguments from Horovod:
        `checkpoint_callback` and `data_module` are refused. These have no effect, and warn:
        `categorical_cols`, `compress_sparse_cols`, `continuous_cols`, `gradient_compression`,
        `inmemory_cache_all`, `label_shapes`, `mp_start_method`, `partitions_per_process`,
        `reader_pool_type`, `shuffle_buffer_size`, `train_reader_num_workers` and
        `val_reader_num_workers`.
    """

    declared: ClassVar[dict[str, tuple[Any, str]]] = {
        "model": (None, "the Keras model, which is left as it is"),
        "optimizer": (None, "as for compile; without it and loss, the model must be compiled"),
        "loss": (None, "as for compile"),
        "loss_weights": (None, "as for compile"),
        "metrics": (None, "as for compile"),
        "callbacks": (None, "Keras callbacks, of which each worker gets a copy"),
        "custom_objects": (None, "what names in loss, metrics and optimizer stand for"),
        "feature_cols": (None, "a column for each input, or several for the only one"),
        "label_cols": (None, "a column for each output"),
        "sample_weight_col": (None, "a column of weights"),
        "validation": (None, "a fraction of the rows, or a column that marks them"),
        "batch_size": (32, "rows in each worker's batch"),
        "val_batch_size": (None, "the same for validation; batch_size by default"),
        "epochs": (1, "epochs in all, those of an earlier fit of this run included"),
        "train_steps_per_epoch": (None, "by default, one pass over the rows"),
        "validation_steps_per_epoch": (None, "by default, one pass over the rows"),
        "shuffle": (True, "whether each pass takes the rows in a new order"),
        "random_seed": (None, "by default, one that follows from run_id"),
        "transformation_fn": (None, "takes and returns each batch, as a pandas DataFrame"),
        "num_proc": (None, "the number of workers; by default, all task slots"),
        "use_gpu": (True, "whether each worker takes a GPU, where there are any"),
        "backend_env": (None, "environment variables for the processes that train"),
        "verbose": (1, "as for fit, on the chief"),
        "store": (None, "a URL that the driver and the chief can reach"),
        "storage_options": (None, "options for the store's driver, which are never saved"),
        "run_id": (None, "the run's name; the same name goes on from its last checkpoint"),
        "checkpoint_filename": ("checkpoint.h5", "the name of the trained model's file"),
        "checkpoint_every_steps": (None, "also take checkpoints within an epoch"),
        "monitor": (None, "keep the epoch that is best by this metric, and not the last"),
        "mode": ("auto", 'whether monitor is better when low ("min") or high ("max")'),
    }

    def __init__(self, model: Any = None, **params: Any) -> None:
        DeclaredParams.__init__(self, model=model, **params)

    def setParams(self, **values: Any) -> Self:
        return super().setParams(**horovod.translated(values))

    def write(self) -> Any:
        model, store = self.getModel(), self.getStore()
        replaced: dict[str, Any] = {}
        if hasattr(store, "prefix_path"):
            replaced["store"] = Store.of(store)
        if compiling.is_own_optimizer(model, self.getOptimizer()):
            replaced["optimizer"] = None  # The model holds it, with its state.
        return persistence.StageWriter(self, replaced)

    @classmethod
    def read(cls) -> Any:
        return persistence.StageReader(cls)

    def fitMultiple(self, dataset: Any, paramMaps: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Fit each map as a run of its own, or a cross-validation's folds would resume one."""
        maps = [{**params, self.run_id: _new_run_id(self.getRunId())} for params in paramMaps]
        fitted: Iterator[tuple[int, Any]] = super().fitMultiple(dataset, maps)
        return fitted

    def fit_on_parquet(self, path: Any = None, params: Any = None) -> KerasModel:
        """Fit on the Parquet files at `path`: by default, those that the store has prepared."""
        if isinstance(path, Mapping):
            path, params = None, path
        stage, read = self.copy(params), SparkSession.active().read.parquet
        if path is None and stage.getStore() is None:
            raise UsageError("Give fit_on_parquet the path of the files.")
        store = None if path is not None else Store.of(stage.getStore())
        rows = read(os.fspath(path) if store is None else store.get_train_data_path())
        if store is not None and (held_out := _parquet_at(store.get_val_data_path())) is not None:
            rows = rows.withColumn(_HELD_OUT, functions.lit(False)).unionByName(
                held_out.withColumn(_HELD_OUT, functions.lit(True)), allowMissingColumns=True
            )
            stage.setValidation(_HELD_OUT)
        fitted: KerasModel = stage.fit(rows)
        return fitted

    def _store(self, session: Any) -> Store:
        if self.getStore() is None and launching.is_local(session):
            return Store(tempfile.mkdtemp(prefix="kerchive-store-"))
        return Store.of(self.getStore())

    def _selected(
        self, frame: Any, mapping: ColumnMapping, seed: int
    ) -> tuple[Any, list[str], str | None]:
        """The columns that training needs, their names, and a name for the validation mark.

        Each row's hash and that mark are the last two columns.
        """
        columns, is_transformed = {}, self.getTransformationFn() is not None
        for name in mapping.features:
            may_be_text = is_transformed or mapping.takes_text(name)
            columns[name] = schema.values(frame, name, "feature_cols", may_be_text=may_be_text)
        for name in mapping.labels:
            columns[name] = schema.values(frame, name, "label_cols", may_be_text=is_transformed)
        if (weight := self.getSampleWeightCol()) is not None:
            columns[weight] = schema.scalar(frame, weight, "sample_weight_col")
        validation = self.getValidation()
        if isinstance(validation, str):
            mark = schema.scalar(frame, validation, "validation") > 0
        elif not validation or (isinstance(validation, float) and 0 < validation < 1):
            mark = functions.rand(seed) < validation if validation else functions.lit(False)
        else:
            raise UsageError(f"validation= takes a fraction or a column, but got {validation!r}.")
        every = [*columns.values(), functions.xxhash64(*columns.values()), mark]
        parts = (part.alias(f"_{n}") for n, part in enumerate(every))
        return frame.select(*parts), list(columns), str(validation) if validation else None

    def _fit(self, dataset: Any) -> KerasModel:
        """Check the parameters, train on the workers, and store the result from the driver."""
        launching.require_classic(dataset.sparkSession)
        for name in _COUNTS:
            require_count(name, self.getOrDefault(name))
        run_id, filename = self.getRunId() or _new_run_id(None), self.getCheckpointFilename()
        for name in (run_id, filename):
            if not isinstance(name, str) or name in ("", ".", "..") or re.search(r"[/\\]", name):
                raise UsageError(f"{printable(name)!r} must be a name without a folder.")
        if any(isinstance(callback, Checkpoint) for callback in self.getCallbacks() or ()):
            raise UsageError("The estimator takes its own checkpoints. Leave the Checkpoint out.")
        given = {n: self.getOrDefault(n) for n in ("optimizer", "loss", "loss_weights", "metrics")}
        model = compiling.compiled_copy(self.getModel(), given, self.getCustomObjects())
        mapping = ColumnMapping(model, self.columns("feature_cols"), self.columns("label_cols"))
        if not mapping.labels and (self.getLoss() is not None or self.getSampleWeightCol()):
            raise UsageError("Name the columns that the loss compares with, with label_cols=.")
        seed = self.getRandomSeed()
        seed = xxhash.xxh32_intdigest(run_id.encode()) >> 2 if seed is None else seed
        frame, columns, validation = self._selected(dataset, mapping, seed)
        workers = launching.workers_for(dataset.sparkSession, self.getNumProc())
        serialized = SerializedModel.of(model)
        if workers > 1:
            bootstrap.require_data_parallel(model)
        store = self._store(dataset.sparkSession)
        folder = f"{store.get_runs_path()}/{run_id}"
        options = {**(store.storage_options or {}), **(self.getStorageOptions() or {})} or None
        horovod.refuse_its_run(stores.address(folder, options), filename)
        keep = Keep(2)
        if monitor := self.getMonitor():
            direction.check(monitor, self.getMode())
            mode = direction.of_live(monitor, self.getMode(), LiveMetrics(model))
            keep = Keep(2, 1, monitor=monitor, mode=mode)
        run: dict[str, Any] = {
            "url": f"{folder}/checkpoints",
            "keep": keep,
            "storage_options": options,
        }
        # A store that the driver cannot write to should show before the training.
        hidden_files.write(probe := stores.address(folder, options).child(".kerchive-probe"), None)
        probe.delete()
        job = Job(
            mapping,
            columns,
            weight=self.getSampleWeightCol(),
            validation=validation,
            batch_size=self.getBatchSize(),
            val_batch_size=self.getValBatchSize() or self.getBatchSize(),
            epochs=self.getEpochs(),
            train_steps=self.getTrainStepsPerEpoch(),
            validation_steps=self.getValidationStepsPerEpoch(),
            shuffle=bool(self.getShuffle()),
            seed=seed,
            use_gpu=bool(self.getUseGpu()),
            verbose=self.getVerbose(),
            environment=serialized.environment(self.getBackendEnv()),
            logs=f"{folder}/logs",
            checkpoint=run | {"every_epochs": 1, "every_steps": self.getCheckpointEverySteps()},
            pickled=cloudpickle.dumps(
                (list(self.getCallbacks() or ()), self.getTransformationFn())
            ),
        )
        outcome = launching.train(frame, job, serialized, workers)
        self._report_resume(outcome.resumed)
        _restore_result(run, model)
        target = f"{folder}/{filename}"
        has_code = serialized.has_code and registry.for_target(filename).name == NATIVE
        save(model, target, code=has_code, storage_options=options, cluster=False)
        _write_log(stores.address(f"{job.logs}/history.csv", options), outcome.history)
        return KerasModel(
            model,
            feature_cols=self.columns("feature_cols"),
            label_cols=self.columns("label_cols"),
            array_cols=[name for name in mapping.labels if schema.is_array(dataset, name)],
            history=outcome.history,
            run_id=run_id,
        )

    def _report_resume(self, resumed: Resumed | None) -> None:
        if resumed is None:
            return
        if resumed.finished or resumed.exact is False or resumed.passed_over:
            damaged = "".join(
                f" {printable(name)} was passed over." for name in resumed.passed_over
            )
            warnings.warn(f"{resumed}{damaged}", CheckpointWarning, stacklevel=4)
        elif self.getVerbose():
            print(f"kerchive: {resumed}", file=sys.stderr)


def _new_run_id(stem: str | None) -> str:
    return f"{stem or 'keras'}_{int(time.time())}_{os.urandom(4).hex()}"


def _parquet_at(path: str) -> Any:
    """The rows of the Parquet files at a path. None if there is no such path."""
    try:
        return SparkSession.active().read.parquet(path)
    except AnalysisException as error:
        if "PATH_NOT_FOUND" not in str(error):
            raise
        return None


def _restore_result(arguments: dict[str, Any], model: Any) -> None:
    """Restore the best or the last checkpoint. A load would run code from the store."""
    run, url = Run(**arguments, cluster=False), arguments["url"]
    best = run.best() if arguments["keep"].best else None
    if run.restore(model, best.step if best else None) is None:
        raise UsageError(
            f"The driver sees no checkpoint in {label(url)}, where the workers saved theirs. "
            "Use a store that they share, such as HDFS or a bucket."
        )


def _write_log(file: stores.Address, history: dict[str, list[Any]]) -> None:
    rows = csv.writer(text := io.StringIO())
    rows.writerow(["epoch", *history])
    rows.writerows([n, *row] for n, row in enumerate(itertools.zip_longest(*history.values())))
    write_bytes(file, text.getvalue().encode())
