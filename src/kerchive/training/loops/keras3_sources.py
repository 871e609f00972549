"""How each of Keras 3's data adapters gets back to the middle of a pass over its data."""

import collections
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from kerchive.frameworks import randomness, releases
from kerchive.frameworks.framework import Framework
from kerchive.training.loops import grain_data
from kerchive.training.loops.loop import GENERATOR, new_draws, pipeline_of
from kerchive.training.loops.own_state import OwnState
from kerchive.training.loops.private_names import PrivateNames, unheeded
from kerchive.training.loops.schema import Passes, SequenceState, ShuffleState
from kerchive.training.loops.sequences import WatchedSequence


def _drop(iterator: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(iterator, count), 0)


def batches_per_item(fw: Framework, feed: Any) -> int:
    """The batches in one item of the adapter's: a whole execution's on JAX from Keras 3.16."""
    parameters = inspect.signature(feed.data_adapter.get_jax_iterator).parameters
    return feed.steps_per_execution if fw.backend == "jax" and "super_batch" in parameters else 1


def has_accelerator() -> bool:
    import jax

    return bool(jax.default_backend() != "cpu")


class DataSource:
    """Follows an adapter's passes over its data, and returns to a position in the last one.

    This base reads the batches that it skips, which serves for any adapter.
    """

    def __init__(self, fw: Framework, feed: Any, own: OwnState | None, reasons: list[str]) -> None:
        self._fw = fw
        self._feed = feed
        self._adapter = feed.data_adapter
        self._open = functools.partial(type(feed)._get_iterator, feed)
        self._own = own
        self.reasons = reasons
        # What it patches holds until the next pass.
        self._private = PrivateNames(reasons)
        # The batches taken in each pass, and the state as the last one was opened and begun.
        self.passes: list[int] = []
        self._opened: ShuffleState | None = None
        self._begun: ShuffleState | None = None
        self._prepare()

    def _prepare(self) -> None:
        """Get ready to follow the adapter. An AttributeError means that it is not as expected."""

    def open(self) -> Any:
        """Start a pass, note what decides its order, and return the adapter's iterable."""
        self._private.undo()
        self.passes.append(0)
        self._opened, self._begun = self._shuffle_state(), None
        return self._open()

    def took(self, batches: int) -> None:
        """Count the batches of a step."""
        self.passes[-1] += batches

    def epoch_began(self) -> None:
        """Note the shuffle state again if a pass that the last epoch opened is begun only now."""
        if self.passes and not self.passes[-1]:
            self._begun = self._shuffle_state()

    def _shuffle_state(self) -> ShuffleState:
        return ShuffleState(getattr(self._adapter, "_epoch", None), randomness.of_data())

    def _return_to(self, state: ShuffleState | None) -> None:
        if state is not None:
            randomness.put_for_data(state.random)
            self._set_epoch(state.epoch)

    def _set_epoch(self, epoch: int | None) -> None:
        if epoch is not None:
            self._private.write(self._adapter, "_epoch", epoch)

    def _check_seeding(self, *, is_shuffled: bool) -> None:
        """Note if the adapter lacks the count of epochs that seeds its shuffle from Keras 3.16."""
        release = releases.numbers(self._fw.version)
        if is_shuffled and release >= (3, 16) and not hasattr(self._adapter, "_epoch"):
            self.reasons.append(unheeded(f"{type(self._adapter).__name__}._epoch"))

    def state(self) -> Passes:
        epoch = getattr(self._adapter, "_epoch", None)
        return Passes(np.array(self.passes, np.int64), epoch, self._opened, self._begun)

    def rewind(self, stored: Passes, *, is_over: bool, in_epoch: bool) -> Any:
        """Return the last pass's iterator, where it stood. `is_over`: it will not be read again."""
        self.passes = stored.passes.tolist()
        self._opened, self._begun = stored.opened, stored.begun
        self._replay(stored, is_over=is_over)
        iterator = None
        if not is_over:
            self._return_to(self._opened)
            iterator = self._resumed(self.passes[-1]) if self.passes[-1] else iter(self._open())
        self._set_epoch(stored.epoch)
        return iterator

    def settle(self, stored: Passes) -> None:
        """Finish a `rewind`, once Keras has begun the epoch again."""

    def _replay(self, stored: Passes, *, is_over: bool) -> None:
        """Do what earlier passes did to the source."""

    def _resumed(self, taken: int) -> Any:
        """A new iterator over the last pass, with `taken` batches skipped."""
        iterator = iter(self._open())
        self._return_to(self._begun)
        if getattr(iterator, "_num_workers", None) == 0 and iterator._dataset_kind == 0:
            _drop(iterator._sampler_iter, taken)
        else:
            self.drop(iterator, taken)
        return iterator

    def drop(self, iterator: Any, batches: int) -> None:
        _drop(iterator, -(-batches // batches_per_item(self._fw, self._feed)))

    def _reads_ahead(self) -> bool:
        """Whether Keras loads batches before the step that needs them."""
        return has_accelerator() if self._fw.backend == "jax" else self._fw.backend == "tensorflow"


class _GeneratorSource(DataSource):
    """A Python generator, whose position cannot be saved."""

    def _replay(self, stored: Passes, *, is_over: bool) -> None:
        self.reasons.append(GENERATOR)

    def _resumed(self, taken: int) -> Any:
        # Reading an endless one up to its old position could take as long as the training did.
        return iter(self._open()) if self._feed.steps_per_epoch else super()._resumed(taken)


class _UnknownSource(DataSource):
    """An adapter that kerchive does not know, or that is not as expected."""

    def _replay(self, stored: Passes, *, is_over: bool) -> None:
        kind = type(self._adapter).__name__.removesuffix("Adapter")
        self.reasons.append(f"a {kind} may not repeat its order; use a PyDataset")


class _ArraySource(DataSource):
    """Arrays. On JAX, batches are skipped by their indices alone."""

    def _replay(self, stored: Passes, *, is_over: bool) -> None:
        self._check_seeding(is_shuffled=bool(self._adapter._shuffle))
        is_seeded = hasattr(self._adapter, "_epoch") or self._fw.backend != "tensorflow"
        if self._adapter._shuffle and not is_seeded:
            advice = "upgrade Keras, or pass kerchive.Batches(x, y) to fit"
            self.reasons.append(new_draws("the shuffle of the arrays", advice))

    def _resumed(self, taken: int) -> Any:
        if self._fw.backend != "jax":
            return super()._resumed(taken)
        self._return_to(self._begun)
        original, tree = self._adapter._get_iterator, self._fw.objects.keras.tree

        def rest_of(cut: Callable[..., Any], inputs: Any) -> Iterator[Any]:
            for indices in later:
                part = functools.partial(cut, indices=indices)
                yield tree.map_structure(lambda x, part=part: x if x is None else part(x), inputs)

        later = original(lambda _, indices: indices, 0)
        _drop(later, taken)
        self._private.patch(self._adapter, "_get_iterator", rest_of)
        return iter(self._open())


class _TfDataSource(DataSource):
    """A tf.data pipeline, whose shuffles are moved on by replaying earlier passes."""

    def _prepare(self) -> None:
        self._pipeline = pipeline_of(self._adapter._dataset)

    def _shuffle_state(self) -> ShuffleState:
        return replace(super()._shuffle_state(), layer_seeds=self._pipeline.layer_seeds())

    def _return_to(self, state: ShuffleState | None) -> None:
        super()._return_to(state)
        if state is not None:
            self._pipeline.set_layer_seeds(state.layer_seeds)

    def state(self) -> Passes:
        return replace(super().state(), seeds=self._pipeline.seeds)

    def _replay(self, stored: Passes, *, is_over: bool) -> None:
        self.reasons += self._pipeline.hazards(stored.seeds)
        if self._pipeline.reshuffles:
            for taken in self.passes if is_over else self.passes[:-1]:
                self.drop(iter(self._open()), self._pipeline.batches_to_replay(taken))


class _GrainSource(DataSource):
    """A Grain dataset, which every pass reads alike, and whose iterator takes a stored state."""

    def _prepare(self) -> None:
        self._passes = grain_data.Passes(self._adapter._dataset)
        self._stored_state: str | None = None
        self._adapter._dataset = self._passes.followed
        if self._fw.backend == "tensorflow":
            # The feed has made its pipeline already, from the dataset as it was.
            spread = self._feed._distribute_strategy.experimental_distribute_dataset
            self._feed._distributed_dataset = spread(self._adapter.get_tf_dataset())

    def took(self, batches: int) -> None:
        super().took(batches)
        if self._passes.current is not None:
            self._passes.current.forget_before(self.passes[-1])

    def state(self) -> Passes:
        current = self._passes.prepared or self._passes.current
        taken = self.passes[-1] if self.passes else 0
        return replace(super().state(), iterator=current.state_after(taken) if current else None)

    def _replay(self, stored: Passes, *, is_over: bool) -> None:
        self._stored_state = stored.iterator

    def _resumed(self, taken: int) -> Any:
        passes = self._passes
        passes.prepared = grain_data.Pass.resumed(passes.dataset, taken, self._stored_state)
        iterator = iter(self._open())
        self._return_to(self._begun)
        return iterator


class _IndexDataset:
    """A dataset whose batches are their own indices."""

    def __init__(self, num_batches: int | None) -> None:
        self.num_batches = num_batches

    def __getitem__(self, index: int) -> int:
        return index


class _SkippingDataset:
    """A dataset whose skipped batches are None, which Keras's loading workers pass over."""

    def __init__(self, dataset: Any, skipped: set[int]) -> None:
        self.dataset = dataset
        self.skipped = skipped
        self.num_batches = dataset.num_batches

    def __getitem__(self, index: int) -> Any:
        return None if index in self.skipped else self.dataset[index]


class _PyDatasetSource(DataSource):
    """A PyDataset, whose epoch hooks are replayed and whose skipped batches are not loaded."""

    def _prepare(self) -> None:
        assert self._own is not None
        self._watched = WatchedSequence(self._adapter.py_dataset, self._own)
        self._adapter.py_dataset = self._watched
        self._workers = self._adapter.enqueuer
        self._is_finite = self._adapter.num_batches is not None
        self._has_leftovers = self._workers is not None and self._is_finite
        if self._has_leftovers:
            # Keras would serve what its first look at the data left, in a number that varies.
            self._workers.ready_queue.queue.clear()

    def state(self) -> Passes:
        sequence = self._watched.state()
        return replace(super().state(), calls=sequence.calls, own=sequence.own)

    def rewind(self, stored: Passes, *, is_over: bool, in_epoch: bool) -> Any:
        iterator = super().rewind(stored, is_over=is_over, in_epoch=in_epoch)
        self._watched.is_muted = in_epoch
        return iterator

    def settle(self, stored: Passes) -> None:
        self._watched.is_muted = False

    def _replay(self, stored: Passes, *, is_over: bool) -> None:
        assert stored.own is not None
        self.reasons += self._watched.rewind(SequenceState(stored.calls, stored.own))
        self._check_seeding(is_shuffled=self._adapter.shuffle and self._is_finite)
        if self._workers is not None and (is_over or not self.passes[-1]):
            self.reasons += self._watched.read_ahead_hazards([0])
        if self._has_leftovers and self._adapter.shuffle and not hasattr(self._adapter, "_epoch"):
            self.reasons.append(
                "this Keras shuffles a PyDataset that has workers on another thread; upgrade "
                "Keras, or pass shuffle=False"
            )
        if self._has_leftovers and self._feed.num_batches != self._adapter.num_batches:
            self.reasons.append(
                "Keras carries a varying number of batches between epochs if a PyDataset has "
                "workers and steps_per_epoch is not its length; leave one of them out"
            )

    def _order(self) -> Iterator[int]:
        """The indices of the pass's batches, in the order that Keras's adapter gives them."""
        twin = copy.copy(self._adapter)
        twin.py_dataset, twin.enqueuer = _IndexDataset(self._watched.num_batches), None
        twin._standardize_batch = lambda index: index
        order: Iterator[int] = twin._get_iterator()
        return order

    def _resumed(self, taken: int) -> Any:
        self._return_to(self._begun)
        adapter, order = self._adapter, self._order()
        skipped: set[int] = set()
        if self._is_finite:
            skipped.update(itertools.islice(order, taken))
        else:
            _drop(order, taken)
        order, ahead = itertools.tee(order)
        if self._workers is not None or self._reads_ahead():
            self.reasons += self._watched.read_ahead_hazards(ahead)
        del ahead
        if self._workers is None:
            name = "_finite_generator" if self._is_finite else "_infinite_generator"
            load = self._watched.__getitem__
            self._private.patch(
                adapter, name, lambda: map(adapter._standardize_batch, map(load, order))
            )
        elif not self._is_finite:
            # What its first look at the data took is lost to Keras, and so to us.
            workers, waiting = self._workers, self._workers.ready_queue.queue
            early = [waiting.popleft() for _ in range(min(taken, len(waiting)))]
            _drop(workers.indices, taken - len(early))
        else:
            left, whole = adapter.num_batches - len(skipped), adapter._finite_enqueuer_generator
            without = _SkippingDataset(self._watched.dataset, skipped)
            self._private.patch(self._workers, "py_dataset", without)
            self._private.patch(
                adapter, "_finite_enqueuer_generator", lambda: itertools.islice(whole(), left)
            )
        return iter(self._open())


class _ResumedLoader:
    """A DataLoader whose next pass is one that is under way."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        self._loader = loader
        self._iterator = iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        # A loader's iterator starts again if it is asked for an iterator.
        return iter(functools.partial(next, self._iterator), self)


class _DataLoaderSource(DataSource):
    """A PyTorch DataLoader, whose order comes from its sampler's and the global generators."""

    _own: OwnState

    def _prepare(self) -> None:
        self._loader = self._adapter._dataloader

    def _shuffle_state(self) -> ShuffleState:
        return replace(super()._shuffle_state(), own=self._own.get())

    def _return_to(self, state: ShuffleState | None) -> None:
        super()._return_to(state)
        if state is not None:
            self._own.put(state.own)

    def state(self) -> Passes:
        return replace(super().state(), own=self._own.get())

    def settle(self, stored: Passes) -> None:
        self.reasons += self._own.put(stored.own)

    def _replay(self, stored: Passes, *, is_over: bool) -> None:
        finished_passes = len(self.passes) if is_over else len(self.passes) - 1
        if self._loader.persistent_workers and finished_passes > 0:
            # Only the first pass starts the workers, and draws their seed.
            iter(self._loader)
            if self._own.changes_on(self._load_one):
                where = "the DataLoader's persistent workers"
                self.reasons.append(new_draws(where, "leave persistent_workers out"))

    def _load_one(self) -> None:
        dataset = self._loader.dataset
        if hasattr(dataset, "__iter__"):
            next(iter(dataset), None)
        else:
            dataset[0]

    def _resumed(self, taken: int) -> Any:
        # Only on PyTorch does Keras start the loader before the first batch is wanted.
        if self._fw.backend != "torch":
            self._return_to(self._begun)
        iterator = iter(self._loader)
        if self._fw.backend == "torch":
            self._return_to(self._begun)
        if self._loader.num_workers == 0 and iterator._dataset_kind == 0:
            _drop(iterator._sampler_iter, taken)
        else:
            # Workers draw from generators of their own, which only reading moves on.
            _drop(iterator, taken)
        is_ahead = self._loader.num_workers == 0 and self._reads_ahead()
        if is_ahead and self._own.changes_on(self._load_one):
            where = "the DataLoader's dataset, as Keras loads its batches ahead"
            self.reasons.append(new_draws(where, "give it num_workers=1"))
        self._private.patch(self._adapter, "_dataloader", _ResumedLoader(self._loader, iterator))
        return iter(self._open())


_SOURCES: dict[str, type[DataSource]] = {
    "ArrayDataAdapter": _ArraySource,
    "GeneratorDataAdapter": _GeneratorSource,
    "GrainDatasetAdapter": _GrainSource,
    "PyDatasetAdapter": _PyDatasetSource,
    "TFDatasetAdapter": _TfDataSource,
    "TorchDataLoaderAdapter": _DataLoaderSource,
}


def source_for(fw: Framework, feed: Any, own: OwnState | None, reasons: list[str]) -> DataSource:
    """The `DataSource` for the feed's adapter."""
    try:
        cls = _SOURCES.get(type(feed.data_adapter).__name__, _UnknownSource)
        return cls(fw, feed, own, reasons)
    except AttributeError:
        return _UnknownSource(fw, feed, own, reasons)
