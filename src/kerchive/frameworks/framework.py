"""One Keras, as the rest of kerchive sees it."""

from dataclasses import dataclass
from typing import Literal

from kerchive.frameworks.configs import Configs
from kerchive.frameworks.graphs import Graphs
from kerchive.frameworks.layers import Layers
from kerchive.frameworks.objects import Objects
from kerchive.frameworks.optimizers import Optimizers
from kerchive.frameworks.symbols import Symbols
from kerchive.frameworks.variables import Variables


@dataclass(frozen=True)
class Framework:
    name: Literal["keras2", "keras3"]
    version: str
    backend: str
    objects: Objects
    variables: Variables
    layers: Layers
    graphs: Graphs
    optimizers: Optimizers
    configs: Configs
    symbols: Symbols
