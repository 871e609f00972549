"""Compare live objects with a stored state, and plan what goes where."""

from dataclasses import dataclass, field
from typing import Any

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.manifest import OptimizerInfo
from kerchive.state import libraries, slots
from kerchive.state.locate import Locator, Selection
from kerchive.state.restore import compatibility
from kerchive.state.restore.optimizer_state import cancel_deferred, pair_up, stored_slot
from kerchive.state.walk import StateNode, Walk

# State under these is optional: the file or the model may lack it.
_OPTIONAL = frozenset(
    {
        paths.METRICS,
        paths.LOSS,
        paths.ATTRIBUTES,
        paths.RANDOM,
        paths.GRADIENTS,
        paths.CAPTURED,
        paths.SCRIPT,
    }
)


@dataclass
class RestorePlan:
    """The nodes that a restore will assign, and what it cannot or need not."""

    variables: list[StateNode] = field(default_factory=list)
    accessors: list[StateNode] = field(default_factory=list)
    # Optimizers that cannot be built yet, with the stored tensors that will wait for them.
    deferred: dict[StateNode, list[str]] = field(default_factory=dict)
    # Reasons by path; any one of them fails a strict restore.
    problems: dict[str, str] = field(default_factory=dict)
    mismatched: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    # Whether floats may be rounded to fit.
    cast: bool = False

    def refuse(self, path: str, reason: str) -> None:
        """Note that what is stored for `path` does not fit."""
        self.problems[path] = self.mismatched[path] = reason


class Matcher:
    """Makes a `RestorePlan`, in two stages.

    During the walk, `enter_optimizer` builds each optimizer so that its slots exist. After it,
    `compare` pairs slots by the variables that they belong to, checks each live variable and
    accessor against its stored one, and accounts for what is stored and was not taken.

    Some state is optional, and the file or the model may lack it: metrics, seeds, an optimizer, or
    the slots of a frozen variable. `_may_be_missing` and `_account_for_unused` hold those rules.
    """

    def __init__(
        self,
        fw: Framework,
        snapshot: Snapshot,
        locator: Locator,
        wanted: Selection,
        *,
        cast: bool = False,
    ) -> None:
        self._fw, manifest = fw, snapshot.manifest
        self._unstored = snapshot.unstored
        self._manifest = manifest
        self._state = manifest.state
        self._locator = locator
        self._wanted = wanted
        self.plan = RestorePlan(cast=cast)
        self._accounted: set[str] = set()
        left_out = self._state.left_out
        self._incomplete = {step for path in left_out for step in ("", *paths.lineage(path))}
        # Slots of variables that only one side trains: the other has them frozen.
        self._spare_live: set[StateNode] = set()
        self._spare_stored: set[str] = set()
        self._matched_optimizers: set[str] = set()
        self._spare_in_old_file = set(self._state.spare)

    def enter_optimizer(self, walk: Walk, node: StateNode) -> None:
        """Build an optimizer whose stored counterpart was built, if its variables are known."""
        info = self._state.optimizers.get(node.stored or "")
        if info is None or node.stored is None or not self._wanted.has(node):
            return
        kind = type(node.obj).__name__
        if info.cls not in (kind, self._locator.former(kind)):
            self.plan.refuse(node.path, f"stored a {info.cls}, model has a {kind}")
            self._accounted.update(
                p for p in self._stored_leaves() if paths.is_within(p, node.stored)
            )
            node.stored = None
            return
        self._matched_optimizers.add(node.stored)
        cancel_deferred(self._fw, node.obj)
        self._fw.layers.complete(node.obj, self._locator.children[node.stored])
        if info.variables is None or self._fw.optimizers.contents(node.obj).keys is not None:
            return
        is_inner = any(above in self.plan.deferred for above in node.lineage())
        if not is_inner and (variables := self._variables_for(walk, node, info)):
            self._fw.optimizers.build(node.obj, variables)
        elif info.variables:
            self.plan.deferred[node] = []

    def _variables_for(
        self, walk: Walk, optimizer: StateNode, info: OptimizerInfo
    ) -> list[Any] | None:
        """The live variables to build an optimizer on. None if they are not known yet."""
        fw = self._fw
        live = {
            node.stored: node.obj for node in walk.having(Role.VARIABLE) if node.stored is not None
        }
        above = [node for node in optimizer.lineage() if node.role is not Role.OPTIMIZER]
        model = above[0].obj if above and fw.objects.is_model(above[0].obj) else None
        is_complete = all(path in live for path in info.variables or ())
        if is_complete and self._is_frozen_alike(walk):
            return [live[path] for path in info.variables or () if path is not None]
        # The script's variables join the walk later.
        is_for_script = any((path or "").startswith(paths.SCRIPT) for path in info.variables or ())
        if model is None or not model.built or is_for_script:
            return None
        is_its_own = any(node.obj is vars(model).get("optimizer") for node in optimizer.lineage())
        return list(model.trainable_variables) if is_its_own else None

    def _is_frozen_alike(self, walk: Walk) -> bool:
        """Whether every layer and variable is trainable exactly if its stored one was."""
        for node in walk:
            if node.role is Role.LAYER and node.stored in self._state.layers:
                if bool(node.obj.trainable) != self._state.layers[node.stored].trainable:
                    return False
            elif node.role is Role.VARIABLE and not any(
                above.role is Role.OPTIMIZER for above in node.lineage()
            ):
                stored = self._state.variables.get(node.stored or "", False)
                if stored != self._fw.variables.is_trainable(node.obj):
                    return False
        return True

    def compare(self, walk: Walk, *, root_is_model: bool, entries: set[str]) -> RestorePlan:
        """Finish the plan from a complete walk. `entries` are the names given in `state=`."""
        for node in walk.having(Role.OPTIMIZER):
            self._pair_slots(walk, node)
        self._wanted.settle(walk)
        for node in walk:
            if node.role is Role.VARIABLE or node.is_accessor:
                self._compare_leaf(node)
        for path in self._stored_leaves():
            if path not in self._accounted:
                self._account_for_unused(path, root_is_model=root_is_model, entries=entries)
        return self.plan

    def other_training(self, walk: Walk) -> dict[str, str]:
        """Reasons, by path, for slots that one side lacks and optimizers that the model lacks."""
        found = dict.fromkeys(self._spare_stored, "was being trained, and is frozen now")
        for node in self._spare_live:
            info = self._state.optimizers.get(getattr(node.parent, "stored", ""))
            if info is not None and info.variables is not None:
                found[node.path] = "was frozen, and is being trained now"
        return dict(sorted((found | self.absent_optimizers(walk)).items()))

    def absent_optimizers(self, walk: Walk) -> dict[str, str]:
        """Reasons, by path, for the model's stored optimizers that have no live one."""
        live = {node.stored for node in walk.having(Role.OPTIMIZER)}
        return {
            path: "is in the file, but not in the model"
            for path in self._state.optimizers
            if path not in live and not path.startswith((paths.STATE, paths.CAPTURED, paths.SCRIPT))
        }

    def _stored_leaves(self) -> list[str]:
        return [*self._state.variables, *self._state.values]

    def _pair_slots(self, walk: Walk, optimizer: StateNode) -> None:
        """Add an optimizer's slots to the walk, each with the stored slot of the same variable."""
        owners = slots.owners_of(walk, optimizer)
        if owners is None:
            return
        is_matched = optimizer.stored in self._matched_optimizers
        info = self._state.optimizers[optimizer.stored] if is_matched and optimizer.stored else None
        pairs: list[int | None] = [None] * len(owners)
        if info is not None and info.variables is not None:
            found = pair_up([o.stored if o else None for o in owners], info.variables)
            if isinstance(found, str):
                self.plan.refuse(optimizer.path, found)
            else:
                pairs = found
            paired = set(pairs)
            for stored in info.slots.values():
                self._spare_stored.update(p for i, p in enumerate(stored) if p and i not in paired)
        elif info is not None and self._fw.optimizers.has_stepped(optimizer.obj):
            self.plan.refuse(
                optimizer.path, "stored before its first step, but this one has trained"
            )
        for slot, index, node in slots.add_slots(walk, optimizer):
            if node.parent is optimizer and node.stored is None:
                node.stored = stored_slot(info, slot, pairs[index]) if info else None
                if pairs[index] is None:
                    self._spare_live.add(node)

    def _compare_leaf(self, node: StateNode) -> None:
        """Plan to assign a variable or an accessor, or note why it is not."""
        held = self._state.values if node.is_accessor else self._state.variables
        if not self._wanted.has(node):
            if not node.is_accessor:
                self.plan.missing.append(node.path)
        elif node.stored is None or node.stored not in held:
            if not (node.is_accessor and _is_optional(node.path)):
                self.plan.missing.append(node.path)
            if not self._may_be_missing(node):
                self.plan.problems[node.path] = "is not in the file"
        else:
            self._accounted.add(node.stored)
            if node.is_accessor:
                self.plan.accessors.append(node)
            elif reason := compatibility.conflict(
                self._fw, node.obj, self._manifest.tensors[node.stored], cast=self.plan.cast
            ):
                self.plan.refuse(node.path, reason)
            else:
                self.plan.variables.append(node)

    def _may_be_missing(self, node: StateNode) -> bool:
        """Whether a strict restore may leave a node that the file lacks as it is."""
        if _is_optional(node.path) or node in self._spare_live:
            return True
        if self._unstored and not self._unstored.isdisjoint(paths.lineage(node.path)):
            return True
        # A file that was saved with `only=` may lack anything under an object that it has in part.
        nearest = next((above.stored for above in node.lineage() if above.stored is not None), None)
        if nearest in self._incomplete:
            return True
        for above in node.lineage():
            if above.path in self.plan.problems:
                return True
            is_asked_for = above.parent is None or above.parent.path == paths.STATE
            if above.role is Role.OPTIMIZER and above.stored in self._matched_optimizers:
                return self._state.optimizers[above.stored or ""].variables is None
            is_seed = above.role is Role.HOLDER and self._fw.objects.is_keras(type(above.obj))
            is_spare = is_seed or above.role in (Role.OPTIMIZER, Role.METRIC)
            if above.stored is None and "helpers" in self._state.gaps:
                is_spare |= libraries.is_plain_or_scheduler(self._fw, above.obj)
            if is_spare and not is_asked_for:
                return True
        return False

    def _account_for_unused(self, path: str, *, root_is_model: bool, entries: set[str]) -> None:
        """Account for something stored that no live object took."""
        lineage = list(paths.lineage(path))
        optimizer = next((step for step in lineage if step in self._state.optimizers), None)
        for node, tensors in self.plan.deferred.items():
            if node.stored == optimizer and path in self._state.variables:
                tensors.append(path)
                return
        if not (path in self._state.values and _is_optional(path)):
            self.plan.unused.append(path)
        if lineage[-1] == paths.STATE:
            is_asked_for = lineage[-2] in entries
        else:
            is_asked_for = root_is_model or lineage[-1] == paths.OPTIMIZER
        is_training_state = (
            path in self._spare_stored
            or (optimizer is not None and optimizer not in self._matched_optimizers)
            or any(step in self._state.metrics for step in lineage)
            # Keras gives a Dropout no generator if its rate is 0, as it may have been set to since.
            or path.endswith("/seed_generator/state")
            or path in self._spare_in_old_file
            # Keras goes on tracking buffers that a wrapper has replaced and no longer uses.
            or (
                paths.is_unnamed(path)
                and not self._state.variables.get(path, True)
                and not optimizer
            )
        )
        if (
            is_asked_for
            and self._wanted.has_stored(path)
            and not (is_training_state or _is_optional(path))
        ):
            self.plan.problems[path] = "is in the file, but not in the model"


def _is_optional(path: str) -> bool:
    return not _OPTIONAL.isdisjoint(path.split("/"))
