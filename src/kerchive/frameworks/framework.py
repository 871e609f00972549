"""One Keras, as the rest of kerchive sees it."""

from dataclasses import dataclass
from typing import Literal

from kerchive.frameworks.base.configs import Configs
from kerchive.frameworks.base.graphs import Graphs
from kerchive.frameworks.base.layers import Layers
from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.base.optimizers import Optimizers
from kerchive.frameworks.base.seeds import Seeds
from kerchive.frameworks.base.stock import Stock
from kerchive.frameworks.base.symbols import Symbols
from kerchive.frameworks.base.variables import Variables


@dataclass(frozen=True)
class Framework:
    """The adapters for one installed Keras. `keras2.create` and `keras3.create` make one."""

    name: Literal["keras2", "keras3"]
    version: str
    backend: str
    objects: Objects
    variables: Variables
    layers: Layers
    graphs: Graphs
    optimizers: Optimizers
    configs: Configs
    stock: Stock
    seeds: Seeds
    symbols: Symbols
