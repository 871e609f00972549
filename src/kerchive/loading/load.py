"""`load`."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from numpy.typing import NDArray

from kerchive import collector, frameworks, threads
from kerchive.architecture.building import model as loader
from kerchive.architecture.trust import Consent
from kerchive.distributed import TIMEOUT_SECONDS, ClusterChoice, WorkerGroup, calls, worker_group
from kerchive.errors import UsageError
from kerchive.formats.base import ModelFile
from kerchive.frameworks import Framework
from kerchive.legacy import importing, running
from kerchive.legacy.readers.file import KerasFile
from kerchive.loading import checks, sources
from kerchive.loading.restore import restorer
from kerchive.locations import PathOrFile, label, options_for_each
from kerchive.snapshot import Tensors, paths, rank_view
from kerchive.snapshot.regions import Region


class _ReadAhead(Tensors):
    """Reads a model's tensors on other threads while its layers are being built."""

    def __init__(self, file: ModelFile, pool: threads.Pool, *, compile: bool) -> None:
        self._file = file
        self._pool = pool
        unwanted = {paths.STATE, paths.METADATA, paths.RANKS}
        if not compile:
            unwanted.update(file.manifest.state.optimizers)
        self._wanted = [p for p in file.manifest.tensors if unwanted.isdisjoint(paths.lineage(p))]
        self._coming: dict[Region, tuple[Future[list[NDArray[Any]]], int]] = {}
        self._has_variables = False

    def start(self, fw: Framework) -> None:
        """Read the constants, and the variables too if they will keep that very memory."""
        state = self._file.manifest.state
        # Constants go first, as the layers are built from them.
        batches = [[path for path in self._wanted if path not in state.variables]]
        self._has_variables = fw.variables.adopts_arrays() and not state.cast_from
        if self._has_variables:
            batches.append([path for path in self._wanted if path in state.variables])
        for batch in batches:
            future = self._pool.submit(self._file.read, batch)
            self._coming |= {Region(path): (future, index) for index, path in enumerate(batch)}

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        rest = [region for region in wanted if region not in self._coming]
        ready = dict(zip(rest, self._file.read_regions(rest), strict=True))
        for region in set(wanted).difference(rest):
            # Each array is returned only once, as the caller may change it.
            future, index = self._coming.pop(region)
            ready[region] = future.result()[index]
        return [ready[region] for region in wanted]

    @property
    def is_remote(self) -> bool:
        return not self._has_variables and self._file.is_remote


def _by_name(custom_objects: Mapping[str, Any] | Iterable[Any] | None) -> dict[str, Any]:
    if custom_objects is None or isinstance(custom_objects, Mapping):
        return dict(custom_objects or {})
    if isinstance(custom_objects, Iterable):
        items: list[Any] = list(custom_objects)
        if all(hasattr(item, "__name__") for item in items):
            return {item.__name__: item for item in items}
    raise UsageError("custom_objects= takes a dict of classes and functions by name, or a list.")


def load(
    source: PathOrFile,
    *,
    weights: "PathOrFile | None" = None,
    base: "PathOrFile | None" = None,
    custom_objects: Mapping[str, Any] | Iterable[Any] | None = None,
    trusted: str | Iterable[str] = (),
    run_code: bool = False,
    compile: bool = True,
    generators: bool = False,
    into: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cluster: ClusterChoice = None,
    timeout: float = TIMEOUT_SECONDS,
) -> Any:
    """Build the model in a file, ready to predict and to go on training.

    Nothing is built until the whole file has passed the trust check.

    Args:
        source: A path, a URL, an open binary file, or an open h5py file or group. A run's
            folder stands for its latest checkpoint.
        weights: A file of weights, which take the place of any in `source`. It goes with an
            architecture in JSON.
        base: The file that was `save`'s `base=`, if it is not in the same folder.
        custom_objects: Classes and functions that the model uses, by name.
        trusted: Modules and packages from which the file may import classes and functions.
        run_code: Let the file run code that it stores: what `code=True` stored, and lambdas
            that do more than compute.
        compile: False leaves out the optimizer, the loss and the metrics.
        generators: Also set the process's random generators that the file holds, so that training
            goes on bit for bit where it draws from them.
        into: "keras3" or "tf_keras". By default, a kerchive file loads into the Keras that wrote
            it, and any other file into Keras 3. With `run_code=True`, a SavedModel loads into
            tf_keras if that is installed.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`.
        timeout: Seconds to wait for another worker.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> copy = kerchive.load("model.h5")
        >>> np.array_equal(copy.predict(x, verbose=0), model.predict(x, verbose=0))
        True

    When your code has changed:
        - If a class has moved, put its new module in `trusted`. kerchive looks for the name in each
          trusted module, as it does for old files, which name no module.
        - If a class was renamed, pass `custom_objects={"Old": New}`.
        - If `__init__` or `build` sets a new attribute, kerchive works out its value. It runs the
          constructor on a spare instance if the arguments were plain values, and otherwise only the
          statements that set the attribute.
        - If that attribute has weights, or needs an argument that was not stored, you get a
          `RebuildError`. Build the model yourself, and use `restore`.

    Files from a newer Keras:
        A file from a newer Keras 3 opens on an older one. Arguments that the older one lacks are
        dropped if they were not in use.

    Consent:
        - Keras's own names are allowed by kind, not by module. So an application's
          `preprocess_input` is allowed, and `keras.utils.get_file` is not.
        - A full name in `custom_objects`, such as `"keras.layers.Dropout"`, replaces Keras's own
          class or function in a kerchive file.
        - What the check cannot read in advance needs `run_code=True`, or is refused.
        - A lambda that only computes cannot make a very large number, list or NumPy array. It can
          ask for a large tensor, as any layer can.

    Random generators:
        On PyTorch, a file holds the generators of the CPU, of the device that Keras computes on,
        and of each CUDA or XPU device. A file from release 0.1 does not record
        `include_optimizer=False`, so save it again if its layers should draw new seeds.
    """
    if not isinstance(run_code, bool):
        raise UsageError(f"run_code= takes True or False, but got {run_code!r}.")
    consent = Consent(_by_name(custom_objects), checks.names_in(trusted, "trusted"), run_code)
    workers = worker_group(cluster, timeout)
    generation = importing.generation(into)

    for_source, for_weights, for_base = options_for_each(
        storage_options, source, weights or source, base or source
    )

    @collector.pausing
    def build(file: ModelFile, beside: KerasFile | None = None) -> Any:
        with checks.explaining_failures(file):
            if file.is_native:
                return _load_native(
                    workers, file, generation, consent, compile=compile, generators=generators
                )
            with contextlib.closing(file):
                if running.applies(file, generation, consent):
                    return running.load(file, consent, compile=compile)
                return importing.load_foreign(
                    file, generation, consent, compile=compile, weights=beside
                )

    with calls.on_all_workers(workers, f"load {label(source)}"), contextlib.ExitStack() as files:
        found = sources.find_to_read(workers, source, for_source, base, for_base)
        if isinstance(found, ModelFile) and weights is not None:
            files.callback(found.close)
        filling = None
        if weights is not None:
            filling = sources.find_to_read(workers, weights, for_weights, base, for_base)
        if isinstance(filling, ModelFile):
            files.callback(filling.close)
        is_bare = importing.is_architecture_alone(found)
        if is_bare and isinstance(filling, KerasFile) and filling.stored.has_weights:
            # Built together, since the config says in which order such a file lists the weights.
            return sources.use(workers, found, lambda file: build(file, filling))
        if is_bare and isinstance(filling, ModelFile) and filling.manifest.state.left_out:
            raise UsageError(
                f"{filling.name} holds only a part of a model, and the rest would be random. Load "
                "the model with whole weights, and then pass it to restore()."
            )
        model = sources.use(workers, found, build)
        if filling is not None:
            fill = restorer(
                workers,
                model,
                state=None,
                only=None,
                rename=None,
                strict=True,
                generators=generators,
            )
            sources.use(workers, filling, fill)
        elif is_bare:
            warnings.warn(
                f"{label(source)} holds an architecture alone, so the model's weights are random. "
                "Give their file as weights=, or pass the model to restore().",
                stacklevel=2,
            )
        return model


def _load_native(
    workers: WorkerGroup,
    file: ModelFile,
    generation: str | None,
    consent: Consent,
    *,
    compile: bool,
    generators: bool,
) -> Any:
    with (
        threads.Pool(1, "kerchive-read-ahead") as pool,
        # Closed first, so that a failed load does not wait for the rest of a download.
        contextlib.closing(file),
    ):
        tensors = _ReadAhead(file, pool, compile=compile)
        snapshot = rank_view.view(file.snapshot().with_tensors(tensors), *workers.seat)
        loader.architecture_of(snapshot)
        written_by = file.manifest.writer.framework
        if (written_by, generation) == ("keras2", "keras3"):
            return importing.load_from_tf_keras(snapshot, consent, compile=compile)
        if generation not in (None, written_by):
            raise UsageError(f"Keras 3 wrote {file.name}, so it does not load into tf_keras.")
        fw = frameworks.named(written_by)
        state = file.manifest.state
        # A layer that is not built keeps its initialisers' seeds, which must then be new ones.
        is_built = all(layer.built for layer in state.layers.values())
        with fw.seeds.drawn_aside() if is_built else contextlib.nullcontext():
            model = loader.load(
                fw,
                snapshot,
                consent,
                compile=compile,
                stored_bytes=file.manifest.tensor_bytes(),
                generators=generators,
                on_cleared=lambda: tensors.start(fw),
            )
        if state.without_optimizer and not generators:
            loader.draw_new_seeds(fw, model)
        return model
