"""Bring live layers to where the stored ones were: configured, built and adapted."""

from collections.abc import Callable
from typing import Any

from kerchive.display import printable
from kerchive.errors import KerchiveError, RebuildError
from kerchive.frameworks import Framework
from kerchive.frameworks.base.layers import LayerSettings
from kerchive.frameworks.kinds import Role
from kerchive.snapshot.manifest import State
from kerchive.snapshot.values import Value
from kerchive.state.locate import Locator
from kerchive.state.walk import StateNode, Walk


class LayerSetup:
    """Gives live layers the stored ones' settings and builds them, each only once."""

    def __init__(self, fw: Framework, state: State, decode: Callable[[Value], Any]) -> None:
        self._fw = fw
        self._state = state
        self._decode = decode
        self._settings: dict[str, LayerSettings] = {}
        self._finished: dict[int, Any] = {}

    def settings(self, stored: str | None) -> LayerSettings | None:
        """The decoded settings of the layer at a stored path. None if there is no such layer."""
        info = None if stored is None else self._state.layers.get(stored)
        if info is None or stored is None:
            return None
        if stored not in self._settings:
            build, quantization = self._decode(info.build), self._decode(info.quantization)
            self._settings[stored] = LayerSettings(
                name=info.name,
                trainable=info.trainable,
                built=info.built,
                build=build,
                scope=info.scope,
                policy=info.policy,
                quantization=quantization,
                lora=info.lora,
            )
        return self._settings[stored]

    def build(self, layer: Any, settings: LayerSettings, label: str) -> None:
        """Build a layer from its stored shapes. An error names it by `label`."""
        try:
            self._fw.layers.build(layer, settings)
        except KerchiveError:
            raise
        except Exception as error:
            raise RebuildError(
                f"Building {printable(label) or 'the model'}, a {type(layer).__name__}, from "
                f"its stored input shapes failed: {type(error).__name__}: {printable(error, 600)}"
            ) from error

    def finish(
        self, layer: Any, stored: str | None, *, build: bool = True, last: bool = False
    ) -> None:
        """Make one new layer what the stored one was. `last`: no parent will build it later."""
        settings = self.settings(stored)
        if settings is None or id(layer) in self._finished:
            return
        layers = self._fw.layers
        layers.configure(layer, settings)
        if settings.built and not build:
            layers.mark_built(layer, settings)
        elif settings.built and not layer.built and not layers.builds_itself(layer, settings):
            if not last and not layers.knows_how_to_build(layer, settings):
                return
            self.build(layer, settings, stored or "")
        if layer.built:
            layers.adapt(layer, settings)
        self._finished[id(layer)] = layer

    def finish_tree(self, root: Any, stored: str, locator: Locator) -> None:
        """Finish a layer, and the layers that its constructor and its `build` made."""

        def is_done(node: StateNode) -> bool:
            is_finished = id(node.obj) in self._finished and node.obj is not root
            return is_finished or node.role is Role.OPTIMIZER

        def configure(node: StateNode) -> bool:
            if is_done(node):
                return False
            if node.role is Role.LAYER and (settings := self.settings(node.stored)):
                self._fw.layers.configure(node.obj, settings)
            return True

        def finish(node: StateNode) -> bool:
            if is_done(node):
                return False
            if node.role is Role.LAYER:
                self.finish(node.obj, node.stored)
            elif node.role is Role.HOLDER and node.stored is not None:
                self._fw.layers.complete(node.obj, locator.children[node.stored])
            return True

        # Settings first, since a parent's `build` may build its children.
        if self._fw.layers.has_parts(root):
            Walk(self._fw, locate=locator, enter=configure).visit({stored: root})
        self.finish(root, stored)
        if self._fw.layers.has_parts(root):
            Walk(self._fw, locate=locator, enter=finish).visit({stored: root})
