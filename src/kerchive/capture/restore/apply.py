"""Put a stored state into live objects: check everything, then change everything."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.capture.restore import compatibility, nested_configs
from kerchive.capture.restore.layer_setup import LayerSetup
from kerchive.capture.restore.locate import Locator, Selection
from kerchive.capture.restore.match import Matcher, RestorePlan
from kerchive.capture.restore.optimizer_state import DeferredRestore
from kerchive.capture.restore.undo import AttributeBackup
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
    """What a restore takes from the file, and how well it must fit."""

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
class RestoreResult:
    """What a restore did, for its report."""

    plan: RestorePlan
    sharding: str = ""
    # Plain attributes that differ from the stored ones, and were left as they are.
    other_settings: list[str] = field(default_factory=list)


def restore(
    fw: Framework,
    snapshot: Snapshot,
    obj: Any,
    state: Mapping[str, Any] | None,
    options: RestoreOptions,
    *,
    agree: Callable[[], object],
) -> RestoreResult:
    """Put a snapshot's state into `obj` and `state`. If that fails, nothing is changed.

    `agree` is called last before anything changes, and may still call it off.
    """
    manifest, rename, strict = snapshot.manifest, options.rename, options.strict
    roots = roots_of(fw, obj, state)
    locator = Locator(manifest.state, rename)
    wanted = Selection(options.only, locator)
    matcher = Matcher(fw, snapshot, locator, wanted)
    backup = AttributeBackup(fw, Walk(fw, enter=synchronising(fw)).visit(roots))
    layer_setup = LayerSetup(fw, manifest.state, decoder(fw, snapshot).decode)
    is_model = "" in roots

    def enter(node: StateNode) -> None:
        if node.role is Role.OPTIMIZER:
            matcher.enter_optimizer(walk, node)
        elif node.role is Role.HOLDER and node.stored is not None and wanted.has(node):
            fw.layers.complete(node.obj, locator.children[node.stored])
        elif node.role is Role.LAYER and not node.obj.built:
            build(node)

    def build(node: StateNode) -> None:
        settings = layer_setup.settings(node.stored)
        if settings is None or node.stored is None:
            if fw.layers.has_own_build(node.obj) and node.parent in built_now:
                matcher.plan.problems[node.path] = "is not in the file"
        elif settings.built and (wanted.has(node) or node.parent is None):
            # Stored shapes are right only for the very model that they came from.
            is_whole = strict and wanted.everything and not rename
            is_plain = nested_configs.is_inert(manifest.state.layers[node.stored].build)
            if not (is_whole and is_plain):
                raise UsageError(
                    f"{printable(node.path) or 'The model'} is not built, so it has no variables "
                    "to restore. Call the model on a batch first."
                )
            layer_setup.build(node.obj, settings, node.path)
            built_now.add(node)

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
        applier = StateApplier(fw, snapshot, walk, plan, loading=False)
        applier.read()
        plan.problems = {p: why for p, why in plan.problems.items() if not options.may_differ(p)}
        if options.same_training and (problems := plan.problems | matcher.other_training(walk)):
            plan.problems = problems
            raise mismatch(snapshot, plan, _ANOTHER_RUN)
        if strict and plan.problems:
            raise mismatch(snapshot, plan, "Pass strict=False to restore the other {fitting}.")
        is_empty = not (plan.variables or plan.accessors or plan.deferred)
        if is_empty and (plan.problems or plan.unused):
            raise mismatch(snapshot, plan, "Nothing in it fits; see only= and rename=.")
        if options.before_changing is not None:
            options.before_changing()
        agree()
        result = applier.apply()
        result.sharding = sharding_digest(walk)
        return result
    except BaseException:
        backup.roll_back()
        raise


def decoder(fw: Framework, snapshot: Snapshot) -> live_codec.LiveDecoder:
    """A decoder of the snapshot's values, which makes live tensors."""
    return live_codec.LiveDecoder(fw, snapshot.tensor)


def mismatch(snapshot: Snapshot, plan: RestorePlan, advice: str) -> MismatchError:
    """The error that lists a plan's problems. `advice` may use `{fitting}`, a count."""
    fitting = len(plan.variables) + sum(
        not node.path.endswith(paths.ATTRIBUTES) for node in plan.accessors
    )
    count = len(plan.problems)
    return MismatchError(
        f"{count} of {count + fitting} tensors in {snapshot.name} {'does' if count == 1 else 'do'} "
        f"not fit the model. Nothing was changed.\n{table(plan.problems)}\n"
        + advice.format(fitting=fitting)
        + (_RENAMED if plan.missing and plan.unused else ""),
        plan.problems,
    )


class StateApplier:
    """Carries a plan out: `read` gets and checks every value, and `apply` then assigns them."""

    def __init__(
        self, fw: Framework, snapshot: Snapshot, walk: Walk, plan: RestorePlan, *, loading: bool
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
        stored: dict[StateNode, Value] = {
            node: state.values[node.stored or ""] for node in plan.accessors
        }
        needed = [node.stored or "" for node in plan.variables]
        needed += (path for value in stored.values() for path in array_paths(value))
        needed += (path for tensors in plan.deferred.values() for path in tensors)
        needed += self._replicas().values()
        needed = list(dict.fromkeys(needed))
        self._arrays = dict(zip(needed, self._snapshot.tensors.read(needed), strict=True))

        def read(path: str) -> NDArray[Any]:
            # A variable may take over the memory of its own array.
            return np.array(self._arrays[path]) if path in state.variables else self._arrays[path]

        decode = live_codec.LiveDecoder(self._fw, read).decode
        for node in plan.variables:
            array = compatibility.converted(self._fw, node.obj, self._arrays[node.stored or ""])
            if array is None:
                plan.refuse(node.path, "holds a number that the model's dtype cannot")
            else:
                self._values[node] = array
        for node, value in stored.items():
            content = decode(value)
            if node.obj.check is not None and (reason := node.obj.check(content)):
                plan.refuse(node.path, reason)
            else:
                self._values[node] = content
        plan.variables = [node for node in plan.variables if node in self._values]
        plan.accessors = [node for node in plan.accessors if node in self._values]

    def _replicas(self) -> dict[StateNode, str]:
        """For each variable that was stored with a value for each device, that stack's path."""
        stacks = self._snapshot.replicas
        return {
            node: stacks[node.stored or ""]
            for node in self._plan.variables
            if node.stored in stacks
        }

    def apply(self) -> RestoreResult:
        """Assign what `read` got."""
        fw, plan = self._fw, self._plan
        result = RestoreResult(plan)
        derived = [
            node for node in self._walk.having(Role.LAYER) if fw.layers.derives_constants(node.obj)
        ]
        constants_changed = not self._loading and self._changes_constants(derived, result)
        with self._taken_back_on_failure():
            pairs = [(node.obj, self._values[node]) for node in plan.variables]
            fw.variables.write_all(pairs, adopt=self._loading)
            for node, path in self._replicas().items():
                fw.variables.write_replicas(node.obj, self._arrays[path])
            for node in plan.accessors:
                self._run(node, node.obj.set, self._values[node])
            for node in derived:
                self._run(node, node.obj.finalize_state)
        for node, tensors in plan.deferred.items():
            self._defer(node, tensors)
        if not self._loading:
            fw.layers.forget_traces(constants_changed=constants_changed)
        return result

    def _run(self, node: StateNode, action: Callable[..., object], *args: Any) -> None:
        """Run an action that may be a user's method, and report its failure as a mismatch."""
        try:
            action(*args)
        except KerchiveError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {printable(error, 400)}"
            raise MismatchError(
                f"{printable(node.path)} in {self._snapshot.name} could not be put back: "
                f"{reason}. Nothing was changed.",
                {node.path: reason},
            ) from error

    def _changes_constants(self, derived: list[StateNode], result: RestoreResult) -> bool:
        """Whether a value changes that traced functions hold a copy of.

        It also adds to `result` the settings that differ from the stored ones.
        """
        fw = self._fw
        changed = any(
            not live_codec.same(fw, fw.variables.read(child.obj), self._values[child])
            for node in derived
            for _, child in self._walk.children(node)
            if child.role is Role.VARIABLE and child in self._values
        )
        for node in self._plan.accessors:
            content, owner = self._values[node], node.parent
            if node.path.endswith(paths.ATTRIBUTES) and owner is not None:
                plain = accessors.PlainAttributes(fw, owner.obj, loading=False)
                changed |= bool(plain.changes(content))
                result.other_settings += (
                    paths.join(owner.path, n) for n in plain.other_settings(content)
                )
            elif node.obj.traced and owner is not None and owner.role is Role.LAYER:
                changed = changed or not live_codec.same(fw, _current(fw, node), content)
        return changed

    @contextlib.contextmanager
    def _taken_back_on_failure(self) -> Iterator[None]:
        """Put the old values back if the block raises.

        Only users' own methods can fail by now, so the values are copied only if one will run.
        """
        fw, plan = self._fw, self._plan
        can_fail = any(
            not node.path.endswith(paths.ATTRIBUTES)
            and not node.path.startswith((paths.RANDOM, paths.GRADIENTS))
            for node in plan.accessors
        )
        if self._loading or not can_fail:
            yield
            return
        contents = [(node, _current(fw, node)) for node in plan.accessors]
        resets = [fw.variables.resetter(node.obj) for node in plan.variables]
        try:
            yield
        except BaseException:
            for node, content in contents:
                if content is not _UNKNOWN:
                    with contextlib.suppress(Exception):
                        node.obj.set(content)
            for reset in resets:
                reset()
            raise

    def _defer(self, node: StateNode, tensors: list[str]) -> None:
        """Have an optimizer that is not built take its stored tensors when it is."""
        fw, stored = self._fw, node.stored or ""
        # Holding each variable keeps its key from being used again.
        known = {
            fw.variables.key(node.obj): (node.obj, node.stored)
            for node in self._walk.having(Role.VARIABLE)
        }

        def identify(variable: Any) -> str | None:
            _, path = known.get(fw.variables.key(variable), (None, None))
            return path

        info = self._snapshot.manifest.state.optimizers[stored]
        state = slots.DeferredState(stored, info, {path: self._arrays[path] for path in tensors})
        DeferredRestore(fw, node.obj, state, identify).install()


_UNKNOWN = object()


def _current(fw: Framework, node: StateNode) -> Any:
    """An accessor's present content, or `_UNKNOWN`: a user's getter may fail on a new object."""
    try:
        return live_codec.detached(fw, node.obj.get())
    except Exception:
        return _UNKNOWN
