"""Put a stored state into live objects: check everything, then change everything."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kerchive.display import printable, table
from kerchive.errors import KerchiveError, MismatchError, RebuildError, UsageError
from kerchive.frameworks import Framework, first_call
from kerchive.frameworks.kinds import Role
from kerchive.migrations import partitions
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.structs import UnknownClass
from kerchive.snapshot.values import Value, array_paths
from kerchive.state import accessors, global_state, live_codec, live_settings, script_state, slots
from kerchive.state.locate import Locator, Selection
from kerchive.state.restore import like_live, nested_configs
from kerchive.state.restore.layer_setup import LayerSetup
from kerchive.state.restore.match import Matcher, RestorePlan
from kerchive.state.restore.optimizer_state import DeferredRestore
from kerchive.state.restore.undo import AttributeBackup
from kerchive.state.restore.variables import VariableFiller
from kerchive.state.roots import roots_of
from kerchive.state.walk import StateNode, Walk, placement_digests, synchronising

_ANOTHER_RUN = "If it belongs to another run, give this one a URL of its own."
_NOT_STRICT = "Pass strict=False to restore the other {fitting}, and leave these as they are."
_RENAMED = 'If a layer, an attribute or a class was renamed, pass rename={"old": "new"} to restore.'


@dataclass(frozen=True)
class RestoreOptions:
    """What a restore takes from the file, and how well it must fit."""

    only: Iterable[str] | None = None
    rename: Mapping[str, str] | None = None
    strict: bool = True
    # Whether a variable may take a stored float that it must round.
    cast: bool = False
    # Whether the process's random generators are set too.
    generators: bool = False
    # For going on with a run: the optimizers must train the variables that they did.
    same_training: bool = False
    # Whether the objects' settings are compared with the file's table of settings.
    compares_settings: bool = False
    # Says which paths need not fit, as the caller sees to them. The report still lists them.
    may_differ: Callable[[str], bool] = lambda path: False
    # Called once the file is known to fit. It may still call the restore off.
    before_changing: Callable[[], None] | None = None


@dataclass
class RestoreResult:
    """What a restore did, for its report."""

    plan: RestorePlan
    # Whether the variables are spread over the devices in another way than they were.
    is_resharded: bool = False
    # The paths of the settings that differ from the stored ones, and were left as they are.
    other_settings: list[str] = field(default_factory=list)


def restore(
    fw: Framework,
    snapshot: Snapshot,
    obj: Any,
    state: Mapping[str, Any] | None,
    options: RestoreOptions,
    *,
    agree: Callable[[list[str]], list[str]],
) -> RestoreResult:
    """Put a snapshot's state into `obj` and `state`. If that fails, nothing is changed.

    `agree` gives what all workers have passed to it. Its last call comes just before anything
    changes, and may still call that off.
    """
    if snapshot.manifest.upgraded_from and (counts := _counts_of_parts(fw, obj)):
        snapshot = partitions.joined(snapshot, counts)
    stored = replace(snapshot.manifest.state, values=dict(snapshot.manifest.state.values))
    snapshot = dataclasses.replace(snapshot, manifest=replace(snapshot.manifest, state=stored))
    manifest, rename, strict = snapshot.manifest, options.rename, options.strict
    roots = roots_of(fw, obj, state, stored)
    locator = Locator(manifest.state, rename)
    wanted = Selection(options.only, locator)
    matcher = Matcher(fw, snapshot, locator, wanted, cast=options.cast)
    before = Walk(fw, enter=synchronising(fw)).visit(roots)
    shared = script_state.as_roots(
        script_state.to_fill(before, stored, with_generators=options.generators)
    )
    backup = AttributeBackup(fw, before.visit(shared))
    layer_setup = LayerSetup(fw, manifest.state, decoder(fw, snapshot).decode)
    is_model = "" in roots
    is_whole = strict and wanted.everything and not rename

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
        elif fw.layers.builds_itself(node.obj, settings):
            return
        elif settings.built and (wanted.has(node) or node.parent is None):
            # Stored shapes are right only for the very model that they came from.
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
            walk.visit(roots | shared)
        if is_model:
            global_state.add_gradients(walk)
        if is_model and options.generators:
            global_state.add_all_generators(walk)
            wanted.add_stored(paths.RANDOM)
        locator.check_renames()
        asked = {paths.of_entry(key) for key in state or ()}
        plan = matcher.compare(walk, root_is_model=is_model, entries=asked)
        applier = StateApplier(fw, snapshot, walk, plan, loading=False)
        applier.read()
        applier.variables.refuse_alike(agree)
        plan.problems = {p: why for p, why in plan.problems.items() if not options.may_differ(p)}
        if options.same_training and (problems := plan.problems | matcher.other_training(walk)):
            plan.problems = problems
            raise mismatch(snapshot, plan, _ANOTHER_RUN)
        if strict and plan.problems:
            raise mismatch(snapshot, plan, "" if _is_renamed(walk, snapshot, plan) else _NOT_STRICT)
        is_empty = not (plan.variables or plan.accessors or plan.deferred)
        if is_empty and (plan.problems or plan.unused):
            raise mismatch(snapshot, plan, "Nothing in it fits; see only= and rename=.")
        if options.before_changing is not None:
            options.before_changing()
        agree([])
        result = applier.apply()
        if options.compares_settings:
            selected = [node for node in walk if node.stored is not None and wanted.has(node)]
            result.other_settings += live_settings.differing(
                fw, manifest, selected, is_whole=is_whole
            )
        live = placement_digests(walk)
        is_split_alike = manifest.splits in (None, live.splits)
        result.is_resharded = live.sharding != manifest.sharding or not is_split_alike
        return result
    except BaseException:
        backup.roll_back()
        raise


def _counts_of_parts(fw: Framework, obj: Any) -> dict[str, int]:
    """How many parts each of a model's partitioned variables has, by its path."""
    nodes = Walk(fw).visit({"": obj}).having(Role.VARIABLE)
    return {n.path: len(n.obj.variables) for n in nodes if hasattr(n.obj, "variables")}


def decoder(fw: Framework, snapshot: Snapshot) -> live_codec.LiveDecoder:
    """A decoder of the snapshot's values, which makes live tensors."""
    return live_codec.LiveDecoder(fw, snapshot.tensor)


def _is_renamed(walk: Walk, snapshot: Snapshot, plan: RestorePlan) -> bool:
    """Whether the file has, under another name, a tensor for each variable that it misses."""
    unfilled = [node for node in walk.having(Role.VARIABLE) if node.path in plan.problems]
    wanted = Counter(walk.fw.variables.spec(node.obj).shape for node in unfilled)
    infos = snapshot.manifest.tensors
    spare = Counter[Any](infos[path].shape for path in plan.unused if path in infos)
    return bool(wanted) and wanted <= spare and not plan.mismatched


def mismatch(snapshot: Snapshot, plan: RestorePlan, advice: str) -> MismatchError:
    """The error that lists a plan's problems. `advice` may use `{fitting}`, a count."""
    fitting = len(plan.variables) + sum(paths.is_counted(node.path) for node in plan.accessors)
    count = len(plan.problems)
    ways_out = [_RENAMED if plan.missing and plan.unused else "", advice.format(fitting=fitting)]
    return MismatchError(
        f"{count} of {count + fitting} tensors in {snapshot.name} {'does' if count == 1 else 'do'} "
        f"not fit the model. Nothing was changed.\n{table(plan.problems)}\n"
        + " ".join(filter(None, ways_out)),
        plan.problems,
    )


class StateApplier:
    """Carries a plan out: `read` checks every value, and `apply` then assigns them."""

    def __init__(
        self, fw: Framework, snapshot: Snapshot, walk: Walk, plan: RestorePlan, *, loading: bool
    ) -> None:
        self._fw = fw
        self._snapshot = snapshot
        self._walk = walk
        self._plan = plan
        self._loading = loading
        self.variables = VariableFiller(fw, snapshot, plan, loading=loading)
        self._arrays: dict[str, NDArray[Any]] = {}
        self._values: dict[StateNode, Any] = {}

    def read(self) -> None:
        """Read and verify all that is needed, and take what does not fit out of the plan."""
        plan, state = self._plan, self._snapshot.manifest.state
        stored: dict[StateNode, Value] = {
            node: state.values[node.stored or ""] for node in plan.accessors
        }
        needed = [path for value in stored.values() for path in array_paths(value)]
        needed += (path for tensors in plan.deferred.values() for path in tensors)
        needed += self._replicas().values()
        needed = list(dict.fromkeys(needed))
        self._arrays = dict(zip(needed, self._snapshot.tensors.read(needed), strict=True))

        def read(path: str) -> NDArray[Any]:
            # A variable may take over the memory of its own array.
            return np.array(self._arrays[path]) if path in state.variables else self._arrays[path]

        decoders = functools.cache(functools.partial(live_codec.LiveDecoder, self._fw, read))
        self.variables.check()
        for node, value in stored.items():
            try:
                content = decoders(node.obj.library).decode(value)
            except UnknownClass as error:
                plan.refuse(node.path, str(error))
                continue
            if state.redacted or not self._loading:
                owner = (node.stored or "").rpartition("/")[0]
                content = like_live.completed(self._fw, node.obj, content, owner, state.redacted)
            if node.obj.check is not None and (reason := node.obj.check(content)):
                plan.refuse(node.path, reason)
            else:
                self._values[node] = content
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
        """Assign what `read` has checked."""
        fw, plan = self._fw, self._plan
        result = RestoreResult(plan)
        derived = [
            node for node in self._walk.having(Role.LAYER) if fw.layers.derives_constants(node.obj)
        ]
        constants_changed = not self._loading and self._changes_constants(derived, result)
        with self._taken_back_on_failure():
            self.variables.assign()
            self._set_axis_orders()
            for node, path in self._replicas().items():
                fw.variables.write_replicas(node.obj, self._arrays[path])
            self._set_accessors()
            for node in derived:
                self._run(node, node.obj.finalize_state)
        for node, tensors in plan.deferred.items():
            self._defer(node, tensors)
        for owner in {node.parent for node in plan.variables}:
            if owner is not None and owner.role is Role.LAYER:
                fw.layers.mark_filled(owner.obj)
        self._prepare_first_calls()
        if not self._loading:
            fw.layers.forget_traces(constants_changed=constants_changed)
        return result

    def _set_accessors(self) -> None:
        for node in self._plan.accessors:
            self._run(node, node.obj.set, self._values[node])

    def _prepare_first_calls(self) -> None:
        """Have each compiled model that was filled go on as its original would."""
        fw, state = self._fw, self._snapshot.manifest.state
        # Building a loss calls it, which may draw a number or count the call.
        drawn_from = [
            node.obj
            for node in self._plan.accessors
            if node.path.endswith("_generator") or node.path.startswith(paths.SCRIPT)
        ]
        filled = {above for node in self._plan.variables for above in node.lineage()}
        for node in self._walk.having(Role.LAYER):
            is_filled = node in filled and fw.objects.is_model(node.obj)
            if not is_filled or (arguments := fw.layers.compile_arguments(node.obj)) is None:
                continue
            given = live_codec.leaves(fw, [arguments["metrics"], arguments["weighted_metrics"]])
            metrics = [leaf for leaf, role in given if role is Role.METRIC]
            has_run = getattr(state.layers.get(node.stored or ""), "has_run", None)
            if has_run is None:
                optimizer = state.optimizers.get(paths.join(node.stored or "", paths.OPTIMIZER))
                has_run = optimizer is not None and optimizer.variables is not None
            first_call.prepare(fw, node.obj, metrics, drawn_from, original_has_run=has_run)

    def _set_axis_orders(self) -> None:
        """Lay out in memory as they were the variables that were not in row order."""
        orders, infos = self._snapshot.manifest.state.axis_orders, self._snapshot.manifest.tensors
        for node in self._plan.variables:
            order = orders.get(node.stored or "")
            if order is not None and sorted(order) == list(
                range(len(infos[node.stored or ""].shape))
            ):
                self._fw.variables.set_axis_order(node.obj, order)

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
            fw.variables.is_freed(child.obj)
            or not live_codec.same(fw, fw.variables.read(child.obj), value)
            for node in derived
            for _, child in self._walk.children(node)
            if (value := self.variables.value(child)) is not None
        )
        for node in self._plan.accessors:
            content, owner = self._values[node], node.parent
            if node.path.endswith(paths.ATTRIBUTES) and owner is not None:
                plain = accessors.PlainAttributes(fw, owner.obj, loading=False)
                changed |= bool(plain.changes(content))
            elif (
                node.obj.traced
                and owner
                and (owner.role is Role.LAYER or owner.path == paths.SCRIPT)
            ):
                changed = changed or not live_codec.same(fw, _current(fw, node), content)
            if node.obj.other_settings is not None and owner is not None:
                names = node.obj.other_settings(content)
                result.other_settings += (paths.join(owner.path, name) for name in names)
        return changed

    @contextlib.contextmanager
    def _taken_back_on_failure(self) -> Iterator[None]:
        """Put the old values back if the block raises.

        Users' own methods are what may still fail, so old values are kept only if one will run.
        Variables of more than one batch are not copied: those methods are tried first instead.
        """
        fw, plan = self._fw, self._plan
        if self._loading:
            yield
            return
        can_fail = any(
            not node.path.endswith((paths.ATTRIBUTES, paths.GRAPH_CONSTANTS, paths.FINGERPRINTS))
            and not node.path.startswith((paths.RANDOM, paths.GRADIENTS))
            for node in plan.accessors
        )
        is_small = self.variables.is_one_batch()
        contents = [(node, _current(fw, node)) for node in plan.accessors if can_fail]
        resets = [fw.variables.resetter(n.obj) for n in plan.variables if can_fail and is_small]
        is_partly_filled = False
        try:
            if can_fail and not is_small:
                self._set_accessors()
            is_partly_filled = not is_small
            yield
        except BaseException as error:
            for node, content in contents:
                if content is not _UNKNOWN:
                    with contextlib.suppress(Exception):
                        node.obj.set(content)
            for reset in resets:
                reset()
            if is_partly_filled and isinstance(error, KerchiveError):
                cause = str(error).removesuffix(" Nothing was changed.")
                raise RebuildError(
                    f"{self._snapshot.name} passed its checks, and then failed while the model was "
                    f"being filled, which is now partly changed. Restore it again. {cause}"
                ) from error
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
        DeferredRestore(fw, node.obj, state, identify, self._plan.cast).install()


_UNKNOWN = object()


def _current(fw: Framework, node: StateNode) -> Any:
    """An accessor's present content, or `_UNKNOWN`: a user's getter may fail on a new object."""
    try:
        return live_codec.detached(fw, node.obj.get())
    except Exception:
        return _UNKNOWN
