"""Put a stored state into live objects: check everything, then change everything."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.capture.restore import compatibility, nested_configs
from kerchive.capture.restore.layer_setup import Preparer
from kerchive.capture.restore.locate import Locator, Selection
from kerchive.capture.restore.match import Matcher, Plan
from kerchive.capture.restore.optimizer_state import DeferredRestore
from kerchive.capture.restore.undo import Undo
from kerchive.capture.state import accessors, global_state, live_codec, slots
from kerchive.capture.state.roots import roots_of
from kerchive.capture.state.walk import StateNode, Walk, sharding_digest, synchronising
from kerchive.display import printable, table
from kerchive.errors import KerchiveError, MismatchError, UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.values import Value, array_paths

_ANOTHER_RUN = "If it belongs to another run, give this one a URL of its own."
_RENAMED = ' If a layer, an attribute or a class was renamed, pass rename={"old": "new"}.'


@dataclass(frozen=True)
class RestoreOptions:
    only: Iterable[str] | None = None
    rename: Mapping[str, str] | None = None
    strict: bool = True
    # For going on with a run: the optimizers must train the variables that they did.
    same_training: bool = False
    # Says which paths need not fit, as the caller sees to them. The report still lists them.
    may_differ: Callable[[str], bool] = lambda path: False
    # Called once the file is known to fit. It may still call the restore off.
    before_changing: Callable[[], None] | None = None


@dataclass
class Outcome:
    plan: Plan
    sharding: str = ""
    # Plain attributes that differ from the stored ones, and were left as they are.
    other_settings: list[str] = field(default_factory=list)


def restore(
    fw: Framework,
    snapshot: Snapshot,
    obj: Any,
    state: Mapping[str, Any] | None,
    terms: RestoreOptions,
    *,
    agree: Callable[[], object],
) -> Outcome:
    """`agree` is called last before anything changes, and may still call it off."""
    manifest, rename, strict = snapshot.manifest, terms.rename, terms.strict
    roots = roots_of(fw, obj, state)
    locator = Locator(manifest.state, rename)
    wanted = Selection(terms.only, locator)
    matcher = Matcher(fw, snapshot, locator, wanted)
    undo = Undo(fw, Walk(fw, enter=synchronising(fw)).visit(roots))
    preparer = Preparer(fw, manifest.state, decoder(fw, snapshot).decode)
    is_model = "" in roots

    def enter(place: StateNode) -> None:
        if place.role is Role.OPTIMIZER:
            matcher.enter_optimizer(walk, place)
        elif place.role is Role.HOLDER and place.stored is not None and wanted.has(place):
            fw.layers.complete(place.obj, locator.children[place.stored])
        elif place.role is Role.LAYER and not place.obj.built:
            build(place)

    def build(place: StateNode) -> None:
        settings = preparer.settings(place.stored)
        if settings is None or place.stored is None:
            if fw.layers.has_own_build(place.obj) and place.parent in built_now:
                matcher.plan.problems[place.path] = "is not in the file"
        elif settings.built and (wanted.has(place) or place.parent is None):
            # Stored shapes are right only for the very model that they came from.
            is_whole = strict and wanted.everything and not rename
            is_plain = nested_configs.is_inert(manifest.state.layers[place.stored].build)
            if not (is_whole and is_plain):
                raise UsageError(
                    f"{printable(place.path) or 'The model'} is not built, so it has no variables "
                    "to restore. Call the model on a batch first."
                )
            preparer.build(place.obj, settings, place.path)
            built_now.add(place)

    built_now: set[StateNode] = set()
    try:
        walk = Walk(fw, locate=locator, enter=enter)
        with fw.objects.backend.scope_of(obj):
            walk.visit(roots)
        if is_model:
            global_state.add_to(walk, saving=False)
        locator.check_renames()
        asked = {paths.of_entry(key) for key in state or ()}
        plan = matcher.compare(walk, root_is_model=is_model, entries=asked)
        filler = Filler(fw, snapshot, walk, plan, loading=False)
        filler.read()
        plan.problems = {p: why for p, why in plan.problems.items() if not terms.may_differ(p)}
        if terms.same_training and (problems := plan.problems | matcher.other_training(walk)):
            plan.problems = problems
            raise mismatch(snapshot, plan, _ANOTHER_RUN)
        if strict and plan.problems:
            raise mismatch(snapshot, plan, "Pass strict=False to restore the other {fitting}.")
        if not (plan.variables or plan.cells or plan.waiting) and (plan.problems or plan.unused):
            raise mismatch(snapshot, plan, "Nothing in it fits; see only= and rename=.")
        if terms.before_changing is not None:
            terms.before_changing()
        agree()
        outcome = filler.apply()
        outcome.sharding = sharding_digest(walk)
        return outcome
    except BaseException:
        undo.roll_back()
        raise


def decoder(fw: Framework, snapshot: Snapshot) -> live_codec.LiveDecoder:
    return live_codec.LiveDecoder(fw, snapshot.tensor)


def mismatch(snapshot: Snapshot, plan: Plan, advice: str) -> MismatchError:
    fitting = len(plan.variables) + sum(not p.path.endswith(paths.ATTRIBUTES) for p in plan.cells)
    count = len(plan.problems)
    return MismatchError(
        f"{count} of {count + fitting} tensors in {snapshot.name} {'does' if count == 1 else 'do'} "
        f"not fit the model. Nothing was changed.\n{table(plan.problems)}\n"
        + advice.format(fitting=fitting)
        + (_RENAMED if plan.missing and plan.unused else ""),
        plan.problems,
    )


class Filler:
    """Carries a plan out."""

    def __init__(
        self, fw: Framework, snapshot: Snapshot, walk: Walk, plan: Plan, *, loading: bool
    ) -> None:
        self._fw = fw
        self._snapshot = snapshot
        self._walk = walk
        self._plan = plan
        self._loading = loading
        self._arrays: dict[str, NDArray[Any]] = {}
        self._values: dict[StateNode, Any] = {}

    def read(self) -> None:
        """Read and verify all that is needed, and take what does not fit out of the plan."""
        plan, state = self._plan, self._snapshot.manifest.state
        stored: dict[StateNode, Value] = {p: state.values[p.stored or ""] for p in plan.cells}
        needed = [place.stored or "" for place in plan.variables]
        needed += (path for value in stored.values() for path in array_paths(value))
        needed += (path for tensors in plan.waiting.values() for path in tensors)
        needed += self._replicas().values()
        needed = list(dict.fromkeys(needed))
        self._arrays = dict(zip(needed, self._snapshot.tensors.read(needed), strict=True))

        def read(path: str) -> NDArray[Any]:
            # A variable may take over the memory of its own array.
            return np.array(self._arrays[path]) if path in state.variables else self._arrays[path]

        decode = live_codec.LiveDecoder(self._fw, read).decode
        for place in plan.variables:
            array = compatibility.converted(self._fw, place.obj, self._arrays[place.stored or ""])
            if array is None:
                plan.refuse(place.path, "holds a number that the model's dtype cannot")
            else:
                self._values[place] = array
        for place, value in stored.items():
            content = decode(value)
            if place.obj.check is not None and (reason := place.obj.check(content)):
                plan.refuse(place.path, reason)
            else:
                self._values[place] = content
        plan.variables = [place for place in plan.variables if place in self._values]
        plan.cells = [place for place in plan.cells if place in self._values]

    def _replicas(self) -> dict[StateNode, str]:
        stacks = self._snapshot.replicas
        return {p: stacks[p.stored or ""] for p in self._plan.variables if p.stored in stacks}

    def apply(self) -> Outcome:
        fw, plan = self._fw, self._plan
        outcome = Outcome(plan)
        derived = [p for p in self._walk.having(Role.LAYER) if fw.layers.derives_constants(p.obj)]
        constants_changed = not self._loading and self._changes_constants(derived, outcome)
        with self._taken_back_on_failure():
            pairs = [(place.obj, self._values[place]) for place in plan.variables]
            fw.variables.write_all(pairs, adopt=self._loading)
            for place, path in self._replicas().items():
                fw.variables.write_replicas(place.obj, self._arrays[path])
            for place in plan.cells:
                self._run(place, place.obj.set, self._values[place])
            for place in derived:
                self._run(place, place.obj.finalize_state)
        for place, tensors in plan.waiting.items():
            self._wait(place, tensors)
        if not self._loading:
            fw.layers.forget_traces(constants_changed=constants_changed)
        return outcome

    def _run(self, place: StateNode, action: Callable[..., object], *args: Any) -> None:
        try:
            action(*args)
        except KerchiveError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {printable(error, 400)}"
            raise MismatchError(
                f"{printable(place.path)} in {self._snapshot.name} could not be put back: "
                f"{reason}. Nothing was changed.",
                {place.path: reason},
            ) from error

    def _changes_constants(self, derived: list[StateNode], outcome: Outcome) -> bool:
        """Whether a value changes that traced functions hold a copy of."""
        fw = self._fw
        changed = any(
            not live_codec.same(fw, fw.variables.read(child.obj), self._values[child])
            for place in derived
            for _, child in self._walk.children(place)
            if child.role is Role.VARIABLE and child in self._values
        )
        for place in self._plan.cells:
            content, owner = self._values[place], place.parent
            if place.path.endswith(paths.ATTRIBUTES) and owner is not None:
                plain = accessors.PlainAttributes(fw, owner.obj, loading=False)
                changed |= bool(plain.changes(content))
                outcome.other_settings += (
                    paths.join(owner.path, n) for n in plain.other_settings(content)
                )
            elif place.obj.traced and owner is not None and owner.role is Role.LAYER:
                changed = changed or not live_codec.same(fw, _current(fw, place), content)
        return changed

    @contextlib.contextmanager
    def _taken_back_on_failure(self) -> Iterator[None]:
        """Only users' own methods can fail by now, so only then is a copy worth its memory."""
        fw, plan = self._fw, self._plan
        can_fail = any(
            not p.path.endswith(paths.ATTRIBUTES)
            and not p.path.startswith((paths.RANDOM, paths.GRADIENTS))
            for p in plan.cells
        )
        if self._loading or not can_fail:
            yield
            return
        contents = [(place, _current(fw, place)) for place in plan.cells]
        resets = [fw.variables.holding(place.obj) for place in plan.variables]
        try:
            yield
        except BaseException:
            for place, content in contents:
                if content is not _UNKNOWN:
                    with contextlib.suppress(Exception):
                        place.obj.set(content)
            for reset in resets:
                reset()
            raise

    def _wait(self, place: StateNode, tensors: list[str]) -> None:
        fw, stored = self._fw, place.stored or ""
        # Holding each variable keeps its key from being used again.
        known = {
            fw.variables.key(p.obj): (p.obj, p.stored) for p in self._walk.having(Role.VARIABLE)
        }

        def identify(variable: Any) -> str | None:
            _, path = known.get(fw.variables.key(variable), (None, None))
            return path

        info = self._snapshot.manifest.state.optimizers[stored]
        state = slots.DeferredState(stored, info, {path: self._arrays[path] for path in tensors})
        DeferredRestore(fw, place.obj, state, identify).install()


_UNKNOWN = object()


def _current(fw: Framework, place: StateNode) -> Any:
    """A cell's present content. A user's getter may fail on an object that is still fresh."""
    try:
        return live_codec.detached(fw, place.obj.get())
    except Exception:
        return _UNKNOWN
