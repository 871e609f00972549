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

from kerchive.frameworks.fit import randomness
from kerchive.frameworks.fit.loop import GENERATOR, pipeline_of
from kerchive.frameworks.fit.own_state import OwnState
from kerchive.frameworks.fit.private_names import PrivateNames, unheeded
from kerchive.frameworks.fit.schema import Moment, Passes, SequenceState
from kerchive.frameworks.fit.sequences import Watched
from kerchive.frameworks.framework import Framework


def _drop(iterator: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(iterator, count), 0)


def batches_per_item(fw: Framework, feed: Any) -> int:
    """From Keras 3.16 on, an item on JAX holds all the batches of one execution."""
    parameters = inspect.signature(feed.data_adapter.get_jax_iterator).parameters
    return feed.steps_per_execution if fw.backend == "jax" and "super_batch" in parameters else 1


def has_accelerator() -> bool:
    import jax

    return bool(jax.default_backend() != "cpu")


class DataSource:
    """Reads the batches that it skips, which serves for any adapter."""

    def __init__(self, fw: Framework, feed: Any, own: OwnState | None, reasons: list[str]) -> None:
        self._fw = fw
        self._feed = feed
        self._adapter = feed.data_adapter
        self._open = functools.partial(type(feed)._get_iterator, feed)
        self._own = own
        self.reasons = reasons
        # What it patches holds until the next pass.
        self._private = PrivateNames(reasons)
        # The batches taken in each pass, and the moments at which the last one was made and begun.
        self.passes: list[int] = []
        self._opened: Moment | None = None
        self._begun: Moment | None = None
        self._prepare()

    def _prepare(self) -> None:
        """Get ready to follow the adapter. An AttributeError means that it is not as expected."""

    def open(self) -> Any:
        self._private.undo()
        self.passes.append(0)
        self._opened, self._begun = self._moment(), None
        return self._open()

    def epoch_began(self) -> None:
        """A pass that the last epoch made is begun only now."""
        if self.passes and not self.passes[-1]:
            self._begun = self._moment()

    def _moment(self) -> Moment:
        return Moment(getattr(self._adapter, "_epoch", None), randomness.of_data())

    def _return_to(self, moment: Moment | None) -> None:
        if moment is not None:
            randomness.put_for_data(moment.random)
            self._set_epoch(moment.epoch)

    def _set_epoch(self, epoch: int | None) -> None:
        if epoch is not None:
            self._private.write(self._adapter, "_epoch", epoch)

    def _check_seeding(self, is_shuffled: bool) -> None:
        """From Keras 3.16 on, an adapter seeds its shuffle by its own count of epochs."""
        release = tuple(map(int, self._fw.version.split(".")[:2]))
        if is_shuffled and release >= (3, 16) and not hasattr(self._adapter, "_epoch"):
            self.reasons.append(unheeded(f"{type(self._adapter).__name__}._epoch"))

    def state(self) -> Passes:
        epoch = getattr(self._adapter, "_epoch", None)
        return Passes(np.array(self.passes, np.int64), epoch, self._opened, self._begun)

    def rewind(self, stored: Passes, *, is_over: bool, in_epoch: bool) -> Any:
        """Return the last pass's iterator, where it stood. `is_over`: it will not be read again."""
        self.passes = stored.passes.tolist()
        self._opened, self._begun = stored.opened, stored.begun
        self._replay(stored, is_over)
        iterator = None
        if not is_over:
            self._return_to(self._opened)
            iterator = self._resumed(self.passes[-1]) if self.passes[-1] else iter(self._open())
        self._set_epoch(stored.epoch)
        return iterator

    def settle(self, stored: Passes) -> None:
        """Called last, once Keras has begun the epoch again."""

    def _replay(self, stored: Passes, is_over: bool) -> None:
        """Do what earlier passes did to the source."""

    def _resumed(self, taken: int) -> Any:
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
        return has_accelerator() if self._fw.backend == "jax" else self._fw.backend == "tensorflow"


class _Generator(DataSource):
    def _replay(self, stored: Passes, is_over: bool) -> None:
        self.reasons.append(GENERATOR)

    def _resumed(self, taken: int) -> Any:
        # Reading an endless one up to its old position could take as long as the training did.
        return iter(self._open()) if self._feed.steps_per_epoch else super()._resumed(taken)


class _Unknown(DataSource):
    def _replay(self, stored: Passes, is_over: bool) -> None:
        kind = type(self._adapter).__name__.removesuffix("Adapter")
        self.reasons.append(f"a {kind} may not repeat its order; use a PyDataset")


class _Arrays(DataSource):
    def _replay(self, stored: Passes, is_over: bool) -> None:
        self._check_seeding(bool(self._adapter._shuffle))
        is_seeded = hasattr(self._adapter, "_epoch") or self._fw.backend != "tensorflow"
        if self._adapter._shuffle and not is_seeded:
            self.reasons.append(
                "this Keras shuffles arrays with stateful operations; use kerchive.Batches"
            )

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


class _TfData(DataSource):
    def _prepare(self) -> None:
        self._pipeline = pipeline_of(self._adapter._dataset)

    def open(self) -> Any:
        self._pipeline.mark_used()
        return super().open()

    def state(self) -> Passes:
        return replace(super().state(), seeds=self._pipeline.seeds)

    def _replay(self, stored: Passes, is_over: bool) -> None:
        self.reasons += self._pipeline.hazards(stored.seeds)
        if self._pipeline.reshuffles:
            for taken in self.passes if is_over else self.passes[:-1]:
                self.drop(iter(self._open()), self._pipeline.batches_to_replay(taken))
        self._pipeline.mark_used()


class _Indices:
    """A dataset whose batches are their own indices."""

    def __init__(self, num_batches: int | None) -> None:
        self.num_batches = num_batches

    def __getitem__(self, index: int) -> int:
        return index


class _Without:
    """For Keras's loading workers, which pass over a batch that is None."""

    def __init__(self, dataset: Any, skipped: set[int]) -> None:
        self.dataset = dataset
        self.skipped = skipped
        self.num_batches = dataset.num_batches

    def __getitem__(self, index: int) -> Any:
        return None if index in self.skipped else self.dataset[index]


class _PyDataset(DataSource):
    def _prepare(self) -> None:
        assert self._own is not None
        self._watched = self._adapter.py_dataset = Watched(self._adapter.py_dataset, self._own)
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

    def _replay(self, stored: Passes, is_over: bool) -> None:
        assert stored.own is not None
        self.reasons += self._watched.rewind(SequenceState(stored.calls, stored.own))
        self._check_seeding(self._adapter.shuffle and self._is_finite)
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
        twin = copy.copy(self._adapter)
        twin.py_dataset, twin.enqueuer = _Indices(self._watched.num_batches), None
        twin._standardize_batch = lambda index: index
        order: Iterator[int] = twin._get_iterator()
        return order

    def _resumed(self, taken: int) -> Any:
        self._return_to(self._begun)
        adapter, order = self._adapter, self._order()
        skipped = set(itertools.islice(order, taken if self._is_finite else 0))
        _drop(order, 0 if self._is_finite else taken)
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
            without = _Without(self._watched.dataset, skipped)
            self._private.patch(self._workers, "py_dataset", without)
            self._private.patch(
                adapter, "_finite_enqueuer_generator", lambda: itertools.islice(whole(), left)
            )
        return iter(self._open())


class _Begun:
    """A DataLoader whose next pass is one that is under way."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        self._loader = loader
        self._iterator = iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        # A loader's iterator starts again if it is asked for an iterator.
        return iter(functools.partial(next, self._iterator), self)


class _DataLoader(DataSource):
    _own: OwnState

    def _prepare(self) -> None:
        self._loader = self._adapter._dataloader

    def _moment(self) -> Moment:
        return replace(super()._moment(), own=self._own.get())

    def _return_to(self, moment: Moment | None) -> None:
        super()._return_to(moment)
        if moment is not None:
            self._own.put(moment.own)

    def state(self) -> Passes:
        return replace(super().state(), own=self._own.get())

    def settle(self, stored: Passes) -> None:
        self.reasons += self._own.put(stored.own)

    def _replay(self, stored: Passes, is_over: bool) -> None:
        if self._loader.persistent_workers and len(self.passes) > (not is_over):
            # Only the first pass starts the workers, and draws their seed.
            iter(self._loader)
            if self._own.changes_on(self._load_one):
                self.reasons.append(
                    "the DataLoader's persistent workers keep random state of their own; leave "
                    "persistent_workers out"
                )

    def _load_one(self) -> None:
        dataset = self._loader.dataset
        next(iter(dataset), None) if hasattr(dataset, "__iter__") else dataset[0]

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
            self.reasons.append(
                "Keras loads the DataLoader's batches ahead, and its dataset draws random numbers; "
                "give it num_workers=1"
            )
        self._private.patch(self._adapter, "_dataloader", _Begun(self._loader, iterator))
        return iter(self._open())


_SOURCES: dict[str, type[DataSource]] = {
    "ArrayDataAdapter": _Arrays,
    "GeneratorDataAdapter": _Generator,
    "PyDatasetAdapter": _PyDataset,
    "TFDatasetAdapter": _TfData,
    "TorchDataLoaderAdapter": _DataLoader,
}


def source_for(fw: Framework, feed: Any, own: OwnState | None, reasons: list[str]) -> DataSource:
    try:
        return _SOURCES.get(type(feed.data_adapter).__name__, _Unknown)(fw, feed, own, reasons)
    except AttributeError:
        return _Unknown(fw, feed, own, reasons)
