"""Build the stored model and fill it: the one path from a Snapshot to a new model."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from kerchive.architecture.building.builder import Builder
from kerchive.architecture.trust import Audit, Consent
from kerchive.display import printable
from kerchive.errors import FormatError, FormatWarning, LimitError, UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.base.variables import PendingInitialisers
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import Snapshot, limits, paths
from kerchive.snapshot.records import Architecture, Symbol
from kerchive.state import global_state, script_state
from kerchive.state.locate import Locator, Selection
from kerchive.state.restore.apply import StateApplier, mismatch
from kerchive.state.restore.match import Matcher, RestorePlan
from kerchive.state.walk import StateNode, Walk


def architecture_of(snapshot: Snapshot) -> Architecture:
    """The snapshot's architecture. A UsageError if it has none."""
    if snapshot.manifest.architecture is None:
        holds = (
            "an optimizer"
            if snapshot.manifest.root == "optimizer"
            else "state without an architecture"
        )
        raise UsageError(
            f"{snapshot.name} holds {holds}. Make the {snapshot.manifest.root} in code, and pass "
            "it to restore()."
        )
    return snapshot.manifest.architecture


class _SizeBudget:
    """Stops a config from building variables that the file's bytes could never fill."""

    def __init__(self, name: str, stored_bytes: int) -> None:
        self._name, self._stored_bytes, self._elements = name, stored_bytes, 0

    def admit(self, shape: tuple[int, ...]) -> None:
        self._elements += math.prod(shape)
        self.check()

    def check(self) -> None:
        if self._elements > limits.built_elements(self._stored_bytes):
            found = f"builds {self._elements:,} values from {self._stored_bytes:,} bytes of tensors"
            raise LimitError(
                f"In {self._name}, the architecture {found}. If that is for a large metric, pass "
                "compile=False. No real model needs it otherwise; do not use the file."
            )


def load(
    fw: Framework,
    snapshot: Snapshot,
    consent: Consent,
    *,
    compile: bool,
    stored_bytes: int,
    generators: bool = False,
    on_cleared: Callable[[], None] = lambda: None,
    bind: Callable[[Any, Mapping[int, Any]], Snapshot] | None = None,
) -> Any:
    """Audit the stored architecture, build it, and return the model with its stored state.

    `on_cleared` is called once the audit has passed, when reading tensors may start. For a file of
    another Keras, `bind` gives the state, from the model and each record's object. With
    `generators`, the process's random generators are set too.
    """
    architecture = architecture_of(snapshot)
    audit = Audit(fw, snapshot, architecture, consent).run(compiled=compile)
    on_cleared()
    builder = Builder(fw, snapshot, architecture.records, audit, compile=compile)
    with contextlib.ExitStack() as scopes:
        names = _names_for_keras(fw, builder, architecture, consent)
        scopes.enter_context(fw.configs.loading(names, run_code=consent.run_code))
        budget = _SizeBudget(snapshot.name, stored_bytes)
        with fw.variables.without_initialisers(budget.admit) as pending:
            try:
                model = builder.get(architecture.root)
            except RecursionError:
                raise FormatError(
                    f"{snapshot.name} nests its objects too deeply to build."
                ) from None
            finally:
                # Keras wraps or swallows what is raised while it builds.
                budget.check()
                if bind is not None:
                    builder.check_formulas()
            roots = {"": model}
            roots |= {
                p: builder.built[n] for p, n in architecture.captured.items() if n in builder.built
            }
            if bind is not None:
                snapshot = bind(model, builder.built)
                builder.locator = Locator(snapshot.manifest.state)
            walk, plan = _plan(
                fw,
                snapshot,
                builder,
                roots,
                compile=compile or bind is not None,
                generators=generators,
            )
        applier = StateApplier(fw, snapshot, walk, plan, loading=True)
        applier.read()
        if plan.problems:
            raise mismatch(snapshot, plan, _ADVICE if bind is None else _ADVICE_FOR_OLD)
        _initialise_unfilled(pending, plan)
        applier.apply()
    _set_flags_at_compile(walk, snapshot)
    return model


def draw_new_seeds(fw: Framework, model: Any) -> None:
    """Have each of a model's layers that was given no seed draw one, as a new layer does."""
    for node in Walk(fw).visit({"": model}):
        if fw.seeds.is_unseeded(node.obj):
            fw.seeds.draw_anew(node.obj)


_ADVICE = (
    "Its classes build something else now than what was saved. Build the model yourself and use "
    "restore()."
)


_ADVICE_FOR_OLD = (
    "If only the optimizer is listed, pass compile=False. Otherwise build the model yourself and "
    "use restore(), which can leave tensors out."
)


def _names_for_keras(
    fw: Framework, builder: Builder, architecture: Architecture, consent: Consent
) -> dict[str, Any]:
    """Audited classes by name, for layers such as Bidirectional that copy others by config."""
    names = {}
    for index, found in builder.built.items():
        symbol = architecture.records[index]
        if isinstance(symbol, Symbol) and not fw.objects.is_keras(found):
            names[symbol.registered or symbol.name.rpartition(".")[2]] = found
    return names | dict(consent.custom_objects)


def _plan(
    fw: Framework,
    snapshot: Snapshot,
    builder: Builder,
    roots: dict[str, Any],
    *,
    compile: bool,
    generators: bool,
) -> tuple[Walk, RestorePlan]:
    """Walk the new model, finish each layer on the way, and match it with the stored state."""
    state, locator = snapshot.manifest.state, builder.locator
    matcher = Matcher(fw, snapshot, locator, Selection(None, locator))

    def enter(node: StateNode) -> None:
        if node.role is Role.OPTIMIZER:
            matcher.enter_optimizer(walk, node)
        elif node.stored is None:
            return
        elif node.role is Role.VARIABLE and node.stored in state.variables:
            fw.variables.set_trainable(node.obj, state.variables[node.stored])
        elif node.role is Role.HOLDER:
            fw.layers.complete(node.obj, locator.children[node.stored])
        elif node.role is Role.LAYER and node.stored in state.layers:
            builder.layer_setup.finish(node.obj, node.stored, last=True)
            # Again, as a parent's constructor may have frozen or thawed it since.
            fw.layers.set_trainable(node.obj, state.layers[node.stored].trainable)

    shared = _shared_with_script(fw, snapshot, roots, compile=compile, generators=generators)
    walk = Walk(fw, loading=True, locate=locator, enter=enter)
    walk.visit(roots | script_state.as_roots(shared))
    if compile:
        global_state.add_gradients(walk)
    if generators:
        global_state.add_all_generators(walk)
    plan = matcher.compare(walk, root_is_model=compile, entries=set())
    if compile:
        # Unlike a model given to `restore`, a loaded one must have every optimizer it had.
        plan.problems |= matcher.absent_optimizers(walk)
    first: dict[str | None, StateNode] = {}
    for node in plan.variables:
        if first.setdefault(node.stored, node) is not node:
            plan.problems[node.path] = f"was shared with {first[node.stored].path}, and is not now"
    return walk, plan


def _shared_with_script(
    fw: Framework, snapshot: Snapshot, roots: dict[str, Any], *, compile: bool, generators: bool
) -> dict[str, Any]:
    """The globals that a load fills: those of the model's code that no other model depends on."""
    state, model = snapshot.manifest.state, roots[""]
    if not script_state.is_in(state):
        return {}
    walk = Walk(fw, compiled=compile, loading=True).visit(roots)
    found = script_state.to_fill(walk, state, with_generators=generators)
    for name in sorted(script_state.in_use_by_others(fw, model, found)):
        if script_state.differs(fw, snapshot, name, found.pop(name)):
            warnings.warn(
                f"The model's code uses {printable(name)} from the script, and so does another "
                f"model. It was left as it is, and is not what {snapshot.name} has. To set it too, "
                "call restore() on the model that it belongs to.",
                FormatWarning,
                stacklevel=1,
            )
    for name, value in found.items():
        if state.links.get(paths.join(paths.SCRIPT, name)) == paths.OPTIMIZER:
            # The original was compiled with this very optimizer.
            vars(model)["optimizer"] = value
    return found


def _initialise_unfilled(pending: PendingInitialisers, plan: RestorePlan) -> None:
    """Run the initialisers of the variables that the plan does not fill."""
    for node in plan.variables:
        pending.discard(node.obj)
    pending.initialise_rest()


def _set_flags_at_compile(walk: Walk, snapshot: Snapshot) -> None:
    """Tell each model which layers were trainable when it was compiled, as Keras 2 needs."""
    layers = {node.stored: node.obj for node in walk.having(Role.LAYER)}
    for stored, layer in layers.items():
        info = snapshot.manifest.state.layers.get(stored or "")
        if info is not None and stored is not None and walk.fw.objects.is_model(layer):
            flags = [
                (layers[p], flag) for p, flag in info.trainable_at_compile.items() if p in layers
            ]
            walk.fw.layers.set_trainable_at_compile(layer, flags)
